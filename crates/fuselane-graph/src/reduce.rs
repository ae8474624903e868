//! Reductions.

use smallvec::SmallVec;

use crate::{Error, Graph, NodeId, Shape, Source};

/// A way to combine two tuples of values, in any order and grouping.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Reducer {
    /// Addition.
    Sum,
}

impl Reducer {
    /// The name of the reduction.
    pub fn name(&self) -> &'static str {
        "sum"
    }

    /// The number of values in a tuple.
    pub fn width(&self) -> usize {
        1
    }
}

/// What a [`Source::Reduce`] combines.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Reduction {
    /// How.
    pub reducer: Reducer,
    /// Which value of the combined tuple the node is.
    pub part: u8,
    /// The tuple's values. The dimensions that have size 1 in the result are reduced; they hold two elements or more.
    pub operands: SmallVec<[NodeId; 4]>,
}

impl Graph {
    /// The sum of `node` over the dimensions that have size 1 in `shape`, which has its rank.
    pub(crate) fn sum_to(&mut self, node: NodeId, shape: &[usize]) -> Result<NodeId, Error> {
        let dtype = self[node].dtype;
        if self[node].shape[..] == *shape {
            return Ok(node);
        } else if self[node].count() == 0 {
            let zero = self.constant(0.0, dtype);
            return self.broadcast(zero, shape);
        }
        let operands = [self.retype(node, dtype.computed())].into_iter().collect();
        let reduction = Box::new(Reduction { reducer: Reducer::Sum, part: 0, operands });
        let sum = self.push(Source::Reduce(reduction), dtype.computed(), Shape::from_slice(shape));
        Ok(self.retype(sum, dtype))
    }
}
