//! Reading the elements that an index names.

use crate::rearrange::dimension;
use crate::rows::Rows;
use crate::term::Term;
use crate::{
    Aggregate, Axis, By, DType, Error, Fault, Graph, Grouping, Kind, NodeId, Op, Segments, Shape, Source, View,
    counting_type,
};

/// What a [`Source::Gather`] reads.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Gather {
    /// The source; coordinates along `dim`, all in range; and where these stand for a valid index. Elsewhere the
    /// result is 0. The last two broadcast to the result.
    pub operands: [NodeId; 3],
    /// The dimension.
    pub dim: usize,
    /// The index as a vector, if it varies only along `dim`, and whether it may be negative.
    pub origin: Option<(NodeId, bool)>,
    pub(crate) gradient: Gradient,
}

/// How the gradient goes back to the source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Gradient {
    /// By this index, which may be negative if the flag is set.
    Scattered(NodeId, bool),
    Grouped(Segments),
}

/// An index that has been compared with its bound.
pub(crate) struct Checked<'g> {
    pub is_valid: Term<'g>,
    /// Counted from the start.
    pub value: Term<'g>,
}

impl<'g> Checked<'g> {
    pub fn new(index: Term<'g>, size: usize, wraps: bool) -> Self {
        let is_valid = index.cast(DType::Int64).check(if wraps { -(size as i64) } else { 0 }, size, Fault::Index);
        let index = index.cast(counting_type(size));
        Self { is_valid, value: if wraps { index.with(Op::FromEnd, index.size(size)) } else { index } }
    }
}

/// An index that can do no harm, whatever memory holds.
pub(crate) fn clamped(index: Term<'_>, size: usize) -> Term<'_> {
    let index = index.cast(counting_type(size));
    index.apply(Op::Clamp, [index.like(0.0), index.size(size.max(1) - 1)])
}

impl Graph {
    pub(crate) fn require_integers(&self, index: NodeId) -> Result<(), Error> {
        if self[index].dtype.kind() == Kind::Integer { Ok(()) } else { Err(Error::IndexType(self[index].dtype)) }
    }

    /// A vector along dimension `dim` of `rank`.
    pub(crate) fn along(&mut self, vector: NodeId, rank: usize, dim: usize) -> Result<NodeId, Error> {
        let shape: Shape = (0..rank).map(|own| if own == dim { self[vector].count() } else { 1 }).collect();
        self.reshape(vector, &shape)
    }

    /// What a chain of views shows, and the one view that they make.
    pub(crate) fn unviewed(&self, mut node: NodeId) -> (NodeId, View) {
        let mut whole = View::identity(&self[node].shape);
        whole = whole.then(&whole);
        while let Source::View(source, view) = &self[node].source {
            (node, whole) = (*source, view.then(&whole));
        }
        (node, whole)
    }

    /// `index` in the fewest neighbouring dimensions of `shape` that hold `dim` and all along which it varies, and the
    /// first of these. Equal views of one node give one node.
    pub(crate) fn essence(&mut self, index: NodeId, shape: &[usize], dim: usize) -> Result<(NodeId, usize), Error> {
        let (base, view) = self.unviewed(index);
        let misfit = Error::IndexShape { index: view.shape.to_vec(), shape: shape.to_vec(), dim };
        let view = view.then(&View::broadcast(&view.shape, shape).or(Err(misfit))?);
        let varying = || view.axes.iter().filter_map(|axis| axis.along).map(|(own, _)| own).chain([dim]);
        let (first, last) = (varying().min().unwrap_or(dim), varying().max().unwrap_or(dim));
        let shifted = |axis: &Axis| Axis { along: axis.along.map(|(own, step)| (own - first, step)), ..*axis };
        let view = View { shape: shape[first..=last].into(), axes: view.axes.iter().map(shifted).collect() };
        if view == View::identity(&self[base].shape) {
            return Ok((base, first));
        } else if view.shape.contains(&0) || self[base].count() == 0 {
            let zero = self.constant(0.0, self[base].dtype);
            return Ok((self.broadcast(zero, &view.shape)?, first));
        }
        let shape = view.shape.clone();
        Ok((self.intern(Source::View(base, Box::new(view)), self[base].dtype, shape), first))
    }

    /// `source` at the coordinates `index` along `dim`. The two have one rank, and broadcast in the other dimensions.
    /// If it `wraps`, a negative index counts from the end.
    pub(crate) fn gather(&mut self, source: NodeId, dim: isize, index: NodeId, wraps: bool) -> Result<NodeId, Error> {
        self.require_integers(index)?;
        let (mut shape, own) = (self[source].shape.clone(), self[index].shape.clone());
        let dim = dimension(dim, shape.len())?;
        let fits = |other: usize| other == dim || own[other] == shape[other] || own[other] == 1 || shape[other] == 1;
        if own.len() != shape.len() || !(0..own.len()).all(fits) {
            return Err(Error::IndexShape { index: own.to_vec(), shape: shape.to_vec(), dim });
        }
        (0..own.len()).filter(|&other| other != dim && own[other] != 1).for_each(|other| shape[other] = own[other]);
        let source = self.broadcast(source, &shape)?;
        let size = std::mem::replace(&mut shape[dim], own[dim]);
        let essence = self.essence(index, &shape, dim)?.0;
        let origin = (self[essence].shape.len() == 1).then_some((essence, wraps));
        self.write(|term| {
            let checked = Checked::new(term(index), size, wraps);
            gathered(term(source), dim, checked, origin, Gradient::Scattered(index, wraps))
        })
    }

    /// `source[..., i, j, ...]`, for `indices` that broadcast together and stand for the dimensions from `dim` on.
    pub(crate) fn take(
        &mut self,
        source: NodeId,
        dim: isize,
        indices: &[NodeId],
        wraps: bool,
    ) -> Result<NodeId, Error> {
        let shape = self[source].shape.clone();
        let first = dimension(dim, shape.len())?;
        let key = (self.unviewed(source), first, indices.to_vec(), wraps);
        if let Some(&known) = self.taken.get(&key) {
            return Ok(known);
        }
        let (index, wraps) = self.flat_index(&shape, first, indices, wraps)?;
        let (before, after) = (&shape[..first], &shape[first + indices.len()..]);
        let flat = [before, &[shape[first..first + indices.len()].iter().product()], after].concat();
        let (source, placed) = (self.reshape(source, &flat)?, self.along(index, flat.len(), first)?);
        let taken = self.gather(source, first as isize, placed, wraps)?;
        let taken = self.reshape(taken, &[before, &self[index].shape, after].concat())?;
        Ok(*self.taken.entry(key).or_insert(taken))
    }

    /// One index for those of several dimensions from `first` on, and whether it wraps.
    pub(crate) fn flat_index(
        &mut self,
        shape: &[usize],
        first: usize,
        indices: &[NodeId],
        wraps: bool,
    ) -> Result<(NodeId, bool), Error> {
        indices.iter().try_for_each(|&index| self.require_integers(index))?;
        let too_many = Error::Dimension { dim: (first + indices.len()) as isize - 1, rank: shape.len() };
        let sizes = shape.get(first..first + indices.len()).filter(|sizes| !sizes.is_empty()).ok_or(too_many)?;
        if let &[index] = indices {
            return Ok((index, wraps));
        }
        let flat = self.write(|term| {
            let mut all = Checked::new(term(indices[0]), sizes[0], wraps);
            for (&index, &size) in indices.iter().zip(sizes).skip(1) {
                let Checked { is_valid, value } = Checked::new(term(index), size, wraps);
                all = Checked {
                    is_valid: all.is_valid & is_valid,
                    value: {
                        let [outer, inner] = [all.value, value].map(|index| index.cast(DType::Int64));
                        outer * outer.size(size) + inner
                    },
                };
            }
            all.is_valid.select(all.value, -1.0)
        })?;
        Ok((flat, false))
    }

    /// For each element, the value of its segment.
    pub(crate) fn per_element(&mut self, values: NodeId, segments: Segments) -> Result<NodeId, Error> {
        let Segments { dim, size, origin, .. } = segments;
        let keys = self.along(segments.keys, self[values].shape.len(), dim)?;
        self.write(|term| {
            let value = term(keys);
            let checked = Checked { is_valid: value.with(Op::Eq, clamped(value, size).cast(value.dtype())), value };
            match size {
                0 => term(values).sum(&only_dim_reduced(term(values), dim)) * value.cast(term(values).dtype()).zeros(),
                _ => gathered(term(values), dim, checked, Some(origin), Gradient::Grouped(segments)),
            }
        })
    }

    /// The gradient of the source, from that of the result.
    pub(crate) fn gradient_of_gather(&mut self, gather: &Gather, g: NodeId) -> Result<NodeId, Error> {
        let &Gather { operands: [source, coordinates, is_valid], dim, gradient, .. } = gather;
        let (size, dtype) = (self[source].shape[dim], self[g].dtype);
        match gradient {
            // A single index needs no grouping.
            _ if self[g].shape[dim] == 1 => self.write(|term| {
                let place = term(source).place_in_row(&only_dim_reduced(term(source), dim));
                term(g).only_where(place.with(Op::Eq, term(coordinates).cast(place.dtype())) & term(is_valid))
            }),
            Gradient::Grouped(segments) => {
                self.write(|term| term(g).widened().sum(Rows::Segments(segments)).retype(dtype))
            }
            Gradient::Scattered(array, wraps) => {
                let grouping = Grouping::Index { size, wraps, is_sorted: false };
                self.scatter((Aggregate::Sum, 0.0), g, By { array, dim: dim as isize, grouping })
            }
        }
    }
}

pub(crate) fn only_dim_reduced(x: Term<'_>, dim: usize) -> Shape {
    let mut kept = x.shape();
    kept[dim] = 1;
    kept
}

fn gathered<'g>(
    source: Term<'g>,
    dim: usize,
    Checked { is_valid, value }: Checked<'g>,
    origin: Option<(NodeId, bool)>,
    gradient: Gradient,
) -> Term<'g> {
    let mut shape = source.shape();
    let size = std::mem::replace(&mut shape[dim], value.shape().get(dim).copied().unwrap_or(1));
    let operands = [source.node, clamped(value, size).node, is_valid.node];
    source.change(|graph, source| match shape.contains(&0) {
        true => graph.view(source, View { shape, ..View::identity(&graph[source].shape) }),
        false if size == 0 => Err(Error::NothingToIndex),
        false => {
            let gather = Box::new(Gather { operands, dim, origin, gradient });
            Ok(graph.push(Source::Gather(gather), graph[source].dtype, crate::graph::checked(shape)?))
        }
    })
}
