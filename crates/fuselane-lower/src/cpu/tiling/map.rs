//! The tiles of a stage without reductions.

use fuselane_graph::{Formula, Kind, Step};

use super::{
    Route, SHARED_TILES, SHORT_ROW, STAGED_ONCE_TILE, STAGED_TILE, STAGING_BYTES, TRANSPOSED_WIDTH, Tiling,
    joining_start,
};
use crate::cpu::{SHORT_CLASSES, Schedule};
use crate::{Domain, Walk};

/// Up to this length it pays to join rows if that costs only one copy, of an operand that all rows share.
const JOINABLE_ROW: usize = 128;
/// The bytes that a transposed tile reads in one run.
const TRANSPOSED_RUN: usize = 512;
/// The fewest elements of a transposed tile.
const TRANSPOSED_TILE: usize = 4096;
/// The elements of a tile that is only copied, and the most rows of a transposition that are written at a time.
const COPIED_TILE: usize = 16384;
const WIDEST_COPIED: usize = 64;

impl Tiling {
    pub(super) fn of_map(mut domain: Domain, is_shared: bool) -> Self {
        if domain.rank() == 1 {
            domain.prepend_one(|_| 0);
        }
        let last = domain.rank() - 1;
        let columns = domain.extents[last];
        if columns < JOINABLE_ROW && domain.extents[last - 1] > 1 {
            // The buffers share the first cache with what streams through it.
            let joined = Self::joined(domain.clone(), |buffers| (STAGED_ONCE_TILE / (buffers + 1)).max(STAGED_TILE));
            // Rows that an index names are best moved whole.
            let reads = || domain.operands[..domain.reads].iter().filter(|walk| walk.strides[last] != 0);
            let fetches_rows = reads().any(|walk| !walk.indexed.is_empty() && walk.strides[last] == walk.unit())
                && !reads().any(|walk| walk.indexed.is_empty() && walk.dtype.kind() == Kind::Integer);
            if joined.stages_once() && !fetches_rows {
                return joined;
            } else if columns < if fetches_rows { 3 } else { SHORT_ROW } {
                return Self::joined(domain, |_| 2 * STAGED_TILE);
            }
        }
        let is_transposed = domain.gather_transposed(last + 1).is_some();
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
            && width == columns
            && let Some(longest) = SHORT_CLASSES.into_iter().find(|&longest| columns <= longest)
        {
            tiling.schedule = Schedule::Map { longest };
        }
        tiling
    }

    /// The same with no buffer, if the formula only copies. A broadcast operand is better staged once, and a wide
    /// transposition would write too many lines at a time.
    pub(super) fn or_copy(mut self, formula: &Formula, is_shared: bool) -> Self {
        let (domain @ Domain { extents, operands, .. }, rank) = (&self.domain, self.domain.rank());
        let ([(Step::Read(_), _)], [source, _]) = (&formula.steps[..], &operands[..]) else { return self };
        let is_transposed = domain.clone().gather_transposed(rank).is_some();
        let is_wide = is_transposed && self.tile[rank - 2..].iter().all(|&extent| extent > WIDEST_COPIED);
        let repeats = source.strides.iter().zip(extents).any(|(&stride, &extent)| stride == 0 && extent > 1);
        self.is_copy = self.routes.contains(&Route::Staged) && !(source.is_counter() || repeats || is_wide);
        if self.is_copy && !is_transposed {
            self.tile.fill(1);
            self.fill(0..rank, self.direct_tile(is_shared).min(COPIED_TILE));
        }
        self
    }

    /// Tiles that the kernel sees as one long row. Their `elements` follow from the number of buffers.
    fn joined(domain: Domain, elements: impl Fn(usize) -> usize) -> Self {
        let (rank, first) = (domain.rank(), joining_start(&domain.extents, JOINABLE_ROW));
        let mut tiling = Self::routed(domain, Schedule::MAP, first..first, 0..0);
        tiling.fill(first..rank, elements(tiling.staged_sizes().count()));
        tiling
    }

    /// Whether the staged operands are the same in many tiles in a row.
    fn stages_once(&self) -> bool {
        let Some(cut) = (0..self.tile.len()).rfind(|&dim| self.tile[dim] < self.domain.extents[dim]) else {
            return false;
        };
        let is_shared = |(walk, &route): (&Walk, &Route)| route != Route::Staged || walk.strides[cut] == 0;
        self.domain.extents[cut] >= 8 * self.tile[cut] && self.domain.operands.iter().zip(&self.routes).all(is_shared)
    }
}
