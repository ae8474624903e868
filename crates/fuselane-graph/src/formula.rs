//! What a kernel computes, without any shape.

use smallvec::SmallVec;

use crate::{DType, Effect, Op, Reducer};

/// One value of a [`Formula`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Step {
    /// The element of the kernel's read with this number.
    Read(usize),
    /// As `Read`, but further on in memory by the bytes that an earlier int64 step gives.
    Fetch(usize, u32),
    /// The kernel's scalar with this number.
    Scalar(usize),
    /// A [`Number::word`](crate::Number::word).
    Constant(u64),
    /// An operation on earlier steps.
    Apply(Op, SmallVec<u32, 4>),
    /// An effect on earlier steps.
    Effect(Effect, SmallVec<u32, 4>),
    /// This part of a tuple of earlier steps, combined over a row.
    Reduce(Reducer, u8, SmallVec<u32, 4>),
}

impl Step {
    /// The number of the read, if it is one.
    pub fn read(&self) -> Option<usize> {
        if let Self::Read(read) | Self::Fetch(read, _) = *self { Some(read) } else { None }
    }

    /// The earlier steps that it uses.
    pub fn operands(&self) -> &[u32] {
        match self {
            Self::Read(_) | Self::Scalar(_) | Self::Constant(_) => &[],
            Self::Fetch(_, offset) => std::slice::from_ref(offset),
            Self::Apply(_, operands) | Self::Effect(_, operands) | Self::Reduce(.., operands) => operands,
        }
    }
}

/// What a kernel computes for one element, or with reductions for one *row*: the elements that are combined. One
/// formula serves every size.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Formula {
    /// The steps and their types, in order.
    pub steps: Vec<(Step, DType)>,
    /// The step that each result stores.
    pub results: Vec<u32>,
    /// With reductions, whether each operand has one element for a whole row.
    pub is_per_row: Vec<bool>,
    /// The results, by their operand numbers, that take the sum of all rows along the last dimension that is kept.
    pub accumulated: Vec<usize>,
    /// If the rows are segments, the read that holds their offsets.
    pub offsets: Option<usize>,
    /// Nothing is done for an empty segment.
    pub skips_empty: bool,
    /// Its offsets are those of a [`SortingKind::List`](crate::SortingKind::List).
    pub is_listed: bool,
    /// The results that lie further on in memory, by their operand numbers, each with the step that gives the bytes.
    pub scattered: Vec<(usize, u32)>,
}

/// When a step of a formula with reductions can be computed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timing {
    /// The passes over the row that must end before.
    pub passes: usize,
    /// It has one value for a whole row.
    pub is_per_row: bool,
}

impl Formula {
    /// Whether a step must happen exactly once for each element.
    pub fn has_effects(&self) -> bool {
        self.steps.iter().any(|(step, _)| matches!(step, Step::Effect(..)))
    }

    /// The type of each read, then of each result: the kernel's operands.
    pub fn operand_types(&self) -> Vec<DType> {
        let mut types = vec![DType::Bool; self.reads()];
        self.steps
            .iter()
            .filter_map(|(step, dtype)| step.read().zip(Some(*dtype)))
            .for_each(|(read, dtype)| types[read] = dtype);
        types.extend(self.results.iter().map(|&step| self.steps[step as usize].1));
        types
    }

    /// The number of reads.
    pub fn reads(&self) -> usize {
        self.steps.iter().filter_map(|(step, _)| step.read()).max().map_or(0, |last| last + 1)
    }

    /// Whether an index says where this read lies.
    pub fn fetches(&self, read: usize) -> bool {
        self.steps.iter().any(|(step, _)| matches!(step, Step::Fetch(own, _) if *own == read))
    }

    /// Whether it can record a fault.
    pub fn checks(&self) -> bool {
        self.steps.iter().any(|(step, _)| matches!(step, Step::Apply(Op::Check, _)))
    }

    /// Whether it has reductions.
    pub fn reduces(&self) -> bool {
        !self.is_per_row.is_empty()
    }

    /// The timing of each step, in a formula with reductions.
    pub fn timings(&self) -> Vec<Timing> {
        let mut timings: Vec<Timing> = Vec::with_capacity(self.steps.len());
        for (step, _) in &self.steps {
            let operands = step.operands().iter().map(|&operand| timings[operand as usize]);
            let passes = operands.clone().map(|timing| timing.passes).max().unwrap_or(0);
            timings.push(match step {
                Step::Read(read) => Timing { passes, is_per_row: self.is_per_row[*read] },
                Step::Fetch(read, offset) => {
                    Timing { passes, is_per_row: self.is_per_row[*read] && timings[*offset as usize].is_per_row }
                }
                Step::Reduce(..) => Timing { passes: passes + 1, is_per_row: true },
                _ => Timing { passes, is_per_row: operands.into_iter().all(|timing| timing.is_per_row) },
            });
        }
        timings
    }

    /// A short identifier made of the first few operations, for profilers.
    pub fn name(&self) -> String {
        let mut words = vec![if self.offsets.is_some() { "fuselane_segment" } else { "fuselane" }];
        let is_indexing = self.steps.iter().any(|(step, _)| matches!(step, Step::Fetch(..)));
        for (step, dtype) in &self.steps {
            let word = match step {
                Step::Fetch(..) => "gather",
                Step::Apply(..) if is_indexing && !dtype.is_inexact() => continue,
                Step::Apply(op, _) if *op != Op::Retype && words.len() < 6 => op.name(),
                Step::Effect(effect, _) => effect.name(),
                Step::Reduce(reducer, ..) => reducer.name(),
                _ => continue,
            };
            if !words.contains(&word) {
                words.push(word);
            }
        }
        words.extend((words.len() == 1).then_some("copy"));
        words.join("_")
    }
}
