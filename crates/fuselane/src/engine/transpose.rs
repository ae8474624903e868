//! The staging copy for a source whose columns are dense and a target whose rows are, with AVX2.

use std::arch::x86_64::*;

use super::staging::Plane;

const LINE: usize = 64;
/// How many bytes ahead a stream is prefetched.
const STREAM_LEAD: usize = 4096;

/// The rows of a block. It has twice as many columns.
const fn side<T>() -> usize {
    16 / size_of::<T>()
}

pub fn fits<T>(target: Plane, source: Plane, rows: usize, columns: usize) -> bool {
    let size = size_of::<T>() as isize;
    target.column == size
        && source.row == size
        && source.column != 0
        && rows >= side::<T>()
        && columns >= 2 * side::<T>()
}

/// # Safety
/// As for [`copy`](super::staging::copy), and [`fits`] must hold.
#[target_feature(enable = "avx2")]
pub unsafe fn transpose<T: Copy>(target: Plane, source: Plane, rows: usize, columns: usize) {
    let (side, band) = (side::<T>(), 2 * side::<T>());
    // The last block overlaps the one before it.
    let starts = |count: usize, step: usize| (0..count).step_by(step).map(move |start| start.min(count - step));
    let lines_per_run = (rows * size_of::<T>()).div_ceil(LINE);
    let lead = band.max(16);
    // SAFETY: the blocks lie among the caller's elements. A prefetch cannot fault.
    unsafe {
        // Columns that share lines are one stream.
        if let Ok(step @ ..=LINE) = usize::try_from(source.column) {
            for column in starts(columns, band) {
                let ahead = source.at::<i8>(0, column).wrapping_add(STREAM_LEAD);
                (0..band * step).step_by(LINE).for_each(|byte| _mm_prefetch::<_MM_HINT_T0>(ahead.wrapping_add(byte)));
                for row in starts(rows, side) {
                    block::<T>(target.starting_at(row, column), source.starting_at(row, column));
                }
            }
            return;
        }
        for column in starts(columns, band) {
            // The runs are too short for the hardware to learn. Fetching a later band run by run, a little with
            // each block, keeps the requests to memory in order.
            let (mut run, mut line) = (source.at::<u8>(0, column + lead), 0);
            for row in starts(rows, side) {
                for _ in 0..band * 16 / LINE {
                    _mm_prefetch::<_MM_HINT_T1>(run.wrapping_add(line * LINE).cast());
                    line += 1;
                    if line == lines_per_run {
                        // A run that starts within a line ends in one more.
                        _mm_prefetch::<_MM_HINT_T1>(run.wrapping_add(line * LINE - 1).cast());
                        (run, line) = (run.wrapping_offset(source.column), 0);
                    }
                }
                block::<T>(target.starting_at(row, column), source.starting_at(row, column));
            }
        }
    }
}

/// Two squares of 16 bytes a side, one in each half of the registers. Interleaving the first half of the vectors with
/// the second, once for each bit of an index, transposes them.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn block<T>(target: Plane, source: Plane) {
    let side = side::<T>();
    let mut vectors = [_mm256_setzero_si256(); 16];
    for (column, vector) in vectors[..side].iter_mut().enumerate() {
        // SAFETY: the caller vouches for the block.
        *vector = unsafe { _mm256_loadu2_m128i(source.at(0, column + side), source.at(0, column)) };
    }
    for _ in 0..side.ilog2() {
        let before = vectors;
        for pair in 0..side / 2 {
            let (a, b) = (before[pair], before[pair + side / 2]);
            (vectors[2 * pair], vectors[2 * pair + 1]) = match size_of::<T>() {
                1 => (_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)),
                2 => (_mm256_unpacklo_epi16(a, b), _mm256_unpackhi_epi16(a, b)),
                4 => (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b)),
                _ => (_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b)),
            };
        }
    }
    for (row, &vector) in vectors[..side].iter().enumerate() {
        // SAFETY: as above.
        unsafe { _mm256_storeu_si256(target.at(row, 0), vector) };
    }
}
