//! What to compute: typed array expressions with concrete shapes, their gradients, and their split into kernels.
//!
//! ```
//! use fuselane_graph::{DType, Dialect, Graph, Number, Op};
//!
//! let mut graph = Graph::default();
//! let rows = graph.input(DType::Int32, &[4, 1]);
//! let columns = graph.input(DType::Float16, &[3]);
//! let sum = graph.apply(Dialect::default(), Op::Add, &[rows.into(), columns.into()])?;
//! let half = graph.apply(Dialect::default(), Op::Mul, &[sum.into(), Number::Float(0.5).into()])?;
//! assert_eq!((graph[half].dtype, &graph[half].shape[..]), (DType::Float16, &[4, 3][..]));
//! # Ok::<(), fuselane_graph::Error>(())
//! ```

mod aggregate;
mod backward;
mod composite;
mod derivative;
mod dtype;
mod error;
mod fault;
mod formula;
mod gather;
mod generate;
mod graph;
mod indexing;
mod layout;
mod matching;
mod normalization;
mod number;
mod op;
pub mod optimizer;
mod patch;
mod plan;
mod promotion;
mod rearrange;
mod reduce;
mod rows;
mod scatter;
mod segments;
mod tally;
mod term;
mod typing;
mod view;

pub use aggregate::{Aggregate, Over};
pub use dtype::{DType, Kind};
pub use error::Error;
pub use fault::Fault;
pub use formula::{Formula, Step, Timing};
pub use gather::Gather;
pub use generate::Distribution;
pub use graph::{Binding, Effect, Graph, Node, NodeId, Source};
pub use indexing::Indexing;
pub use layout::{Layout, Shape, Strides, natural_strides};
pub use number::Number;
pub use op::Op;
pub use plan::{
    Argument, LONGEST_COLUMN, LONGEST_ROW, Origin, PlannedKernel, PlannedOperand, PlannedPiece, Reason, Sorting,
    SortingKind, list_segments, plan, plan_checks,
};
pub use promotion::Dialect;
pub use rearrange::{Rearrangement, inferred_shape};
pub use reduce::{Reducer, Reduction};
pub(crate) use segments::By;
pub use segments::{Grouping, Segments, counting_type};
pub use tally::Blocks;
pub use typing::Operand;
pub use view::{Axis, View};
