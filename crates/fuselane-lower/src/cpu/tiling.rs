//! Cuts a domain into tiles that a row kernel can handle.

use std::ops::Range;

use fuselane_graph::{Kind, Shape};

use super::{Class, ROW_CLASSES, SHORT_CLASSES, Schedule, cost};
use crate::{Chunking, Domain, Stage, Walk};

/// Rows shorter than this would leave most lanes idle.
const SHORT_ROW: usize = 16;
/// Up to this length it pays to join rows if that costs only one copy, of an operand that all rows share.
const JOINABLE_ROW: usize = 128;
/// The elements of a tile with buffers. Copying only reads memory and computing only writes it, so the two should
/// take turns quickly.
const STAGED_TILE: usize = 1024;
/// The same where buffers are filled once, and should only stay in the first cache.
const STAGED_ONCE_TILE: usize = 4096;
/// The bytes that a transposed tile reads in one run, and the elements that it writes in one.
const TRANSPOSED_RUN: usize = 512;
const TRANSPOSED_WIDTH: usize = 1024;
const TRANSPOSED_LAYERS: usize = 32;
/// The fewest elements of a transposed tile.
const TRANSPOSED_TILE: usize = 4096;
/// The bytes of all of a tile's buffers together, which should stay in the second cache.
const STAGING_BYTES: usize = 512 << 10;
/// Work that threads may share comes in this many tiles or more, unless they would be smaller than the least.
const SHARED_TILES: usize = 48;
const LEAST_DIRECT_TILE: usize = 2048;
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

/// How a kernel reaches an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Route {
    /// In place: neighbours in a row are neighbours in memory.
    Direct,
    /// In place: one element stands for a whole row.
    Repeated,
    /// In place: a row takes one element in this many, as of rotary pairs or the channels of pixels.
    Spaced(u8),
    /// In place: with other results it fills records, which are stored whole.
    Field,
    /// It is a counter with one step along a row.
    Counted,
    /// Through a buffer, which is filled before the kernel runs or emptied after.
    Staged,
}

/// A domain, and the way that it is walked.
#[derive(Clone, Debug)]
pub struct Tiling {
    /// The domain, with at least two dimensions.
    pub domain: Domain,
    /// What the kernel does.
    pub schedule: Schedule,
    /// The extents of a tile. Those at the far edges are cut short.
    pub tile: Shape,
    /// The dimensions that make the kernel's rows. The later ones make its columns. Of the earlier ones, only the last
    /// may have an extent above 1: the kernel runs once for each of these *layers*.
    pub rows: Range<usize>,
    /// The dimensions that are reduced.
    pub reduced: Range<usize>,
    /// The route of each operand.
    pub routes: Vec<Route>,
    records: Vec<Vec<usize>>,
}

impl Tiling {
    /// Chooses the tiles. Unless `is_shared`, one thread does all the work, and they are as large as they can be.
    pub fn new(stage: &Stage, is_shared: bool) -> Self {
        let domain = stage.domain.clone();
        let mut tiling = match domain.reduces() {
            false => Self::of_map(domain, is_shared),
            true if stage.is_partial() && has_runs(stage) => Self::along(&by_runs(stage), is_shared),
            true if goes_along(stage) => Self::along(stage, is_shared),
            true => Self::across(stage, is_shared),
        };
        // Small planes are taken several at a time.
        let (first, plane) = (tiling.rows.start, tiling.tile.iter().product::<usize>());
        if first > 0 && tiling.tile[first - 1] == 1 && tiling.tile[first..] == tiling.domain.extents[first..] {
            let elements = tiling.staged_sizes().next().map_or(tiling.direct_tile(is_shared), |_| STAGED_ONCE_TILE);
            tiling.fill(first - 1..first, elements / plane);
        }
        tiling
    }

    /// Whether a read that an index moves would need a buffer.
    pub fn stages_fetch(&self) -> bool {
        let is_awkward = |route| !matches!(route, Route::Direct | Route::Repeated);
        self.domain
            .operands
            .iter()
            .zip(&self.routes)
            .any(|(walk, &route)| !walk.indexed.is_empty() && is_awkward(route))
    }

    /// How the rows of a stage should be cut, if they should.
    pub fn chunking(stage: &Stage) -> Option<Chunking> {
        let (domain, is_along) = (&stage.domain, goes_along(stage));
        if has_runs(stage) {
            let (outer, run) = (domain.length() / domain.extents[domain.rank() - 1], domain.extents[domain.rank() - 1]);
            return Some(Chunking { count: outer * chunks_of(run), is_along });
        }
        let is_long = match is_along {
            true => domain.length() > 4 * DENSE_CHUNK || (!domain.is_along && domain.length() > DENSE_CHUNK),
            false => domain.length() > 2 * SHORT_ROW,
        };
        (domain.reduces() && is_long && stage.is_single_pass()).then(|| {
            let tiling = Self::new(&Stage { chunks: Some(Chunking { count: 0, is_along }), ..stage.clone() }, false);
            Chunking { count: tiling.counts()[tiling.reduced].iter().product(), is_along }
        })
    }

    /// With tiles of one element.
    fn routed(domain: Domain, schedule: Schedule, rows: Range<usize>, reduced: Range<usize>) -> Self {
        let row_step = |walk: &Walk| domain.step(walk, rows.clone()).and(domain.step(walk, rows.end..domain.rank()));
        let route = |(operand, walk): (usize, &Walk)| {
            let is_read = operand < domain.reads;
            match row_step(walk) {
                Some(_) if walk.is_counter() => Route::Counted,
                Some(step) if step == walk.unit() => Route::Direct,
                Some(0) if is_read || matches!(schedule, Schedule::Along { .. }) => Route::Repeated,
                Some(step) if is_read => spacing(walk, step).map_or(Route::Staged, |cells| Route::Spaced(cells as u8)),
                _ => Route::Staged,
            }
        };
        let (mut routes, mut records): (Vec<_>, _) =
            (domain.operands.iter().enumerate().map(route).collect(), Vec::new());
        for (first, walk) in domain.operands.iter().enumerate().skip(domain.reads).filter(|_| schedule == Schedule::MAP)
        {
            let staged: Vec<_> = (domain.reads..routes.len()).filter(|&own| routes[own] == Route::Staged).collect();
            let is_spaced = row_step(walk).and_then(|step| spacing(walk, step)).is_some();
            if let Some(record) = domain.record(first, &staged).filter(|_| is_spaced) {
                record.iter().for_each(|&field| routes[field] = Route::Field);
                records.push(record);
            }
        }
        Self { tile: Shape::from_elem(1, domain.rank()), domain, schedule, rows, reduced, routes, records }
    }

    fn staged_sizes(&self) -> impl Iterator<Item = usize> + Clone {
        self.domain
            .operands
            .iter()
            .zip(&self.routes)
            .filter(|&(_, &route)| route == Route::Staged)
            .map(|(walk, _)| walk.size())
    }

    /// Gives a tile about `most` positions of these dimensions: whole inner ones, and a part of the next.
    fn fill(&mut self, dims: Range<usize>, most: usize) -> usize {
        let mut inner = 1;
        for dim in dims.rev() {
            self.tile[dim] = even_share(self.domain.extents[dim], (most / inner).max(1));
            inner *= self.tile[dim];
            if self.tile[dim] < self.domain.extents[dim] {
                break;
            }
        }
        inner
    }

    fn direct_tile(&self, is_shared: bool) -> usize {
        if is_shared { (self.domain.count() / SHARED_TILES).max(LEAST_DIRECT_TILE) } else { usize::MAX }
    }

    fn of_map(mut domain: Domain, is_shared: bool) -> Self {
        if domain.rank() == 1 {
            domain.prepend_one(|_| 0);
        }
        let last = domain.rank() - 1;
        let columns = domain.extents[last];
        if columns < JOINABLE_ROW && domain.extents[last - 1] > 1 {
            let joined = Self::joined(domain.clone(), STAGED_ONCE_TILE);
            // Rows that an index names are best moved whole.
            let reads = || domain.operands[..domain.reads].iter().filter(|walk| walk.strides[last] != 0);
            let fetches_rows = reads().any(|walk| !walk.indexed.is_empty() && walk.strides[last] == walk.unit())
                && !reads().any(|walk| walk.indexed.is_empty() && walk.dtype.kind() == Kind::Integer);
            if joined.stages_once() && !fetches_rows {
                return joined;
            } else if columns < if fetches_rows { 3 } else { SHORT_ROW } {
                return Self::joined(domain, 2 * STAGED_TILE);
            }
        }
        let is_transposed = domain.gather_transposed().is_some();
        let mut tiling = Self::routed(domain, Schedule::MAP, last - 1..last, 0..0);
        let (domain, narrowest) = (&tiling.domain, tiling.staged_sizes().min().unwrap_or(1));
        let (elements, width) = match tiling.staged_sizes().reduce(|sum, size| sum + size) {
            Some(bytes) if is_transposed => {
                let rows = (TRANSPOSED_RUN / narrowest).min(domain.extents[last - 1]);
                let elements = (STAGING_BYTES / bytes).min(domain.count() / SHARED_TILES).min(rows * TRANSPOSED_WIDTH);
                let elements = elements.max(TRANSPOSED_TILE);
                (elements, elements / rows.min(elements.isqrt()))
            }
            Some(_) => (STAGED_TILE, STAGED_TILE),
            None => (tiling.direct_tile(is_shared), tiling.direct_tile(is_shared)),
        };
        let width = tiling.fill(last..last + 1, width);
        if tiling.fill(last - 1..last, elements / width) > 1
            && let Some(longest) = SHORT_CLASSES.into_iter().find(|&longest| columns <= longest)
        {
            tiling.schedule = Schedule::Map { longest };
        }
        tiling
    }

    /// Tiles that the kernel sees as one long row.
    fn joined(domain: Domain, elements: usize) -> Self {
        let (rank, first) = (domain.rank(), joining_start(&domain.extents, JOINABLE_ROW));
        let mut tiling = Self::routed(domain, Schedule::MAP, first..first, 0..0);
        tiling.fill(first..rank, elements);
        tiling
    }

    /// The kernel's rows are those of the reduction.
    fn along(stage @ Stage { domain, .. }: &Stage, is_shared: bool) -> Self {
        let (kept, rank, is_partial) = (domain.kept, domain.rank(), stage.is_partial());
        let longest = match ROW_CLASSES.partition_point(|&longest| longest < domain.length()) {
            0 => domain.length().next_multiple_of(SHORT_ROW),
            class => ROW_CLASSES[class],
        };
        let schedule = Schedule::Along { longest, looks_ahead: longest < usize::MAX && !stage.is_single_pass() };
        let mut tiling = Self::routed(domain.clone(), schedule, kept - 1..kept, kept..rank);
        let is_transposed =
            |walk: &Walk| rank >= kept + 2 && walk.strides[rank - 2] == walk.unit() && walk.strides[rank - 1] != 0;
        if is_partial
            && domain.operands[..domain.reads].iter().any(is_transposed)
            && domain.extents[rank - 1] > 2 * SQUARE_SIDE
        {
            // A square chunk reads whole lines of both orders, but is no part of a row that lies in place.
            let reads = tiling.routes[..domain.reads].iter_mut().filter(|route| **route != Route::Repeated);
            reads.for_each(|route| *route = Route::Staged);
            (rank - 2..rank).for_each(|dim| _ = tiling.fill(dim..dim + 1, SQUARE_SIDE));
            return tiling;
        }
        let length = tiling.fill(kept..rank, if is_partial { DENSE_CHUNK } else { usize::MAX });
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
        let rows = tiling.rows.clone();
        let length = tiling.fill(rows.clone(), if is_partial { COLUMN_CHUNK } else { usize::MAX });
        let layered = tiling.layer_transposed().map(|bytes| (STAGING_BYTES / 2 / bytes).min(TRANSPOSED_WIDTH));
        let columns = match tiling.staged_sizes().next() {
            Some(_) => layered.unwrap_or(STAGED_TILE / length).max(4 * SHORT_ROW),
            None if is_partial && is_shared => (domain.count() / 8 / length).clamp(256, ACCUMULATED_COLUMNS),
            None if is_partial => ACCUMULATED_COLUMNS,
            None => (tiling.direct_tile(is_shared) / length).max(4 * SHORT_ROW),
        };
        tiling.fill(rows.end..rank, columns);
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

    /// Whether the staged operands are the same in many tiles in a row.
    fn stages_once(&self) -> bool {
        let Some(cut) = (0..self.tile.len()).rfind(|&dim| self.tile[dim] < self.domain.extents[dim]) else {
            return false;
        };
        let is_shared = |(walk, &route): (&Walk, &Route)| route != Route::Staged || walk.strides[cut] == 0;
        self.domain.extents[cut] >= 8 * self.tile[cut] && self.domain.operands.iter().zip(&self.routes).all(is_shared)
    }

    /// The number of tiles along each dimension.
    pub fn counts(&self) -> Shape {
        self.domain.extents.iter().zip(&self.tile).map(|(extent, &tile)| extent.div_ceil(tile)).collect()
    }

    /// The class of the kernel that these tiles need.
    pub fn class(&self) -> Class {
        let seen = |&route: &Route| if route == Route::Staged { Route::Direct } else { route };
        Class {
            schedule: self.schedule,
            reads: self.routes[..self.domain.reads].iter().map(seen).collect(),
            records: self.records.clone(),
        }
    }
}

/// The cells from one element to the next, if they are few enough for a kernel to shuffle.
fn spacing(walk: &Walk, step: isize) -> Option<isize> {
    (2..=4).find(|cells| step == cells * walk.unit() && walk.dtype.kind() != Kind::Complex)
}

/// Whether a row of the reduction should be spread over the lanes. Otherwise each lane takes a row of its own.
fn goes_along(stage @ Stage { domain, .. }: &Stage) -> bool {
    // The few fields of a record would have to be copied to fill the lanes, whereas each can be read where it lies.
    let is_in_place = |walk: &Walk| {
        let step = domain.step(walk, domain.kept..domain.rank());
        step.is_some_and(|step| step == 0 || step == walk.unit() || spacing(walk, step).is_some())
    };
    let is_of_fields = domain.extents[domain.kept - 1] <= 4 && domain.operands[..domain.reads].iter().all(is_in_place);
    let are_few = || domain.rows() < SHORT_ROW && !leaves_lanes_idle(stage, 1);
    match stage.chunks {
        Some(chunks) => chunks.is_along,
        None => domain.length() >= SHORT_ROW && (domain.is_along || is_of_fields || are_few()),
    }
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

/// Whether the rows have gaps between long dense runs, as the channels of a batch of images do.
fn has_runs(stage @ Stage { formula, domain, .. }: &Stage) -> bool {
    let (reads, last) = (&domain.operands[..domain.reads], domain.rank() - 1);
    domain.kept < last
        && domain.extents[last] >= LEAST_RUN
        && reads.iter().all(|walk| [0, walk.unit()].contains(&walk.strides[last]))
        && goes_along(stage)
        && formula.accumulated.is_empty()
        && stage.is_single_pass()
}

/// The number of chunks in a dense run.
fn chunks_of(run: usize) -> usize {
    run.div_ceil(even_share(run, DENSE_CHUNK))
}

/// A partial stage in which each run is a row of its own.
fn by_runs(stage: &Stage) -> Stage {
    let mut stage = stage.clone();
    let domain = &mut stage.domain;
    let (kept, last) = (domain.kept, domain.rank() - 1);
    let mut chunks = chunks_of(domain.extents[last]);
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

/// The dimension from which on there are at least `least` positions, or else the first.
fn joining_start(extents: &[usize], least: usize) -> usize {
    (0..extents.len()).rfind(|&dim| extents[dim..].iter().product::<usize>() >= least).unwrap_or(0)
}

/// Splits `extent` into nearly equal pieces of about `most`, in whole vectors where they are long enough.
fn even_share(extent: usize, most: usize) -> usize {
    let share = extent.div_ceil(extent.div_ceil(most));
    let multiple = if share >= 128 {
        64
    } else if share >= 32 {
        16
    } else {
        1
    };
    share.next_multiple_of(multiple).min(extent)
}
