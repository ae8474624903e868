//! Turns the long branches for rare inputs into loops over the lanes. On a GPU, a copy of one for each lane would
//! take most of a kernel's registers and of its time to compile.

use crate::passes::Copier;
use crate::{Op, Scalar, Statement, Type, Val, Value};

/// A shorter branch costs less than picking its lanes.
const LEAST_STATEMENTS: usize = 56;
/// The longest chain of operations that is done again for one lane.
const MOST_REPEATED: usize = 8;

/// If `statements` start with such a branch, writes it and gives those after it.
pub(crate) fn roll<'b, 's>(copier: &mut Copier<'b>, statements: &'s [Statement]) -> Option<&'s [Statement]> {
    let Statement::Enter(number) = statements[0] else { return None };
    let (kernel, builder) = (copier.kernel, copier.builder);
    let (region, guard) = (&kernel.regions[number], copier.val(kernel.regions[number].guard));
    let Some(Op::Any(mask)) = builder.definition(guard.value) else { return None };
    let is_lanewise = |statement: &&Statement| match **statement {
        Statement::Define(_, op) => kernel.keeps_to_its_lane(op) || matches!(op, Op::Any(_)),
        _ => matches!(statement, Statement::Enter(_) | Statement::Exit(_)),
    };
    let last = statements.iter().take_while(is_lanewise).position(|&statement| statement == Statement::Exit(number))?;
    let ((branch, later), mask) = (statements.split_at(last + 1), builder.val(mask));
    if region.repeat.is_some() || mask.lanes() == 1 || branch.len() < LEAST_STATEMENTS {
        return None;
    }

    // The branch's own values have no name yet.
    let reads = branch.iter().flat_map(|&statement| kernel.reads(statement));
    let outer: Vec<(Value, Val)> = reads.filter_map(|value| Some((value, copier.known(value)?))).collect();
    let initial: Vec<Val> = region.carried.iter().map(|carried| copier.val(carried.initial)).collect();
    let zero = builder.constant(0, Type::uniform(Scalar::I32));
    let one_lane = |lane, results: &[Val<'b>]| {
        let is_current = builder.iota(mask.lanes()).eq(lane);
        outer.iter().for_each(|&(value, whole)| copier.rename(value, pick(whole, is_current, MOST_REPEATED)));
        copier.rename(region.guard, pick(mask, is_current, MOST_REPEATED));
        for (carried, &result) in region.carried.iter().zip(results) {
            copier.rename(carried.initial, pick(result, is_current, 0));
        }
        branch.iter().for_each(|&statement| copier.copy(statement, 1));
        let own = region.carried.iter().map(|carried| copier.val(carried.variable));
        own.zip(results).map(|(own, &earlier)| is_current.select(own, earlier)).collect()
    };
    let results = builder.region(guard, false, &initial, |results| {
        (None, builder.fold(zero, zero.like(i64::from(mask.lanes())), 1, results, one_lane).split_off(1))
    });
    let finished = region.carried.iter().map(|carried| carried.variable).zip(results);
    outer.into_iter().chain(finished).for_each(|(value, whole)| copier.rename(value, whole));
    Some(later)
}

/// The one lane of a value where `is_current` holds. Masks, and what follows from a single other value, are computed
/// again, so that fewer values stay in registers.
fn pick<'b>(whole: Val<'b>, is_current: Val<'b>, depth: usize) -> Val<'b> {
    let (builder, is_mask) = (whole.builder, whole.scalar() == Scalar::Bool);
    let of = |value| pick(builder.val(value), is_current, depth.saturating_sub(1)).value;
    let varies = |&&value: &&Value| !matches!(builder.definition(value), Some(Op::Constant(_) | Op::Argument(_)));
    let is_cheap = |op: Op| depth > 0 && (is_mask || op.operands().iter().filter(varies).count() == 1);
    match builder.definition(whole.value) {
        _ if whole.lanes() == 1 => whole,
        Some(Op::Splat(value)) if builder.val(value).lanes() == 1 => builder.val(value),
        Some(op @ (Op::Constant(_) | Op::Argument(_))) => builder.define(op, Type::uniform(whole.scalar())),
        Some(op) if op.is_lanewise() && is_cheap(op) => builder.define(op.map(of), Type::uniform(whole.scalar())),
        _ if is_mask => (whole & is_current).any(),
        _ => (1..whole.lanes())
            .fold(whole.extract(0, 1), |found, lane| is_current.extract(lane, 1).select(whole.extract(lane, 1), found)),
    }
}
