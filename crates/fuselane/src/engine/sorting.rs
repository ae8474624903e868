//! Grouping on the CPU: a counting sort, and the search in keys that are sorted.

use std::ops::Range;
use std::slice;

use fuselane_graph::{DType, Layout, Sorting};

use super::threads::{Executor, threads_for};

/// Each thread reads all keys, so more would gain little.
const MOST_THREADS: usize = 8;
const NANOS_PER_KEY: f64 = 1.5;
const BLOCK: usize = 512;

trait Integer: Copy + Default + Ord + Send + Sync {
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
    source: Layout,
    target: Layout,
}

impl CpuSorting {
    pub fn new(sorting: Sorting, arrays: &[Layout]) -> Self {
        Self { sorting, source: arrays[sorting.source].clone(), target: arrays[sorting.target].clone() }
    }

    pub fn nanos(&self) -> f64 {
        NANOS_PER_KEY * self.target.count() as f64
    }

    /// # Safety
    /// The two arrays must be valid and aligned at their addresses, and the source must have been written.
    pub unsafe fn run(&self, arrays: &[usize], executor: &dyn Executor) {
        // SAFETY: each arm names the arrays' own types.
        unsafe {
            match [self.source.dtype, self.target.dtype].map(|dtype| dtype == DType::Int32) {
                [true, true] => self.run_as::<u32, u32>(arrays, executor),
                [true, false] => self.run_as::<u32, u64>(arrays, executor),
                [false, true] => self.run_as::<u64, u32>(arrays, executor),
                [false, false] => self.run_as::<u64, u64>(arrays, executor),
            }
        }
    }

    unsafe fn run_as<K: Integer, P: Integer>(&self, arrays: &[usize], executor: &dyn Executor) {
        let (target, length) = (arrays[self.sorting.target] as *mut P, self.source.count());
        let counted = self.target.count() - if self.sorting.is_search { 0 } else { length };
        // SAFETY: the caller vouches for the arrays, and the counts are written before they are read.
        let (keys, counts) = unsafe {
            target.write_bytes(0, counted);
            (
                slice::from_raw_parts(arrays[self.sorting.source] as *const K, length),
                slice::from_raw_parts_mut(target, counted),
            )
        };
        let is_sorted = self.sorting.is_search || is_sorted(keys);
        if is_sorted {
            search(keys, counts);
        }
        let order = target.wrapping_add(counted) as usize;
        // SAFETY: the order follows the counts, and has a place for each key. Threads write different places.
        let put = |place: usize, key: usize| unsafe { (order as *mut P).add(place).write(P::new(key)) };
        if !is_sorted {
            sort(keys, counts, &put, executor);
        } else if !self.sorting.is_search {
            (0..length).for_each(|place| put(place, place));
        }
    }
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

/// Makes `starts`, which are zeros, the first place of each key, and calls `put` with each place and its key's number.
fn sort<K: Integer, P: Integer>(
    keys: &[K],
    starts: &mut [P],
    put: &(impl Fn(usize, usize) + Sync),
    executor: &dyn Executor,
) {
    keys.iter().for_each(|key| starts[key.get()] = P::new(starts[key.get()].get() + 1));
    let mut total = 0;
    for end in &mut *starts {
        total += end.get();
        *end = P::new(total);
    }
    // Each key's places are given out from its end, which leaves its start.
    let place = |ends: &mut [P], key: usize, number: usize| {
        ends[key] = P::new(ends[key].get() - 1);
        put(ends[key].get(), number);
    };
    let threads = threads_for(executor, NANOS_PER_KEY * keys.len() as f64).min(MOST_THREADS);
    if threads == 1 {
        return keys.iter().enumerate().rev().for_each(|(number, key)| place(starts, key.get(), number));
    }
    // A thread takes the keys of one range, so that it shares no cache line with another.
    let boundary = |thread: usize| starts.partition_point(|end| end.get() * threads < thread * keys.len());
    let boundaries: Vec<usize> = (0..threads).map(boundary).chain([starts.len()]).collect();
    let address = starts.as_mut_ptr() as usize;
    executor.run(threads, &|thread| {
        let own @ Range { start, .. } = boundaries[thread]..boundaries[thread + 1];
        // SAFETY: the ranges lie within `starts`, and do not meet.
        let ends = unsafe { slice::from_raw_parts_mut((address as *mut P).add(start), own.len()) };
        let mut chosen = [0_u16; BLOCK];
        for (first, block) in (0..keys.len()).step_by(BLOCK).zip(keys.chunks(BLOCK)).rev() {
            let mut count = 0;
            for (number, key) in block.iter().enumerate() {
                chosen[count % BLOCK] = number as u16;
                count += usize::from(key.get().wrapping_sub(start) < ends.len());
            }
            for number in chosen[..count].iter().rev().map(|&number| usize::from(number)) {
                place(ends, block[number].get() - start, first + number);
            }
        }
    });
}
