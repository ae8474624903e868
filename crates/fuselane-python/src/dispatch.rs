//! Sends each call on a proxy to its spelling in the vocabulary, or else breaks to the caller's library.

use fuselane::DType;
use fuselane_graph::{Number, Op};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyString, PyTuple};
use pyo3::{IntoPyObjectExt, intern};
use smallvec::SmallVec;

use crate::errors::{FuselaneError, TraceError, Unfusable};
use crate::host::{Kind, Library, Memory, memory_of};
use crate::trace::{Fit, Input, SharedTrace};
use crate::traced::Traced;
use crate::tree;

type Object<'py> = Bound<'py, PyAny>;

/// A function of `fuselane._tracing`, which holds the rare paths.
pub fn helper<'py>(py: Python<'py>, name: &str) -> PyResult<Object<'py>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    MODULE.get_or_try_init(py, || py.import("fuselane._tracing").map(Bound::unbind))?.bind(py).getattr(name)
}

/// What a library's function, method or attribute means.
///
/// A call with just the operands of `operation` records it. Any other goes to `adapter`, which calls spellings in turn.
#[pyclass(frozen, module = "fuselane._native")]
pub struct Spelling {
    op: Option<Op>,
    adapter: Option<Py<PyAny>>,
    /// The result is written to the first argument.
    is_in_place: bool,
    /// It is read without being called.
    pub is_property: bool,
}

#[pymethods]
impl Spelling {
    #[new]
    #[pyo3(signature = (operation=None, adapter=None, *, in_place=false, is_property=false))]
    fn new(operation: Option<&str>, adapter: Option<Py<PyAny>>, in_place: bool, is_property: bool) -> PyResult<Self> {
        let op = operation.map(|name| {
            Op::named(name).ok_or_else(|| PyValueError::new_err(format!("there is no operation {name:?}")))
        });
        Ok(Self { op: op.transpose()?, adapter, is_in_place: in_place, is_property })
    }

    #[pyo3(signature = (*arguments))]
    fn __call__<'py>(&self, arguments: &Bound<'py, PyTuple>) -> PyResult<Object<'py>> {
        let arguments: SmallVec<[_; 4]> = arguments.iter().collect();
        self.apply(&trace_among(&arguments)?, &arguments, None)
    }
}

impl Spelling {
    fn apply<'py>(
        &self,
        trace: &SharedTrace,
        arguments: &[Object<'py>],
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Object<'py>> {
        let mut keywords = keywords.filter(|keywords| !keywords.is_empty()).cloned();
        let mut target = arguments.first().filter(|_| self.is_in_place).cloned();
        if let Some(given) = &keywords
            && let Some(out) = given.get_item(intern!(given.py(), "out"))?
        {
            let rest = given.copy()?;
            rest.del_item(intern!(given.py(), "out"))?;
            keywords = Some(rest).filter(|rest| !rest.is_empty());
            // A ufunc's outputs come as a tuple.
            target = Some(out.cast_exact::<PyTuple>().map_or(Ok(out.clone()), |outs| outs.get_item(0))?)
                .filter(|out| !out.is_none());
        }
        let result = match (self.op, &self.adapter, arguments.first()) {
            (Some(op), _, Some(first)) if keywords.is_none() && takes(op, arguments.len()) => {
                operate(first.py(), trace, Ok(op), arguments)?
            }
            (_, Some(adapter), Some(first)) => {
                adapter.bind(first.py()).call(PyTuple::new(first.py(), arguments)?, keywords.as_ref())?
            }
            _ => return Err(Unfusable::new_err("these arguments are not fused")),
        };
        let Some(target) = target else { return Ok(result) };
        if let Ok(proxy) = target.cast_exact::<Traced>()
            && proxy.get().trace.lock()?.values[proxy.get().value].is_scalar
        {
            return Ok(result);
        }
        let is_empty_out = |tensor: &Object<'py>| {
            !self.is_in_place && tensor.call_method0("numel").and_then(|count| count.eq(0)).unwrap_or(false)
        };
        if is_empty_out(&target) {
            return Err(Unfusable::new_err("torch resizes an empty `out`"));
        }
        store(trace, &target, &result, Fit::Broadcast).map(|()| target)
    }
}

/// The last operands of `clamp` and `nan_to_num` may be left out.
fn takes(op: Op, operands: usize) -> bool {
    operands == op.arity() || (operands < op.arity() && matches!(op, Op::Clamp | Op::NanToNum))
}

fn trace_among(arguments: &[Object<'_>]) -> PyResult<SharedTrace> {
    let proxy = arguments.iter().find_map(|argument| argument.cast_exact::<Traced>().ok());
    proxy.map(|proxy| proxy.get().trace.clone()).ok_or_else(|| Unfusable::new_err("no operand is traced"))
}

/// The value of a Python bool, float, or int of up to 64 bits.
pub fn number(object: &Object<'_>) -> Option<Number> {
    if let Ok(float) = object.cast_exact::<PyFloat>() {
        Some(Number::Float(float.value()))
    } else if let Ok(flag) = object.cast_exact::<PyBool>() {
        Some(Number::Bool(flag.is_true()))
    } else {
        object.cast_exact::<PyInt>().ok()?.extract().ok().map(Number::Int)
    }
}

/// The engine's form of an operand. An untraced array gets a proxy, which `kept` holds while it is used.
fn input<'py>(trace: &SharedTrace, object: &Object<'py>, kind: Kind, kept: &mut Vec<Object<'py>>) -> PyResult<Input> {
    let py = object.py();
    if let Ok(proxy) = object.cast_exact::<Traced>() {
        return match proxy.get().trace.is(trace) {
            true => Ok(Input::Value(proxy.get().value)),
            false => input(trace, &proxy.get().escape(py)?, kind, kept),
        };
    }
    if let Some(number) = number(object) {
        return Ok(Input::Number(number));
    } else if object.is_none() {
        return Ok(Input::Absent);
    } else if let Some(memory) = memory_of(object)? {
        let value = trace.lock().map(|mut trace| {
            trace.is_replayable = false;
            trace.add_array(object.clone().unbind(), memory, true)
        })?;
        kept.push(Traced::new(py, trace, value, None)?);
        return Ok(Input::Value(value));
    }
    let (plain, dtype): (Object<'py>, Option<usize>) =
        helper(py, "as_number")?.call1((object, kind != Kind::Torch))?.extract()?;
    let number = number(&plain).ok_or_else(|| Unfusable::new_err("an integer has more than 64 bits"))?;
    Ok(dtype.map_or(Input::Number(number), |dtype| Input::Scalar(number, DType::ALL[dtype])))
}

fn kind_among(objects: &[Object<'_>]) -> Kind {
    objects.iter().find_map(|object| Some(object.cast_exact::<Traced>().ok()?.get().kind)).unwrap_or(Kind::NumPy)
}

fn operate<'py>(
    py: Python<'py>,
    trace: &SharedTrace,
    op: Result<Op, DType>,
    operands: &[Object<'py>],
) -> PyResult<Object<'py>> {
    let (kind, mut inputs, mut kept) = (kind_among(operands), [Input::Absent; 4], Vec::new());
    for (place, operand) in inputs.iter_mut().zip(operands) {
        *place = input(trace, operand, kind, &mut kept)?;
    }
    let value = trace.lock()?.operate(py, op, &mut inputs[..op.map_or(1, Op::arity)])?;
    Traced::new(py, trace, value, None)
}

/// A proxy for the present content of `array`.
pub fn snapshot<'py>(trace: &SharedTrace, array: &Object<'py>) -> PyResult<Object<'py>> {
    operate(array.py(), trace, Ok(Op::Clone), std::slice::from_ref(array))
}

pub fn store(trace: &SharedTrace, target: &Object<'_>, source: &Object<'_>, fit: Fit) -> PyResult<()> {
    let (kind, kept) = (kind_among(&[target.clone(), source.clone()]), &mut Vec::new());
    let (Input::Value(written), source) = (input(trace, target, kind, kept)?, input(trace, source, kind, kept)?) else {
        return Err(Unfusable::new_err("the target is not an array"));
    };
    trace.lock()?.write(target.py(), written, source, fit)
}

/// Writes `source`, broadcast and cast, over `target`.
#[pyfunction]
pub fn assign<'py>(target: Object<'py>, source: Object<'py>) -> PyResult<()> {
    store(&trace_among(&[target.clone(), source.clone()])?, &target, &source, Fit::Assignment)
}

/// A copy of `array` in the type with this code.
#[pyfunction]
pub fn cast(array: Object<'_>, dtype: usize) -> PyResult<Object<'_>> {
    let dtype = *DType::ALL.get(dtype).ok_or_else(|| PyValueError::new_err("there is no such type"))?;
    let operands = [array];
    operate(operands[0].py(), &trace_among(&operands)?, Err(dtype), &operands)
}

/// A proxy's type code, shape, GPU, and whether it requires a gradient.
#[pyfunction]
pub fn describe<'py>(array: &Bound<'py, Traced>) -> PyResult<(usize, Bound<'py, PyTuple>, Option<u16>, bool)> {
    let (trace, id) = (array.get().trace.lock()?, array.get().value);
    let value = &trace.values[id];
    Ok((value.dtype as usize, PyTuple::new(array.py(), &value.shape)?, value.place.gpu, trace.requires_grad(id)))
}

/// How the caller's library does it, on the real arguments.
#[derive(Clone, Copy)]
pub enum Callee<'a, 'py> {
    Function(&'a Object<'py>),
    /// Of the first argument.
    Method(&'a Bound<'py, PyString>),
    Attribute(&'a Bound<'py, PyString>),
}

impl<'py> Callee<'_, 'py> {
    fn key(&self) -> &Object<'py> {
        match self {
            Self::Function(function) => function,
            Self::Method(name) | Self::Attribute(name) => name.as_any(),
        }
    }

    fn call(self, arguments: &Bound<'py, PyTuple>, keywords: Option<&Bound<'py, PyDict>>) -> PyResult<Object<'py>> {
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
    let mut reason = None;
    if let Some(spelling) = spelling {
        match spelling.cast_exact::<Spelling>()?.get().apply(trace, arguments, keywords) {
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

/// Reports a break, or refuses it in a strict trace.
pub fn note_break(
    py: Python<'_>,
    trace: &SharedTrace,
    what: impl FnOnce() -> PyResult<String>,
    reason: Option<String>,
) -> PyResult<()> {
    let (is_strict, report) = trace.lock().map(|mut trace| {
        trace.is_replayable = false;
        (trace.is_strict, trace.report.as_ref().map(|report| report.clone_ref(py)))
    })?;
    if is_strict || report.is_some() {
        let found = helper(py, "locate_break")?.call1((what()?, reason))?;
        if is_strict {
            return Err(TraceError::new_err(found.call_method0("refusal")?.extract::<String>()?));
        }
        report.iter().try_for_each(|report| report.bind(py).append(("break", &found)))?;
    }
    Ok(())
}

/// Runs what is pending, lets the caller's library do the operation, and goes on with proxies for its results.
fn break_out<'py>(
    trace: &SharedTrace,
    callee: Callee<'_, 'py>,
    arguments: &[Object<'py>],
    keywords: Option<&Bound<'py, PyDict>>,
    reason: Option<String>,
) -> PyResult<Object<'py>> {
    let py = callee.key().py();
    let is_recording = trace.lock()?.is_recording();
    if is_recording {
        note_break(py, trace, || helper(py, "name_of")?.call1((callee.key(),))?.extract(), reason)?;
    }
    let (mut lent, mut untraced) = (Vec::<(Bound<'py, Traced>, Object<'py>)>::new(), Vec::new());
    let mut unwrap = |leaf: &Object<'py>| match leaf.cast_exact::<Traced>() {
        Ok(proxy) if proxy.get().trace.is(trace) => {
            trace.lock()?.check_visible_to_autograd(py, proxy.get().value)?;
            let known = lent.iter().rev().take(8).find(|(known, _)| known.is(proxy)).map(|(_, array)| array.clone());
            let array = known.map_or_else(|| trace.lock()?.real(py, proxy.get().value), Ok)?;
            lent.push((proxy.clone(), array.clone()));
            Ok(array)
        }
        Ok(stranger) => stranger.get().escape(py),
        Err(_) => {
            untraced.push(leaf.clone());
            Ok(leaf.clone())
        }
    };
    let both = (PyTuple::new(py, arguments)?, keywords).into_bound_py_any(py)?;
    let (arguments, keywords): (Bound<PyTuple>, Option<Bound<PyDict>>) = tree::map(&both, &mut unwrap)?.extract()?;
    let result = callee.call(&arguments, keywords.as_ref())?;
    if !is_recording {
        return Ok(result);
    }

    // The result may be a view of memory that untraced code holds.
    let (mut volatile, mut given): (Vec<Memory>, Vec<Memory>) = (Vec::new(), Vec::new());
    for object in &untraced {
        volatile.extend(memory_of(object)?);
    }
    for (proxy, array) in &lent {
        let Some(memory) = memory_of(array)? else { continue };
        let (mut trace, value) = (trace.lock()?, proxy.get().value);
        volatile.extend(trace.is_volatile(value).then(|| memory.clone()));
        trace.rebind(value, array.clone().unbind(), memory.clone());
        given.push(memory);
    }
    // Native code asks for a real array through these.
    let wants_real = matches!(callee, Callee::Method(name) if name.to_cow()?.starts_with("__"));
    let mut exposes = wants_real;
    let mut wrap = |leaf: &Object<'py>| {
        if wants_real || untraced.iter().any(|object| object.is(leaf)) {
            return Ok(leaf.clone());
        } else if let Some((proxy, _)) = lent.iter().find(|(_, array)| array.is(leaf)) {
            return Ok(proxy.clone().into_any());
        }
        let Some(memory) = memory_of(leaf)? else {
            exposes |= !tree::is_constant(leaf)?;
            return Ok(leaf.clone());
        };
        let is_volatile = volatile.iter().any(|other| other.overlaps(&memory));
        let value = trace.lock()?.add_array(leaf.clone().unbind(), memory, is_volatile);
        Traced::new(py, trace, value, None)
    };
    let result = tree::map(&result, &mut wrap)?;
    if exposes {
        let mut trace = trace.lock()?;
        given.iter().for_each(|memory| trace.expose(memory));
    }
    Ok(result)
}
