//! Descriptions of a program's kernels.

use std::fmt;

use fuselane_graph::{DType, Layout, Shape};

use crate::{Backend, Result};

use super::Program;
use super::kernel::{Kernel, Launch};
use super::overlap::Detour;

/// One kernel of a call, for people to read.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelReport {
    /// The name that profilers show.
    pub name: String,
    /// What runs it.
    pub backend: Backend,
    /// The shape of its results.
    pub shape: Vec<usize>,
    /// The bytes of the distinct elements that it reads.
    pub bytes_read: usize,
    /// The bytes that it writes.
    pub bytes_written: usize,
    /// How the work is cut up.
    pub schedule: String,
    /// The kernel in fuselane's own language.
    pub ir: String,
    /// The x86 assembly or the PTX; for the interpreter, the IR again.
    pub code: String,
}

impl fmt::Display for KernelReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, backend, shape, bytes_read, bytes_written, schedule, code, .. } = self;
        writeln!(f, "kernel {name} on {backend}, shape {shape:?}: reads {bytes_read} bytes, writes {bytes_written}")?;
        write!(f, "schedule: {schedule}\n{code}")
    }
}

impl Program {
    /// Describes the kernels that a run on these arrays launches. An array that does not exist yet has address 0.
    pub fn report(&self, arrays: &[usize]) -> Result<Vec<KernelReport>> {
        if self.scratch_bytes(arrays)? == 0 {
            return self.report_kernels(arrays);
        }
        let Detour { compute, copy, .. } = self.detour()?;
        Ok([compute.report_kernels(arrays)?, copy.report_kernels(&vec![0; copy.arrays.len()])?].concat())
    }

    fn report_kernels(&self, arrays: &[usize]) -> Result<Vec<KernelReport>> {
        let report = |kernel: &Kernel| {
            let [schedule, ir, code] = match &kernel.launch {
                Launch::Cpu(launch) => launch.describe(),
                Launch::Gpu(launch) => launch.describe(launch.prepare(kernel.addresses(arrays))?)?,
            };
            let (reads, results) = kernel.operands.split_at(kernel.reads);
            let [bytes_read, bytes_written] =
                [reads, results].map(|operands| operands.iter().map(|operand| distinct_bytes(&operand.layout)).sum());
            let (name, shape) = (kernel.name.clone(), results[0].layout.shape.to_vec());
            Ok(KernelReport { name, backend: self.backend, shape, bytes_read, bytes_written, schedule, ir, code })
        };
        self.kernels.iter().map(report).collect()
    }
}

fn distinct_bytes(Layout { dtype, shape, strides }: &Layout) -> usize {
    let moving: Shape = shape.iter().zip(strides).filter(|&(_, &stride)| stride != 0).map(|(&size, _)| size).collect();
    moving.iter().product::<usize>() * DType::size(*dtype)
}
