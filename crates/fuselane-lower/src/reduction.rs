//! The passes of a formula with reductions over a row. A schedule says only how to walk the row and join the lanes.

use std::cell::RefCell;

use fuselane_graph::{DType, Formula, Kind, Reducer, Step};
use fuselane_ir::Val;
use smallvec::SmallVec;

use crate::element::{Element, working_type};
use crate::evaluate::{Evaluation, Lanes, needed_by, numeric};
use crate::reducers::{self, Tuple};

/// What a pass has combined so far, as numbers that can move between lanes.
pub type State<'b> = Vec<Val<'b>>;

/// A reducer and its operands.
pub type Combination = (Reducer, SmallVec<u32, 4>);

/// The reductions of a formula. The parts of a tuple share one.
pub fn distinct(formula: &Formula) -> Vec<Combination> {
    let mut found = Vec::new();
    for (step, _) in &formula.steps {
        if let Step::Reduce(reducer, _, operands) = step
            && !found.contains(&(reducer.clone(), operands.clone()))
        {
            found.push((reducer.clone(), operands.clone()));
        }
    }
    found
}

/// The results that have an element for each position, with their operand numbers.
pub fn results(formula: &Formula, are_per_row: bool) -> impl Iterator<Item = (u32, usize)> {
    let reads = formula.is_per_row.len() - formula.results.len();
    formula.results.iter().copied().zip(reads..).filter(move |&(_, operand)| formula.is_per_row[operand] == are_per_row)
}

pub fn pass_count(formula: &Formula) -> usize {
    let timings = formula.timings();
    let stores = results(formula, false).map(|(step, _)| timings[step as usize].passes + 1);
    timings.iter().map(|timing| timing.passes).chain(stores).max().unwrap_or(0)
}

/// The reductions that one pass combines.
pub fn due(formula: &Formula, pass: usize) -> Vec<Combination> {
    let timings = formula.timings();
    let is_due =
        |(_, operands): &Combination| operands.iter().map(|&step| timings[step as usize].passes).max() == Some(pass);
    distinct(formula).into_iter().filter(is_due).collect()
}

/// A function that costs more than a store and a load and that two passes need, with the first of these.
fn worth_shelving(formula: &Formula) -> Option<(u32, usize)> {
    let (timings, mut first_passes) = (formula.timings(), vec![None; formula.steps.len()]);
    let last = pass_count(formula).checked_sub(1)?;
    for pass in 0..=last {
        let mut is_needed = vec![false; timings.len()];
        results(formula, false).for_each(|(step, _)| is_needed[step as usize] |= pass == last);
        for (number, (step, dtype)) in formula.steps.iter().enumerate().rev() {
            let is_due = matches!(step, Step::Reduce(..)) && timings[number].passes == pass + 1;
            if !is_due && (timings[number].is_per_row || !is_needed[number]) {
                continue;
            }
            let first = *first_passes[number].get_or_insert(pass);
            if first < pass && dtype.kind() == Kind::Float && matches!(step, Step::Apply(op, _) if op.is_costly()) {
                return Some((number as u32, first));
            }
            step.operands().iter().for_each(|&operand| is_needed[operand as usize] = true);
        }
    }
    None
}

/// The steps that each take many instructions.
pub fn costly_steps(formula: &Formula) -> usize {
    formula.steps.iter().filter(|(step, _)| matches!(step, Step::Apply(op, _) if op.is_costly())).count()
}

/// Whether a formula has registers and time to spare.
pub fn has_few_steps(formula: &Formula) -> bool {
    formula.steps.len() <= 8
}

/// Computes a formula for the rows of `row`, whose reads and writes are those that have one element for a row.
/// `sweep` runs a pass over them, and gives its state with all lanes of a row joined.
pub fn reduce<'b>(formula: &Formula, row: &dyn Lanes<'b>, sweep: impl Fn(&Pass<'_, 'b>) -> State<'b>) {
    reduce_until(formula, row, usize::MAX, sweep);
}

/// As [`reduce`], but it stops after the pass `last`.
pub fn reduce_until<'b>(
    formula: &Formula,
    row: &dyn Lanes<'b>,
    last: usize,
    sweep: impl Fn(&Pass<'_, 'b>) -> State<'b>,
) {
    let (timings, passes, cache) = (formula.timings(), pass_count(formula), RefCell::default());
    let shelved = worth_shelving(formula);
    let mut reduced: Vec<Option<Element<'b>>> = vec![None; formula.steps.len()];
    for number in 0..=passes.min(last) {
        let mut shared = Evaluation::new(formula, row, |step| reduced[step]);
        let is_ready = |&step: &u32| timings[step as usize].is_per_row && timings[step as usize].passes <= number;
        shared.compute((0..timings.len() as u32).filter(is_ready));
        (0..timings.len() as u32).filter(is_ready).for_each(|step| reduced[step as usize] = Some(shared.element(step)));
        if number == passes {
            return results(formula, true)
                .for_each(|(step, operand)| row.write(operand, shared.element(step).to_stored()));
        }
        let combinations = due(formula, number);
        // An earlier write could spoil the reads of a later pass, in an update in place.
        let stores = results(formula, false).filter(|_| number + 1 == passes).collect();
        let pass = Pass { formula, row, known: &reduced, combinations, stores, number, shelved, cache: &cache };
        let tuples: Vec<_> = pass.combinations.iter().cloned().zip(pass.unpack(&sweep(&pass))).collect();
        for (element, (step, _)) in reduced.iter_mut().zip(&formula.steps) {
            let Step::Reduce(reducer, part, operands) = step else { continue };
            let own = tuples.iter().find(|((other, values), _)| (other, values) == (reducer, operands));
            *element = element.or(own.map(|(_, tuple)| tuple[usize::from(*part)]));
        }
    }
}

/// One walk over a row.
pub struct Pass<'a, 'b> {
    formula: &'a Formula,
    row: &'a dyn Lanes<'b>,
    /// The values that are the same all along the row.
    known: &'a [Option<Element<'b>>],
    combinations: Vec<Combination>,
    stores: Vec<(u32, usize)>,
    pub number: usize,
    shelved: Option<(u32, usize)>,
    /// What earlier passes have computed, for each of the places that a schedule keeps in registers.
    cache: &'a RefCell<Vec<Vec<Option<Element<'b>>>>>,
}

impl<'b> Pass<'_, 'b> {
    fn types(&self, (reducer, operands): &Combination) -> SmallVec<DType, 2> {
        operands[..reducer.width()].iter().map(|&step| self.formula.steps[step as usize].1).collect()
    }

    fn pack(&self, tuples: impl IntoIterator<Item = Tuple<'b>>) -> State<'b> {
        let numbers = |element: Element<'b>| {
            element.parts().into_iter().take(1 + usize::from(element.dtype.kind() == Kind::Complex))
        };
        tuples.into_iter().flatten().flat_map(numbers).map(numeric).collect()
    }

    fn unpack(&self, state: &[Val<'b>]) -> Vec<Tuple<'b>> {
        let mut numbers = state.iter().copied();
        let mut next = || -> Val<'b> { numbers.next().expect("a state has a number for each part") };
        let mut element = |dtype: DType| match dtype.kind() {
            Kind::Bool => Element::new(dtype, next().ne(0)),
            Kind::Complex => Element::from_parts(dtype, [next(), next()]),
            _ => Element::new(dtype, next()),
        };
        self.combinations
            .iter()
            .map(|combination| self.types(combination).into_iter().map(&mut element).collect())
            .collect()
    }

    /// Whether the pass should prefetch an operand that runs along the row, if pass `reading` does so for the reads.
    pub fn streams(&self, operand: usize, reading: usize) -> bool {
        let is_read = operand < self.formula.is_per_row.len() - self.formula.results.len();
        !self.formula.is_per_row[operand] && if is_read { self.number == reading } else { !self.stores.is_empty() }
    }

    /// Whether the order of combining changes the result, through rounding.
    pub fn rounds(&self) -> bool {
        self.combinations.iter().any(|combination| reducers::rounds(&combination.0, self.types(combination)[0]))
    }

    /// The state that has combined nothing, with the lanes of `like`.
    pub fn identity(&self, like: Val<'b>) -> State<'b> {
        let tuple = |combination: &Combination| {
            let types = self.types(combination).into_iter().enumerate();
            let is_dense = self.formula.offsets.is_none();
            types.map(|(part, dtype)| reducers::identity(&combination.0, part, dtype, like, is_dense)).collect()
        };
        self.pack(self.combinations.iter().map(tuple))
    }

    /// The state that a partial stage has stored. `load` reads a result.
    pub fn stored(&self, load: impl Fn(usize) -> Element<'b>) -> State<'b> {
        let partials: Vec<usize> = results(self.formula, true).map(|(_, operand)| operand).collect();
        self.pack([partials.into_iter().map(load).collect()])
    }

    /// The state in the operands from `first` on, of which each part has one.
    pub fn load(&self, lanes: &dyn Lanes<'b>, first: usize) -> State<'b> {
        let types = self.combinations.iter().flat_map(|combination| self.types(combination));
        self.pack([types
            .zip(first..)
            .map(|(dtype, operand)| Element::from_stored(dtype, lanes.read(operand)))
            .collect()])
    }

    /// The reverse of [`load`](Self::load).
    pub fn store(&self, lanes: &dyn Lanes<'b>, first: usize, state: &[Val<'b>]) {
        self.unpack(state)
            .into_iter()
            .flatten()
            .zip(first..)
            .for_each(|(part, operand)| lanes.write(operand, part.to_stored()));
    }

    /// The steps that a visit computes.
    fn goals(&self) -> impl Iterator<Item = u32> {
        let operands = self.combinations.iter().flat_map(|(_, operands)| operands.iter().copied());
        let offsets = self.formula.scattered.iter().map(|&(_, offset)| offset).filter(|_| !self.stores.is_empty());
        operands.chain(self.stores.iter().map(|&(step, _)| step)).chain(offsets)
    }

    /// Sends out the reads of several visits side by side, so that none waits for another's index. The visits must
    /// then have their numbers as their places.
    pub fn preload(&self, visits: &[&dyn Lanes<'b>]) {
        let is_needed = needed_by(self.formula, self.goals(), |step| self.known[step].is_some());
        let start = |lanes| Evaluation::new(self.formula, lanes, |step| self.known[step]);
        let mut evaluations: Vec<_> = visits.iter().copied().map(start).collect();
        for (number, (step, _)) in (0..).zip(&self.formula.steps) {
            for evaluation in evaluations.iter_mut().filter(|_| is_needed[number as usize] && step.read().is_some()) {
                evaluation.compute([number]);
                evaluation.element(number);
            }
        }
        for (evaluation, lanes) in evaluations.iter_mut().zip(visits) {
            for &(operand, offset) in &self.formula.scattered {
                evaluation.compute([offset]);
                lanes.announce(operand, evaluation.offset(offset));
            }
        }
        self.cache.replace(evaluations.into_iter().map(Evaluation::into_elements).collect());
    }

    pub fn merge(&self, earlier: &[Val<'b>], later: &[Val<'b>]) -> State<'b> {
        self.extend(earlier, later, None)
    }

    /// Merges neighbours, then neighbouring pairs, and so on. Their number is a power of two.
    pub fn merge_in_pairs(&self, mut states: Vec<State<'b>>) -> State<'b> {
        while states.len() > 1 {
            states = states.chunks(2).map(|pair| self.merge(&pair[0], &pair[1])).collect();
        }
        states.remove(0)
    }

    /// In a visit, the later state is that of the reductions' operands in these lanes.
    fn extend(&self, earlier: &[Val<'b>], later: &[Val<'b>], visit: Option<&dyn Lanes<'b>>) -> State<'b> {
        let pairs = self.unpack(earlier).into_iter().zip(self.unpack(later));
        self.pack(pairs.zip(&self.combinations).map(|((a, b), (reducer, operands))| {
            let scalar = |captured: usize, ty| match self.formula.steps[operands[reducer.width() + captured] as usize].0
            {
                Step::Scalar(scalar) => self.row.scalar(scalar, ty),
                _ => unreachable!("a combiner captures only scalars"),
            };
            let read_of = |part: usize| self.formula.steps[operands[part] as usize].0.read();
            match (reducer, visit) {
                // A later stage reads its counts.
                (Reducer::Moments, Some(_)) if read_of(3).is_none() => reducers::add_to_moments(&a, b[0]),
                (Reducer::Winner(order), Some(lanes)) if read_of(1).is_some_and(|read| lanes.counts_up(read)) => {
                    reducers::challenge(*order, &a, &b)
                }
                _ => reducers::merge(reducer, &a, &b, &scalar),
            }
        }))
    }

    /// Combines the elements of `lanes` into `state`, and stores their results. Later passes reuse the values of a
    /// visit that has a `place`. Lanes without a mask may start from an empty state.
    pub fn visit(&self, lanes: &dyn Lanes<'b>, place: Option<usize>, state: &[Val<'b>]) -> State<'b> {
        let mut cache = self.cache.borrow_mut();
        let cached = |step: usize| -> Option<Element<'b>> { *cache.get(place?)?.get(step)? };
        let dtype_of = |step: u32| self.formula.steps[step as usize].1;
        let shelf =
            self.shelved.and_then(|(step, first)| Some((step, first, lanes.shelf(working_type(dtype_of(step)))?)));
        let from_shelf = |wanted: usize| {
            let (step, _, access) = shelf.filter(|&(step, first, _)| step as usize == wanted && first < self.number)?;
            Some(Element::new(dtype_of(step), lanes.builder().load(access, lanes.count())))
        };
        let known = |step: usize| {
            let shared = self.known[step].map(|element: Element<'b>| element.splat(lanes.count()));
            shared.or_else(|| cached(step)).or_else(|| from_shelf(step))
        };
        let mut evaluation = Evaluation::new(self.formula, lanes, known);
        // What the first pass has fetched is kept, so that a later one does not wait for memory again.
        let is_read =
            |&step: &u32| matches!(self.formula.steps[step as usize].0, Step::Read(read) if lanes.has_fetched(read));
        (0..self.formula.steps.len() as u32).filter(is_read).for_each(|read| _ = evaluation.element(read));
        evaluation.compute(self.goals());
        if let Some((step, _, access)) = shelf.filter(|&(_, first, _)| first == self.number) {
            lanes.builder().store(access, evaluation.element(step).value);
        }
        let tuple = |(reducer, operands): &Combination| {
            operands[..reducer.width()].iter().map(|&step| evaluation.element(step)).collect::<Tuple>()
        };
        let own = self.pack(self.combinations.iter().map(tuple).collect::<Vec<_>>());
        let merged = if state.is_empty() { own } else { self.extend(state, &own, Some(lanes)) };
        let values: Vec<_> = self.stores.iter().map(|&(step, _)| evaluation.element(step).to_stored()).collect();
        for (&(step, operand), value) in self.stores.iter().zip(values) {
            match self.formula.scattered.iter().find(|&&(own, _)| own == operand) {
                Some(&(_, offset)) => lanes.scatter(operand, dtype_of(step), evaluation.offset(offset), value),
                None => lanes.write(operand, value),
            }
        }
        if let Some(place) = place {
            let length = cache.len().max(place + 1);
            cache.resize(length, Vec::new());
            cache[place] = evaluation.into_elements();
        }
        let Some(mask) = lanes.mask() else { return merged };
        merged.into_iter().zip(state).map(|(new, &old)| mask.select(new, old)).collect()
    }
}
