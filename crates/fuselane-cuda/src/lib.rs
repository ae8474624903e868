//! Runs kernels on NVIDIA GPUs: [`emit`] writes PTX, and [`Device`] hands it to the driver.
//!
//! The driver is loaded at run time. Building and linking need no part of CUDA.

mod driver;
mod effects;
mod memory_access;
mod ptx;

pub use driver::{Device, Error, Function, MAILBOX_BYTES, Memory, Stream, device_count};
pub use ptx::{Architecture, MAX_ARGUMENT_WORDS, emit};
