//! The loops over a tile with reductions. Their order of combining is the same for every register width.

use fuselane_ir::{Access, Builder, Pattern, Scalar, Type, Val};

use super::row::{Row, Span, Tile};
use super::{ROW_CLASSES, Schedule, VectorUnit};
use crate::element::{Element, Stored};
use crate::evaluate::Lanes;
use crate::reduction::{Pass, State, reduce};

/// A sum adds this many terms in a row, and then starts afresh, so that its error grows with their logarithm.
const RUN: i64 = 16;
/// The most steps of a row that is written out without a loop.
const MOST_UNROLLED: usize = 200;
/// The rows that are read side by side while accumulating: few enough for the processor to follow each.
const STREAMS: i64 = 8;

/// Visits `first`, `first + step` and so on below `end`, in runs that nest `depth` deep. Returns where it stopped too.
fn cascade<'b>(
    pass: &Pass<'_, 'b>,
    identity: &[Val<'b>],
    (first, end, step): (Val<'b>, Val<'b>, i64),
    depth: u32,
    visit: &dyn Fn(Val<'b>, &[Val<'b>]) -> State<'b>,
) -> (Val<'b>, State<'b>) {
    let builder = first.builder();
    let mut carried = match if pass.rounds() { depth } else { 0 } {
        0 => builder.fold(first, end, step, identity, visit),
        _ => builder.fold(first, end, step * RUN.pow(depth), &[&[first], identity].concat(), |start, carried| {
            let (stop, run) =
                cascade(pass, identity, (start, (start + step * RUN.pow(depth)).min(end), step), depth - 1, visit);
            [vec![stop], pass.merge(&carried[1..], &run)].concat()
        })[1..]
            .to_vec(),
    };
    (carried.remove(0), carried)
}

/// The lanes of a row as a whole. They are all equal, so the first one is written.
struct WholeRow<'r, 'b>(Span<'r, 'b>, &'r Row<'r, 'b>, Val<'b>);

impl<'b> Lanes<'b> for WholeRow<'_, 'b> {
    fn builder(&self) -> &'b Builder {
        self.0.builder()
    }

    fn count(&self) -> u16 {
        self.0.count()
    }

    fn read(&self, read: usize) -> Stored<'b> {
        self.0.read(read)
    }

    fn write(&self, operand: usize, value: Stored<'b>) {
        value.map(|part| part.extract(0, 1)).store(Access { pattern: Pattern::Indexed, ..self.1.at(operand, self.2) });
    }

    fn place(&self, operand: usize) -> Access<Val<'b>> {
        self.0.place(operand)
    }

    fn scalar(&self, scalar: usize, ty: Type) -> Val<'b> {
        self.0.scalar(scalar, ty)
    }
}

pub fn along<'b>(tile: &Tile<'b>, unit: VectorUnit, longest: usize, is_full: bool, looks_ahead: bool) {
    let (builder, zero) = (tile.builder, tile.rows.like(0));
    let lanes: u16 = if longest <= ROW_CLASSES[0] { 16 } else { 32 };
    // The loops over a short row would cost more than its work.
    let visits = Some(longest / 16).filter(|visits| lanes == 16 && visits * tile.formula.steps.len() <= MOST_UNROLLED);
    let depth = ROW_CLASSES[1..].partition_point(|&shorter| shorter < longest) as u32;
    builder.count(zero, tile.rows, 1, |number| {
        tile.prefetch_gathered(number, lanes, longest);
        let row = tile.row(number, lanes).with_shelf((longest < usize::MAX && visits.is_none()).then_some(longest));
        reduce(tile.formula, &WholeRow(row.span(zero, false), &row, zero), |pass| {
            let identity = pass.identity(builder.iota(lanes));
            let visit = |column, is_masked, place, state: &[Val<'b>]| {
                row.prefetch(column, |operand| pass.streams(operand, looks_ahead.into()));
                pass.visit(&row.span(column, is_masked), place, state)
            };
            let state = match visits {
                Some(count) => (0..count).fold(identity, |state, place| {
                    let is_masked = place + 1 == count && (!is_full || tile.has_gaps());
                    visit(zero.like(16 * place as i64), is_masked, Some(place), &state)
                }),
                None => {
                    let whole = (zero, tile.whole_end(lanes), lanes.into());
                    let (done, state) =
                        cascade(pass, &identity, whole, depth, &|column, state| visit(column, false, None, state));
                    let rest = |column, state: &[Val<'b>]| visit(column, true, None, state);
                    builder.fold(done, tile.columns, lanes.into(), &state, rest).split_off(1)
                }
            };
            let halved = (0..lanes.ilog2()).rev().fold(state, |state, bit| {
                let each = |function: &dyn Fn(_) -> _| state.iter().copied().map(function).collect::<State>();
                match 1 << bit {
                    half if half >= unit.lanes => pass
                        .merge(&each(&|part: Val| part.extract(0, half)), &each(&|part: Val| part.extract(half, half))),
                    distance => pass.merge(&state, &each(&|part: Val| part.swap_lanes(distance))),
                }
            });
            halved.into_iter().map(|part| part.splat(lanes)).collect()
        });
    });
}

pub fn across<'b>(tile: &Tile<'b>, unit: VectorUnit) {
    let (builder, zero) = (tile.builder, tile.rows.like(0));
    let wide = unit.lanes * tile.unrolling(unit);
    let accumulates = tile.class.schedule == Schedule::Accumulating;
    let reduce_rows = |first: Val<'b>, end: Val<'b>| {
        tile.each_span(wide, unit.lanes, |lanes, is_masked| {
            let top = tile.row(zero, lanes);
            move |column| {
                let whole = top.span(column, is_masked);
                reduce(tile.formula, &whole, |pass| {
                    let identity = pass.identity(builder.iota(lanes));
                    let (_, state) =
                        cascade(pass, &identity, (first, end, 1), u32::from(!accumulates), &|number, state| {
                            let row = tile.row(number, lanes);
                            row.prefetch(column, |operand| !is_masked && pass.streams(operand, 0));
                            pass.visit(&row.span(column, is_masked), None, state)
                        });
                    if !accumulates {
                        return state;
                    }
                    let has_started = first.convert(Scalar::I32).splat(lanes).ne(0);
                    let stored = pass.stored(|operand| Element::from_stored(tile.types[operand], whole.read(operand)));
                    pass.merge(
                        &stored
                            .into_iter()
                            .zip(identity)
                            .map(|(stored, fresh)| has_started.select(stored, fresh))
                            .collect::<State>(),
                        &state,
                    )
                });
            }
        });
    };
    if accumulates {
        builder.count(zero, tile.rows, STREAMS, |first| reduce_rows(first, (first + STREAMS).min(tile.rows)));
    } else {
        reduce_rows(zero, tile.rows);
    }
}
