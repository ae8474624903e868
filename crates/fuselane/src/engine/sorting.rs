//! Grouping on the CPU: a counting sort, a list of the few keys that occur, and the search in keys that are sorted.

use std::mem::MaybeUninit;
use std::num::Wrapping;
use std::ops::Range;
use std::slice;

use fuselane_graph::{Blocks, DType, Layout, Sorting, SortingKind};

use super::buffer::LINE;
use super::memory::prefetch;
use super::tally::{Summand, tally, zeros};
use super::threads::{Executor, threads_for};
use crate::Result;

/// Each thread reads all keys, so more would gain little.
const MOST_THREADS: usize = 8;
const NANOS_PER_KEY: f64 = 1.5;
const BLOCK: usize = 512;
/// With this many segments for each key, filling the runs of equal offsets is quicker than adding up counts.
const SEGMENTS_PER_FILL: usize = 32;

pub trait Integer: Copy + Default + Ord + Send + Sync {
    fn new(number: usize) -> Self;
    fn get(self) -> usize;
}

macro_rules! integers {
    ($($ty:ty),*) => {$(
        impl Integer for $ty {
            fn new(number: usize) -> Self {
                number as Self
            }

            fn get(self) -> usize {
                self as usize
            }
        }
    )*};
}
integers!(u32, u64);

pub struct CpuSorting {
    sorting: Sorting,
    target: Layout,
}

impl CpuSorting {
    pub fn new(sorting: &Sorting, arrays: &[Layout]) -> Self {
        Self { sorting: sorting.clone(), target: arrays[sorting.target].clone() }
    }

    pub fn nanos(&self) -> f64 {
        NANOS_PER_KEY * (self.target.count() + self.sorting.sources[0].2.count()) as f64
    }

    /// # Safety
    /// The arrays must be valid at their addresses. Only a source that is an input may be unaligned.
    pub unsafe fn run(&self, arrays: &[usize], executor: &dyn Executor) -> Result<()> {
        // SAFETY: each arm names the keys' own type.
        unsafe {
            match self.sorting.sources[0].2.dtype {
                DType::Int32 => self.run_on::<u32>(arrays, executor),
                _ => self.run_on::<u64>(arrays, executor),
            }
        }
    }

    unsafe fn source<T>(&self, number: usize, arrays: &[usize]) -> &[T] {
        let (array, offset, layout) = &self.sorting.sources[number];
        // SAFETY: the caller vouches for the array and its type.
        unsafe { slice::from_raw_parts(arrays[*array].wrapping_add_signed(*offset) as *const T, layout.count()) }
    }

    unsafe fn run_on<K: Integer>(&self, arrays: &[usize], executor: &dyn Executor) -> Result<()> {
        let target = arrays[self.sorting.target];
        // SAFETY: each arm names the arrays' own types. Integers of either sign add up alike.
        unsafe {
            match (self.sorting.kind, self.target.dtype) {
                (SortingKind::Tally(blocks), dtype) => {
                    let tally = match (dtype.is_inexact(), dtype.size()) {
                        (true, 4) => Self::tally::<K, f32>,
                        (true, _) => Self::tally::<K, f64>,
                        (_, 4) => Self::tally::<K, Wrapping<u32>>,
                        _ => Self::tally::<K, Wrapping<u64>>,
                    };
                    return tally(self, blocks, arrays, executor);
                }
                (SortingKind::List { size }, _) => {
                    let target = target as *mut u32;
                    target.write_bytes(0, self.target.count());
                    list(self.source(0, arrays), size as u32, slice::from_raw_parts_mut(target, self.target.count()))?;
                }
                (_, DType::Int32) => self.group::<K, u32>(self.source(0, arrays), target as _, executor)?,
                _ => self.group::<K, u64>(self.source(0, arrays), target as _, executor)?,
            }
        }
        Ok(())
    }

    unsafe fn tally<K: Integer, T: Summand>(
        &self,
        blocks: Blocks,
        arrays: &[usize],
        executor: &dyn Executor,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the arrays and their types. A result that overlaps a source has been diverted.
        unsafe {
            let sums = slice::from_raw_parts_mut(arrays[self.sorting.target] as *mut _, self.target.count());
            tally::<K, T>(self.source(0, arrays), self.source(1, arrays), sums, blocks, executor)
        }
    }

    /// The keys are a temporary, which a kernel has kept within their range.
    unsafe fn group<K: Integer, P: Integer>(&self, keys: &[K], target: *mut P, executor: &dyn Executor) -> Result<()> {
        let has_order = self.sorting.kind == SortingKind::Group;
        let counted = self.target.count() - if has_order { keys.len() } else { 0 };
        if let Some(size) = u32::try_from(counted - 1).ok().filter(|_| keys.len() < counted / SEGMENTS_PER_FILL) {
            // SAFETY: the caller vouches for the array.
            let target = unsafe { slice::from_raw_parts_mut(target.cast(), self.target.count()) };
            let (counts, order) = target.split_at_mut(counted);
            fill_runs::<P>(&sorted_pairs(keys, size)?, counts, order);
            return Ok(());
        }
        // SAFETY: the caller vouches for the array, and the counts are written before they are read.
        let counts = unsafe {
            target.write_bytes(0, counted);
            slice::from_raw_parts_mut(target, counted)
        };
        let order = target.wrapping_add(counted) as usize;
        if is_sorted(keys) {
            search(keys, counts);
            // SAFETY: the order follows the counts, and has a place for each key.
            let put = |place: usize| unsafe { (order as *mut P).add(place).write(P::new(place)) };
            (0..if has_order { keys.len() } else { 0 }).for_each(put);
            return Ok(());
        }
        // Offsets that decrease are not sorted either, and may name the end.
        for key in keys {
            counts.get_mut(key.get()).into_iter().for_each(|count| *count = P::new(count.get() + 1));
        }
        let mut total = 0;
        for count in &mut *counts {
            total += count.get();
            *count = P::new(if has_order { total } else { total - count.get() });
        }
        if has_order {
            // SAFETY: the order follows the counts, which are now the ends.
            unsafe { sort(keys, counts, order, executor) };
        }
        Ok(())
    }
}

/// Each key that is below `size`, above the 32 bits of its place, in order. The time does not depend on `size`.
fn sorted_pairs<K: Integer>(keys: &[K], size: u32) -> Result<Vec<u64>> {
    const DIGIT: u32 = 8;
    let [mut pairs, mut spare] = [zeros::<u64>(keys.len())?, zeros(keys.len())?];
    for (place, (key, pair)) in keys.iter().zip(&mut pairs).enumerate() {
        *pair = (key.get().min(size as usize) as u64) << 32 | place as u64;
    }
    for shift in (32..64 - size.leading_zeros()).step_by(DIGIT as usize) {
        let (digit, mut starts) = (|pair: u64| (pair >> shift) as usize % (1 << DIGIT), [0; 1 << DIGIT]);
        pairs.iter().for_each(|&pair| starts[digit(pair)] += 1);
        starts.iter_mut().fold(0, |total, start| total + std::mem::replace(start, total));
        for &pair in &pairs {
            spare[starts[digit(pair)]] = pair;
            starts[digit(pair)] += 1;
        }
        std::mem::swap(&mut pairs, &mut spare);
    }
    pairs.truncate(pairs.partition_point(|pair| pair >> 32 < size.into()));
    Ok(pairs)
}

/// See [`SortingKind::List`]. `target` starts as zeros.
fn list(keys: &[u32], size: u32, target: &mut [u32]) -> Result<()> {
    let pairs = sorted_pairs(keys, size)?;
    let (offsets, rest) = target.split_at_mut(keys.len() + 1);
    let (numbers, order) = rest.split_at_mut(keys.len());
    let mut count = 0;
    for (place, (pair, element)) in (1..).zip(pairs.iter().zip(order)) {
        let key = (pair >> 32) as u32;
        count += usize::from(count == 0 || numbers[count - 1] != key);
        (numbers[count - 1], offsets[count], *element) = (key, place, *pair as u32);
    }
    offsets[count..].fill(pairs.len() as u32);
    Ok(())
}

/// Gives each number the count of the keys below it, from [`sorted_pairs`]. `order` may be empty.
fn fill_runs<P: Integer>(pairs: &[u64], below: &mut [MaybeUninit<P>], order: &mut [MaybeUninit<P>]) {
    let ends = pairs.iter().map(|pair| (pair >> 32) as usize + 1).chain([below.len()]);
    ends.enumerate().fold(0, |start, (count, end)| {
        below[start..end].fill(MaybeUninit::new(P::new(count)));
        end
    });
    let elements = pairs.iter().map(|&pair| pair as u32 as usize).chain(std::iter::repeat(0));
    order.iter_mut().zip(elements).for_each(|(place, element)| _ = place.write(P::new(element)));
}

/// Without an early way out of a block, the loop is vectorised.
fn is_sorted<K: Integer>(keys: &[K]) -> bool {
    let mut pairs = keys.chunks(BLOCK).zip(keys[keys.len().min(1)..].chunks(BLOCK));
    pairs.all(|(earlier, later)| earlier.iter().zip(later).fold(true, |holds, (a, b)| holds & (a <= b)))
}

/// Gives each number the count of the keys below it. `below` starts as zeros.
fn search<K: Integer, P: Integer>(keys: &[K], below: &mut [P]) {
    let last = below.len() - 1;
    for (place, key) in keys.iter().enumerate().filter(|(_, key)| key.get() < last) {
        below[key.get() + 1] = P::new(place + 1);
    }
    let mut most = P::default();
    for count in below {
        most = most.max(*count);
        *count = most;
    }
}

/// The places in a block of the keys that are wanted. It takes no branch for a key.
#[inline(always)]
fn choose<'a, K>(block: &[K], chosen: &'a mut [u16; BLOCK], is_wanted: impl Fn(&K) -> bool) -> &'a [u16] {
    let mut count = 0;
    for (number, key) in block.iter().enumerate() {
        chosen[count % BLOCK] = number as u16;
        count += usize::from(is_wanted(key));
    }
    &chosen[..count]
}

/// Turns the end of each key's places into their start, and writes the number of each key to its place.
///
/// # Safety
/// `order` must be the address of a `P` for each key, and `starts` must hold the ends.
unsafe fn sort<K: Integer, P: Integer>(keys: &[K], starts: &mut [P], order: usize, executor: &dyn Executor) {
    // A thread takes the keys of one range, so that it shares no cache line with another.
    let threads = threads_for(executor, NANOS_PER_KEY * keys.len() as f64).min(MOST_THREADS);
    let boundary = |thread: usize| starts.partition_point(|end| end.get() * threads < thread * keys.len());
    let boundaries: Vec<usize> = (0..threads).map(boundary).chain([starts.len()]).collect();
    let address = starts.as_mut_ptr() as usize;
    let work = |thread: usize| {
        let own @ Range { start, .. } = boundaries[thread]..boundaries[thread + 1];
        // SAFETY: the ranges lie within `starts`, and do not meet.
        let ends = unsafe { slice::from_raw_parts_mut((address as *mut P).add(start), own.len()) };
        let (mut chosen, mut places) = ([0; BLOCK], [order as *mut P; BLOCK]);
        for (first, block) in (0..keys.len()).step_by(BLOCK).zip(keys.chunks(BLOCK)).rev() {
            // The processor does not foresee a step back.
            keys[first.saturating_sub(BLOCK)..first]
                .iter()
                .step_by(LINE / size_of::<K>())
                .for_each(|key| prefetch(key));
            let chosen = choose(block, &mut chosen, |key| key.get().wrapping_sub(start) < own.len());
            // Each key's places are given out from its end, which leaves its start. Stores would wait for their lines
            // one by one, so these are asked for first.
            for (&number, place) in chosen.iter().zip(&mut places).rev() {
                let end = &mut ends[block[usize::from(number)].get() - start];
                *end = P::new(end.get() - 1);
                *place = (order as *mut P).wrapping_add(end.get());
                prefetch(*place);
            }
            for (&number, place) in chosen.iter().zip(&places).rev() {
                // SAFETY: the place is below the number of keys, and is given out once.
                unsafe { place.write(P::new(first + usize::from(number))) };
            }
        }
    };
    if threads == 1 { work(0) } else { executor.run(threads, &work) }
}
