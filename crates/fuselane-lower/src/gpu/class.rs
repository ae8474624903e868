//! Chooses how a domain is spread over GPU threads.

use fuselane_graph::Shape;
use smallvec::SmallVec;

use crate::{Domain, Walk};

/// The threads of a group.
pub const GROUP_SIZE: u32 = 256;
/// The most bytes that a thread moves with one instruction.
const VECTOR_BYTES: usize = 16;
const MOST_LANES: usize = 8;
/// The lanes of a thread that is not moving one vector of the widest type.
const FEW_LANES: usize = 4;
const SHARED_BYTES: usize = 40 << 10;
/// Narrower than this, most of a tile would be idle.
const LEAST_TILED_EXTENT: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Stride {
    Zero,
    One,
    Any,
}

/// What a kernel knows of one operand's layout.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Reach {
    pub strides: SmallVec<[Stride; 4]>,
    /// Its index is the position's own number.
    pub is_dense: bool,
    /// A thread's neighbouring lanes can move as one vector.
    pub is_aligned: bool,
    /// It passes through shared memory, to be read along one dimension and used along another.
    pub is_transposed: bool,
}

/// All that a GPU kernel knows of its domain.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Class {
    pub(super) operands: Vec<Reach>,
    pub(super) needs_wide_index: bool,
    pub(super) lanes: u16,
    /// A thread's lanes are neighbours. Otherwise neighbouring threads are, lane by lane.
    pub(super) is_packed: bool,
    /// Neighbouring lanes never straddle the end of a row.
    pub(super) has_whole_rows: bool,
    /// Each group handles a square of the last two dimensions.
    pub(super) tile_side: Option<u8>,
}

/// The meaning of an argument word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Word {
    /// The address of an operand.
    Address(usize),
    /// One of the formula's scalars.
    Scalar(usize),
    /// The number of positions.
    Count,
    /// The size of a dimension.
    Extent(usize),
    /// An operand's stride along a dimension, in elements.
    Stride(usize, usize),
    /// The number of positions, or of tiles, along a dimension.
    Radix(usize),
    /// With [`Shift`](Self::Shift), divides by the radix.
    Multiplier(usize),
    /// See [`Multiplier`](Self::Multiplier).
    Shift(usize),
}

/// A domain, ready for launching.
#[derive(Clone, Debug)]
pub struct Launch {
    /// The class of the kernel that it needs.
    pub class: Class,
    /// The number of groups.
    pub groups: usize,
    domain: Domain,
    radices: Shape,
}

impl Launch {
    /// `alignments` holds, for each operand, a power of two that divides its address. Addresses and strides must be
    /// multiples of the element size.
    pub fn new(domain: Domain, alignments: &[usize]) -> Self {
        let mut transposed = domain.clone();
        let tile_side = transposed.gather_transposed().then(|| tile_side(&transposed)).flatten();
        let domain = if tile_side.is_some() { transposed } else { domain };
        let last = domain.rank() - 1;

        let moving = domain.operands.iter().filter(|walk| walk.strides[last] != 0);
        let vector_lanes = (VECTOR_BYTES / moving.map(|walk| walk.size).max().unwrap_or(1)).min(MOST_LANES);
        let lanes = if tile_side.is_some() { FEW_LANES } else { vector_lanes };
        let first_run = last - usize::from(tile_side.is_some());
        let has_whole_rows = last == 0 || domain.extents[first_run..].iter().all(|extent| extent.is_multiple_of(lanes));

        let mut shared_bytes = 0;
        let reach = |(operand, walk): (usize, &Walk)| {
            let is_transposed = tile_side.is_some_and(|side| {
                let wants = operand < domain.reads && is_transposed(walk);
                shared_bytes += if wants { tile_bytes(side.into(), walk.size) } else { 0 };
                wants && shared_bytes <= SHARED_BYTES
            });
            let run = last - usize::from(is_transposed);
            let vector = (lanes * walk.size).min(VECTOR_BYTES);
            let is_dense = tile_side.is_none() && domain.is_dense(walk, 0);
            let rows_are_aligned = walk.strides.iter().enumerate().all(|(dim, &stride)| {
                if dim == run { stride == walk.size as isize } else { stride.unsigned_abs().is_multiple_of(vector) }
            });
            let class_of = |&stride: &isize| match stride / walk.size as isize {
                0 => Stride::Zero,
                1 => Stride::One,
                _ => Stride::Any,
            };
            let is_aligned = alignments[operand] >= vector && (is_dense || (has_whole_rows && rows_are_aligned));
            Reach { strides: walk.strides.iter().map(class_of).collect(), is_dense, is_aligned, is_transposed }
        };
        let operands: Vec<Reach> = domain.operands.iter().enumerate().map(reach).collect();
        let is_packed = operands[domain.reads..].iter().all(|result| result.is_aligned);
        let lanes = if is_packed { lanes } else { FEW_LANES };

        let mut radices = domain.extents.clone();
        let groups = match tile_side {
            Some(side) => {
                radices[last - 1..].iter_mut().for_each(|radix| *radix = radix.div_ceil(side.into()));
                radices.iter().product()
            }
            None => domain.count().div_ceil(lanes * GROUP_SIZE as usize),
        };
        let needs_wide_index = needs_wide_index(&domain);
        let class = Class { operands, needs_wide_index, lanes: lanes as u16, is_packed, has_whole_rows, tile_side };
        Self { class, groups, domain, radices }
    }

    /// The value of a word that the domain determines, and 0 for an address or a scalar.
    pub fn word(&self, word: Word) -> u64 {
        let shift = |dim: usize| self.radices[dim].next_power_of_two().ilog2();
        match word {
            Word::Address(_) | Word::Scalar(_) => 0,
            Word::Count => self.domain.count() as u64,
            Word::Extent(dim) => self.domain.extents[dim] as u64,
            Word::Stride(operand, dim) => {
                let walk = &self.domain.operands[operand];
                (walk.strides[dim] / walk.size as isize) as u64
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

fn is_transposed(walk: &Walk) -> bool {
    matches!(walk.strides[..], [.., across, along] if across == walk.size as isize && along.abs() > across)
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
    let large_bytes: usize = transposed.map(|walk| tile_bytes(64, walk.size)).sum();
    let side = if narrowest > 32 && large_bytes <= SHARED_BYTES { 64 } else { 32 };
    (narrowest >= LEAST_TILED_EXTENT && large_bytes > 0).then_some(side)
}

/// Whether a position's number, also that of an idle thread past the end, or an index can exceed 31 bits.
fn needs_wide_index(domain: &Domain) -> bool {
    let limit = i32::MAX as usize - MOST_LANES * GROUP_SIZE as usize;
    let reach = |walk: &Walk| -> usize {
        walk.strides
            .iter()
            .zip(&domain.extents)
            .map(|(stride, extent)| stride.unsigned_abs() / walk.size * (extent - 1))
            .sum()
    };
    domain.count() > limit || domain.operands.iter().any(|walk| reach(walk) > limit)
}
