//! Copies between an operand of any strides and the dense buffer that a CPU kernel uses in its place.

/// A box of elements in memory: the address of the first, and the bytes between neighbours in each dimension.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub address: usize,
    pub strides: &'a [isize],
}

impl Side<'_> {
    /// The box at this index of the first dimension.
    #[inline]
    fn inner(self, index: usize) -> Self {
        Self {
            address: self.address.wrapping_add_signed(index as isize * self.strides[0]),
            strides: &self.strides[1..],
        }
    }
}

/// The last two dimensions of a [`Side`].
#[derive(Clone, Copy)]
pub(super) struct Plane {
    address: usize,
    pub row: isize,
    pub column: isize,
}

impl Plane {
    #[inline(always)]
    pub fn at<T>(self, row: usize, column: usize) -> *mut T {
        self.address.wrapping_add_signed(row as isize * self.row + column as isize * self.column) as *mut T
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn starting_at(self, row: usize, column: usize) -> Self {
        Self { address: self.at::<u8>(row, column) as usize, ..self }
    }
}

/// Copies a box of two or more dimensions.
///
/// # Safety
/// Every element of `source` must be readable and every element of `target` writable, and the two must not overlap.
pub unsafe fn copy(target: Side<'_>, source: Side<'_>, extents: &[usize], size: usize) {
    if let [rows, columns] = *extents {
        let [target, source] =
            [target, source].map(|side| Plane { address: side.address, row: side.strides[0], column: side.strides[1] });
        // SAFETY: the planes are the caller's boxes, and the type has the element's size.
        return unsafe {
            match size {
                1 => copy_plane::<u8>(target, source, rows, columns),
                2 => copy_plane::<u16>(target, source, rows, columns),
                4 => copy_plane::<u32>(target, source, rows, columns),
                8 => copy_plane::<u64>(target, source, rows, columns),
                _ => copy_plane::<u128>(target, source, rows, columns),
            }
        };
    }
    for index in 0..extents[0] {
        // SAFETY: each slice is a part of the caller's boxes.
        unsafe { copy(target.inner(index), source.inner(index), &extents[1..], size) };
    }
}

/// Fills a box with the values of a counter, whose "addresses" these are, as integers of 4 or 8 bytes.
///
/// # Safety
/// Every element of `target` must be writable and aligned.
pub unsafe fn count(target: Side<'_>, counter: Side<'_>, extents: &[usize], size: usize) {
    for index in 0..extents[0] {
        let [target, counter] = [target, counter].map(|side| side.inner(index));
        // SAFETY: each slice and each element is a part of the caller's box.
        unsafe {
            match (extents.len(), size) {
                (1, 4) => *(target.address as *mut u32) = counter.address as u32,
                (1, _) => *(target.address as *mut u64) = counter.address as u64,
                _ => count(target, counter, &extents[1..], size),
            }
        }
    }
}

unsafe fn copy_plane<T: Copy>(target: Plane, source: Plane, rows: usize, columns: usize) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has the feature, and the caller vouches for the planes.
        return unsafe { copy_with_avx2::<T>(target, source, rows, columns) };
    }
    // SAFETY: the caller vouches for the planes.
    unsafe { copy_specialised::<T>(target, source, rows, columns) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn copy_with_avx2<T: Copy>(target: Plane, source: Plane, rows: usize, columns: usize) {
    use super::transpose::{fits, transpose};
    let flipped = |plane: Plane| Plane { row: plane.column, column: plane.row, ..plane };
    // SAFETY: every branch copies the caller's elements, each once.
    unsafe {
        if is_x86_feature_detected!("avx512bw") && super::interleave::interleave::<T>(target, source, rows, columns) {
            return;
        }
        if fits::<T>(target, source, rows, columns) {
            transpose::<T>(target, source, rows, columns);
        } else if fits::<T>(flipped(target), flipped(source), columns, rows) {
            transpose::<T>(flipped(target), flipped(source), columns, rows);
        } else {
            copy_specialised::<T>(target, source, rows, columns);
        }
    }
}

/// A loop that knows its length or its strides is unrolled and vectorised, so the common ones get their own.
#[inline(always)]
unsafe fn copy_specialised<T: Copy>(target: Plane, source: Plane, rows: usize, columns: usize) {
    let size = size_of::<T>() as isize;
    macro_rules! with_known {
        (columns: $($count:literal)*; steps: $($step:literal)*) => {
            match (columns, source.column) {
                _ if target.column != size => copy_each::<T>(target, source, rows, columns),
                $(($count, 0) if source.row == size && target.row == $count * size => {
                    let target = Plane { row: $count * size, column: size, ..target };
                    copy_each::<T>(target, Plane { row: size, column: 0, ..source }, rows, $count)
                })*
                $(($count, _) => copy_each::<T>(Plane { column: size, ..target }, source, rows, $count),)*
                $((_, step) if step == size.wrapping_mul($step) => {
                    copy_each::<T>(Plane { column: size, ..target }, Plane { column: size.wrapping_mul($step), ..source }, rows, columns)
                })*
                _ => copy_each::<T>(Plane { column: size, ..target }, source, rows, columns),
            }
        };
    }
    // SAFETY: each arm spells out values that it has just checked.
    unsafe { with_known!(columns: 2 3 4 5 6 7 8; steps: -1 0 1 2 3 4) }
}

#[inline(always)]
pub(super) unsafe fn copy_each<T: Copy>(target: Plane, source: Plane, rows: usize, columns: usize) {
    for row in 0..rows {
        for column in 0..columns {
            // SAFETY: the element is within the caller's boxes.
            unsafe { target.at::<T>(row, column).write_unaligned(source.at::<T>(row, column).read_unaligned()) };
        }
    }
}
