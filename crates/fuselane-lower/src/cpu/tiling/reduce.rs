//! The tiles of a stage with reductions, and the chunks of its long rows.

use std::iter::repeat_n;

use fuselane_graph::Shape;

use super::{
    Route, SHORT_ROW, STAGED_ONCE_TILE, STAGED_TILE, STAGING_BYTES, TRANSPOSED_WIDTH, Tiling, fill, joining_start,
    spacing,
};
use crate::cpu::{ROW_CLASSES, Schedule, cost};
use crate::{Chunking, Cut, Stage, Walk};

/// The elements of a chunk, for dense rows of a reduction and for ones that lie side by side. These fix the order of
/// combining, so they depend on nothing but a row's shape.
const DENSE_CHUNK: usize = 1 << 14;
const SQUARE_SIDE: usize = DENSE_CHUNK.isqrt();
const COLUMN_CHUNK: usize = 256;
/// From this length on, a dense run of a row with gaps is a chunk of its own.
const LEAST_RUN: usize = 128;
/// The columns that are accumulated at once. Their partial results should stay in the first cache.
const ACCUMULATED_COLUMNS: usize = 2048;
/// The partial results of this many columns stay in registers instead.
const REGISTER_COLUMNS: usize = 64;
/// What copying a short row costs.
const COPY_INSTRUCTIONS: usize = 16;
const TRANSPOSED_LAYERS: usize = 32;

impl Tiling {
    /// How the rows of a stage should be cut, if they should.
    pub fn chunking(stage @ Stage { domain, .. }: &Stage) -> Option<Chunking> {
        let (is_along, extents) = (goes_along(stage), &domain.extents[domain.kept..]);
        let cut = if is_along { cut_of(stage) } else { Cut::Even };
        let is_long = match is_along {
            true => domain.length() > 4 * DENSE_CHUNK || (!domain.is_along && domain.length() > DENSE_CHUNK),
            false => domain.length() > 2 * SHORT_ROW,
        };
        (domain.reduces() && (is_long || cut == Cut::Runs) && stage.is_single_pass()).then(|| {
            let counts = extents.iter().zip(chunk(extents, is_along, cut)).map(|(extent, own)| extent.div_ceil(own));
            Chunking { count: counts.product(), is_along, cut }
        })
    }

    pub(super) fn of_reduction(stage: &Stage, is_shared: bool) -> Self {
        match stage.chunks {
            Some(Chunking { cut: Cut::Runs, .. }) => Self::along(&by_runs(stage), is_shared),
            Some(Chunking { is_along: true, .. }) => Self::along(stage, is_shared),
            None if goes_along(stage) => Self::along(stage, is_shared),
            _ => Self::across(stage, is_shared),
        }
    }

    /// Gives a tile whole rows, or a chunk of each. Returns their length.
    fn take_rows(&mut self, chunks: Option<Chunking>) -> usize {
        let (tile, extents) = (&mut self.tile[self.reduced.clone()], &self.domain.extents[self.reduced.clone()]);
        tile.copy_from_slice(&chunks.map_or_else(|| extents.into(), |own| chunk(extents, own.is_along, own.cut)));
        tile.iter().product()
    }

    /// The kernel's rows are those of the reduction.
    fn along(stage @ Stage { domain, .. }: &Stage, is_shared: bool) -> Self {
        let (kept, rank) = (domain.kept, domain.rank());
        let longest = match ROW_CLASSES.partition_point(|&longest| longest < domain.length()) {
            0 => domain.length().next_multiple_of(SHORT_ROW),
            class => ROW_CLASSES[class],
        };
        let is_full = longest <= ROW_CLASSES[0] && longest == domain.length() && stage.chunks.is_none();
        let schedule =
            Schedule::Along { longest, is_full, looks_ahead: longest < usize::MAX && !stage.is_single_pass() };
        let mut tiling = Self::routed(domain.clone(), schedule, kept - 1..kept, kept..rank);
        let length = tiling.take_rows(stage.chunks);
        if stage.chunks.is_some_and(|chunks| chunks.cut == Cut::Squares) {
            // A square chunk reads whole lines of both orders, but is no part of a row that lies in place.
            let moving = tiling.routes.iter_mut().filter(|route| **route != Route::Repeated);
            moving.for_each(|route| *route = Route::Staged);
            return tiling;
        }
        let rows = match tiling.staged_sizes().next() {
            _ if !stage.formula.accumulated.is_empty() => usize::MAX,
            // Rows that share cache lines are staged together.
            Some(_) if !tiling.domain.is_along => SHORT_ROW,
            Some(_) => STAGED_ONCE_TILE / length,
            // The next chunk of a row is what has been prefetched.
            None if length < domain.length() => 1,
            None => tiling.direct_tile(is_shared) / length,
        };
        tiling.fill(kept - 1..kept, rows);
        tiling
    }

    /// The kernel's columns are the rows of the reduction.
    fn across(stage @ Stage { domain, .. }: &Stage, is_shared: bool) -> Self {
        let (kept, rank, is_partial) = (domain.kept, domain.rank(), stage.is_partial());
        let with_columns_from = |first: usize| {
            let (mut domain, rows) = (domain.clone(), first..first + rank - kept);
            let is_wide = domain.extents[first..kept].iter().product::<usize>() > REGISTER_COLUMNS;
            domain.rotate(first..rank, kept - first);
            let schedule = if is_partial && is_wide { Schedule::Accumulating } else { Schedule::Across };
            Self::routed(domain, schedule, rows.clone(), rows)
        };
        let mut tiling = with_columns_from(joining_start(&domain.extents[..kept], SHORT_ROW));
        if leaves_lanes_idle(stage, tiling.staged_sizes().count()) {
            tiling = with_columns_from(kept - 1);
        }
        let length = tiling.take_rows(stage.chunks);
        let layered = tiling.layer_transposed().map(|bytes| (STAGING_BYTES / 2 / bytes).min(TRANSPOSED_WIDTH));
        let columns = match tiling.staged_sizes().next() {
            Some(_) => layered.unwrap_or(STAGED_TILE / length).max(4 * SHORT_ROW),
            None if is_partial && is_shared => (domain.count() / 8 / length).clamp(256, ACCUMULATED_COLUMNS),
            None if is_partial => ACCUMULATED_COLUMNS,
            None => (tiling.direct_tile(is_shared) / length).max(4 * SHORT_ROW),
        };
        tiling.fill(tiling.rows.end..rank, columns);
        tiling
    }

    /// If a staged operand runs fastest along a dimension before the rows, takes layers along that, so that its copy
    /// moves whole cache lines. Returns the bytes that each column then needs in buffers.
    fn layer_transposed(&mut self) -> Option<usize> {
        let (first, Self { domain, routes, rows, .. }) = (self.rows.start, &*self);
        let staged =
            || domain.operands.iter().zip(routes).filter(|(_, route)| **route == Route::Staged).map(|(walk, _)| walk);
        let is_fastest = |walk: &Walk, dim: usize| walk.strides[dim] == walk.unit() && !walk.is_counter();
        let dim = (0..first).find(|&dim| domain.extents[dim] > 1 && staged().any(|walk| is_fastest(walk, dim)))?;
        let length: usize = self.tile[rows.clone()].iter().product();
        let bytes: usize =
            staged().map(|walk| walk.size() * if walk.is_still(rows.clone()) { 1 } else { length }).sum();
        let layers = (STAGING_BYTES / (4 * SHORT_ROW * bytes)).min(TRANSPOSED_LAYERS);
        self.domain.rotate(dim..first, 1);
        Some(self.fill(first - 1..first, layers) * bytes)
    }
}

/// Whether a row of the reduction should be spread over the lanes. Otherwise each lane takes a row of its own.
fn goes_along(stage @ Stage { domain, .. }: &Stage) -> bool {
    // The few fields of a record would have to be copied to fill the lanes, whereas each can be read where it lies.
    let is_in_place = |walk: &Walk| {
        let step = domain.step(walk, domain.kept..domain.rank());
        step.is_some_and(|step| step == 0 || step == walk.unit() || spacing(walk, step).is_some())
    };
    let is_of_fields = domain.extents[domain.kept - 1] <= 4 && domain.operands[..domain.reads].iter().all(is_in_place);
    domain.length() >= SHORT_ROW
        && (domain.is_along || is_of_fields || (domain.rows() < SHORT_ROW && !leaves_lanes_idle(stage, 1)))
}

/// Whether a few neighbouring rows should take a lane each, because this many copies to fill the rest would cost more.
fn leaves_lanes_idle(Stage { formula, domain, .. }: &Stage, copies: usize) -> bool {
    let last = domain.kept - 1;
    let is_in_place = |walk: &Walk| {
        [0, walk.unit()].contains(&walk.strides[last]) && domain.step(walk, domain.kept..domain.rank()).is_some()
    };
    (5..SHORT_ROW).contains(&domain.extents[last])
        && domain.operands[..domain.reads].iter().all(is_in_place)
        && cost::instructions(formula) < COPY_INSTRUCTIONS * copies
}

/// For rows that are spread over the lanes.
fn cut_of(Stage { formula, domain, .. }: &Stage) -> Cut {
    let (reads, last) = (&domain.operands[..domain.reads], domain.rank() - 1);
    let is_dense = |walk: &Walk| [0, walk.unit()].contains(&walk.strides[last]);
    let is_transposed = |walk: &Walk| walk.strides[last - 1] == walk.unit() && walk.strides[last] != 0;
    match domain.extents[last] {
        _ if domain.kept >= last => Cut::Even,
        LEAST_RUN.. if reads.iter().all(is_dense) && formula.accumulated.is_empty() => Cut::Runs,
        run if run > 2 * SQUARE_SIDE && reads.iter().any(is_transposed) => Cut::Squares,
        _ => Cut::Even,
    }
}

/// The extents of a chunk of a row with these extents.
fn chunk(extents: &[usize], is_along: bool, cut: Cut) -> Shape {
    let (mut chunk, last) = (Shape::from_iter(repeat_n(1, extents.len())), extents.len() - 1);
    let mut take = |dims: std::ops::Range<usize>, most| _ = fill(&mut chunk[dims.clone()], &extents[dims], most);
    match cut {
        Cut::Even => take(0..last + 1, if is_along { DENSE_CHUNK } else { COLUMN_CHUNK }),
        Cut::Runs => take(last..last + 1, DENSE_CHUNK),
        Cut::Squares => (last - 1..=last).for_each(|dim| take(dim..dim + 1, SQUARE_SIDE)),
    }
    chunk
}

/// A partial stage in which each run is a row of its own.
fn by_runs(stage: &Stage) -> Stage {
    let mut stage = stage.clone();
    let domain = &mut stage.domain;
    let (kept, last) = (domain.kept, domain.rank() - 1);
    let mut chunks = domain.extents[last].div_ceil(chunk(&domain.extents[last..], true, Cut::Runs)[0]);
    for dim in (kept..last).rev() {
        domain.operands.iter_mut().for_each(|walk| walk.strides[dim] += walk.chunk_stride * chunks as isize);
        chunks *= domain.extents[dim];
    }
    domain.kept = last;
    // The runs are read in the order that they lie in.
    let widest = |dim: usize| domain.operands[..domain.reads].iter().map(|walk| walk.strides[dim].abs()).max();
    if domain.extents[kept - 1] > 1 && widest(kept - 1) < widest(last - 1) {
        domain.rotate(kept - 1..last, 1);
    }
    stage
}
