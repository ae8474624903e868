//! The schedule for vector CPUs.
//!
//! A kernel handles rows of neighbouring elements and nothing else. A [`Tiling`] cuts any domain into tiles of
//! that kind, and names the operands that must be copied to a small buffer to become so.

mod kernel;
mod tiling;

pub use kernel::{Class, VectorUnit, kernel, nanos_per_element, word};
pub use tiling::{Route, Tiling};
