//! Counts of the work done so far.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(crate) static TRACES: AtomicU64 = AtomicU64::new(0);
pub(crate) static COMPILES: AtomicU64 = AtomicU64::new(0);
pub(crate) static LAUNCHES: AtomicU64 = AtomicU64::new(0);

/// What this process has done so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stats {
    /// Runs of a user's function, to record it.
    pub traces: u64,
    /// Kernels compiled.
    pub compiles: u64,
    /// Kernels run.
    pub launches: u64,
}

/// The counts of traces, compiles and launches in this process.
pub fn stats() -> Stats {
    Stats { traces: TRACES.load(Relaxed), compiles: COMPILES.load(Relaxed), launches: LAUNCHES.load(Relaxed) }
}

/// Counts one run of a user's function in [`Stats::traces`].
pub fn count_trace() {
    TRACES.fetch_add(1, Relaxed);
}
