//! A comparison with a maximum finds the winner only if both see the same bits. Elementwise work gives those in any
//! kernel, but two kernels may add a sum in different orders.

use crate::{Graph, NodeId, Op, Reducer, Source};

impl Graph {
    fn is_extreme(&self, node: NodeId) -> bool {
        matches!(&self[node].source, Source::Reduce(reduction)
            if matches!(reduction.reducer, Reducer::Fold(Op::Maximum | Op::Minimum) | Reducer::Winner(_)))
            && self[node].dtype.is_inexact()
    }

    fn is_sum(&self, node: NodeId) -> bool {
        matches!(self[node].source, Source::Reduce(_)) && self[node].dtype.is_inexact() && !self.is_extreme(node)
    }

    /// For each node, whether it is an extreme of values that depend on a sum.
    pub(crate) fn extremes_of_sums(&self) -> Vec<bool> {
        let mut follows_sum: Vec<bool> = Vec::new();
        for node in self.ids() {
            let follows = self[node].source.values().iter().any(|operand| follows_sum[operand.index()]);
            follows_sum.push(follows || self.is_sum(node));
        }
        self.ids().map(|node| follows_sum[node.index()] && self.is_extreme(node)).collect()
    }

    /// The sums on which an extreme depends that `results` compare with something.
    pub(super) fn decisive_sums(&self, results: &[NodeId]) -> Vec<NodeId> {
        let among = |roots: &[NodeId], is_wanted: &dyn Fn(NodeId) -> bool| -> Vec<NodeId> {
            let is_needed = self.needed_by(roots.iter().copied());
            self.ids().filter(|&node| is_needed[node.index()] && is_wanted(node)).collect()
        };
        let is_comparison = |node: NodeId| {
            matches!(self[node].source, Source::Apply(Op::Eq | Op::Ne | Op::Lt | Op::Le | Op::Gt | Op::Ge, _))
        };
        let extremes = among(&among(results, &is_comparison), &|node| self.is_extreme(node));
        among(&extremes, &|node| self.is_sum(node))
    }
}
