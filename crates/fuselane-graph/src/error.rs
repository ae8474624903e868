//! What can be wrong with an expression.

use crate::{DType, Number, Rearrangement};

/// Why an operation cannot be added to a graph.
#[allow(missing_docs)]
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operands do not broadcast.
    #[error("`{op}` cannot broadcast shapes {left:?} and {right:?} together")]
    Broadcast { op: &'static str, left: Vec<usize>, right: Vec<usize> },
    /// A value does not broadcast to the shape that is asked for.
    #[error("cannot fit a value of shape {from:?} into shape {to:?}")]
    Expand { from: Vec<usize>, to: Vec<usize> },
    /// The parts of a `cat` or `stack` do not fit together.
    #[error("cannot join shapes {left:?} and {right:?} along dimension {dim}")]
    Join { dim: usize, left: Vec<usize>, right: Vec<usize> },
    /// There is no dimension with this number.
    #[error("dimension {dim} is out of range for {rank} dimensions")]
    Dimension { dim: isize, rank: usize },
    /// A reduction names a dimension that does not exist.
    #[error("cannot reduce dimension {dim} of an array with {rank} dimensions")]
    ReducedDimension { dim: isize, rank: usize },
    /// A reduction names a dimension twice.
    #[error("dimension {0} is named twice")]
    RepeatedDimension(isize),
    /// A reduction without an identity has nothing to combine.
    #[error("`{0}` of no elements has no answer")]
    Empty(&'static str),
    /// The channels of a `group_norm` do not fall into its groups.
    #[error("{channels} channels do not make {groups} equal groups")]
    Groups { channels: usize, groups: isize },
    /// An index does not suit its array.
    #[error("an index of shape {index:?} does not fit an array of shape {shape:?} along dimension {dim}")]
    IndexShape { index: Vec<usize>, shape: Vec<usize>, dim: usize },
    /// An index is not of integers.
    #[error("an index must hold integers, not {0}")]
    IndexType(DType),
    /// There are indices, but nothing that they could name.
    #[error("every index is out of bounds for a dimension of size 0")]
    NothingToIndex,
    /// An optimizer's gradient or state has not the shape of its parameter.
    #[error("a {what} of shape {shape:?} does not fit its parameter, of shape {param:?}")]
    UpdateShape { what: &'static str, shape: Vec<usize>, param: Vec<usize> },
    /// An optimizer's arrays are not all floats, or all complex.
    #[error("an optimizer cannot use a {what} of {dtype} for a parameter of {param}")]
    UpdateType { what: &'static str, dtype: DType, param: DType },
    /// An optimizer's setting is out of its range.
    #[error("{name} must be {range}, not {value}")]
    Setting { name: String, value: f64, range: &'static str },
    /// A user's combiner cannot be used.
    #[error("the combiner of a reduction {0}")]
    Combiner(&'static str),
    /// A rearrangement does not suit its array.
    #[error("{kind:?} with {parameters:?} is not possible for shape {shape:?}")]
    Parameters { kind: Rearrangement, parameters: Vec<isize>, shape: Vec<usize> },
    /// The types of a `bitcast` differ in size.
    #[error("`bitcast` needs types of one size, not {from} and {to}")]
    Bitcast { from: DType, to: DType },
    /// The type lacks the operation.
    #[error("`{op}` is not defined for {dtype}")]
    Type { op: &'static str, dtype: DType },
    /// A number is outside the range of the integer array beside it.
    #[error("{number} does not fit in {dtype}")]
    Range { number: Number, dtype: DType },
    /// Integers are divided by the plain number 0, which PyTorch refuses.
    #[error("`{0}` of integers by zero")]
    ZeroDivisor(&'static str),
    /// The result would have more bytes than an address space.
    #[error("a result of shape {0:?} is too large")]
    TooLarge(Vec<usize>),
    /// The operation has a meaning that fuselane does not compute.
    #[error("{0} is not supported")]
    Unsupported(&'static str),
}
