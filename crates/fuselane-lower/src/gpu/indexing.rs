//! From a thread's position to its operands' elements: what the GPU schedules share.

use std::cell::RefCell;

use fuselane_graph::{DType, Formula};
use fuselane_ir::{Access, Binary, Builder, Pattern, Scalar, Type, Val};

use super::class::{Class, Stride, Word};
use crate::element::{cell, evaluate};

/// The elements that a thread handles together.
pub struct Position<'b> {
    pub lanes: u16,
    /// One for each dimension: uniform, or with a lane for each element.
    pub coordinates: Vec<Val<'b>>,
    /// The dimension along which the lanes follow each other from uniform coordinates.
    pub run: Option<usize>,
    /// The number in row-major order: of each lane, or of the first of neighbouring lanes.
    pub number: Option<Val<'b>>,
    pub mask: Option<Val<'b>>,
}

pub struct Indexer<'b> {
    pub builder: &'b Builder,
    pub class: &'b Class,
    pub formula: &'b Formula,
    pub types: Vec<DType>,
    words: RefCell<Vec<Word>>,
}

impl<'b> Indexer<'b> {
    pub fn new(builder: &'b Builder, formula: &'b Formula, class: &'b Class) -> Self {
        Self { builder, class, formula, types: formula.operand_types(), words: RefCell::default() }
    }

    pub fn into_words(self) -> Vec<Word> {
        self.words.into_inner()
    }

    pub fn rank(&self) -> usize {
        self.class.operands[0].strides.len()
    }

    pub fn reads(&self) -> usize {
        self.types.len() - self.formula.results.len()
    }

    fn argument(&self, word: Word, ty: Type) -> Val<'b> {
        let mut words = self.words.borrow_mut();
        let place = words.iter().position(|&known| known == word).unwrap_or_else(|| {
            words.push(word);
            words.len() - 1
        });
        self.builder.argument(place, ty)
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

    /// The digits of `number` in the launch's radices, outermost first. It divides by multiplying.
    pub fn digits(&self, mut number: Val<'b>) -> Vec<Val<'b>> {
        let mut digits = vec![number; self.rank()];
        for dim in (1..self.rank()).rev() {
            let high = number.binary(Binary::MulHigh, self.word(Word::Multiplier(dim)));
            let quotient = (high + number) >> self.word(Word::Shift(dim));
            digits[dim] = number - quotient * self.word(Word::Radix(dim));
            number = quotient;
        }
        digits[0] = number;
        digits
    }

    pub fn access(&self, operand: usize, position: &Position<'b>) -> Access<Val<'b>> {
        let reach = &self.class.operands[operand];
        let stride = |dim| self.word(Word::Stride(operand, dim));
        let (mut index, step) = match position.number.filter(|_| reach.is_dense) {
            Some(number) => (number, Stride::One),
            None => {
                let terms =
                    position.coordinates.iter().enumerate().filter_map(|(dim, &coordinate)| match reach.strides[dim] {
                        Stride::Zero => None,
                        Stride::One => Some(coordinate),
                        Stride::Any => Some(coordinate * stride(dim)),
                    });
                let index = terms
                    .reduce(|sum, term| sum + term)
                    .unwrap_or(self.builder.constant(0, Type::uniform(self.index_type())));
                (index, position.run.map_or(Stride::Zero, |dim| reach.strides[dim]))
            }
        };
        if let (Stride::Any, Some(dim)) = (step, position.run) {
            index = index + self.index(self.builder.iota(position.lanes)) * stride(dim);
        }
        let pattern = match step {
            _ if index.lanes() == position.lanes => Pattern::Indexed,
            Stride::One if reach.is_aligned => Pattern::Aligned,
            Stride::One => Pattern::Consecutive,
            Stride::Zero | Stride::Any => Pattern::Broadcast,
        };
        let base = self.argument(Word::Address(operand), Type::uniform(Scalar::I64));
        Access { pattern, mask: position.mask, ..Access::consecutive(cell(self.types[operand]), base, index) }
    }

    pub fn load(&self, read: usize, position: &Position<'b>) -> Val<'b> {
        self.builder.load(self.access(read, position), position.lanes)
    }

    /// Computes and stores the results at `position`.
    pub fn compute(&self, position: &Position<'b>, read: impl Fn(usize) -> Val<'b>) {
        // The assembler keeps loads in order, so they all go out before the first one is waited for.
        const EARLY_READS: usize = 8;
        let reads = self.reads();
        let early: Vec<Val> = (0..reads.min(EARLY_READS)).map(&read).collect();
        let read = |number: usize| early.get(number).copied().unwrap_or_else(|| read(number));
        let scalar = |number, scalar| self.argument(Word::Scalar(number), Type { scalar, lanes: position.lanes });
        for (value, operand) in evaluate(self.formula, read, scalar).into_iter().zip(reads..) {
            self.builder.store(self.access(operand, position), value);
        }
    }
}
