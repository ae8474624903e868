//! Sends each call on a proxy to its spelling in the vocabulary, or else breaks to the caller's library.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

use crate::breaks::break_out;
use crate::errors::{FuselaneError, Unfusable};
use crate::host::{Kind, Library};
use crate::operand::trace_among;
use crate::spelling::Spelling;
use crate::trace::SharedTrace;
use crate::tree::Object;

/// How the caller's library does it, on the real arguments.
#[derive(Clone, Copy)]
pub enum Callee<'a, 'py> {
    Function(&'a Object<'py>),
    /// Of the first argument.
    Method(&'a Bound<'py, PyString>),
    Attribute(&'a Bound<'py, PyString>),
}

impl<'py> Callee<'_, 'py> {
    pub fn key(&self) -> &Object<'py> {
        match self {
            Self::Function(function) => function,
            Self::Method(name) | Self::Attribute(name) => name.as_any(),
        }
    }

    pub fn call(self, arguments: &Bound<'py, PyTuple>, keywords: Option<&Bound<'py, PyDict>>) -> PyResult<Object<'py>> {
        match self {
            Self::Function(function) => function.call(arguments, keywords),
            Self::Method(name) => {
                arguments.get_item(0)?.call_method(name, arguments.get_slice(1, arguments.len()), keywords)
            }
            Self::Attribute(name) => arguments.get_item(0)?.getattr(name),
        }
    }
}

/// Records a call if the vocabulary of `library` has it, and otherwise breaks.
pub fn dispatch<'py>(
    trace: &SharedTrace,
    library: Option<Kind>,
    callee: Callee<'_, 'py>,
    arguments: &[Object<'py>],
    keywords: Option<&Bound<'py, PyDict>>,
) -> PyResult<Object<'py>> {
    let py = callee.key().py();
    let spelling = match library {
        Some(kind) if trace.lock()?.is_recording() => {
            Library::get(py, kind)?.vocabulary.bind(py).get_item(callee.key())?
        }
        _ => None,
    };
    apply_or_break(trace, spelling, callee, arguments, keywords)
}

fn apply_or_break<'py>(
    trace: &SharedTrace,
    spelling: Option<Object<'py>>,
    callee: Callee<'_, 'py>,
    arguments: &[Object<'py>],
    keywords: Option<&Bound<'py, PyDict>>,
) -> PyResult<Object<'py>> {
    let (py, mut reason) = (callee.key().py(), None);
    if let Some(spelling) = spelling {
        match spelling.cast_exact::<Spelling>()?.get().apply(py, trace, arguments, keywords) {
            Err(error) if error.is_instance_of::<Unfusable>(py) => reason = Some(error.value(py).to_string()),
            // The adapter has another signature, so this is a form that only the library knows, or a mistake.
            Err(error) if error.is_instance_of::<PyTypeError>(py) && !error.is_instance_of::<FuselaneError>(py) => {
                reason = Some("these arguments are not fused".to_owned());
            }
            outcome => return outcome,
        }
    }
    break_out(trace, callee, arguments, keywords, reason)
}

/// Records a call that no proxy would get to see, or else leaves it to `function`.
#[pyfunction]
#[pyo3(signature = (spelling, function, /, *arguments, **keywords))]
pub fn call<'py>(
    spelling: Object<'py>,
    function: &Object<'py>,
    arguments: &Bound<'py, PyTuple>,
    keywords: Option<&Bound<'py, PyDict>>,
) -> PyResult<Object<'py>> {
    let listed: Vec<_> = arguments.iter().collect();
    let Ok(trace) = trace_among(&listed) else { return function.call(arguments, keywords) };
    let spelling = trace.lock()?.is_recording().then_some(spelling);
    apply_or_break(&trace, spelling, Callee::Function(function), &listed, keywords)
}
