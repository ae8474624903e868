//! The positions that a kernel visits, in as few dimensions as its operands allow.

use fuselane_graph::{Layout, Shape, Strides};

/// How one operand moves through a [`Domain`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Walk {
    /// The size of an element in bytes.
    pub size: usize,
    /// In bytes, for each dimension of the domain.
    pub strides: Strides,
}

/// A box of positions, outermost dimension first. It has at least one dimension, and no empty one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Domain {
    /// The size of each dimension.
    pub extents: Shape,
    /// The reads, then the results.
    pub operands: Vec<Walk>,
    /// How many operands are reads.
    pub reads: usize,
}

impl Domain {
    /// Orders the dimensions as they lie in the first result, and merges neighbours that all operands cross in
    /// step. The layouts have one shape, which is not empty.
    pub fn new(layouts: &[Layout], reads: usize) -> Self {
        let Layout { shape, strides, .. } = &layouts[reads];
        let mut order: Shape = (0..shape.len()).filter(|&dim| shape[dim] > 1).collect();
        order.sort_by_key(|&dim| std::cmp::Reverse(strides[dim].unsigned_abs()));

        let walk = |layout: &Layout| Walk { size: layout.dtype.size(), strides: Strides::new() };
        let mut domain = Self { extents: Shape::new(), operands: layouts.iter().map(walk).collect(), reads };
        for dim in order {
            let continues = |(walk, layout): (&Walk, &Layout)| {
                walk.strides
                    .last()
                    .is_some_and(|&outer| Some(outer) == layout.strides[dim].checked_mul(shape[dim] as isize))
            };
            let merges = domain.operands.iter().zip(layouts).all(continues);
            let outer = if merges { domain.extents.pop() } else { None };
            domain.extents.push(outer.unwrap_or(1) * shape[dim]);
            for (walk, layout) in domain.operands.iter_mut().zip(layouts) {
                walk.strides.truncate(domain.extents.len() - 1);
                walk.strides.push(layout.strides[dim]);
            }
        }
        if domain.extents.is_empty() {
            domain.extents.push(1);
            domain.operands.iter_mut().for_each(|walk| walk.strides.push(walk.size as isize));
        }
        domain
    }

    /// The number of dimensions.
    pub fn rank(&self) -> usize {
        self.extents.len()
    }

    /// The number of positions.
    pub fn count(&self) -> usize {
        self.extents.iter().product()
    }

    /// Whether an operand's elements follow each other without gaps, from dimension `first` inward.
    pub(crate) fn is_dense(&self, walk: &Walk, first: usize) -> bool {
        let mut expected = walk.size;
        (first..self.rank()).rev().all(|dim| {
            let matches = walk.strides[dim] == expected as isize;
            expected *= self.extents[dim];
            matches
        })
    }

    /// If an operand runs fastest along another dimension than the last, makes that one the second last.
    pub(crate) fn gather_transposed(&mut self) -> bool {
        let last = self.rank() - 1;
        let fastest = |walk: &Walk| {
            let moving = (0..=last).rev().filter(|&dim| walk.strides[dim] != 0);
            moving
                .min_by_key(|&dim| walk.strides[dim].unsigned_abs())
                .filter(|&dim| dim != last && walk.strides[last] != 0)
        };
        let Some(dim) = self.operands.iter().find_map(fastest) else { return false };
        self.extents[dim..last].rotate_left(1);
        self.operands.iter_mut().for_each(|walk| walk.strides[dim..last].rotate_left(1));
        true
    }
}
