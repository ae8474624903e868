//! How to compute a formula: the operations in IR primitives, and the schedules that walk over the arrays.
//!
//! A schedule looks at a [`Domain`] and sorts it into a small class. A formula and a class give a kernel, which
//! then serves every size and stride in that class.

pub mod cpu;
mod domain;
mod element;
mod evaluate;
mod fault;
pub mod gpu;
mod math;
mod operations;
mod reducers;
mod reduction;
mod segments;
mod stage;

pub use domain::{Domain, Walk};
pub use fault::FaultRecord;
pub use segments::Phase;
pub use stage::{Chunking, Cut, Stage};
