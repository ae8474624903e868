//! The vocabulary's native side: turns a call's Python operands into operations of a trace.

use fuselane::DType;
use fuselane_graph::{Number, Op};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyTuple};
use smallvec::SmallVec;

use crate::breaks::helper;
use crate::errors::Unfusable;
use crate::host::{Kind, memory_of};
use crate::trace::{Action, Fit, Input, SharedTrace};
use crate::traced::Traced;
use crate::tree::{self, Object};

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
    pub fn apply<'py>(
        &self,
        trace: &SharedTrace,
        arguments: &[Object<'py>],
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Object<'py>> {
        let (keywords, out) = tree::split_out(keywords)?;
        let target = match out {
            // A ufunc's outputs come as a tuple.
            Some(out) => Some(out.cast_exact::<PyTuple>().map_or(Ok(out.clone()), |outs| outs.get_item(0))?)
                .filter(|out| !out.is_none()),
            None => arguments.first().filter(|_| self.is_in_place).cloned(),
        };
        let result = match (self.op, &self.adapter, arguments.first()) {
            (Some(op), _, Some(first)) if keywords.is_none() && takes(op, arguments.len()) => {
                operate(first.py(), trace, Action::Apply(op), arguments)?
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
    action: Action,
    operands: &[Object<'py>],
) -> PyResult<Object<'py>> {
    let (kind, mut inputs, mut kept) = (kind_among(operands), [Input::Absent; 4], Vec::new());
    for (place, operand) in inputs.iter_mut().zip(operands) {
        *place = input(trace, operand, kind, &mut kept)?;
    }
    let arity = if let Action::Apply(op) = action { op.arity() } else { 1 };
    let value = trace.lock()?.operate(py, action, &mut inputs[..arity])?;
    Traced::new(py, trace, value, None)
}

/// A proxy for the present content of `array`.
pub fn snapshot<'py>(trace: &SharedTrace, array: &Object<'py>) -> PyResult<Object<'py>> {
    operate(array.py(), trace, Action::Apply(Op::Clone), std::slice::from_ref(array))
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
    operate(operands[0].py(), &trace_among(&operands)?, Action::Cast(dtype), &operands)
}

/// A proxy's type code, shape, GPU, and whether it requires a gradient.
#[pyfunction]
pub fn describe<'py>(array: &Bound<'py, Traced>) -> PyResult<(usize, Bound<'py, PyTuple>, Option<u16>, bool)> {
    let (trace, id) = (array.get().trace.lock()?, array.get().value);
    let value = &trace.values[id];
    Ok((value.dtype as usize, PyTuple::new(array.py(), &value.shape)?, value.place.gpu, trace.requires_grad(id)))
}
