//! Turns array code into single fused kernels, at run time, for CPU vector units and NVIDIA GPUs.
//!
//! [`fuse`] records a closure once. Each call then makes one pass over its arrays, with a kernel that is compiled
//! for their types and kept.
//!
//! ```
//! let swiglu = fuselane::fuse(|[a, b]| a.silu() * b);
//!
//! let (a, b) = (vec![0.0_f32, 100.0], vec![5.0_f32, 2.0]);
//! let y: Vec<f32> = swiglu.call((&a, &b))?;
//! assert_eq!(y, [0.0, 200.0]);
//! # Ok::<(), fuselane::Error>(())
//! ```
//!
//! Arguments may be slices, [`ndarray`] arrays and views of any strides, [`DeviceBuffer`]s and plain numbers. They
//! broadcast and promote as in PyTorch.
//!
//! ```
//! use ndarray::{Array2, array};
//!
//! let shift = fuselane::fuse(|[x, bias, gain]| ((x + bias) * gain).relu());
//! let x = array![[1.0_f32, 2.0], [3.0, 4.0]];
//! let y: Array2<f32> = shift.call((x.t(), &[-2.0_f32, 0.0], 10.0))?;
//! assert_eq!(y, array![[0.0, 30.0], [0.0, 40.0]]);
//! # Ok::<(), fuselane::Error>(())
//! ```
//!
//! For one-off work on slices there are [`map`], [`reduce`] and their families.

mod arrays;
mod backend;
mod call;
mod device_buffer;
pub mod engine;
mod error;
mod expr;
mod function;
mod maps;
pub mod optim;
mod reduces;
mod replay;
mod segments;
mod stats;
mod storage;
mod tape;

pub use arrays::{Argument, Arguments, Element, Output, Outputs, Scalar, Target, Targets};
pub use backend::{Backend, synchronize};
pub use device_buffer::DeviceBuffer;
pub use engine::{KernelReport, set_num_threads};
pub use error::{Error, Result};
pub use expr::{By, Dims, Expr, Keep, Reduce, Results};
pub use function::{Function, fuse};
pub use fuselane_graph::DType;
pub use half::{bf16, f16};
pub use maps::*;
pub use ndarray;
pub use num_complex::Complex;
pub use reduces::*;
pub use segments::Segments;
pub use stats::{Stats, stats};

#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
#[doc = include_str!("../../../docs/rust.md")]
struct Manual;
