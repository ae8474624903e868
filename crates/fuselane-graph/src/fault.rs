//! Bad indices, which only a kernel can find.

use crate::term::Term;
use crate::{DType, Number, Op, Shape, Source};

/// What a value that is out of its range means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fault {
    /// It names no element.
    Index = 1,
    /// It names no class of a `cross_entropy`.
    Class,
    /// It is no place between a segment's elements.
    Offset,
    /// It is a step backward in an index that should be sorted.
    Unsorted,
    /// It is a step backward in offsets.
    Decreasing,
    /// It is the segment of an element that offsets leave out.
    Uncovered,
}

impl Fault {
    /// The low bits of a tag, which hold the fault.
    pub const BITS: u32 = 3;

    /// The fault and the end of the range in one word, which is not 0.
    pub fn tag(self, end: usize) -> i64 {
        (end as i64) << Self::BITS | self as i64
    }

    /// The reverse of [`tag`](Self::tag).
    pub fn from_tag(tag: i64) -> Option<(Self, usize)> {
        let all = [Self::Index, Self::Class, Self::Offset, Self::Unsorted, Self::Decreasing, Self::Uncovered];
        let end = (tag >> Self::BITS) as usize;
        all.into_iter().find(|fault| fault.tag(end) == tag).map(|fault| (fault, end))
    }

    /// What went wrong, in words.
    pub fn describe(self, value: i64, end: usize) -> String {
        let drop = value.unsigned_abs();
        match self {
            Self::Index => format!("index {value} is out of bounds for size {end}"),
            Self::Class => format!("class {value} is out of bounds for {end} classes"),
            Self::Offset => format!("offset {value} is out of bounds for {} elements", end - 1),
            Self::Unsorted => format!("the index must be sorted, but a value is {drop} below the one before it"),
            Self::Uncovered => "the offsets must run from 0 to the number of elements".to_owned(),
            Self::Decreasing => format!("offsets must not decrease, but one is {drop} below the one before it"),
        }
    }
}

impl Term<'_> {
    /// Whether this int64 is at least `low` and below `end`. Where it is not, the kernel records the fault.
    pub fn check(self, low: i64, end: usize, fault: Fault) -> Self {
        let [low, tag] = [low, fault.tag(end)].map(|number| self.literal(Number::Int(number)).node);
        self.change(|graph, node| {
            let record = graph.push(Source::FaultRecord, DType::Int64, Shape::new());
            graph.operation(Op::Check, [node, low, tag, record].into(), DType::Bool)
        })
    }

    /// Whether no value is below the one before it along `dim`.
    pub fn check_order(self, dim: usize, fault: Fault) -> Self {
        let previous = self.change(|graph, node| {
            let size = graph[node].shape[dim];
            let parts = [graph.narrow(node, dim, 0, size.min(1))?, graph.narrow(node, dim, 0, size.max(1) - 1)?];
            graph.concat(dim, &parts)
        });
        (self - previous).with(Op::ClampMax, 0.0).check(0, 1, fault)
    }
}
