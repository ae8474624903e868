//! `foreach`: while it runs, the steps of sealed calls wait in a queue, so that all can share launches.

use std::borrow::Borrow;
use std::cell::RefCell;
use std::rc::Rc;

use fuselane::engine::{Batch, Context, Program, Stream};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use crate::errors::from_engine;
use crate::host::{Library, Place, Threads};
use crate::step::{Addresses, LONG_NANOS, Plan, Scalars, scratch_allocator};
use crate::tree::Object;

pub struct Waiting {
    pub plan: Rc<Plan>,
    pub addresses: Addresses,
    pub scalars: Scalars,
    pub _arrays: Vec<Py<PyAny>>,
}

thread_local!(static QUEUE: RefCell<Option<Vec<Waiting>>> = const { RefCell::new(None) });

/// Whether this thread is in a `foreach`.
#[inline]
pub fn is_open() -> bool {
    QUEUE.with_borrow(Option::is_some)
}

/// # Safety
/// The queue must be open, and the run as for [`Plan::run`], with all its arrays kept alive by it.
pub unsafe fn push(waiting: Waiting) {
    QUEUE.with_borrow_mut(|queue| queue.as_mut().expect("the queue is open").push(waiting));
}

/// Runs what is waiting. This must come before anything else reads or writes an array.
#[inline]
pub fn drain(py: Python<'_>) -> PyResult<()> {
    let Some(mut waiting) = QUEUE.with_borrow_mut(|queue| queue.as_mut().map(std::mem::take)) else { return Ok(()) };
    // The libraries of one device may share memory, so its runs keep their order.
    waiting.sort_by_key(|run| run.plan.place.gpu);
    for runs in waiting.chunk_by(|a, b| a.plan.place == b.plan.place) {
        let mut batch = Batch::new(runs.len(), false);
        runs.iter()
            .try_for_each(|run| batch.push(&run.plan.program, run.addresses.iter().copied(), &run.scalars))
            .map_err(from_engine)?;
        // SAFETY: whoever queued the runs has vouched for them.
        unsafe { run_batch(py, runs[0].plan.place, &mut batch)? };
    }
    Ok(())
}

/// # Safety
/// As for [`Batch::run`], with arrays on `place`.
pub unsafe fn run_batch(
    py: Python<'_>,
    place: Place,
    batch: &mut Batch<impl Borrow<Program> + Send + Sync>,
) -> PyResult<()> {
    let (library, bytes) = (Library::get(py, place.kind)?, batch.scratch_bytes());
    let memory = (bytes > 0).then(|| scratch_allocator(py, library, place, bytes)?.allocate(py)).transpose()?;
    let stream = place.gpu.map_or(Ok(Stream::default()), |gpu| library.stream(py, gpu))?;
    let (threads, scratch, is_long) =
        (Threads::of_host(py)?, memory.as_ref().map(|&(_, address)| address), batch.nanos() >= LONG_NANOS);
    // SAFETY: the caller vouches for the arrays. The libraries free GPU memory in the order of this stream.
    let mut run = || unsafe { batch.run(&Context { executor: &threads, stream, scratch }) };
    if is_long { py.detach(run) } else { run() }.map_err(from_engine)
}

/// The result of `function` for each pair of arguments and keywords. If a call fails, what is waiting is dropped.
#[pyfunction]
pub fn for_each<'py>(
    function: &Object<'py>,
    calls: Vec<(Bound<'py, PyTuple>, Option<Bound<'py, PyDict>>)>,
) -> PyResult<Bound<'py, PyList>> {
    let py = function.py();
    drain(py)?;
    let outer = QUEUE.replace(Some(Vec::new()));
    let results = calls
        .iter()
        .map(|(arguments, keywords)| function.call(arguments, keywords.as_ref()))
        .collect::<PyResult<Vec<_>>>();
    let results = results.and_then(|results| drain(py).map(|()| results));
    drop(QUEUE.replace(outer));
    PyList::new(py, results?)
}
