//! The loop over the rows and columns of one tile.

use fuselane_graph::{DType, Formula, Op, Step};
use fuselane_ir::{Access, Builder, Cell, Kernel, Pattern, Scalar, Type, Val};

use super::Route;
use crate::element::{cell, evaluate};

const LINE: usize = 64;

/// The places of a CPU kernel's argument words.
pub mod word {
    /// The number of rows.
    pub const ROWS: usize = 0;
    /// The number of elements in a row.
    pub const COLUMNS: usize = 1;

    /// The address of an operand's first element.
    pub const fn address(operand: usize) -> usize {
        2 + 3 * operand
    }

    /// The bytes from one of its rows to the next.
    pub const fn pitch(operand: usize) -> usize {
        address(operand) + 1
    }

    /// The bytes from an element to one that should be on its way from memory by then.
    pub const fn lead(operand: usize) -> usize {
        address(operand) + 2
    }

    /// A scalar, in a kernel with this many operands.
    pub const fn scalar(operands: usize, scalar: usize) -> usize {
        address(operands) + scalar
    }
}

/// What the schedule needs to know of a processor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct VectorUnit {
    /// The 32-bit lanes of a register.
    pub lanes: u16,
    /// The number of registers.
    pub registers: usize,
}

/// All that a CPU kernel knows of its operands' layouts.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Class {
    /// The route of each read. To a kernel, a staged operand is a direct one.
    pub reads: Vec<Route>,
}

/// Roughly the most 32-bit values that one lane of the formula keeps alive.
fn pressure(formula: &Formula) -> usize {
    let mut is_alive = vec![false; formula.steps.len()];
    let words = |step: u32| match formula.steps[step as usize] {
        (Step::Scalar(_), _) => 0,
        (_, dtype) => dtype.size().div_ceil(4),
    };
    let mut alive = 0;
    let mut most = 1;
    for &result in &formula.results {
        alive += if std::mem::replace(&mut is_alive[result as usize], true) { 0 } else { words(result) };
    }
    for (number, (step, _)) in formula.steps.iter().enumerate().rev() {
        let Step::Apply(op, operands) = step else { continue };
        let temporaries = match op {
            Op::Exp => 2,
            Op::Expm1 | Op::Tanh | Op::Sigmoid | Op::Silu | Op::PowerOf(_) => 4,
            _ => 1,
        };
        most = most.max(alive + temporaries * words(number as u32));
        alive -= words(number as u32);
        for &operand in operands {
            alive += if std::mem::replace(&mut is_alive[operand as usize], true) { 0 } else { words(operand) };
        }
    }
    most
}

/// A guess at one core's time for one element that is in its cache, to decide how many threads pay.
pub fn nanos_per_element(formula: &Formula) -> f64 {
    let instructions = |(step, dtype): &(Step, DType)| match step {
        Step::Apply(Op::Exp | Op::Div | Op::Reciprocal | Op::Sqrt, _) => 3 * dtype.size().max(4),
        Step::Apply(Op::Expm1 | Op::Rsqrt | Op::Tanh | Op::Sigmoid | Op::Silu, _) => 6 * dtype.size().max(4),
        Step::Apply(..) => 2,
        Step::Read(_) | Step::Scalar(_) => 0,
    };
    let bytes: usize = formula.operand_types().iter().map(|dtype| dtype.size().max(4)).sum();
    0.005 * (formula.steps.iter().map(instructions).sum::<usize>() + bytes) as f64
}

/// How many registers' worth of lanes the main loop takes at once: independent work hides the latency of each
/// step, as long as it fits the registers.
fn unrolling(formula: &Formula, unit: VectorUnit) -> u16 {
    const LONG_FORMULA: usize = 400;
    let most = if formula.steps.len() > LONG_FORMULA { 2 } else { 4 };
    let fitting = (unit.registers / pressure(formula)).clamp(1, most);
    1 << fitting.ilog2()
}

/// The kernel that applies `formula` to a tile. Its arguments are those of [`word`].
pub fn kernel(formula: &Formula, class: &Class, unit: VectorUnit) -> Kernel {
    let builder = Builder::new();
    let types = formula.operand_types();
    let (rows, columns) = (integer(&builder, word::ROWS), integer(&builder, word::COLUMNS));
    builder.count(rows.like(0), rows, 1, |row| {
        let start = |operand| row * integer(&builder, word::pitch(operand)) + integer(&builder, word::address(operand));
        let row = Row {
            builder: &builder,
            formula,
            class,
            types: &types,
            columns,
            starts: (0..types.len()).map(start).collect(),
        };
        let wide = unit.lanes * unrolling(formula, unit);
        let done = row.run(columns.like(0), wide, false);
        let done = if wide > unit.lanes { row.run(done, unit.lanes, false) } else { done };
        row.run(done, unit.lanes, true);
    });
    builder.finish(&formula.name(), 1)
}

fn integer(builder: &Builder, word: usize) -> Val<'_> {
    builder.argument(word, Type::uniform(Scalar::I64))
}

struct Row<'b> {
    builder: &'b Builder,
    formula: &'b Formula,
    class: &'b Class,
    types: &'b [DType],
    columns: Val<'b>,
    /// The address of each operand's first element.
    starts: Vec<Val<'b>>,
}

impl<'b> Row<'b> {
    fn route(&self, operand: usize) -> Route {
        self.class.reads.get(operand).copied().unwrap_or(Route::Direct)
    }

    /// An alternating operand is read in cells of twice its size, whose upper halves are dropped.
    fn at(&self, operand: usize, column: Val<'b>) -> Access<Val<'b>> {
        let cell = match (self.route(operand), cell(self.types[operand])) {
            (Route::Alternating, Cell::U8) => Cell::U16,
            (Route::Alternating, Cell::U16) => Cell::I32,
            (Route::Alternating, _) => Cell::I64,
            (_, cell) => cell,
        };
        Access::consecutive(cell, self.starts[operand], column)
    }

    fn broadcast(&self, read: usize, element: Val<'b>, lanes: u16) -> Val<'b> {
        let access = Access::consecutive(cell(self.types[read]), self.starts[read], element);
        self.builder.load(Access { pattern: Pattern::Broadcast, ..access }, lanes)
    }

    /// Takes `lanes` columns at a time from `first` on: all that are left if `is_masked`, and otherwise as many as
    /// fill the lanes. Returns the first column not done.
    fn run(&self, first: Val<'b>, lanes: u16, is_masked: bool) -> Val<'b> {
        let (builder, reads) = (self.builder, &self.class.reads);
        let for_whole_row =
            |(read, &route)| (route == Route::Repeated).then(|| self.broadcast(read, first.like(0), lanes));
        let repeated: Vec<_> = reads.iter().enumerate().map(for_whole_row).collect();
        // The cell of an alternating operand's last element would reach past its end.
        let held_back = i64::from(reads.contains(&Route::Alternating));
        let end = if is_masked { self.columns } else { self.columns - (i64::from(lanes) - 1 + held_back) };
        builder.count(first, end, lanes.into(), |column| {
            let below = |end: Val<'b>| is_masked.then(|| builder.iota(lanes).lt((end - column).convert(Scalar::I32)));
            let access = |operand| Access { mask: below(self.columns), ..self.at(operand, column) };
            if !is_masked {
                self.prefetch(column, lanes);
            }
            let read = |read: usize| match self.route(read) {
                Route::Alternating => self.alternate(read, column, lanes, below(self.columns - 1)),
                _ => repeated[read].unwrap_or_else(|| builder.load(access(read), lanes)),
            };
            let scalar =
                |number, scalar| builder.argument(word::scalar(self.types.len(), number), Type { scalar, lanes });
            for (value, operand) in evaluate(self.formula, read, scalar).into_iter().zip(reads.len()..) {
                builder.store(access(operand), value);
            }
        })
    }

    /// Lanes that `mask` leaves out get the row's last element.
    fn alternate(&self, read: usize, column: Val<'b>, lanes: u16, mask: Option<Val<'b>>) -> Val<'b> {
        let pairs = self.builder.load(Access { mask, ..self.at(read, column) }, lanes);
        let values = match cell(self.types[read]) {
            Cell::U8 => pairs & 0xff,
            Cell::U16 => pairs & 0xffff,
            cell => pairs.convert(Scalar::I32).bitcast(cell.scalar()),
        };
        mask.map_or(values, |mask| mask.select(values, self.broadcast(read, self.columns + self.columns - 2, lanes)))
    }

    fn prefetch(&self, column: Val<'b>, lanes: u16) {
        for operand in (0..self.types.len()).filter(|&operand| self.route(operand) != Route::Repeated) {
            let base = self.starts[operand] + integer(self.builder, word::lead(operand));
            for ahead in (0..i64::from(lanes)).step_by(LINE / self.at(operand, column).cell.size()) {
                self.builder.prefetch(Access { base, ..self.at(operand, column + ahead) });
            }
        }
    }
}
