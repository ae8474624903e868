//! An update rule with its choices, and its programs.

use std::cell::RefCell;
use std::sync::Arc;

use fuselane::Backend;
use fuselane::engine::UpdateProgram;
use fuselane_graph::optimizer::{Method, Outline, Purpose, Update};
use fuselane_graph::{NodeId, Source};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyString;
use rustc_hash::FxHashMap;

use crate::errors::{TraceError, from_engine, from_graph};
use crate::gil::UnderGil;
use crate::host::Place;
use crate::trace::{SharedTrace, Trace};
use crate::traced::Traced;
use crate::tree::Object;

const MOST_PROGRAMS: usize = 4096;

enum Formula {
    BuiltIn(Method),
    /// Takes proxies for the parameter and states, the gradient, the step and the settings, and gives the new values.
    Traced(Py<PyAny>),
}

type Programs = FxHashMap<(Update, Backend), Arc<UpdateProgram>>;

/// All that a group's programs depend on, but for its arrays.
#[pyclass(frozen, module = "fuselane._native")]
pub struct Rule {
    formula: Formula,
    /// The keys of its arrays in a parameter's state.
    #[pyo3(get)]
    pub states: Vec<Py<PyString>>,
    /// The keys of its single numbers there, and what they start from.
    #[pyo3(get)]
    pub counters: Vec<(Py<PyString>, f64)>,
    /// The names of a built-in rule's numbers.
    #[pyo3(get)]
    pub settings: Vec<&'static str>,
    pub maximizes: bool,
    pub rounds_stochastically: bool,
    programs: UnderGil<RefCell<Programs>>,
}

fn method_of(name: &str, [first, second]: [bool; 2]) -> PyResult<Method> {
    Ok(match name {
        "adagrad" => Method::Adagrad,
        "adam" => Method::Adam { amsgrad: first, decoupled: second },
        "sgd" => Method::Sgd { momentum: first, nesterov: second },
        "rmsprop" => Method::RmsProp { momentum: first, centered: second },
        "adadelta" => Method::Adadelta,
        "adamax" => Method::Adamax,
        "nadam" => Method::NAdam { decoupled: first },
        "radam" => Method::RAdam { decoupled: first },
        "lion" => Method::Lion,
        "lamb" => Method::Lamb,
        _ => return Err(PyValueError::new_err(format!("there is no rule called {name:?}"))),
    })
}

#[pymethods]
impl Rule {
    /// `formula` is a built-in rule's name with its two flags as `details`, or a function with the names of its states.
    #[new]
    fn new(
        formula: &Object<'_>,
        details: &Object<'_>,
        counts_steps: bool,
        maximizes: bool,
        rounds_stochastically: bool,
    ) -> PyResult<Self> {
        let key = |name: &str| PyString::intern(formula.py(), name).unbind();
        let (formula, states, counters, settings) = match formula.extract::<String>() {
            Ok(name) => {
                let method = method_of(&name, details.extract()?)?;
                (
                    Formula::BuiltIn(method),
                    method.states().into_iter().map(key).collect(),
                    method.counters(),
                    method.settings(),
                )
            }
            Err(_) => (Formula::Traced(formula.clone().unbind()), details.extract()?, &[("step", 0.0)][..], &[][..]),
        };
        let counters = counters.iter().filter(|_| counts_steps).map(|&(name, initial)| (key(name), initial)).collect();
        Ok(Self {
            formula,
            states,
            counters,
            settings: settings.into(),
            maximizes,
            rounds_stochastically,
            programs: UnderGil::default(),
        })
    }
}

/// Refuses a value that a setting cannot have.
#[pyfunction]
pub fn check_setting(name: &str, value: f64) -> PyResult<()> {
    Method::check(name, value).map_err(from_graph)
}

impl Rule {
    pub fn program(&self, py: Python<'_>, update: Update, place: Place) -> PyResult<Arc<UpdateProgram>> {
        let key @ (update, backend) = &(update, place.backend()?);
        if let Some(program) = self.programs.borrow().get(key) {
            return Ok(program.clone());
        }
        let outline = match &self.formula {
            Formula::BuiltIn(method) => update.outline(*method).map_err(from_graph)?,
            Formula::Traced(function) => trace(function.bind(py), update, place)?,
        };
        let program = Arc::new(UpdateProgram::new(*backend, outline).map_err(from_engine)?);
        let mut programs = self.programs.borrow_mut();
        if programs.len() >= MOST_PROGRAMS {
            programs.clear();
        }
        programs.insert(key.clone(), program.clone());
        Ok(program)
    }
}

/// The graph of a user's rule.
fn trace(function: &Object<'_>, update: &Update, place: Place) -> PyResult<Outline> {
    let (py, mut draft) = (function.py(), update.draft().map_err(from_graph)?);
    if update.purpose == Purpose::GradientSquares {
        return draft.finish(&[]).map_err(from_graph);
    }
    let (step, known) = (draft.graph.cast(draft.counters[0], fuselane::DType::Float64), draft.graph.nodes().len());
    let trace = SharedTrace::new(Trace::for_rule(std::mem::take(&mut draft.graph), place, draft.seed));
    let proxies = |nodes: &[NodeId]| {
        let proxy = |&node: &NodeId| {
            trace.lock().map(|mut own| own.add_node(place, node)).and_then(|value| Traced::new(py, &trace, value, None))
        };
        nodes.iter().map(proxy).collect::<PyResult<Vec<_>>>()
    };
    let arguments = (proxies(&draft.values)?, proxies(&[draft.gradient, step])?, proxies(&draft.settings)?);
    let results = crate::operand::within(&trace, || function.call1(arguments)?.extract::<Vec<Bound<Traced>>>());
    let read = |result: Bound<Traced>| match result.get().trace.is(&trace) {
        true => trace.lock()?.read(py, result.get().value),
        false => Err(TraceError::new_err("an optimizer's rule returned an array of another call")),
    };
    let new = results.and_then(|results| results.into_iter().map(read).collect::<PyResult<Vec<_>>>());
    draft.graph = trace.lock()?.end_with_graph();
    let reduces = draft.graph.nodes()[known..].iter().any(|node| matches!(node.source, Source::Reduce(_)));
    match (new?, update.purpose) {
        (_, Purpose::RuleSums) if reduces => {
            Err(TraceError::new_err("a rule of one's own cannot reduce over a sharded parameter"))
        }
        (_, Purpose::RuleSums) => Ok(draft.without_results()),
        (new, _) if new.len() == draft.values.len() => draft.finish(&new).map_err(from_graph),
        _ => Err(TraceError::new_err("an optimizer's rule must return the parameter and each state")),
    }
}
