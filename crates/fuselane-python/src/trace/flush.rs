//! Runs the pending graph.

use fuselane::engine::Placement;
use fuselane_graph::Strides;
use pyo3::prelude::*;
use smallvec::SmallVec;

use super::{Array, Pending, Trace, ValueId, Write};
use crate::errors::{TraceError, from_engine};
use crate::host::{Kind, Library, Memory, Place};
use crate::step::{Plan, Step};

impl Trace {
    /// Performs the pending writes, and computes every pending value that a proxy still names.
    pub fn flush(&mut self, py: Python<'_>) -> PyResult<()> {
        if self.has_ended {
            return Ok(());
        }
        let departed = self.departed.take();
        departed.iter().for_each(|&value| self.values[value].is_alive = false);
        let pending = std::mem::take(&mut self.pending);
        let outcome = pending.place.map_or(Ok(()), |place| self.run(py, place, &pending));
        for &value in &pending.values {
            (self.values[value].node, self.values[value].view_depth) = (None, 0);
        }
        for value in departed {
            if let Some(slot) = self.values[value].slot {
                self.arrays[slot] = None;
            }
        }
        outcome
    }

    fn run(&mut self, py: Python<'_>, place: Place, pending: &Pending) -> PyResult<()> {
        let mut results = SmallVec::<[_; 2]>::new();
        let mut targets = SmallVec::new();
        for Write { base, view, node } in &pending.writes {
            let slot = self.values[*base].slot.expect("only an array is written at a flush");
            let strides = &self.slot(slot).memory.layout.strides;
            let (offset, strides) = view.as_ref().map_or_else(|| (0, strides.clone()), |view| view.apply(strides));
            results.push((*node, Placement::Existing(strides)));
            targets.push((slot, offset));
        }
        let needs_array = |&value: &ValueId| self.values[value].is_alive && self.values[value].slot.is_none();
        let wanted: SmallVec<[ValueId; 4]> = pending.values.iter().copied().filter(needs_array).collect();
        let order = if place.kind == Kind::CuPy { Placement::RowMajor } else { Placement::Natural };
        results.extend(wanted.iter().filter_map(|&value| self.values[value].node).map(|node| (node, order.clone())));
        if results.is_empty() {
            return Ok(());
        }

        let strides: SmallVec<[Strides; 4]> =
            pending.inputs.iter().map(|&slot| self.slot(slot).memory.layout.strides.clone()).collect();
        let plan = Plan::find(py, place, &pending.graph, &strides, &results)?;
        let step = Step {
            plan,
            scalars: SmallVec::from_slice(pending.graph.scalars()),
            inputs: pending.inputs.clone(),
            targets,
        };
        if !self.is_replayable {
            self.check_unmoved(py, place, &step)?;
        }
        if pending.versions.iter().any(|&(slot, version)| self.slot(slot).version(py) != Some(version)) {
            return Err(TraceError::new_err(
                "a tensor that a fused function had read was then changed in place, by code that fuselane cannot see. \
                 Change it through the function's own argument, or after the call.",
            ));
        }
        let mut addresses = SmallVec::new();
        step.locate(&mut addresses, |slot| self.slot(slot).memory.address);
        self.report_step(py, pending, &step, &addresses)?;
        let mut fresh = SmallVec::<[_; 2]>::new();
        // SAFETY: the trace holds the arrays, whose layouts the plan was made for. `write` has checked each target, and
        // has flushed between any two that overlap.
        unsafe { step.run(py, &mut addresses, |array| fresh.push(array))? };
        step.mark_written(py, |slot| self.slot(slot).object.bind(py).clone())?;

        let layouts = &step.plan.program.outputs()[step.targets.len()..];
        for ((value, (object, address)), layout) in wanted.into_iter().zip(fresh).zip(layouts) {
            let memory = Memory { place, address, layout: layout.clone(), requires_grad: false, is_read_only: false };
            self.values[value].slot =
                Some(self.add_slot(Array { object: object.unbind(), memory, is_volatile: false }));
        }
        if self.is_replayable {
            self.steps.push(step);
        }
        Ok(())
    }

    /// Untraced code could have resized or freed an array since it was read.
    fn check_unmoved(&self, py: Python<'_>, place: Place, step: &Step) -> PyResult<()> {
        let library = Library::get(py, place.kind)?;
        for &slot in step.inputs.iter().chain(step.targets.iter().map(|(slot, _)| slot)) {
            let Array { object, memory, .. } = self.slot(slot);
            let now = Library::known_for(object.bind(py)).map_or(Ok(None), |_| library.read(object.bind(py)))?;
            let is_same = |now: Memory| {
                let (layout, old) = (&now.layout, &memory.layout);
                layout.shape == old.shape
                    && (old.count() == 0 || (now.address == memory.address && layout.steps_like(old)))
            };
            if !now.is_some_and(is_same) {
                return Err(TraceError::new_err("an array was resized or freed while a fused function was using it"));
            }
        }
        Ok(())
    }

    fn report_step(&self, py: Python<'_>, pending: &Pending, step: &Step, addresses: &[usize]) -> PyResult<()> {
        let Some(report) = self.report.as_ref().map(|report| report.bind(py)) else { return Ok(()) };
        let program = &step.plan.program;
        let mut addresses = addresses.to_vec();
        addresses.resize(program.inputs().len() + program.outputs().len(), 0);
        report.append(("graph", pending.graph.to_string()))?;
        for kernel in program.report(&addresses).map_err(from_engine)? {
            let fuselane::KernelReport { name, backend, shape, bytes_read, bytes_written, schedule, ir, code, .. } =
                kernel;
            let shape = pyo3::types::PyTuple::new(py, shape)?;
            report.append((
                "kernel",
                (name, backend.to_string(), shape, bytes_read, bytes_written, schedule, ir, code),
            ))?;
        }
        // `explain` puts these back afterwards.
        for array in step.targets.iter().map(|&(slot, _)| self.slot(slot)) {
            let copy =
                Library::get(py, array.memory.place.kind)?.adapter.bind(py).call_method1("copy", (&array.object,))?;
            report.append(("overwritten", (&array.object, copy)))?;
        }
        Ok(())
    }
}
