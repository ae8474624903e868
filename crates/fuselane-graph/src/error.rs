//! What can be wrong with an expression.

use crate::{DType, Number};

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
    /// The type lacks the operation.
    #[error("`{op}` is not defined for {dtype}")]
    Type { op: &'static str, dtype: DType },
    /// A number is outside the range of the integer array beside it.
    #[error("{number} does not fit in {dtype}")]
    Range { number: Number, dtype: DType },
    /// The result would have more bytes than an address space.
    #[error("a result of shape {0:?} is too large")]
    TooLarge(Vec<usize>),
    /// The operation has a meaning that fuselane does not compute.
    #[error("{0} is not supported")]
    Unsupported(&'static str),
}
