//! What to compute: typed array expressions with concrete shapes, and their split into kernels.
//!
//! ```
//! use fuselane_graph::{DType, Dialect, Graph, Number, Op, plan};
//!
//! let mut graph = Graph::default();
//! let rows = graph.input(DType::Int32, &[4, 1]);
//! let columns = graph.input(DType::Float16, &[3]);
//! let sum = graph.apply(Dialect::default(), Op::Add, &[rows.into(), columns.into()])?;
//! let half = graph.apply(Dialect::default(), Op::Mul, &[sum.into(), Number::Float(0.5).into()])?;
//! assert_eq!((graph[half].dtype, &graph[half].shape[..]), (DType::Float16, &[4, 3][..]));
//! assert_eq!(plan(&graph, &[sum, half]).len(), 1);
//! # Ok::<(), fuselane_graph::Error>(())
//! ```

mod dtype;
mod error;
mod graph;
mod layout;
mod op;
mod plan;
mod promotion;
mod typing;
mod view;

pub use dtype::{DType, Kind, Number};
pub use error::Error;
pub use graph::{Graph, Node, NodeId, Source};
pub use layout::{Layout, Shape, Strides, natural_strides};
pub use op::Op;
pub use plan::{Formula, PlannedKernel, Read, Step, plan};
pub use promotion::Dialect;
pub use typing::Operand;
pub use view::{Axis, View};
