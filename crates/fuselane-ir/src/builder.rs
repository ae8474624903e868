//! Builds a kernel, sharing equal values and lifting invariant ones out of loops as it goes.

use std::cell::RefCell;

use rustc_hash::FxHashMap;

use crate::passes::remove_unused;
use crate::{
    Access, Carried, Features, Kernel, Line, Op, Operand, Region, Scalar, Statement, Type, Val, Value, expand, lanewise,
};

/// The statements of a region that is still being written.
#[derive(Default)]
struct Scope {
    /// Unique among all scopes, also the closed ones.
    serial: usize,
    /// The shallowest depth that work from here may move to: it leaves loops, but never a branch.
    floor: usize,
    statements: Vec<Statement>,
}

#[derive(Clone, Copy)]
struct Origin {
    depth: usize,
    serial: usize,
    /// A carried value has none.
    definition: Option<Op>,
}

struct State {
    kernel: Kernel,
    scopes: Vec<Scope>,
    scopes_opened: usize,
    origins: Vec<Origin>,
    known: FxHashMap<(Op, Type), Value>,
    remembered: FxHashMap<(&'static str, Value), Vec<Value>>,
}

impl State {
    fn depth(&self) -> usize {
        self.scopes.len() - 1
    }

    fn declare(&mut self, ty: Type, depth: usize, definition: Option<Op>) -> Value {
        self.kernel.types.push(ty);
        self.origins.push(Origin { depth, serial: self.scopes[depth].serial, definition });
        Value(self.origins.len() as u32 - 1)
    }

    fn is_visible(&self, value: Value) -> bool {
        let origin = self.origins[value.index()];
        self.scopes.get(origin.depth).is_some_and(|scope| scope.serial == origin.serial)
    }

    fn define(&mut self, op: Op, ty: Type) -> Value {
        let is_ordered = matches!(op, Op::Load(_) | Op::Clock(_) | Op::SwapWorkers(..) | Op::Peers(..));
        if !is_ordered && let Some(&value) = self.known.get(&(op, ty)).filter(|&&value| self.is_visible(value)) {
            return value;
        }
        let deepest_operand = op.operands().iter().map(|value| self.origins[value.index()].depth).max();
        let depth = match deepest_operand {
            _ if is_ordered => self.depth(),
            Some(depth) => depth.max(self.scopes[self.depth()].floor),
            None => 0,
        };
        let value = self.declare(ty, depth, Some(op));
        self.scopes[depth].statements.push(Statement::Define(value, op));
        if !is_ordered {
            self.known.insert((op, ty), value);
        }
        value
    }

    fn push(&mut self, statement: Statement) {
        let depth = self.depth();
        self.scopes[depth].statements.push(statement);
    }
}

/// Writes a [`Kernel`]. Arithmetic goes through the operators and methods of [`Val`].
pub struct Builder {
    state: RefCell<State>,
    features: Features,
}

impl Default for Builder {
    fn default() -> Self {
        Self::new()
    }
}

impl Builder {
    /// Starts an empty kernel.
    pub fn new() -> Self {
        Self::limited_to(Features::ALL)
    }

    /// Starts a kernel in which whatever `features` lacks is written out in simpler operations.
    pub(crate) fn limited_to(features: Features) -> Self {
        let state = State {
            kernel: Kernel::default(),
            scopes: vec![Scope::default()],
            scopes_opened: 0,
            origins: Vec::new(),
            known: FxHashMap::default(),
            remembered: FxHashMap::default(),
        };
        Self { state: RefCell::new(state), features }
    }

    /// The finished kernel, without the values that nothing uses.
    pub fn finish(self, name: &str, group_size: u32) -> Kernel {
        let State { kernel, mut scopes, .. } = self.state.into_inner();
        let body = scopes.swap_remove(0).statements;
        remove_unused(Kernel { name: name.to_owned(), group_size, body, ..kernel })
    }

    pub(crate) fn val(&self, value: Value) -> Val<'_> {
        Val { builder: self, value, ty: self.state.borrow().kernel.type_of(value) }
    }

    pub(crate) fn definition(&self, value: Value) -> Option<Op> {
        self.state.borrow().origins[value.index()].definition
    }

    pub(crate) fn constant_bits(&self, value: Value) -> Option<u64> {
        if let Some(Op::Constant(bits)) = self.definition(value) { Some(bits) } else { None }
    }

    pub(crate) fn define(&self, op: Op, ty: Type) -> Val<'_> {
        expand::define(self, self.features, op, ty).unwrap_or_else(|| self.define_as_it_is(op, ty))
    }

    pub(crate) fn define_as_it_is(&self, op: Op, ty: Type) -> Val<'_> {
        Val { builder: self, value: self.state.borrow_mut().define(op, ty), ty }
    }

    /// A number of the given type.
    pub fn constant<'b>(&'b self, number: impl Operand<'b>, ty: Type) -> Val<'b> {
        number.into_val(self, ty)
    }

    /// The number with these bits.
    pub fn constant_word(&self, bits: u64, ty: Type) -> Val<'_> {
        self.define(Op::Constant(bits), ty)
    }

    /// Word number `word` of the launch's arguments, in every lane.
    pub fn argument(&self, word: usize, ty: Type) -> Val<'_> {
        self.define(Op::Argument(word as u32), ty)
    }

    /// See [`Op::ArgumentFrom`]. The caller must set the finished kernel's [`argument_words`](Kernel::argument_words).
    pub fn argument_from<'b>(&'b self, first: Val<'b>, word: usize, ty: Type) -> Val<'b> {
        self.define(Op::ArgumentFrom(word as u32, first.value), Type::uniform(ty.scalar)).splat(ty.lanes)
    }

    /// The `I32` numbers from 0 up, one in each lane.
    pub fn iota(&self, lanes: u16) -> Val<'_> {
        self.define(Op::Iota, Type { scalar: Scalar::I32, lanes })
    }

    /// The worker's number within its group.
    pub fn worker(&self) -> Val<'_> {
        self.define(Op::Worker, Type::uniform(Scalar::I32))
    }

    /// The group's number within the launch.
    pub fn group(&self) -> Val<'_> {
        self.define(Op::Group, Type::uniform(Scalar::I32))
    }

    /// Reserves shared memory and returns its base.
    pub fn reserve_shared(&self, bytes: usize) -> Val<'_> {
        let base = self.state.borrow().kernel.shared_bytes;
        self.state.borrow_mut().kernel.shared_bytes += bytes.next_multiple_of(16);
        self.constant(base as i64, Type::uniform(Scalar::I64))
    }

    /// The base of shared memory that all who ask for this many bytes have in common.
    pub fn scratch(&self, bytes: usize) -> Val<'_> {
        let size = self.constant(bytes as i64, Type::uniform(Scalar::I64));
        self.remember("scratch", size, || [self.reserve_shared(bytes)])[0]
    }

    /// Reads `lanes` elements.
    pub fn load<'b>(&'b self, access: Access<Val<'b>>, lanes: u16) -> Val<'b> {
        self.define(Op::Load(access.map(|val| val.value)), Type { scalar: access.cell.scalar(), lanes })
    }

    /// Writes each lane of `value`.
    pub fn store<'b>(&'b self, access: Access<Val<'b>>, value: Val<'b>) {
        if !lanewise::store(self.features, access, value) {
            self.state.borrow_mut().push(Statement::Store(access.map(|val| val.value), value.value));
        }
    }

    /// See [`Statement::Increment`].
    pub fn increment<'b>(&'b self, access: Access<Val<'b>>) {
        match self.features.teamwork {
            true => self.state.borrow_mut().push(Statement::Increment(access.map(|val| val.value))),
            false => self.store(access, self.load(access, 1) + 1),
        }
    }

    /// Hints that an element will be used soon.
    pub fn prefetch<'b>(&'b self, access: Access<Val<'b>>) {
        self.state.borrow_mut().push(Statement::Prefetch(access.map(|val| val.value)));
    }

    /// Prints a line for each lane.
    pub fn print<'b>(&'b self, line: &Line<Val<'b>>) {
        let mut state = self.state.borrow_mut();
        let number = state.kernel.lines.len();
        state.kernel.lines.push(line.map(|val| val.value));
        state.push(Statement::Print(number));
    }

    /// Computes the function called `name` of `x` once, where equal values are not enough: regions are never shared.
    pub fn remember<'b, const N: usize>(
        &'b self,
        name: &'static str,
        x: Val<'b>,
        compute: impl FnOnce() -> [Val<'b>; N],
    ) -> [Val<'b>; N] {
        let known = self.state.borrow().remembered.get(&(name, x.value)).cloned();
        if let Some(values) = known.filter(|values| values.iter().all(|&value| self.state.borrow().is_visible(value))) {
            return std::array::from_fn(|k| self.val(values[k]));
        }
        let results = compute();
        self.state.borrow_mut().remembered.insert((name, x.value), results.iter().map(|val| val.value).collect());
        results
    }

    /// Waits for the whole group.
    pub fn barrier(&self) {
        self.state.borrow_mut().push(Statement::Barrier);
    }

    /// See [`Statement::WarpBarrier`].
    pub fn warp_barrier(&self) {
        self.state.borrow_mut().push(if self.features.teamwork { Statement::WarpBarrier } else { Statement::Barrier });
    }

    /// Runs `body` only if the uniform `guard` holds.
    pub fn when<'b>(&'b self, guard: Val<'b>, body: impl FnOnce()) {
        self.open(false, &[]);
        body();
        self.close(Region { guard: guard.value, repeat: None, carried: Vec::new() });
    }

    /// Runs `body` for `start`, `start + step` and so on below `end`, and returns the first index not run.
    pub fn count<'b>(&'b self, start: Val<'b>, end: Val<'b>, step: i64, body: impl FnOnce(Val<'b>)) -> Val<'b> {
        let without_values = |index, _: &[Val<'b>]| {
            body(index);
            Vec::new()
        };
        self.fold(start, end, step, &[], without_values)[0]
    }

    /// As [`count`](Self::count), for a body that updates values. Returns the index, then their last contents.
    pub fn fold<'b>(
        &'b self,
        start: Val<'b>,
        end: Val<'b>,
        step: i64,
        initial: &[Val<'b>],
        body: impl FnOnce(Val<'b>, &[Val<'b>]) -> Vec<Val<'b>>,
    ) -> Vec<Val<'b>> {
        self.region(start.lt(end), true, &[&[start], initial].concat(), |carried| {
            let mut next = body(carried[0], &carried[1..]);
            next.insert(0, carried[0] + step);
            (Some(next[0].lt(end)), next)
        })
    }

    /// Runs `body` on carried values if `guard` holds. It gives a loop's condition to go on, and the next values.
    pub fn region<'b>(
        &'b self,
        guard: Val<'b>,
        is_loop: bool,
        initial: &[Val<'b>],
        body: impl FnOnce(&[Val<'b>]) -> (Option<Val<'b>>, Vec<Val<'b>>),
    ) -> Vec<Val<'b>> {
        let variables = self.open(is_loop, &initial.iter().map(|val| val.ty).collect::<Vec<_>>());
        let (repeat, next) = body(&variables);
        let carried = variables.iter().zip(initial).zip(next).map(|((variable, initial), next)| Carried {
            variable: variable.value,
            initial: initial.value,
            next: next.value,
        });
        self.close(Region { guard: guard.value, repeat: repeat.map(|val| val.value), carried: carried.collect() });
        variables
    }

    /// Starts the body of a region, and returns its carried variables.
    pub(crate) fn open(&self, is_loop: bool, carried: &[Type]) -> Vec<Val<'_>> {
        let mut state = self.state.borrow_mut();
        state.scopes_opened += 1;
        let depth = state.scopes.len();
        let floor = if is_loop { state.scopes[depth - 1].floor } else { depth };
        let serial = state.scopes_opened;
        state.scopes.push(Scope { serial, floor, statements: Vec::new() });
        carried.iter().map(|&ty| Val { builder: self, value: state.declare(ty, depth, None), ty }).collect()
    }

    /// Ends the body that `open` started.
    pub(crate) fn close(&self, region: Region) {
        let mut state = self.state.borrow_mut();
        let body = state.scopes.pop().expect("a region is open").statements;
        let depth = state.depth();
        let outside = Origin { depth, serial: state.scopes[depth].serial, definition: None };
        for carried in &region.carried {
            state.origins[carried.variable.index()] = outside;
        }
        let number = state.kernel.regions.len();
        state.kernel.regions.push(region);
        state.push(Statement::Enter(number));
        state.scopes[depth].statements.extend(body);
        state.push(Statement::Exit(number));
    }
}
