//! Views of proxies. They move no data, and the caller's library can make each again from the real array.

use fuselane_graph::{Axis, Op, Shape, View, inferred_shape};
use pyo3::exceptions::PyIndexError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyEllipsis, PyInt, PySlice, PyTuple};

use crate::errors::{Unfusable, from_graph};
use crate::host::{Kind, Library};
use crate::trace::{Derivation, Transform};
use crate::traced::Traced;

pub fn getitem(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
    static GETITEM: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    GETITEM.import(py, "operator", "getitem")
}

/// The proxy for `function(source, argument)`, which is the view that `make` gives for the source's shape.
fn derive<'py>(
    source: &Bound<'py, Traced>,
    function: &Bound<'py, PyAny>,
    argument: &Bound<'py, PyAny>,
    make: impl FnOnce(&[usize]) -> PyResult<Transform>,
) -> PyResult<Bound<'py, PyAny>> {
    let Traced { trace, value, .. } = source.get();
    let (shape, is_scalar) =
        trace.lock().map(|trace| (trace.values[*value].shape.clone(), trace.values[*value].is_scalar))?;
    if is_scalar {
        return Err(Unfusable::new_err("a NumPy scalar has no views"));
    }
    let view = make(&shape)?;
    let derivation =
        Derivation { source: *value, function: function.clone().unbind(), argument: argument.clone().unbind() };
    let derived = trace.lock()?.add_view(source.py(), view, derivation)?;
    Traced::new(source.py(), trace, derived, Some(source.clone().unbind()))
}

/// `source[key]`, for a key of integers, slices, `None` and `...`.
#[pyfunction]
pub fn index<'py>(source: &Bound<'py, Traced>, key: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let items: Vec<_> = key.cast_exact::<PyTuple>().map_or_else(|_| vec![key.clone()], |tuple| tuple.iter().collect());
    let kind = source.get().kind;
    derive(source, getitem(source.py())?, key, |shape| indexed(shape, &items, kind).map(Transform::View))
}

fn indexed(shape: &[usize], items: &[Bound<'_, PyAny>], kind: Kind) -> PyResult<View> {
    let is_whole_or_none = |object: Bound<'_, PyAny>| object.is_none() || object.is_exact_instance_of::<PyInt>();
    let is_simple_slice = |item: &Bound<'_, PyAny>| {
        let py = item.py();
        let parts = [intern!(py, "start"), intern!(py, "stop"), intern!(py, "step")];
        item.is_exact_instance_of::<PySlice>()
            && parts.into_iter().all(|part| item.getattr(part).is_ok_and(is_whole_or_none))
    };
    let ellipses = items.iter().filter(|item| item.is_instance_of::<PyEllipsis>()).count();
    let consumed = items.iter().filter(|item| item.is_exact_instance_of::<PyInt>() || is_simple_slice(item)).count();
    if ellipses > 1 || consumed + ellipses + items.iter().filter(|item| item.is_none()).count() < items.len() {
        return Err(Unfusable::new_err("only integers, slices, None and one ... are fused as indices"));
    }
    let too_many = || PyIndexError::new_err(format!("{consumed} indices are too many for {} dimensions", shape.len()));
    let skipped = shape.len().checked_sub(consumed).ok_or_else(too_many)?;

    let mut view = View { shape: Shape::new(), axes: Default::default() };
    let keep_whole = |view: &mut View, count: usize| {
        for _ in 0..count {
            view.shape.push(shape[view.axes.len()]);
            view.axes.push(Axis::following(view.shape.len() - 1));
        }
    };
    for item in items {
        if item.is_none() {
            view.shape.push(1);
        } else if item.is_instance_of::<PyEllipsis>() {
            keep_whole(&mut view, skipped);
        } else if let Ok(slice) = item.cast_exact::<PySlice>() {
            let range = slice.indices(shape[view.axes.len()] as isize)?;
            if range.step < 0 && kind == Kind::Torch {
                return Err(Unfusable::new_err("torch has no negative steps"));
            }
            let (start, step) = (
                if range.slicelength > 0 { range.start } else { 0 },
                if range.slicelength > 1 { range.step } else { 1 },
            );
            view.axes.push(Axis { start: start as usize, along: Some((view.shape.len(), step)) });
            view.shape.push(range.slicelength);
        } else {
            let size = shape[view.axes.len()] as isize;
            let position = item.extract::<isize>().ok().filter(|position| (-size..size).contains(position));
            let outside = || {
                PyIndexError::new_err(format!(
                    "index {item} is out of bounds for dimension {} of size {size}",
                    view.axes.len()
                ))
            };
            view.axes.push(Axis::fixed(position.ok_or_else(outside)?.rem_euclid(size) as usize));
        }
    }
    let rest = shape.len() - view.axes.len();
    keep_whole(&mut view, rest);
    if kind == Kind::NumPy && view.shape.is_empty() && ellipses == 0 {
        return Err(Unfusable::new_err("it takes a single element"));
    }
    Ok(view)
}

fn adapter_function<'py>(source: &Bound<'py, Traced>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    Library::get(source.py(), source.get().kind)?.adapter.bind(source.py()).getattr(name)
}

/// `source` with its dimensions in this order.
#[pyfunction]
pub fn permute<'py>(source: &Bound<'py, Traced>, order: Vec<usize>) -> PyResult<Bound<'py, PyAny>> {
    derive(source, &adapter_function(source, "permute")?, PyTuple::new(source.py(), &order)?.as_any(), |shape| {
        View::permutation(shape, &order)
            .map(Transform::View)
            .ok_or_else(|| Unfusable::new_err("the dimensions are no permutation"))
    })
}

/// `source` broadcast to `shape`.
#[pyfunction]
pub fn expand<'py>(source: &Bound<'py, Traced>, shape: Vec<isize>) -> PyResult<Bound<'py, PyAny>> {
    let sizes: Result<Shape, _> = shape.iter().map(|&size| usize::try_from(size)).collect();
    let sizes = sizes.map_err(|_| Unfusable::new_err("a size is negative"))?;
    derive(source, &adapter_function(source, "expand")?, PyTuple::new(source.py(), &shape)?.as_any(), |own| {
        View::broadcast(own, &sizes).map(Transform::View).map_err(from_graph)
    })
}

/// `source` in `shape`, of which one size may be -1; `None` if that takes a copy.
#[pyfunction]
pub fn reshape<'py>(source: &Bound<'py, Traced>, shape: Vec<isize>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let layout = source
        .get()
        .trace
        .lock()?
        .layout(source.get().value)
        .ok_or_else(|| Unfusable::new_err("the array may be a copy"))?;
    let sizes = inferred_shape(layout.count(), &shape)
        .ok_or_else(|| Unfusable::new_err("the shape has another number of elements"))?;
    let transform =
        View::with_other_ones(&layout.shape, &sizes).map_or_else(|| Transform::Reshape(sizes.clone()), Transform::View);
    let view = || {
        derive(source, &adapter_function(source, "reshape")?, PyTuple::new(source.py(), &sizes)?.as_any(), |_| {
            Ok(transform)
        })
    };
    layout.reshaped(&sizes).map(|_| view()).transpose()
}

/// Whether the array is, or in unfused code would be, in row-major order without gaps.
#[pyfunction]
pub fn is_contiguous(array: &Bound<'_, Traced>) -> PyResult<bool> {
    let layout = array.get().trace.lock()?.layout(array.get().value);
    layout.map(|layout| layout.is_contiguous()).ok_or_else(|| Unfusable::new_err("the array may be a copy"))
}

/// The view `function(source, argument)`, which is the operation `name` of each element, or with a type code its bits.
#[pyfunction]
pub fn reinterpret<'py>(
    source: &Bound<'py, Traced>,
    meaning: &Bound<'py, PyAny>,
    function: &Bound<'py, PyAny>,
    argument: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let own = source.get().trace.lock()?.values[source.get().value].dtype;
    let transform = match meaning.extract::<usize>() {
        Ok(code) => {
            Some(crate::operand::dtype_of(code)?).filter(|dtype| dtype.size() == own.size()).map(Transform::Bitcast)
        }
        Err(_) => Op::named(&meaning.extract::<String>()?)
            .filter(|&op| op == Op::Detach || own.part() != own)
            .map(Transform::Apply),
    };
    derive(source, function, argument, |_| transform.ok_or_else(|| Unfusable::new_err("the types do not allow it")))
}
