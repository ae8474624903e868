//! The logarithm of the gamma function, and its first two derivatives.

use std::f64::consts::{PI, TAU};

use fuselane_ir::{Scalar, Val};

use super::binary::is_infinite;
use super::coefficients::{DIGAMMA, HALF_PI, LGAMMA_HIGH, LGAMMA_LOW, STIRLING, TRIGAMMA};
use super::logarithm::{Precision, log, log_pair};
use super::trigonometry::{fine_sin_cos, sin_cos_pi};
use super::{Pair, two_to};

/// From here up, the asymptotic series hold.
const LARGE: i64 = 8;

/// For a positive `x`. Below [`LARGE`], the recurrence brings it to between 1 and 3, where the zeros are factors.
fn positive_lgamma(x: Val<'_>) -> Pair<'_> {
    let (t, is_large) = (x - x.floor(), x.ge(LARGE));
    let product = (1..LARGE - 2).fold(x.like(1.0), |product, k| x.ge(k + 2).select(product * (x - k), product));
    let log = log_pair((is_large | x.lt(1.0)).select(x, product).into(), Precision::Plain);
    let is_low = x.lt(2.0);
    let zeros = Pair::select(is_low, Pair::from(t) * (Pair::from(t) - log.like(1.0)), t.into());
    let small = zeros * Pair::from(is_low.select(LGAMMA_LOW.at(t - 0.5), LGAMMA_HIGH.at(t - 0.5)));
    let large =
        (Pair::from(x) - log.like(0.5)) * Pair::ordered_sum(log.value - 1.0, log.error()) + stirling_tail(x).into();
    Pair::select(is_large, large, small + Pair::select(x.lt(1.0), -log, log))
}

/// `gamma(x) gamma(-x) = -pi / (x sin(pi x))`. The terms cancel near the zeros, so they need extra digits.
fn negative_lgamma(x: Val<'_>) -> Val<'_> {
    let magnitude = x.abs().convert(Scalar::F64);
    let reflected = if x.scalar() == Scalar::F32 {
        // Plain float64 has them to spare, so the recurrence may lead up to Stirling's series.
        let (shifted, sine) = (magnitude + LARGE, sin_cos_pi(magnitude)[0].abs());
        let product = (1..LARGE).fold(magnitude.like(PI), |product, k| product * (magnitude + k));
        (log(product / sine) - (shifted - 0.5).fma(log(shifted) - 1.0, stirling_tail(shifted))).convert(Scalar::F32)
    } else {
        let pi = HALF_PI.pair(x).times(2.0);
        let angle = pi * Pair::from((x - x.round()).abs());
        let [sin, cos] = fine_sin_cos(angle.value);
        let log = log_pair(sin.inherit(angle, || cos.value) * Pair::from(magnitude) / pi, Precision::Plain);
        (-log - positive_lgamma(magnitude)).rounded()
    };
    x.eq(x.floor()).select(x.like(f64::INFINITY), reflected)
}

/// `lgamma(x) - (x - 1/2) (log(x) - 1)`, for a large `x`.
fn stirling_tail(x: Val<'_>) -> Val<'_> {
    let inverse = 1.0 / x;
    STIRLING.at(inverse * inverse).fma(inverse, (TAU.ln() - 1.0) / 2.0)
}

pub fn lgamma(x: Val<'_>) -> Val<'_> {
    // Near zero, the pole is all there is on either side.
    let value = x.lt(-two_to(-60)).rarely(|| negative_lgamma(x), positive_lgamma(x.abs()).rounded());
    is_infinite(x).select(x.abs(), value)
}

/// For `y`, the larger of `x` and `1 - x`: `1 / (y + LARGE)`, and the sum of `term` over the reciprocals before that.
fn recurrence<'b>(x: Val<'b>, term: impl Fn(Val<'b>) -> Val<'b>) -> (Val<'b>, Val<'b>) {
    let y = x.lt(0.0).select(1.0 - x, x);
    (1.0 / (y + LARGE), (0..LARGE).rev().fold(x.like(0.0), |sum, k| sum + term(1.0 / (y + k))))
}

pub fn digamma(x: Val<'_>) -> Val<'_> {
    let (inverse, sum) = recurrence(x, |reciprocal| reciprocal);
    let value = DIGAMMA.at(inverse * inverse).fma(inverse, -0.5).fma(inverse, -log(inverse)) - sum;
    let reflected = || {
        let [sin, cos] = sin_cos_pi(x);
        sin.eq(0.0).select(x.like(f64::NAN), value - PI * cos / sin)
    };
    x.lt(0.0).rarely(reflected, value)
}

pub fn trigamma(x: Val<'_>) -> Val<'_> {
    let (inverse, sum) = recurrence(x, |reciprocal| reciprocal * reciprocal);
    let value = TRIGAMMA.at(inverse * inverse).fma(inverse, 0.5).fma(inverse, 1.0).fma(inverse, sum);
    let reflected = || {
        let ratio = PI / sin_cos_pi(x)[0];
        ratio.fma(ratio, -value)
    };
    x.lt(0.0).rarely(reflected, value)
}
