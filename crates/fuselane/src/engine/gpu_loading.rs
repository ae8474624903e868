//! Hands kernels to the driver's compiler late, so that all which are known by then can be compiled at once.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, OnceLock, Weak};

use fuselane_cuda::{Device, Function};

use super::threads::{Pool, share};
use crate::Result;

/// Roughly what the driver takes for a kernel.
const COMPILE_NANOS: f64 = 50e6;

thread_local! {
    static WAITING: RefCell<Vec<Weak<Module>>> = const { RefCell::new(Vec::new()) };
    static IS_REHEARSING: Cell<bool> = const { Cell::new(false) };
}

pub struct Module {
    device: &'static Device,
    ptx: String,
    entry: String,
    function: OnceLock<Function>,
}

impl Module {
    pub fn new(device: &'static Device, ptx: String, entry: String) -> Arc<Self> {
        let module = Arc::new(Self { device, ptx, entry, function: OnceLock::new() });
        WAITING.with_borrow_mut(|waiting| waiting.push(Arc::downgrade(&module)));
        module
    }

    #[inline]
    pub fn function(&self) -> Result<&Function> {
        if self.function.get().is_none() {
            load_waiting();
        }
        self.load()
    }

    #[inline]
    fn load(&self) -> Result<&Function> {
        if let Some(function) = self.function.get() {
            return Ok(function);
        }
        let function = self.device.load(&self.ptx, &self.entry)?;
        Ok(self.function.get_or_init(|| function))
    }
}

/// A kernel that fails is tried again when it is needed, and gives its error then.
#[cold]
fn load_waiting() {
    let modules: Vec<_> = WAITING.take().iter().filter_map(Weak::upgrade).collect();
    share(&Pool, modules.len(), COMPILE_NANOS * modules.len() as f64, &|range| {
        modules[range].iter().for_each(|module| drop(module.load()));
    });
}

/// Runs `work`, during which this thread's [`Program`](super::Program)s get ready and touch no array. Then their GPU
/// kernels are compiled on all cores.
pub fn rehearse<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_REHEARSING.set(self.0);
        }
    }
    let _restore = Restore(IS_REHEARSING.replace(true));
    let result = work();
    load_waiting();
    result
}

/// Whether this thread is within [`rehearse`].
#[inline]
pub fn is_rehearsing() -> bool {
    IS_REHEARSING.get()
}
