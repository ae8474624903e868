//! The loop over the rows and columns of one tile.

use fuselane_graph::{Formula, Op, Step};
use fuselane_ir::{Access, Builder, Kernel, Pattern, Scalar, Type, Val};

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
    /// For each read, whether one element stands for a whole row.
    pub repeated: Vec<bool>,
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
            alive +=
                if std::mem::replace(&mut is_alive[operand as usize], true) { 0 } else { words(operand) };
        }
    }
    most
}

/// A guess at one core's time for one element that is in its cache, to decide how many threads pay.
pub fn nanos_per_element(formula: &Formula) -> f64 {
    let instructions = |(step, dtype): &(Step, fuselane_graph::DType)| match step {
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
    let integer = |word| builder.argument(word, Type::uniform(Scalar::I64));
    let (rows, columns) = (integer(word::ROWS), integer(word::COLUMNS));
    let (zero, wide) = (rows.like(0), unit.lanes * unrolling(formula, unit));

    builder.count(zero, rows, 1, |row| {
        let start = |operand| row * integer(word::pitch(operand)) + integer(word::address(operand));
        let starts: Vec<Val> = (0..types.len()).map(start).collect();
        let at = |operand: usize, column| Access::consecutive(cell(types[operand]), starts[operand], column);
        let run = |first, end, lanes: u16, is_masked: bool| {
            let for_whole_row = |(read, &is_repeated): (usize, &bool)| {
                is_repeated
                    .then(|| builder.load(Access { pattern: Pattern::Broadcast, ..at(read, zero) }, lanes))
            };
            let repeated: Vec<_> = class.repeated.iter().enumerate().map(for_whole_row).collect();
            let is_main = lanes == wide && !is_masked;
            builder.count(first, end, lanes.into(), |column| {
                let mask = is_masked.then(|| builder.iota(lanes).lt((columns - column).convert(Scalar::I32)));
                for operand in
                    (0..types.len()).filter(|&operand| is_main && class.repeated.get(operand) != Some(&true))
                {
                    let (size, base) =
                        (types[operand].size(), starts[operand] + integer(word::lead(operand)));
                    for line in (0..usize::from(lanes) * size).step_by(LINE) {
                        builder.prefetch(Access { base, ..at(operand, column + (line / size) as i64) });
                    }
                }
                let access = |operand| Access { mask, ..at(operand, column) };
                let read = |read: usize| repeated[read].unwrap_or_else(|| builder.load(access(read), lanes));
                let scalar = |number, scalar| {
                    builder.argument(word::scalar(types.len(), number), Type { scalar, lanes })
                };
                for (value, operand) in evaluate(formula, read, scalar).into_iter().zip(repeated.len()..) {
                    builder.store(access(operand), value);
                }
            })
        };
        let whole = |first, lanes: u16| run(first, columns - i64::from(lanes - 1), lanes, false);
        let done = whole(zero, wide);
        let done = if wide > unit.lanes { whole(done, unit.lanes) } else { done };
        run(done, columns, unit.lanes, true);
    });
    builder.finish(&formula.name(), 1)
}
