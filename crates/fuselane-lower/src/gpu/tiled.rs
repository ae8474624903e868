//! Each group takes a square tile. Transposed inputs are read along their own rows into shared memory, so that
//! every access to device memory is to neighbouring elements.

use fuselane_graph::DType;
use fuselane_ir::{Access, Pattern, Space, Val};

use super::class::{GROUP_SIZE, Reach, Word};
use super::indexing::{Indexer, Position};
use super::reduce::{join_lanes, join_threads};
use crate::element::{Stored, cell};
use crate::evaluate::{Lanes, evaluate};
use crate::reduction::{State, reduce};

const SHORT_FORMULA: usize = 12;
const FEW_READS: usize = 3;

/// A row has one more 32-bit word than it needs, so that a column falls in different banks.
fn tile_pitch(side: usize, size: usize) -> usize {
    side + 4_usize.div_ceil(size)
}

pub(super) fn tile_bytes(side: usize, size: usize) -> usize {
    side * tile_pitch(side, size) * size
}

pub fn build<'i, 'b>(indexer: &'i Indexer<'b>, side: i64, kept: usize) {
    let (builder, class) = (indexer.builder, indexer.class);
    let (rows, columns) = (class.rank - 2, class.rank - 1);
    // A thread's lanes are neighbours in one line, or else take the same place in several lines.
    let (lanes, lane) = (i64::from(class.lanes), builder.iota(class.lanes));
    let threads_per_line = if class.is_packed { side / lanes } else { side };
    let lines_per_pass = i64::from(GROUP_SIZE) * lanes / side;
    let first_line = builder.worker() >> i64::from(threads_per_line.ilog2());
    let first_place = (builder.worker() & (threads_per_line - 1)) * (side / threads_per_line);
    let places = if class.is_packed { first_place + lane } else { first_place };
    let lines = |first: Val<'b>| if class.is_packed { first } else { first + lane * (lines_per_pass / lanes) };
    let tile = indexer.digits(indexer.index(indexer.group), 0..class.rank);

    // This thread's share of one line of the tile, where lines run along dimension `along`.
    let position = |line: Val<'b>, along: usize| {
        let across = rows + columns - along;
        let mut coordinates = tile.clone();
        coordinates[across] = tile[across] * side + indexer.index(line);
        coordinates[along] = tile[along] * side + indexer.index(first_place);
        let [one, other] = [across, along].map(|dim| coordinates[dim].lt(indexer.word(Word::Extent(dim))));
        Position {
            run: class.is_packed.then_some(along),
            mask: Some(one & other),
            ..indexer.at(class.lanes, coordinates)
        }
    };
    let reserve = |(reach, dtype): (&Reach, &DType)| {
        reach.is_transposed.then(|| builder.reserve_shared(tile_bytes(side as usize, dtype.size())))
    };
    let buffers: Vec<Option<Val>> = class.operands.iter().zip(&indexer.types).map(reserve).collect();
    let in_buffer = |read: usize, row: Val<'b>, column: Val<'b>| {
        let dtype = indexer.types[read];
        let index = row * tile_pitch(side as usize, dtype.size()) as i64 + column;
        let access = Access::consecutive(cell(dtype), buffers[read]?, index);
        Some(Access { space: Space::Shared, pattern: Pattern::Indexed, ..access })
    };

    let passes: Vec<Val> =
        (0..side).step_by(lines_per_pass as usize).map(|offset| lines(first_line + offset)).collect();
    let mut fills = Vec::new();
    for (&line, read) in passes.iter().flat_map(|line| (0..buffers.len()).map(move |read| (line, read))) {
        fills.extend(in_buffer(read, places, line).map(|target| (target, position(line, rows).read(read))));
    }
    // A short formula is bound by the bytes in flight, so it asks for the rest of the tile before it waits.
    let is_short = indexer.formula.steps.len() <= SHORT_FORMULA && indexer.reads() <= FEW_READS;
    let direct = |line: Val<'b>| position(line, columns).fetching(|read| buffers[read].is_none());
    let fetched: Vec<_> = passes.iter().filter(|_| is_short).map(|&line| direct(line)).collect();
    fills.into_iter().for_each(|(target, value)| value.store(target));
    builder.barrier();

    let completed = |line: Val<'b>, mut position: Position<'i, 'b>| {
        for (read, fetched) in position.fetched.iter_mut().enumerate() {
            *fetched = in_buffer(read, line, places)
                .map(|source| Stored::load(indexer.types[read], source, class.lanes))
                .or(*fetched);
        }
        position
    };
    let compute = |line, position| evaluate(indexer.formula, &completed(line, position));
    if indexer.formula.reduces() {
        let chunk =
            (kept..class.rank).fold(tile[0].like(0), |sum, dim| sum * indexer.word(Word::Radix(dim)) + tile[dim]);
        let stores_if = Some(builder.worker().eq(0));
        let whole = Position { chunk: Some(chunk), stores_if, ..indexer.at(1, tile[..kept].to_vec()) };
        reduce(indexer.formula, &whole, |pass| {
            let visit = |state: State<'b>, (number, &line)| {
                pass.visit(&completed(line, fetched.get(number).cloned().unwrap_or_else(|| direct(line))), None, &state)
            };
            let state = passes.iter().enumerate().fold(pass.identity(lane), visit);
            join_threads(pass, join_lanes(pass, state), 0..GROUP_SIZE.ilog2(), GROUP_SIZE)
        });
    } else if is_short {
        passes.iter().zip(fetched).for_each(|(&line, position)| compute(line, position));
    } else {
        builder.count(first_line, first_line.like(side), lines_per_pass, |first| {
            compute(lines(first), direct(lines(first)))
        });
    }
}
