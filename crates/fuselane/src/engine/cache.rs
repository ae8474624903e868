//! The kernel cache: a formula, a layout class and a back end give code.

use std::hash::Hash;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::Result;
use crate::stats::COMPILES;

pub struct KernelCache<Key, Code> {
    entries: Mutex<FxHashMap<Key, Arc<Code>>>,
    capacity: usize,
}

impl<Key: Clone + Eq + Hash, Code> KernelCache<Key, Code> {
    /// When `capacity` is reached, the kernels that no program holds are dropped.
    pub const fn new(capacity: usize) -> Self {
        Self { entries: Mutex::new(FxHashMap::with_hasher(FxBuildHasher)), capacity }
    }

    /// Compiles without the lock, so that no thread waits for another's kernel.
    pub fn get(&self, key: &Key, compile: impl FnOnce() -> Result<Code>) -> Result<Arc<Code>> {
        let entries = || self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(code) = entries().get(key) {
            return Ok(code.clone());
        }
        let code = Arc::new(compile()?);
        COMPILES.fetch_add(1, Relaxed);
        let mut entries = entries();
        if entries.len() >= self.capacity {
            entries.retain(|_, code| Arc::strong_count(code) > 1);
        }
        Ok(entries.entry(key.clone()).or_insert(code).clone())
    }
}
