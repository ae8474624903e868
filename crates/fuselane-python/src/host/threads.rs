//! Runs CPU kernels on torch's OpenMP threads when torch is loaded. They spin for milliseconds after each
//! operation, so a second pool would fight them for the cores.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use fuselane::engine::{Executor, Pool};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::{Kind, Library};

/// A child of `fork` has none of the threads that OpenMP would wait for.
static IS_FORKED: AtomicBool = AtomicBool::new(false);

type Region = unsafe extern "C" fn(*mut c_void);

#[derive(Clone, Copy)]
struct OpenMp {
    parallel: unsafe extern "C" fn(Region, *mut c_void, c_uint, c_uint),
    thread_number: unsafe extern "C" fn() -> c_int,
    team_size: unsafe extern "C" fn() -> c_int,
}

impl OpenMp {
    /// Finds the runtime among the dependencies of a library that is loaded already.
    fn within(path: &str) -> Option<Self> {
        // SAFETY: opening a loaded library runs no initialiser, and it is never closed. The types are those of GNU
        // OpenMP's interface, which LLVM's and Intel's runtimes have too.
        unsafe {
            let library = std::mem::ManuallyDrop::new(libloading::Library::new(path).ok()?);
            Some(Self {
                parallel: *library.get(b"GOMP_parallel\0").ok()?,
                thread_number: *library.get(b"omp_get_thread_num\0").ok()?,
                team_size: *library.get(b"omp_get_num_threads\0").ok()?,
            })
        }
    }
}

/// The default is fuselane's own pool.
#[derive(Clone, Copy, Default)]
pub struct Threads {
    torch_count: Option<usize>,
    openmp: Option<OpenMp>,
    /// torch would share this work too, so its threads are awake, and each has its part of the data in its cache.
    pub is_like_torch: bool,
}

impl Threads {
    pub fn of_host(py: Python<'_>) -> PyResult<Self> {
        static TORCH: PyOnceLock<(Option<OpenMp>, Py<PyAny>)> = PyOnceLock::new();
        let Some(torch) = Library::if_imported(py, Kind::Torch)? else { return Ok(Self::default()) };
        let adapter = torch.adapter.bind(py);
        let find = || {
            PyResult::Ok((
                OpenMp::within(&adapter.getattr("NATIVE_LIBRARY")?.extract::<String>()?),
                adapter.getattr("thread_count")?.unbind(),
            ))
        };
        let (openmp, thread_count) = TORCH.get_or_try_init(py, find)?;
        Ok(Self {
            torch_count: Some(thread_count.bind(py).call0()?.extract()?),
            openmp: openmp.filter(|_| !IS_FORKED.load(Relaxed)),
            is_like_torch: false,
        })
    }

    pub fn leave_openmp() {
        IS_FORKED.store(true, Relaxed);
    }
}

impl Executor for Threads {
    fn default_threads(&self) -> usize {
        self.torch_count.unwrap_or_else(|| Pool.default_threads())
    }

    fn grain(&self) -> f64 {
        match self.openmp {
            Some(_) if self.is_like_torch => fuselane::engine::LEAST_SHARED_NANOS / 2.0,
            Some(_) => 2.3e3,
            None => Pool.grain(),
        }
    }

    fn run(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        type Job<'a> = (OpenMp, usize, &'a (dyn Fn(usize) + Sync));
        unsafe extern "C" fn region(job: *mut c_void) {
            // SAFETY: `job` outlives the parallel region, inside which these queries are valid.
            unsafe {
                let (openmp, count, task) = *job.cast::<Job<'_>>();
                ((openmp.thread_number)() as usize..count).step_by((openmp.team_size)() as usize).for_each(task);
            }
        }
        let Some(openmp) = self.openmp else { return Pool.run(count, task) };
        let mut job: Job<'_> = (openmp, count, task);
        // A smaller team than torch's would make the runtime end the spare threads, and start them again for torch.
        let team = count.max(self.default_threads());
        // SAFETY: the call returns when every thread has left `region`.
        unsafe { (openmp.parallel)(region, (&raw mut job).cast(), team as c_uint, 0) };
    }
}
