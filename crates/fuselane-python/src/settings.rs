//! Process-wide settings and reports.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fuselane::Backend;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::from_engine;

const HOST_BACKENDS: [Backend; 5] =
    [Backend::Avx512, Backend::Avx2, Backend::Portable, Backend::SimulatedGpu(75), Backend::SimulatedGpu(90)];
/// A place in `HOST_BACKENDS`, or past its end for the default.
static CHOSEN: AtomicUsize = AtomicUsize::new(usize::MAX);

/// What runs kernels on arrays in host memory.
#[inline]
pub fn host_backend() -> PyResult<Backend> {
    HOST_BACKENDS.get(CHOSEN.load(Relaxed)).map_or_else(|| Backend::cpu().map_err(from_engine), |&chosen| Ok(chosen))
}

/// Switches the back end for host arrays, so that one process can test them all. `None` restores the default.
#[pyfunction]
pub fn use_backend(name: Option<&str>) -> PyResult<()> {
    let place = HOST_BACKENDS.iter().position(|backend| Some(&*backend.to_string()) == name);
    match (name, place) {
        (Some(name), None) => {
            return Err(PyValueError::new_err(format!("there is no back end called {name:?}")));
        }
        (_, Some(place)) => HOST_BACKENDS[place].check().map_err(from_engine)?,
        _ => {}
    }
    CHOSEN.store(place.unwrap_or(usize::MAX), Relaxed);
    Ok(())
}

type Found = (String, bool, String);

/// The CPU back end in use, the thread count, and each back end's name, availability and description.
#[pyfunction]
pub fn backends(py: Python<'_>) -> PyResult<(String, usize, Vec<Found>)> {
    let found = |name: String, outcome: fuselane::Result<String>| match outcome {
        Ok(description) => (name, true, description),
        Err(error) => (name, false, error.to_string()),
    };
    let mut all = Backend::CPUS.map(|cpu| found(cpu.to_string(), cpu.check().map(|()| String::new()))).to_vec();
    match Backend::gpus() {
        Ok(gpus) => all.extend(gpus.into_iter().map(|(gpu, name)| found(gpu.to_string(), name))),
        Err(error) => all.push(found("cuda".into(), Err(error))),
    }
    let threads = fuselane::engine::Executor::threads(&crate::host::Threads::of_host(py)?);
    Ok((host_backend()?.to_string(), threads, all))
}

/// The counts of traces, compiles and launches.
#[pyfunction]
pub fn stats() -> (u64, u64, u64) {
    let fuselane::Stats { traces, compiles, launches } = fuselane::stats();
    (traces, compiles, launches)
}

/// Sets the number of CPU threads. The default is torch's count if torch is loaded, or else the cores allowed.
#[pyfunction]
pub fn set_num_threads(threads: i64) -> PyResult<()> {
    const MOST: i64 = 4096;
    let valid = usize::try_from(threads).ok().and_then(NonZeroUsize::new).filter(|_| threads <= MOST);
    let refusal = || PyValueError::new_err(format!("the number of threads must be from 1 to {MOST}, not {threads}"));
    fuselane::set_num_threads(valid.ok_or_else(refusal)?);
    Ok(())
}

/// Waits for GPU work, and raises any error that it met.
#[pyfunction]
pub fn synchronize(py: Python<'_>) -> PyResult<()> {
    py.detach(fuselane::synchronize).map_err(from_engine)
}

/// Notes that this process is a child of `fork`.
#[pyfunction]
pub fn forked() {
    crate::host::Threads::leave_openmp();
}

/// Builds the compiler's tables, so that the first call does not have to.
#[pyfunction]
pub fn warm_up() {
    fuselane::engine::warm_up();
}
