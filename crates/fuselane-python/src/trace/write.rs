//! Writes into arrays: in-place operations, slice assignment and `out=`.

use fuselane_graph::{Operand, View};
use pyo3::prelude::*;

use super::{Input, Trace, ValueId, Write};
use crate::errors::{DTypeError, DeviceError, OutputError, ShapeError, Unfusable, from_engine, from_graph};
use crate::host::Kind;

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
        let (base, view) = (self.base(value), self.view(value));
        let Some(array) = self.array(value).filter(|_| !self.written.is_empty()) else { return false };
        let is_another = |&slot: &usize| Some(slot) != self.values[base].slot;
        let depends_on_overlap = self.written.iter().any(is_another);
        let mut others =
            self.pending.writes.iter().filter(|write| write.base != base).filter_map(|write| self.array(write.base));
        let overlaps = others.any(|other| other.memory.overlaps(&array.memory));
        // A view can be read from a write of the whole; nothing can be read from a write of another view.
        let differs =
            |write: &Write| write.base == base && write.view.as_ref() != view && (is_writing || write.view.is_some());
        let clashes = overlaps || self.pending.writes.iter().any(differs);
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
        self.check_target(py, target, inputs[1], fit)?;

        let (base, view) = (self.base(target), self.view(target).cloned());
        // A part of a value can only be written once the value has memory.
        if (view.is_some() && self.array(base).is_none()) || self.meets_write(target, true) {
            self.flush(py)?;
        }
        self.make_ready(py, place, &inputs[1..])?;
        let operand = self.operand(py, inputs[1])?;
        let graph = &mut self.pending.graph;
        let mut node = match operand {
            Operand::Node(node) => graph.cast(node, dtype),
            Operand::Number(number) => graph.scalar(number, dtype).map_err(from_graph)?,
            Operand::Absent => return Err(Unfusable::new_err("None cannot be assigned")),
        };
        node = graph.broadcast(node, &shape).map_err(from_graph)?;

        if view.is_none() {
            self.values[base].view_depth =
                if let Input::Value(source) = inputs[1] { self.values[self.base(source)].view_depth } else { 0 };
            if self.values[base].node.replace(node).is_none() {
                self.pending.values.push(base);
            }
        }
        if let Some(slot) = self.values[base].slot {
            self.pending.writes.retain(|write| write.base != base);
            self.pending.writes.push(Write { base, view, node });
            self.pending.is_urgent |= self.is_volatile(base);
            if !self.written.contains(&slot) {
                self.written.push(slot);
            }
        }
        self.flush_if_urgent(py)
    }

    /// Refuses a write before anything has run for it.
    fn check_target(&mut self, py: Python<'_>, target: ValueId, source: Input, fit: Fit) -> PyResult<()> {
        self.check_gradient(py, target)?;
        let (to, place) = (&self.values[target], self.values[target].place);
        if let Some(array) = self.array(target) {
            let layout =
                self.view(target).map_or_else(|| array.memory.layout.clone(), |view| array.memory.layout.view(view).1);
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
