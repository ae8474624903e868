//! The seeds of random numbers, which come from the generator of the caller's library.

use pyo3::prelude::*;

use crate::errors::DeviceError;
use crate::host::{Memory, memory_of};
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

/// Calls a library's source of seeds.
pub fn next<'py>(source: &Bound<'py, PyAny>) -> PyResult<(Bound<'py, PyAny>, Memory, i64)> {
    let (array, salt) = source.call0()?.extract::<(Bound<'py, PyAny>, i64)>()?;
    let memory = memory_of(&array)?.ok_or_else(|| DeviceError::new_err("the generator gave no ordinary array"))?;
    Ok((array, memory, salt))
}
