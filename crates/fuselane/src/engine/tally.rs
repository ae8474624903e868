//! Sums by key in one pass, without sorting. They add up in the order of the kernels over segments, so the bits agree.

use std::mem::{MaybeUninit, take};
use std::num::Wrapping;
use std::ops::Add;
use std::sync::{Mutex, OnceLock, PoisonError};

use fuselane_graph::Blocks;
use fuselane_lower::cpu::segments::CHUNK_BITS;
use rustc_hash::FxHashMap;

use super::memory::prefetch;
use super::sorting::Integer;
use super::threads::{Executor, threads_for, with_ieee_arithmetic};
use crate::{Error, Result};

/// The elements of a chunk, and the chunks of a run.
const RUN: u32 = 1 << CHUNK_BITS;
const ROWS_AHEAD: usize = 24;
const NANOS_PER_VALUE: f64 = 0.5;

#[derive(Clone, Copy, Default)]
#[repr(C, packed)]
pub struct Unaligned<T>(T);

/// A place for a sum.
pub type Slot<T> = MaybeUninit<Unaligned<T>>;

/// A number of four or eight bytes, for which all bits are valid.
pub trait Summand: Copy + Default + Add<Output = Self> + Send + Sync {}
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

pub fn zeros<T: Clone + Default>(count: usize) -> Result<Vec<T>> {
    let mut zeros = Vec::new();
    zeros.try_reserve_exact(count).map_err(|_| Error::OutOfMemory(count * size_of::<T>()))?;
    zeros.resize(count, T::default());
    Ok(zeros)
}

#[cold]
fn close<T: Summand>(closed: &mut FxHashMap<usize, Closed<T>>, key: usize, chunk: &mut [Unaligned<T>]) {
    let zeros = || vec![T::default(); chunk.len()];
    let Closed { chunks, run, total } =
        closed.entry(key).or_insert_with(|| Closed { chunks: 0, run: zeros(), total: zeros() });
    run.iter_mut().zip(chunk).for_each(|(sum, term)| *sum = *sum + take(term).0);
    *chunks = (*chunks + 1) % RUN;
    if *chunks == 0 {
        total.iter_mut().zip(run).for_each(|(sum, term)| *sum = *sum + take(term));
    }
}

/// Each key has as many neighbouring values, or all share one.
pub fn tally<K: Integer, T: Summand>(
    keys: &[Unaligned<K>],
    values: &[Unaligned<T>],
    sums: &mut [Slot<T>],
    Blocks { repeats, parts }: Blocks,
    executor: &dyn Executor,
) -> Result<()> {
    let width = values.len() / (repeats * keys.len());
    let tally_rows = match width {
        0 => {
            let counts = count_keys(keys, sums.len(), executor)?;
            with_ieee_arithmetic(|| write_multiples(values[0].0, &counts, sums));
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
    let count = repeats * parts;
    let (length, size) = (keys.len() / parts, sums.len() / count / width);
    let work = |first: usize, sums: &mut [Slot<T>]| {
        let mut lengths = zeros::<u8>(size)?;
        for (block, sums) in (first..).zip(sums.chunks_exact_mut(size * width)) {
            if block > first {
                lengths.fill(0);
            }
            sums.fill(Slot::new(Unaligned(T::default())));
            // SAFETY: they have just been written.
            let sums = unsafe { sums.assume_init_mut() };
            let (part, values) = (block % parts, &values[block * length * width..][..length * width]);
            tally_rows(&keys[part * length..][..length], part * size, values, &mut lengths, sums);
        }
        Ok(())
    };
    // The terms of a sum are added in their order, so threads can share only whole blocks.
    let share = count.div_ceil(threads_for(executor, NANOS_PER_VALUE * (values.len() + sums.len()) as f64));
    let shares = sums.chunks_mut(share * size * width).zip((0..).step_by(share));
    on_threads(executor, shares, |(sums, first)| with_ieee_arithmetic(|| work(first, sums))).map(drop)
}

/// What `work` gives for each job, on a thread of its own.
fn on_threads<J: Send, R: Send + Sync>(
    executor: &dyn Executor,
    jobs: impl Iterator<Item = J>,
    work: impl Fn(J) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let jobs: Vec<_> = jobs.map(|job| (Mutex::new(Some(job)), OnceLock::new())).collect();
    let run = |number: usize| {
        let (job, result) = &jobs[number];
        job.lock().unwrap_or_else(PoisonError::into_inner).take().into_iter().for_each(|job| _ = result.set(work(job)));
    };
    if jobs.len() == 1 {
        run(0)
    } else {
        executor.run(jobs.len(), &run)
    }
    jobs.into_iter().filter_map(|(_, result)| result.into_inner()).collect()
}

/// How often each number below `size` is a key. Counts, unlike sums, do not depend on an order, so threads share them.
fn count_keys<K: Integer>(keys: &[Unaligned<K>], size: usize, executor: &dyn Executor) -> Result<Vec<usize>> {
    // All the threads' counters together are no more than the keys.
    let threads = threads_for(executor, NANOS_PER_VALUE * keys.len() as f64).min(keys.len() / size).max(1);
    let parts = on_threads(executor, keys.chunks(keys.len().div_ceil(threads)), |keys| {
        let mut counts = zeros::<usize>(size)?;
        keys.iter().for_each(|&Unaligned(key)| counts.get_mut(key.get()).into_iter().for_each(|count| *count += 1));
        Ok(counts)
    })?;
    let add = |mut total: Vec<usize>, counts: Vec<usize>| {
        total.iter_mut().zip(counts).for_each(|(total, count)| *total += count);
        total
    };
    Ok(parts.into_iter().reduce(add).unwrap_or_default())
}

/// For each count, the sum of that many copies of `term`.
fn write_multiples<T: Summand>(term: T, counts: &[usize], sums: &mut [Slot<T>]) {
    const LENGTH: usize = RUN as usize;
    let multiples = |term: T| std::iter::successors(Some(T::default()), move |&sum| Some(sum + term));
    let chunks: Vec<T> = multiples(term).take(LENGTH + 1).collect();
    let runs: Vec<T> = multiples(chunks[LENGTH]).take(LENGTH + 1).collect();
    let totals: Vec<T> =
        multiples(runs[LENGTH]).take(counts.iter().max().unwrap_or(&0) / LENGTH / LENGTH + 1).collect();
    for (sum, count) in sums.iter_mut().zip(counts) {
        sum.write(Unaligned(totals[count / LENGTH / LENGTH] + runs[count / LENGTH % LENGTH] + chunks[count % LENGTH]));
    }
}

/// The sums of the keys from `first` on. `WIDTH` is the number of values for each key, or 0 for any.
///
/// `sums` and `lengths` start as zeros. Until the end, they are those of each key's last chunk.
fn tally_rows<K: Integer, T: Summand, const WIDTH: usize>(
    keys: &[Unaligned<K>],
    first: usize,
    values: &[Unaligned<T>],
    lengths: &mut [u8],
    sums: &mut [Unaligned<T>],
) {
    let width = if WIDTH > 0 { WIDTH } else { values.len() / keys.len() };
    let (row_of, mut closed) = (|&Unaligned(key): &Unaligned<K>| key.get().wrapping_sub(first), FxHashMap::default());
    assert_eq!(sums.len(), lengths.len() * width);
    for (number, (row, terms)) in keys.iter().map(row_of).zip(values.chunks_exact(width)).enumerate() {
        if let Some(later) = keys.get(number + ROWS_AHEAD).filter(|_| width > 4) {
            let row = sums.as_ptr().wrapping_add(row_of(later).wrapping_mul(width));
            [row, row.wrapping_add(width - 1)].into_iter().for_each(prefetch);
            prefetch(terms.as_ptr().wrapping_add(2 * ROWS_AHEAD * width));
        }
        let Some(length) = lengths.get_mut(row) else { continue };
        // SAFETY: each length has a row of sums.
        let chunk = unsafe { sums.get_unchecked_mut(row * width..(row + 1) * width) };
        chunk.iter_mut().zip(terms).for_each(|(sum, &Unaligned(term))| *sum = Unaligned(sum.0 + term));
        *length += 1;
        if u32::from(*length) == RUN {
            *length = 0;
            close(&mut closed, row, chunk);
        }
    }
    for (row, Closed { run, total, .. }) in closed {
        let parts = sums[row * width..].iter_mut().zip(total.into_iter().zip(run));
        parts.for_each(|(rest, (total, run))| *rest = Unaligned(total + run + rest.0));
    }
}
