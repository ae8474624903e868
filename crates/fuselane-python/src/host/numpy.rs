//! NumPy arrays, through NumPy's C interface.

use std::ptr::null_mut;

use fuselane::DType;
use fuselane_graph::Layout;
use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyType;

use super::{Header, Kind, Place};

/// Types that other packages add are numbered from here.
const FIRST_USER_TYPE: i32 = 256;

/// # Safety
/// `array` must be an `ndarray`.
#[inline(always)]
pub unsafe fn inspect(array: &Bound<'_, PyAny>, mut dimension: impl FnMut(usize, isize)) -> PyResult<Option<Header>> {
    // SAFETY: the caller vouches for the type, so the object has NumPy's fields.
    let (array, fields) = unsafe {
        let array = array.cast_unchecked::<PyUntypedArray>();
        (array, &*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr()))
    };
    let descriptor = array.dtype();
    let dtype = match (descriptor.kind(), descriptor.itemsize()) {
        _ if descriptor.is_native_byteorder() == Some(false) => return Ok(None),
        _ if descriptor.num() >= FIRST_USER_TYPE => {
            match descriptor.typeobj().getattr(intern!(array.py(), "__name__"))?.eq("bfloat16")? {
                true => DType::BFloat16,
                false => return Ok(None),
            }
        }
        (b'f', 4) => DType::Float32,
        (b'f', 8) => DType::Float64,
        (b'f', 2) => DType::Float16,
        (b'i', 4) => DType::Int32,
        (b'i', 8) => DType::Int64,
        (b'i', 1) => DType::Int8,
        (b'i', 2) => DType::Int16,
        (b'u', 1) => DType::UInt8,
        (b'u', 2) => DType::UInt16,
        (b'u', 4) => DType::UInt32,
        (b'u', 8) => DType::UInt64,
        (b'c', 8) => DType::Complex64,
        (b'c', 16) => DType::Complex128,
        (b'b', 1) => DType::Bool,
        _ => return Ok(None),
    };
    array.shape().iter().zip(array.strides()).for_each(|(&size, &stride)| dimension(size, stride));
    Ok(Some(Header {
        place: Place { kind: Kind::NumPy, gpu: None },
        address: fields.data as usize,
        dtype,
        requires_grad: false,
        is_read_only: fields.flags & NPY_ARRAY_WRITEABLE == 0,
    }))
}

/// A fresh array and its address. `layout` has no gaps, and `dtype` is its type.
#[inline]
pub fn allocate<'py>(dtype: &Bound<'py, PyArrayDescr>, layout: &Layout) -> PyResult<(Bound<'py, PyAny>, usize)> {
    let py = dtype.py();
    // SAFETY: the shape and strides have one entry for each dimension, and NumPy only reads them. The call takes over
    // a reference to the dtype, and returns a new array or null.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            dtype.clone().into_dtype_ptr(),
            layout.shape.len() as i32,
            layout.shape.as_ptr().cast_mut().cast(),
            layout.strides.as_ptr().cast_mut(),
            null_mut(),
            0,
            null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        let address = (*npyffi::_PyArray_GET_ITEM_DATA(array.as_ptr().cast())).data as usize;
        Ok((array, address))
    }
}

/// All of an array but its address.
pub struct Guard {
    ty: Py<PyType>,
    dtype: Py<PyArrayDescr>,
    dimensions: Vec<(usize, isize)>,
    writable: i32,
}

impl Guard {
    pub fn new(array: &Bound<'_, PyUntypedArray>) -> Self {
        let dimensions = array.shape().iter().copied().zip(array.strides().iter().copied()).collect();
        // SAFETY: an array has NumPy's fields.
        let writable = unsafe { (*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).flags } & NPY_ARRAY_WRITEABLE;
        Self { ty: array.get_type().unbind(), dtype: array.dtype().unbind(), dimensions, writable }
    }

    /// The address of `object`, if it is such an array.
    #[inline]
    pub fn address_of(&self, object: &Bound<'_, PyAny>) -> Option<usize> {
        if object.get_type_ptr().cast() != self.ty.as_ptr() {
            return None;
        }
        // SAFETY: the object is an array, so it has NumPy's fields, with a size and a stride for each dimension.
        unsafe {
            let fields = &*npyffi::_PyArray_GET_ITEM_DATA(object.as_ptr().cast());
            let agrees = |(dim, &expected): (usize, &(usize, isize))| {
                (*fields.dimensions.add(dim) as usize, *fields.strides.add(dim)) == expected
            };
            let is_same = fields.descr.cast() == self.dtype.as_ptr()
                && fields.flags & NPY_ARRAY_WRITEABLE == self.writable
                && fields.nd as usize == self.dimensions.len()
                && self.dimensions.iter().enumerate().all(agrees);
            is_same.then_some(fields.data as usize)
        }
    }
}
