//! Grouping on a GPU: the launches of a radix sort, and their scratch arrays.

use std::sync::Arc;

use fuselane_cuda::Stream;
use fuselane_graph::{DType, Layout, Sorting, SortingKind};
use fuselane_ir::Cell;
use fuselane_lower::gpu::sorting::{Class, DIGIT_BITS, DIGITS, Step, THREADS, TILE, Word, kernel};

use super::cache::KernelCache;
use super::gpu::{Code, architecture_of, group_count};
use crate::{Backend, Result};

static KERNELS: KernelCache<(Class, Backend), Code> = KernelCache::new(usize::MAX);

const NUMBERS: usize = Word::Keys as usize;

/// An array's number, and an offset in bytes.
type Place = (usize, usize);

struct Launch {
    class: Class,
    code: Arc<Code>,
    groups: u32,
    numbers: [usize; NUMBERS],
    places: [Place; 6],
}

pub struct GpuSorting {
    backend: Backend,
    launches: Vec<Launch>,
}

impl GpuSorting {
    pub fn new(sorting: &Sorting, arrays: &mut Vec<Layout>, backend: Backend) -> Result<Self> {
        let ((array, offset, source), target) = (sorting.sources[0].clone(), arrays[sorting.target].clone());
        let is_search = sorting.kind == SortingKind::Search;
        let cells = [source.dtype, target.dtype].map(|dtype| if dtype == DType::Int32 { Cell::I32 } else { Cell::I64 });
        let (length, tiles, given) = (source.count(), source.count().div_ceil(TILE), (array, offset as usize));
        let counted = target.count() - if is_search { 0 } else { length };
        let mut launches = Vec::new();
        let mut add = |step, is_first, groups: usize, numbers, places| {
            let class = Class { step, is_first, cells };
            let code = KERNELS.get(&(class, backend), || Code::new(&kernel(class).verified(), backend))?;
            launches.push(Launch { class, code, groups: group_count(groups)?, numbers, places });
            Result::Ok(())
        };
        let mut scratch = |dtype, count: usize| {
            arrays.push(Layout::contiguous(dtype, &[count]));
            (arrays.len() - 1, 0)
        };
        let digits = if is_search { 0 } else { counted.next_power_of_two().ilog2().div_ceil(DIGIT_BITS).max(1) };
        let has_counts = digits > 0 && tiles > 1;
        let [counts, totals] =
            [tiles, 1].map(|columns| scratch(target.dtype, (DIGITS + 1) * columns * usize::from(has_counts)));
        let order = (sorting.target, counted * target.dtype.size());
        // The buffers take turns, so that the last digit leaves its values in the order.
        let key_buffers = [0, 1].map(|buffer| scratch(source.dtype, length * usize::from(digits > buffer)));
        let value_buffers = [order, scratch(target.dtype, length * usize::from(digits > 1))];
        let (mut keys, mut values) = (given, given);
        for digit in 0..digits {
            let (buffer, is_first) = ((digits - 1 - digit) as usize % 2, digit == 0);
            let numbers = [length, tiles, (digit * DIGIT_BITS) as usize];
            let places = [keys, values, key_buffers[buffer], value_buffers[buffer], counts, totals];
            if has_counts {
                add(Step::Count, is_first, tiles, numbers, places)?;
                add(Step::Scan, is_first, DIGITS + usize::from(is_first), numbers, places)?;
            }
            add(if has_counts { Step::Move } else { Step::MoveAlone }, is_first, tiles, numbers, places)?;
            (keys, values) = (key_buffers[buffer], value_buffers[buffer]);
        }
        let (step, threads) = if has_counts { (Step::Finish, counted.max(length)) } else { (Step::Search, counted) };
        let places = [keys, given, (sorting.target, 0), order, counts, totals];
        add(step, false, threads.div_ceil(THREADS), [length, counted, 0], places)?;
        Ok(Self { backend, launches })
    }

    /// The schedule in words, the IR, and the PTX.
    pub fn describe(&self) -> Result<[String; 3]> {
        let architecture = architecture_of(self.backend)?;
        let kernels = self.launches.iter().map(|launch| kernel(launch.class));
        let steps: Vec<String> =
            self.launches.iter().map(|launch| format!("{:?}", launch.class.step).to_lowercase()).collect();
        Ok([
            steps.join(", then "),
            kernels.clone().map(|kernel| kernel.to_string()).collect(),
            kernels.map(|kernel| fuselane_cuda::emit(&kernel, architecture)).collect::<Vec<_>>().join("\n"),
        ])
    }

    /// # Safety
    /// The arrays must be valid at these addresses until the kernels have run, and the keys within their range.
    pub unsafe fn run(&self, arrays: &[usize], stream: Stream) -> Result<()> {
        for Launch { code, groups, numbers, places, .. } in &self.launches {
            let addresses = places.map(|(array, offset)| arrays[array] + offset);
            let words: [u64; NUMBERS + 6] = std::array::from_fn(|word| {
                numbers.get(word).map_or_else(|| addresses[word - NUMBERS], |&number| number) as u64
            });
            // SAFETY: the scratch arrays have the sizes that the steps need.
            unsafe { code.launch(*groups, THREADS as u32, &words, stream)? };
        }
        Ok(())
    }
}
