//! The functions that bring a reduction's result back to the elements: softmax, norm layers and cross-entropy.

use crate::aggregate::{Moments, exponentials, norm};
use crate::rows::Rows;
use crate::term::Term;
use crate::{Aggregate, DType, Error, Fault, Graph, Kind, NodeId, Op, Operand, Reducer, Shape};

/// Up to this length a row stays near, so a pass for its maximum costs less than a second exponential.
const NEAR_ROW: f64 = 16384.0;

impl Graph {
    /// `kept` has size 1 in the dimensions that the caller has named.
    pub(crate) fn normalization(
        &mut self,
        (aggregate, setting): (Aggregate, f64),
        x: NodeId,
        kept: &[usize],
        operands: &[Operand],
    ) -> Result<NodeId, Error> {
        use Aggregate::*;
        let (dtype, shape) = (self[x].dtype, self[x].shape.clone());
        if let CrossEntropy | MeanCrossEntropy = aggregate {
            return self.cross_entropy(x, operands, setting, aggregate == MeanCrossEntropy);
        }
        let has_channels = matches!(aggregate, GroupNorm | BatchNorm);
        if has_channels && shape.len() < 2 {
            return Err(Error::Dimension { dim: 1, rank: shape.len() });
        } else if aggregate == GroupNorm && (setting < 1.0 || shape[1] as f64 % setting != 0.0) {
            return Err(Error::Groups { channels: shape[1], groups: setting as isize });
        }
        let mut given = [None; 5];
        for (place, &operand) in operands.iter().enumerate().filter(|(_, operand)| **operand != Operand::Absent) {
            let mut node = self.widened(operand, dtype.part())?;
            if has_channels && place > 0 {
                node = self.along_dimension(node, &shape, 1)?;
            } else if self.broadcast(node, &shape).is_err() {
                return Err(Error::Expand { from: self[node].shape.to_vec(), to: shape.to_vec() });
            }
            given[place] = Some(node);
        }
        if self[x].count() == 0 {
            return Ok(x);
        }
        self.write(|term| {
            let (x, [eps, weight, bias, mean, variance]) = (term(x).widened(), given.map(|node| node.map(term)));
            let eps = eps.unwrap_or_else(|| x.real().like(0.0));
            let scaled = |deviations, variance| standardized(deviations, variance, eps);
            let standard = |x, kept: &[usize]| {
                let Moments { deviations, squares } = Moments::of(x, kept.into());
                scaled(deviations, squares / deviations.length(kept))
            };
            let y = match (aggregate, mean.zip(variance)) {
                (Softmax, _) => softmax(x, kept.into()),
                (LogSoftmax, _) => log_softmax(x, kept.into()),
                (Normalize, _) => x / norm(x, setting, kept).with(Op::ClampMin, eps).cast(x.dtype()),
                (RmsNorm, _) => scaled(x, (x * x).mean(kept)),
                (GroupNorm, _) => {
                    let grouped = [shape[0], setting as usize, shape[1..].iter().product::<usize>() / setting as usize];
                    standard(x.reshape(&grouped), &[grouped[0], grouped[1], 1]).reshape(&shape)
                }
                (BatchNorm, Some((mean, variance))) => scaled(x - mean, variance),
                (BatchNorm, None) => standard(x, &only_along(&shape, 1)),
                _ => standard(x, kept),
            };
            let y = match (weight, bias) {
                (Some(weight), Some(bias)) => y.apply(Op::Fma, [weight, bias]),
                (Some(weight), None) => y * weight,
                (None, bias) => bias.map_or(y, |bias| y + bias),
            };
            y.retype(dtype)
        })
    }

    /// An operand in the type in which `dtype` is computed.
    fn widened(&mut self, operand: Operand, dtype: DType) -> Result<NodeId, Error> {
        let Operand::Node(node) = operand else { return self.converted(operand, dtype.computed()) };
        Ok(self.retype(node, dtype.computed()))
    }

    /// A vector with an element for each place along `dim` of `shape`, made to broadcast with that.
    fn along_dimension(&mut self, vector: NodeId, shape: &[usize], dim: usize) -> Result<NodeId, Error> {
        if self[vector].shape[..] != [shape[dim]] {
            return Err(Error::Expand { from: self[vector].shape.to_vec(), to: vec![shape[dim]] });
        }
        self.reshape(vector, &only_along(shape, dim))
    }

    /// A class that does not exist is a fault, and gives NaN.
    fn cross_entropy(
        &mut self,
        x: NodeId,
        operands: &[Operand],
        smoothing: f64,
        is_mean: bool,
    ) -> Result<NodeId, Error> {
        let (dtype, shape) = (self[x].dtype, self[x].shape.clone());
        let (&[Operand::Node(target), ignored, weights], 1..) = (operands, shape.len()) else {
            return Err(Error::Unsupported("`cross_entropy` without classes, or without an array as its target"));
        };
        let dim = usize::from(shape.len() > 1);
        let (classes, mut kept, mut samples) = (shape[dim] as f64, shape.clone(), shape.clone());
        (kept[dim], _) = (1, samples.remove(dim));
        let has_labels = self[target].dtype.kind() == Kind::Integer;
        let expected = if has_labels { &samples } else { &shape };
        if !(has_labels || self[target].dtype.kind() == Kind::Float) {
            return Err(Error::Type { op: "cross_entropy", dtype: self[target].dtype });
        } else if self[target].shape != *expected {
            return Err(Error::Expand { from: self[target].shape.to_vec(), to: expected.to_vec() });
        }
        let weights = match weights {
            Operand::Absent => None,
            _ => Some(self.widened(weights, dtype).and_then(|weights| self.along_dimension(weights, &shape, dim))?),
        };
        let ignored = self.converted(ignored, DType::Int64)?;
        self.write(|term| {
            let (x, weights) = (term(x).widened(), weights.map(term));
            let (largest, sum) = exponentials(x, Rows::Dense(&kept));
            let weighted = |value| weights.map_or(value, |weights| weights * value);
            let surprises = || weighted(largest - x + sum.then(Op::Log));
            let (losses, counts) = if has_labels {
                let label = term(target).cast(DType::Int64).reshape(&kept);
                let (class, is_ignored) = (x.place_in_row(&kept), label.with(Op::Eq, term(ignored)));
                let is_label = class.with(Op::Eq, label.cast(class.dtype())).broadcast(&shape);
                let weight = weights.map_or(x.like(1.0), |weights| weights.only_where(is_label).sum(&kept));
                let mut loss = weight * (largest - x.only_where(is_label).sum(&kept) + sum.then(Op::Log));
                if smoothing != 0.0 {
                    loss = loss * (1.0 - smoothing) + surprises().sum(&kept) * (smoothing / classes);
                }
                let exists = label.except_where(is_ignored).check(0, shape[dim], Fault::Class);
                let loss = loss * exists.select(x.like(1.0), f64::NAN).except_where(is_ignored);
                (loss.except_where(is_ignored), weight.except_where(is_ignored))
            } else {
                let chances = term(target).retype(x.dtype()) * (1.0 - smoothing) + smoothing / classes;
                ((chances * surprises()).sum(&kept), x.like(1.0).broadcast(&kept))
            };
            let all = vec![1; shape.len()];
            if is_mean { (losses.sum(&all) / counts.sum(&all)).reshape(&[]) } else { losses.reshape(&samples) }
                .retype(dtype)
        })
    }
}

fn only_along(shape: &[usize], dim: usize) -> Shape {
    shape.iter().enumerate().map(|(own, &size)| if own == dim { size } else { 1 }).collect()
}

fn standardized<'g>(deviations: Term<'g>, variance: Term<'g>, eps: Term<'g>) -> Term<'g> {
    deviations * (variance + eps).then(Op::Rsqrt)
}

/// The values less the largest of their row, the exponentials of these, and their sum. As in PyTorch, an infinite value
/// makes the sum NaN.
fn shifted<'g>(x: Term<'g>, rows: Rows<'_>) -> [Term<'g>; 3] {
    let far = (matches!(rows, Rows::Segments(_)) || x.longest(rows) > NEAR_ROW).then(|| exponentials(x, rows));
    let peak = || x.change(|graph, x| graph.combine(Reducer::Peak, 0, &[x], rows)).then(Op::Detach);
    let lowered = x - far.map_or_else(peak, |(largest, _)| largest).spread(rows);
    let exponential = lowered.then(Op::Exp);
    [lowered, exponential, far.map_or_else(|| exponential.sum(rows), |(largest, sum)| sum + largest * 0.0)]
}

pub(crate) fn softmax<'g>(x: Term<'g>, rows: Rows<'_>) -> Term<'g> {
    let [_, exponential, sum] = shifted(x, rows);
    exponential * (1.0 / sum).spread(rows)
}

pub(crate) fn log_softmax<'g>(x: Term<'g>, rows: Rows<'_>) -> Term<'g> {
    let [lowered, _, sum] = shifted(x, rows);
    lowered - sum.then(Op::Log).spread(rows)
}
