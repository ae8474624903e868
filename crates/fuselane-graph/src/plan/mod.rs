//! Splits a graph into kernels, and pushes its rearrangements down to the reads and writes.
//!
//! Results of one size share a kernel, and so do reductions over the same rows. A value that two kernels need is
//! computed in both. A node gets a temporary array only if it cannot be computed where it is used, or if a CPU would
//! compute it very many times there.

mod affine;
mod listing;
mod piece;
mod planner;
mod repeats;
mod steps;
mod ties;
mod walk;

use std::fmt;

use crate::{Formula, Layout, NodeId, Shape};
pub use listing::list_segments;
pub use piece::{LONGEST_COLUMN, LONGEST_ROW};
pub use planner::{plan, plan_checks};

/// Beyond this many results, a kernel has too many streams for the caches to follow.
const MAX_RESULTS: usize = 16;

/// What an operand of a kernel is a part of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    /// An input, an output or a temporary, counted in that order.
    Array(usize),
    /// The whole numbers. Offset and strides count elements, and the index itself is the value.
    Counter,
}

/// A read or a result of a kernel.
#[derive(Clone, Debug)]
pub struct PlannedOperand {
    /// Where it lies.
    pub origin: Origin,
    /// The bytes from the start of that to the first element.
    pub offset: isize,
    /// Its shape is the piece's.
    pub layout: Layout,
    /// The sizes and strides of the further dimensions whose coordinates come from indices.
    pub indexed: Vec<(usize, isize)>,
}

/// Where a kernel's scalar comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Argument {
    /// The graph's scalar with this number.
    Given(usize),
    /// It is this word.
    Literal(u64),
    /// See [`Source::FaultRecord`](crate::Source::FaultRecord).
    FaultRecord,
}

/// What a [`Sorting`] computes; see [`Source`](crate::Source).
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SortingKind {
    Group,
    /// As `Group`, but only those of `size` segments that have elements get an offset. There is room for as many as
    /// there are keys, and their numbers lie between the offsets and the order. Only for a CPU, and for int32.
    List {
        size: usize,
    },
    Search,
    Tally(crate::Blocks),
}

/// Work on whole vectors, which are dense.
#[derive(Clone, Debug)]
pub struct Sorting {
    /// What it computes.
    pub kind: SortingKind,
    /// The keys, then any values: the array, the bytes into it, and the layout.
    pub sources: Vec<(usize, isize, Layout)>,
    /// The array of the result.
    pub target: usize,
}

/// A box of positions that one formula serves.
#[derive(Clone, Debug)]
pub struct PlannedPiece {
    /// What is computed.
    pub formula: Formula,
    /// The size of each dimension.
    pub extents: Shape,
    /// The dimensions from this one on are reduced.
    pub kept: usize,
    /// The dimension that counts segments. The last one then counts places in their order.
    pub segment_dim: Option<usize>,
    /// Neighbours in memory belong to one row.
    pub is_along: bool,
    /// The reads, then the results.
    pub operands: Vec<PlannedOperand>,
    /// How many operands are reads.
    pub reads: usize,
    /// Each [`Step::Scalar`](crate::Step::Scalar).
    pub scalars: Vec<Argument>,
    /// The costly nodes that it computes many times over.
    repeated: Vec<NodeId>,
}

/// Why a node is stored between two kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// See the message.
    OtherRows,
    /// See the message.
    LongRows,
    /// See the message.
    Rearrangement,
    /// See the message.
    Effect,
    /// See the message.
    Grouping,
    /// See the message.
    Gathered,
    /// See the message.
    Check,
    /// See the message.
    Early,
    /// See the message.
    Compared,
    /// See the message.
    Repeated,
    /// See the message.
    Transposed,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OtherRows => "it is a reduction over other elements than the rows of the kernel that uses it",
            Self::LongRows => "it is a reduction over rows that are too long to keep for a second pass",
            Self::Rearrangement => "the rearrangements around it do not come down to strides",
            Self::Grouping => "it says which elements each segment has",
            Self::Gathered => "an index reads its elements many times",
            Self::Check => "an index must be checked before an array is overwritten",
            Self::Early => "it is small, and many elements need it",
            Self::Repeated => "it is costly, and many elements need each of its own",
            Self::Compared => "a comparison with an extreme needs the same bits of it in every kernel",
            Self::Transposed => "its long rows are quicker to write as they lie, and to transpose after",
            Self::Effect => "its effect must happen once for each element",
        })
    }
}

/// One pass over memory.
#[derive(Clone, Debug)]
pub struct PlannedKernel {
    /// The shape of its largest value.
    pub shape: Shape,
    /// Most kernels have one piece; a concatenation makes more.
    pub pieces: Vec<PlannedPiece>,
    /// What it does, if it has no pieces.
    pub sorting: Option<Sorting>,
    /// The nodes that it stores for later kernels.
    pub stores: Vec<(NodeId, Reason)>,
}
