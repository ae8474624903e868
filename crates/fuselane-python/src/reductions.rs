//! The reductions that the vocabulary calls by name.

use fuselane_graph::{Aggregate, Error, NodeId, Op, Operand, Over};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::operand::{operate, trace_among};
use crate::trace::Nature;
use crate::tree::Object;

/// Dimensions, or `None` for all, and whether they stay in the result.
type Dims = (Option<Vec<isize>>, bool);

fn over((dims, keeps): Dims) -> Over {
    Over { dims: dims.map(Into::into), keeps }
}

fn array(operand: Operand) -> Result<NodeId, Error> {
    if let Operand::Node(node) = operand { Ok(node) } else { Err(Error::Unsupported("a reduction of a number")) }
}

/// The [`Aggregate`] with this name.
#[pyfunction]
#[pyo3(signature = (name, setting, dims, *operands))]
pub fn aggregate<'py>(name: &str, setting: f64, dims: Dims, operands: &Bound<'py, PyTuple>) -> PyResult<Object<'py>> {
    let aggregate = Aggregate::named(name).ok_or_else(|| PyValueError::new_err("there is no such reduction"))?;
    let listed: Vec<_> = operands.iter().collect();
    operate(operands.py(), &trace_among(&listed)?, Nature::Reduction, &listed, |graph, dialect, operands| {
        let node = graph.aggregate(dialect, (aggregate, setting), &over(dims), array(operands[0])?, &operands[1..])?;
        graph.apply(dialect, Op::Clone, &[node.into()])
    })
}

/// What a combiner gets in the place of a value of `model`.
#[pyfunction]
pub fn stand_in(model: Object<'_>) -> PyResult<Object<'_>> {
    let listed = [model];
    operate(listed[0].py(), &trace_among(&listed)?, Nature::Copy, &listed, |graph, _, operands| {
        graph.stand_in(array(operands[0])?)
    })
}

/// A part of a reduction by a user's combiner; see [`fuselane_graph::Graph::reduce_by`] for the operands.
#[pyfunction]
pub fn reduce_by<'py>(py: Python<'py>, part: usize, dims: Dims, operands: Vec<Object<'py>>) -> PyResult<Object<'py>> {
    operate(py, &trace_among(&operands)?, Nature::Reduction, &operands, |graph, dialect, operands| {
        let node = graph.reduce_by(part, &over(dims), operands)?;
        graph.apply(dialect, Op::Clone, &[node.into()])
    })
}
