//! Memory that calls from Rust allocate for themselves.

use fuselane_cuda::{Device, Memory};

use crate::{Backend, Error, Result};

/// Bytes in the memory of a back end, which are not initialized.
#[derive(Debug)]
pub enum Storage {
    Host(Vec<u128>),
    /// It is freed in stream order, after the kernels that use it.
    Gpu(Memory),
}

impl Storage {
    pub fn new(backend: Backend, bytes: usize) -> Result<Self> {
        if let Backend::Cuda(ordinal) = backend {
            return Ok(Self::Gpu(Device::get(ordinal.into())?.allocate(bytes)?));
        }
        let mut memory = Vec::new();
        memory.try_reserve_exact(bytes.div_ceil(16)).map_err(|_| Error::OutOfMemory(bytes))?;
        Ok(Self::Host(memory))
    }

    /// `None` for no bytes.
    #[inline]
    pub fn scratch(backend: Backend, bytes: usize) -> Result<Option<Self>> {
        (bytes > 0).then(|| Self::new(backend, bytes)).transpose()
    }

    pub fn address(&self) -> usize {
        match self {
            Self::Host(memory) => memory.as_ptr() as usize,
            Self::Gpu(memory) => memory.address() as usize,
        }
    }
}
