//! One kernel of a program, with its operands and its launch.

use fuselane_graph::{Layout, PlannedKernel};
use fuselane_lower::Domain;

use super::cpu::CpuLaunch;
use super::gpu::GpuLaunch;
use crate::{Backend, Result};

pub enum Launch {
    Cpu(CpuLaunch),
    Gpu(GpuLaunch),
}

/// One operand of a kernel: an array of the program, or a view into one.
pub struct Operand {
    pub array: usize,
    pub offset: isize,
    pub layout: Layout,
}

pub struct Kernel {
    pub name: String,
    pub launch: Launch,
    /// The reads, then the results.
    pub operands: Vec<Operand>,
    pub reads: usize,
    pub scalars: Vec<usize>,
}

impl Kernel {
    #[inline]
    pub fn addresses<'a>(&'a self, arrays: &'a [usize]) -> impl Iterator<Item = usize> + Clone + 'a {
        self.operands.iter().map(|operand| arrays[operand.array].wrapping_add_signed(operand.offset))
    }
}

pub fn prepare(planned: PlannedKernel, arrays: &[Layout], inputs: usize, backend: Backend) -> Result<Kernel> {
    let PlannedKernel { formula, reads, scalars, results, .. } = planned;
    let read_operands = reads.iter().map(|read| {
        let (offset, layout) = arrays[read.input].view(&read.view);
        Operand { array: read.input, offset, layout }
    });
    let result_operands = results.iter().map(|place| Operand {
        array: inputs + place,
        offset: 0,
        layout: arrays[inputs + place].clone(),
    });
    let operands: Vec<Operand> = read_operands.chain(result_operands).collect();
    let layouts: Vec<Layout> = operands.iter().map(|operand| operand.layout.clone()).collect();
    let (name, domain) = (formula.name(), Domain::new(&layouts, reads.len()));
    let launch = match backend {
        Backend::Cuda(_) | Backend::SimulatedGpu(_) => {
            Launch::Gpu(GpuLaunch::new(formula, domain, operands.iter().map(|operand| operand.offset), backend)?)
        }
        _ => Launch::Cpu(CpuLaunch::new(formula, domain, scalars.len(), backend)?),
    };
    Ok(Kernel { name, launch, operands, reads: reads.len(), scalars })
}
