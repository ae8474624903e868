//! The record of a closure: operations without types or shapes, which a call turns into a graph.

use std::cell::RefCell;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use fuselane_graph::{Aggregate, DType, Distribution, Indexing, Number, Op, Over, Rearrangement};

use crate::Expr;
use crate::expr::Results;

/// Stands for an operand that is left at its default.
pub const ABSENT: u32 = u32::MAX;

/// An operation on earlier values.
#[derive(Clone, Debug)]
pub enum Entry {
    /// The constant with this number.
    Constant(u32),
    Apply(Op, [u32; 4]),
    Cast(DType, u32),
    Bitcast(DType, u32),
    Power(u32, f64),
    Print(Arc<str>, u32),
    Clock(u32),
    /// This many elements, from a start by a step.
    Arange(DType, usize, [u32; 2]),
    /// A model, and the value to fill it with.
    Fill([u32; 2]),
    /// A model, and a seed.
    Random(Distribution, [u32; 2]),
    /// A value, a rate, and uniform numbers.
    Dropout([u32; 3]),
    Rearrange(Rearrangement, Box<[isize]>, Box<[u32]>),
    Aggregate((Aggregate, f64), Over, Box<[u32]>),
    /// What a combiner gets in the place of this value.
    StandIn(u32),
    /// This part of a reduction by a user's combiner.
    Combine(usize, Over, Box<[u32]>),
    Index(Indexing, isize, Box<[u32]>),
}

impl Entry {
    pub fn operands(&self) -> &[u32] {
        match self {
            Self::Constant(_) => &[],
            Self::Apply(op, operands) => &operands[..op.arity()],
            Self::Cast(_, value)
            | Self::Bitcast(_, value)
            | Self::Power(value, _)
            | Self::Print(_, value)
            | Self::StandIn(value)
            | Self::Clock(value) => std::slice::from_ref(value),
            Self::Arange(.., operands) | Self::Fill(operands) | Self::Random(_, operands) => operands,
            Self::Dropout(operands) => operands,
            Self::Index(.., operands) => operands,
            Self::Rearrange(.., operands) | Self::Aggregate(.., operands) | Self::Combine(.., operands) => operands,
        }
    }
}

/// Values are numbered: the parameters, then one for each entry.
#[derive(Clone, Debug, Default)]
pub struct Tape {
    serial: u32,
    pub parameters: usize,
    pub entries: Vec<Entry>,
    pub constants: Vec<Number>,
    pub results: Vec<u32>,
    /// How often the function is replaced by its vector-Jacobian product.
    pub derivatives: usize,
    pub has_stray: bool,
}

/// Passes on each number that is hashed.
struct Words<F>(F);

impl<F: FnMut(u64)> Hasher for Words<F> {
    fn write(&mut self, bytes: &[u8]) {
        bytes.chunks(8).for_each(|word| self.0(word.iter().fold(0, |word, &byte| word << 8 | u64::from(byte))));
    }

    fn finish(&self) -> u64 {
        0
    }
}

#[derive(Default)]
struct Recorder {
    open: Option<Tape>,
    /// A used tape, kept for its capacity.
    spare: Tape,
    tapes_opened: u32,
}

thread_local!(static RECORDER: RefCell<Recorder> = RefCell::default());

impl Tape {
    /// Runs `function` on placeholders, and records what it does.
    pub fn record<const N: usize, R: Results>(function: impl FnOnce([Expr; N]) -> R) -> Self {
        crate::stats::count_trace();
        let (serial, outer) = RECORDER.with_borrow_mut(|recorder| {
            recorder.tapes_opened = recorder.tapes_opened.wrapping_add(1);
            let tape = Self { serial: recorder.tapes_opened, parameters: N, ..std::mem::take(&mut recorder.spare) };
            (tape.serial, recorder.open.replace(tape))
        });
        let results = function(std::array::from_fn(|index| Expr::new(serial, index as u32)));
        let mut tape =
            RECORDER.with_borrow_mut(|recorder| std::mem::replace(&mut recorder.open, outer)).unwrap_or_default();
        results.each(|result| {
            let index = tape.index_of(result);
            tape.results.push(index);
        });
        tape
    }

    /// Lets the next recording on this thread reuse this tape's memory.
    pub fn recycle(mut self) {
        self.entries.clear();
        self.constants.clear();
        self.results.clear();
        RECORDER.with_borrow_mut(|recorder| recorder.spare = Self { has_stray: false, ..self });
    }

    /// Adds the entry that `describe` returns to the open tape.
    pub fn append(describe: impl FnOnce(&mut Self) -> Entry) -> Expr {
        RECORDER.with_borrow_mut(|recorder| {
            let Some(tape) = &mut recorder.open else { return Expr::new(0, ABSENT) };
            let entry = describe(tape);
            tape.entries.push(entry);
            Expr::new(tape.serial, (tape.parameters + tape.entries.len() - 1) as u32)
        })
    }

    pub fn index_of(&mut self, expr: Expr) -> u32 {
        let is_own = expr.tape == self.serial && (expr.index as usize) < self.parameters + self.entries.len();
        self.has_stray |= !is_own;
        expr.index
    }

    /// The number that a value is, if it is a constant.
    pub fn constant(&self, value: u32) -> Option<Number> {
        match self.entries.get((value as usize).checked_sub(self.parameters)?)? {
            Entry::Constant(number) => Some(self.constants[*number as usize]),
            _ => None,
        }
    }

    /// Everything that the kernels depend on: the constants' kinds, but not their values.
    pub fn describe(&self, mut push: impl FnMut(u64)) {
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        push(pair(self.entries.len() as u32, self.results.len() as u32));
        for entry in &self.entries {
            let (tag, detail) = match *entry {
                Entry::Constant(number) => (0, self.constants[number as usize].kind() as u64),
                Entry::Apply(op, _) => (1, op.code().into()),
                Entry::Cast(dtype, _) => (2, dtype as u64),
                Entry::Bitcast(dtype, _) => (3, dtype as u64),
                Entry::Power(_, exponent) => (4, (exponent as f32).to_bits().into()),
                Entry::Print(ref name, _) => (5, name.len() as u64),
                Entry::Clock(_) => (6, 0),
                Entry::Arange(dtype, ..) => (7, dtype as u64),
                Entry::Fill(_) => (8, 0),
                Entry::Random(distribution, _) => (9, distribution as u64),
                Entry::Dropout(_) => (10, 0),
                Entry::Rearrange(kind, ref parameters, ref operands) => {
                    (11, kind as u64 | (parameters.len() as u64) << 8 | (operands.len() as u64) << 28)
                }
                Entry::Aggregate((aggregate, _), _, ref operands) => {
                    (12, pair(aggregate as u32, operands.len() as u32))
                }
                Entry::StandIn(_) => (13, 0),
                Entry::Index(.., ref operands) => (15, operands.len() as u64),
                Entry::Combine(part, _, ref operands) => (14, pair(part as u32, operands.len() as u32)),
            };
            push(tag | detail << 8);
            match entry {
                Entry::Print(name, _) => name.bytes().for_each(|byte| push(byte.into())),
                Entry::Arange(_, count, _) => push(*count as u64),
                Entry::Rearrange(_, parameters, _) => parameters.iter().for_each(|&parameter| push(parameter as u64)),
                Entry::Aggregate((_, setting), ..) => push(setting.to_bits()),
                Entry::Index(indexing, dim, _) => (indexing, dim).hash(&mut Words(&mut push)),
                _ => {}
            }
            if let Entry::Aggregate(_, Over { dims, keeps }, _) | Entry::Combine(_, Over { dims, keeps }, _) = entry {
                push(pair(dims.as_ref().map_or(u32::MAX, |dims| dims.len() as u32), u32::from(*keeps)));
                dims.iter().flatten().for_each(|&dim| push(dim as u64));
            }
            entry.operands().chunks(2).for_each(|two| push(pair(two[0], two[two.len() - 1])));
        }
        self.results.iter().for_each(|&result| push(result.into()));
    }
}
