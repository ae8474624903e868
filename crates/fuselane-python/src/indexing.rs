//! The operations with an index that the vocabulary calls by name.

use fuselane_graph::{Aggregate, Grouping, Indexing, Op};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::errors::Unfusable;
use crate::operand::{input, kind_among, operate, trace_among};
use crate::trace::{Input, Nature};
use crate::traced::Traced;
use crate::tree::Object;

fn grouping_of(described: &Object<'_>) -> PyResult<Grouping> {
    let (kind, number): (String, usize) = described.extract()?;
    Ok(match &*kind {
        "offsets" => Grouping::Offsets,
        "prepared" | "prepared in order" => Grouping::Prepared { length: number, is_sorted: kind != "prepared" },
        _ => Grouping::Index { size: number, wraps: kind == "wrapping index", is_sorted: kind == "sorted index" },
    })
}

/// The [`Indexing`] with this name, whose fields are `details`.
#[pyfunction]
#[pyo3(signature = (name, details, dim, *operands))]
pub fn indexed<'py>(
    name: &str,
    details: &Bound<'py, PyTuple>,
    dim: isize,
    operands: &Bound<'py, PyTuple>,
) -> PyResult<Object<'py>> {
    let (detail, unknown) = (|place| details.get_item(place), || PyValueError::new_err("there is no such operation"));
    let (grouping, wraps) = (|| grouping_of(&detail(0)?), || detail(0)?.is_truthy());
    let aggregate = || Aggregate::named(&detail(1)?.extract::<String>()?).ok_or_else(unknown);
    let indexing = match name {
        "gather" => Indexing::Gather(wraps()?),
        "take" => Indexing::Take(wraps()?),
        "accumulate" => Indexing::Accumulate(wraps()?),
        "reduce" => Indexing::Reduce(grouping()?, aggregate()?, detail(2)?.extract::<f64>()?.to_bits()),
        "combine" => Indexing::Combine(grouping()?, detail(1)?.extract()?),
        "count" => Indexing::Count(grouping()?),
        "reduce into" => Indexing::ReduceInto(grouping()?, aggregate()?, detail(2)?.is_truthy()?),
        "fill" => Indexing::Fill(grouping()?),
        "spread" => Indexing::Spread(grouping()?, detail(1)?.extract()?),
        "prepare" => Indexing::Prepare(grouping()?, detail(1)?.extract()?),
        "check offsets" => Indexing::CheckOffsets(detail(0)?.extract()?),
        _ => return Err(unknown()),
    };
    let listed: Vec<_> = operands.iter().collect();
    operate(operands.py(), &trace_among(&listed)?, Nature::Copy, &listed, |graph, dialect, operands| {
        let node = graph.indexed(indexing, dim, operands)?;
        graph.apply(dialect, Op::Clone, &[node.into()])
    })
}

/// The proxy that an array is, or else one for it in the current trace.
#[pyfunction]
pub fn proxy(array: Object<'_>) -> PyResult<Object<'_>> {
    let (listed, mut kept) = ([array], Vec::new());
    match input(&trace_among(&listed)?, &listed[0], kind_among(&listed), &mut kept)? {
        Input::Value(_) => Ok(kept.pop().unwrap_or_else(|| listed[0].clone())),
        _ => Err(Unfusable::new_err("an operand is not an array")),
    }
}

/// The dimensions along which an array repeats one element.
#[pyfunction]
pub fn repeated_dims(array: &Bound<'_, Traced>) -> PyResult<Vec<usize>> {
    let layout = array.get().trace.lock()?.layout(array.get().value);
    let repeats = |layout: &fuselane_graph::Layout, dim: usize| layout.strides[dim] == 0 && layout.shape[dim] > 1;
    Ok(layout.iter().flat_map(|layout| (0..layout.shape.len()).filter(move |&dim| repeats(layout, dim))).collect())
}

/// The number in an array of one element, for a result whose shape depends on it. It ends the kernel, but is no break.
#[pyfunction]
pub fn peek<'py>(array: &Object<'py>) -> PyResult<Object<'py>> {
    crate::traced::real(array)?.call_method0(intern!(array.py(), "item"))
}
