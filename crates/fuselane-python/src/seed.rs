//! The seeds of random numbers, which come from the generator of the caller's library.

use pyo3::prelude::*;

use crate::errors::DeviceError;
use crate::host::{Memory, memory_of};
use crate::step::Located;
use crate::trace::ValueId;

/// A seed is the sum of an int64 array of one element and of a *salt*. A GPU's generator gives the salt without a
/// launch, but a captured graph needs a fresh array at each replay.
#[derive(Clone, Copy)]
pub struct Seed {
    pub array: ValueId,
    /// With its number among those of the call, which names it in the graph.
    pub salt: Option<(i64, u32)>,
    /// The number of its latest draw.
    pub draw: u32,
}

impl Seed {
    pub fn of(array: ValueId) -> Self {
        Self { array, salt: None, draw: 0 }
    }
}

/// A library's generator, as a function that gives an array and two words of its state.
pub struct Source {
    draw: Py<PyAny>,
    /// The first array and its address. No one else has it, so it stays as it is.
    first: (Py<PyAny>, usize),
}

fn draw<'py>(source: &Bound<'py, PyAny>) -> PyResult<(Bound<'py, PyAny>, i64)> {
    /// Odd and unrelated, so that no pattern of states gives one salt.
    const FACTORS: [u64; 2] = [0xd134_2543_de82_ef95, 0xaf25_1af3_b0f0_25b5];
    let (array, seed, offset) = source.call0()?.extract::<(Bound<'py, PyAny>, u64, u64)>()?;
    Ok((array, seed.wrapping_mul(FACTORS[0]).wrapping_add(offset.wrapping_mul(FACTORS[1])) as i64))
}

fn located(array: &Bound<'_, PyAny>) -> PyResult<Memory> {
    memory_of(array)?.ok_or_else(|| DeviceError::new_err("the generator gave no ordinary array"))
}

impl Source {
    /// With its first array, that array's memory, and the salt.
    pub fn new<'py>(source: Bound<'py, PyAny>) -> PyResult<(Self, Bound<'py, PyAny>, Memory, i64)> {
        let (array, salt) = draw(&source)?;
        let memory = located(&array)?;
        Ok((Self { draw: source.unbind(), first: (array.clone().unbind(), memory.address) }, array, memory, salt))
    }

    pub fn next<'py>(&self, py: Python<'py>) -> PyResult<(Located<'py>, i64)> {
        let (array, salt) = draw(self.draw.bind(py))?;
        let address = if array.is(&self.first.0) { self.first.1 } else { located(&array)?.address };
        Ok(((array, address), salt))
    }
}
