//! One kernel of a program: the launches that make up one pass over memory.

use std::slice;

use fuselane_graph::{Layout, NodeId, Origin, PlannedKernel, Reason, Shape};
use fuselane_lower::cpu::Tiling;
use fuselane_lower::{Stage, Walk, gpu};

use super::cpu::CpuLaunch;
use super::gpu::GpuLaunch;
use crate::{Backend, Result};

/// The pieces that share a launch on a GPU. Each adds its code and its arguments.
const MOST_GPU_PIECES: usize = 12;

#[allow(clippy::large_enum_variant)]
pub enum Launch {
    Cpu(CpuLaunch),
    Gpu(GpuLaunch),
}

pub struct Kernel {
    pub name: String,
    pub shape: Shape,
    pub stores: Vec<(NodeId, Reason)>,
    pub launches: Vec<Launch>,
}

/// An operand's first element, given the address of each array.
#[inline]
pub fn address(walk: &Walk, arrays: &[usize]) -> usize {
    if let Origin::Array(array) = walk.origin { arrays[array] } else { 0 }.wrapping_add_signed(walk.offset)
}

impl Kernel {
    /// Compiles what the cache lacks. Partial results of reductions are added to `arrays`.
    pub fn new(
        PlannedKernel { shape, pieces, stores }: PlannedKernel,
        arrays: &mut Vec<Layout>,
        backend: Backend,
    ) -> Result<Self> {
        let is_gpu = matches!(backend, Backend::Cuda(_) | Backend::SimulatedGpu(_));
        let (name, mut stages) = (pieces[0].formula.name(), Vec::new());
        for piece in pieces {
            let mut stage = Stage::new(piece);
            while let Some(chunking) = if is_gpu { gpu::chunking } else { Tiling::chunking }(&stage) {
                let [head, tail] = stage.split(chunking, arrays);
                stages.push(head);
                stage = tail;
            }
            stages.push(stage);
        }
        let launches: Result<_> = if is_gpu {
            let together = if stages[0].domain.reduces() { 1 } else { MOST_GPU_PIECES };
            stages.chunks(together).map(|stages| GpuLaunch::new(stages.to_vec(), backend).map(Launch::Gpu)).collect()
        } else {
            stages.into_iter().map(|stage| CpuLaunch::new(stage, backend).map(Launch::Cpu)).collect()
        };
        Ok(Self { name, shape, stores, launches: launches? })
    }

    pub fn stages(&self) -> impl Iterator<Item = &Stage> + Clone {
        self.launches.iter().flat_map(|launch| match launch {
            Launch::Cpu(launch) => slice::from_ref(&launch.stage),
            Launch::Gpu(launch) => &launch.stages,
        })
    }
}
