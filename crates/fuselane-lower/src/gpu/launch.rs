//! Chooses how a domain is spread over GPU threads.

use std::ops::Range;

use fuselane_graph::{DType, Kind, LONGEST_COLUMN, LONGEST_ROW, Shape, Step};

use super::class::{Class, GROUP_SIZE, Reach, Rows, Schedule, Stride, Teams, Word};
use super::records::{TRIPLE, fields};
use super::reduce::{VISITS_AT_ONCE, visits_at_once};
use super::segments::{chunk_bits, members};
use crate::reduction::costly_steps;
use crate::{Chunking, Cut, Domain, Phase, Stage, Walk};

/// The most bytes that a thread moves with one instruction.
const VECTOR_BYTES: usize = 16;
const MOST_LANES: usize = 16;
/// The lanes of a thread that is not moving one vector of the widest type.
const FEW_LANES: usize = 4;
const SHARED_BYTES: usize = 40 << 10;
/// Narrower than this, most of a tile would be idle.
const LEAST_TILED_EXTENT: usize = 16;
/// From this length up, rows fill their last group well enough.
const LEAST_CUT_ROW: usize = 16384;
const WARP: usize = 32;
const GROUP: usize = GROUP_SIZE as usize;
/// Up to this length, one thread takes a whole row.
const SHORT_ROW: usize = 8;
const MOST_ROW_THREADS: usize = 512;
const MOST_VISITS: usize = 5;
const LONGEST_RUN: usize = 16;
/// The elements of a short row that a thread takes.
const THREAD_SHARE: usize = 16;
/// The elements of a row that a thread keeps in registers.
const MOST_KEPT: usize = 40;
const MOST_PREFETCHED: usize = 2;
const LEADS_IN_CACHE: usize = 16;

/// A stage, ready for launching.
#[derive(Clone, Debug)]
pub struct Launch {
    /// The class of the kernel that it needs.
    pub class: Class,
    /// The number of groups.
    pub groups: usize,
    domain: Domain,
    radices: Shape,
    lead: usize,
}

/// Marks the reads that go through memory in order, in whole vectors. Many of them keep it busy by themselves.
fn prefetch(class: &mut Class, domain: &Domain) {
    let is_in_order =
        |walk: &&Walk| domain.step(walk, 0..domain.rank()) == Some(walk.unit()) && walk.indexed.is_empty();
    let reads = &domain.operands[..domain.reads];
    let pays = class.is_packed && reads.iter().filter(is_in_order).count() <= MOST_PREFETCHED;
    for (reach, walk) in class.operands.iter_mut().zip(reads) {
        reach.is_prefetched = pays && reach.is_aligned && reach.field.is_none() && is_in_order(&walk);
    }
}

fn goes_along(domain: &Domain) -> bool {
    // Stores are far slower than loads when each thread goes its own way.
    let stores_rows = domain.operands[domain.reads..].iter().any(|walk| !walk.is_still(domain.kept..domain.rank()));
    domain.is_along && domain.length() > if stores_rows { 2 } else { SHORT_ROW }
}

/// The positions of a chunk. For dense rows it fixes the order of combining, so it depends on nothing else.
fn chunk_length(domain: &Domain) -> usize {
    if goes_along(domain) {
        LONGEST_ROW / 4
    } else {
        (domain.length() / LONGEST_COLUMN).next_power_of_two().clamp(LONGEST_COLUMN / 2, 4 * LONGEST_COLUMN)
    }
}

/// How the rows of a stage should be cut, if they should.
pub fn chunking(stage: &Stage) -> Option<Chunking> {
    let (domain, is_along) = (&stage.domain, goes_along(&stage.domain));
    let is_long = domain.length() > if is_along { LONGEST_ROW } else { LONGEST_COLUMN };
    (is_long && stage.is_single_pass()).then(|| {
        let (count, cut) = match tiled(domain) {
            Some((domain, side)) => {
                (tile_counts(&domain, [side.into(); 2])[domain.kept..].iter().product(), Cut::Squares)
            }
            None => (domain.length().div_ceil(chunk_length(domain)), Cut::Even),
        };
        Chunking { count, is_along, cut }
    })
}

/// If tiles suit a domain, their side, and the domain with their dimensions last. Each is a chunk of a reduction.
fn tiled(domain: &Domain) -> Option<(Domain, u8)> {
    let mut turned = domain.clone();
    let dim = turned.gather_transposed().filter(|_| domain.operands.iter().all(|walk| walk.indexed.is_empty()))?;
    let side = tile_side(&turned).filter(|_| !domain.reduces() || (dim >= domain.kept && goes_along(domain)))?;
    Some((turned, side))
}

/// Whether a stage is worth a launch apart from the other pieces of its kernel, whose registers it then does not need.
pub fn needs_own_launch(Stage { domain, .. }: &Stage) -> bool {
    domain.reduces() || domain.count() >= if tiled(domain).is_some() { 1 << 16 } else { 1 << 22 }
}

/// For tiles of these extents in the last dimension and the one before.
fn tile_counts(domain: &Domain, tile: [usize; 2]) -> Shape {
    let mut counts = domain.extents.clone();
    counts.iter_mut().rev().zip(tile).for_each(|(count, extent)| *count = count.div_ceil(extent));
    counts
}

impl Launch {
    /// `alignments` holds, for each operand, a power of two that divides its address. Addresses and strides must be
    /// multiples of the element size. Only a launch that `is_alone` in its kernel may take much shared memory.
    pub fn new(stage: &Stage, alignments: &[usize], is_alone: bool) -> Self {
        if let Some(dim) = stage.domain.segment_dim {
            return Self::of_segments(stage, dim, alignments);
        }
        let (domain, tile_side) = match tiled(&stage.domain).filter(|_| is_alone) {
            Some((domain, side)) if stage.chunks.map_or(!domain.reduces(), |own| own.cut == Cut::Squares) => {
                (domain, Some(side))
            }
            _ if stage.domain.reduces() => return Self::of_rows(stage, alignments),
            _ => (stage.domain.clone(), None),
        };
        let last = domain.rank() - 1;
        let lanes = if tile_side.is_some() { FEW_LANES } else { vector_lanes(&domain, last, &[]) };
        let first_run = last - usize::from(tile_side.is_some());
        let has_whole_rows = last == 0 || domain.extents[first_run..].iter().all(|extent| extent.is_multiple_of(lanes));

        let mut shared_bytes = 0;
        let reach = |(operand, walk): (usize, &Walk)| {
            let is_transposed = tile_side.is_some_and(|side| {
                let wants = operand < domain.reads && is_transposed(walk);
                shared_bytes += if wants { tile_bytes(side.into(), walk.size()) } else { 0 };
                wants && shared_bytes <= SHARED_BYTES
            });
            let is_dense = tile_side.is_none() && domain.step(walk, 0..last + 1) == Some(walk.unit());
            let run = has_whole_rows.then_some(last - usize::from(is_transposed));
            Reach { is_transposed, ..reach(walk, alignments[operand], lanes, run, is_dense) }
        };
        let mut operands: Vec<Reach> = domain.operands.iter().enumerate().map(reach).collect();
        if tile_side.is_none() {
            for (reach, field) in operands.iter_mut().zip(fields(&domain, alignments, has_whole_rows.then_some(lanes)))
            {
                reach.is_aligned |= field.is_some_and(|field| field.width == TRIPLE);
                reach.field = field;
            }
        }
        let may_pack = operands[domain.reads..].iter().all(|result| result.is_aligned);
        let is_loose = |reach: &&Reach| !reach.is_aligned && reach.strides[last] != Stride::Zero;
        let is_ragged = !has_whole_rows && domain.extents[last] >= LEAST_CUT_ROW;
        let is_silent = !stage.formula.steps.iter().any(|(step, _)| matches!(step, Step::Effect(..)));
        let is_awkward = !may_pack || is_ragged || operands.iter().filter(is_loose).count() > 1;
        let strips = (tile_side.is_none() && is_silent && is_awkward)
            .then(|| strips(&domain, costly_steps(&stage.formula) > 0))
            .flatten();
        let is_packed = if domain.reduces() { has_whole_rows } else { may_pack && strips.is_none() };
        let lanes = strips.map_or(if is_packed { lanes } else { FEW_LANES }, |(_, lanes)| lanes);

        let (schedule, covered) = match (tile_side, strips) {
            (Some(side), _) => (Schedule::Tiled { side, kept: domain.kept }, [side.into(); 2]),
            (_, Some((threads, _))) => (Schedule::Strips(threads as u32), [threads * lanes, GROUP / threads]),
            _ => (Schedule::Flat, [1; 2]),
        };
        let mut radices = tile_counts(&domain, covered);
        if schedule == Schedule::Strips(GROUP_SIZE) {
            radices[last.saturating_sub(1)..].reverse();
        }
        let groups =
            radices.iter().product::<usize>().div_ceil(if schedule == Schedule::Flat { lanes * GROUP } else { 1 });
        let needs_wide_index = needs_wide_index(&domain);
        let mut class = Class {
            schedule,
            rank: last + 1,
            operands,
            needs_wide_index,
            lanes: lanes as u16,
            is_packed,
            has_whole_rows,
        };
        // Threads that compute for long have too few reads under way.
        if schedule == Schedule::Flat && costly_steps(&stage.formula) > 0 {
            prefetch(&mut class, &domain);
        }
        Self { class, groups, domain, radices, lead: 0 }
    }

    /// The order of combining follows from the shape and the types, and never from the alignment.
    fn of_rows(stage @ Stage { domain, formula, .. }: &Stage, alignments: &[usize]) -> Self {
        let is_partial = stage.is_partial();
        let (is_along, kept, accumulates) = (goes_along(domain), domain.kept, !formula.accumulated.is_empty());
        let count = if accumulates { domain.extents[0] } else { domain.count() / domain.length() };
        let run = if is_along { domain.rank() - 1 } else { kept - 1 };
        let lanes = vector_lanes(domain, run, &formula.accumulated).min(8);
        let is_packed = domain.extents[run].is_multiple_of(lanes) && (is_along || !domain.is_along);
        let lanes = match is_packed {
            true => lanes,
            false if is_along && domain.length() <= SHORT_ROW => 2,
            false => FEW_LANES,
        };
        let length = if is_partial { chunk_length(domain) } else { domain.length() };
        let (threads, visits) = if is_along {
            let vectors = length.div_ceil(lanes);
            // Sums over rows take the registers that more visits would.
            let busy = vectors.div_ceil(if accumulates { 2 } else { MOST_VISITS });
            // Each thread repeats the joining and the work for its row, but a visit should read whole sectors.
            let sharing = (length / THREAD_SHARE).clamp(if is_packed { 4 } else { 8 }, WARP);
            let threads = vectors.min(sharing).max(busy).next_power_of_two().min(MOST_ROW_THREADS);
            (threads, vectors.div_ceil(threads))
        } else {
            let side_by_side = count.div_ceil(lanes).min(WARP).next_power_of_two();
            let threads =
                if length <= SHORT_ROW { 1 } else { (GROUP / side_by_side).min((length / 4).next_power_of_two()) };
            (threads, length.div_ceil(threads))
        };
        let at_once = visits_at_once(formula);
        let is_kept = threads == 1 || (visits * lanes <= MOST_KEPT && (at_once == VISITS_AT_ONCE || !is_partial));
        let is_one_run = visits <= LONGEST_RUN;
        let visits = (visits <= SHORT_ROW && is_kept).then_some(visits as u8);
        let rows = Rows { kept, is_along, threads: threads as u32, visits, is_one_run, is_partial };
        let reach =
            |(walk, &alignment): (&Walk, &usize)| reach(walk, alignment, lanes, is_packed.then_some(run), false);
        let mut class = Class {
            schedule: Schedule::Rows(rows),
            rank: domain.rank(),
            operands: domain.operands.iter().zip(alignments).map(reach).collect(),
            needs_wide_index: needs_wide_index(domain),
            lanes: lanes as u16,
            is_packed,
            has_whole_rows: is_packed,
        };
        // Groups that take their rows in turn would wait for each.
        if is_along && accumulates {
            prefetch(&mut class, domain);
        }
        let blocks = count.div_ceil(class.group_size() as usize / threads * if is_along { 1 } else { lanes });
        let chunks = domain.length().div_ceil(length);
        let radices = domain.extents.iter().copied().chain([if is_along { chunks } else { blocks }]).collect();
        Self { class, groups: blocks * chunks, domain: domain.clone(), radices, lead: 0 }
    }

    /// A team takes a vector of columns. Only its size bears on the order of combining.
    fn of_segments(&Stage { ref domain, phase, .. }: &Stage, dim: usize, alignments: &[usize]) -> Self {
        let (run, members, mut radices) = (domain.kept - 1, members(domain), domain.extents.clone());
        let states: Vec<usize> = (domain.reads..domain.operands.len()).collect();
        let lanes = vector_lanes(domain, run, &states).min(8).min(1 << radices[run].trailing_zeros());
        let slots = domain.length() >> chunk_bits(domain);
        radices[dim] = radices[dim].max(slots) + 1;
        let needs_wide_index = needs_wide_index(&Domain { extents: radices.clone(), ..domain.clone() })
            || domain.count() > i32::MAX as usize / 16;
        radices[dim] = if phase == Phase::Whole { domain.extents[dim] } else { slots };
        let reach = |(walk, &alignment): (&Walk, &usize)| reach(walk, alignment, lanes, Some(run), false);
        let class = Class {
            schedule: Schedule::Segments(Teams { phase, dim, members }),
            rank: domain.rank(),
            operands: domain.operands.iter().zip(alignments).map(reach).collect(),
            needs_wide_index,
            lanes: lanes as u16,
            is_packed: true,
            has_whole_rows: true,
        };
        let threads = radices[..domain.kept].iter().product::<usize>() / lanes * members as usize;
        Self { class, groups: threads.div_ceil(GROUP), domain: domain.clone(), radices, lead: 0 }
    }

    /// For a GPU whose last cache has `cache_bytes`. Prefetches lead by about what all its threads read at once.
    pub fn leading(self, stage: &Stage, cache_bytes: usize) -> Self {
        let reads = self.class.operands.iter().zip(&self.domain.operands).filter(|(reach, _)| reach.is_prefetched);
        let bytes: usize = reads.map(|(_, walk)| walk.size()).sum();
        let lead = match stage.formula.accumulated.is_empty() {
            true => (cache_bytes / LEADS_IN_CACHE / bytes.max(1)).next_multiple_of(GROUP),
            // A group takes its rows in turn.
            false => self.domain.length(),
        };
        Self { lead: lead.min(self.domain.count()), ..self }
    }

    /// The value of a word that the domain determines, and otherwise 0.
    pub fn word(&self, word: Word) -> u64 {
        let (domain, shift) = (&self.domain, |dim: usize| self.radices[dim].next_power_of_two().ilog2());
        match word {
            Word::Address(_) | Word::Scalar(_) | Word::FirstGroup => 0,
            Word::Groups => self.groups as u64,
            Word::Count if domain.segment_dim.is_some() => self.radices[..domain.kept].iter().product::<usize>() as u64,
            Word::Count => domain.rows() as u64,
            Word::Length => domain.length() as u64,
            Word::Chunk => chunk_length(domain) as u64,
            Word::Lead => self.lead as u64,
            Word::Led => (domain.count() - self.lead) as u64,
            Word::ChunkStride(operand) => {
                (domain.operands[operand].chunk_stride / domain.operands[operand].unit()) as u64
            }
            Word::Extent(dim) => domain.extents[dim] as u64,
            Word::Stride(operand, dim) => {
                (domain.operands[operand].strides[dim] / domain.operands[operand].unit()) as u64
            }
            Word::Radix(dim) => self.radices[dim] as u64,
            Word::Shift(dim) => shift(dim).into(),
            Word::Multiplier(dim) => {
                // `2^(bits + shift) / radix` rounded up has one bit too many; the kernel adds that bit's share itself.
                let (bits, radix) = (if self.class.needs_wide_index { 64 } else { 32 }, self.radices[dim] as u128);
                ((((1 << shift(dim)) - radix) << bits) / radix + 1) as u64
            }
        }
    }
}

/// The threads and lanes of a strip, if there is one that leaves few of them idle. The rows of a stencil share reads.
fn strips(domain: &Domain, is_costly: bool) -> Option<(usize, usize)> {
    let mut extents = domain.extents.iter().rev().copied();
    let (length, rows) = (extents.next()?, extents.next().unwrap_or(1));
    let streams = domain.operands.iter().filter(|walk| walk.strides[domain.rank() - 1] != 0);
    let bytes: usize = streams.map(|walk| walk.size().max(4)).sum();
    // Stores to one sector should follow each other closely.
    let stores_runs = domain.operands[domain.reads..].iter().all(|walk| walk.strides.last() == Some(&walk.unit()));
    let most_lanes = match is_costly {
        true if domain.operands.iter().any(|walk| walk.dtype == DType::Float64) => 2,
        false if bytes <= 32 && stores_runs => 8,
        _ => FEW_LANES,
    };
    let fits = |&(threads, lanes): &(usize, usize)| {
        let covered = length.next_multiple_of(threads * lanes) * rows.next_multiple_of(GROUP / threads);
        length >= threads * lanes && 4 * length * rows >= 3 * covered && lanes <= most_lanes
    };
    [(WARP, 8), (WARP, 4), (GROUP, 8), (GROUP, 4), (WARP, 2), (GROUP, 2)].into_iter().find(fits)
}

/// The elements in a vector of the widest array that moves along `run`.
fn vector_lanes(domain: &Domain, run: usize, ignored: &[usize]) -> usize {
    let counted = domain.operands.iter().enumerate().filter(|(operand, _)| !ignored.contains(operand));
    let moving = counted.map(|(_, walk)| walk).filter(|walk| walk.strides[run] != 0 && !walk.is_counter());
    let lanes = (VECTOR_BYTES / moving.map(Walk::size).max().unwrap_or(4)).min(MOST_LANES);
    // An index is read and checked once for a thread, and its row is waited for in turn, so more of that row pays.
    let is_gathered = |walk: &Walk| !walk.indexed.is_empty() && walk.strides[run] != 0;
    let has_index =
        domain.segment_dim.is_none() || domain.operands.iter().filter(|walk| !walk.indexed.is_empty()).count() > 1;
    let doubles = has_index && domain.extents[run].is_multiple_of(8 * lanes) && domain.operands.iter().any(is_gathered);
    (lanes << usize::from(doubles)).min(MOST_LANES)
}

/// `run` is the dimension along which a thread's lanes lie, if they never straddle its end.
fn reach(walk: &Walk, alignment: usize, lanes: usize, run: Option<usize>, is_dense: bool) -> Reach {
    let vector = (lanes * walk.size()).min(VECTOR_BYTES);
    let keeps_alignment = |dims: Range<usize>| {
        walk.strides[dims].iter().chain([&walk.chunk_stride]).all(|stride| stride.unsigned_abs().is_multiple_of(vector))
    };
    let rows_are_aligned = run.is_some_and(|run| {
        walk.strides[run] == walk.unit() && keeps_alignment(0..run) && keeps_alignment(run + 1..walk.strides.len())
    });
    let class_of = |&stride: &isize| match stride / walk.unit() {
        0 => Stride::Zero,
        1 => Stride::One,
        _ => Stride::Any,
    };
    let is_aligned = alignment >= vector
        && (is_dense || rows_are_aligned)
        && !walk.is_counter()
        && walk.indexed.iter().all(|(_, stride)| stride.unsigned_abs().is_multiple_of(vector));
    Reach {
        strides: walk.strides.iter().map(class_of).collect(),
        is_counter: walk.is_counter(),
        is_dense,
        is_aligned,
        is_transposed: false,
        is_prefetched: false,
        field: None,
    }
}

fn is_transposed(walk: &Walk) -> bool {
    let is_plain = !walk.is_counter() && walk.size() < VECTOR_BYTES;
    is_plain && matches!(walk.strides[..], [.., across, along] if across == walk.unit() && along.abs() > across)
}

/// A row has one more 32-bit word than it needs, so that a column falls in different banks.
pub(super) fn tile_pitch(side: usize, size: usize) -> usize {
    side + 4_usize.div_ceil(size)
}

pub(super) fn tile_bytes(side: usize, size: usize) -> usize {
    side * tile_pitch(side, size) * size
}

fn tile_side(domain: &Domain) -> Option<u8> {
    let narrowest = domain.extents[domain.rank() - 2..].iter().copied().min()?;
    let transposed = domain.operands[..domain.reads].iter().filter(|walk| is_transposed(walk));
    let large_bytes: usize = transposed.map(|walk| tile_bytes(64, walk.size())).sum();
    let side = if narrowest > 32 && large_bytes <= SHARED_BYTES { 64 } else { 32 };
    (narrowest >= LEAST_TILED_EXTENT && large_bytes > 0).then_some(side)
}

/// Whether a position's number, also that of an idle thread past the end, or a cell's index can exceed 31 bits.
fn needs_wide_index(domain: &Domain) -> bool {
    let limit = i32::MAX as usize - 2 * LONGEST_ROW;
    let reach = |walk: &Walk| -> usize {
        let steps = walk
            .strides
            .iter()
            .zip(&domain.extents)
            .map(|(stride, extent)| (stride / walk.unit()).unsigned_abs() * (extent - 1));
        (steps.sum::<usize>() + 1) * if walk.dtype.kind() == Kind::Complex { 2 } else { 1 }
    };
    domain.count() > limit || domain.operands.iter().any(|walk| reach(walk) > limit)
}
