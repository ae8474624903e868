//! The positions that a kernel visits, in as few dimensions as its operands allow.

use std::ops::Range;

use fuselane_graph::{DType, Origin, PlannedOperand, PlannedPiece, Shape, Strides};

/// How one operand moves through a [`Domain`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Walk {
    /// The type of an element.
    pub dtype: DType,
    /// Where it lies.
    pub origin: Origin,
    /// From the start of that to the first element.
    pub offset: isize,
    /// For each dimension of the domain.
    pub strides: Strides,
    /// For a partial result, the distance from that of one chunk of a row to that of the next.
    pub chunk_stride: isize,
}

impl Walk {
    /// The size of an element in bytes.
    pub fn size(&self) -> usize {
        self.dtype.size()
    }

    /// Whether its index is its value.
    pub fn is_counter(&self) -> bool {
        self.origin == Origin::Counter
    }

    /// The stride between neighbours.
    pub fn unit(&self) -> isize {
        if self.is_counter() { 1 } else { self.size() as isize }
    }

    /// Whether it stays in place along these dimensions.
    pub fn is_still(&self, dims: Range<usize>) -> bool {
        self.strides[dims].iter().all(|&stride| stride == 0)
    }
}

/// A box of positions, outermost dimension first. It has at least one dimension that is kept, and no empty one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Domain {
    /// The size of each dimension.
    pub extents: Shape,
    /// The dimensions from this one on are reduced.
    pub kept: usize,
    /// Neighbours in memory belong to one row of a reduction.
    pub is_along: bool,
    /// The reads, then the results.
    pub operands: Vec<Walk>,
    /// How many operands are reads.
    pub reads: usize,
}

impl Domain {
    /// Orders the dimensions as they lie in memory, and merges neighbours that all operands cross in step.
    pub fn new(piece: &PlannedPiece) -> Self {
        let PlannedPiece { extents, kept, is_along, operands, reads, .. } = piece;
        // The first result decides, unless it is reduced.
        let reach = |operand: &&PlannedOperand| {
            (operand.origin != Origin::Counter, operand.layout.strides.iter().filter(|&&stride| stride != 0).count())
        };
        let guide = operands[*reads..].iter().chain(&operands[..*reads]).rev().max_by_key(reach);
        let mut order: Shape = (0..extents.len()).collect();
        order.sort_by_key(|&dim| {
            (
                dim >= *kept,
                dim + 1 == *kept && !piece.formula.accumulated.is_empty(),
                std::cmp::Reverse(guide.map(|guide| guide.layout.strides[dim].unsigned_abs().wrapping_sub(1))),
            )
        });

        let walk = |&PlannedOperand { origin, offset, ref layout }: &PlannedOperand| Walk {
            dtype: layout.dtype,
            origin,
            offset,
            strides: Strides::new(),
            chunk_stride: 0,
        };
        let mut domain = Self {
            extents: Shape::new(),
            kept: 0,
            is_along: *is_along,
            operands: operands.iter().map(walk).collect(),
            reads: *reads,
        };
        for (place, dim) in order.into_iter().enumerate() {
            let continues = |(walk, operand): (&Walk, &PlannedOperand)| {
                walk.strides.last().copied() == operand.layout.strides[dim].checked_mul(extents[dim] as isize)
            };
            let merges = place != 0 && place != *kept && domain.operands.iter().zip(operands).all(continues);
            let outer = if merges { domain.extents.pop() } else { None };
            domain.extents.push(outer.unwrap_or(1) * extents[dim]);
            domain.kept += usize::from(dim < *kept && !merges);
            for (walk, operand) in domain.operands.iter_mut().zip(operands) {
                walk.strides.truncate(domain.extents.len() - 1);
                walk.strides.push(operand.layout.strides[dim]);
            }
        }
        if domain.kept == 0 {
            domain.prepend_one(Walk::unit);
        }
        domain
    }

    /// Adds an outermost dimension of size 1.
    pub(crate) fn prepend_one(&mut self, stride: impl Fn(&Walk) -> isize) {
        self.extents.insert(0, 1);
        self.kept += 1;
        self.operands.iter_mut().for_each(|walk| walk.strides.insert(0, stride(walk)));
    }

    /// The number of dimensions.
    pub fn rank(&self) -> usize {
        self.extents.len()
    }

    /// The number of positions.
    pub fn count(&self) -> usize {
        self.extents.iter().product()
    }

    /// Whether any dimension is reduced.
    pub fn reduces(&self) -> bool {
        self.kept < self.rank()
    }

    /// The number of positions in a row of a reduction.
    pub fn length(&self) -> usize {
        self.extents[self.kept..].iter().product()
    }

    /// The bytes of the distinct elements that an operand reaches.
    pub fn distinct_bytes(&self, walk: &Walk) -> usize {
        let moving = self.extents.iter().zip(&walk.strides).filter(|&(_, &stride)| stride != 0).map(|(&size, _)| size);
        if walk.is_counter() { 0 } else { moving.product::<usize>() * walk.size() }
    }

    /// The one stride that takes an operand through these dimensions, if there is one.
    pub(crate) fn step(&self, walk: &Walk, dims: Range<usize>) -> Option<isize> {
        let step = dims.clone().last().map_or(0, |dim| walk.strides[dim]);
        let mut expected = step;
        dims.rev()
            .all(|dim| {
                std::mem::replace(&mut expected, walk.strides[dim].wrapping_mul(self.extents[dim] as isize))
                    == walk.strides[dim]
            })
            .then_some(step)
    }

    /// Moves the first `count` of these dimensions behind the others.
    pub(crate) fn rotate(&mut self, dims: Range<usize>, count: usize) {
        self.extents[dims.clone()].rotate_left(count);
        self.operands.iter_mut().for_each(|walk| walk.strides[dims.clone()].rotate_left(count));
    }

    /// If an array runs fastest along another dimension than the last, makes that one the second last.
    pub(crate) fn gather_transposed(&mut self) -> bool {
        let last = self.rank() - 1;
        let fastest = |walk: &Walk| {
            let moving = (0..=last).rev().filter(|&dim| walk.strides[dim] != 0 && !walk.is_counter());
            moving
                .min_by_key(|&dim| walk.strides[dim].unsigned_abs())
                .filter(|&dim| dim != last && walk.strides[last] != 0)
        };
        let Some(dim) = self.operands.iter().find_map(fastest) else { return false };
        self.rotate(dim..last, 1);
        true
    }
}
