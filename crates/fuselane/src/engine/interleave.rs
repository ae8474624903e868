//! The staging copy for a few rows whose elements take turns on one side and lie apart on the other, with AVX-512.

use std::arch::x86_64::*;
use std::array::from_fn;
use std::sync::OnceLock;

use super::staging::{Plane, copy_each};

const MOST_ROWS: usize = 10;
const WORDS: usize = 32;

/// Where the 16-bit words of each target vector come from.
struct Shuffle {
    /// Counted through all source vectors; a permutation looks only at the place within a pair.
    sources: [[u16; WORDS]; MOST_ROWS],
    /// For each pair of source vectors, the words that it gives.
    masks: [[u32; MOST_ROWS / 2]; MOST_ROWS],
}

impl Shuffle {
    /// For elements of `width` words.
    fn of(rows: usize, width: usize, separates: bool) -> &'static Self {
        static KNOWN: [OnceLock<Box<Shuffle>>; 8 * MOST_ROWS] = [const { OnceLock::new() }; _];
        KNOWN[8 * (rows - 1) + 2 * width.ilog2() as usize + usize::from(separates)].get_or_init(|| {
            let lanes = WORDS / width;
            let element = |vector: usize, lane: usize| match vector * lanes + lane {
                _ if separates => lane * rows + vector,
                turn => turn % rows * lanes + turn / rows,
            };
            let sources = from_fn(|vector| from_fn(|k| (element(vector, k / width) * width + k % width) as u16));
            let mask = |words: &[u16; WORDS], from| {
                words.iter().rev().fold(0, |mask, &word| mask << 1 | u32::from(usize::from(word) / (2 * WORDS) == from))
            };
            Box::new(Self { sources, masks: sources.map(|words| from_fn(|from| mask(&words, from))) })
        })
    }
}

/// Copies the planes and returns true, if they are of that kind.
///
/// # Safety
/// As for [`copy`](super::staging::copy).
#[target_feature(enable = "avx512bw")]
pub unsafe fn interleave<T: Copy>(target: Plane, source: Plane, rows: usize, columns: usize) -> bool {
    let size = size_of::<T>() as isize;
    let takes_turns = |plane: Plane| (plane.row, plane.column) == (size, rows as isize * size);
    let separates = takes_turns(source) && target.column == size;
    let copy = match rows {
        _ if size == 1 || !(separates || (takes_turns(target) && source.column == size)) => return false,
        2 => copy_rows::<T, 2>,
        3 => copy_rows::<T, 3>,
        4 => copy_rows::<T, 4>,
        5 => copy_rows::<T, 5>,
        6 => copy_rows::<T, 6>,
        7 => copy_rows::<T, 7>,
        8 => copy_rows::<T, 8>,
        9 => copy_rows::<T, 9>,
        MOST_ROWS => copy_rows::<T, MOST_ROWS>,
        _ => return false,
    };
    // SAFETY: the planes are the caller's, and of the kind that was just checked.
    unsafe { copy(target, source, columns, separates) };
    true
}

#[target_feature(enable = "avx512bw")]
unsafe fn copy_rows<T: Copy, const ROWS: usize>(target: Plane, source: Plane, columns: usize, separates: bool) {
    const LEAD: usize = 2048;
    let (Shuffle { sources, masks }, lanes) = (Shuffle::of(ROWS, size_of::<T>() / 2, separates), 64 / size_of::<T>());
    let (from_step, to_step) = if separates { (64, target.row) } else { (source.row, 64) };
    let whole = columns / lanes * lanes;
    // SAFETY: the blocks of `lanes` columns and the edge together are the caller's elements. A prefetch cannot fault.
    unsafe {
        for first in (0..whole).step_by(lanes) {
            let [from, to] = [source, target].map(|plane| plane.at::<u8>(0, first));
            let vectors: [__m512i; ROWS] = from_fn(|k| _mm512_loadu_si512(from.offset(k as isize * from_step).cast()));
            for row in 0..ROWS {
                _mm_prefetch::<_MM_HINT_T0>(if separates { from } else { to }.wrapping_add(LEAD + 64 * row).cast());
                let places = _mm512_loadu_si512(sources[row].as_ptr().cast());
                let of_pair = |k: usize| _mm512_permutex2var_epi16(vectors[2 * k], places, vectors[(2 * k + 1) % ROWS]);
                let result = (1..ROWS.div_ceil(2))
                    .fold(of_pair(0), |result, pair| _mm512_mask_blend_epi16(masks[row][pair], result, of_pair(pair)));
                _mm512_storeu_si512(to.offset(row as isize * to_step).cast(), result);
            }
        }
        copy_each::<T>(target.starting_at(0, whole), source.starting_at(0, whole), ROWS, columns - whole);
    }
}
