//! Threads take the positions in row-major order.

use fuselane_ir::Val;

use super::class::{GROUP_SIZE, Word};
use super::indexing::{Indexer, Position};
use crate::evaluate::evaluate;

fn compute(position: Position<'_, '_>) {
    evaluate(position.indexer.formula, &position.fetching(|_| true));
}

pub fn build<'b>(indexer: &Indexer<'b>) {
    let (builder, class) = (indexer.builder, indexer.class);
    let (group, worker) = (indexer.index(indexer.group), indexer.index(builder.worker()));
    let (count, lane) = (indexer.word(Word::Count), indexer.index(builder.iota(class.lanes)));
    let (lanes, threads) = (i64::from(class.lanes), i64::from(GROUP_SIZE));
    let each_lane_alone = |number: Val<'b>, mask| Position {
        number: Some(number),
        mask,
        ..indexer.at(number.lanes(), indexer.digits(number, 0..class.rank))
    };
    if !class.is_packed {
        let number = group * (threads * lanes) + worker + lane * threads;
        return compute(each_lane_alone(number, Some(number.lt(count))));
    }

    let first = (group * threads + worker) * lanes;
    let is_whole = (first + lanes).le(count);
    builder.when(is_whole, || {
        let run = class.has_whole_rows.then(|| class.rank - 1);
        let coordinates = indexer.digits(if run.is_some() { first } else { first + lane }, 0..class.rank);
        let position = Position { run, number: Some(first), ..indexer.at(class.lanes, coordinates) }.fetching(|_| true);
        indexer.prefetch(group * (threads * lanes), worker, threads, lanes);
        evaluate(indexer.formula, &position);
    });
    if lanes > 1 && (class.rank == 1 || !class.has_whole_rows) {
        // One thread finishes the elements that do not fill a vector.
        builder.count(is_whole.select(count, first), count, 1, |number| compute(each_lane_alone(number, None)));
    }
}

/// A thread's lanes lie `threads` apart in one row, so each operand needs one address, and no alignment.
pub fn build_strips(indexer: &Indexer<'_>, threads: i64) {
    let (builder, class, last) = (indexer.builder, indexer.class, indexer.class.rank - 1);
    let (worker, width) = (indexer.index(builder.worker()), threads * i64::from(class.lanes));
    let mut coordinates = indexer.digits(indexer.index(indexer.group), 0..class.rank);
    let rows = i64::from(GROUP_SIZE) / threads;
    if rows == 1 {
        // The few rows take turns, so that what they share is still in the cache.
        coordinates[last.saturating_sub(1)..].reverse();
    }
    // The last strip of a row steps back and stores less, so that the loads need no mask.
    let start = coordinates[last] * width;
    coordinates[last] = start.min(indexer.word(Word::Extent(last)) - width) + (worker & (threads - 1));
    let is_own = (coordinates[last] + indexer.index(builder.iota(class.lanes)) * threads).ge(start);
    let strip = |coordinates| {
        compute(Position {
            run: Some(last),
            spacing: threads,
            stores_if: Some(is_own),
            ..indexer.at(class.lanes, coordinates)
        })
    };
    if rows == 1 {
        return strip(coordinates);
    }
    coordinates[last - 1] = coordinates[last - 1] * rows + (worker >> i64::from(threads.ilog2()));
    builder.when(coordinates[last - 1].lt(indexer.word(Word::Extent(last - 1))), || strip(coordinates));
}
