//! The methods of [`Expr`] that reduce, and those that are built on them.

use std::ops::RangeFull;

use fuselane_graph::{Aggregate, Indexing, Over};

use super::{By, Expr};
use crate::tape::{ABSENT, Entry, Tape};

/// The dimensions that a reduction runs over: one number, an array of them, or `..` for all. Negative ones count from
/// the end. Segments may stand in their place; see [`By`].
pub trait Dims {
    #[doc(hidden)]
    fn over(self) -> Over;
    #[doc(hidden)]
    fn by(&self) -> Option<By> {
        None
    }
}

impl Dims for By {
    fn over(self) -> Over {
        Over::default()
    }

    fn by(&self) -> Option<By> {
        Some(*self)
    }
}

/// Keeps the reduced dimensions in the result, with size 1: `x - x.mean(Keep(-1))`.
#[derive(Clone, Copy, Debug)]
pub struct Keep<D>(pub D);

impl Dims for RangeFull {
    fn over(self) -> Over {
        Over::default()
    }
}

impl Dims for &[isize] {
    fn over(self) -> Over {
        Over { dims: Some(self.into()), keeps: false }
    }
}

impl<const N: usize> Dims for [isize; N] {
    fn over(self) -> Over {
        self[..].over()
    }
}

impl Dims for isize {
    fn over(self) -> Over {
        [self].over()
    }
}

impl<D: Dims> Dims for Keep<D> {
    fn over(self) -> Over {
        Over { keeps: true, ..self.0.over() }
    }

    fn by(&self) -> Option<By> {
        self.0.by()
    }
}

macro_rules! methods {
    ($($(#[$doc:meta])* $name:ident($($setting:ident)?) => $aggregate:ident;)*) => {$(
        $(#[$doc])*
        #[must_use]
        pub fn $name(self, dims: impl Dims $(, $setting: f64)?) -> Self {
            self.aggregate(Aggregate::$aggregate, 0.0 $(+ $setting)?, dims, &[])
        }
    )*};
}

impl Expr {
    fn aggregate(self, aggregate: Aggregate, setting: f64, dims: impl Dims, others: &[Option<Self>]) -> Self {
        if let Some(By { array, dim, grouping }) = dims.by() {
            return Self::indexed(Indexing::Reduce(grouping, aggregate, setting.to_bits()), dim, &[array, self]);
        }
        Tape::append(|tape| {
            let operands = [Some(self)].into_iter().chain(others.iter().copied());
            let operands = operands.map(|operand| operand.map_or(ABSENT, |expr| tape.index_of(expr))).collect();
            Entry::Aggregate((aggregate, setting), dims.over(), operands)
        })
    }

    methods! {
        /// The sum. Integers add up in `i64`, and half floats in `f32`.
        sum() => Sum;
        /// The product.
        prod() => Prod;
        /// The mean.
        mean() => Mean;
        /// The largest value. NaN wins, and ties share the gradient.
        amax() => Amax;
        /// The smallest value. NaN wins, and ties share the gradient.
        amin() => Amin;
        /// The row-major position of the first largest value, as `i64`.
        argmax() => ArgMax;
        /// The row-major position of the first smallest value, as `i64`.
        argmin() => ArgMin;
        /// Whether any value is not zero.
        any() => Any;
        /// Whether no value is zero.
        all() => All;
        /// How many values are not zero.
        count_nonzero() => CountNonzero;
        /// The variance, with `correction` taken from the count.
        var(correction) => Var;
        /// The standard deviation, with `correction` taken from the count.
        std(correction) => Std;
        /// The vector norm of this order.
        norm(order) => Norm;
        /// `log(sum(exp(self)))`, without overflow on the way.
        logsumexp() => LogSumExp;
        /// `exp(self)` over its sum.
        softmax() => Softmax;
        /// The logarithm of `softmax`.
        log_softmax() => LogSoftmax;
    }

    /// The largest value and its position, which gets the whole gradient.
    #[must_use]
    pub fn max(self, dims: impl Dims + Copy) -> (Self, Self) {
        (self.aggregate(Aggregate::Max, 0.0, dims, &[]), self.argmax(dims))
    }

    /// The smallest value and its position, which gets the whole gradient.
    #[must_use]
    pub fn min(self, dims: impl Dims + Copy) -> (Self, Self) {
        (self.aggregate(Aggregate::Min, 0.0, dims, &[]), self.argmin(dims))
    }

    /// The smallest and the largest value.
    #[must_use]
    pub fn aminmax(self, dims: impl Dims + Copy) -> (Self, Self) {
        (self.amin(dims), self.amax(dims))
    }

    /// The variance and the mean.
    #[must_use]
    pub fn var_mean(self, dims: impl Dims + Copy, correction: f64) -> (Self, Self) {
        (self.var(dims, correction), self.mean(dims))
    }

    /// `self` over its norm, or over `eps` if that is larger.
    #[must_use]
    pub fn normalize(self, dims: impl Dims, order: f64, eps: impl Into<Expr>) -> Self {
        self.aggregate(Aggregate::Normalize, order, dims, &[Some(eps.into())])
    }

    /// `self / sqrt(mean(self^2) + eps)`. A weight that multiplies it joins the kernel.
    #[must_use]
    pub fn rms_norm(self, dims: impl Dims, eps: impl Into<Expr>) -> Self {
        self.aggregate(Aggregate::RmsNorm, 0.0, dims, &[Some(eps.into())])
    }

    /// `(self - mean) / sqrt(variance + eps)`. A weight and a bias that follow join the kernel.
    #[must_use]
    pub fn layer_norm(self, dims: impl Dims, eps: impl Into<Expr>) -> Self {
        self.aggregate(Aggregate::LayerNorm, 0.0, dims, &[Some(eps.into())])
    }

    /// `layer_norm` of each sample's groups of channels, which lie along dimension 1. `affine` holds a weight and a
    /// bias for each channel.
    #[must_use]
    pub fn group_norm(self, groups: u32, affine: Option<[Self; 2]>, eps: impl Into<Expr>) -> Self {
        let others = [Some(eps.into()), affine.map(|pair| pair[0]), affine.map(|pair| pair[1])];
        self.aggregate(Aggregate::GroupNorm, groups.into(), .., &others)
    }

    /// Standardizes each channel along dimension 1, by a given mean and variance or else by those of the batch.
    /// `affine` holds a weight and a bias for each channel.
    #[must_use]
    pub fn batch_norm(self, moments: Option<[Self; 2]>, affine: Option<[Self; 2]>, eps: impl Into<Expr>) -> Self {
        let [[weight, bias], [mean, variance]] = [affine, moments].map(|pair| [0, 1].map(|k| Some(pair?[k])));
        self.aggregate(Aggregate::BatchNorm, 0.0, .., &[Some(eps.into()), weight, bias, mean, variance])
    }

    /// The loss of each sample, for logits whose classes lie along dimension 1. `target` holds each sample's class, or
    /// the probability of each class. The class -100 gives 0, and any other that does not exist is an error.
    #[must_use]
    pub fn cross_entropy(self, target: Self, weights: Option<Self>, smoothing: f64) -> Self {
        self.aggregate(Aggregate::CrossEntropy, smoothing, .., &[Some(target), Some((-100).into()), weights])
    }

    /// The mean squared difference.
    #[must_use]
    pub fn mse_loss(self, target: impl Into<Expr>) -> Self {
        (self - target).square().mean(..)
    }

    /// Reduces by `combine`, which must be associative and commutative. It may use numbers and elementwise methods.
    /// `identity` is the result for an empty row; without one, that is an error. There is no gradient.
    ///
    /// ```
    /// let length = fuselane::fuse(|[x]| x.reduce(.., None, |a, b| a.hypot(b)));
    /// assert_eq!(length.call::<Vec<f64>>(&[3.0, 4.0])?, [5.0]);
    /// # Ok::<(), fuselane::Error>(())
    /// ```
    #[must_use]
    pub fn reduce(self, dims: impl Dims, identity: Option<Self>, combine: impl FnOnce(Self, Self) -> Self) -> Self {
        Self::reduce_together([self], dims, identity.map(|value| [value]), |[a], [b]| [combine(a, b)])[0]
    }

    /// As [`reduce`](Self::reduce), for tuples whose values come from arrays of one shape.
    pub fn reduce_together<const N: usize>(
        values: [Self; N],
        dims: impl Dims,
        identity: Option<[Self; N]>,
        combine: impl FnOnce([Self; N], [Self; N]) -> [Self; N],
    ) -> [Self; N] {
        let [a, b] = [(); 2].map(|()| values.map(|value| Tape::append(|tape| Entry::StandIn(tape.index_of(value)))));
        let (listed, by, over) = ([values, a, b, combine(a, b)], dims.by(), dims.over());
        std::array::from_fn(|part| {
            Tape::append(|tape| {
                let identity = identity.map_or(ABSENT, |identity| tape.index_of(identity[part]));
                let operands = by.iter().map(|by| &by.array).chain(listed.as_flattened());
                let operands = operands.map(|&expr| tape.index_of(expr)).chain([identity]).collect();
                match by {
                    Some(by) => Entry::Index(Indexing::Combine(by.grouping, part), by.dim, operands),
                    None => Entry::Combine(part, over.clone(), operands),
                }
            })
        })
    }
}
