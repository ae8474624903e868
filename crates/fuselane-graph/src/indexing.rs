//! The operations that take an index, as Rust and Python name them.

use crate::rearrange::dimension;
use crate::{Aggregate, By, DType, Error, Fault, Graph, Grouping, NodeId, Operand};

/// An operation along a dimension, whose first operand is an index or whatever its [`Grouping`] says. Each lists the
/// operands that follow. A negative index counts from the end where a flag or the grouping allows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Indexing {
    /// The source. The index has its rank, and they broadcast in the other dimensions.
    Gather(bool),
    /// The indices of the next dimensions, then the source: `source[..., i, j, ...]`.
    Take(bool),
    /// As for `Take`, then values: `source[..., i, j, ...] += values`, where repeated indices add up.
    Accumulate(bool),
    /// The elements. It has the bits of the aggregate's setting. An empty segment gives 0, or 1 for a product, and as
    /// its position the size of the dimension.
    Reduce(Grouping, Aggregate, u64),
    /// As for [`Graph::reduce_by`], whose part this is.
    Combine(Grouping, usize),
    /// The elements. It counts those of each segment.
    Count(Grouping),
    /// The elements and a base, for PyTorch's `scatter_reduce`. The flag includes the base, which gives the size.
    ReduceInto(Grouping, Aggregate, bool),
    /// A value and a base, which gives the size and takes that value wherever the index points.
    Fill(Grouping),
    /// A value for each segment, which each of its elements gets. For offsets, there are this many elements.
    Spread(Grouping, usize),
    /// Nothing. It gives the array of a [`Grouping::Prepared`]. For offsets, there are this many elements.
    Prepare(Grouping, usize),
    /// Nothing. It gives the offsets, which must lie among this many elements.
    CheckOffsets(usize),
}

impl Graph {
    /// Lets an input that [`Indexing::Prepare`] has made stand for an index.
    pub fn declare_segments(&mut self, input: NodeId, grouping: Grouping) {
        self.declared.push((input, grouping));
    }

    /// Adds `indexing` along `dim`.
    pub fn indexed(&mut self, indexing: Indexing, dim: isize, operands: &[Operand]) -> Result<NodeId, Error> {
        use Indexing::*;
        let node = |operand: &Operand| match *operand {
            Operand::Node(node) => Ok(node),
            _ => Err(Error::Unsupported("a number in the place of an array")),
        };
        let nth = |place: usize| operands.get(place).map_or(Err(Error::Unsupported("a missing operand")), node);
        let (array, last) = (nth(0)?, operands.len() - 1);
        let declared = self.declared.iter().find(|&&(input, _)| input == array).map(|&(_, grouping)| grouping);
        let by = |grouping| By { array, dim, grouping: declared.unwrap_or(grouping) };
        let into = |graph: &Self, grouping, base: NodeId| {
            let size = graph[base].shape[dimension(dim, graph[base].shape.len())?];
            let Grouping::Index { wraps, is_sorted, .. } = grouping else { return Ok(by(grouping)) };
            Ok(by(Grouping::Index { size, wraps, is_sorted }))
        };
        let length = |graph: &Self, grouping, given| match by(grouping).grouping {
            Grouping::Prepared { length, .. } => length,
            Grouping::Index { .. } => {
                let shape = &graph[array].shape;
                dimension(dim, shape.len()).map_or(graph[array].count(), |dim| shape[dim])
            }
            Grouping::Offsets => given,
        };
        let indices = |end: usize| operands[..end].iter().map(node).collect::<Result<Vec<_>, _>>();
        match indexing {
            Gather(_) | Take(_) | Accumulate(_) | Fill(_) if declared.is_some() => {
                Err(Error::Unsupported("segments in the place of this index"))
            }
            Gather(wraps) => self.gather(nth(1)?, dim, array, wraps),
            Take(wraps) => self.take(nth(last)?, dim, &indices(last)?, wraps),
            Accumulate(wraps) => {
                let base = nth(last.max(2) - 1)?;
                let dim = dimension(dim, self[base].shape.len())?;
                self.index_accumulate(base, dim, &indices(last - 1)?, wraps, operands[last])
            }
            Reduce(grouping, aggregate, setting) => {
                self.scatter((aggregate, f64::from_bits(setting)), nth(1)?, by(grouping))
            }
            Combine(grouping, part) => self.scatter_by(part, by(grouping), &operands[1..]),
            Count(grouping) => self.segment_lengths(nth(1)?, by(grouping)),
            ReduceInto(grouping, aggregate, includes_base) => {
                self.scatter_reduce(aggregate, nth(2)?, includes_base, nth(1)?, into(self, grouping, nth(2)?)?)
            }
            Fill(grouping) => {
                let base = nth(2)?;
                let value = self.converted(operands[1], self[base].dtype)?;
                self.scatter_value(base, into(self, grouping, base)?, value)
            }
            Spread(grouping, given) => self.spread(nth(1)?, by(grouping), length(self, grouping, given)),
            Prepare(grouping, given) => self.prepare_segments(by(grouping), length(self, grouping, given)),
            CheckOffsets(length) => {
                self.require_integers(array)?;
                self.write(|term| {
                    let offsets = term(array).cast(DType::Int64);
                    offsets.only_where(offsets.check(0, length + 1, Fault::Offset))
                })
            }
        }
    }
}
