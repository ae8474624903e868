//! Adds operations to the pending graph, and flushes first where putting them off would change the result.

use fuselane::DType;
use fuselane_graph::{Dialect, Error, Graph, NodeId, Op, Operand, Source};
use pyo3::intern;
use pyo3::prelude::*;
use smallvec::SmallVec;

use super::{Array, Input, Trace, Transform, ValueId, torch_setting};
use crate::errors::{DeviceError, TraceError, Unfusable, from_graph};
use crate::host::{Kind, Library, Place, memory_of};
use crate::replay::Action;
use crate::seed::{self, Seed};

/// A longer graph, or one with more inputs, is cut into several kernels.
const MOST_NODES: usize = 2048;
const MOST_INPUTS: usize = 128;
/// Each view of a computed value computes it again, so long chains of stencils would grow out of hand.
const MOST_REPEATS: u16 = 64;
/// Up to this size, copying a volatile array costs less than ending the kernel.
const CHEAP_COPY_BYTES: usize = 256 << 10;

/// What the trace must know of an operation, beside its nodes.
#[derive(Clone, Copy, PartialEq)]
pub enum Nature {
    Elementwise(Op),
    /// It reads its operands in place, and gives an array also where NumPy's ufuncs would give a scalar.
    Copy,
    /// It reads its operands through this many views.
    Shift(u16),
    Effect,
    Reduction,
    /// Its operands are numbers, or on this place.
    Source(Place),
}

impl Trace {
    /// The value of the node that `build` makes of `inputs`.
    #[inline]
    pub fn operate(
        &mut self,
        py: Python<'_>,
        nature: Nature,
        inputs: &mut [Input],
        build: impl FnOnce(&mut Graph, Dialect, &[Operand]) -> Result<NodeId, Error>,
    ) -> PyResult<ValueId> {
        let place = if let Nature::Source(place) = nature { place } else { self.common_place(py, inputs)? };
        self.make_ready(py, place, inputs)?;
        let mut operands: SmallVec<Operand, 4> = SmallVec::new();
        for &input in &*inputs {
            operands.push(self.operand(py, input)?);
        }
        if let Nature::Elementwise(op) = nature {
            self.autocast(py, place, op, &mut operands)?;
        }
        let dialect = self.dialect(py, place, &operands)?;
        let node = build(&mut self.pending.graph, dialect, &operands).map_err(from_graph)?;
        self.pending.has_effects |= nature == Nature::Effect;

        let (dtype, shape) = (self.pending.graph[node].dtype, self.pending.graph[node].shape.clone());
        let shifts = if let Nature::Shift(count) = nature { count } else { 0 };
        let repeats = values_of(inputs).map(|value| self.count_reading(value, shifts)).max().unwrap_or(1);
        let id = self.add_value(place, dtype, shape);
        let value = &mut self.values[id];
        value.is_scalar = place.kind == Kind::NumPy
            && value.shape.is_empty()
            && match nature {
                Nature::Elementwise(op) => !matches!(op, Op::Where | Op::Contiguous),
                _ => nature == Nature::Reduction,
            };
        (value.node, value.repeats) = (Some(node), repeats);
        self.pending.values.push(id);
        self.flush_if_urgent(py)?;
        Ok(id)
    }

    pub(super) fn flush_if_urgent(&mut self, py: Python<'_>) -> PyResult<()> {
        if self.pending.is_urgent { self.flush(py) } else { Ok(()) }
    }

    /// A seed from the library's generator. Code that is not guarded may have reseeded the generator, so it gets a
    /// fresh one each time.
    pub fn seed(&mut self, py: Python<'_>, place: Place) -> PyResult<Seed> {
        if let Some(seed) =
            self.seed.as_mut().filter(|seed| self.is_replayable && self.values[seed.array].place == place)
        {
            seed.draw += 1;
            return Ok(*seed);
        }
        let source =
            Library::get(py, place.kind)?.adapter.bind(py).call_method1(intern!(py, "seed_source"), (place.gpu,))?;
        let (source, array, memory, salt) =
            seed::Source::new(source).map_err(|error| Unfusable::new_err(error.to_string()))?;
        let array = self.add_array(array.unbind(), memory, false);
        self.refuse_transforms(py, place)?;
        let number = self.actions.iter().filter(|action| matches!(action, Action::Draw(_))).count();
        self.actions.push(Action::Draw(source));
        Ok(*self.seed.insert(Seed { salt: Some((salt, number as u32)), ..Seed::of(array) }))
    }

    /// Keeps replays from running under `torch.func`, which would wrap what they ask torch for.
    pub(super) fn refuse_transforms(&mut self, py: Python<'_>, place: Place) -> PyResult<()> {
        if place.kind == Kind::Torch && self.is_replayable {
            self.consult(torch_setting(py, intern!(py, "is_transformed"))?)?;
        }
        Ok(())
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
            if other == place {
                continue;
            } else if (other.kind, other.gpu, place.kind) == (Kind::Torch, None, Kind::Torch)
                && self.values[value].shape.is_empty()
            {
                if self.is_tracked(py, value)? {
                    return Err(Unfusable::new_err("a gradient flows from the GPU to a CPU tensor"));
                }
                self.is_replayable = false;
                crate::queue::drain(py)?;
                let is_current = self.array(value).is_some() && self.pending.writes.is_empty();
                let tensor = match self.object(value).filter(|_| is_current) {
                    Some(object) => object.bind(py).clone(),
                    None => self.real(py, value)?,
                };
                let number = crate::operand::number(&tensor.call_method0(intern!(py, "item"))?);
                *input = Input::Scalar(number.ok_or_else(|| Unfusable::new_err("a scalar is out of range"))?, dtype);
            } else if other.gpu != place.gpu {
                return Err(DeviceError::new_err(format!(
                    "the arrays are on different devices, {place} and {other}; move them to one"
                )));
            } else {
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
            must_flush |= self.repeats(value) > MOST_REPEATS || self.meets_write(value, false);
        }
        if must_flush || (self.has_gradients && self.would_lose_gradient(py, values_of(inputs))?) {
            self.flush(py)?;
        }
        self.pending.place = Some(place);
        Ok(())
    }

    #[inline]
    fn repeats(&self, value: ValueId) -> u16 {
        let base = &self.values[self.base(value)];
        base.repeats.saturating_mul((base.readings + u16::from(base.is_read_whole)).max(1))
    }

    /// Notes a use of `value`, directly or through `shifts` more views, and returns how often that repeats work.
    #[inline]
    pub(super) fn count_reading(&mut self, value: ValueId, shifts: u16) -> u16 {
        let moves = |transform: &Transform| matches!(transform, Transform::View(_) | Transform::Reshape(_));
        let (base, views) = (self.base(value), shifts.max(self.transforms(value).iter().any(moves).into()));
        let is_computed =
            self.values[base].node.is_some_and(|node| !matches!(self.pending.graph[node].source, Source::Input(_)));
        if is_computed {
            self.values[base].readings = self.values[base].readings.saturating_add(views).min(MOST_REPEATS + 1);
            self.values[base].is_read_whole |= views == 0;
        }
        self.repeats(value)
    }

    pub(super) fn operand(&mut self, py: Python<'_>, input: Input) -> PyResult<Operand> {
        let graph = match input {
            Input::Value(value) => {
                let node = self.read(py, value)?;
                if !self.requires_grad(value) || self.is_tracked(py, value)? {
                    return Ok(node.into());
                }
                self.pending.graph.apply(Dialect::default(), Op::Detach, &[node.into()])
            }
            Input::Number(number) => return Ok(number.into()),
            Input::Scalar(number, dtype) => self.pending.graph.converted(number.into(), dtype),
            Input::Absent => return Ok(Operand::Absent),
        };
        graph.map(Operand::from).map_err(from_graph)
    }

    /// The node of a value's current content.
    pub fn read(&mut self, py: Python<'_>, value: ValueId) -> PyResult<NodeId> {
        if let Some(node) = self.values[value].node.filter(|_| self.pending.writes.is_empty()) {
            return Ok(node);
        }
        let (base, transforms) = (self.base(value), self.transforms(value).to_vec());
        if let Some(write) =
            self.pending.writes.iter().find(|write| write.base == base && self.transforms(write.target) == transforms)
        {
            return Ok(write.node);
        }
        let node = self.values[base].node.map_or_else(|| self.load(py, base), Ok)?;
        super::transform::read_through(&mut self.pending.graph, node, &transforms).map_err(from_graph)
    }

    /// Makes a base's array an input of the graph.
    fn load(&mut self, py: Python<'_>, base: ValueId) -> PyResult<NodeId> {
        if self.is_rule {
            return Err(TraceError::new_err(
                "an optimizer's rule can use only its own arguments; pass the array as a setting",
            ));
        }
        let mut slot = self.values[base].slot.ok_or_else(|| Unfusable::new_err("an array was never computed"))?;
        let Array { object, memory, is_volatile } = self.slot(slot);
        let layout = memory.layout.clone();
        let is_copied = *is_volatile && layout.bytes() <= CHEAP_COPY_BYTES;
        if is_copied {
            let library = Library::get(py, memory.place.kind)?;
            let copy = library.adapter.bind(py).call_method1(intern!(py, "copy"), (object,))?;
            let memory = memory_of(&copy)?
                .filter(|copy| (copy.layout.dtype, &copy.layout.shape) == (layout.dtype, &layout.shape));
            let memory = memory.ok_or_else(|| Unfusable::new_err("an array changed its shape or type"))?;
            let holder = self.add_array(copy.unbind(), memory, false);
            self.departed.borrow_mut().push(holder);
            slot = self.arrays.len() - 1;
        } else {
            self.pending.is_urgent |= self.is_volatile(base);
        }
        let node = self.pending.graph.input(layout.dtype, &layout.shape);
        if self.slot(slot).memory.requires_grad {
            self.pending.sources.push(self.pending.inputs.len());
        }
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
        let is_whole =
            |operand: &Operand| matches!(*operand, Operand::Node(node) if !self.pending.graph[node].dtype.is_inexact());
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
        use Op::*;
        let widens = matches!(
            op,
            Exp | Expm1
                | Log
                | Log2
                | Log10
                | Log1p
                | Rsqrt
                | Reciprocal
                | Square
                | Pow
                | Asin
                | Acos
                | Tan
                | Sinh
                | Cosh
                | Softplus
        );
        // `number / tensor` is a reciprocal.
        if place.kind != Kind::Torch
            || place.gpu.is_none()
            || !(widens || matches!((op, &*operands), (Div, [Operand::Number(_), _])))
        {
            return Ok(());
        }
        for operand in operands {
            if let Operand::Node(node) = operand
                && matches!(self.pending.graph[*node].dtype, DType::Float16 | DType::BFloat16)
                && self.consult(torch_setting(py, intern!(py, "is_autocasting"))?)?.is_truthy()?
            {
                *node = self.pending.graph.cast(*node, DType::Float32);
            }
        }
        Ok(())
    }
}

fn values_of(inputs: &[Input]) -> impl Iterator<Item = ValueId> + Clone {
    inputs.iter().filter_map(|input| if let Input::Value(value) = *input { Some(value) } else { None })
}
