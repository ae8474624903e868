//! Copies between an operand of any strides and the dense buffer that a CPU kernel uses in its place.

/// A box of elements in memory: the address of the first, and the bytes between neighbours in each dimension.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub address: usize,
    pub strides: &'a [isize],
}

/// The last two dimensions of a [`Side`].
#[derive(Clone, Copy)]
struct Plane {
    address: usize,
    row: isize,
    column: isize,
}

impl Plane {
    #[inline(always)]
    fn at<T>(self, row: usize, column: usize) -> *mut T {
        self.address.wrapping_add_signed(row as isize * self.row + column as isize * self.column) as *mut T
    }

    fn transposed(self) -> Self {
        Self { row: self.column, column: self.row, ..self }
    }

    fn from(self, row: usize, column: usize) -> Self {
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
                _ => copy_plane::<u64>(target, source, rows, columns),
            }
        };
    }
    for index in 0..extents[0] as isize {
        let [target, source] = [target, source]
            .map(|side| Side { address: side.address.wrapping_add_signed(index * side.strides[0]), strides: &side.strides[1..] });
        // SAFETY: each slice is a part of the caller's boxes.
        unsafe { copy(target, source, &extents[1..], size) };
    }
}

unsafe fn copy_plane<T: Copy>(target: Plane, source: Plane, rows: usize, columns: usize) {
    let size = size_of::<T>() as isize;
    // SAFETY: every branch copies the caller's elements, each once.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if rows.min(columns) * size_of::<T>() >= 16 {
            if target.column == size && source.row == size {
                return transpose::plane::<T>(target, source, rows, columns);
            } else if target.row == size && source.column == size {
                return transpose::plane::<T>(target.transposed(), source.transposed(), columns, rows);
            }
        }
        copy_rows::<T>(target, source, rows, columns);
    }
}

/// A loop that knows its length or its stride is unrolled and vectorised, so the common ones get their own.
unsafe fn copy_rows<T: Copy>(target: Plane, source: Plane, rows: usize, columns: usize) {
    let size = size_of::<T>() as isize;
    let run = |target: Plane, source: Plane, rows, columns| {
        for row in 0..rows {
            for column in 0..columns {
                // SAFETY: the element is within the caller's boxes.
                unsafe { target.at::<T>(row, column).write_unaligned(source.at::<T>(row, column).read_unaligned()) };
            }
        }
    };
    macro_rules! with_known {
        (columns: $($count:literal)*; steps: $($step:literal)*) => {
            match (columns, source.column) {
                _ if target.column != size => run(target, source, rows, columns),
                $(($count, 0) => run(Plane { column: size, ..target }, Plane { column: 0, ..source }, rows, $count),)*
                $(($count, _) => run(Plane { column: size, ..target }, source, rows, $count),)*
                $((_, step) if step == $step * size => {
                    run(Plane { column: size, ..target }, Plane { column: $step * size, ..source }, rows, columns)
                })*
                _ => run(Plane { column: size, ..target }, source, rows, columns),
            }
        };
    }
    with_known!(columns: 2 3 4 5 6 7 8; steps: -1 0 1 2);
}

#[cfg(target_arch = "x86_64")]
mod transpose {
    use std::arch::x86_64::*;

    use super::{Plane, copy_rows};

    const LINE: usize = 64;

    /// Copies from a source whose columns are dense to a target whose rows are.
    pub unsafe fn plane<T: Copy>(target: Plane, source: Plane, rows: usize, columns: usize) {
        let side = 16 / size_of::<T>();
        let (whole_rows, whole_columns) = (rows / side * side, columns / side * side);
        let band = side.max(8);
        // SAFETY: the blocks and the two edges together are the caller's elements. A prefetch cannot fault.
        unsafe {
            for first in (0..whole_columns).step_by(band) {
                for row in (0..whole_rows).step_by(side) {
                    if (row * size_of::<T>()).is_multiple_of(LINE) {
                        // The runs are too short for the hardware to learn them in time.
                        for column in first + band..columns.min(first + 2 * band) {
                            _mm_prefetch::<_MM_HINT_T1>(source.at(row, column));
                        }
                    }
                    for column in (first..whole_columns.min(first + band)).step_by(side) {
                        block::<T>(target.from(row, column), source.from(row, column));
                    }
                }
            }
            copy_rows::<T>(target.from(0, whole_columns), source.from(0, whole_columns), whole_rows, columns - whole_columns);
            copy_rows::<T>(target.from(whole_rows, 0), source.from(whole_rows, 0), rows - whole_rows, columns);
        }
    }

    /// A square of 16 bytes a side. Interleaving the first half of the vectors with the second, once for each bit of
    /// an index, transposes them.
    #[inline(always)]
    unsafe fn block<T>(target: Plane, source: Plane) {
        let side = 16 / size_of::<T>();
        // SAFETY: the caller vouches for the square, and every x86-64 processor has SSE2.
        unsafe {
            let mut vectors = [_mm_setzero_si128(); 16];
            (0..side).for_each(|column| vectors[column] = _mm_loadu_si128(source.at(0, column)));
            for _ in 0..side.ilog2() {
                let before = vectors;
                for pair in 0..side / 2 {
                    let (a, b) = (before[pair], before[pair + side / 2]);
                    (vectors[2 * pair], vectors[2 * pair + 1]) = match size_of::<T>() {
                        1 => (_mm_unpacklo_epi8(a, b), _mm_unpackhi_epi8(a, b)),
                        2 => (_mm_unpacklo_epi16(a, b), _mm_unpackhi_epi16(a, b)),
                        4 => (_mm_unpacklo_epi32(a, b), _mm_unpackhi_epi32(a, b)),
                        _ => (_mm_unpacklo_epi64(a, b), _mm_unpackhi_epi64(a, b)),
                    };
                }
            }
            (0..side).for_each(|row| _mm_storeu_si128(target.at(row, 0), vectors[row]));
        }
    }
}
