//! Many runs of programs as a few launches.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::gpu::{Member, Table};
use super::kernel::{Launch, Scalars};
use super::memory::advise_huge_pages;
use super::threads::share;
use super::{Context, Program, faults};
use crate::Result;
use crate::stats::LAUNCHES;

/// Threads share a CPU's work in units of about this many nanoseconds.
const UNIT_NANOS: f64 = 500.0;
/// What a launch costs beside its kernel.
const LAUNCH_NANOS: f64 = 100.0;

struct Item<'a> {
    program: &'a Program,
    /// Its places in the batch's lists. The temporaries follow its arrays.
    arrays: Range<usize>,
    scalars: Range<usize>,
    /// Its place in the scratch memory.
    scratch: usize,
    /// It runs as a whole, by itself.
    is_apart: bool,
}

/// Runs of programs for one back end, with the same outcome as one after another. The kernels of different runs share
/// launches and threads, unless one writes what another uses.
#[derive(Default)]
pub struct Batch<'a> {
    items: Vec<Item<'a>>,
    arrays: Vec<usize>,
    scalars: Vec<u64>,
    scratch_bytes: usize,
    nanos: f64,
    /// The caller knows that no array which a run writes overlaps another, other than as that run's own input.
    is_disjoint: bool,
}

impl<'a> Batch<'a> {
    /// An empty batch. One that [`is_disjoint`](Self::is_disjoint) stays so on the same arrays, which spares the checks.
    pub fn new(runs: usize, is_disjoint: bool) -> Self {
        let (items, arrays, scalars) =
            (Vec::with_capacity(runs), Vec::with_capacity(32 * runs), Vec::with_capacity(8 * runs));
        Self { items, arrays, scalars, is_disjoint, ..Self::default() }
    }

    /// Adds a run, with the arguments of [`Program::run`].
    #[inline]
    pub fn push(
        &mut self,
        program: &'a Program,
        arrays: impl IntoIterator<Item = usize>,
        scalars: &[u64],
    ) -> Result<()> {
        let (first_array, first_scalar) = (self.arrays.len(), self.scalars.len());
        self.arrays.extend(arrays);
        self.scalars.extend_from_slice(scalars);
        let given = &self.arrays[first_array..];
        let is_spoiled = !self.is_disjoint && program.is_spoiled(given);
        let bytes = if is_spoiled { program.scratch_bytes(given)? } else { program.temporary_bytes };
        let shares = |launch: &Launch| match launch {
            Launch::Gpu(launch) => launch.stages.len() == 1,
            _ => matches!(launch, Launch::Cpu(_)),
        };
        let is_apart = is_spoiled || program.checking > 0 || !program.launches().all(shares);
        self.arrays.extend(program.with_temporaries(&[], self.scratch_bytes));
        let (arrays, scalars) = (first_array..self.arrays.len(), first_scalar..self.scalars.len());
        self.items.push(Item { program, arrays, scalars, scratch: self.scratch_bytes, is_apart });
        self.scratch_bytes = self.scratch_bytes.saturating_add(bytes).min(isize::MAX as usize / 2);
        self.nanos += program.nanos();
        Ok(())
    }

    /// The scratch memory that all runs need together.
    pub fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    /// Roughly how many nanoseconds the runs keep one thread busy.
    pub fn nanos(&self) -> f64 {
        self.nanos
    }

    /// After a run, whether the arrays were found to be disjoint.
    pub fn is_disjoint(&self) -> bool {
        self.is_disjoint
    }

    /// Whether a run writes what another uses.
    fn interferes(&self) -> bool {
        let spans = |are_outputs: bool| {
            self.items.iter().enumerate().flat_map(move |(number, Item { program, arrays, .. })| {
                let (inputs, given) = (program.inputs().len(), &self.arrays[arrays.start..][..program.spans.len()]);
                let own = if are_outputs { inputs..given.len() } else { 0..inputs };
                let own = own.filter(move |&array| are_outputs || !program.is_output_too(array, given));
                own.map(move |array| {
                    (given[array].wrapping_add_signed(program.spans[array].start), program.spans[array].len(), number)
                })
            })
        };
        let mut written: Vec<_> = spans(true).filter(|&(_, bytes, _)| bytes > 0).collect();
        written.sort_unstable();
        let meets_write = |(start, bytes, number): (usize, usize, usize)| {
            let later = &written[written.partition_point(|&(other, bytes, _)| other + bytes <= start)..];
            bytes > 0 && later.iter().take_while(|other| other.0 < start + bytes).any(|other| other.2 != number)
        };
        written.windows(2).any(|pair| pair[0].0 + pair[0].1 > pair[1].0) || spans(false).any(meets_write)
    }

    fn scalars_of(&self, item: &Item<'_>) -> Scalars<'_> {
        Scalars { given: &self.scalars[item.scalars.clone()], fault_record: 0 }
    }

    /// Runs all; on a GPU, queues them.
    ///
    /// # Safety
    /// As for [`Program::run`], for each run, with [`scratch_bytes`](Self::scratch_bytes) of scratch memory.
    pub unsafe fn run(&mut self, context: &Context<'_>) -> Result<()> {
        faults::raise_gpu_faults()?;
        let in_turn = self.items.len() == 1 || (!self.is_disjoint && self.interferes());
        self.is_disjoint = !in_turn && self.items.iter().all(|item| !item.is_apart);
        let scratch = context.scratch.unwrap_or(0);
        for item in &self.items {
            self.arrays[item.arrays.clone()][item.program.spans.len()..]
                .iter_mut()
                .for_each(|offset| *offset += scratch);
        }
        let (apart, shared): (Vec<&Item>, Vec<&Item>) = self.items.iter().partition(|item| in_turn || item.is_apart);
        // A round holds one launch of each run.
        let mut rounds: Vec<Vec<(&Item, &Launch)>> = Vec::new();
        for kernel in 0..shared.iter().map(|item| item.program.kernels.len()).max().unwrap_or(0) {
            let launches =
                |item: &Item<'a>| item.program.kernels.get(kernel).map_or(&[][..], |kernel| &kernel.launches);
            for number in 0..shared.iter().map(|item| launches(item).len()).max().unwrap_or(0) {
                rounds.push(shared.iter().filter_map(|&item| Some((item, launches(item).get(number)?))).collect());
            }
        }
        let tables = rounds.iter().map(|round| self.tables(round)).collect::<Result<Vec<_>>>()?;
        for item in apart {
            let (arrays, scratch) =
                (&self.arrays[item.arrays.start..][..item.program.spans.len()], Some(scratch + item.scratch));
            // SAFETY: the caller vouches for the arrays, and the run has its own part of the scratch memory.
            unsafe { item.program.run(arrays, self.scalars_of(item).given, &Context { scratch, ..*context })? };
        }
        for item in shared {
            let advise =
                |&(array, bytes)| advise_huge_pages(self.arrays[item.arrays.start + array], bytes, context.executor);
            item.program.large_outputs.iter().for_each(|large: &(usize, usize)| advise(large));
        }
        for (round, tables) in rounds.iter().zip(&tables) {
            // SAFETY: the caller vouches for the arrays, and no run writes what another uses.
            unsafe {
                tables.iter().try_for_each(|table| table.launch(context.stream))?;
                if tables.is_empty() {
                    self.run_on_cpu(round, context);
                }
            }
            LAUNCHES.fetch_add(tables.len().max(1) as u64, Relaxed);
        }
        Ok(())
    }

    /// The GPU launches of a round.
    fn tables<'s>(&'s self, round: &[(&'s Item<'a>, &'s Launch)]) -> Result<Vec<Table<'s>>> {
        let (mut members, mut tables) = (Vec::<Member>::with_capacity(round.len()), Vec::new());
        for &(item, launch) in round {
            if let Launch::Gpu(launch) = launch {
                let arrays = &self.arrays[item.arrays.clone()];
                members.push((launch, launch.prepare(arrays)?, arrays, self.scalars_of(item)));
            }
        }
        members.sort_by_key(|member| member.1.class_number());
        for mut class in members.chunk_by(|a, b| a.1.class_number() == b.1.class_number()) {
            while !class.is_empty() {
                tables.push(Table::new(&mut class)?);
            }
        }
        Ok(tables)
    }

    unsafe fn run_on_cpu(&self, round: &[(&Item<'_>, &Launch)], context: &Context<'_>) {
        let (mut units, mut nanos, mut jobs) = (0, 0.0, Vec::with_capacity(round.len()));
        for &(item, launch) in round {
            if let Launch::Cpu(launch) = launch {
                let own = units..units + ((launch.nanos + LAUNCH_NANOS) / UNIT_NANOS).ceil() as usize;
                (units, nanos) = (own.end, nanos + launch.nanos + LAUNCH_NANOS);
                jobs.push((own, launch, item));
            }
        }
        share(context.executor, units, nanos, &|range| {
            let first = jobs.partition_point(|(own, ..)| own.end <= range.start);
            for (own, launch, item) in jobs[first..].iter().take_while(|(own, ..)| own.start < range.end) {
                let tile = |unit: usize| (unit.clamp(own.start, own.end) - own.start) * launch.tiles / own.len();
                let tiles = tile(range.start)..tile(range.end);
                if !tiles.is_empty() {
                    // SAFETY: the caller vouches for the arrays, and disjoint units have disjoint tiles.
                    unsafe {
                        launch.run_range(tiles, &launch.words(&self.arrays[item.arrays.clone()], self.scalars_of(item)))
                    };
                }
            }
        });
    }
}

impl Program {
    /// Whether an input is the very array that an output is.
    fn is_output_too(&self, input: usize, arrays: &[usize]) -> bool {
        (self.inputs().len()..arrays.len())
            .any(|output| (arrays[output], &self.spans[output]) == (arrays[input], &self.spans[input]))
    }
}
