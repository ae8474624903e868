//! Operations that move elements and compute nothing. They are made of views, reshapes and concatenations.

use crate::graph::checked;
use crate::{Axis, Dialect, Error, Graph, NodeId, Op, Operand, Shape, Source, View};

/// A rearrangement, with PyTorch's meaning. Each lists its parameters; negative dimensions count from the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rearrangement {
    /// Dimension, start, end, step.
    Slice,
    /// Dimension, number of chunks, the one to take.
    Chunk,
    /// The dimensions in their new order.
    Permute,
    /// Two dimensions.
    Transpose,
    /// A dimension.
    Squeeze,
    /// The new dimension.
    Unsqueeze,
    /// The sizes; -1 keeps one.
    Expand,
    /// The sizes; one may be -1.
    Reshape,
    /// A dimension.
    Flip,
    /// Dimension, shift.
    Roll,
    /// The number of copies along each dimension.
    Repeat,
    /// A dimension.
    Diff,
    /// Dimension, elements before, elements after. The second operand is their value.
    Pad,
    /// As `Slice`. The second operand takes the place of that slice.
    SliceScatter,
    /// The new dimension, for any number of operands.
    Stack,
    /// A dimension, for any number of operands.
    Cat,
}

/// A dimension's number from the start.
pub(crate) fn dimension(dim: isize, rank: usize) -> Result<usize, Error> {
    let counted = if dim < 0 { rank.checked_add_signed(dim) } else { Some(dim as usize) };
    counted.filter(|&dim| dim < rank).ok_or(Error::Dimension { dim, rank })
}

impl Graph {
    /// An affine rearrangement of `node`.
    pub fn view(&mut self, node: NodeId, view: View) -> Result<NodeId, Error> {
        if !view.fits(&self[node].shape) {
            return Err(Error::Expand { from: self[node].shape.to_vec(), to: view.shape.to_vec() });
        }
        let shape = checked(view.shape.clone())?;
        Ok(self.push(Source::View(node, Box::new(view)), self[node].dtype, shape))
    }

    /// `node` repeated to fill `shape`.
    pub fn broadcast(&mut self, node: NodeId, shape: &[usize]) -> Result<NodeId, Error> {
        if self[node].shape[..] == *shape {
            return Ok(node);
        }
        self.view(node, View::broadcast(&self[node].shape, shape)?)
    }

    /// The elements of `node`, in row-major order, in another shape.
    pub fn reshape(&mut self, node: NodeId, shape: &[usize]) -> Result<NodeId, Error> {
        let (own, shape) = (&self[node], checked(shape.into())?);
        if own.shape == shape {
            return Ok(node);
        } else if own.count() != shape.iter().product() {
            return Err(Error::Expand { from: own.shape.to_vec(), to: shape.to_vec() });
        }
        match View::with_other_ones(&own.shape, &shape) {
            Some(view) => self.view(node, view),
            None => Ok(self.push(Source::Reshape(node), own.dtype, shape)),
        }
    }

    /// `parts` of one type, one after another along `dim`.
    pub(crate) fn concat(&mut self, dim: usize, parts: &[NodeId]) -> Result<NodeId, Error> {
        // Each piece of a kernel searches the parts, so many of them form a tree.
        const MOST_PARTS: usize = 64;
        let mut shape = self[parts[0]].shape.clone();
        for &part in &parts[1..] {
            let other = &self[part].shape;
            if other.len() != shape.len() || (0..shape.len()).any(|own| own != dim && other[own] != shape[own]) {
                return Err(Error::Join { dim, left: self[parts[0]].shape.to_vec(), right: other.to_vec() });
            }
            shape[dim] = shape[dim].saturating_add(other[dim]);
        }
        let filled: Box<[NodeId]> = parts.iter().copied().filter(|&part| self[part].shape[dim] > 0).collect();
        if filled.len() > MOST_PARTS {
            let groups =
                filled.chunks(MOST_PARTS).map(|group| self.concat(dim, group)).collect::<Result<Vec<_>, _>>()?;
            return self.concat(dim, &groups);
        }
        let source = match *filled {
            [] => Source::Apply(Op::Clone, parts[..1].into()),
            _ => Source::Concat(dim, filled),
        };
        Ok(self.push(source, self[parts[0]].dtype, checked(shape)?))
    }

    /// `count` elements along `dim`, `step` apart.
    fn stepped(&mut self, node: NodeId, dim: usize, start: usize, count: usize, step: isize) -> Result<NodeId, Error> {
        self.view(node, View::slice(&self[node].shape, dim, start, count, step))
    }

    pub(crate) fn narrow(&mut self, node: NodeId, dim: usize, start: usize, end: usize) -> Result<NodeId, Error> {
        self.stepped(node, dim, start, end - start, 1)
    }

    /// `base`, with `value` in the place of a view that repeats no element.
    pub fn replace(&mut self, base: NodeId, view: &View, value: NodeId) -> Result<NodeId, Error> {
        let value = self.broadcast(value, &view.shape)?;
        if view.shape.contains(&0) {
            return Ok(base);
        }
        // The value in the base's own dimensions, all running forward.
        let (mut aligned, mut ranges) =
            (View { shape: Shape::new(), axes: view.shape.iter().map(|_| Axis::fixed(0)).collect() }, Vec::new());
        for (dim, &Axis { start, along }) in view.axes.iter().enumerate() {
            let (count, step) = along.map_or((1, 1), |(own, step)| (view.shape[own], step));
            if let Some((own, _)) = along {
                aligned.axes[own] =
                    Axis { start: if step < 0 { count - 1 } else { 0 }, along: Some((dim, step.signum())) };
            }
            aligned.shape.push(count);
            ranges.push((start.wrapping_add_signed(step.min(0) * (count as isize - 1)), count, step.abs()));
        }
        let mut surroundings = vec![base];
        for (dim, &(start, count, step)) in ranges.iter().enumerate() {
            surroundings.push(self.stepped(surroundings[dim], dim, start, count, step)?);
        }
        let aligned = self.view(value, aligned)?;
        let replaced = ranges.iter().enumerate().rev().try_fold(aligned, |value, (dim, &(start, _, step))| {
            self.replace_along(surroundings[dim], dim, start, step as usize, value)
        })?;
        self.fill(base, replaced)
    }

    /// Elements that lie `step` apart are the first column of a matrix with rows of that length.
    fn replace_along(
        &mut self,
        base: NodeId,
        dim: usize,
        start: usize,
        step: usize,
        value: NodeId,
    ) -> Result<NodeId, Error> {
        let (size, count) = (self[base].shape[dim], self[value].shape[dim]);
        if count == size {
            return Ok(value);
        }
        let before = self.narrow(base, dim, 0, start)?;
        if step == 1 || count == 1 {
            let after = self.narrow(base, dim, start + count, size)?;
            return self.concat(dim, &[before, value, after]);
        }
        // Rows start as early as they can, so that the last one is more often whole.
        let column = start.min(step - 1);
        let (first, rows) = (start - column, count.min((size - start + column) / step));
        let end = first + rows * step;
        let shape = self[base].shape.clone();
        let with = |sizes: &[usize]| [&shape[..dim], sizes, &shape[dim + 1..]].concat();
        let (body, head) = (self.narrow(base, dim, first, end)?, self.narrow(value, dim, 0, rows)?);
        let (matrix, head) = (self.reshape(body, &with(&[rows, step]))?, self.reshape(head, &with(&[rows, 1]))?);
        let matrix = self.replace_along(matrix, dim + 1, column, 1, head)?;
        let (before, body) = (self.narrow(base, dim, 0, first)?, self.reshape(matrix, &with(&[rows * step]))?);
        let mut after = self.narrow(base, dim, end, size)?;
        if rows < count {
            let last = self.narrow(value, dim, rows, count)?;
            after = self.replace_along(after, dim, column, 1, last)?;
        }
        self.concat(dim, &[before, body, after])
    }

    /// Adds a rearrangement of `operands`.
    pub fn rearrange(
        &mut self,
        dialect: Dialect,
        kind: Rearrangement,
        parameters: &[isize],
        operands: &[Operand],
    ) -> Result<NodeId, Error> {
        use Rearrangement::*;
        let Some(&Operand::Node(node)) = operands.first() else {
            return Err(Error::Unsupported("a rearrangement without an array"));
        };
        let (shape, dtype) = (self[node].shape.clone(), self[node].dtype);
        let rank = shape.len();
        let refusal = || Error::Parameters { kind, parameters: parameters.to_vec(), shape: shape.to_vec() };
        let sizes = |sizes: &[isize]| {
            sizes.iter().map(|&size| usize::try_from(size).map_err(|_| refusal())).collect::<Result<Shape, _>>()
        };
        let dim = match (kind, parameters) {
            (Permute | Expand | Reshape | Repeat, _) | (_, []) => 0,
            (_, &[dim, ..]) => dimension(dim, rank + usize::from(matches!(kind, Unsqueeze | Stack)))?,
        };
        let size = shape.get(dim).copied().unwrap_or(1);
        let resized = |size: &[usize], removed| [&shape[..dim], size, &shape[dim + removed..]].concat();
        match (kind, parameters, &operands[1..]) {
            (Slice | SliceScatter, &[_, start, end, step @ (1..)], rest) => {
                let [start, end] =
                    [start, end].map(|at| if at < 0 { size.saturating_add_signed(at) } else { size.min(at as usize) });
                let view = View::slice(&shape, dim, start, end.saturating_sub(start).div_ceil(step as usize), step);
                let &[value] = rest else { return self.view(node, view) };
                let value = self.converted(value, dtype)?;
                self.replace(node, &view, value)
            }
            (Chunk, &[_, chunks @ (1..), index @ (0..)], _) => {
                let length = size.div_ceil(chunks as usize);
                let start = size.min(length.saturating_mul(index as usize));
                self.narrow(node, dim, start, size.min(start + length))
            }
            (Permute, order, _) => {
                let order = order.iter().map(|&dim| dimension(dim, rank)).collect::<Result<Shape, _>>()?;
                self.view(node, View::permutation(&shape, &order).ok_or_else(refusal)?)
            }
            (Transpose, &[_, other], _) => {
                let mut order: Shape = (0..rank).collect();
                order.swap(dim, dimension(other, rank)?);
                self.view(node, View::permutation(&shape, &order).ok_or_else(refusal)?)
            }
            (Squeeze, [_], _) => self.reshape(node, &resized(&[], usize::from(size == 1))),
            (Unsqueeze, [_], _) => self.reshape(node, &resized(&[1], 0)),
            (Expand, wanted, _) => {
                let own = |dim: usize| (dim + rank).checked_sub(wanted.len()).map_or(-1, |own| shape[own] as isize);
                let wanted: Vec<isize> =
                    wanted.iter().enumerate().map(|(dim, &size)| if size == -1 { own(dim) } else { size }).collect();
                self.broadcast(node, &sizes(&wanted)?)
            }
            (Reshape, wanted, _) => {
                self.reshape(node, &inferred_shape(self[node].count(), wanted).ok_or_else(refusal)?)
            }
            (Flip, [_], _) => self.stepped(node, dim, size.saturating_sub(1), size, -1),
            (Roll, &[_, shift], _) => {
                let cut = size - shift.rem_euclid(size.max(1) as isize) as usize;
                let parts = [self.narrow(node, dim, cut, size)?, self.narrow(node, dim, 0, cut)?];
                self.concat(dim, &parts)
            }
            (Repeat, counts, _) if counts.len() >= rank => {
                let (counts, added) = (sizes(counts)?, counts.len() - rank);
                let padded = || std::iter::repeat_n(1, added).chain(shape.iter().copied()).zip(counts.clone());
                let axes = (added..counts.len()).map(|dim| Axis::following(2 * dim + 1)).collect();
                let tiles = self.view(
                    node,
                    View { shape: checked(padded().flat_map(|(size, count)| [count, size]).collect())?, axes },
                )?;
                let repeated = self.reshape(tiles, &padded().map(|(size, count)| size * count).collect::<Shape>())?;
                self.typed(Op::Contiguous, &[repeated.into()], dtype)
            }
            (Diff, [_], _) => {
                let [later, earlier] =
                    [self.narrow(node, dim, size.min(1), size)?, self.narrow(node, dim, 0, size.saturating_sub(1))?];
                self.typed(
                    if dtype == crate::DType::Bool { Op::Ne } else { Op::Sub },
                    &[later.into(), earlier.into()],
                    dtype,
                )
            }
            (Pad, &[_, before, after], &[value]) => {
                // A negative count crops.
                let [start, cropped] = [before, after].map(|count| count.min(0).unsigned_abs());
                let end = size.checked_sub(cropped).filter(|&end| end >= start).ok_or_else(refusal)?;
                let (middle, value) = (self.narrow(node, dim, start, end)?, self.converted(value, dtype)?);
                let mut margin = |count: isize| self.broadcast(value, &resized(&[count.max(0) as usize], 1));
                let parts = [margin(before)?, middle, margin(after)?];
                self.concat(dim, &parts)
            }
            (Stack | Cat, [_], _) => {
                let dtype = self.common_type(dialect, operands);
                let mut part = |&operand: &Operand| {
                    let part = self.converted(operand, dtype)?;
                    match kind {
                        Cat => Ok(part),
                        _ if self[part].shape == shape => self.reshape(part, &resized(&[1], 0)),
                        _ => Err(Error::Join { dim, left: shape.to_vec(), right: self[part].shape.to_vec() }),
                    }
                };
                let parts = operands.iter().map(&mut part).collect::<Result<Vec<_>, _>>()?;
                self.concat(dim, &parts)
            }
            _ => Err(refusal()),
        }
    }
}

/// The shape of `count` elements with these sizes, of which one may be -1.
pub fn inferred_shape(count: usize, sizes: &[isize]) -> Option<Shape> {
    let mut known = sizes.iter().filter(|&&size| size != -1);
    let product = known.clone().try_fold(1_usize, |product, &size| product.checked_mul(size.try_into().ok()?))?;
    let missing = if known.by_ref().count() + 1 == sizes.len() { count.checked_div(product)? } else { 0 };
    let shape: Shape = sizes.iter().map(|&size| if size == -1 { missing } else { size as usize }).collect();
    let is_ambiguous = sizes.iter().filter(|&&size| size == -1).count() > 1;
    checked(shape).ok().filter(|shape| !is_ambiguous && shape.iter().product::<usize>() == count)
}
