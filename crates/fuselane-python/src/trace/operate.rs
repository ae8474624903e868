//! Adds operations to the pending graph, and flushes first where putting them off would change the result.

use fuselane::DType;
use fuselane_graph::{Dialect, Kind as TypeKind, NodeId, Op, Operand, Shape};
use pyo3::intern;
use pyo3::prelude::*;

use super::{Array, Input, Trace, ValueId};
use crate::errors::{DeviceError, GradientError, Unfusable, from_graph};
use crate::host::{Kind, Library, Place};

/// A longer graph, or one with more inputs, is cut into several kernels.
const MOST_NODES: usize = 2048;
const MOST_INPUTS: usize = 128;
/// Each view of a computed value computes it again, so long chains of stencils would grow out of hand.
const MOST_VIEW_DEPTH: u8 = 3;
/// Up to this size, copying a volatile array costs less than ending the kernel.
const CHEAP_COPY_BYTES: usize = 256 << 10;

#[derive(Clone, Copy)]
pub enum Action {
    Apply(Op),
    /// A copy in this type.
    Cast(DType),
}

impl Trace {
    pub fn operate(&mut self, py: Python<'_>, action: Action, inputs: &mut [Input]) -> PyResult<ValueId> {
        let place = self.common_place(py, inputs)?;
        self.make_ready(py, place, inputs)?;
        let mut operands = [Operand::Absent; 4];
        let operands = &mut operands[..inputs.len()];
        for (operand, &input) in operands.iter_mut().zip(&*inputs) {
            *operand = self.operand(py, input)?;
        }
        let node = match (action, operands[0]) {
            (Action::Apply(op), _) => {
                self.autocast(py, place, op, operands)?;
                let dialect = self.dialect(py, place, operands)?;
                self.pending.graph.apply(dialect, op, operands).map_err(from_graph)?
            }
            (Action::Cast(dtype), Operand::Node(node)) => {
                let cast = self.pending.graph.cast(node, dtype);
                self.pending.graph.apply(Dialect::default(), Op::Clone, &[cast.into()]).map_err(from_graph)?
            }
            (Action::Cast(_), _) => return Err(Unfusable::new_err("only arrays can be cast")),
        };
        let (dtype, shape) = (self.pending.graph[node].dtype, Shape::from_slice(&self.pending.graph[node].shape));
        let view_depth = values_of(inputs).map(|value| self.view_depth(value)).max().unwrap_or(0);
        let id = self.add_value(place, dtype, shape);
        let value = &mut self.values[id];
        value.is_scalar = place.kind == Kind::NumPy
            && value.shape.is_empty()
            && !matches!(action, Action::Cast(_) | Action::Apply(Op::Where | Op::Clone));
        (value.node, value.view_depth) = (Some(node), view_depth);
        self.pending.values.push(id);
        self.flush_if_urgent(py)?;
        Ok(id)
    }

    pub(super) fn flush_if_urgent(&mut self, py: Python<'_>) -> PyResult<()> {
        if self.pending.is_urgent { self.flush(py) } else { Ok(()) }
    }

    /// Where the arrays among `inputs` are. As in torch, a CPU tensor of no dimensions may join GPU tensors.
    pub(super) fn common_place(&mut self, py: Python<'_>, inputs: &mut [Input]) -> PyResult<Place> {
        let places = || values_of(inputs).map(|value| self.values[value].place);
        let place = places()
            .find(|place| place.gpu.is_some())
            .or(places().next())
            .ok_or_else(|| Unfusable::new_err("no operand is an array"))?;
        for input in inputs {
            let Input::Value(value) = *input else { continue };
            let (other, dtype) = (self.values[value].place, self.values[value].dtype);
            if other.kind == Kind::Torch
                && place.kind == Kind::Torch
                && other.gpu.is_none()
                && place.gpu.is_some()
                && self.values[value].shape.is_empty()
            {
                self.check_gradient(py, value)?;
                self.is_replayable = false;
                let is_current = self.array(value).is_some() && self.pending.writes.is_empty();
                let tensor = match self.object(value).filter(|_| is_current) {
                    Some(object) => object.bind(py).clone(),
                    None => self.real(py, value)?,
                };
                let number = crate::spelling::number(&tensor.call_method0(intern!(py, "item"))?);
                *input = Input::Scalar(number.ok_or_else(|| Unfusable::new_err("a scalar is out of range"))?, dtype);
            } else if other.gpu != place.gpu {
                return Err(DeviceError::new_err(format!(
                    "the arrays are on different devices, {place} and {other}; move them to one"
                )));
            } else if other.kind != place.kind {
                return Err(Unfusable::new_err("the arrays come from different libraries"));
            }
        }
        Ok(place)
    }

    /// Flushes if the pending graph cannot take an operation on `inputs`.
    pub(super) fn make_ready(&mut self, py: Python<'_>, place: Place, inputs: &[Input]) -> PyResult<()> {
        let pending = &self.pending;
        let mut must_flush = pending.place.is_some_and(|other| other != place)
            || pending.graph.nodes().len() >= MOST_NODES
            || pending.inputs.len() >= MOST_INPUTS;
        for value in values_of(inputs) {
            self.check_gradient(py, value)?;
            must_flush |= self.view_depth(value) > MOST_VIEW_DEPTH || self.meets_write(value, false);
        }
        if must_flush {
            self.flush(py)?;
        }
        self.pending.place = Some(place);
        Ok(())
    }

    fn view_depth(&self, value: ValueId) -> u8 {
        let base = &self.values[self.base(value)];
        let is_computed =
            base.node.is_some_and(|node| !matches!(self.pending.graph[node].source, fuselane_graph::Source::Input(_)));
        base.view_depth + u8::from(is_computed && self.view(value).is_some())
    }

    pub(super) fn check_gradient(&mut self, py: Python<'_>, value: ValueId) -> PyResult<()> {
        if self.requires_grad(value) && self.consult(torch_setting(py, intern!(py, "is_grad_enabled"))?)?.is_truthy()? {
            return Err(GradientError::new_err(
                "a tensor requires a gradient, and fuselane does not compute gradients. \
                 Call the function under torch.no_grad(), or detach the tensor.",
            ));
        }
        self.check_visible_to_autograd(py, value)
    }

    /// A custom `autograd.Function` turns gradients off in its `forward`, and cannot attach its own to a proxy.
    pub fn check_visible_to_autograd(&self, py: Python<'_>, value: ValueId) -> PyResult<()> {
        if self.had_gradients
            && self.requires_grad(value)
            && torch_setting(py, intern!(py, "is_in_custom_forward"))?.call0()?.is_truthy()?
        {
            return Err(GradientError::new_err(
                "a tensor that requires a gradient reaches an autograd.Function inside a fused function",
            ));
        }
        Ok(())
    }

    pub(super) fn operand(&mut self, py: Python<'_>, input: Input) -> PyResult<Operand> {
        Ok(match input {
            Input::Value(value) => self.read(py, value)?.into(),
            Input::Number(number) => number.into(),
            Input::Scalar(number, dtype) => self.pending.graph.scalar(number, dtype).map_err(from_graph)?.into(),
            Input::Absent => Operand::Absent,
        })
    }

    /// The node of a value's current content.
    fn read(&mut self, py: Python<'_>, value: ValueId) -> PyResult<NodeId> {
        if let Some(node) = self.values[value].node.filter(|_| self.pending.writes.is_empty()) {
            return Ok(node);
        }
        let (base, view) = (self.base(value), self.view(value).cloned());
        if let Some(write) = self.pending.writes.iter().find(|write| write.base == base && write.view == view) {
            return Ok(write.node);
        }
        let node = self.values[base].node.map_or_else(|| self.load(py, base), Ok)?;
        view.map_or(Ok(node), |view| self.pending.graph.view(node, view).map_err(from_graph))
    }

    /// Makes a base's array an input of the graph.
    fn load(&mut self, py: Python<'_>, base: ValueId) -> PyResult<NodeId> {
        let mut slot = self.values[base].slot.ok_or_else(|| Unfusable::new_err("an array was never computed"))?;
        let Array { object, memory, is_volatile } = self.slot(slot);
        let layout = memory.layout.clone();
        let is_copied = *is_volatile && layout.bytes() <= CHEAP_COPY_BYTES;
        if is_copied {
            let library = Library::get(py, memory.place.kind)?;
            let copy = library.adapter.bind(py).call_method1(intern!(py, "copy"), (object,))?;
            let memory = crate::host::memory_of(&copy)?
                .filter(|copy| (copy.layout.dtype, &copy.layout.shape) == (layout.dtype, &layout.shape));
            let memory = memory.ok_or_else(|| Unfusable::new_err("an array changed its shape or type"))?;
            let holder = self.add_array(copy.unbind(), memory, false);
            self.departed.borrow_mut().push(holder);
            slot = self.arrays.len() - 1;
        } else {
            self.pending.is_urgent |= self.is_volatile(base);
        }
        let node = self.pending.graph.input(layout.dtype, &layout.shape);
        self.pending.inputs.push(slot);
        if !self.is_replayable {
            let version = self.slot(slot).version(py);
            self.pending.versions.extend(version.map(|version| (slot, version)));
        }
        if !is_copied {
            self.values[base].node = Some(node);
            self.pending.values.push(base);
        }
        Ok(node)
    }

    /// Only an integer or bool array can bring torch's default float type into play.
    fn dialect(&mut self, py: Python<'_>, place: Place, operands: &[Operand]) -> PyResult<Dialect> {
        let is_whole = |operand: &Operand| matches!(*operand, Operand::Node(node) if self.pending.graph[node].dtype.kind() != TypeKind::Float);
        if place.kind != Kind::Torch {
            return Ok(Dialect::NumPy);
        } else if !operands.iter().any(is_whole) {
            return Ok(Dialect::default());
        }
        let dtype = self.consult(torch_setting(py, intern!(py, "default_dtype"))?)?;
        let code: usize = torch_setting(py, intern!(py, "DTYPE_CODES"))?.get_item(dtype)?.extract()?;
        Ok(Dialect::Torch { default_float: DType::ALL[code] })
    }

    /// Under CUDA autocast, torch computes these operations of half floats in float32, and returns that.
    fn autocast(&mut self, py: Python<'_>, place: Place, op: Op, operands: &mut [Operand]) -> PyResult<()> {
        let operand = match (op, &mut *operands) {
            _ if place.kind != Kind::Torch || place.gpu.is_none() => return Ok(()),
            (Op::Exp | Op::Expm1 | Op::Rsqrt | Op::Reciprocal | Op::Square | Op::Pow, [Operand::Node(node), ..]) => {
                node
            }
            // `number / tensor` is a reciprocal.
            (Op::Div, [Operand::Number(_), Operand::Node(node)]) => node,
            _ => return Ok(()),
        };
        if self.pending.graph[*operand].dtype.size() == 2
            && self.consult(torch_setting(py, intern!(py, "is_autocasting"))?)?.is_truthy()?
        {
            *operand = self.pending.graph.cast(*operand, DType::Float32);
        }
        Ok(())
    }
}

fn values_of(inputs: &[Input]) -> impl Iterator<Item = ValueId> {
    inputs.iter().filter_map(|input| if let Input::Value(value) = *input { Some(value) } else { None })
}

fn torch_setting<'py>(py: Python<'py>, name: &Bound<'py, pyo3::types::PyString>) -> PyResult<Bound<'py, PyAny>> {
    Library::get(py, Kind::Torch)?.adapter.bind(py).getattr(name)
}
