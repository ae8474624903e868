//! PyTorch tensors, through DLPack's C exchange table.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::null_mut;

use dlpark::ffi::{DLDeviceType, DLPackExchangeAPI, DLTensor};
use fuselane::DType;
use fuselane::engine::Stream;
use fuselane_graph::Layout;
use pyo3::prelude::*;
use pyo3::types::{PyCFunction, PyCapsule};
use pyo3::{ffi, intern};

use super::{Header, Kind, Place};

const CPU: u32 = 1;
const CUDA: u32 = 2;
const PINNED: u32 = 3;

type AddressOf = unsafe extern "C" fn(*mut ffi::PyObject) -> usize;

pub struct Exchange {
    table: DLPackExchangeAPI,
    is_conj: NativeMethod,
    is_neg: NativeMethod,
    /// The function that torch.compile's own code calls. It must not be given a tensor whose storage refuses access.
    address: AddressOf,
    untyped_storage: NativeMethod,
    storage_start: NativeMethod,
}

/// A native method without arguments. Calling it directly takes a fraction of the time of looking it up.
#[derive(Clone, Copy)]
struct NativeMethod(ffi::PyCFunction);

impl NativeMethod {
    fn of(instance: &Bound<'_, PyAny>, name: &str) -> PyResult<Option<Self>> {
        let Ok(bound) = instance.getattr(name)?.cast_into::<PyCFunction>() else { return Ok(None) };
        // SAFETY: the object is a built-in function.
        let (flags, function) =
            unsafe { (ffi::PyCFunction_GetFlags(bound.as_ptr()), ffi::PyCFunction_GetFunction(bound.as_ptr())) };
        Ok(function.filter(|_| flags == ffi::METH_NOARGS).map(Self))
    }

    /// # Safety
    /// `instance` must be of the class that the method was found on.
    #[inline]
    unsafe fn call<'py>(self, instance: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        // SAFETY: a method without arguments takes its instance and null, and returns a new reference or null.
        unsafe { Bound::from_owned_ptr_or_err(instance.py(), (self.0)(instance.as_ptr(), null_mut())) }
    }
}

// SAFETY: the table is a constant of function pointers, and its link to older tables is never followed.
unsafe impl Send for Exchange {}
// SAFETY: as above.
unsafe impl Sync for Exchange {}

#[inline]
fn dtype_of(view: &DLTensor) -> Option<DType> {
    Some(match (view.dtype.code.0, view.dtype.bits) {
        (2, 32) => DType::Float32,
        (4, 16) => DType::BFloat16,
        (2, 16) => DType::Float16,
        (2, 64) => DType::Float64,
        (0, 32) => DType::Int32,
        (0, 64) => DType::Int64,
        (0, 8) => DType::Int8,
        (0, 16) => DType::Int16,
        (1, 8) => DType::UInt8,
        (1, 16) => DType::UInt16,
        (1, 32) => DType::UInt32,
        (1, 64) => DType::UInt64,
        (5, 32) => DType::Complex32,
        (5, 64) => DType::Complex64,
        (5, 128) => DType::Complex128,
        (6, 8) => DType::Bool,
        _ => return None,
    })
}

#[inline]
fn holds(storage: Range<usize>, address: usize, bytes: usize) -> bool {
    bytes == 0 || (storage.start != 0 && storage.start <= address && address.saturating_add(bytes) <= storage.end)
}

impl Exchange {
    /// `None` for a torch without the table.
    pub fn find(adapter: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let Ok(capsule) = adapter.getattr("EXCHANGE")?.cast_into::<PyCapsule>() else { return Ok(None) };
        let table = capsule.pointer_checked(Some(c"dlpack_exchange_api"))?.cast::<DLPackExchangeAPI>().as_ptr();
        // SAFETY: a capsule of this name holds a table, which starts with its version; version 1 has this layout.
        let table = unsafe { ((*table).header.version.major == 1).then(|| table.read()) };
        let is_complete = |table: &DLPackExchangeAPI| {
            table.dltensor_from_py_object_no_sync.is_some() && table.current_work_stream.is_some()
        };
        let (tensor, storage): (Bound<PyAny>, Bound<PyAny>) = adapter.getattr("SAMPLES")?.extract()?;
        let address: usize = adapter.getattr("ADDRESS_FUNCTION")?.extract()?;
        let method = |instance, name| NativeMethod::of(instance, name).ok().flatten();
        let complete = || {
            Some(Self {
                table: table.filter(is_complete)?,
                is_conj: method(&tensor, "is_conj")?,
                is_neg: method(&tensor, "is_neg")?,
                // SAFETY: torch publishes the address of a function of this type, or the number is 0.
                address: unsafe { std::mem::transmute::<usize, Option<AddressOf>>(address) }?,
                untyped_storage: method(&tensor, "untyped_storage")?,
                storage_start: method(&storage, "data_ptr")?,
            })
        };
        Ok(complete())
    }

    /// The addresses of the tensor's storage, if it has one that allows access.
    #[inline]
    unsafe fn storage(&self, tensor: &Bound<'_, PyAny>) -> Option<Range<usize>> {
        // SAFETY: the caller vouches for the tensor, whose method gives a storage.
        unsafe {
            let storage = self.untyped_storage.call(tensor).ok()?;
            let start = self.storage_start.call(&storage).ok()?.extract::<i64>().ok()? as usize;
            Some(start..start + storage.len().ok()?)
        }
    }

    /// The tensor's address, if its storage holds this many bytes from there.
    ///
    /// # Safety
    /// `tensor` must be a `torch.Tensor`.
    #[inline]
    pub unsafe fn backed_address(&self, tensor: &Bound<'_, PyAny>, bytes: usize) -> Option<usize> {
        // SAFETY: the caller vouches for the tensor, whose storage has allowed access by then.
        let (storage, address) = unsafe { (self.storage(tensor)?, self.address(tensor)) };
        holds(storage, address, bytes).then_some(address)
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
    /// `tensor` must be a `torch.Tensor` whose storage allows access.
    #[inline]
    pub unsafe fn address(&self, tensor: &Bound<'_, PyAny>) -> usize {
        // SAFETY: the caller vouches for the tensor.
        unsafe { (self.address)(tensor.as_ptr()) }
    }

    /// The tensor's address, whatever its storage holds, if it has this layout and is on this device.
    ///
    /// # Safety
    /// `tensor` must be a `torch.Tensor`.
    #[inline]
    pub unsafe fn address_if_like(
        &self,
        tensor: &Bound<'_, PyAny>,
        layout: &Layout,
        gpu: Option<u16>,
    ) -> Option<usize> {
        // SAFETY: the caller vouches for the type.
        let (view, own_gpu) = unsafe { self.view(tensor) }?;
        let matches = |(dim, (&size, &stride)): (usize, (&usize, &isize))| {
            // SAFETY: both arrays have an entry for each dimension, and the ranks are equal.
            let (own_size, own_stride) = unsafe { (*view.shape.add(dim), *view.strides.add(dim) as isize) };
            own_size as usize == size && (size < 2 || own_stride.wrapping_mul(layout.dtype.size() as isize) == stride)
        };
        let is_like = (dtype_of(&view), view.ndim as usize, own_gpu) == (Some(layout.dtype), layout.shape.len(), gpu)
            && layout.shape.iter().zip(&layout.strides).enumerate().all(matches);
        is_like.then_some(view.data as usize + view.byte_offset as usize)
    }

    /// Whether a negation or conjugation is pending, of which DLPack says nothing.
    ///
    /// # Safety
    /// `tensor` must be a `torch.Tensor`.
    #[inline]
    pub unsafe fn is_lazy(&self, tensor: &Bound<'_, PyAny>, dtype: DType) -> PyResult<bool> {
        // SAFETY: the caller vouches for the type.
        unsafe {
            Ok(self.is_neg.call(tensor)?.is_truthy()?
                || (dtype.part() != dtype && self.is_conj.call(tensor)?.is_truthy()?))
        }
    }

    /// # Safety
    /// `tensor` must be a `torch.Tensor`.
    #[inline(always)]
    pub unsafe fn inspect(
        &self,
        tensor: &Bound<'_, PyAny>,
        mut dimension: impl FnMut(usize, isize),
    ) -> PyResult<Option<Header>> {
        let py = tensor.py();
        // The storage comes first, since a view that fails, as of a sparse tensor, takes torch a whole backtrace.
        // SAFETY: the caller vouches for the type.
        let found = unsafe { self.storage(tensor).and_then(|storage| Some((storage, self.view(tensor)?))) };
        let Some((storage, (view, gpu))) = found else { return Ok(None) };
        let Some(dtype) = dtype_of(&view) else { return Ok(None) };
        // torch has no negative strides, so the last element is the highest.
        let (mut bytes, mut is_empty) = (dtype.size(), false);
        for dim in 0..view.ndim as usize {
            // SAFETY: from DLPack 1.2 on, both arrays have an entry for each dimension.
            let (size, stride) = unsafe { (*view.shape.add(dim), *view.strides.add(dim)) };
            let (size, stride) = (size as usize, (stride as usize).wrapping_mul(dtype.size()));
            dimension(size, stride as isize);
            bytes = bytes.saturating_add(size.saturating_sub(1).saturating_mul(stride));
            is_empty |= size == 0;
        }
        let address = view.data as usize + view.byte_offset as usize;

        // DLPack says nothing of a storage that was freed or never existed.
        // SAFETY: the caller vouches for the type.
        let is_plain = unsafe {
            !self.is_lazy(tensor, dtype)?
                && (is_empty || (holds(storage, address, bytes) && self.address(tensor) == address))
        };
        if !is_plain {
            return Ok(None);
        }
        let requires_grad = tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?;
        Ok(Some(Header { place: Place { kind: Kind::Torch, gpu }, address, dtype, requires_grad, is_read_only: false }))
    }

    #[inline]
    pub fn stream(&self, py: Python<'_>, gpu: u16) -> PyResult<Stream> {
        let mut stream = null_mut();
        // SAFETY: the function writes one handle, or sets a Python error.
        let status = self
            .table
            .current_work_stream
            .map(|current| unsafe { current(DLDeviceType(CUDA), gpu.into(), &raw mut stream) });
        if status == Some(0) { Ok(Stream(stream as usize)) } else { Err(PyErr::fetch(py)) }
    }
}
