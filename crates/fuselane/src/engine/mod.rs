//! The layer under [`fuse`](crate::fuse), for bindings that bring their own arrays, allocator and threads.
//!
//! A [`Program`] is a graph made ready for given strides; it runs on raw addresses.

mod batch;
mod buffer;
mod cache;
mod cpu;
mod faults;
mod gpu;
mod gpu_loading;
mod gpu_sorting;
mod gpu_table;
#[cfg(target_arch = "x86_64")]
mod interleave;
mod kernel;
mod memory;
mod overlap;
mod program;
mod report;
mod segments;
mod sorting;
mod staging;
mod tally;
mod threads;
#[cfg(target_arch = "x86_64")]
mod transpose;
mod update;

pub use batch::Batch;
pub use cpu::{LEAST_SHARED_NANOS, warm_up};
pub(crate) use faults::raise_gpu_faults;
pub use fuselane_cuda::Stream;
pub use gpu_loading::{is_rehearsing, rehearse};
pub use memory::overlaps;
pub use program::{Context, Placement, Program};
pub use report::KernelReport;
pub use threads::{Executor, Pool, set_num_threads};
pub use update::UpdateProgram;

pub use crate::stats::count_trace;
