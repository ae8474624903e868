//! Finds the tensors of a step. Most steps are like the one before, which is quick to check.

use std::cell::{Cell, RefCell};
use std::ptr::null_mut;
use std::rc::Rc;

use fuselane_graph::Layout;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use pyo3::{ffi, intern};

use super::Rule;
use super::run::{Prepared, Step, Taken};
use crate::errors::DeviceError;
use crate::gil::UnderGil;
use crate::host::{Kind, Library, Memory, Place};
use crate::tree::Object;

/// A rule; its parameters; its settings, then the largest norm; and a seed.
type Group<'py> = (Bound<'py, Rule>, Bound<'py, PyList>, Vec<Object<'py>>, u64);

/// A parameter that has a gradient.
#[derive(Clone, Copy, PartialEq)]
pub struct Item {
    pub group: usize,
    /// Its place among all parameters.
    pub number: usize,
    /// The place of the first of its tensors: the parameter, its gradient, states, counters and any rows.
    pub first: usize,
    pub count: usize,
}

/// The layouts of a step, and what follows from them. It keeps no tensor alive.
pub struct Known {
    pub rules: Vec<Py<Rule>>,
    pub items: Vec<Item>,
    pub places: Vec<Place>,
    pub layouts: Vec<Layout>,
    /// Kernels can use all its tensors as they are.
    is_as_given: bool,
    /// For a torch without the exchange table, checks that other tensors have these layouts.
    guard: Option<Py<PyAny>>,
    /// Where the tensors last were, each with all its bytes in its storage.
    pub addresses: RefCell<Vec<usize>>,
    /// The bytes of all but the gradients, in order.
    owned: Vec<(usize, usize)>,
    /// Whether nothing overlaps; and whether that holds also if the gradients are written.
    pub is_disjoint: Cell<[bool; 2]>,
    pub prepared: RefCell<Vec<Prepared>>,
}

impl Known {
    /// Takes the addresses of the tensors, if they have the known layouts and only gradients have moved.
    fn follows(&self, py: Python<'_>, torch: &Library, tensors: &[Object<'_>]) -> PyResult<bool> {
        if let Some(guard) = &self.guard
            && !guard.bind(py).call1(PyTuple::new(py, tensors)?)?.is_truthy()?
        {
            return Ok(false);
        }
        let mut addresses = self.addresses.borrow_mut();
        for (&Item { first, count, .. }, device) in self.items.iter().zip(&self.places) {
            for place in first..first + count {
                let (tensor, layout, is_gradient) = (&tensors[place], &self.layouts[place], place == first + 1);
                let address = match torch.exchange() {
                    // SAFETY: `find` has checked the type.
                    Some(exchange) => unsafe {
                        let may_be_lazy = is_gradient || layout.dtype.part() != layout.dtype;
                        let is_lazy = may_be_lazy && exchange.is_lazy(tensor, layout.dtype)?;
                        exchange.address_if_like(tensor, layout, device.gpu).filter(|_| !is_lazy)
                    },
                    None => Some(tensor.call_method0(intern!(py, "data_ptr"))?.extract()?),
                };
                if address == Some(addresses[place]) {
                    continue;
                }
                let bytes = layout.span().len();
                // SAFETY: as above.
                let moved =
                    address.filter(|_| is_gradient).and_then(|_| unsafe { torch.backed_address(tensor, bytes) });
                let Some(address) = moved else { return Ok(false) };
                let next = self.owned.get(self.owned.partition_point(|&(_, end)| end <= address));
                let is_clear = next.is_none_or(|&(start, _)| address + bytes <= start);
                self.is_disjoint.set([self.is_disjoint.get()[0] && is_clear, false]);
                addresses[place] = address;
            }
        }
        Ok(true)
    }
}

/// What an optimizer remembers from step to step.
#[pyclass(frozen, module = "fuselane._native")]
pub struct Collector {
    /// From a tensor and its parameter, to an ordinary tensor, or for a sparse one its values and rows.
    plain: Py<PyAny>,
    known: UnderGil<RefCell<Option<Rc<Known>>>>,
}

/// The entries of the optimizer's state. They tend to come in the parameters' order, and hashing a tensor is slow.
struct States<'a, 'py> {
    dict: &'a Bound<'py, PyDict>,
    position: ffi::Py_ssize_t,
}

impl<'py> States<'_, 'py> {
    fn of(&mut self, param: &Object<'py>) -> PyResult<Option<Bound<'py, PyDict>>> {
        let (mut key, mut value, mut position) = (null_mut(), null_mut(), self.position);
        // SAFETY: any position may be asked for, and the entry stays valid while no Python code runs.
        let next = unsafe {
            let is_next = ffi::PyDict_Next(self.dict.as_ptr(), &raw mut position, &raw mut key, &raw mut value) != 0;
            (is_next && key == param.as_ptr()).then(|| Bound::from_borrowed_ptr(param.py(), value))
        };
        self.position = if next.is_some() { position } else { self.position };
        Ok(next
            .map_or_else(|| self.dict.get_item(param), |next| Ok(Some(next)))?
            .and_then(|state| state.cast_into().ok()))
    }
}

/// The tensors of a step, as torch has them, and the parameter of each item.
#[derive(Default)]
struct Found<'py> {
    items: Vec<Item>,
    tensors: Vec<Object<'py>>,
    params: Vec<Object<'py>>,
}

impl Collector {
    /// `None` if a state lacks something.
    fn find<'py>(&self, groups: &[Group<'py>], state: &Bound<'py, PyDict>) -> PyResult<Option<Found<'py>>> {
        let torch = Library::get(state.py(), Kind::Torch)?;
        let (py, mut found, mut states) = (state.py(), Found::default(), States { dict: state, position: 0 });
        let params = groups
            .iter()
            .enumerate()
            .flat_map(|(group, (rule, params, ..))| params.iter().map(move |param| (group, rule.get(), param)));
        for (number, (group, rule, param)) in params.enumerate() {
            let (grad, first) = (param.getattr(intern!(py, "grad"))?, found.tensors.len());
            let own = if rule.states.is_empty() && rule.counters.is_empty() { None } else { states.of(&param)? };
            if grad.is_none() {
                continue;
            }
            found.tensors.extend([param.clone(), grad]);
            for key in rule.states.iter().chain(rule.counters.iter().map(|(key, _)| key)) {
                match own.as_ref().map_or(Ok(None), |own| own.get_item(key))? {
                    Some(tensor) if !crate::tree::is_plain(&tensor) => found.tensors.push(tensor),
                    _ => return Ok(None),
                }
            }
            for tensor in found.tensors[first..].iter_mut().filter(|tensor| !torch.has_type_of(tensor)) {
                *tensor = self.plain.bind(py).call1((&*tensor, &param))?;
            }
            found.items.push(Item { group, number, first, count: found.tensors.len() - first });
            found.params.push(param);
        }
        Ok(Some(found))
    }

    /// Reads every tensor. `None` if a state is on another device than its parameter.
    fn inspect<'py>(&self, groups: &[Group<'py>], found: &mut Found<'py>, torch: &Library) -> PyResult<Option<Known>> {
        let (given, mut memories, mut places, mut is_as_given) =
            (std::mem::take(&mut found.tensors), Vec::<Memory>::new(), Vec::new(), true);
        let read = |tensor: &Object<'py>| Library::known_for(tensor).map_or(Ok(None), |_| torch.read(tensor));
        let unusable =
            || DeviceError::new_err("an optimizer needs tensors with ordinary memory, on the CPU or a CUDA device");
        for (item, param) in found.items.iter_mut().zip(&found.params) {
            let mut own = given[item.first..][..item.count].to_vec();
            // torch is slow to refuse a sparse tensor's storage.
            if own[1].getattr(intern!(param.py(), "is_sparse"))?.is_truthy()? || read(&own[1])?.is_none() {
                let plain = self.plain.bind(param.py()).call1((&own[1], param))?;
                let (values, rows) =
                    plain.extract::<(Object, Object)>().map_or((plain, None), |(values, rows)| (values, Some(rows)));
                (own[1], is_as_given) = (values, false);
                own.extend(rows);
            }
            (item.first, item.count) = (found.tensors.len(), own.len());
            memories.extend(own.iter().map(|tensor| read(tensor)?.ok_or_else(unusable)).collect::<PyResult<Vec<_>>>()?);
            let (place, other) = (memories[item.first].place, memories[item.first + 1].place);
            if other != place {
                return Err(DeviceError::new_err(format!("a parameter is on {place}, but its gradient is on {other}")));
            } else if memories[item.first..].iter().any(|memory| memory.place != place) {
                return Ok(None);
            }
            places.push(place);
            found.tensors.extend(own);
        }
        let owned = found
            .items
            .iter()
            .flat_map(|item| (item.first..item.first + item.count).filter(|&place| place != item.first + 1));
        let mut owned: Vec<_> = owned
            .map(|place| (memories[place].address, memories[place].address + memories[place].layout.span().len()))
            .collect();
        owned.sort_unstable();
        let guard = found.tensors.first().filter(|_| is_as_given && torch.exchange().is_none()).map(|first| {
            torch
                .adapter
                .bind(first.py())
                .call_method1(intern!(first.py(), "guard"), PyTuple::new(first.py(), &found.tensors)?)
        });
        Ok(Some(Known {
            rules: groups.iter().map(|(rule, ..)| rule.clone().unbind()).collect(),
            items: found.items.clone(),
            places,
            is_as_given,
            guard: guard.transpose()?.map(Bound::unbind),
            addresses: RefCell::new(memories.iter().map(|memory| memory.address).collect()),
            layouts: memories.into_iter().map(|memory| memory.layout).collect(),
            owned,
            is_disjoint: Cell::default(),
            prepared: RefCell::default(),
        }))
    }

    fn recognize<'py>(
        &self,
        groups: &[Group<'py>],
        found: &mut Found<'py>,
        py: Python<'py>,
    ) -> PyResult<Option<Rc<Known>>> {
        let (torch, known) = (Library::get(py, Kind::Torch)?, self.known.borrow().clone());
        if let Some(known @ Known { is_as_given: true, .. }) = known.as_deref()
            && known.items == found.items
            && known.rules.iter().map(Py::as_ptr).eq(groups.iter().map(|(rule, ..)| rule.as_ptr()))
            && known.follows(py, torch, &found.tensors)?
        {
            return Ok(self.known.borrow().clone());
        }
        let known = self.inspect(groups, found, torch)?.map(Rc::new);
        let _earlier = self.known.replace(known.clone());
        Ok(known)
    }
}

#[pymethods]
impl Collector {
    #[new]
    fn new(py: Python<'_>, plain: Py<PyAny>) -> PyResult<Self> {
        Library::get(py, Kind::Torch)?;
        Ok(Self { plain, known: UnderGil::default() })
    }

    /// The step for these groups, or `None` if a state is missing or on another device.
    fn collect<'py>(&self, groups: Vec<Group<'py>>, state: &Bound<'py, PyDict>) -> PyResult<Option<Step>> {
        let Some(mut found) = self.find(&groups, state)? else { return Ok(None) };
        let Some(known) = self.recognize(&groups, &mut found, state.py())? else { return Ok(None) };
        let [tensors, params] =
            [found.tensors, found.params].map(|objects| objects.into_iter().map(Bound::unbind).collect());
        let settings = groups
            .into_iter()
            .map(|(_, _, values, seed)| (values.into_iter().map(Bound::unbind).collect(), seed))
            .collect();
        Ok(Some(Step(UnderGil(Taken { known, tensors, params, settings }))))
    }
}
