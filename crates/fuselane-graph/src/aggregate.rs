//! The reductions that users name, with their result types, in terms of the primitive ones.

use crate::rearrange::dimension;
use crate::rows::Rows;
use crate::term::Term;
use crate::{DType, Dialect, Error, Graph, Kind, NodeId, Number, Op, Operand, Reducer, Shape};

macro_rules! aggregates {
    ($($(#[$doc:meta])* $variant:ident $name:literal,)*) => {
        /// A reduction, or a function that is built on one. The *setting* and further operands are named where they exist.
        #[allow(missing_docs)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Aggregate {
            $($(#[$doc])* $variant,)*
        }

        impl Aggregate {
            /// Its name in PyTorch.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// The one with this name.
            pub fn named(name: &str) -> Option<Self> {
                [$(Self::$variant),*].into_iter().find(|aggregate| aggregate.name() == name)
            }
        }
    };
}

aggregates! {
    Sum "sum",
    Prod "prod",
    Mean "mean",
    /// Ties share the gradient.
    Amax "amax",
    Amin "amin",
    /// The first of a tie gets the gradient.
    Max "max",
    Min "min",
    ArgMax "argmax",
    ArgMin "argmin",
    Any "any",
    All "all",
    CountNonzero "count_nonzero",
    /// The setting is the correction of the count.
    Var "var",
    Std "std",
    /// The setting is the order.
    Norm "vector_norm",
    LogSumExp "logsumexp",
    Softmax "softmax",
    LogSoftmax "log_softmax",
    /// The setting is the order. Takes `eps`.
    Normalize "normalize",
    /// Takes `eps` and a weight.
    RmsNorm "rms_norm",
    /// Takes `eps`, a weight and a bias.
    LayerNorm "layer_norm",
    /// The setting is the number of groups. Takes `eps`, a weight and a bias.
    GroupNorm "group_norm",
    /// Takes `eps`, a weight, a bias, and a mean and a variance to use in place of the batch's.
    BatchNorm "batch_norm",
    /// Of each sample. The setting is the label smoothing. Takes the target, the ignored class and the classes' weights.
    CrossEntropy "cross_entropy",
    /// As `CrossEntropy`, but their weighted mean.
    MeanCrossEntropy "mean_cross_entropy",
}

/// The dimensions that a reduction runs over.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Over {
    /// Negative ones count from the end, and `None` means all.
    pub dims: Option<Box<[isize]>>,
    /// They stay in the result, with size 1.
    pub keeps: bool,
}

impl Over {
    /// The result's shape with the reduced dimensions kept, and as it is asked for.
    pub(crate) fn shapes(&self, shape: &[usize]) -> Result<(Shape, Shape), Error> {
        // As in PyTorch, an array of no dimensions takes 0 and -1.
        let mut is_reduced = vec![self.dims.is_none(); shape.len().max(1)];
        for &dim in self.dims.iter().flatten() {
            let place = dimension(dim, is_reduced.len()).or(Err(Error::ReducedDimension { dim, rank: shape.len() }))?;
            if std::mem::replace(&mut is_reduced[place], true) {
                return Err(Error::RepeatedDimension(dim));
            }
        }
        let sizes = shape.iter().zip(&is_reduced).map(|(&size, &is_reduced)| (!is_reduced).then_some(size));
        let kept: Shape = sizes.clone().map(|size| size.unwrap_or(1)).collect();
        Ok((kept.clone(), if self.keeps { kept } else { sizes.flatten().collect() }))
    }
}

impl Graph {
    /// Adds `aggregate` of the array `x`. Operands that are left out or [absent](Operand::Absent) are not used.
    pub fn aggregate(
        &mut self,
        dialect: Dialect,
        (aggregate, setting): (Aggregate, f64),
        over: &Over,
        x: NodeId,
        operands: &[Operand],
    ) -> Result<NodeId, Error> {
        use Aggregate::*;
        let (own, (kept, wanted)) = (self[x].dtype, &over.shapes(&self[x].shape)?);
        let is_numpy = dialect == Dialect::NumPy;
        let dtype = match (aggregate, own.kind()) {
            (Sum | Prod, Kind::Integer) if is_numpy && own.is_unsigned() => DType::UInt64,
            (Sum | Prod, Kind::Bool | Kind::Integer) => DType::Int64,
            (Mean | Var | Std | Norm, Kind::Bool | Kind::Integer) if is_numpy => DType::Float64,
            (LogSumExp, Kind::Bool | Kind::Integer) => dialect.default_of(Kind::Float),
            (Amax | Amin | ArgMax | ArgMin | LogSumExp | RmsNorm, Kind::Complex)
                if is_numpy || matches!(aggregate, LogSumExp | RmsNorm) =>
            {
                return Err(Error::Unsupported("this reduction of complex numbers"));
            }
            (_, Kind::Float)
            | (Any | All | CountNonzero, _)
            | (Sum | Prod | Mean | Var | Std | Norm | Normalize, Kind::Complex)
            | (Amax | Amin | Max | Min | ArgMax | ArgMin, Kind::Bool | Kind::Integer) => own,
            _ => return Err(Error::Type { op: aggregate.name(), dtype: own }),
        };
        let x = self.cast(x, dtype);
        if aggregate as u8 >= Softmax as u8 {
            return self.normalization((aggregate, setting), x, kept, operands);
        }
        let order = if matches!(aggregate, Amax | Max | ArgMax) { Op::Maximum } else { Op::Minimum };
        // torch answers for bytes in bytes.
        let truth = if own == DType::UInt8 && !is_numpy { own } else { DType::Bool };
        let reduced = self.write(|term| {
            let x = term(x);
            let count = |mask| {
                if x.longest(kept) < i32::MAX.into() { tally(mask, kept) } else { mask.cast(DType::Int64).sum(kept) }
            };
            let rows = Rows::Dense(kept);
            let variance = || {
                let squares = Moments::of(x.widened(), rows).squares;
                squares / squares.literal(Number::Float((x.longest(rows) - setting).max(0.0)))
            };
            match aggregate {
                Sum => x.widened().sum(kept).retype(dtype),
                Prod => x.widened().fold(Op::Mul, kept).retype(dtype),
                Mean => x.widened().mean(kept).retype(dtype),
                Amax | Amin => comparable(x).fold(order, kept).cast(dtype),
                Max | Min => winner(x, order, 0, rows).cast(dtype),
                ArgMax | ArgMin => winner(x, order, 1, rows).cast(DType::Int64),
                Any => count(x.cast(DType::Bool)).with(Op::Ne, 0.0).cast(truth),
                All => count(x.cast(DType::Bool).then(Op::LogicalNot)).with(Op::Eq, 0.0).cast(truth),
                CountNonzero => count(x.cast(DType::Bool)).cast(DType::Int64),
                Var => variance().retype(dtype.part()),
                Std => root(variance(), |x| x.then(Op::Sqrt)).retype(dtype.part()),
                Norm => norm(x.widened(), setting, kept).retype(dtype.part()),
                _ => {
                    let (largest, sum) = exponentials(x.widened(), rows);
                    (largest + sum.then(Op::Log)).retype(dtype)
                }
            }
        })?;
        self.reshape(reduced, wanted)
    }

    /// One of several arrays that a user's combiner reduces together. `operands` holds the arrays, two
    /// [stand-ins](Self::stand_in) for them all, what the combiner made of these, and the result for an empty row.
    pub fn reduce_by(&mut self, part: usize, over: &Over, operands: &[Operand]) -> Result<NodeId, Error> {
        let (nodes, identity) = self.combiner_operands(operands)?;
        let (kept, wanted) = over.shapes(&self[nodes[0]].shape)?;
        let reduced = match self.combine_by(part, &nodes, Rows::Dense(&kept)) {
            Err(Error::Empty(_)) if identity != Operand::Absent => {
                let identity = self.converted(identity, self[nodes[part]].dtype)?;
                self.broadcast(identity, &kept)
            }
            other => other,
        }?;
        self.reshape(reduced, &wanted)
    }
}

fn tally<'g>(mask: Term<'g>, kept: &[usize]) -> Term<'g> {
    mask.cast(DType::Int32).sum(kept)
}

/// In a type that fills its lanes. Half floats are rounded, so that ties are those of the stored values.
pub(crate) fn comparable(x: Term<'_>) -> Term<'_> {
    x.cast(if x.dtype().is_inexact() || x.dtype().size() >= 4 { x.dtype().computed() } else { DType::Int32 })
}

pub(crate) fn winner<'g>(x: Term<'g>, order: Op, part: usize, kept: Rows<'_>) -> Term<'g> {
    comparable(x).combined(Reducer::Winner(order), part, x.place_in_row(kept), kept)
}

/// The largest value, through which no gradient flows, and the sum of the exponentials of the values less that one.
pub(crate) fn exponentials<'g>(x: Term<'g>, kept: Rows<'_>) -> (Term<'g>, Term<'g>) {
    if matches!(kept, Rows::Dense(_)) && x.longest(kept) == 1.0 {
        let largest = x.then(Op::Detach);
        return (largest, (x - largest).except_where(x.then(Op::IsInf)).then(Op::Exp));
    }
    let weights = x.like(1.0).broadcast(&x.shape());
    let [largest, sum] = [0, 1].map(|part| x.combined(Reducer::Exponentials, part, weights, kept));
    (largest, sum)
}

/// A root whose gradient at 0 is 0, as PyTorch has it for norms.
pub(crate) fn root<'g>(x: Term<'g>, take: impl Fn(Term<'g>) -> Term<'g>) -> Term<'g> {
    let is_zero = x.with(Op::Eq, 0.0);
    is_zero.select(take(x.like(0.0)), take(is_zero.select(x.like(1.0), x)))
}

fn squared_magnitude(x: Term<'_>) -> Term<'_> {
    if x.is_complex() { x.real() * x.real() + x.imag() * x.imag() } else { x * x }
}

pub(crate) fn norm<'g>(x: Term<'g>, order: f64, kept: &[usize]) -> Term<'g> {
    match order {
        0.0 => x.cast(DType::Bool).cast(x.dtype().part()).sum(kept),
        1.0 => x.then(Op::Abs).sum(kept),
        2.0 => root(squared_magnitude(x).sum(kept), |sum| sum.then(Op::Sqrt)),
        f64::INFINITY => x.then(Op::Abs).fold(Op::Maximum, kept),
        f64::NEG_INFINITY => x.then(Op::Abs).fold(Op::Minimum, kept),
        _ => {
            let powers = root(x.then(Op::Abs), |magnitude| magnitude.with(Op::Pow, order));
            root(powers.sum(kept), |sum| sum.with(Op::Pow, 1.0 / order))
        }
    }
}

/// The deviations from a row's mean, and the sum of their squares.
pub(crate) struct Moments<'g> {
    pub deviations: Term<'g>,
    pub squares: Term<'g>,
}

impl<'g> Moments<'g> {
    /// The deviations from a rough mean also show what its rounding has lost, so nothing cancels.
    pub fn of(x: Term<'g>, rows: Rows<'_>) -> Self {
        let at_once = (!x.is_complex() && x.has_far_rows(rows)).then(|| {
            let constant = |number| x.like(number).broadcast(&x.shape());
            let tuple = [x.then(Op::Detach), constant(0.0), constant(0.0), constant(1.0)].map(|term| term.node);
            [0, 1, 2].map(|part| x.change(|graph, _| graph.combine(Reducer::Moments, part, &tuple, rows)))
        });
        let rough = x - at_once.map_or_else(|| x.mean(rows).then(Op::Detach), |parts| parts[0]).spread(rows);
        let sum = |part: usize, terms: Term<'g>| {
            at_once.map_or(terms.sum(rows), |parts| parts[part].grafted(terms.sum(rows)))
        };
        let lost = sum(1, rough) / x.length(rows).cast(x.dtype());
        let squares = sum(2, squared_magnitude(rough)) - squared_magnitude(lost) * x.length(rows);
        Self { deviations: rough - lost.spread(rows), squares: squares.with(Op::ClampMin, 0.0) }
    }
}
