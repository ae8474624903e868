//! Scatters in place, which touch only the rows that their index names.

use crate::{Error, Graph, Layout, NodeId, Op, Segments, Source};

/// Going through shorter rows costs a CPU less than finding the empty ones.
const LEAST_SKIPPED_ROW: usize = 16;
/// From this many segments for each key on, sorting the keys costs less than counting those of each segment.
pub(crate) const SEGMENTS_PER_LISTED_KEY: usize = 8;

impl Segments {
    /// Whether a scatter of elements of this shape leaves so much of its base as it is that skipping pays.
    pub(crate) fn are_sparse(self, elements: &[usize]) -> bool {
        let (length, columns) = (elements[self.dim], elements[self.dim + 1..].iter().product::<usize>());
        let most = if columns >= LEAST_SKIPPED_ROW { self.size } else { self.size / SEGMENTS_PER_LISTED_KEY / 2 };
        self.matching.is_none() && length < most
    }
}

/// A scatter that leaves most rows of its base as they are.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sparse {
    pub scattered: NodeId,
    pub base: NodeId,
    /// The same values, from a reduction. Only a kernel with one can skip segments.
    pub reduced: NodeId,
}

impl Graph {
    /// The result with which to write `node` to an array. `old` gives the nodes that hold what the array does.
    pub fn written_over(
        &mut self,
        node: NodeId,
        old: impl FnOnce(&mut Self) -> Result<Vec<NodeId>, Error>,
    ) -> Result<NodeId, Error> {
        let found = self.sparse.iter().rfind(|sparse| self.have_same_elements(sparse.scattered, node));
        let Some(&Sparse { base, reduced, .. }) = found else { return Ok(node) };
        if !old(self)?.into_iter().any(|old| self.have_same_elements(old, base)) {
            return Ok(node);
        }
        let reduced = self.reshape(reduced, &self[node].shape.clone())?;
        self.patch(reduced)
    }

    /// The first node that has the same elements in row-major order.
    fn unwrapped(&self, mut node: NodeId) -> NodeId {
        loop {
            node = match &self[node].source {
                Source::Apply(Op::Clone | Op::Contiguous | Op::Detach, operands) => operands[0],
                Source::Reshape(source) => *source,
                Source::View(source, view) => {
                    let whole = Layout::contiguous(self[node].dtype, &self[*source].shape);
                    let (_, part) = whole.view(view);
                    if part.is_contiguous() && part.count() == whole.count() { *source } else { return node }
                }
                _ => return node,
            };
        }
    }

    fn have_same_elements(&self, one: NodeId, other: NodeId) -> bool {
        let (one, other) = (self.unwrapped(one), self.unwrapped(other));
        match (&self[one].source, &self[other].source) {
            (Source::View(a, own), Source::View(b, view)) => {
                own == view && self[*a].shape == self[*b].shape && self.have_same_elements(*a, *b)
            }
            _ => one == other,
        }
    }

    pub(crate) fn patch(&mut self, node: NodeId) -> Result<NodeId, Error> {
        self.operation(Op::Patch, [node][..].into(), self[node].dtype)
    }

    /// Whether only some of its rows are to be written.
    pub fn is_patch(&self, node: NodeId) -> bool {
        self.without_patch(node) != node
    }

    /// A result as it must be for an array that holds none of its values.
    pub fn without_patch(&self, node: NodeId) -> NodeId {
        if let Source::Apply(Op::Patch, operands) = &self[node].source { operands[0] } else { node }
    }
}
