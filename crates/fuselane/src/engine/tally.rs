//! Sums by key in one pass, without sorting. They add up in the order of the kernels over segments, so the bits agree.

use std::ops::Add;

use fuselane_lower::cpu::segments::CHUNK_BITS;

use super::sorting::Integer;
use super::threads::with_ieee_arithmetic;
use crate::{Error, Result};

/// The elements of a chunk, and the chunks of a run.
const RUN: u32 = 1 << CHUNK_BITS;

#[derive(Clone, Copy)]
#[repr(C, packed)]
pub struct Unaligned<T>(T);

/// What most elements touch.
#[derive(Clone, Copy, Default)]
struct Open<T> {
    sum: T,
    count: u32,
}

/// The chunks that are whole.
#[derive(Clone, Copy, Default)]
struct Closed<T> {
    run: Open<T>,
    total: T,
}

fn zeros<T: Clone + Default>(count: usize) -> Result<Vec<T>> {
    let mut zeros = Vec::new();
    zeros.try_reserve_exact(count).map_err(|_| Error::OutOfMemory(count * size_of::<T>()))?;
    zeros.resize(count, T::default());
    Ok(zeros)
}

/// The numbers that share a key.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Row<T, const WIDTH: usize>([T; WIDTH]);

impl<T: Copy + Default, const WIDTH: usize> Default for Row<T, WIDTH> {
    fn default() -> Self {
        Self([T::default(); WIDTH])
    }
}

impl<T: Copy + Add<Output = T>, const WIDTH: usize> Add for Row<T, WIDTH> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(std::array::from_fn(|column| self.0[column] + other.0[column]))
    }
}

/// Each key has from one to four neighbouring values.
///
/// # Safety
/// `sums` must be writable for `count` values. It may overlap the rest, which is read first.
pub unsafe fn tally<K: Integer, T: Copy + Default + Add<Output = T>>(
    keys: &[Unaligned<K>],
    values: &[Unaligned<T>],
    sums: *mut T,
    count: usize,
) -> Result<()> {
    // SAFETY: the caller vouches for the sums, and a row is its values one after another.
    unsafe {
        match values.len() / keys.len() {
            1 => tally_rows(keys, values, sums, count),
            2 => tally_rows::<K, Row<T, 2>>(keys, values.align_to().1, sums.cast(), count / 2),
            3 => tally_rows::<K, Row<T, 3>>(keys, values.align_to().1, sums.cast(), count / 3),
            _ => tally_rows::<K, Row<T, 4>>(keys, values.align_to().1, sums.cast(), count / 4),
        }
    }
}

unsafe fn tally_rows<K: Integer, T: Copy + Default + Add<Output = T>>(
    keys: &[Unaligned<K>],
    values: &[Unaligned<T>],
    sums: *mut T,
    count: usize,
) -> Result<()> {
    let (mut open, mut closed) = (zeros::<Open<T>>(count)?, zeros::<Closed<T>>(count)?);
    with_ieee_arithmetic(|| {
        for (&Unaligned(key), &Unaligned(value)) in keys.iter().zip(values) {
            let Some(own) = open.get_mut(key.get()) else { continue };
            *own = Open { sum: own.sum + value, count: own.count + 1 };
            if own.count == RUN {
                let Closed { run, total } = &mut closed[key.get()];
                *run = Open { sum: run.sum + std::mem::take(own).sum, count: run.count + 1 };
                if run.count == RUN {
                    *total = *total + std::mem::take(run).sum;
                }
            }
        }
        for (key, (rest, Closed { run, total })) in open.into_iter().zip(closed).enumerate() {
            // SAFETY: the caller vouches for the place.
            unsafe { sums.add(key).write(total + run.sum + rest.sum) };
        }
    });
    Ok(())
}
