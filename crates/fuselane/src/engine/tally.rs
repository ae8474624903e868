//! Sums by key in one pass, without sorting. They add up in the order of the kernels over segments, so the bits agree.

use std::num::Wrapping;
use std::ops::Add;
use std::sync::OnceLock;

use fuselane_lower::cpu::segments::CHUNK_BITS;
use rustc_hash::FxHashMap;

use super::memory::prefetch;
use super::sorting::Integer;
use super::threads::{Executor, threads_for, with_ieee_arithmetic};
use crate::{Error, Result};

/// The elements of a chunk, and the chunks of a run.
const RUN: u32 = 1 << CHUNK_BITS;
const ROWS_AHEAD: usize = 24;
const NANOS_PER_COUNT: f64 = 0.5;

#[derive(Clone, Copy)]
#[repr(C, packed)]
pub struct Unaligned<T>(T);

/// A number of four or eight bytes, for which all bits are valid.
pub trait Summand: Copy + Default + Add<Output = Self> {}
impl Summand for f32 {}
impl Summand for f64 {}
impl Summand for Wrapping<u32> {}
impl Summand for Wrapping<u64> {}

/// A key's chunks that are whole.
struct Closed<T> {
    chunks: u32,
    run: Vec<T>,
    total: Vec<T>,
}

fn zeros<T: Clone + Default>(count: usize) -> Result<Vec<T>> {
    let mut zeros = Vec::new();
    zeros.try_reserve_exact(count).map_err(|_| Error::OutOfMemory(count * size_of::<T>()))?;
    zeros.resize(count, T::default());
    Ok(zeros)
}

fn move_into<T: Summand>(sums: &mut [T], terms: &mut [T]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum = *sum + std::mem::take(term));
}

#[cold]
fn close<T: Summand>(closed: &mut FxHashMap<usize, Closed<T>>, key: usize, chunk: &mut [T]) {
    let zeros = || vec![T::default(); chunk.len()];
    let Closed { chunks, run, total } =
        closed.entry(key).or_insert_with(|| Closed { chunks: 0, run: zeros(), total: zeros() });
    move_into(run, chunk);
    *chunks = (*chunks + 1) % RUN;
    if *chunks == 0 {
        move_into(total, run);
    }
}

/// Each key has as many neighbouring values, or all share one.
///
/// # Safety
/// `sums` must be writable for `count` values. It may overlap the rest, which is read first.
pub unsafe fn tally<K: Integer, T: Summand>(
    keys: &[Unaligned<K>],
    values: &[Unaligned<T>],
    sums: *mut T,
    count: usize,
    executor: &dyn Executor,
) -> Result<()> {
    let tally_rows = match values.len() / keys.len() {
        0 => {
            let counts = count_keys(keys, count, executor)?;
            // SAFETY: the caller vouches for the sums.
            with_ieee_arithmetic(|| unsafe { write_multiples(values[0].0, &counts, sums) });
            return Ok(());
        }
        1 => tally_rows::<K, T, 1>,
        2 => tally_rows::<K, T, 2>,
        3 => tally_rows::<K, T, 3>,
        4 => tally_rows::<K, T, 4>,
        8 => tally_rows::<K, T, 8>,
        16 => tally_rows::<K, T, 16>,
        _ => tally_rows::<K, T, 0>,
    };
    // SAFETY: the caller vouches for the sums.
    with_ieee_arithmetic(|| unsafe { tally_rows(keys, values, sums, count) })
}

/// How often each number below `size` is a key. Counts, unlike sums, do not depend on an order, so threads share them.
fn count_keys<K: Integer>(keys: &[Unaligned<K>], size: usize, executor: &dyn Executor) -> Result<Vec<usize>> {
    let count = |keys: &[Unaligned<K>]| {
        let mut counts = zeros::<usize>(size)?;
        keys.iter().for_each(|&Unaligned(key)| counts.get_mut(key.get()).into_iter().for_each(|count| *count += 1));
        Ok(counts)
    };
    // All the threads' counters together are no more than the keys.
    let threads = threads_for(executor, NANOS_PER_COUNT * keys.len() as f64).min(keys.len() / size.max(1));
    if threads <= 1 {
        return count(keys);
    }
    let parts: Vec<_> = keys.chunks(keys.len().div_ceil(threads)).map(|keys| (keys, OnceLock::new())).collect();
    executor.run(parts.len(), &|part| _ = parts[part].1.set(count(parts[part].0)));
    let mut total = zeros::<usize>(size)?;
    for counts in parts.into_iter().filter_map(|(_, counts)| counts.into_inner()) {
        total.iter_mut().zip(counts?).for_each(|(total, count)| *total += count);
    }
    Ok(total)
}

/// For each count, the sum of that many copies of `term`.
///
/// # Safety
/// `sums` must be writable for a value for each count.
unsafe fn write_multiples<T: Summand>(term: T, counts: &[usize], sums: *mut T) {
    const LENGTH: usize = RUN as usize;
    let multiples = |term: T| std::iter::successors(Some(T::default()), move |&sum| Some(sum + term));
    let chunks: Vec<T> = multiples(term).take(LENGTH + 1).collect();
    let runs: Vec<T> = multiples(chunks[LENGTH]).take(LENGTH + 1).collect();
    let totals: Vec<T> =
        multiples(runs[LENGTH]).take(counts.iter().max().unwrap_or(&0) / LENGTH / LENGTH + 1).collect();
    for (key, count) in counts.iter().enumerate() {
        let sum = totals[count / LENGTH / LENGTH] + runs[count / LENGTH % LENGTH] + chunks[count % LENGTH];
        // SAFETY: the caller vouches for the place.
        unsafe { sums.add(key).write(sum) };
    }
}

/// `WIDTH` is the number of values for each key, or 0 for any.
unsafe fn tally_rows<K: Integer, T: Summand, const WIDTH: usize>(
    keys: &[Unaligned<K>],
    values: &[Unaligned<T>],
    sums: *mut T,
    count: usize,
) -> Result<()> {
    let width = if WIDTH > 0 { WIDTH } else { values.len() / keys.len() };
    // For each key, the sums of its last chunk, and in one more place that chunk's length.
    let (size, pitch, mut closed) = (count / width, width + 1, FxHashMap::default());
    let mut open = zeros::<T>(size * pitch)?;
    let open = &mut open[..];
    for (number, (&Unaligned(key), terms)) in keys.iter().zip(values.chunks_exact(width)).enumerate() {
        if let Some(&Unaligned(later)) = keys.get(number + ROWS_AHEAD).filter(|_| width > 4) {
            let row = open.as_ptr().wrapping_add(later.get().wrapping_mul(pitch));
            [row, row.wrapping_add(width)].into_iter().for_each(prefetch);
            prefetch(terms.as_ptr().wrapping_add(2 * ROWS_AHEAD * width));
        }
        if key.get() >= size {
            continue;
        }
        // SAFETY: the key has a row, whose last place has room and alignment for a `u32`.
        let (chunk, length) = unsafe {
            let (chunk, last) = open.get_unchecked_mut(key.get() * pitch..(key.get() + 1) * pitch).split_at_mut(width);
            (chunk, &mut *last.as_mut_ptr().cast::<u32>())
        };
        chunk.iter_mut().zip(terms).for_each(|(sum, &Unaligned(term))| *sum = *sum + term);
        *length += 1;
        if *length == RUN {
            *length = 0;
            close(&mut closed, key.get(), chunk);
        }
    }
    for (key, Closed { run, total, .. }) in closed {
        let parts = open[key * pitch..].iter_mut().zip(total.into_iter().zip(run));
        parts.for_each(|(rest, (total, run))| *rest = total + run + *rest);
    }
    for (key, row) in open.chunks_exact(pitch).enumerate() {
        // SAFETY: the caller vouches for the place.
        unsafe { sums.add(key * width).copy_from_nonoverlapping(row.as_ptr(), width) };
    }
    Ok(())
}
