//! One kernel of a program: the launches that make up one pass over memory.

use std::slice;

use fuselane_graph::{Argument, Layout, NodeId, Origin, PlannedKernel, Reason, Shape, Sorting, SortingKind};
use fuselane_lower::cpu::{Tiling, segments::CHUNK_BITS};
use fuselane_lower::{Phase, Stage, Walk, gpu};

use super::Context;
use super::cpu::CpuLaunch;
use super::gpu::GpuLaunch;
use super::gpu_sorting::GpuSorting;
use super::segments::SegmentLaunch;
use super::sorting::CpuSorting;
use crate::{Backend, Error, Result};

/// The pieces that share a launch on a GPU. Each adds its code and its arguments.
const MOST_GPU_PIECES: usize = 12;
const MOST_STEPS: usize = 1 << 18;

#[allow(clippy::large_enum_variant)]
pub enum Launch {
    Cpu(CpuLaunch),
    Gpu(GpuLaunch),
    Segments(SegmentLaunch),
    CpuSorting(CpuSorting),
    GpuSorting(GpuSorting),
}

/// The numbers of one run.
#[derive(Clone, Copy)]
pub struct Scalars<'a> {
    pub given: &'a [u64],
    pub fault_record: usize,
}

impl Scalars<'_> {
    #[inline]
    pub fn word(self, argument: Argument) -> u64 {
        match argument {
            Argument::Given(scalar) => self.given[scalar],
            Argument::Literal(word) => word,
            Argument::FaultRecord => self.fault_record as u64,
        }
    }
}

impl Launch {
    /// Roughly how many nanoseconds it keeps one thread of the host busy.
    pub fn nanos(&self) -> f64 {
        match self {
            Self::Cpu(launch) => launch.nanos,
            Self::Segments(launch) => launch.nanos,
            Self::CpuSorting(launch) => launch.nanos(),
            Self::Gpu(_) | Self::GpuSorting(_) => 0.0,
        }
    }

    /// The schedule in words, the IR, and the assembly or PTX.
    pub fn describe(&self, arrays: &[usize]) -> Result<[String; 3]> {
        match self {
            Self::Cpu(launch) => Ok(launch.describe()),
            Self::Gpu(launch) => launch.describe(arrays),
            Self::Segments(launch) => launch.describe(),
            Self::CpuSorting(_) => {
                Ok(["one pass over the keys, or a counting sort".to_owned(), String::new(), String::new()])
            }
            Self::GpuSorting(launch) => launch.describe(),
        }
    }

    /// # Safety
    /// The arrays must be valid at these addresses until it has run, with the layouts that it was planned for.
    #[inline]
    pub unsafe fn run(&self, arrays: &[usize], scalars: Scalars<'_>, context: &Context<'_>) -> Result<()> {
        // SAFETY: the caller vouches for the arrays.
        unsafe {
            match self {
                Self::Cpu(launch) => launch.run(arrays, scalars, context.executor),
                Self::Gpu(launch) => launch.run(arrays, scalars, context.stream)?,
                Self::Segments(launch) => launch.run(arrays, scalars, context.executor)?,
                Self::CpuSorting(launch) => launch.run(arrays, context.executor)?,
                Self::GpuSorting(launch) => launch.run(arrays, context.stream)?,
            }
        }
        Ok(())
    }
}

pub struct Kernel {
    pub name: String,
    pub shape: Shape,
    pub stores: Vec<(NodeId, Reason)>,
    pub launches: Vec<Launch>,
    pub sorting: Option<Sorting>,
    /// If it is a sorting, the bytes that it reads and writes.
    pub sorted_bytes: [usize; 2],
}

/// An operand's first element, given the address of each array.
#[inline]
pub fn address(walk: &Walk, arrays: &[usize]) -> usize {
    if let Origin::Array(array) = walk.origin { arrays[array] } else { 0 }.wrapping_add_signed(walk.offset)
}

impl Kernel {
    /// Compiles what the cache lacks. Partial results of reductions are added to `arrays`.
    pub fn new(planned: PlannedKernel, arrays: &mut Vec<Layout>, backend: Backend) -> Result<Self> {
        let PlannedKernel { shape, pieces, sorting, stores } = planned;
        let is_gpu = matches!(backend, Backend::Cuda(_) | Backend::SimulatedGpu(_));
        if let Some(sorting) = sorting {
            let launch = match is_gpu {
                true => Launch::GpuSorting(GpuSorting::new(&sorting, arrays, backend)?),
                false => Launch::CpuSorting(CpuSorting::new(&sorting, arrays)),
            };
            let sorted_bytes =
                [sorting.sources.iter().map(|source| source.2.bytes()).sum(), arrays[sorting.target].bytes()];
            let name = match sorting.kind {
                SortingKind::Group | SortingKind::List { .. } => "fuselane_group",
                SortingKind::Search => "fuselane_search",
                SortingKind::Tally(_) => "fuselane_tally",
            }
            .into();
            return Ok(Self { name, shape, stores, launches: vec![launch], sorting: Some(sorting), sorted_bytes });
        }
        let (name, mut stages, mut launches) = (pieces[0].formula.name(), Vec::new(), Vec::new());
        for piece in pieces {
            Error::check_limit("operations", piece.formula.steps.len(), MOST_STEPS)?;
            let mut stage = Stage::new(piece);
            match stage.domain.segment_dim {
                Some(_) if is_gpu => stages.extend(stage.clone().phases(gpu::chunk_bits(&stage.domain), arrays)),
                Some(_) => {
                    stage.domain.part_transposed_columns();
                    stage.domain.widen_columns();
                    launches.push(Launch::Segments(SegmentLaunch::new(stage.phases(CHUNK_BITS, arrays), backend)?))
                }
                None => {
                    while let Some(chunking) = if is_gpu { gpu::chunking } else { Tiling::chunking }(&stage) {
                        let [head, tail] = stage.split(chunking, arrays);
                        stages.push(head);
                        stage = tail;
                    }
                    stages.push(stage);
                }
            }
        }
        let (alone, small): (Vec<_>, Vec<_>) =
            stages.into_iter().partition(|own| !is_gpu || gpu::needs_own_launch(own));
        for stages in alone.chunks(1).chain(small.chunks(MOST_GPU_PIECES)) {
            launches.push(match is_gpu {
                true => Launch::Gpu(GpuLaunch::new(stages.to_vec(), backend)?),
                false => Launch::Cpu(CpuLaunch::new(stages[0].clone(), backend)?),
            });
        }
        Ok(Self { name, shape, stores, launches, sorting: None, sorted_bytes: [0; 2] })
    }

    /// Its stages, but of those over segments only the last: the others touch the same arrays, and earlier.
    pub fn stages(&self) -> impl Iterator<Item = &Stage> + Clone {
        let all = self.launches.iter().flat_map(|launch| match launch {
            Launch::Cpu(launch) => slice::from_ref(&launch.stage),
            Launch::Gpu(launch) => &launch.stages,
            Launch::Segments(launch) => slice::from_ref(&launch.stage),
            Launch::CpuSorting(_) | Launch::GpuSorting(_) => &[],
        });
        all.filter(|stage| stage.phase == Phase::Whole)
    }
}
