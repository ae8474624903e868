//! The elements that share an index, found once for all reductions over them.

use crate::gather::{Checked, clamped};
use crate::graph::checked;
use crate::matching::{MATCHED_LENGTHS, Matching};
use crate::patch::Sparse;
use crate::rearrange::dimension;
use crate::rows::Rows;
use crate::term::Term;
use crate::{DType, Error, Fault, Graph, NodeId, Op, Shape, Source};

/// What an array that puts elements into segments holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Grouping {
    /// Each element's segment. A vector lies along the dimension; any other index broadcasts to the elements.
    Index {
        /// The number of segments.
        size: usize,
        /// A negative index counts from the end.
        wraps: bool,
        /// It must not decrease along the dimension, which is the last one that it varies along.
        is_sorted: bool,
    },
    /// Where each segment starts, and where the last one ends.
    Offsets,
    /// The result of [`Indexing::Prepare`](crate::Indexing::Prepare).
    Prepared {
        /// The number of elements.
        length: usize,
        /// The segments are known to lie one after another.
        is_sorted: bool,
    },
}

/// Segments along a dimension.
#[derive(Clone, Copy, Debug)]
pub(crate) struct By {
    pub array: NodeId,
    pub dim: isize,
    pub grouping: Grouping,
}

/// The nodes that describe segments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Segments {
    pub(crate) dim: usize,
    pub(crate) size: usize,
    /// The elements and the segments come in this many equal parts, and no element's segment is in another part.
    pub(crate) blocks: usize,
    /// Each element's segment, or a number that names none.
    pub(crate) keys: NodeId,
    /// Where each segment starts in `order`, and where the last one ends.
    pub(crate) offsets: NodeId,
    /// The elements, segment by segment, unless that is how they lie.
    pub(crate) order: Option<NodeId>,
    /// As [`Gather::origin`](crate::Gather::origin).
    pub(crate) origin: (NodeId, bool),
    /// Unless there is a fault, each element is in a segment.
    pub(crate) covers: bool,
    /// What spares most reductions the offsets and the order.
    pub(crate) matching: Option<Matching>,
}

/// Segments that the graph has, and what they were made from.
#[derive(Clone, Debug)]
pub(crate) struct Grouped {
    array: NodeId,
    /// The dimension of `array` that is indexed, or for offsets the number of elements.
    detail: usize,
    grouping: Grouping,
    pub segments: Segments,
}

/// Elements whose segments lie along one dimension. An index that varies along several makes one of them.
pub(crate) struct Flattened {
    pub segments: Segments,
    /// The shapes of the elements and of the segments' values.
    pub elements: Shape,
    pub values: Shape,
    /// The caller's shape for the latter.
    pub result: Shape,
    /// The caller's dimension, and the positions from one place along it to the next.
    pub dim: usize,
    pub stride: usize,
}

/// The narrower type that holds every number up to `most`.
pub fn counting_type(most: usize) -> DType {
    // A kernel's last group counts on past the end.
    if most < i32::MAX as usize - (1 << 16) { DType::Int32 } else { DType::Int64 }
}

impl Graph {
    /// The segments of elements of this shape.
    pub(crate) fn flattened(&mut self, shape: &[usize], by: By) -> Result<Flattened, Error> {
        self.require_integers(by.array)?;
        let (dim, own) = (dimension(by.dim, shape.len())?, self[by.array].shape.clone());
        let misfit = |index: &[usize]| Error::IndexShape { index: index.to_vec(), shape: shape.to_vec(), dim };
        let (array, first, size) = match (by.grouping, &own[..]) {
            (Grouping::Index { size, .. }, _) => {
                let placed = if own.len() == 1 { self.along(by.array, shape.len(), dim)? } else { by.array };
                let (array, first) = self.essence(placed, shape, dim).or(Err(misfit(&own)))?;
                (array, first, size)
            }
            (Grouping::Offsets, &[count @ (1..)]) => (self.essence(by.array, &own, 0)?.0, dim, count - 1),
            (Grouping::Prepared { length, .. }, &[count]) if length == shape[dim] && count > 2 * length => {
                (by.array, dim, count - 2 * length - 1)
            }
            (Grouping::Prepared { length: usize::MAX, .. }, _) => {
                return Err(Error::Unsupported("an array in the place of `Segments`"));
            }
            (Grouping::Prepared { length, .. }, _) => return Err(misfit(&[length])),
            _ => return Err(misfit(&own)),
        };
        let end = first + self[array].shape.len();
        let mut result = Shape::from(shape);
        result[dim] = size;
        let result = checked(result)?;
        let detail = if by.grouping == Grouping::Offsets { shape[dim] } else { dim - first };
        // What a stricter check has let through needs no other.
        let strict = match by.grouping {
            Grouping::Index { size, is_sorted, .. } => Grouping::Index { size, wraps: false, is_sorted },
            other => other,
        };
        let is_same = |known: &&Grouped| {
            (known.array, known.detail) == (array, detail) && [by.grouping, strict].contains(&known.grouping)
        };
        let segments = match self.grouped.iter().find(is_same) {
            Some(known) => known.segments,
            None => {
                let segments = self.group(array, by.grouping, detail, size)?;
                self.grouped.push(Grouped { array, detail, grouping: by.grouping, segments });
                segments
            }
        };
        // A GPU adds grouped elements in another order. So a short vector is grouped as a long one is, and a row alone
        // is matched as a batch is.
        let is_one_row = first > 0 && shape[dim] == shape.iter().product();
        let is_single = shape[dim] == 1 && own.len() == shape.len();
        let matching = segments.matching.filter(|_| end - first > 1 || is_one_row || is_single);
        let merged = |shape: &[usize]| [&shape[..first], &[shape[first..end].iter().product()], &shape[end..]].concat();
        Ok(Flattened {
            segments: Segments { dim: first, matching, ..segments },
            elements: merged(shape).into(),
            values: merged(&result).into(),
            result,
            dim,
            stride: shape[dim + 1..end].iter().product(),
        })
    }

    fn group(&mut self, array: NodeId, grouping: Grouping, detail: usize, size: usize) -> Result<Segments, Error> {
        let matching = match grouping {
            Grouping::Index { wraps, is_sorted: false, .. } if MATCHED_LENGTHS.contains(&self[array].shape[detail]) => {
                Some(self.matching(array, detail, size, wraps)?)
            }
            _ => None,
        };
        let (mut origin, mut order, mut size, mut blocks) = ((array, false), None, size, 1);
        let (keys, offsets) = match grouping {
            Grouping::Index { wraps, is_sorted, .. } => {
                let keys;
                (keys, size) = self.keys(array, detail, size, wraps, is_sorted)?;
                origin = (if self[array].shape.len() == 1 { array } else { keys }, wraps);
                blocks = self[array].shape[..detail].iter().product();
                let length = self[keys].count();
                let dtype = counting_type(length);
                if length == 0 {
                    let zero = self.constant(0.0, dtype);
                    (keys, self.broadcast(zero, &[size + 1])?)
                } else if is_sorted {
                    (keys, self.push(Source::Search(keys), dtype, [size + 1][..].into()))
                } else {
                    let both = self.push(Source::Group(keys), dtype, [size + 1 + length][..].into());
                    order = Some(self.narrow(both, 0, size + 1, size + 1 + length)?);
                    (keys, self.narrow(both, 0, 0, size + 1)?)
                }
            }
            Grouping::Offsets => {
                let offsets = self.write(|term| {
                    let offsets = term(array).cast(DType::Int64);
                    let is_valid =
                        offsets.check(0, detail + 1, Fault::Offset) & offsets.check_order(0, Fault::Decreasing);
                    offsets.only_where(is_valid).cast(counting_type(detail))
                })?;
                let starts_below = self.push(Source::Search(offsets), counting_type(size + 1), [detail + 1][..].into());
                let starts_reached = self.narrow(starts_below, 0, 1, detail + 1)?;
                let keys = self.write(|term| term(starts_reached) - 1.0)?;
                origin.0 = keys;
                (keys, offsets)
            }
            Grouping::Prepared { length, is_sorted } => {
                let [first, second] = [size + 1, size + 1 + length];
                order = (!is_sorted).then(|| self.narrow(array, 0, first, second)).transpose()?;
                (self.narrow(array, 0, second, second + length)?, self.narrow(array, 0, 0, first)?)
            }
        };
        let length = self[keys].count();
        let order = order.map(|order| self.write(|term| clamped(term(order), length))).transpose()?;
        Ok(Segments {
            dim: 0,
            size,
            blocks,
            keys,
            offsets,
            order,
            origin,
            covers: grouping != Grouping::Offsets,
            matching,
        })
    }

    /// The row-major position of each element's result, and the number of results, which also marks a bad index.
    fn keys(
        &mut self,
        index: NodeId,
        dim: usize,
        size: usize,
        wraps: bool,
        is_sorted: bool,
    ) -> Result<(NodeId, usize), Error> {
        let (shape, length) = (self[index].shape.clone(), self[index].count());
        if size == 0 && length > 0 {
            return Err(Error::NothingToIndex);
        }
        let [outer, inner] = [&shape[..dim], &shape[dim + 1..]].map(|sizes| sizes.iter().product::<usize>());
        let count = outer * size * inner;
        let keys = self.write(|term| {
            let index = term(index);
            let Checked { mut is_valid, value } = Checked::new(index, size, wraps);
            let mut key = value.cast(counting_type(count));
            if is_sorted {
                is_valid = is_valid & key.cast(DType::Int64).check_order(dim, Fault::Unsorted);
            }
            let place = |is_counted: &dyn Fn(usize) -> bool| {
                let sizes = (0..shape.len()).map(|own| if is_counted(own) { shape[own] } else { 1 });
                index.change(|graph, _| graph.position(&sizes.collect::<Shape>())).cast(counting_type(count))
            };
            if outer > 1 {
                key = place(&|own| own < dim) * key.size(size) + key;
            }
            if inner > 1 {
                key = key * key.size(inner) + place(&|own| own > dim);
            }
            is_valid.select(key, key.size(count)).reshape(&[length])
        })?;
        Ok((keys, count))
    }

    /// One vector that describes the segments of `length` elements: their offsets, the order, and each element's segment.
    pub(crate) fn prepare_segments(&mut self, by: By, length: usize) -> Result<NodeId, Error> {
        let Segments { size, mut keys, offsets, order, covers, .. } = self.flattened(&[length], by)?.segments;
        if !covers {
            keys = self
                .write(|term| term(keys).only_where(term(keys).cast(DType::Int64).check(0, size, Fault::Uncovered)))?;
        }
        let order = order.map_or_else(|| self.position(&[length]), Ok)?;
        let parts = [offsets, order, keys].map(|part| self.cast(part, counting_type(size.max(length))));
        self.concat(0, &parts)
    }

    /// For each of `length` elements, the value of its segment, or 0 if it is in none.
    pub(crate) fn spread(&mut self, values: NodeId, by: By, length: usize) -> Result<NodeId, Error> {
        let mut shape = self[values].shape.clone();
        let dim = dimension(by.dim, shape.len())?;
        shape[dim] = length;
        let Flattened { segments, values: flat, result, .. } = self.flattened(&checked(shape.clone())?, by)?;
        if result != self[values].shape {
            return Err(Error::Expand { from: self[values].shape.to_vec(), to: result.to_vec() });
        }
        self.write(|term| term(values).reshape(&flat).spread(Rows::Segments(segments)).reshape(&shape))
    }

    /// `base`, with `value` wherever the index of `by` points.
    pub(crate) fn scatter_value(&mut self, base: NodeId, by: By, value: NodeId) -> Result<NodeId, Error> {
        let (mut shape, own) = (self[base].shape.clone(), self[by.array].shape.clone());
        let dim = dimension(by.dim, shape.len())?;
        shape[dim] = own.get(if own.len() == 1 { 0 } else { dim }).copied().unwrap_or(1);
        let Flattened { segments, elements, values, result, .. } = self.flattened(&shape, by)?;
        let mut filled = |is_named: &dyn Fn(Term<'_>) -> Term<'_>| {
            self.write(|term| {
                let base = term(base).reshape(&values);
                is_named(base).select(term(value), base).reshape(&result)
            })
        };
        let scattered = filled(&|base| base.filled(segments))?;
        if segments.are_sparse(&elements) {
            let reduced = filled(&|base| {
                base.like(1.0).cast(DType::Int32).broadcast(&elements).sum(Rows::Segments(segments)).with(Op::Ne, 0.0)
            })?;
            self.sparse.push(Sparse { scattered, base, reduced });
        }
        Ok(scattered)
    }
}
