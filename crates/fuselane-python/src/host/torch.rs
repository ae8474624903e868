//! PyTorch tensors, through DLPack's C exchange table.

use std::mem::MaybeUninit;
use std::ptr::null_mut;

use dlpark::ffi::{DLDeviceType, DLPackExchangeAPI, DLTensor};
use fuselane::DType;
use fuselane::engine::Stream;
use fuselane_graph::Layout;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};

use super::{Kind, Memory, Place};

const CPU: u32 = 1;
const CUDA: u32 = 2;
const PINNED: u32 = 3;

pub struct Exchange {
    table: DLPackExchangeAPI,
    /// The globals of `torch.autograd.forward_ad`.
    forward_mode: Py<PyDict>,
}

// SAFETY: the table is a constant of function pointers, and its link to older tables is never followed.
unsafe impl Send for Exchange {}
// SAFETY: as above.
unsafe impl Sync for Exchange {}

impl Exchange {
    /// `None` for a torch without the table.
    pub fn find(adapter: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let Ok(capsule) = adapter.getattr("EXCHANGE")?.cast_into::<PyCapsule>() else { return Ok(None) };
        let table = capsule.pointer_checked(Some(c"dlpack_exchange_api"))?.cast::<DLPackExchangeAPI>().as_ptr();
        // SAFETY: a capsule of this name holds a table, which starts with its version; version 1 has this layout.
        let table = unsafe { ((*table).header.version.major == 1).then(|| table.read()) };
        let forward_mode = adapter.getattr("FORWARD_MODE")?.extract()?;
        let is_complete = |table: &DLPackExchangeAPI| table.dltensor_from_py_object_no_sync.is_some() && table.current_work_stream.is_some();
        Ok(table.filter(is_complete).map(|table| Self { table, forward_mode }))
    }

    /// A view of the tensor's fields, valid until Python code next runs, and its GPU.
    #[inline]
    unsafe fn view(&self, tensor: &Bound<'_, PyAny>) -> Option<(DLTensor, Option<u16>)> {
        let mut view = MaybeUninit::<DLTensor>::uninit();
        // SAFETY: the caller vouches for the type. The function fills the view if it returns 0.
        let view = unsafe {
            if self.table.dltensor_from_py_object_no_sync?(tensor.as_ptr().cast(), view.as_mut_ptr()) != 0 {
                // Sparse, meta and wrapped tensors have no memory to show.
                drop(PyErr::take(tensor.py()));
                return None;
            }
            view.assume_init()
        };
        match view.device.device_type.0 {
            CPU | PINNED => Some((view, None)),
            CUDA => Some((view, Some(view.device.device_id as u16))),
            _ => None,
        }
    }

    /// # Safety
    /// `tensor` must be a `torch.Tensor`.
    #[inline]
    pub unsafe fn fresh_address(&self, tensor: &Bound<'_, PyAny>, gpu: Option<u16>) -> Option<usize> {
        // SAFETY: the caller vouches for the type.
        let (view, _) = unsafe { self.view(tensor) }.filter(|&(_, found)| found == gpu)?;
        Some(view.data as usize + view.byte_offset as usize)
    }

    /// # Safety
    /// `tensor` must be a `torch.Tensor`.
    #[inline]
    pub unsafe fn read(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Option<Memory>> {
        let py = tensor.py();
        // SAFETY: the caller vouches for the type.
        let Some((view, gpu)) = (unsafe { self.view(tensor) }) else { return Ok(None) };
        let dtype = match (view.dtype.code.0, view.dtype.bits) {
            (2, 32) => DType::Float32,
            (4, 16) => DType::BFloat16,
            (2, 16) => DType::Float16,
            (2, 64) => DType::Float64,
            (0, 32) => DType::Int32,
            (0, 64) => DType::Int64,
            (6, 8) => DType::Bool,
            _ => return Ok(None),
        };
        let mut layout = Layout { dtype, shape: Default::default(), strides: Default::default() };
        for dim in 0..view.ndim as usize {
            // SAFETY: from DLPack 1.2 on, both arrays have an entry for each dimension.
            let (size, stride) = unsafe { (*view.shape.add(dim), *view.strides.add(dim)) };
            layout.shape.push(size as usize);
            layout.strides.push((stride as isize).wrapping_mul(dtype.size() as isize));
        }
        let address = view.data as usize + view.byte_offset as usize;

        // DLPack says nothing of a lazy negation, a tangent, or a storage that was freed or never existed.
        let level = self.forward_mode.bind(py).get_item(intern!(py, "_current_level"))?;
        if tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()? || level.map_or(Ok(-1), |level| level.extract::<i64>())? >= 0 {
            return Ok(None);
        }
        let bytes = layout.span().end as usize;
        if bytes > 0 && !is_backed(tensor, address, bytes).unwrap_or(false) {
            return Ok(None);
        }
        let requires_grad = tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?;
        Ok(Some(Memory { place: Place { kind: Kind::Torch, gpu }, address, layout, requires_grad, is_read_only: false }))
    }

    #[inline]
    pub fn stream(&self, py: Python<'_>, gpu: u16) -> PyResult<Stream> {
        let mut stream = null_mut();
        // SAFETY: the function writes one handle, or sets a Python error.
        let status = self.table.current_work_stream.map(|current| unsafe { current(DLDeviceType(CUDA), gpu.into(), &raw mut stream) });
        if status == Some(0) { Ok(Stream(stream as usize)) } else { Err(PyErr::fetch(py)) }
    }
}

#[inline]
fn is_backed(tensor: &Bound<'_, PyAny>, address: usize, bytes: usize) -> PyResult<bool> {
    let py = tensor.py();
    let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
    let start: usize = storage.call_method0(intern!(py, "data_ptr"))?.extract()?;
    let size: usize = storage.call_method0(intern!(py, "nbytes"))?.extract()?;
    Ok(start != 0 && start <= address && address + bytes <= start + size)
}
