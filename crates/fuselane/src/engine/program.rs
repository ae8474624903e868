//! A graph made ready for given strides: its kernels, and how to run them.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use fuselane_cuda::Stream;
use fuselane_graph::{
    Dialect, Graph, Layout, NodeId, Origin, PlannedKernel, Strides, list_segments, natural_strides, plan, plan_checks,
};
use fuselane_lower::FaultRecord;
use smallvec::SmallVec;

use super::faults;
use super::gpu::Variant;
use super::gpu_loading::is_rehearsing;
use super::kernel::{Kernel, Launch, Scalars};
use super::memory::{WORTH_HUGE_PAGES, advise_huge_pages};
use super::overlap::{Detour, Hazard, hazards};
use super::threads::{Executor, with_ieee_arithmetic};
use crate::stats::LAUNCHES;
use crate::{Backend, Error, Result};

const MOST_DIMENSIONS: usize = 256;

/// Where a result goes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Placement {
    /// A fresh array, with the order of dimensions that unfused code would give it.
    Natural,
    /// A fresh row-major array.
    RowMajor,
    /// An array that exists, with these strides. It may overlap the inputs.
    Existing(Strides),
}

/// What a run needs from its caller, beside the arrays.
pub struct Context<'a> {
    /// The threads for CPU kernels.
    pub executor: &'a dyn Executor,
    /// The stream for GPU kernels.
    pub stream: Stream,
    /// The address of [`Program::scratch_bytes`] bytes of fresh memory, if that is more than 0.
    pub scratch: Option<usize>,
}

/// The kernels of a graph, for inputs and outputs of given layouts. Its *arrays* are the inputs, then the outputs.
pub struct Program {
    pub(super) backend: Backend,
    pub(super) graph: Graph,
    pub(super) results: Vec<(NodeId, Placement)>,
    pub(super) arrays: Vec<Layout>,
    /// The place of each temporary in the scratch memory, and their end.
    temporaries: Vec<usize>,
    pub(super) temporary_bytes: usize,
    pub(super) kernels: Vec<Kernel>,
    pub(super) hazards: Vec<Hazard>,
    /// The fresh outputs that are worth huge pages, with their sizes.
    pub(super) large_outputs: Vec<(usize, usize)>,
    pub(super) detour: OnceLock<Box<Detour>>,
    nanos: f64,
    /// How many of the first kernels it takes until every index is checked.
    pub(super) checking: usize,
    /// The bytes of each array, counted from its first element.
    pub(super) spans: Vec<Range<isize>>,
}

impl Program {
    /// Plans `results`, and compiles what the cache lacks. `inputs` holds the strides of each input of the graph.
    pub fn new(
        backend: Backend,
        dialect: Dialect,
        graph: &Graph,
        inputs: &[Strides],
        results: &[(NodeId, Placement)],
    ) -> Result<Self> {
        let rank = graph.nodes().iter().map(|node| node.shape.len()).max();
        Error::check_limit("dimensions", rank.unwrap_or(0), MOST_DIMENSIONS)?;
        let layout = |node: NodeId, strides: &Strides| Layout {
            dtype: graph[node].dtype,
            shape: graph[node].shape.clone(),
            strides: strides.clone(),
        };
        let natural = natural_strides(graph, inputs, dialect);
        let mut arrays: Vec<Layout> =
            graph.inputs().iter().zip(inputs).map(|(&node, strides)| layout(node, strides)).collect();
        for (node, placement) in results {
            arrays.push(match placement {
                Placement::Natural => layout(*node, &natural[node.index()]).densified(),
                Placement::RowMajor => Layout::contiguous(graph[*node].dtype, &graph[*node].shape),
                Placement::Existing(strides) => {
                    Some(layout(*node, strides)).filter(Layout::has_distinct_elements).ok_or(Error::SharedElements)?
                }
            });
        }
        let nodes: Vec<NodeId> = results.iter().map(|&(node, _)| node).collect();
        let (given, is_host) = (arrays.len(), !matches!(backend, Backend::Cuda(_)));
        let is_existing = |array: usize| matches!(results[array - inputs.len()].1, Placement::Existing(_));
        let is_cpu = Backend::CPUS.contains(&backend);
        let tallied = is_cpu.then(|| graph.tallied(&nodes)).flatten();
        let mut planned = plan(tallied.as_ref().unwrap_or(graph), &nodes, &mut arrays, &natural, !is_cpu);
        let checks = |kernel: &PlannedKernel| kernel.pieces.iter().any(|piece| piece.formula.checks());
        let overwrites = |kernel: &PlannedKernel| {
            let mut written = kernel.pieces.iter().flat_map(|piece| &piece.operands[piece.reads..]);
            written.any(|result| matches!(result.origin, Origin::Array(array) if array < given && is_existing(array)))
        };
        let mut checking = planned.iter().rposition(checks).map_or(0, |last| last + 1);
        if is_host && planned[..checking].iter().any(overwrites) {
            // A bad index must leave the caller's arrays as they are.
            let rehearsal = plan_checks(graph, &nodes, &mut arrays, inputs, dialect)?;
            checking = rehearsal.len();
            planned.splice(..0, rehearsal);
        }
        if is_cpu {
            list_segments(&mut planned, &mut arrays, given);
        }
        // Constants are rounded while compiling, so the thread's floating-point mode matters here too.
        let kernels = with_ieee_arithmetic(|| {
            planned.into_iter().map(|kernel| Kernel::new(kernel, &mut arrays, backend)).collect::<Result<Vec<_>>>()
        })?;

        let mut temporary_bytes = 0_usize;
        let mut reserve = |layout: Layout| {
            let end = temporary_bytes.saturating_add(layout.bytes().next_multiple_of(64)).min(isize::MAX as usize / 2);
            std::mem::replace(&mut temporary_bytes, end)
        };
        let temporaries = arrays.drain(given..).map(&mut reserve).collect();
        let sizes = (inputs.len()..arrays.len())
            .filter(|&array| !is_existing(array))
            .map(|array| (array, arrays[array].bytes()));
        Ok(Self {
            backend,
            graph: graph.clone(),
            results: results.to_vec(),
            hazards: hazards(&kernels, &arrays, inputs.len(), is_existing),
            temporaries,
            temporary_bytes,
            large_outputs: sizes.filter(|&(_, bytes)| is_host && bytes >= WORTH_HUGE_PAGES).collect(),
            nanos: kernels.iter().flat_map(|kernel| &kernel.launches).map(Launch::nanos).sum(),
            detour: OnceLock::new(),
            checking,
            spans: arrays.iter().map(Layout::span).collect(),
            arrays,
            kernels,
        })
    }

    /// What runs the kernels.
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// The graph that the program was made from.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The layout of each input.
    pub fn inputs(&self) -> &[Layout] {
        &self.arrays[..self.graph.inputs().len()]
    }

    /// The layout of each output.
    pub fn outputs(&self) -> &[Layout] {
        &self.arrays[self.graph.inputs().len()..]
    }

    /// The node and placement of each output.
    pub fn results(&self) -> &[(NodeId, Placement)] {
        &self.results
    }

    /// The bytes of the temporaries that every run needs.
    pub fn temporary_bytes(&self) -> usize {
        self.temporary_bytes
    }

    /// Roughly how many nanoseconds a run keeps one thread busy.
    pub fn nanos(&self) -> f64 {
        self.nanos
    }

    /// Runs the kernels; on a GPU, queues them. Outputs get the values that they would if all inputs were read first.
    ///
    /// # Safety
    /// Each of `arrays` must be the address of an array with its layout, in the back end's memory, and stay valid
    /// until the kernels have run. The outputs must be writable and must not overlap each other. `scalars` holds a
    /// word for each scalar of the graph, and `context.scratch` is as its documentation says.
    #[inline]
    pub unsafe fn run(&self, arrays: &[usize], scalars: &[u64], context: &Context<'_>) -> Result<()> {
        if is_rehearsing() {
            return self.prepare(&self.with_temporaries(arrays, context.scratch.unwrap_or(0)).collect::<Vec<_>>());
        }
        faults::raise_gpu_faults()?;
        self.large_outputs.iter().for_each(|&(array, bytes)| advise_huge_pages(arrays[array], bytes, context.executor));
        if self.temporary_bytes >= WORTH_HUGE_PAGES && !matches!(self.backend, Backend::Cuda(_)) {
            context
                .scratch
                .iter()
                .for_each(|&scratch| advise_huge_pages(scratch, self.temporary_bytes, context.executor));
        }
        let Some(scratch) = context.scratch.filter(|_| self.is_spoiled(arrays)) else {
            // SAFETY: the caller vouches for the arrays, and found no harmful overlap.
            return unsafe { self.launch(arrays, scalars, context) };
        };
        let Detour { compute, copy, diverted, .. } = self.detour()?;
        let scratch = scratch + compute.temporary_bytes;
        let mut first_leg = arrays.to_vec();
        diverted.iter().for_each(|&(array, offset)| first_leg[array] = scratch + offset);
        let second_leg: Vec<usize> =
            [&first_leg, arrays].iter().flat_map(|leg| diverted.iter().map(|&(array, _)| leg[array])).collect();
        // SAFETY: the scratch memory is fresh, and has room for the diverted outputs at these offsets.
        unsafe { compute.launch(&first_leg, scalars, context).and_then(|()| copy.launch(&second_leg, &[], context)) }
    }

    pub(super) fn launches(&self) -> impl Iterator<Item = &Launch> {
        self.kernels.iter().flat_map(|kernel| &kernel.launches)
    }

    /// What its launches on a GPU become for arrays at these addresses.
    fn variants(&self, arrays: &[usize]) -> impl Iterator<Item = Result<&Variant>> {
        self.launches()
            .filter_map(|launch| if let Launch::Gpu(launch) = launch { Some(launch.prepare(arrays)) } else { None })
    }

    fn prepare(&self, arrays: &[usize]) -> Result<()> {
        self.variants(arrays).try_for_each(|variant| variant.map(drop))
    }

    /// The addresses of the arrays, and after them those of the temporaries.
    pub(super) fn with_temporaries(&self, arrays: &[usize], scratch: usize) -> impl Iterator<Item = usize> {
        arrays.iter().copied().chain(self.temporaries.iter().map(move |offset| scratch + offset))
    }

    #[inline]
    unsafe fn launch(&self, arrays: &[usize], scalars: &[u64], context: &Context<'_>) -> Result<()> {
        let with_temporaries: SmallVec<usize, 16>;
        let arrays = match context.scratch {
            Some(scratch) => {
                with_temporaries = self.with_temporaries(arrays, scratch).collect();
                &with_temporaries
            }
            None => arrays,
        };
        // No launch may write before the later ones are known to be in order.
        if !Backend::CPUS.contains(&self.backend) && self.launches().nth(1).is_some() {
            self.prepare(arrays)?;
            self.variants(arrays).try_for_each(|variant| variant?.code.0.load())?;
        }
        let run = |kernels: &[Kernel], fault_record: usize| {
            for kernel in kernels {
                for launch in &kernel.launches {
                    // SAFETY: every operand is a view within one of the caller's arrays, or of the temporaries.
                    unsafe { launch.run(arrays, Scalars { given: scalars, fault_record }, context)? };
                }
            }
            Result::Ok(())
        };
        // After a short kernel, the atomic addition would wait for it to drain.
        LAUNCHES.fetch_add(self.kernels.len() as u64, Relaxed);
        match (self.checking, self.backend) {
            (0, _) => run(&self.kernels, 0)?,
            (_, Backend::Cuda(ordinal)) => run(&self.kernels, faults::record_of(ordinal)?)?,
            (checking, _) => {
                let mut record = FaultRecord::CLEAR;
                for kernels in [&self.kernels[..checking], &self.kernels[checking..]] {
                    run(kernels, (&raw mut record).expose_provenance())?;
                    faults::outcome(&record)?;
                }
            }
        }
        Ok(())
    }
}
