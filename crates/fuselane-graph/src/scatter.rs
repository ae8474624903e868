//! Reductions over segments, with their result types and what an empty one gives.

use crate::aggregate::{Moments, comparable, exponentials, root, winner};
use crate::normalization::{log_softmax, softmax};
use crate::patch::Sparse;
use crate::rows::Rows;
use crate::segments::Flattened;
use crate::term::Term;
use crate::{Aggregate, By, DType, Error, Graph, Grouping, Kind, NodeId, Op, Operand};

/// In a type in which sums and products of it can be taken.
fn accumulable(x: Term<'_>) -> Term<'_> {
    if x.dtype().is_inexact() { x.widened() } else { comparable(x) }
}

/// Back in its own type.
fn as_type(x: Term<'_>, dtype: DType) -> Term<'_> {
    if dtype.is_inexact() { x.retype(dtype) } else { x.cast(dtype) }
}

/// A mean of integers rounds down.
fn average<'g>(sum: Term<'g>, count: Term<'g>) -> Term<'g> {
    let count = count.with(Op::ClampMin, 1.0).cast(sum.dtype());
    sum.with(if sum.dtype().is_inexact() { Op::Div } else { Op::FloorDivide }, count)
}

fn summable(x: Term<'_>) -> Term<'_> {
    if x.dtype().is_inexact() || x.dtype().size() == 8 { x.widened() } else { x.cast(DType::Int64) }
}

fn order_of(aggregate: Aggregate) -> Op {
    if matches!(aggregate, Aggregate::Amax | Aggregate::Max | Aggregate::ArgMax) { Op::Maximum } else { Op::Minimum }
}

fn check_type(aggregate: Aggregate, dtype: DType) -> Result<(), Error> {
    use Aggregate::*;
    match (aggregate, dtype.kind()) {
        (Sum | Prod | Mean, _) | (Var | Std, Kind::Complex) => Ok(()),
        (Amax | Amin | Max | Min | ArgMax | ArgMin, Kind::Bool | Kind::Integer | Kind::Float) => Ok(()),
        (Var | Std | LogSumExp | Softmax | LogSoftmax, Kind::Float) => Ok(()),
        (Any | All | CountNonzero | Norm | Normalize | RmsNorm | LayerNorm, _) => {
            Err(Error::Unsupported("this reduction over segments"))
        }
        _ => Err(Error::Type { op: aggregate.name(), dtype }),
    }
}

impl Graph {
    /// `aggregate` of each segment of `x`, in the type of `x`. An empty one gives 0, or 1 for a product, and as its
    /// position the size of the dimension. The setting of a variance is as for dense rows, but it divides by 1 or more.
    pub(crate) fn scatter(
        &mut self,
        (aggregate, setting): (Aggregate, f64),
        x: NodeId,
        by: By,
    ) -> Result<NodeId, Error> {
        use Aggregate::*;
        let (dtype, shape) = (self[x].dtype, self[x].shape.clone());
        check_type(aggregate, dtype)?;
        let Flattened { segments, elements, result, dim, stride, .. } = self.flattened(&shape, by)?;
        let (rows, order) = (Rows::Segments(segments), order_of(aggregate));
        self.write(|term| {
            let x = term(x).reshape(&elements);
            let is_filled = x.filled(segments);
            let variance = || {
                let squares = Moments::of(x.widened(), rows).squares;
                squares / (squares.length(rows) - setting).with(Op::ClampMin, 1.0)
            };
            let values = match aggregate {
                Softmax => return softmax(x.widened(), rows).retype(dtype).reshape(&shape),
                LogSoftmax => return log_softmax(x.widened(), rows).retype(dtype).reshape(&shape),
                Sum => as_type(accumulable(x).sum(rows), dtype),
                Prod => as_type(accumulable(x).fold(Op::Mul, rows), dtype),
                Mean => as_type(average(summable(x).sum(rows), x.lengths(segments)), dtype),
                Amax | Amin => comparable(x).fold(order, rows).only_where(is_filled).cast(dtype),
                Max | Min => winner(x, order, 0, rows).only_where(is_filled).cast(dtype),
                ArgMax | ArgMin => {
                    let mut place = winner(x, order, 1, rows).cast(DType::Int64);
                    if elements[segments.dim] != shape[dim] {
                        place =
                            place.with(Op::FloorDivide, place.size(stride)).with(Op::Remainder, place.size(shape[dim]));
                    }
                    is_filled.select(place, place.size(shape[dim]))
                }
                Var => variance().retype(dtype.part()),
                Std => root(variance(), |x| x.then(Op::Sqrt)).retype(dtype.part()),
                _ => {
                    let (largest, sum) = exponentials(x.widened(), rows);
                    (largest + is_filled.select(sum, 1.0).then(Op::Log)).only_where(is_filled).retype(dtype)
                }
            };
            values.reshape(&result)
        })
    }

    /// The number of elements in each segment of `x`, as int64 in the shape of a reduction's result.
    pub(crate) fn segment_lengths(&mut self, x: NodeId, by: By) -> Result<NodeId, Error> {
        let flat = self.flattened(&self[x].shape.clone(), by)?;
        self.write(|term| {
            term(x).reshape(&flat.elements).lengths(flat.segments).broadcast(&flat.values).reshape(&flat.result)
        })
    }

    /// PyTorch's `scatter_reduce`: `base`, where a segment of `x` has elements replaced by their sum, product, mean,
    /// `amax` or `amin`. If it `includes_base`, that is one more element.
    pub(crate) fn scatter_reduce(
        &mut self,
        aggregate: Aggregate,
        base: NodeId,
        includes_base: bool,
        x: NodeId,
        by: By,
    ) -> Result<NodeId, Error> {
        use Aggregate::*;
        let dtype = self[base].dtype;
        check_type(aggregate, dtype)?;
        let Flattened { segments, elements, values, result, .. } = self.flattened(&self[x].shape.clone(), by)?;
        if result != self[base].shape {
            return Err(Error::Expand { from: result.to_vec(), to: self[base].shape.to_vec() });
        } else if !matches!(aggregate, Sum | Prod | Mean | Amax | Amin) {
            return Err(Error::Unsupported("this reduction into an array"));
        }
        let (rows, order) = (Rows::Segments(segments), order_of(aggregate));
        let scattered = self.write(|term| {
            let (x, base) = (term(x).cast(dtype).reshape(&elements), term(base).reshape(&values));
            let folded = |op, widen: fn(Term<'_>) -> Term<'_>| {
                let own = widen(x).fold(op, rows);
                if includes_base { widen(base).with(op, own) } else { own }
            };
            let combined = match aggregate {
                Sum => folded(Op::Add, accumulable),
                Prod => folded(Op::Mul, accumulable),
                Mean => average(folded(Op::Add, summable), x.lengths(segments) + f64::from(includes_base)),
                _ if !includes_base || !dtype.is_inexact() => folded(order, comparable),
                _ => {
                    // In a tie with the base, each of the elements has a share like its.
                    let (x, base) = (comparable(x), comparable(base));
                    let own = x.fold(order, rows);
                    let (winners, value) =
                        (x.with(Op::Eq, own.spread(rows)).cast(x.dtype()).sum(rows), base.with(order, own));
                    value
                        .grafted(own.with(Op::Eq, base).select((own * winners + base) * (1.0 / (winners + 1.0)), value))
                }
            };
            let is_kept = includes_base && aggregate == Sum;
            let combined = as_type(combined, dtype);
            if is_kept { combined } else { x.filled(segments).select(combined, base) }.reshape(&result)
        })?;
        if segments.are_sparse(&elements) {
            self.sparse.push(Sparse { scattered, base, reduced: scattered });
        }
        Ok(scattered)
    }

    /// `base[..., i, j, ...] += values`, where repeated indices add up. `indices` are as for [`take`](Self::take).
    pub(crate) fn index_accumulate(
        &mut self,
        base: NodeId,
        dim: usize,
        indices: &[NodeId],
        wraps: bool,
        values: Operand,
    ) -> Result<NodeId, Error> {
        let shape = self[base].shape.clone();
        let (index, wraps) = self.flat_index(&shape, dim, indices, wraps)?;
        let end = dim + indices.len();
        let around = |middle: &[usize]| [&shape[..dim], middle, &shape[end..]].concat();
        let (size, length) = (shape[dim..end].iter().product(), self[index].count());
        let values = self.converted(values, self[base].dtype)?;
        let values = self.broadcast(values, &around(&self[index].shape))?;
        let (values, flat) = (self.reshape(values, &around(&[length]))?, self.reshape(base, &around(&[size]))?);
        let grouping = Grouping::Index { size, wraps, is_sorted: false };
        let by = By { array: self.reshape(index, &[length])?, dim: dim as isize, grouping };
        let sums = self.scatter_reduce(Aggregate::Sum, flat, true, values, by)?;
        self.reshape(sums, &shape)
    }

    /// As [`reduce_by`](Self::reduce_by), for each segment. Without an identity, an empty one gives 0.
    pub(crate) fn scatter_by(&mut self, part: usize, by: By, operands: &[Operand]) -> Result<NodeId, Error> {
        let (mut nodes, identity) = self.combiner_operands(operands)?;
        let (width, shape) = (nodes.len() / 4, self[nodes[0]].shape.clone());
        let Flattened { segments, elements, result, .. } = self.flattened(&shape, by)?;
        for node in &mut nodes[..width] {
            if self[*node].shape != shape {
                return Err(Error::Expand { from: self[*node].shape.to_vec(), to: shape.to_vec() });
            }
            *node = self.reshape(*node, &elements)?;
        }
        let combined = self.combine_by(part, &nodes, Rows::Segments(segments))?;
        let identity = match identity {
            Operand::Absent => self.constant(0.0, self[combined].dtype),
            given => self.converted(given, self[combined].dtype)?,
        };
        self.write(|term| term(combined).filled(segments).select(term(combined), term(identity)).reshape(&result))
    }
}
