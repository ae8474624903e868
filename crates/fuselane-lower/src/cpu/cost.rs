//! Estimates from a trial lowering of a formula: its work, and its need for registers.

use fuselane_graph::{Formula, Step};
use fuselane_ir::{Access, Binary, Builder, Kernel, Op, Scalar, Statement, Type, Unary, Val};

use super::VectorUnit;
use crate::Stage;
use crate::element::{Stored, cell};
use crate::evaluate::{Lanes, evaluate};

/// Lanes at no place in particular.
struct Anywhere<'b>(&'b Builder, Vec<fuselane_graph::DType>);

impl<'b> Anywhere<'b> {
    fn access(&self, operand: usize) -> Access<Val<'b>> {
        let base = self.0.argument(operand, Type::uniform(Scalar::I64));
        Access::consecutive(cell(self.1[operand]), base, base)
    }
}

impl<'b> Lanes<'b> for Anywhere<'b> {
    fn builder(&self) -> &'b Builder {
        self.0
    }

    fn count(&self) -> u16 {
        2
    }

    fn read(&self, read: usize) -> Stored<'b> {
        Stored::load(self.1[read], self.access(read), 2)
    }

    fn write(&self, operand: usize, value: Stored<'b>) {
        value.store(self.access(operand));
    }

    fn scalar(&self, scalar: usize, ty: Type) -> Val<'b> {
        self.0.argument(scalar, ty)
    }
}

/// For one register's worth of elements, leaving out rare branches and what depends on scalars alone.
struct Cost {
    instructions: usize,
    /// The most registers alive at once.
    registers: usize,
    /// Whether a branch depends on values of 64 bits.
    has_wide_branch: bool,
}

fn trial(formula: &Formula) -> Kernel {
    // A reduction counts as the value that it combines.
    let mut plain = formula.clone();
    for (step, dtype) in &mut plain.steps {
        if let Step::Reduce(_, part, operands) = step {
            *step = Step::Apply(fuselane_graph::Op::Retype, [operands[usize::from(*part)]].into_iter().collect());
            debug_assert_eq!(*dtype, formula.steps[step.operands()[0] as usize].1);
        } else if let Some(read) = step.read() {
            *step = Step::Read(read);
        }
    }
    let builder = Builder::new();
    evaluate(&plain, &Anywhere(&builder, formula.operand_types()));
    builder.finish("trial", 1)
}

fn cost(formula: &Formula) -> Cost {
    let kernel = trial(formula);
    let (mut varies, mut common, mut depth) = (vec![false; kernel.types.len()], Vec::new(), 0);
    for &statement in &kernel.body {
        let reads = kernel.reads(statement);
        let written = match statement {
            Statement::Define(value, op) => {
                varies[value.index()] = matches!(op, Op::Load(_)) || reads.iter().any(|read| varies[read.index()]);
                vec![value]
            }
            Statement::Enter(region) => kernel.regions[region]
                .carried
                .iter()
                .map(|carried| carried.variable)
                .inspect(|variable| varies[variable.index()] = true)
                .collect(),
            _ => Vec::new(),
        };
        if depth == 0 && written.iter().all(|value| varies[value.index()]) {
            common.push((statement, written));
        }
        depth +=
            i32::from(matches!(statement, Statement::Enter(_))) - i32::from(matches!(statement, Statement::Exit(_)));
    }
    let words = |value: fuselane_ir::Value| kernel.type_of(value).scalar.bits() as usize / 32;
    let has_wide_branch = !kernel.regions.is_empty() && formula.steps.iter().any(|(_, dtype)| dtype.part().size() == 8);
    let (mut is_alive, mut alive, mut cost) =
        (vec![false; varies.len()], 0, Cost { instructions: 0, registers: 1, has_wide_branch });
    for (statement, written) in common.into_iter().rev() {
        alive -= written.iter().filter(|value| is_alive[value.index()]).map(|&value| words(value)).sum::<usize>();
        let reads = kernel.reads(statement).into_iter().filter(|read| varies[read.index()]);
        alive += reads.filter(|read| !std::mem::replace(&mut is_alive[read.index()], true)).map(words).sum::<usize>();
        cost.registers = cost.registers.max(alive);
        let weight = match statement {
            Statement::Define(_, Op::Bitcast(_)) => 0,
            Statement::Define(_, Op::Binary(Binary::Div | Binary::TameDiv, ..) | Op::Unary(Unary::Sqrt, _)) => 8,
            Statement::Define(_, Op::Load(_)) | Statement::Store(..) => 0,
            Statement::Define(_, Op::Narrow(..)) => 4,
            _ => 1,
        };
        let widest = written.iter().chain(&kernel.reads(statement).last().copied()).map(|&value| words(value)).max();
        cost.instructions += weight * widest.unwrap_or(1).max(1);
    }
    cost
}

/// About how many instructions a register's worth of elements takes.
pub fn instructions(formula: &Formula) -> usize {
    let combining = crate::reduction::distinct(formula).into_iter().map(|(reducer, _)| 4 * reducer.width().pow(2));
    cost(formula).instructions + combining.sum::<usize>()
}

/// A guess at one core's time for a stage whose data is as near as it can be, to decide how many threads pay.
pub fn nanos(Stage { formula, domain, .. }: &Stage) -> f64 {
    const SECOND_CACHE: usize = 800 << 10;
    let bytes: usize = domain.operands.iter().map(|walk| domain.distinct_bytes(walk)).sum();
    let moving = bytes as f64 * if bytes <= SECOND_CACHE { 0.004 } else { 0.008 };
    // Narrow integers share their lanes.
    let widest = formula.steps.iter().map(|(_, dtype)| dtype.computed().size().min(4)).max().unwrap_or(4);
    let busy = if domain.segment_dim.is_some() { domain.extents[domain.kept - 1].min(16) } else { 16 };
    let lanes = (domain.count() * 16 / busy) as f64;
    let fetches = formula.steps.iter().filter(|(step, _)| matches!(step, Step::Fetch(..))).count();
    moving.max(0.0012 * (widest * (cost(formula).instructions + 8 * fetches)) as f64 * lanes)
}

/// How many registers' worth of lanes the main loop takes at once: independent work hides the latency of each
/// step, as long as it fits the registers.
pub fn unrolling(formula: &Formula, unit: VectorUnit) -> u16 {
    const LONG: usize = 1000;
    let Cost { instructions, registers, has_wide_branch } = cost(formula);
    // A branch keeps a mask for each register, and there are few registers for masks.
    1 << (unit.registers / registers).clamp(1, if instructions > LONG || has_wide_branch { 2 } else { 4 }).ilog2()
}
