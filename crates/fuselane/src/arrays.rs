//! The Rust types that calls take and return. The traits are sealed, because kernels trust what they report.

use fuselane_graph::{DType, Layout, Number};
use half::{bf16, f16};
use ndarray::{Array, ArrayBase, ArrayView, ArrayViewMut, Data, DataMut, Dimension, RawData, ShapeBuilder};
use num_complex::Complex;

use crate::{Backend, Error, Result};

pub(crate) mod sealed {
    use super::{Backend, DType, Layout, Number, Result};

    /// An array, borrowed for a moment.
    pub struct Described<'a> {
        pub dtype: DType,
        pub shape: &'a [usize],
        /// In elements; none for row-major order.
        pub strides: Option<&'a [isize]>,
        pub address: usize,
        pub gpu: Option<u16>,
    }

    /// What receives a call's arguments and targets, one by one.
    pub trait Visitor {
        fn array(&mut self, array: Described<'_>);
        fn number(&mut self, number: Number);
        /// The last array holds prepared segments of this many elements.
        fn segments(&mut self, length: usize);
    }

    pub trait Element {}

    pub trait Read {
        fn visit(&self, visitor: &mut impl Visitor);
    }

    pub trait Write {
        fn visit(&mut self, visitor: &mut impl Visitor);
    }

    pub trait Allocate: Sized {
        /// The memory, before it is written.
        type Reserved;
        /// Visits the type of each array, and whether its dimensions may come in any order.
        fn each(visit: &mut impl FnMut(DType, bool));
        /// Takes a layout for each array, and gives its address to `place`.
        fn reserve(layouts: &[Layout], backend: Backend, place: &mut impl FnMut(usize)) -> Result<Self::Reserved>;
        /// # Safety
        /// Every element must have been written.
        unsafe fn finish(reserved: Self::Reserved, layouts: &[Layout]) -> Self;
    }
}

use sealed::{Allocate, Described, Read, Visitor, Write};

/// A type that arrays hold.
pub trait Element: Copy + Send + Sync + 'static + sealed::Element {
    /// Its name at run time.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($ty:ty => $dtype:ident),*) => {$(
        impl sealed::Element for $ty {}
        impl Element for $ty {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(
    bool => Bool, i8 => Int8, i16 => Int16, i32 => Int32, i64 => Int64, u8 => UInt8, u16 => UInt16, u32 => UInt32,
    u64 => UInt64, f16 => Float16, bf16 => BFloat16, f32 => Float32, f64 => Float64,
    Complex<f16> => Complex32, Complex<f32> => Complex64, Complex<f64> => Complex128
);

/// A plain number: any [`Element`] but `Complex<f16>`.
pub trait Scalar: Element {
    #[doc(hidden)]
    fn number(self) -> Number;
}

/// One input: a borrowed slice, `Vec`, array, `ndarray` array or [`DeviceBuffer`](crate::DeviceBuffer), an `ndarray`
/// view, or a number.
pub trait Argument: Read {}
/// The inputs of a call: a tuple of up to eight [`Argument`]s, or one alone.
pub trait Arguments: Read {}
/// An array to write to: a mutably borrowed slice, `Vec`, array, `ndarray` array or
/// [`DeviceBuffer`](crate::DeviceBuffer), or a mutable `ndarray` view.
pub trait Target: Write {}
/// The arrays that a call writes to: a tuple of up to eight [`Target`]s, or one alone.
pub trait Targets: Write {}
/// A fresh result: a `Vec` in row-major order, an `ndarray` array, or a [`DeviceBuffer`](crate::DeviceBuffer).
pub trait Output: Allocate {}
/// The fresh results of a call: a tuple of up to eight [`Output`]s, or one alone.
pub trait Outputs: Allocate {}

impl<T: Argument> Arguments for T {}
impl<T: Target> Targets for T {}
impl<T: Output> Outputs for T {}

#[inline]
fn visit_slice<T: Element>(first: *const T, length: usize, visitor: &mut impl Visitor) {
    visitor.array(Described { dtype: T::DTYPE, shape: &[length], strides: None, address: first as usize, gpu: None });
}

#[inline]
fn visit_ndarray<S: RawData<Elem: Element>, D: Dimension>(
    array: &ArrayBase<S, D>,
    first: usize,
    visitor: &mut impl Visitor,
) {
    let (shape, strides) = (array.shape(), Some(array.strides()));
    visitor.array(Described { dtype: S::Elem::DTYPE, shape, strides, address: first, gpu: None });
}

macro_rules! implement {
    (read [$($generics:tt)*] $ty:ty: |$this:ident, $visitor:ident| $body:expr) => {
        impl<$($generics)*> Argument for $ty {}
        impl<$($generics)*> Read for $ty {
            #[inline]
            fn visit(&$this, $visitor: &mut impl Visitor) {
                $body
            }
        }
    };
    (write [$($generics:tt)*] $ty:ty: |$this:ident, $visitor:ident| $body:expr) => {
        impl<$($generics)*> Target for $ty {}
        impl<$($generics)*> Write for $ty {
            #[inline]
            fn visit(&mut $this, $visitor: &mut impl Visitor) {
                $body
            }
        }
    };
    (slice [$($generics:tt)*] $ty:ty) => {
        implement!(read [$($generics)*] &$ty: |self, visitor| visit_slice(self.as_ptr(), self.len(), visitor));
        implement!(write [$($generics)*] &mut $ty: |self, visitor| visit_slice(self.as_mut_ptr(), self.len(), visitor));
    };
    (numbers $($ty:ty),*: |$value:ident| $number:expr) => {$(
        impl Scalar for $ty {
            #[inline]
            #[allow(clippy::useless_conversion)]
            fn number(self) -> Number {
                let $value = self;
                $number
            }
        }
        implement!(read [] $ty: |self, visitor| visitor.number(self.number()));
    )*};
}
pub(crate) use implement;

implement!(slice [T: Element] [T]);
implement!(slice [T: Element] Vec<T>);
implement!(slice [T: Element, const N: usize] [T; N]);
implement!(numbers bool: |value| Number::Bool(value));
implement!(numbers i8, i16, i32, i64: |value| Number::Int(value.into()));
implement!(numbers u8, u16, u32, u64: |value| Number::UInt(value.into()));
implement!(numbers f16, bf16, f32, f64: |value| Number::Float(value.into()));
implement!(numbers Complex<f32>, Complex<f64>: |value| Number::Complex(value.re.into(), value.im.into()));
implement!(read [S: Data<Elem: Element>, D: Dimension] &ArrayBase<S, D>: |self, visitor| {
    visit_ndarray(self, self.as_ptr() as usize, visitor)
});
implement!(read [T: Element, D: Dimension] ArrayView<'_, T, D>: |self, visitor| Read::visit(&self, visitor));
implement!(write [S: DataMut<Elem: Element>, D: Dimension] &mut ArrayBase<S, D>: |self, visitor| {
    // This unshares a shared array, which may change its strides, so it comes first.
    let first = self.as_mut_ptr() as usize;
    visit_ndarray(self, first, visitor)
});
implement!(write [T: Element, D: Dimension] ArrayViewMut<'_, T, D>: |self, visitor| Write::visit(&mut &mut *self, visitor));

impl<T: Element> Output for Vec<T> {}
impl<T: Element> Allocate for Vec<T> {
    type Reserved = Self;

    fn each(visit: &mut impl FnMut(DType, bool)) {
        visit(T::DTYPE, false);
    }

    #[inline]
    fn reserve(layouts: &[Layout], backend: Backend, place: &mut impl FnMut(usize)) -> Result<Self> {
        if let Backend::Cuda(_) = backend {
            return Err(Error::Devices(backend, Backend::cpu()?));
        }
        let mut elements = Self::new();
        elements.try_reserve_exact(layouts[0].count()).map_err(|_| Error::OutOfMemory(layouts[0].bytes()))?;
        place(elements.as_mut_ptr() as usize);
        Ok(elements)
    }

    #[inline]
    unsafe fn finish(mut elements: Self, layouts: &[Layout]) -> Self {
        // SAFETY: `reserve` made room for this many, and the caller has written them.
        unsafe { elements.set_len(layouts[0].count()) };
        elements
    }
}

impl<T: Element, D: Dimension> Output for Array<T, D> {}
impl<T: Element, D: Dimension> Allocate for Array<T, D> {
    type Reserved = Vec<T>;

    fn each(visit: &mut impl FnMut(DType, bool)) {
        visit(T::DTYPE, true);
    }

    fn reserve(layouts: &[Layout], backend: Backend, place: &mut impl FnMut(usize)) -> Result<Vec<T>> {
        match D::NDIM {
            Some(rank) if rank != layouts[0].shape.len() => {
                Err(Error::ResultRank { shape: layouts[0].shape.to_vec(), rank })
            }
            _ => <Vec<T> as Allocate>::reserve(layouts, backend, place),
        }
    }

    unsafe fn finish(elements: Vec<T>, layouts: &[Layout]) -> Self {
        let Layout { shape, strides, .. } = &layouts[0];
        let (mut dims, mut steps) = (D::zeros(shape.len()), D::zeros(shape.len()));
        for dim in 0..shape.len() {
            dims[dim] = shape[dim];
            steps[dim] = if shape.contains(&0) { 0 } else { strides[dim] as usize / size_of::<T>() };
        }
        // SAFETY: the caller has written every element, and a fresh layout covers its memory without gaps.
        unsafe { Self::from_shape_vec_unchecked(dims.strides(steps), Allocate::finish(elements, layouts)) }
    }
}

impl Arguments for () {}
impl Read for () {
    fn visit(&self, _: &mut impl Visitor) {}
}

macro_rules! tuples {
    ($(($($T:ident $k:tt),*))*) => {$(
        impl<$($T: Argument),*> Arguments for ($($T,)*) {}
        impl<$($T: Argument),*> Read for ($($T,)*) {
            #[inline]
            fn visit(&self, visitor: &mut impl Visitor) {
                $(self.$k.visit(visitor);)*
            }
        }

        impl<$($T: Target),*> Targets for ($($T,)*) {}
        impl<$($T: Target),*> Write for ($($T,)*) {
            #[inline]
            fn visit(&mut self, visitor: &mut impl Visitor) {
                $(self.$k.visit(visitor);)*
            }
        }

        impl<$($T: Output),*> Outputs for ($($T,)*) {}
        impl<$($T: Output),*> Allocate for ($($T,)*) {
            type Reserved = ($($T::Reserved,)*);

            fn each(visit: &mut impl FnMut(DType, bool)) {
                $($T::each(visit);)*
            }

            fn reserve(layouts: &[Layout], backend: Backend, place: &mut impl FnMut(usize)) -> Result<Self::Reserved> {
                Ok(($($T::reserve(&layouts[$k..], backend, place)?,)*))
            }

            unsafe fn finish(reserved: Self::Reserved, layouts: &[Layout]) -> Self {
                // SAFETY: the caller has written all of them.
                unsafe { ($($T::finish(reserved.$k, &layouts[$k..]),)*) }
            }
        }
    )*};
}

tuples! {
    (A 0)
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}
