//! Optimizers that update all parameters in a few launches, by the same rules as those of the Python package.
//!
//! ```
//! use fuselane::optim::{Optimizer, Sgd};
//!
//! let (mut weights, mut bias) = (vec![1.0_f32, 2.0], vec![0.0_f32]);
//! let mut optimizer = Optimizer::new(Sgd { lr: 0.5, momentum: 0.5, ..Sgd::default() });
//! for _ in 0..2 {
//!     optimizer.step([(&mut weights, &vec![2.0_f32, 0.0]), (&mut bias, &vec![-1.0_f32])])?;
//! }
//! assert_eq!((weights, bias), (vec![-1.5, 2.0], vec![1.25]));
//! # Ok::<(), fuselane::Error>(())
//! ```

mod rules;
mod state;

use std::collections::hash_map::Entry;
use std::sync::Arc;

use fuselane_graph::optimizer::{Method, Purpose, SUMS, Update};
use fuselane_graph::{DType, Kind, Layout};
use rustc_hash::FxHashMap;

pub use rules::*;
pub use state::State;

use crate::call::{Detail, Details};
use crate::engine::{Batch, Context, Pool, Stream, UpdateProgram};
use crate::replay::check_count;
use crate::storage::Storage;
use crate::{Argument, Backend, Error, Function, Result, Target, fuse};

/// A rule, and the state of each parameter. The public fields may change between steps.
pub struct Optimizer<R> {
    /// The rule and its settings.
    pub rule: R,
    /// Steps go up the gradient.
    pub maximize: bool,
    /// The gradients are scaled down until their norm over all parameters is at most this.
    pub max_grad_norm: Option<f64>,
    /// With this seed, bfloat16 results round up or down by chance, so that small steps add up.
    pub stochastic_rounding: Option<u64>,
    /// The float type of fresh states, if not that of their parameter.
    pub state_dtype: Option<DType>,
    states: Vec<Vec<State>>,
    programs: FxHashMap<(Update, Method, Backend), Arc<UpdateProgram>>,
    total: Function,
}

/// An array of a step.
struct Given {
    layout: Layout,
    address: usize,
    backend: Backend,
}

fn given(visit: impl FnOnce(&mut Details)) -> Result<Given> {
    let mut details = Details::default();
    visit(&mut details);
    let Some(Detail::Array(layout)) = details.0.pop() else {
        return Err(fuselane_graph::Error::Unsupported("a gradient that is not an array").into());
    };
    Ok(Given {
        layout,
        address: details.2,
        backend: details.1.map_or_else(Backend::cpu, |gpu| Ok(Backend::Cuda(gpu)))?,
    })
}

impl<R: Rule> Optimizer<R> {
    /// An optimizer that has made no step.
    pub fn new(rule: R) -> Self {
        Self {
            rule,
            maximize: false,
            max_grad_norm: None,
            stochastic_rounding: None,
            state_dtype: None,
            states: Vec::new(),
            programs: FxHashMap::default(),
            total: fuse(|[sums]| sums.sum(..)),
        }
    }

    /// The arrays and counters of each parameter, once there has been a step.
    pub fn states(&mut self) -> &mut [Vec<State>] {
        &mut self.states
    }

    /// Updates each parameter from its gradient. All are on one device, and come in the same order at each step.
    pub fn step<P: Target, G: Argument>(&mut self, pairs: impl IntoIterator<Item = (P, G)>) -> Result<()> {
        let mut pairs: Vec<(P, G)> = pairs.into_iter().collect();
        let both = |(param, grad): &mut (P, G)| {
            Ok([given(|details| param.visit(details))?, given(|details| grad.visit(details))?])
        };
        let arrays = pairs.iter_mut().map(both).collect::<Result<Vec<_>>>()?;
        let Some(backend) = arrays.first().map(|[param, _]| param.backend) else { return Ok(()) };
        if let Some(other) = arrays.as_flattened().iter().find(|array| array.backend != backend) {
            return Err(Error::Devices(backend, other.backend));
        }
        let method = self.rule.method();
        let mut numbers: Vec<f64> = method.settings().iter().map(|name| self.rule.setting(name)).collect();
        numbers.push(self.max_grad_norm.unwrap_or(f64::INFINITY));
        method
            .settings()
            .iter()
            .chain(&["max_grad_norm"])
            .zip(&numbers)
            .try_for_each(|(name, &value)| Method::check(name, value))?;
        if !self.states.is_empty() {
            check_count("parameters", self.states.len(), arrays.len())?;
        }
        let was_fresh = self.states.is_empty();
        // SAFETY: `pairs` borrows the arrays, and the parameters mutably.
        let outcome = unsafe { self.update(&arrays, backend, &numbers) };
        self.states.truncate(if was_fresh && outcome.is_err() { 0 } else { usize::MAX });
        outcome
    }

    /// Makes the states that the rule needs and a parameter lacks.
    fn add_states(&mut self, number: usize, Given { layout, backend, .. }: &Given) -> Result<()> {
        let (method, part) = (self.rule.method(), self.state_dtype.unwrap_or(layout.dtype.part()));
        let dtype = if layout.dtype.kind() == Kind::Complex { part.complex() } else { part };
        let (like, initial) =
            (Layout { dtype, ..layout.clone() }.densified(), self.rule.setting("initial_accumulator_value"));
        let arrays = method.states().into_iter().map(|name| (name, like.clone(), initial));
        let counters =
            method.counters().iter().map(|&(name, initial)| (name, Layout::contiguous(DType::Float64, &[]), initial));
        self.states.resize_with(self.states.len().max(number + 1), Vec::new);
        for (name, layout, initial) in arrays.chain(counters) {
            match self.states[number].iter().find(|state| state.name == name) {
                Some(state) if state.backend()? != *backend => return Err(Error::Devices(state.backend()?, *backend)),
                Some(_) => {}
                None => self.states[number].push(State::filled(name, layout, *backend, initial)?),
            }
        }
        Ok(())
    }

    unsafe fn update(&mut self, arrays: &[[Given; 2]], backend: Backend, numbers: &[f64]) -> Result<()> {
        let (method, clips) = (self.rule.method(), self.max_grad_norm.is_some());
        let names = method.states();
        let wide = |shape: &[usize]| {
            clips.then(|| State::filled("", Layout::contiguous(DType::Float64, shape), backend, 0.0)).transpose()
        };
        let (sums, mut squares) = (wide(&[arrays.len() * SUMS])?, wide(&[])?);
        let purposes = &[Purpose::GradientSquares, Purpose::Step][usize::from(!clips)..];
        let mut runs = Vec::new();
        for (number, [param, grad]) in arrays.iter().enumerate() {
            self.add_states(number, param)?;
            let named =
                |name: &str| self.states[number].iter().find(|state| state.name == name).expect("it has been added");
            let states: Vec<&State> =
                names.iter().chain(method.counters().iter().map(|(name, _)| name)).map(|name| named(name)).collect();
            let own_sums =
                (0..SUMS).map(|sum| sums.as_ref().map_or(0, |sums| sums.storage.address() + 8 * (SUMS * number + sum)));
            let owned = states.iter().copied().chain(&squares).map(|state| state.storage.address());
            let slots: Vec<usize> = [param.address, grad.address].into_iter().chain(owned).chain(own_sums).collect();
            for &purpose in purposes {
                let update = Update {
                    arrays: [&param.layout, &grad.layout]
                        .into_iter()
                        .chain(states[..names.len()].iter().map(|state| &state.layout))
                        .cloned()
                        .collect(),
                    counters: vec![DType::Float64; method.counters().len()],
                    rows: None,
                    settings: vec![None; method.settings().len()],
                    scale: None,
                    found_inf: None,
                    squares: clips.then_some(DType::Float64),
                    maximizes: self.maximize,
                    rounds_stochastically: self.stochastic_rounding.is_some(),
                    purpose,
                };
                let program = match self.programs.entry((update, method, backend)) {
                    Entry::Occupied(known) => known.get().clone(),
                    Entry::Vacant(new) => {
                        let program = Arc::new(UpdateProgram::new(backend, new.key().0.outline(method)?)?);
                        new.insert(program).clone()
                    }
                };
                runs.push((purpose, program, slots.clone(), number));
            }
        }
        for &purpose in purposes {
            let mut batch = Batch::new(arrays.len(), false);
            for (_, program, slots, number) in runs.iter().filter(|run| run.0 == purpose) {
                let seed = (self.stochastic_rounding.unwrap_or(0), *number);
                program.enter(&mut batch, *number, |slot| slots[slot], numbers, seed)?;
            }
            let memory = Storage::scratch(backend, batch.scratch_bytes())?;
            let context =
                Context { executor: &Pool, stream: Stream::default(), scratch: memory.as_ref().map(Storage::address) };
            // SAFETY: the caller vouches for its arrays, and the others are the optimizer's own.
            unsafe { batch.run(&context)? };
            if let (Purpose::GradientSquares, Some(sums), Some(squares)) = (purpose, &sums, &mut squares) {
                self.total.call_into(sums, squares)?;
            }
        }
        Ok(())
    }
}
