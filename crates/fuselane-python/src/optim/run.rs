//! Runs the programs of a step, in a batch for each device.

use std::rc::Rc;
use std::sync::Arc;

use fuselane::DType;
use fuselane::engine::{Batch, UpdateProgram};
use fuselane_graph::optimizer::{Method, Purpose, SUMS, Update};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyList;

use super::collect::{Item, Known};
use crate::errors::{DeviceError, from_engine, from_graph};
use crate::gil::UnderGil;
use crate::host::{Kind, Library, Memory, Place, memory_of};
use crate::queue::run_batch;
use crate::tree::Object;

const MOST_SHAPES: usize = 16;

pub struct Taken {
    pub known: Rc<Known>,
    pub tensors: Vec<Py<PyAny>>,
    pub params: Vec<Py<PyAny>>,
    /// For each group, its settings and then the largest norm, and its seed.
    pub settings: Vec<(Vec<Py<PyAny>>, u64)>,
}

/// The tensors of one step, which it keeps alive.
#[pyclass(frozen, module = "fuselane._native")]
pub struct Step(pub UnderGil<Taken>);

/// What a run's programs depend on, beside the known layouts.
#[derive(PartialEq)]
struct Shape {
    purpose: Purpose,
    backend: u64,
    /// The scale, `found_inf` and the squares.
    shared: [Option<DType>; 3],
    /// For each group, the types of the settings that are tensors, and whether it clips.
    groups: Vec<(Vec<Option<DType>>, bool)>,
}

/// The runs on one device. Later steps of that shape only change their addresses and numbers.
pub struct Prepared {
    shape: Shape,
    programs: Vec<Arc<UpdateProgram>>,
    batch: Option<Batch<Arc<UpdateProgram>>>,
}

/// The numbers of a group, and the addresses of the tensors that its parameters share, in the order of the slots.
struct Shared {
    numbers: Vec<f64>,
    addresses: Vec<usize>,
}

fn single(tensor: &Object<'_>, place: Place, what: &str) -> PyResult<Memory> {
    let memory = memory_of(tensor)?.filter(|memory| memory.place == place && memory.layout.count() == 1);
    memory.ok_or_else(|| DeviceError::new_err(format!("{what} must be one number, on {place} like the parameters")))
}

impl Taken {
    fn items_on(&self, place: Place) -> impl Iterator<Item = (usize, &Item)> {
        self.known.items.iter().enumerate().filter(move |&(number, _)| self.known.places[number] == place)
    }

    fn shared(
        &self,
        py: Python<'_>,
        place: Place,
        purpose: Purpose,
        given: &[Option<Object<'_>>],
    ) -> PyResult<(Shape, Vec<Shared>)> {
        let common = given.iter().zip(["grad_scale", "found_inf", "the norm"]);
        let common = common.map(|(tensor, what)| tensor.as_ref().map(|tensor| single(tensor, place, what)).transpose());
        let common: Vec<Option<Memory>> = common.collect::<PyResult<_>>()?;
        let dtype = |memory: &Option<Memory>| memory.as_ref().map(|memory| memory.layout.dtype);
        let mut shape = Shape {
            purpose,
            backend: place.backend()?.code(),
            shared: [0, 1, 2].map(|k| dtype(&common[k])),
            groups: Vec::new(),
        };
        let mut groups = Vec::new();
        for ((values, _), rule) in self.settings.iter().zip(&self.known.rules) {
            let (mut numbers, mut arrays) = (Vec::new(), Vec::new());
            for (position, value) in values.iter().map(|value| value.bind(py)).enumerate() {
                let is_last = position + 1 == values.len();
                // Reading a tensor of this GPU would wait for it, and a captured graph would keep the value.
                let is_there =
                    |memory: &Memory| place.gpu.is_some() && memory.place == place && memory.layout.count() == 1;
                arrays.push(
                    Library::known_for(value)
                        .map_or(Ok(None), |_| memory_of(value))?
                        .filter(|memory| !is_last && is_there(memory)),
                );
                numbers.push(if arrays[position].is_some() { 0.0 } else { value.extract()? });
                let name = if is_last { Some(&"max_grad_norm") } else { rule.get().settings.get(position) };
                name.map_or(Ok(()), |name| Method::check(name, numbers[position])).map_err(from_graph)?;
            }
            arrays.pop();
            let clips = numbers.last().is_some_and(|largest| largest.is_finite());
            let addresses =
                arrays.iter().chain(&common[..2 + usize::from(clips)]).flatten().map(|memory| memory.address).collect();
            shape.groups.push((arrays.iter().map(dtype).collect(), clips));
            groups.push(Shared { numbers, addresses });
        }
        Ok((shape, groups))
    }

    /// It is taken out of those that are known, if it is among them.
    fn prepared(&self, py: Python<'_>, place: Place, shape: Shape) -> PyResult<Prepared> {
        let known = &*self.known;
        let found = known.prepared.borrow().iter().position(|other| other.shape == shape);
        if let Some(found) = found {
            return Ok(known.prepared.borrow_mut().swap_remove(found));
        }
        let program = |(_, &Item { group, first, count, .. }): (usize, &Item)| {
            let (rule, (settings, clips), [scale, found_inf, squares]) =
                (known.rules[group].get(), &shape.groups[group], shape.shared);
            let (arrays, rest) = known.layouts[first..first + count].split_at(2 + rule.states.len());
            let (counters, rows) = rest.split_at(rule.counters.len());
            if counters
                .iter()
                .any(|counter| counter.count() != 1 || counter.dtype.kind() != fuselane_graph::Kind::Float)
            {
                return Err(crate::errors::ShapeError::new_err("the `step` in an optimizer's state must be one float"));
            }
            let update = Update {
                arrays: arrays.into(),
                counters: counters.iter().map(|counter| counter.dtype).collect(),
                rows: rows.first().cloned(),
                settings: settings.clone(),
                scale,
                found_inf,
                squares: squares.filter(|_| *clips),
                maximizes: rule.maximizes,
                rounds_stochastically: rule.rounds_stochastically,
                purpose: shape.purpose,
            };
            rule.program(py, update, place)
        };
        let programs = self.items_on(place).map(program).collect::<PyResult<_>>()?;
        Ok(Prepared { shape, programs, batch: None })
    }
}

#[pymethods]
impl Step {
    /// The parameters that have a gradient.
    #[getter]
    fn params<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        PyList::new(py, &self.0.params)
    }

    /// The number of each GPU that they are on, and `None` for the CPU.
    #[getter]
    fn devices(&self) -> Vec<Option<u16>> {
        let mut devices = Vec::new();
        self.0
            .known
            .places
            .iter()
            .for_each(|place| devices.extend((!devices.contains(&place.gpu)).then_some(place.gpu)));
        devices
    }

    /// The groups that have a sparse gradient.
    #[getter]
    fn sparse_groups(&self) -> Vec<usize> {
        let known = &self.0.known;
        let dense_count =
            |item: &Item| 2 + known.rules[item.group].get().states.len() + known.rules[item.group].get().counters.len();
        known.items.iter().filter(|item| item.count > dense_count(item)).map(|item| item.group).collect()
    }

    /// `purpose` names a [`Purpose`]. For each of [`devices`](Self::devices), `shared` holds the scale, `found_inf`, the
    /// sum of squares, and a float64 matrix with a row of sums for each parameter. Any may be `None` if it is not used.
    fn run(&self, py: Python<'_>, purpose: &str, shared: Vec<[Option<Object<'_>>; 4]>) -> PyResult<()> {
        let (taken @ Taken { known, tensors, params, settings }, mut runs) = (&*self.0, Vec::new());
        let purpose = match purpose {
            "gradient squares" => Purpose::GradientSquares,
            "rule sums" => Purpose::RuleSums,
            "step from sums" => Purpose::StepFromSums,
            _ => Purpose::Step,
        };
        for (gpu, given) in self.devices().into_iter().zip(&shared) {
            let place = Place { kind: Kind::Torch, gpu };
            let (shape, groups) = taken.shared(py, place, purpose, &given[..3])?;
            let wanted = fuselane_graph::Layout::contiguous(DType::Float64, &[params.len(), SUMS]);
            let sums = given[3]
                .as_ref()
                .map_or(Ok(None), memory_of)?
                .filter(|memory| memory.place == place && memory.layout == wanted);
            if sums.is_none() && purpose != Purpose::Step {
                return Err(DeviceError::new_err("there is no room for the sums"));
            }
            runs.push((place, taken.prepared(py, place, shape)?, groups, sums.map_or(0, |sums| sums.address)));
        }
        let is_scaled = shared.iter().any(|given| given[0].is_some());
        let (writes, mut are_disjoint) = (matches!(purpose, Purpose::Step | Purpose::StepFromSums), true);
        // The sums are all that the other purposes write.
        let is_disjoint = !writes || known.is_disjoint.get()[usize::from(is_scaled)];
        for (place, mut prepared, groups, sums) in runs {
            let kept = prepared.batch.take().filter(|batch| is_disjoint && batch.is_disjoint());
            let mut batch = kept.unwrap_or_else(|| Batch::new(prepared.programs.len(), is_disjoint));
            for (run, ((row, item), program)) in taken.items_on(place).zip(&prepared.programs).enumerate() {
                let (addresses, shared) = (known.addresses.borrow(), &groups[item.group]);
                let slot = |slot: usize| match slot.checked_sub(item.count) {
                    None => addresses[item.first + slot],
                    Some(later) if later < shared.addresses.len() => shared.addresses[later],
                    Some(later) => sums + 8 * (SUMS * row + later - shared.addresses.len()),
                };
                let seed = (settings[item.group].1, item.number);
                program.enter(&mut batch, run, slot, &shared.numbers, seed).map_err(from_engine)?;
            }
            // SAFETY: the step and `shared` keep the tensors alive, which have the layouts of the programs.
            unsafe { run_batch(py, place, &mut batch)? };
            are_disjoint &= batch.is_disjoint();
            let mut all = known.prepared.borrow_mut();
            all.truncate(MOST_SHAPES);
            all.push(Prepared { batch: Some(batch), ..prepared });
        }
        if writes {
            known.is_disjoint.set([are_disjoint, are_disjoint && is_scaled]);
            let written =
                known.items.iter().flat_map(|item| &tensors[item.first..=item.first + usize::from(is_scaled)]);
            let adapter = Library::get(py, Kind::Torch)?.adapter.bind(py);
            adapter.call_method1(intern!(py, "mark_written"), (PyList::new(py, written.collect::<Vec<_>>())?,))?;
        }
        Ok(())
    }
}
