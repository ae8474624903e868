//! The operations that the vocabulary calls by name, because they take more than operands. Each gives a fresh array.

use fuselane_graph::{
    Dialect, Distribution, Effect, Error, Graph, NodeId, Number, Op, Operand, Rearrangement, Shape, Source,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::errors::Unfusable;
use crate::host::{Kind, Place};
use crate::operand::{dtype_of, operate, trace_among};
use crate::seed::Seed;
use crate::trace::{Input, Nature};
use crate::traced::Traced;
use crate::tree::Object;

/// A library's name, and a GPU's number.
type Location<Name = String> = (Name, Option<u16>);

fn place_of((library, gpu): Location) -> PyResult<Place> {
    Ok(Place { kind: Kind::named(&library).ok_or_else(|| PyValueError::new_err("there is no such library"))?, gpu })
}

fn shape_of(sizes: Vec<isize>) -> PyResult<Shape> {
    sizes
        .into_iter()
        .map(usize::try_from)
        .collect::<Result<_, _>>()
        .map_err(|_| Unfusable::new_err("a size is negative"))
}

/// An operation whose first operand must be an array.
fn on_array<'py>(
    nature: Nature,
    operands: &[Object<'py>],
    build: impl FnOnce(&mut Graph, NodeId, &[Operand]) -> Result<NodeId, Error>,
) -> PyResult<Object<'py>> {
    operate(operands[0].py(), &trace_among(operands)?, nature, operands, |graph, _, operands| match operands[0] {
        Operand::Node(node) => build(graph, node, &operands[1..]),
        _ => Err(Error::Unsupported("a number in the place of an array")),
    })
}

/// A copy of `array` in the type with this code.
#[pyfunction]
pub fn cast(array: Object<'_>, dtype: usize) -> PyResult<Object<'_>> {
    let dtype = dtype_of(dtype)?;
    on_array(Nature::Copy, &[array], |graph, node, _| {
        let cast = graph.cast(node, dtype);
        graph.apply(Dialect::default(), Op::Clone, &[cast.into()])
    })
}

/// A copy of the bits of `array` in the type with this code.
#[pyfunction]
pub fn bitcast(array: Object<'_>, dtype: usize) -> PyResult<Object<'_>> {
    let dtype = dtype_of(dtype)?;
    on_array(Nature::Copy, &[array], |graph, node, _| graph.bitcast(node, dtype))
}

/// `value` in the type with this code, with the shape and the order of dimensions of `model`.
#[pyfunction]
pub fn full_like<'py>(model: Object<'py>, value: Object<'py>, dtype: usize) -> PyResult<Object<'py>> {
    let dtype = dtype_of(dtype)?;
    on_array(Nature::Copy, &[model, value], |graph, model, rest| {
        let value = graph.converted(rest[0], dtype)?;
        let value = graph.broadcast(value, &graph[model].shape.clone())?;
        graph.fill(model, value)
    })
}

/// A row-major array of one number.
#[pyfunction]
pub fn full<'py>(location: Location, shape: Vec<isize>, value: Object<'py>, dtype: usize) -> PyResult<Object<'py>> {
    let (place, shape, dtype) = (place_of(location)?, shape_of(shape)?, dtype_of(dtype)?);
    if value.is_exact_instance_of::<Traced>() || crate::host::Library::of(&value)?.is_some() {
        return Err(Unfusable::new_err("the value is an array"));
    }
    operate(value.py(), &trace_among(&[])?, Nature::Source(place), &[value], |graph, _, operands| {
        let value = graph.converted(operands[0], dtype)?;
        graph.broadcast(value, &shape)
    })
}

/// `start + step * i` for each `i` below `count`. Both are plain numbers.
#[pyfunction]
pub fn arange<'py>(
    location: Location,
    count: usize,
    start: Object<'py>,
    step: Object<'py>,
    dtype: usize,
) -> PyResult<Object<'py>> {
    let (place, dtype, py) = (place_of(location)?, dtype_of(dtype)?, start.py());
    if [&start, &step].into_iter().any(|number| crate::operand::number(number).is_none()) {
        return Err(Unfusable::new_err("its bounds are not plain numbers"));
    }
    operate(py, &trace_among(&[])?, Nature::Source(place), &[start, step], |graph, _, operands| {
        graph.arange(count, operands[0], operands[1], dtype)
    })
}

/// Row-major random numbers: standard normal ones, or else uniform ones from 0 up to 1.
#[pyfunction]
pub fn random<'py>(
    py: Python<'py>,
    location: Location,
    shape: Vec<isize>,
    dtype: usize,
    is_normal: bool,
) -> PyResult<Object<'py>> {
    let (trace, place, shape, dtype) = (trace_among(&[])?, place_of(location)?, shape_of(shape)?, dtype_of(dtype)?);
    let distribution = if is_normal { Distribution::Normal } else { Distribution::Uniform };
    let Seed { array, salt, draw } = trace.lock()?.seed(py, place)?;
    let value = trace.lock()?.operate(py, Nature::Copy, &mut [Input::Value(array)], |graph, _, operands| {
        let salt = salt.map_or(Number::Int(0).into(), |(salt, name)| Operand::Argument(Number::Int(salt), name));
        let seed = graph.apply(Dialect::default(), Op::Add, &[operands[0], salt])?;
        graph.random(distribution, seed, draw, &shape, dtype)
    })?;
    Traced::new(py, &trace, value, None)
}

/// The call's random numbers come from this int64 array of one element, which must stay named.
#[pyfunction]
pub fn use_seed(seed: &Bound<'_, Traced>) -> PyResult<()> {
    seed.get().trace.lock()?.seed = Some(Seed::of(seed.get().value));
    Ok(())
}

/// The sum over the dimensions in which `kept` has size 1, as an array of this shape.
#[pyfunction]
pub fn sum_to<'py>(array: Bound<'py, Traced>, kept: Vec<usize>, shape: Vec<usize>) -> PyResult<Object<'py>> {
    let is_for_gpu = is_on_gpu(&array)?;
    on_array(Nature::Reduction, &[array.into_any()], |graph, node, _| {
        let sum = graph.sum_to(node, &kept, is_for_gpu)?;
        let sum = graph.reshape(sum, &shape)?;
        graph.apply(Dialect::default(), Op::Contiguous, &[sum.into()])
    })
}

/// The gradient of `source`, given that of `result`. It is refused if a kernel has ended between the two.
#[pyfunction]
pub fn gradient<'py>(source: Bound<'py, Traced>, result: Object<'py>, seed: Object<'py>) -> PyResult<Object<'py>> {
    let is_for_gpu = is_on_gpu(&source)?;
    on_array(Nature::Copy, &[source.into_any(), result, seed], |graph, source, rest| {
        match (&graph[source].source, rest) {
            (Source::Apply(..), &[Operand::Node(result), Operand::Node(seed)]) => {
                graph.gradient_of(source, [result, seed], is_for_gpu)
            }
            _ => Err(Error::Unsupported("a gradient across two kernels")),
        }
    })
}

fn is_on_gpu(array: &Bound<'_, Traced>) -> PyResult<bool> {
    Ok(array.get().trace.lock()?.values[array.get().value].place.gpu.is_some())
}

/// `array` with zeros where `uniform` is below `rate`, and the rest scaled up to match.
#[pyfunction]
pub fn dropout<'py>(array: Object<'py>, rate: Object<'py>, uniform: Object<'py>) -> PyResult<Object<'py>> {
    on_array(Nature::Copy, &[array, rate, uniform], |graph, value, rest| {
        let uniform = graph.converted(rest[1], fuselane::DType::Float32)?;
        graph.dropout(value, rest[0], uniform)
    })
}

/// `debug_print` under `name`, or `clock` if there is none.
#[pyfunction]
pub fn effect<'py>(array: Object<'py>, name: Option<&str>) -> PyResult<Object<'py>> {
    on_array(Nature::Effect, &[array], |graph, node, _| {
        graph.effect(name.map_or(Effect::Clock, |name| Effect::Print(name.into())), node)
    })
}

/// The rearrangement with this name; see [`Rearrangement`] for its parameters.
#[pyfunction]
#[pyo3(signature = (name, parameters, *operands))]
pub fn rearrange<'py>(name: &str, parameters: Vec<isize>, operands: &Bound<'py, PyTuple>) -> PyResult<Object<'py>> {
    let (kind, nature) = match name {
        "reshape" => (Rearrangement::Reshape, Nature::Copy),
        "slice" => (Rearrangement::Slice, Nature::Copy),
        "flip" => (Rearrangement::Flip, Nature::Shift(1)),
        "roll" => (Rearrangement::Roll, Nature::Shift(1)),
        "repeat" => (Rearrangement::Repeat, Nature::Shift(1)),
        "diff" => (Rearrangement::Diff, Nature::Shift(2)),
        "pad" => (Rearrangement::Pad, Nature::Copy),
        "slice_scatter" => (Rearrangement::SliceScatter, Nature::Copy),
        "stack" => (Rearrangement::Stack, Nature::Copy),
        "cat" => (Rearrangement::Cat, Nature::Copy),
        _ => return Err(PyValueError::new_err(format!("there is no rearrangement {name:?}"))),
    };
    let listed: Vec<_> = operands.iter().collect();
    operate(operands.py(), &trace_among(&listed)?, nature, &listed, |graph, dialect, operands| {
        let node = graph.rearrange(dialect, kind, &parameters, operands)?;
        graph.apply(dialect, if kind == Rearrangement::Reshape { Op::Contiguous } else { Op::Clone }, &[node.into()])
    })
}

/// A proxy's type code, shape and location, and whether it requires a gradient.
#[pyfunction]
pub fn describe<'py>(
    array: &Bound<'py, Traced>,
) -> PyResult<(usize, Bound<'py, PyTuple>, Location<&'static str>, bool)> {
    let (mut trace, id) = (array.get().trace.lock()?, array.get().value);
    let (requires_grad, value) = (trace.requires_grad(id), &trace.values[id]);
    Ok((
        value.dtype as usize,
        PyTuple::new(array.py(), &value.shape)?,
        (value.place.kind.name(), value.place.gpu),
        requires_grad,
    ))
}

/// Asks a library about a setting, so that a trace is replayed only while the answer stays the same object.
#[pyfunction]
pub fn consult(query: Object<'_>) -> PyResult<Object<'_>> {
    trace_among(&[])?.lock()?.consult(query)
}

/// Where the first array of the current fused call is, if it has one.
#[pyfunction]
pub fn location() -> PyResult<Option<Location<&'static str>>> {
    Ok(trace_among(&[])?.lock()?.values.first().map(|value| (value.place.kind.name(), value.place.gpu)))
}
