//! The methods of [`Expr`] that take an index. One that is negative or too large is an [`Error::Index`](crate::Error).

use fuselane_graph::{Aggregate, Grouping, Indexing};

use super::Expr;
use crate::tape::{Entry, Tape};

/// Segments in the place of a reduction's dimensions: `x.sum(By::index(rows, 10))`.
///
/// They suit `sum`, `prod`, `mean`, `amin`, `amax`, `min`, `max`, `argmin`, `argmax`, `var`, `std`, `logsumexp`,
/// `softmax`, `log_softmax` and `reduce`, which then keep their operand's type. An empty segment gives 0, or 1 for a
/// product, and as its position the size of the dimension.
#[derive(Clone, Copy, Debug)]
pub struct By {
    pub(super) array: Expr,
    pub(super) dim: isize,
    pub(super) grouping: Grouping,
}

impl By {
    /// `size` segments along dimension 0. A vector lies along that; any other index broadcasts to the elements.
    pub fn index(index: Expr, size: usize) -> Self {
        Self { array: index, dim: 0, grouping: Grouping::Index { size, wraps: false, is_sorted: false } }
    }

    /// Segments along dimension 0 that start at `offsets`, whose last value ends the last one.
    pub fn offsets(offsets: Expr) -> Self {
        Self { array: offsets, dim: 0, grouping: Grouping::Offsets }
    }

    /// The [`Segments`](crate::Segments) that a call passes for this parameter, along dimension 0.
    pub fn segments(segments: Expr) -> Self {
        Self { array: segments, dim: 0, grouping: Grouping::Prepared { length: usize::MAX, is_sorted: false } }
    }

    /// The same segments along another dimension.
    #[must_use]
    pub fn along(self, dim: isize) -> Self {
        Self { dim, ..self }
    }
}

/// How [`Expr::scatter_reduce`] combines.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduce {
    Sum,
    Prod,
    Mean,
    Amax,
    Amin,
}

impl Expr {
    pub(crate) fn indexed(indexing: Indexing, dim: isize, operands: &[Self]) -> Self {
        Tape::append(|tape| Entry::Index(indexing, dim, operands.iter().map(|&expr| tape.index_of(expr)).collect()))
    }

    /// The slices along `dim` that `index` names. Its dimensions take the place of that one.
    #[must_use]
    pub fn take(self, dim: isize, index: Self) -> Self {
        self.take_at(dim, [index])
    }

    /// As [`take`](Self::take), with an index for each of the dimensions from `dim` on. These broadcast together.
    #[must_use]
    pub fn take_at<const N: usize>(self, dim: isize, indices: [Self; N]) -> Self {
        Self::indexed(Indexing::Take(false), dim, &[&indices[..], &[self]].concat())
    }

    /// The elements whose coordinates along `dim` are `index`, which has this rank and broadcasts in the others.
    #[must_use]
    pub fn gather(self, dim: isize, index: Self) -> Self {
        Self::indexed(Indexing::Gather(false), dim, &[index, self])
    }

    /// For each element, the value of its segment. With [`By::offsets`], use [`Segments`](crate::Segments) instead.
    #[must_use]
    pub fn spread(self, by: By) -> Self {
        let grouping = if by.grouping == Grouping::Offsets { By::segments(by.array).grouping } else { by.grouping };
        Self::indexed(Indexing::Spread(grouping, 0), by.dim, &[by.array, self])
    }

    /// A copy, with `value` at the coordinates `index` along `dim`.
    #[must_use]
    pub fn scatter(self, dim: isize, index: Self, value: impl Into<Expr>) -> Self {
        Self::indexed(Indexing::Fill(By::index(index, 0).grouping), dim, &[index, value.into(), self])
    }

    /// A copy, with each element of `source` added at the coordinate `index` along `dim`. The index is as for
    /// [`By::index`], so a vector makes this PyTorch's `index_add`.
    #[must_use]
    pub fn scatter_add(self, dim: isize, index: Self, source: Self) -> Self {
        self.scatter_reduce(dim, index, source, Reduce::Sum, true)
    }

    /// As [`scatter_add`](Self::scatter_add), for any way to combine. Unless it `includes_self`, an element of `self`
    /// stays only where the index names nothing.
    #[must_use]
    pub fn scatter_reduce(self, dim: isize, index: Self, source: Self, reduce: Reduce, includes_self: bool) -> Self {
        let aggregate =
            [Aggregate::Sum, Aggregate::Prod, Aggregate::Mean, Aggregate::Amax, Aggregate::Amin][reduce as usize];
        let indexing = Indexing::ReduceInto(By::index(index, 0).grouping, aggregate, includes_self);
        Self::indexed(indexing, dim, &[index, source, self])
    }
}
