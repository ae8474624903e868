//! The error function and the normal distribution.

use fuselane_ir::{Scalar, Val};

use super::Pair;
use super::binary::flip_sign;
use super::coefficients::{ERF, ERF_LIMIT, ERFC, LOG_ERFC, SQRT_HALF};
use super::exponential::{Reduced, lowest};

pub fn erf(x: Val<'_>) -> Val<'_> {
    let magnitude = x.abs().min(if x.scalar() == Scalar::F64 { 6.0 } else { 4.0 });
    let near = ERF.at(magnitude * magnitude).fma(magnitude, magnitude);
    let reduced = Reduced::new(LOG_ERFC.at(magnitude - 1.0));
    let far = (-reduced.significand()).fma(reduced.power_of_two(), 1.0);
    flip_sign(magnitude.lt(ERF_LIMIT).select(near, far), x)
}

/// `factor * erfc(x)`, for an `x` from 0 up to where that underflows, given its exact square.
fn tail<'b>(x: Pair<'b>, square: Pair<'b>, factor: Val<'b>) -> Val<'b> {
    let sum = x.value + 2.0;
    let u = sum.like(2.0).tame_div(sum);
    // Twice the relative error of `u`. The result grows as `u` to a power between 1 and 2.26.
    let drift = (-u).fma((x.value - (sum - 2.0)) + x.error(), (-u).fma(sum, 2.0));
    let reduced = Reduced::of_pair(square, -1.0);
    let scaled = ERFC.at(u - 0.5);
    let scaled = scaled.fma(u, scaled * (u * drift * u.fma(0.63, 0.5))) * factor;
    reduced.times(scaled).scale(reduced.whole)
}

pub fn erfc(x: Val<'_>) -> Val<'_> {
    let magnitude = Pair::from(x.abs().min((-lowest(x)).sqrt()));
    let tail = tail(magnitude, magnitude * magnitude, x.like(1.0));
    x.eq(0.0).select(x.like(1.0), x.lt(0.0).select(2.0 - tail, tail))
}

/// The probability beyond `|x|`, times `factor` of that magnitude.
fn normal_tail<'b>(x: Val<'b>, factor: impl Fn(Val<'b>) -> Val<'b>) -> Val<'b> {
    let magnitude = Pair::from(x.abs().min((-2.0 * lowest(x)).sqrt()));
    tail(magnitude * SQRT_HALF.pair(x), magnitude * magnitude.times(0.5), factor(magnitude.value * 0.5))
}

pub fn ndtr(x: Val<'_>) -> Val<'_> {
    let tail = normal_tail(x, |_| x.like(0.5));
    x.eq(0.0).select(x.like(0.5), x.lt(0.0).select(tail, 1.0 - tail))
}

pub fn gelu(x: Val<'_>) -> Val<'_> {
    x.lt(0.0).select(x.like(-0.0), x) - normal_tail(x, |half| half)
}
