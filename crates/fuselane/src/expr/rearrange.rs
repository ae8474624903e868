//! The methods of [`Expr`] that move elements. They mean what PyTorch's do, and cost no pass over memory.

use std::ops::{Bound, RangeBounds};

use fuselane_graph::Rearrangement::{self, *};

use super::Expr;
use crate::tape::{Entry, Tape};

fn rearrange(kind: Rearrangement, parameters: &[isize], operands: &[Expr]) -> Expr {
    Tape::append(|tape| {
        Entry::Rearrange(kind, parameters.into(), operands.iter().map(|&operand| tape.index_of(operand)).collect())
    })
}

fn slice_parameters(dim: isize, range: impl RangeBounds<isize>, step: isize) -> [isize; 4] {
    let after = |place: isize| if place == -1 { isize::MAX } else { place.saturating_add(1) };
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => after(before),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => after(last),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => isize::MAX,
    };
    [dim, start, end, step]
}

macro_rules! methods {
    ($($(#[$doc:meta])* $name:ident($($parameter:ident: $ty:ty),*) => $kind:ident $list:expr;)*) => {$(
        $(#[$doc])*
        #[must_use]
        pub fn $name(self, $($parameter: $ty),*) -> Self {
            rearrange($kind, $list, &[self])
        }
    )*};
}

/// Negative dimensions and positions count from the end.
impl Expr {
    methods! {
        /// Every `step`th element of a range along `dim`.
        slice(dim: isize, range: impl RangeBounds<isize>, step: isize) => Slice &slice_parameters(dim, range, step);
        /// The dimensions in this order.
        permute(order: &[isize]) => Permute order;
        /// With two dimensions swapped.
        transpose(dim: isize, other: isize) => Transpose &[dim, other];
        /// Without `dim`, if its size is 1.
        squeeze(dim: isize) => Squeeze &[dim];
        /// With a new dimension of size 1.
        unsqueeze(dim: isize) => Unsqueeze &[dim];
        /// Broadcast to these sizes; -1 keeps one.
        expand(sizes: &[isize]) => Expand sizes;
        /// The same elements in row-major order; one size may be -1.
        reshape(sizes: &[isize]) => Reshape sizes;
        /// Reversed along `dim`.
        flip(dim: isize) => Flip &[dim];
        /// Moved by `shift` along `dim`. What leaves at one end enters at the other.
        roll(shift: isize, dim: isize) => Roll &[dim, shift];
        /// This many copies along each dimension.
        repeat(counts: &[isize]) => Repeat counts;
        /// Each element less the one before it along `dim`.
        diff(dim: isize) => Diff &[dim];
    }

    /// `N` parts along `dim`, of one size but for the last ones.
    #[must_use]
    pub fn chunk<const N: usize>(self, dim: isize) -> [Self; N] {
        std::array::from_fn(|index| rearrange(Chunk, &[dim, N as isize, index as isize], &[self]))
    }

    /// Parts of these sizes along `dim`.
    #[must_use]
    pub fn split<const N: usize>(self, sizes: [u32; N], dim: isize) -> [Self; N] {
        let mut end = 0;
        sizes.map(|size| {
            end += size as isize;
            self.slice(dim, end - size as isize..end, 1)
        })
    }

    /// With `before` and `after` more elements of `value` along `dim`. A negative count crops.
    #[must_use]
    pub fn pad(self, dim: isize, before: isize, after: isize, value: impl Into<Expr>) -> Self {
        rearrange(Pad, &[dim, before, after], &[self, value.into()])
    }

    /// With `source` in the place of a [`slice`](Self::slice).
    #[must_use]
    pub fn slice_scatter(
        self,
        source: impl Into<Expr>,
        dim: isize,
        range: impl RangeBounds<isize>,
        step: isize,
    ) -> Self {
        rearrange(SliceScatter, &slice_parameters(dim, range, step), &[self, source.into()])
    }

    /// `parts` one after another along `dim`.
    pub fn cat(parts: &[Self], dim: isize) -> Self {
        rearrange(Cat, &[dim], parts)
    }

    /// `parts` of one shape along a new dimension.
    pub fn stack(parts: &[Self], dim: isize) -> Self {
        rearrange(Stack, &[dim], parts)
    }
}
