//! Descriptions of a program's kernels.

use std::fmt;

use crate::{Backend, Result};

use super::Program;
use super::kernel::Kernel;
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
    /// Why it is not one with a later kernel: the values that it stores for that, each with the reason.
    pub reasons: Vec<String>,
    /// How the work is cut up.
    pub schedule: String,
    /// The kernel in fuselane's own language.
    pub ir: String,
    /// The x86 assembly or the PTX; for the interpreter, the IR again.
    pub code: String,
}

impl fmt::Display for KernelReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, backend, shape, bytes_read, bytes_written, reasons, schedule, code, .. } = self;
        writeln!(f, "kernel {name} on {backend}, shape {shape:?}: reads {bytes_read} bytes, writes {bytes_written}")?;
        reasons.iter().try_for_each(|reason| writeln!(f, "{reason}"))?;
        write!(f, "schedule: {schedule}\n{code}")
    }
}

impl Program {
    /// The names of its first kernels.
    pub fn name(&self) -> String {
        self.kernels.iter().take(4).map(|kernel| &*kernel.name).collect::<Vec<_>>().join(", ")
    }

    /// Describes the kernels that a run on these arrays launches. An array that does not exist yet has address 0.
    pub fn report(&self, arrays: &[usize]) -> Result<Vec<KernelReport>> {
        if !self.is_spoiled(arrays) {
            return self.report_kernels(arrays);
        }
        let Detour { compute, copy, .. } = self.detour()?;
        Ok([compute.report_kernels(arrays)?, copy.report_kernels(&vec![0; copy.arrays.len()])?].concat())
    }

    fn report_kernels(&self, arrays: &[usize]) -> Result<Vec<KernelReport>> {
        let arrays: Vec<usize> = self.with_temporaries(arrays, 0).collect();
        let report = |kernel: &Kernel| {
            let texts = kernel.launches.iter().map(|launch| launch.describe(&arrays)).collect::<Result<Vec<_>>>()?;
            let joined = |part: usize, between| texts.iter().map(|text| &*text[part]).collect::<Vec<_>>().join(between);
            let bytes = |are_reads: bool| {
                let walks = kernel.stages().flat_map(|stage| {
                    stage.domain.operands.iter().enumerate().map(|(operand, walk)| (&stage.domain, operand, walk))
                });
                walks
                    .filter(|(domain, operand, _)| (*operand < domain.reads) == are_reads)
                    .map(|(domain, _, walk)| domain.distinct_bytes(walk))
                    .sum::<usize>()
                    + kernel.sorted_bytes[usize::from(!are_reads)]
            };
            Ok(KernelReport {
                name: kernel.name.clone(),
                backend: self.backend,
                shape: kernel.shape.to_vec(),
                bytes_read: bytes(true),
                bytes_written: bytes(false),
                reasons: kernel
                    .stores
                    .iter()
                    .map(|(node, reason)| format!("stores {node}, because {reason}"))
                    .collect(),
                schedule: joined(0, ", then "),
                ir: joined(1, "\n"),
                code: joined(2, "\n"),
            })
        };
        self.kernels.iter().map(report).collect()
    }
}
