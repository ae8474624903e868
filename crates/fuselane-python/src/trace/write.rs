//! Writes into arrays: in-place operations, slice assignment and `out=`.

use fuselane_graph::{Graph, Op, Operand, View};
use pyo3::intern;
use pyo3::prelude::*;

use super::transform::{locate, read_through};
use super::{Input, Pending, Trace, Transform, ValueId, Write};
use crate::errors::{DTypeError, DeviceError, OutputError, ShapeError, Unfusable, from_engine, from_graph};
use crate::host::Kind;

/// A value that is not in memory yet takes this many writes to its parts. Each cuts its kernel into more pieces.
const MOST_REPLACEMENTS: u8 = 8;

/// How closely a value must match the array that it is written to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fit {
    /// The same shape, and a type of the same kind or below.
    Exact,
    /// As `Exact`, but it may broadcast.
    Broadcast,
    /// It may broadcast, and have any type.
    Assignment,
}

impl Trace {
    /// Whether reading or writing `value` could clash with a pending write.
    pub(super) fn meets_write(&mut self, value: ValueId, is_writing: bool) -> bool {
        let (base, view) = (self.base(value), self.transforms(value));
        let Some(array) = self.array(value).filter(|_| !self.written.is_empty()) else { return false };
        let is_another = |&slot: &usize| Some(slot) != self.values[base].slot;
        let depends_on_overlap = self.written.iter().any(is_another);
        let mut others =
            self.pending.writes.iter().filter(|write| write.base != base).filter_map(|write| self.array(write.base));
        let overlaps = others.any(|other| other.memory.overlaps(&array.memory));
        // A view can be read from a write of the whole; nothing can be read from a write of another view.
        let differs = |write: &Write| self.transforms(write.target) != view && (is_writing || write.target != base);
        // To read a patch from the graph would compute all the rows that it skips.
        let is_in_the_way =
            |write: &Write| write.base == base && (differs(write) || self.pending.graph.is_patch(write.node));
        let clashes = overlaps || self.pending.writes.iter().any(is_in_the_way);
        self.depends_on_overlap |= depends_on_overlap;
        self.is_replayable &= !overlaps;
        clashes
    }

    pub fn write(&mut self, py: Python<'_>, target: ValueId, source: Input, fit: Fit) -> PyResult<()> {
        let mut inputs = [Input::Value(target), source];
        let (place, dtype, shape) =
            (self.values[target].place, self.values[target].dtype, self.values[target].shape.clone());
        match self.common_place(py, &mut inputs) {
            Ok(common) if common == place => {}
            // An assignment may copy between devices, which is the library's job.
            _ if fit == Fit::Assignment => {
                return Err(Unfusable::new_err("it copies between devices or libraries"));
            }
            Ok(common) => {
                return Err(DeviceError::new_err(format!("cannot write a result on {common} to an array on {place}")));
            }
            Err(error) => return Err(error),
        }
        self.check_target(target, inputs[1], fit)?;

        let (base, is_tracked) = (self.base(target), self.tracks_write(py, target, inputs[1])?);
        let part = match self.transforms(target) {
            [Transform::View(view)] if self.values[base].replacements < MOST_REPLACEMENTS => {
                self.layout(target).is_some_and(|layout| layout.has_distinct_elements()).then(|| view.clone())
            }
            _ => None,
        };
        // Other views can be written only once the base has memory. So can a write that autograd does not see.
        let needs_memory = (target != base && part.is_none()) || (!is_tracked && self.requires_grad(base));
        if (needs_memory && self.array(base).is_none()) || self.meets_write(target, true) {
            self.flush(py)?;
            self.check_target(target, inputs[1], fit)?;
        }
        self.make_ready(py, place, &inputs[1..])?;
        let operand = self.operand(py, inputs[1])?;
        let (graph, slot) = (&mut self.pending.graph, self.values[base].slot);
        if operand == Operand::Absent {
            return Err(Unfusable::new_err("None cannot be assigned"));
        }
        let mut node =
            graph.converted(operand, dtype).and_then(|node| graph.broadcast(node, &shape)).map_err(from_graph)?;
        if let Some(old) = self.values[base].node.filter(|_| slot.is_none()) {
            node = match &part {
                Some(view) => graph.replace(old, view, node),
                None => graph.fill(old, node),
            }
            .map_err(from_graph)?;
            self.values[base].replacements += u8::from(part.is_some());
        }

        if target == base || slot.is_none() {
            let inherited = if let Input::Value(source) = inputs[1] { self.count_reading(source, 0) } else { 1 };
            let kept = if target == base { 1 } else { self.count_reading(base, 0) };
            let value = &mut self.values[base];
            (value.repeats, value.readings, value.is_read_whole) = (inherited.max(kept), 0, false);
            if self.values[base].node.replace(node).is_none() {
                self.pending.values.push(base);
            }
        }
        if let Some(slot) = slot {
            if !is_tracked {
                let (transforms, Pending { graph, inputs, .. }) = (self.transforms(target).to_vec(), &mut self.pending);
                let old = |graph: &mut Graph| {
                    let read = |input: usize| {
                        let whole = graph.inputs()[input];
                        read_through(graph, whole, &transforms)
                    };
                    (0..inputs.len()).filter(|&input| inputs[input] == slot).map(read).collect()
                };
                node = graph.written_over(node, old).map_err(from_graph)?;
            }
            self.pending.writes.retain(|write| write.base != base);
            self.pending.writes.push(Write { base, target, node, is_tracked });
            self.pending.is_urgent |= self.is_volatile(base);
            self.is_replayable &= !is_tracked;
            if !self.written.contains(&slot) {
                self.written.push(slot);
            }
        }
        self.flush_if_urgent(py)
    }

    /// Whether autograd records a write. The library gets those that it forbids, or that start a new history.
    fn tracks_write(&mut self, py: Python<'_>, target: ValueId, source: Input) -> PyResult<bool> {
        let is_from_tracked = if let Input::Value(source) = source { self.is_tracked(py, source)? } else { false };
        if !(self.is_tracked(py, target)? || (is_from_tracked && self.values[target].dtype.is_inexact())) {
            return Ok(false);
        }
        let is_leaf = |array: &super::Array| {
            crate::autograd::helper(py, intern!(py, "is_protected"))?.call1((&array.object,))?.is_truthy()
        };
        if self.transforms(target).iter().any(Transform::stops_gradients)
            || self.array(target).map_or(Ok(false), is_leaf)?
        {
            return Err(Unfusable::new_err("it writes to a leaf that requires a gradient, or to a detached view"));
        }
        Ok(true)
    }

    /// Refuses a write before anything has run for it.
    fn check_target(&self, target: ValueId, source: Input, fit: Fit) -> PyResult<()> {
        let (to, place) = (&self.values[target], self.values[target].place);
        if self.transforms(target).contains(&Transform::Apply(Op::Conj)) {
            return Err(Unfusable::new_err("it writes through a conjugate view"));
        } else if let Some(array) = self.array(target) {
            let located = locate(&array.memory.layout, self.transforms(target));
            let (_, layout) = located.ok_or_else(|| Unfusable::new_err("the target may be a copy"))?;
            if array.memory.is_read_only {
                return Err(OutputError::new_err("the output array is read-only"));
            } else if !layout.has_distinct_elements() {
                return Err(from_engine(fuselane::Error::SharedElements));
            }
        }
        let Input::Value(source) = source else { return Ok(()) };
        let from = &self.values[source];
        if fit != Fit::Assignment && from.dtype.kind() > to.dtype.kind() {
            return Err(DTypeError::new_err(format!(
                "a result of {} cannot be written to an array of {}",
                from.dtype, to.dtype
            )));
        }
        if fit == Fit::Assignment && from.shape.len() > to.shape.len() {
            return Err(Unfusable::new_err("the value has more dimensions than its target"));
        }
        let may_broadcast = fit == Fit::Assignment || (fit == Fit::Broadcast && place.kind != Kind::Torch);
        if from.shape != to.shape && !(may_broadcast && View::broadcast(&from.shape, &to.shape).is_ok()) {
            return Err(ShapeError::new_err(format!(
                "a result of shape {:?} cannot be written to an array of shape {:?}",
                from.shape, to.shape
            )));
        }
        Ok(())
    }
}
