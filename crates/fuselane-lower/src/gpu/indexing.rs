//! From a thread's position to its operands' elements: what the GPU schedules share.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;

use fuselane_graph::{DType, Formula, Kind};
use fuselane_ir::{Access, Builder, Field, Pattern, Scalar, Type, Val};

use super::class::{Class, Stride, Word};
use crate::element::{Element, Stored, cell, doubled};
use crate::evaluate::Lanes;

/// The bytes that one request brings to the cache.
const SECTOR: usize = 32;

pub struct Indexer<'b> {
    pub builder: &'b Builder,
    pub class: &'b Class,
    pub formula: &'b Formula,
    pub types: Vec<DType>,
    /// The group's number among those of its piece.
    pub group: Val<'b>,
    pub piece: usize,
    /// In a batch, the first of its item's argument words.
    pub first_word: Option<Val<'b>>,
    pub words: &'b RefCell<Vec<(usize, Word)>>,
}

impl<'b> Indexer<'b> {
    pub fn reads(&self) -> usize {
        self.formula.reads()
    }

    pub fn argument(&self, word: Word, ty: Type) -> Val<'b> {
        let mut words = self.words.borrow_mut();
        let place = words.iter().position(|&known| known == (self.piece, word)).unwrap_or_else(|| {
            words.push((self.piece, word));
            words.len() - 1
        });
        self.first_word
            .map_or_else(|| self.builder.argument(place, ty), |first| self.builder.argument_from(first, place, ty))
    }

    fn index_type(&self) -> Scalar {
        if self.class.needs_wide_index { Scalar::I64 } else { Scalar::I32 }
    }

    /// An `I32` as an index.
    pub fn index(&self, value: Val<'b>) -> Val<'b> {
        value.convert(self.index_type())
    }

    /// An argument as an index.
    pub fn word(&self, word: Word) -> Val<'b> {
        self.argument(word, Type::uniform(self.index_type()))
    }

    /// The digits of `number` in the radices of these dimensions, outermost first. It divides by multiplying.
    pub fn digits(&self, mut number: Val<'b>, dims: Range<usize>) -> Vec<Val<'b>> {
        let mut digits = vec![number; dims.len()];
        for dim in (dims.start + 1..dims.end).rev() {
            let quotient = (number.mul_high(self.word(Word::Multiplier(dim))) + number) >> self.word(Word::Shift(dim));
            digits[dim - dims.start] = number - quotient * self.word(Word::Radix(dim));
            number = quotient;
        }
        digits[0] = number;
        digits
    }

    /// Asks the cache for what lies a lead ahead of the positions from `first` on, of which each of `threads` threads
    /// takes a `share`. It stays within the arrays: an address that is not mapped costs far more than the hint saves.
    pub fn prefetch(&self, first: Val<'b>, thread: Val<'b>, threads: i64, share: i64) {
        for read in (0..self.reads()).filter(|&read| self.class.operands[read].is_prefetched) {
            let (dtype, base) = (self.types[read], self.argument(Word::Address(read), Type::uniform(Scalar::I64)));
            let step = share.min((SECTOR / dtype.size()) as i64);
            for offset in (0..share).step_by(step as usize) {
                let index = first + thread * step + offset * threads;
                self.builder.when(index.lt(self.word(Word::Led)), || {
                    let access = Access::consecutive(cell(dtype), base, index + self.word(Word::Lead));
                    self.builder.prefetch(if dtype.kind() == Kind::Complex { doubled(access) } else { access });
                });
            }
        }
    }

    /// The elements at these coordinates.
    pub fn at(&self, lanes: u16, coordinates: Vec<Val<'b>>) -> Position<'_, 'b> {
        Position {
            indexer: self,
            lanes,
            coordinates,
            run: None,
            spacing: 1,
            number: None,
            chunk: None,
            mask: None,
            stores_if: None,
            terms: None,
            fetched: Vec::new(),
            fields: RefCell::default(),
        }
    }
}

/// The elements that a thread handles together.
#[derive(Clone)]
pub struct Position<'i, 'b> {
    pub indexer: &'i Indexer<'b>,
    pub lanes: u16,
    /// For the first dimensions, or all: uniform, or with a lane for each element.
    pub coordinates: Vec<Val<'b>>,
    /// The dimension along which the lanes follow each other from uniform coordinates.
    pub run: Option<usize>,
    /// From one lane to the next along it.
    pub spacing: i64,
    /// The number in row-major order: of each lane, or of the first of neighbouring lanes.
    pub number: Option<Val<'b>>,
    /// The chunk of a row that partial results are for.
    pub chunk: Option<Val<'b>>,
    pub mask: Option<Val<'b>>,
    /// A further mask for the writes alone.
    pub stores_if: Option<Val<'b>>,
    /// Takes what is written to the formula's accumulated results.
    pub terms: Option<&'i RefCell<Vec<Val<'b>>>>,
    /// The reads that have gone out already.
    pub fetched: Vec<Option<Stored<'b>>>,
    /// The fields of records that have been read, or wait to be written, by their operand numbers.
    pub fields: RefCell<HashMap<usize, Val<'b>>>,
}

impl<'b> Position<'_, 'b> {
    pub fn access(&self, operand: usize) -> Access<Val<'b>> {
        let indexer = self.indexer;
        let reach = &indexer.class.operands[operand];
        let stride = |dim| indexer.word(Word::Stride(operand, dim));
        let (mut index, step) = match self.number.filter(|_| reach.is_dense) {
            Some(number) => (number, Stride::One),
            None => {
                let terms =
                    self.coordinates.iter().enumerate().filter_map(|(dim, &coordinate)| match reach.strides[dim] {
                        Stride::Zero => None,
                        Stride::One => Some(coordinate),
                        Stride::Any => Some(coordinate * stride(dim)),
                    });
                let chunk = self
                    .chunk
                    .filter(|_| operand >= indexer.reads())
                    .map(|chunk| chunk * indexer.word(Word::ChunkStride(operand)));
                let index =
                    terms.chain(chunk).reduce(|sum, term| sum + term).unwrap_or(indexer.index(indexer.group.like(0)));
                (index, self.run.map_or(Stride::Zero, |dim| reach.strides[dim]))
            }
        };
        let mut base = indexer.argument(Word::Address(operand), Type::uniform(Scalar::I64));
        let lane = || indexer.index(indexer.builder.iota(self.lanes)) * self.spacing;
        match (step, self.run) {
            // The assembler then makes each lane's distance a part of its instruction.
            (Stride::One, _) if self.spacing > 1 && !reach.is_counter => {
                (base, index) = (base + index.convert(Scalar::I64) * indexer.types[operand].size() as i64, lane());
            }
            (Stride::Any, Some(dim)) => index = index + lane() * stride(dim),
            (Stride::One, _) if reach.is_counter && index.lanes() == 1 => index = index + lane(),
            _ => {}
        }
        let pattern = match step {
            // Both cells of a complex number are aligned together.
            _ if self.lanes == 1 => Pattern::Aligned,
            _ if index.lanes() == self.lanes => Pattern::Indexed,
            Stride::One if reach.is_aligned => Pattern::Aligned,
            Stride::One => Pattern::Consecutive,
            Stride::Zero | Stride::Any => Pattern::Broadcast,
        };
        // One element for all lanes is there if any lane is.
        let mask =
            self.mask.map(|mask| if pattern == Pattern::Broadcast && mask.lanes() > 1 { mask.any() } else { mask });
        Access { pattern, mask, ..Access::consecutive(cell(indexer.types[operand]), base, index) }
    }

    /// Sends out the first of the reads that `is_wanted` names. The assembler keeps loads in order, so they all go
    /// out before the first one is waited for.
    pub fn fetching(mut self, is_wanted: impl Fn(usize) -> bool) -> Self {
        const EARLY_READS: usize = 8;
        self.fetched.resize(self.indexer.reads(), None);
        for read in (0..self.indexer.reads())
            .filter(|&read| is_wanted(read) && !self.indexer.formula.fetches(read))
            .take(EARLY_READS)
        {
            self.fetched[read] = Some(self.read(read));
        }
        self
    }
}

impl<'b> Lanes<'b> for Position<'_, 'b> {
    fn builder(&self) -> &'b Builder {
        self.indexer.builder
    }

    fn count(&self) -> u16 {
        self.lanes
    }

    fn read(&self, read: usize) -> Stored<'b> {
        self.fetched.get(read).copied().flatten().unwrap_or_else(|| {
            let (access, dtype) = (self.access(read), self.indexer.types[read]);
            if let Some(field) = self.field(read, access) {
                return self.read_field(read, field).into();
            } else if !self.indexer.class.operands[read].is_counter {
                return Stored::load(dtype, access, self.lanes);
            }
            let scalar = cell(dtype).scalar();
            (access.index.convert(scalar) + access.base.convert(scalar)).splat(self.lanes).into()
        })
    }

    fn write(&self, operand: usize, value: Stored<'b>) {
        if let Some(terms) = self.terms.filter(|_| self.indexer.formula.accumulated.contains(&operand)) {
            return terms.borrow_mut().push(Element::from_stored(self.indexer.types[operand], value).value);
        }
        let access = self.access(operand);
        let mask = access.mask.into_iter().chain(self.stores_if).reduce(|a, b| a & b);
        match self.field(operand, access) {
            Some(field) => self.write_field(operand, field, value.first, mask),
            None => value.store(Access { mask, ..access }),
        }
    }

    fn place(&self, operand: usize) -> Access<Val<'b>> {
        self.access(operand)
    }

    fn live(&self) -> Option<Val<'b>> {
        self.mask.into_iter().chain(self.stores_if).reduce(|a, b| a & b)
    }

    fn scalar(&self, scalar: usize, ty: Type) -> Val<'b> {
        self.indexer.argument(Word::Scalar(scalar), ty)
    }

    fn may_pair(&self, counter: usize) -> bool {
        let (class, reach) = (self.indexer.class, &self.indexer.class.operands[counter]);
        let counts_up = reach.is_dense || self.run.is_some_and(|dim| reach.strides[dim] == Stride::One);
        self.lanes > 1 && class.is_packed && counts_up
    }

    fn has_fetched(&self, read: usize) -> bool {
        matches!(self.fetched.get(read), Some(Some(_)))
    }

    fn mask(&self) -> Option<Val<'b>> {
        self.mask
    }

    fn whereabouts(&self) -> Vec<Field<Val<'b>>> {
        let (builder, text) = (self.builder(), |text: &str| Field::Text(text.into()));
        vec![
            text(" (block "),
            Field::Number(builder.group()),
            text(", thread "),
            Field::Number(builder.worker()),
            text(")"),
        ]
    }
}
