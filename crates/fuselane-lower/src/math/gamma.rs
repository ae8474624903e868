//! The logarithm of the gamma function, and its first two derivatives.

use std::f64::consts::{PI, TAU};

use fuselane_ir::Val;

use super::binary::{flip_sign, is_infinite};
use super::coefficients::{DIGAMMA, LGAMMA_HIGH, LGAMMA_LOW, SIN_PI, STIRLING, TRIGAMMA};
use super::logarithm::{Precision, log, log_pair};
use super::trigonometry::sin_cos_pi;
use super::{Pair, two_to};

/// From here up, the asymptotic series hold.
const LARGE: i64 = 8;

/// Below [`LARGE`], the recurrence brings `|x|` to between 1 and 3, where the zeros are factors. Its product shares a
/// logarithm with the reflection, `gamma(x) gamma(-x) = -pi / (x sin(pi x))`.
pub fn lgamma(x: Val<'_>) -> Val<'_> {
    let (a, is_negative) = (x.abs(), x.lt(0.0));
    let (t, is_large, is_low) = (a - a.floor(), a.ge(LARGE), a.lt(2.0));
    let sine = SIN_PI.odd((a - a.round()).abs());
    let first = is_negative.select(sine * a.max(1.0), a.min(1.0));
    let product = (1..LARGE - 2).fold(first, |product, k| a.ge(k + 2).select(product * (a - k), product));
    let log = log_pair(is_large.select(a, product).into(), Precision::Plain);

    let zeros = flip_sign(is_low.select(t.fma(t, -t), t), x);
    let signed = log.times(x.lt(1.0).select(x.like(-1.0), 1.0));
    let small =
        zeros.fma(is_low.select(LGAMMA_LOW.at(t - 0.5), LGAMMA_HIGH.at(t - 0.5)), signed.error()) + signed.value;

    let inverse = x.like(1.0).tame_div(a.min(two_to(60)));
    let tail = STIRLING.at(inverse * inverse).fma(inverse, (TAU.ln() - 1.0) / 2.0);
    let [factor, slope, rest] = [a - 0.5, log.value - 1.0, (a - 0.5).fma(log.error(), tail)];
    // The terms cancel near the zeros, so they need extra digits.
    let reflected =
        || -((Pair::from(factor) * slope.into()).plus(rest) + log_pair(first.into(), Precision::Plain)).sum();
    let value = x.le(-LARGE).rarely(reflected, is_large.select(factor.fma(slope, rest), small));
    (is_infinite(x) | first.eq(0.0)).select(x.like(f64::INFINITY), value)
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
