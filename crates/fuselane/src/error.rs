//! The errors of the public API.

use crate::{Backend, DType};

/// The result of a fallible call.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed. A call that fails for its arguments has written nothing.
#[allow(missing_docs)]
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Shapes or types do not suit an operation.
    #[error(transparent)]
    Expression(#[from] fuselane_graph::Error),
    /// The GPU or its driver failed, or is missing.
    #[error(transparent)]
    Cuda(#[from] fuselane_cuda::Error),
    /// The x86 compiler failed, or the processor lacks the instruction set.
    #[error(transparent)]
    X86(#[from] fuselane_x86::Error),
    /// The arrays of one call lie in different memories.
    #[error("the arrays are on different devices, {0} and {1}; move them to one")]
    Devices(Backend, Backend),
    /// A call has too many or too few arguments or results.
    #[error("the function has {expected} {what}, but the call has {found}")]
    Count { what: &'static str, expected: usize, found: usize },
    /// A result's type is not that of the array that should take it.
    #[error("result {place} is {found}, but the array for it holds {expected}; cast it with `Expr::cast`")]
    ResultType { place: usize, expected: DType, found: DType },
    /// A result's rank is not that of the array that should take it.
    #[error("a result of shape {shape:?} does not fit an array of {rank} dimensions")]
    ResultRank { shape: Vec<usize>, rank: usize },
    /// Slices that must have one length do not.
    #[error("the lengths {0} and {1} should be equal")]
    Lengths(usize, usize),
    /// Several elements of an output are one place in memory.
    #[error("cannot write to an array whose elements share memory, such as a broadcast view")]
    SharedElements,
    /// A GPU array's address or strides are not multiples of its element size.
    #[error("a GPU array must be aligned to its element size; copy it first")]
    Misaligned,
    /// An index, an offset or a class is out of bounds. On a GPU, this comes from an earlier call.
    #[error("{0}")]
    Index(String),
    /// An index that should be sorted is not, or offsets decrease or leave out elements. On a GPU, this comes from an earlier call.
    #[error("{0}")]
    Order(String),
    /// A kernel is past a limit.
    #[error("a kernel would need {found} {what}, and the limit is {limit}")]
    Limit { what: &'static str, found: usize, limit: usize },
    /// Memory for a result could not be had.
    #[error("cannot allocate {0} bytes")]
    OutOfMemory(usize),
    /// An [`Expr`](crate::Expr) was used outside the closure that it was made in.
    #[error("an expression was used outside the closure that made it")]
    StrayExpression,
    /// A name is not that of a CPU back end.
    #[error("`{0}` is not a CPU back end; FUSELANE_CPU takes avx512, avx2 or portable")]
    UnknownBackend(String),
}

impl Error {
    pub(crate) fn check_limit(what: &'static str, found: usize, limit: usize) -> Result<()> {
        if found <= limit { Ok(()) } else { Err(Self::Limit { what, found, limit }) }
    }
}
