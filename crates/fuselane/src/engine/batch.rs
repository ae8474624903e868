//! Many runs of programs as a few launches.

use std::borrow::Borrow;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::gpu::VECTOR_ALIGNMENT;
use super::gpu_table::{Member, Table};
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

struct Item<P> {
    program: P,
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
pub struct Batch<P> {
    items: Vec<Item<P>>,
    arrays: Vec<usize>,
    scalars: Vec<u64>,
    scratch_bytes: usize,
    nanos: f64,
    /// The caller knows that no array which a run writes overlaps another, other than as that run's own input.
    is_disjoint: bool,
    /// The scratch memory that the temporaries' addresses are in.
    scratch: usize,
    rounds: Vec<Round>,
    /// The low bits of the addresses that the rounds were made for.
    alignments: Vec<u8>,
}

/// One launch of each of many runs.
struct Round {
    /// The places of a kernel in a program, and of a launch in that.
    launch: (usize, usize),
    items: Vec<usize>,
    /// Empty on the CPU.
    tables: Vec<Table>,
}

impl<P: Borrow<Program>> Item<P> {
    fn program(&self) -> &Program {
        self.program.borrow()
    }

    fn launch(&self, (kernel, launch): (usize, usize)) -> Option<&Launch> {
        self.program().kernels.get(kernel)?.launches.get(launch)
    }
}

impl<P: Borrow<Program> + Sync> Batch<P> {
    /// An empty batch. One that [`is_disjoint`](Self::is_disjoint) stays so on the same arrays, which spares the checks.
    pub fn new(runs: usize, is_disjoint: bool) -> Self {
        let (items, arrays, scalars) =
            (Vec::with_capacity(runs), Vec::with_capacity(32 * runs), Vec::with_capacity(8 * runs));
        let (rounds, alignments) = Default::default();
        Self { items, arrays, scalars, scratch_bytes: 0, nanos: 0.0, is_disjoint, scratch: 0, rounds, alignments }
    }

    /// Adds a run, with the arguments of [`Program::run`].
    #[inline]
    pub fn push(&mut self, owner: P, arrays: impl IntoIterator<Item = usize>, scalars: &[u64]) -> Result<()> {
        let (program, first_array, first_scalar) = (owner.borrow(), self.arrays.len(), self.scalars.len());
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
        self.arrays.extend(program.with_temporaries(&[], self.scratch + self.scratch_bytes));
        let (arrays, scalars) = (first_array..self.arrays.len(), first_scalar..self.scalars.len());
        self.nanos += program.nanos();
        self.items.push(Item { program: owner, arrays, scalars, scratch: self.scratch_bytes, is_apart });
        self.scratch_bytes = self.scratch_bytes.saturating_add(bytes).min(isize::MAX as usize / 2);
        Ok(())
    }

    /// How many runs it has.
    pub fn runs(&self) -> usize {
        self.items.len()
    }

    /// The addresses and scalars of a run. A batch that [`is_disjoint`](Self::is_disjoint) may run again with others,
    /// which must be so too.
    #[inline]
    pub fn arguments(&mut self, run: usize) -> (&mut [usize], &mut [u64]) {
        let item = &self.items[run];
        (&mut self.arrays[item.arrays.start..][..item.program().spans.len()], &mut self.scalars[item.scalars.clone()])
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
            self.items.iter().enumerate().flat_map(move |(number, item)| {
                let program = item.program();
                let (inputs, given) =
                    (program.inputs().len(), &self.arrays[item.arrays.start..][..program.spans.len()]);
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

    fn scalars_of(&self, item: &Item<P>) -> Scalars<'_> {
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
        let shift = scratch.wrapping_sub(std::mem::replace(&mut self.scratch, scratch));
        for item in self.items.iter().filter(|_| shift != 0) {
            let temporaries = &mut self.arrays[item.arrays.clone()][item.program().spans.len()..];
            temporaries.iter_mut().for_each(|address| *address = address.wrapping_add(shift));
        }
        let alignments: Vec<u8> = self.arrays.iter().map(|address| (address % VECTOR_ALIGNMENT) as u8).collect();
        if !self.is_disjoint || alignments != self.alignments {
            self.rounds = if in_turn { Vec::new() } else { self.rounds()? };
            self.alignments = alignments;
        }
        for item in &self.items {
            let (program, arrays) = (item.program(), &self.arrays[item.arrays.clone()]);
            if in_turn || item.is_apart {
                let context = Context { scratch: Some(scratch + item.scratch), ..*context };
                // SAFETY: the caller vouches for the arrays, and the run has its own part of the scratch memory.
                unsafe { program.run(&arrays[..program.spans.len()], self.scalars_of(item).given, &context)? };
            } else {
                let advise =
                    |&(array, bytes): &(usize, usize)| advise_huge_pages(arrays[array], bytes, context.executor);
                program.large_outputs.iter().for_each(advise);
            }
        }
        for round in 0..self.rounds.len() {
            let tables = &mut self.rounds[round].tables;
            LAUNCHES.fetch_add(tables.len().max(1) as u64, Relaxed);
            // SAFETY: the caller vouches for the arrays, and no run writes what another uses.
            unsafe {
                tables.iter_mut().try_for_each(|table| table.launch(&self.arrays, &self.scalars, context.stream))?;
                if tables.is_empty() {
                    self.run_on_cpu(&self.rounds[round], context);
                }
            }
        }
        Ok(())
    }

    fn rounds(&self) -> Result<Vec<Round>> {
        let shared = || self.items.iter().enumerate().filter(|(_, item)| !item.is_apart);
        let mut rounds = Vec::new();
        for kernel in 0..shared().map(|(_, item)| item.program().kernels.len()).max().unwrap_or(0) {
            for launch in (0..).map(|number| (kernel, number)) {
                let items: Vec<usize> =
                    shared().filter(|(_, item)| item.launch(launch).is_some()).map(|(number, _)| number).collect();
                if items.is_empty() {
                    break;
                }
                rounds.push(Round { tables: self.tables(&items, launch)?, launch, items });
            }
        }
        Ok(rounds)
    }

    /// The GPU launches of a round.
    fn tables(&self, items: &[usize], launch: (usize, usize)) -> Result<Vec<Table>> {
        let (mut members, mut tables) = (Vec::with_capacity(items.len()), Vec::new());
        for item in items.iter().map(|&item| &self.items[item]) {
            if let Some(Launch::Gpu(launch)) = item.launch(launch) {
                let variant = launch.prepare(&self.arrays[item.arrays.clone()])?;
                members.push(Member {
                    launch,
                    variant,
                    first_array: item.arrays.start,
                    first_scalar: item.scalars.start,
                });
            }
        }
        members.sort_by_key(|member| member.variant.class_number());
        for mut class in members.chunk_by(|a, b| a.variant.class_number() == b.variant.class_number()) {
            while !class.is_empty() {
                tables.push(Table::new(&mut class)?);
            }
        }
        Ok(tables)
    }

    unsafe fn run_on_cpu(&self, round: &Round, context: &Context<'_>) {
        let (mut units, mut nanos, mut jobs) = (0, 0.0, Vec::with_capacity(round.items.len()));
        for item in round.items.iter().map(|&item| &self.items[item]) {
            if let Some(Launch::Cpu(launch)) = item.launch(round.launch) {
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
