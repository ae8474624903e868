//! Nested tuples, lists and dicts, as arguments and results.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple, PyType};

pub type Object<'py> = Bound<'py, PyAny>;

/// Deeper nesting, as in a list that holds itself, counts as an opaque object.
pub const MOST_DEPTH: usize = 32;

pub fn is_container(object: &Object<'_>) -> bool {
    object.is_instance_of::<PyTuple>()
        || object.is_exact_instance_of::<PyList>()
        || object.is_exact_instance_of::<PyDict>()
}

/// The items of a container; a dict's keys and values alternate.
pub fn items<'py>(object: &Bound<'py, PyAny>) -> Option<Vec<Bound<'py, PyAny>>> {
    if let Ok(tuple) = object.cast::<PyTuple>() {
        // A subclass with a `__dict__` may hold more than its items.
        let is_plain =
            tuple.is_exact_instance_of::<PyTuple>() || !tuple.hasattr(intern!(object.py(), "__dict__")).unwrap_or(true);
        is_plain.then(|| tuple.iter().collect())
    } else if let Ok(list) = object.cast_exact::<PyList>() {
        Some(list.iter().collect())
    } else {
        object.cast_exact::<PyDict>().ok().map(|dict| dict.iter().flat_map(|(key, value)| [key, value]).collect())
    }
}

/// A container of this type; the reverse of [`items`].
pub fn build<'py>(ty: &Bound<'py, PyType>, items: Vec<Bound<'py, PyAny>>) -> PyResult<Bound<'py, PyAny>> {
    let py = ty.py();
    if ty.is(py.get_type::<PyList>()) {
        return Ok(PyList::new(py, items)?.into_any());
    }
    if ty.is(py.get_type::<PyDict>()) {
        let dict = PyDict::new(py);
        items.chunks(2).try_for_each(|pair| dict.set_item(&pair[0], &pair[1]))?;
        return Ok(dict.into_any());
    }
    let tuple = PyTuple::new(py, items)?;
    if ty.is(py.get_type::<PyTuple>()) {
        return Ok(tuple.into_any());
    }
    ty.getattr_opt(intern!(py, "_make"))?.unwrap_or_else(|| ty.clone().into_any()).call1((tuple,))
}

/// A call's keywords without `out`, and the value of that.
pub type SplitKeywords<'py> = (Option<Bound<'py, PyDict>>, Option<Object<'py>>);

/// Takes `out` from a call's keywords, without changing the caller's dict. `out=None` counts as none.
pub fn split_out<'py>(keywords: Option<&Bound<'py, PyDict>>) -> PyResult<SplitKeywords<'py>> {
    let Some(keywords) = keywords.filter(|keywords| !keywords.is_empty()) else { return Ok((None, None)) };
    let name = intern!(keywords.py(), "out");
    let Some(out) = keywords.get_item(name)? else { return Ok((Some(keywords.clone()), None)) };
    let rest = keywords.copy()?;
    rest.del_item(name)?;
    Ok((Some(rest).filter(|rest| !rest.is_empty()), Some(out).filter(|out| !out.is_none())))
}

pub fn are_same(one: &[Bound<'_, PyAny>], other: &[Bound<'_, PyAny>]) -> bool {
    one.len() == other.len() && one.iter().zip(other).all(|(a, b)| a.is(b))
}

/// Whether `object` is `None`, a bool, an int, a float or a str.
#[inline]
pub fn is_plain(object: &Bound<'_, PyAny>) -> bool {
    object.is_exact_instance_of::<PyFloat>()
        || object.is_exact_instance_of::<PyInt>()
        || object.is_none()
        || object.is_exact_instance_of::<PyBool>()
        || object.is_exact_instance_of::<PyString>()
}

/// Whether a leaf can never change.
pub fn is_constant(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    static IS_CONSTANT: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
    Ok(is_plain(object)
        || IS_CONSTANT.import(object.py(), "fuselane._purity", "is_constant")?.call1((object,))?.is_truthy()?)
}

pub trait Mapper<'py> {
    fn leaf(&mut self, leaf: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>>;

    /// Sees each container beside its replacement, which may be the container itself.
    fn container(&mut self, _original: &Bound<'py, PyAny>, replacement: Bound<'py, PyAny>) -> Bound<'py, PyAny> {
        replacement
    }
}

impl<'py, F: FnMut(&Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>>> Mapper<'py> for F {
    fn leaf(&mut self, leaf: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self(leaf)
    }
}

/// `object` with its leaves replaced. A container whose leaves all stay is not copied.
pub fn map<'py>(object: &Bound<'py, PyAny>, mapper: &mut impl Mapper<'py>) -> PyResult<Bound<'py, PyAny>> {
    fn descend<'py>(
        object: &Bound<'py, PyAny>,
        mapper: &mut impl Mapper<'py>,
        depth: usize,
    ) -> PyResult<Bound<'py, PyAny>> {
        let Some(old) = items(object).filter(|_| depth < MOST_DEPTH) else {
            return if is_plain(object) { Ok(object.clone()) } else { mapper.leaf(object) };
        };
        // Keys are left alone: an array as a key stands for its identity.
        let is_key = |place: usize| place.is_multiple_of(2) && object.is_exact_instance_of::<PyDict>();
        let new = old
            .iter()
            .enumerate()
            .map(|(place, item)| if is_key(place) { Ok(item.clone()) } else { descend(item, mapper, depth + 1) });
        let new = new.collect::<PyResult<Vec<_>>>()?;
        let replacement = if are_same(&old, &new) { object.clone() } else { build(&object.get_type(), new)? };
        Ok(mapper.container(object, replacement))
    }
    descend(object, mapper, 0)
}
