//! Threads take the positions in row-major order.

use fuselane_ir::Val;

use super::class::{GROUP_SIZE, Word};
use super::indexing::{Indexer, Position};
use crate::evaluate::evaluate;

pub fn build<'b>(indexer: &Indexer<'b>, is_by_rows: bool) {
    let (builder, class) = (indexer.builder, indexer.class);
    let (group, worker) = (indexer.index(indexer.group), indexer.index(builder.worker()));
    let (count, lane) = (indexer.word(Word::Count), indexer.index(builder.iota(class.lanes)));
    let (lanes, threads) = (i64::from(class.lanes), i64::from(GROUP_SIZE));
    let compute = |position: Position<'_, 'b>| evaluate(indexer.formula, &position.fetching(|_| true));
    let each_lane_alone = |number: Val<'b>, mask| Position {
        number: Some(number),
        mask,
        ..indexer.at(number.lanes(), indexer.digits(number, 0..class.rank))
    };
    if is_by_rows {
        let (mut coordinates, last) = (indexer.digits(group, 0..class.rank), class.rank - 1);
        let (column, length) =
            (coordinates[last] * (threads * lanes) + worker + lane * threads, indexer.word(Word::Extent(last)));
        // Idle lanes repeat the last element and store nothing, so that the loads need no mask.
        coordinates[last] = column.min(length - 1);
        return compute(Position { stores_if: Some(column.lt(length)), ..indexer.at(class.lanes, coordinates) });
    } else if !class.is_packed {
        let number = group * (threads * lanes) + worker + lane * threads;
        return compute(each_lane_alone(number, Some(number.lt(count))));
    }

    let first = (group * threads + worker) * lanes;
    let is_whole = (first + lanes).le(count);
    builder.when(is_whole, || {
        let run = class.has_whole_rows.then(|| class.rank - 1);
        let coordinates = indexer.digits(if run.is_some() { first } else { first + lane }, 0..class.rank);
        compute(Position { run, number: Some(first), ..indexer.at(class.lanes, coordinates) });
    });
    if lanes > 1 && (class.rank == 1 || !class.has_whole_rows) {
        // One thread finishes the elements that do not fill a vector.
        builder.count(is_whole.select(count, first), count, 1, |number| compute(each_lane_alone(number, None)));
    }
}
