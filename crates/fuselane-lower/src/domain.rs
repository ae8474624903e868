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
    /// The sizes and strides of the further dimensions whose coordinates come from indices.
    pub indexed: Vec<(usize, isize)>,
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

    /// The strides of all that moves it.
    pub fn all_strides(&self) -> impl Iterator<Item = isize> {
        self.strides.iter().copied().chain(self.indexed.iter().map(|&(_, stride)| stride))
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
    /// The dimension that counts segments. It is not the last one that is kept, and one more counts places in their order.
    pub segment_dim: Option<usize>,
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
        let PlannedPiece { extents, kept, segment_dim, is_along, operands, reads, .. } = piece;
        // The first result decides, unless it is reduced.
        let reach = |operand: &&PlannedOperand| {
            (operand.origin != Origin::Counter, operand.layout.strides.iter().filter(|&&stride| stride != 0).count())
        };
        let guide = operands[*reads..].iter().chain(&operands[..*reads]).rev().max_by_key(reach);
        let mut order: Shape = (0..extents.len()).collect();
        let sorted = if segment_dim.is_some() { 0 } else { order.len() };
        order[..sorted].sort_by_key(|&dim| {
            (
                dim >= *kept,
                dim + 1 == *kept && !piece.formula.accumulated.is_empty(),
                std::cmp::Reverse(guide.map(|guide| guide.layout.strides[dim].unsigned_abs().wrapping_sub(1))),
            )
        });

        let walk = |&PlannedOperand { origin, offset, ref layout, ref indexed }: &PlannedOperand| Walk {
            dtype: layout.dtype,
            origin,
            offset,
            strides: Strides::new(),
            chunk_stride: 0,
            indexed: indexed.clone(),
        };
        let mut domain = Self {
            extents: Shape::new(),
            kept: 0,
            segment_dim: None,
            is_along: *is_along,
            operands: operands.iter().map(walk).collect(),
            reads: *reads,
        };
        for (place, dim) in order.into_iter().enumerate() {
            let continues = |(walk, operand): (&Walk, &PlannedOperand)| {
                walk.strides.last().copied() == operand.layout.strides[dim].checked_mul(extents[dim] as isize)
            };
            let is_apart = place == 0 || place == *kept || segment_dim.is_some_and(|own| dim == own || dim == own + 1);
            let merges = !is_apart && domain.operands.iter().zip(operands).all(continues);
            let outer = if merges { domain.extents.pop() } else { None };
            domain.extents.push(outer.unwrap_or(1) * extents[dim]);
            domain.segment_dim = domain.segment_dim.or((Some(dim) == *segment_dim).then_some(domain.rank() - 1));
            domain.kept += usize::from(dim < *kept && !merges);
            for (walk, operand) in domain.operands.iter_mut().zip(operands) {
                walk.strides.truncate(domain.extents.len() - 1);
                walk.strides.push(operand.layout.strides[dim]);
            }
        }
        if domain.kept == 0 {
            domain.prepend_one(Walk::unit);
        } else if domain.segment_dim == Some(domain.kept - 1) {
            domain.extents.insert(domain.kept, 1);
            domain.operands.iter_mut().for_each(|walk| walk.strides.insert(domain.kept, 0));
            domain.kept += 1;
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

    /// The number of positions. A segment counts as one more than its elements.
    pub fn count(&self) -> usize {
        match self.segment_dim {
            Some(dim) => self.rows() + self.rows() / self.extents[dim] * self.length(),
            None => self.extents.iter().product(),
        }
    }

    /// The number of positions in the dimensions that are kept.
    pub fn rows(&self) -> usize {
        self.extents[..self.kept].iter().product()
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
        let reached = moving.chain(walk.indexed.iter().map(|&(size, _)| size)).fold(1, usize::saturating_mul);
        if walk.is_counter() { 0 } else { reached.min(self.count()) * walk.size() }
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

    /// The operands among `candidates` that are all the fields of a record which starts with `first`, such as the
    /// channels of a pixel. The records lie along the last dimension.
    pub fn record(&self, first: usize, candidates: &[usize]) -> Option<Vec<usize>> {
        const MOST_FIELDS: isize = 8;
        let walk = &self.operands[first];
        let step = walk.strides[self.rank() - 1];
        let field = |place: isize| {
            let wanted = Walk { offset: walk.offset + place * walk.unit(), ..walk.clone() };
            candidates
                .iter()
                .copied()
                .find(|&own| self.operands[own] == wanted && (own < self.reads) == (first < self.reads))
        };
        let fields = (2..=MOST_FIELDS).find(|fields| step == fields * walk.unit() && !walk.is_counter())?;
        (0..fields).map(field).collect()
    }

    /// Makes the last dimension that is kept the first, if a read lies far apart along it and densely along the
    /// elements of segments. Each column is then a pass of its own, over a part that a cache can hold.
    pub fn part_transposed_columns(&mut self) {
        let (last, Some(dim)) = (self.kept - 1, self.segment_dim) else { return };
        let is_transposed = |walk: &Walk| {
            let mut along = walk.indexed.iter().map(|&(_, stride)| stride).chain([walk.strides[self.kept]]);
            walk.strides[last].unsigned_abs() >= 64 && !walk.is_counter() && along.any(|stride| stride == walk.unit())
        };
        if self.extents[last] > 1 && self.operands[..self.reads].iter().any(is_transposed) {
            self.prepend_one(|_| 0);
            self.extents.swap(0, last + 1);
            self.operands.iter_mut().for_each(|walk| walk.strides.swap(0, last + 1));
            self.segment_dim = Some(dim + 1);
        }
    }

    /// If segments have too few columns to fill a vector, lets another dimension make the columns instead: one along
    /// which a read is dense, or else one whose rows are short enough to stay in a cache side by side.
    pub fn widen_columns(&mut self) {
        const FEW: usize = 4;
        const SHORT: usize = 2048;
        let (last, Some(dim)) = (self.kept - 1, self.segment_dim) else { return };
        let is_dense = |own: usize| {
            let of_elements = |walk: &&Walk| !walk.indexed.is_empty() || walk.strides[self.kept] != 0;
            self.operands[..self.reads].iter().filter(of_elements).any(|walk| walk.strides[own] == walk.unit())
        };
        let wider = (0..last).filter(|&own| own != dim && self.extents[own] >= 2 * FEW.max(self.extents[last]));
        let suits = |&own: &usize| match self.extents[last] < FEW {
            true => is_dense(own) || self.length() <= SHORT,
            false => is_dense(own) && !is_dense(last),
        };
        if let Some(best) = wider.filter(suits).max_by_key(|&own| is_dense(own)) {
            self.rotate(best..self.kept, 1);
            self.segment_dim = Some(dim - usize::from(best < dim));
        }
    }

    /// Moves the first `count` of these dimensions behind the others.
    pub(crate) fn rotate(&mut self, dims: Range<usize>, count: usize) {
        self.extents[dims.clone()].rotate_left(count);
        self.operands.iter_mut().for_each(|walk| walk.strides[dims.clone()].rotate_left(count));
    }

    /// If an array runs fastest along another of the first `rank` dimensions than their last, makes that one the second
    /// last, and gives its former place.
    pub(crate) fn gather_transposed(&mut self, rank: usize) -> Option<usize> {
        let last = rank - 1;
        let fastest = |walk: &Walk| {
            let moving = (0..=last).rev().filter(|&dim| walk.strides[dim] != 0 && !walk.is_counter());
            moving
                .min_by_key(|&dim| walk.strides[dim].unsigned_abs())
                .filter(|&dim| dim != last && walk.strides[last] != 0)
        };
        let dim = self.operands.iter().find_map(fastest)?;
        self.rotate(dim..last, 1);
        Some(dim)
    }
}
