//! One parameter's part of an optimizer's step.

use fuselane_graph::optimizer::Outline;
use fuselane_graph::{Dialect, Number};
use smallvec::SmallVec;

use super::{Batch, Placement, Program};
use crate::{Backend, Result};

/// The program of an [`Outline`].
pub struct UpdateProgram {
    program: Program,
    written: Vec<usize>,
}

impl UpdateProgram {
    /// Plans the graph, and compiles what the cache lacks.
    pub fn new(backend: Backend, Outline { graph, strides, results }: Outline) -> Result<Self> {
        let placed: Vec<_> =
            results.iter().map(|&(node, slot)| (node, Placement::Existing(strides[slot].clone()))).collect();
        let program = Program::new(backend, Dialect::default(), &graph, &strides, &placed)?;
        Ok(Self { program, written: results.into_iter().map(|(_, slot)| slot).collect() })
    }

    /// Adds a run on the slots and the numbers that [`Update`](fuselane_graph::optimizer::Update) lists. The seed comes
    /// from that of all parameters and this one's number.
    #[inline]
    pub fn join<'a>(
        &'a self,
        batch: &mut Batch<'a>,
        slots: &[usize],
        numbers: &[f64],
        (seed, param): (u64, usize),
    ) -> Result<()> {
        let mut words = SmallVec::<[u64; 16]>::from_slice(self.program.graph().scalars());
        // 2^64 over the golden ratio, whose multiples lie far apart.
        let seed = (seed ^ (param as u64).rotate_right(24)).wrapping_mul(0x9e37_79b9_7f4a_7c15) as i64;
        for binding in self.program.graph().bindings() {
            let number = numbers.get(binding.name as usize).map_or(Number::Int(seed), |&number| Number::Float(number));
            words[binding.scalar] = binding.word(number)?;
        }
        batch.push(&self.program, slots.iter().copied().chain(self.written.iter().map(|&slot| slots[slot])), &words)
    }
}
