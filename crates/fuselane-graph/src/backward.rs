//! Reverse-mode differentiation. Gradients are more nodes of the same graph, so they recompute what they need.

use crate::derivative::gradient;
use crate::{Effect, Error, Graph, NodeId, Op, Shape, Source, View};

impl Graph {
    /// The operands through which a gradient can flow back from `node`.
    fn channels(&self, node: NodeId) -> &[NodeId] {
        match &self[node].source {
            _ if !self[node].dtype.is_inexact() => &[],
            Source::Apply(Op::Detach | Op::Bitcast, _) => &[],
            Source::Apply(Op::Graft, operands) => &operands[1..],
            Source::Reduce(reduction) => reduction.channels(),
            source => source.values(),
        }
    }

    /// Extends `is_active`, which says for the first nodes whether they need a gradient, to all nodes.
    /// `is_source` says so for an input.
    pub fn spread_activity(&self, is_active: &mut Vec<bool>, is_source: impl Fn(usize) -> bool) {
        for node in self.ids().skip(is_active.len()) {
            is_active.push(match self[node].source {
                Source::Input(input) => is_source(input) && self[node].dtype.is_inexact(),
                _ => self.channels(node).iter().any(|operand| is_active[operand.index()]),
            });
        }
    }

    /// Takes away the effects, which a backward pass must not repeat. A clock's reading becomes one more input;
    /// the result lists those nodes.
    pub fn silence(&mut self) -> Vec<NodeId> {
        self.silence_prints();
        let clocks: Vec<NodeId> = self.effects().collect();
        clocks.iter().for_each(|&clock| self.take_as_given(clock));
        clocks
    }

    pub(crate) fn silence_prints(&mut self) {
        for node in self.effects().collect::<Vec<_>>() {
            if let Source::Effect(effect, operands) = &self[node].source
                && **effect != Effect::Clock
            {
                self.redefine(node, Source::Apply(Op::Clone, operands[..1].into()));
            }
        }
    }

    /// The groupings and the small reductions behind `results`, which are worth keeping for a backward pass.
    pub fn statistics(&self, results: impl IntoIterator<Item = NodeId>) -> Vec<NodeId> {
        const SHORTEST_ROW: usize = 32;
        // The backward pass must find such an extreme among its own values.
        let (is_needed, is_fragile) = (self.needed_by(results), self.extremes_of_sums());
        let is_small = |&node: &NodeId| match &self[node].source {
            Source::Reduce(_) if is_fragile[node.index()] => false,
            Source::Reduce(reduction) => self[reduction.operands[0]].count() >= SHORTEST_ROW * self[node].count(),
            Source::Group(_) => true,
            _ => false,
        };
        self.ids().filter(|node| is_needed[node.index()]).filter(is_small).collect()
    }

    /// Makes `node` the next input.
    pub fn take_as_given(&mut self, node: NodeId) {
        self.redefine(node, Source::Input(self.inputs().len()));
    }

    /// The gradient of each input that `is_wanted` names, given pairs of a result and its gradient. It is `None`
    /// for an input that no result depends on. For a GPU, sums are cut into more parts.
    pub fn vjp(
        &mut self,
        seeds: &[(NodeId, NodeId)],
        is_wanted: impl Fn(usize) -> bool,
        is_for_gpu: bool,
    ) -> Result<Vec<Option<NodeId>>, Error> {
        let mut is_active = Vec::new();
        self.spread_activity(&mut is_active, is_wanted);
        let gradients = self.pull_back_all(seeds, &is_active, is_for_gpu)?;
        Ok(self.inputs().iter().map(|input| gradients.get(input.index()).copied().flatten()).collect())
    }

    /// The gradient of the node `source`, given that of `result`.
    pub fn gradient_of(
        &mut self,
        source: NodeId,
        [result, seed]: [NodeId; 2],
        is_for_gpu: bool,
    ) -> Result<NodeId, Error> {
        let mut is_active: Vec<bool> = Vec::new();
        for node in self.ids() {
            is_active.push(node == source || self.channels(node).iter().any(|operand| is_active[operand.index()]));
        }
        let found = self.pull_back_all(&[(result, seed)], &is_active, is_for_gpu)?[source.index()];
        let gradient = found.map_or_else(|| self.write(|term| term(source).zeros()), Ok)?;
        self.fill(source, gradient)
    }

    /// The gradient of each active node.
    fn pull_back_all(
        &mut self,
        seeds: &[(NodeId, NodeId)],
        is_active: &[bool],
        is_for_gpu: bool,
    ) -> Result<Vec<Option<NodeId>>, Error> {
        let mut gradients: Vec<Option<NodeId>> = vec![None; is_active.len()];
        for &(result, seed) in seeds.iter().filter(|(result, _)| is_active[result.index()]) {
            let seed = self.cast(seed, self[result].dtype);
            let seed = self.broadcast(seed, &self[result].shape.clone())?;
            self.accumulate(&mut gradients[result.index()], seed)?;
        }
        for node in self.ids().take(is_active.len()).collect::<Vec<_>>().into_iter().rev() {
            let Some(g) = gradients[node.index()] else { continue };
            let (source, channels) = (self[node].source.clone(), self.channels(node).len());
            let mut start = 0;
            for (k, &operand) in source.operands().iter().enumerate().skip(source.operands().len() - channels) {
                let shape = self[operand].shape.clone();
                let part = match &source {
                    Source::Concat(dim, _) => {
                        start += shape[*dim];
                        Some(View::slice(&self[g].shape, *dim, start - shape[*dim], shape[*dim], 1))
                    }
                    _ => None,
                };
                if is_active[operand.index()] {
                    let share = part.map_or(Ok(g), |part| self.view(g, part))?;
                    let share = self.pull_back(node, &source, k, share, is_for_gpu)?;
                    self.accumulate(&mut gradients[operand.index()], share)?;
                }
            }
        }
        Ok(gradients)
    }

    fn accumulate(&mut self, total: &mut Option<NodeId>, share: NodeId) -> Result<(), Error> {
        *total = Some(total.map_or(Ok(share), |total| self.write(|term| term(total) + term(share)))?);
        Ok(())
    }

    /// The gradient of operand `k` of `node`.
    fn pull_back(
        &mut self,
        node: NodeId,
        source: &Source,
        k: usize,
        g: NodeId,
        is_for_gpu: bool,
    ) -> Result<NodeId, Error> {
        let operands = source.operands();
        let shape = self[operands[k]].shape.clone();
        match source {
            _ if shape.contains(&0) => self.write(|term| term(operands[k]).zeros()),
            Source::Gather(gather) => self.gradient_of_gather(gather, g),
            Source::Apply(op, _) => {
                let full = self.write(|term| {
                    let operands = std::array::from_fn(|k| term(operands[k.min(operands.len() - 1)]));
                    gradient(*op, k, operands, term(node), term(g))
                })?;
                let added = self[full].shape.len() - shape.len();
                let sum = self.sum_to(
                    full,
                    &std::iter::repeat_n(1, added).chain(shape.clone()).collect::<Shape>(),
                    is_for_gpu,
                )?;
                self.reshape(sum, &shape)
            }
            Source::View(_, view) => {
                let is_followed = |dim| view.axes.iter().any(|axis| axis.along.is_some_and(|(own, _)| own == dim));
                let sizes = view.shape.iter().enumerate().map(|(dim, &size)| if is_followed(dim) { size } else { 1 });
                let distinct = View { shape: sizes.collect(), axes: view.axes.clone() };
                let (sum, zero) = (self.sum_to(g, &distinct.shape, is_for_gpu)?, self.constant(0.0, self[g].dtype));
                let zeros = self.broadcast(zero, &shape)?;
                if self[g].count() == 0 { Ok(zeros) } else { self.replace(zeros, &distinct, sum) }
            }
            Source::Reshape(_) => self.reshape(g, &shape),
            Source::Reduce(reduction) => self.spread_gradient(node, reduction, g),
            _ => Ok(g),
        }
    }
}
