//! Cuts a domain into tiles that a row kernel can handle.

use fuselane_graph::Shape;

use super::Class;
use crate::{Domain, Walk};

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
/// The fewest elements of a transposed tile.
const TRANSPOSED_TILE: usize = 4096;
/// The bytes of all of a tile's buffers together, which should stay in the second cache.
const STAGING_BYTES: usize = 512 << 10;
/// Work that threads may share comes in this many tiles or more, unless they would be smaller than the least.
const SHARED_TILES: usize = 48;
const LEAST_DIRECT_TILE: usize = 2048;

/// How a kernel reaches an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Route {
    /// In place: neighbours in a row are neighbours in memory.
    Direct,
    /// In place: one element stands for a whole row.
    Repeated,
    /// In place: a row takes every second element, as the parts of complex numbers and rotary pairs do.
    Alternating,
    /// Through a buffer, which is filled before the kernel runs or emptied after.
    Staged,
}

/// A domain, and the way that it is walked.
#[derive(Clone, Debug)]
pub struct Tiling {
    /// The domain, with at least two dimensions.
    pub domain: Domain,
    /// The extents of a tile. Those at the far edges are cut short.
    pub tile: Shape,
    /// Whether the kernel sees a tile as one long row. If not, only the last two extents of a tile exceed 1.
    pub joins_rows: bool,
    /// The route of each operand.
    pub routes: Vec<Route>,
}

impl Tiling {
    /// Chooses the tiles. Unless `is_shared`, one thread does all the work, and they are as large as they can be.
    pub fn new(mut domain: Domain, is_shared: bool) -> Self {
        if domain.rank() == 1 {
            domain.extents.insert(0, 1);
            domain.operands.iter_mut().for_each(|walk| walk.strides.insert(0, 0));
        }
        let last = domain.rank() - 1;
        let columns = domain.extents[last];
        if columns < JOINABLE_ROW && domain.extents[last - 1] > 1 {
            let joined = Self::joined(domain.clone(), STAGED_ONCE_TILE);
            if joined.stages_once() {
                return joined;
            } else if columns < SHORT_ROW {
                return Self::joined(domain, 2 * STAGED_TILE);
            }
        }
        let is_transposed = domain.gather_transposed();
        let routes = routes(&domain, last);
        let staged = domain.operands.iter().zip(&routes).filter(|&(_, &route)| route == Route::Staged);
        let narrowest = staged.clone().map(|(walk, _)| walk.size).min().unwrap_or(1);
        let (elements, width) = match staged.map(|(walk, _)| walk.size).reduce(|sum, size| sum + size) {
            Some(bytes) if is_transposed => {
                let rows = (TRANSPOSED_RUN / narrowest).min(domain.extents[last - 1]);
                let elements = (STAGING_BYTES / bytes).min(domain.count() / SHARED_TILES).min(rows * TRANSPOSED_WIDTH);
                let elements = elements.max(TRANSPOSED_TILE);
                (elements, elements / rows.min(elements.isqrt()))
            }
            Some(_) => (STAGED_TILE, STAGED_TILE),
            None if is_shared => {
                let elements = (domain.count() / SHARED_TILES).max(LEAST_DIRECT_TILE);
                (elements, elements)
            }
            None => (usize::MAX, columns),
        };
        let mut tile = Shape::from_elem(1, last + 1);
        tile[last] = even_share(columns, width);
        tile[last - 1] = even_share(domain.extents[last - 1], (elements / tile[last]).max(1));
        Self { domain, tile, joins_rows: false, routes }
    }

    /// Tiles made of whole inner dimensions, and a part of the next one.
    fn joined(domain: Domain, elements: usize) -> Self {
        let mut tile = Shape::from_elem(1, domain.rank());
        let (mut first, mut inner) = (domain.rank(), 1);
        while first > 0 && inner < JOINABLE_ROW {
            first -= 1;
            tile[first] = even_share(domain.extents[first], (elements / inner).max(1));
            inner *= domain.extents[first];
        }
        Self { routes: routes(&domain, first), domain, tile, joins_rows: true }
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
        Class { reads: self.routes[..self.domain.reads].iter().map(seen).collect() }
    }
}

/// The routes, when a row is made of the dimensions from `first` inward.
fn routes(domain: &Domain, first: usize) -> Vec<Route> {
    let route = |(operand, walk): (usize, &Walk)| {
        if domain.is_dense(walk, first) {
            Route::Direct
        } else if walk.strides[first..].iter().all(|&stride| stride == 0) {
            Route::Repeated
        } else if operand < domain.reads
            && walk.size <= 4
            && domain.is_dense(&Walk { size: 2 * walk.size, ..walk.clone() }, first)
        {
            Route::Alternating
        } else {
            Route::Staged
        }
    };
    domain.operands.iter().enumerate().map(route).collect()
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
