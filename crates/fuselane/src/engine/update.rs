//! One parameter's part of an optimizer's step.

use std::borrow::Borrow;
use std::sync::Arc;

use fuselane_graph::optimizer::Outline;
use fuselane_graph::{Dialect, Number};

use super::{Batch, Placement, Program};
use crate::{Backend, Result};

/// The program of an [`Outline`].
pub struct UpdateProgram {
    program: Program,
    /// The slot of each input and output.
    slots: Vec<usize>,
}

impl UpdateProgram {
    /// Plans the graph, and compiles what the cache lacks.
    pub fn new(backend: Backend, Outline { graph, strides, results }: Outline) -> Result<Self> {
        let placed: Vec<_> =
            results.iter().map(|&(node, slot)| (node, Placement::Existing(strides[slot].clone()))).collect();
        let program = Program::new(backend, Dialect::default(), &graph, &strides, &placed)?;
        Ok(Self { program, slots: (0..strides.len()).chain(results.into_iter().map(|(_, slot)| slot)).collect() })
    }

    /// Sets run number `run` of the batch, which is either its next or one of this program. The slots and the numbers are
    /// those that [`Update`](fuselane_graph::optimizer::Update) lists. The seed comes from that of all parameters and
    /// this one's number.
    #[inline]
    pub fn enter(
        self: &Arc<Self>,
        batch: &mut Batch<Arc<Self>>,
        run: usize,
        slot: impl Fn(usize) -> usize,
        numbers: &[f64],
        (seed, param): (u64, usize),
    ) -> Result<()> {
        let (graph, addresses) = (self.program.graph(), self.slots.iter().map(|&number| slot(number)));
        if run == batch.runs() {
            batch.push(self.clone(), addresses.clone(), graph.scalars())?;
        }
        let (arrays, words) = batch.arguments(run);
        arrays.iter_mut().zip(addresses).for_each(|(array, address)| *array = address);
        // 2^64 over the golden ratio, whose multiples lie far apart.
        let seed = (seed ^ (param as u64).rotate_right(24)).wrapping_mul(0x9e37_79b9_7f4a_7c15) as i64;
        for binding in graph.bindings() {
            let number = numbers.get(binding.name as usize).map_or(Number::Int(seed), |&number| Number::Float(number));
            words[binding.scalar] = binding.word(number)?;
        }
        Ok(())
    }
}

impl Borrow<Program> for Arc<UpdateProgram> {
    fn borrow(&self) -> &Program {
        &self.program
    }
}
