//! Threads share the rows of a reduction, and join their results by shuffles and through shared memory.

use fuselane_ir::{Access, Cell, Pattern, Space, Val};

use super::class::{Rows, Word};
use super::indexing::{Indexer, Position};
use crate::reduction::{Pass, State, reduce};

const WARP_BITS: u32 = 5;
/// The visits of one turn of a loop, whose reads go out together.
const VISITS_AT_ONCE: i64 = 4;

pub fn build<'b>(indexer: &Indexer<'b>, rows: Rows) {
    let (builder, class, Rows { kept, is_along, .. }) = (indexer.builder, indexer.class, rows);
    let (threads, teams) = (i64::from(rows.threads), i64::from(class.group_size() / rows.threads));
    let (lanes, lane, worker) =
        (i64::from(class.lanes), indexer.index(builder.iota(class.lanes)), indexer.index(builder.worker()));
    let split = |inner: i64| (worker >> i64::from(inner.ilog2()), worker & (inner - 1));
    let (team, member) = if is_along { split(threads) } else { (split(teams).1, split(teams).0) };
    // The first of a thread's lanes, or each of them, among `count` threads.
    let spread = |thread: Val<'b>, count: i64| if class.is_packed { thread * lanes } else { thread + lane * count };

    let (mut block, mut chunk) = (indexer.index(indexer.group), None);
    if rows.is_partial {
        let digits = indexer.digits(block, class.rank - 1..class.rank + 1);
        (block, chunk) = (digits[usize::from(!is_along)], Some(digits[usize::from(is_along)]));
    }
    let start = chunk.map_or(block.like(0), |chunk| chunk * indexer.word(Word::Chunk));
    let end = chunk
        .map_or(indexer.word(Word::Length), |_| (start + indexer.word(Word::Chunk)).min(indexer.word(Word::Length)));
    let row = if is_along { block * teams + team } else { block * (teams * lanes) + spread(team, teams) };
    // Idle threads repeat the last row and store nothing. The assembler would hold back loads that have a mask.
    let last = indexer.word(Word::Count) - if class.is_packed && !is_along { lanes } else { 1 };
    let (exists, outer) = (row.le(last), indexer.digits(row.min(last), 0..kept));
    let run = class.is_packed.then_some(if is_along { class.rank - 1 } else { kept - 1 });
    let whole = Position {
        run: run.filter(|_| !is_along),
        chunk,
        stores_if: Some(exists & member.eq(0)),
        ..indexer.at(if is_along { 1 } else { class.lanes }, outer.clone())
    };

    let (own, stride) = if is_along { (spread(member, threads), threads * lanes) } else { (member, threads) };
    reduce(indexer.formula, &whole, |pass| {
        // The first `whole` of the visits lie within the row.
        let visit = |first: Val<'b>, count: i64, whole: i64, state: &[Val<'b>]| {
            let position = |number: i64| {
                let column = first + own + number * stride;
                let coordinates = [outer.clone(), indexer.digits(column, kept..class.rank)].concat();
                let (mask, stores_if) = ((number >= whole).then(|| column.lt(end)), Some(exists));
                let position = Position { run, mask, stores_if, ..indexer.at(class.lanes, coordinates) };
                position.fetching(|read| !indexer.formula.is_per_row[read])
            };
            let positions: Vec<_> = (0..count).map(position).collect();
            let places = positions.iter().enumerate().map(|(place, position)| (rows.visits.map(|_| place), position));
            places.fold(state.to_vec(), |state, (place, position)| pass.visit(position, place, &state))
        };
        let identity = pass.identity(lane);
        let mut state = match rows.visits.map(i64::from) {
            Some(count) => visit(start, count, if rows.is_partial { 0 } else { count - 1 }, &identity),
            None => {
                let (step, count) = (VISITS_AT_ONCE * stride, VISITS_AT_ONCE);
                let turn = |first, total: &[Val<'b>]| pass.merge(total, &visit(first, count, count, &[]));
                let done = builder.fold(start, end - (step - 1), step, &identity, turn);
                builder.fold(done[0], end, step, &done[1..], |first, total| visit(first, count, 0, total)).split_off(1)
            }
        };
        while is_along && state.first().is_some_and(|part| part.lanes() > 1) {
            let [even, odd] = [0, 1].map(|first| state.iter().map(|part| part.alternate(first)).collect::<State>());
            state = pass.merge(&even, &odd);
        }
        let lowest = if is_along { 0 } else { teams.ilog2() };
        join_threads(pass, state, lowest..lowest + threads.ilog2(), class.group_size())
    });
}

/// Gives each thread the merged states of all whose numbers differ from its own in these bits.
fn join_threads<'b>(
    pass: &Pass<'_, 'b>,
    mut state: State<'b>,
    bits: std::ops::Range<u32>,
    group_size: u32,
) -> State<'b> {
    for bit in bits.start..bits.end.min(WARP_BITS) {
        state = pass.merge(&state, &state.iter().map(|part| part.swap_workers(1 << bit)).collect::<State>());
    }
    let far = bits.start.max(WARP_BITS)..bits.end;
    let Some(builder) = state.first().map(|part| part.builder()).filter(|_| !far.is_empty()) else { return state };
    // Threads of a warp that have merged share a cell, which the first of them writes.
    let merged = (1 << bits.end.min(WARP_BITS)) - (1 << bits.start.min(WARP_BITS));
    let (worker, cells) = (builder.worker(), i64::from(group_size));
    let exchange = |part: &Val<'b>| {
        let (cell, lanes) = (Cell::of(part.scalar()), part.lanes());
        let base = builder.scratch(cell.size() * usize::from(lanes) * cells as usize);
        let at = |thread: Val<'b>| Access {
            space: Space::Shared,
            pattern: Pattern::Indexed,
            ..Access::consecutive(cell, base, thread + builder.iota(lanes) * cells)
        };
        builder.store(Access { mask: Some((worker & merged).eq(0)), ..at(worker) }, *part);
        builder.barrier();
        let first = worker & !((1_i64 << bits.end) - (1 << bits.start));
        let others: Vec<Val> =
            (0..1_i64 << far.len()).map(|other| builder.load(at(first + (other << far.start)), lanes)).collect();
        builder.barrier();
        others
    };
    let parts: Vec<Vec<Val>> = state.iter().map(exchange).collect();
    let mut states: Vec<State> =
        (0..1 << far.len()).map(|other| parts.iter().map(|others| others[other]).collect()).collect();
    while states.len() > 1 {
        states = states.chunks(2).map(|pair| pass.merge(&pair[0], &pair[1])).collect();
    }
    states.remove(0)
}
