//! Threads take the positions in row-major order.

use fuselane_ir::Val;

use super::class::{GROUP_SIZE, Word};
use super::indexing::{Indexer, Position};

pub fn build<'b>(indexer: &Indexer<'b>) {
    let (builder, class) = (indexer.builder, indexer.class);
    let (group, worker) = (indexer.index(builder.group()), indexer.index(builder.worker()));
    let (count, lane) = (indexer.word(Word::Count), indexer.index(builder.iota(class.lanes)));
    let (lanes, threads) = (i64::from(class.lanes), i64::from(GROUP_SIZE));
    let compute = |position: Position<'b>| indexer.compute(&position, |read| indexer.load(read, &position));
    let each_lane_alone = |number: Val<'b>, mask| Position {
        lanes: number.lanes(),
        coordinates: indexer.digits(number),
        run: None,
        number: Some(number),
        mask,
    };

    if !class.is_packed {
        let number = group * (threads * lanes) + worker + lane * threads;
        return compute(each_lane_alone(number, Some(number.lt(count))));
    }
    let first = (group * threads + worker) * lanes;
    let is_whole = (first + lanes).le(count);
    builder.when(is_whole, || {
        let run = class.has_whole_rows.then(|| indexer.rank() - 1);
        let coordinates = indexer.digits(if run.is_some() { first } else { first + lane });
        compute(Position { lanes: class.lanes, coordinates, run, number: Some(first), mask: None });
    });
    if indexer.rank() == 1 || !class.has_whole_rows {
        // One thread finishes the elements that do not fill a vector.
        builder.count(is_whole.select(count, first), count, 1, |number| compute(each_lane_alone(number, None)));
    }
}
