//! The error function and the normal distribution.

use fuselane_ir::{Scalar, Val};

use super::binary::flip_sign;
use super::coefficients::{ERF, ERF_LIMIT, ERFC, EXP2, LOG_ERFC, SQRT_HALF, TAIL, TAIL_LIMIT};
use super::exponential::{Reduced, exponent_shift, lowest, power_from};
use super::{Pair, two_to};

pub fn erf(x: Val<'_>) -> Val<'_> {
    let magnitude = x.abs().min(if x.scalar() == Scalar::F64 { 6.0 } else { 4.0 });
    let near = ERF.at(magnitude * magnitude).fma(magnitude, magnitude);
    let reduced = Reduced::new(LOG_ERFC.at(magnitude - 1.0));
    let far = (-reduced.significand()).fma(reduced.power_of_two(), 1.0);
    flip_sign(magnitude.lt(ERF_LIMIT).select(near, far), x)
}

/// `erfc(x)` times a factor, which `times` applies, for an `x` from 0 up to where that underflows, given its exact square.
fn tail<'b>(x: Pair<'b>, square: Pair<'b>, times: impl Fn(Val<'b>) -> Val<'b>) -> Val<'b> {
    let (one, half) = (x.value.like(1.0), x.value.like(0.5));
    let sum = Pair::fused(x.value, half, one).inherit(x, || half);
    let u = one.tame_div(sum.value);
    // The relative error of `u`. The result grows as `u` to a power between 1 and 2.26.
    let drift = (-u).fma(sum.error(), (-u).fma(sum.value, one));
    let reduced = Reduced::of_pair(Pair::new(square.value, drift.fma(u.fma(-1.26, -1.0), square.error())), -1.0);
    reduced.shrink(reduced.times(times(ERFC.at(u - 0.5) * u)))
}

pub fn erfc(x: Val<'_>) -> Val<'_> {
    let magnitude = Pair::from(x.abs().min((-lowest(x)).sqrt()));
    let tail = tail(magnitude, magnitude * magnitude, |tail| tail);
    x.lt(0.0).select(2.0 - tail, tail)
}

/// The probability beyond `|x|`, times `factor` of that magnitude.
fn normal_tail<'b>(x: Val<'b>, factor: impl Fn(Val<'b>) -> Val<'b>) -> Val<'b> {
    let magnitude = Pair::from(x.abs().min((-2.0 * lowest(x)).sqrt()));
    tail(magnitude * SQRT_HALF.pair(x), magnitude * magnitude.times(0.5), |tail| tail * factor(magnitude.value * 0.5))
}

pub fn ndtr(x: Val<'_>) -> Val<'_> {
    let tail = normal_tail(x, |_| x.like(0.5));
    x.lt(0.0).select(tail, 1.0 - tail)
}

/// `x ndtr(x)` is `max(x, 0) - |x| ndtr(-|x|)`.
pub fn gelu(x: Val<'_>) -> Val<'_> {
    /// Keeps the power of two a normal number.
    const BOOST: i64 = 32;
    if x.scalar() == Scalar::F64 {
        return x.max(-0.0) - normal_tail(x, |half| half);
    }
    let (magnitude, shift) = (x.abs().min(TAIL_LIMIT), exponent_shift(x) + (BOOST - 1) as f64);
    let slope = TAIL.at(magnitude);
    let shifted = magnitude.fma(slope, shift);
    let rest = magnitude.fma(slope, shift - shifted);
    (EXP2.at(rest).fma(rest, 1.0) * (magnitude * power_from(shifted))).fma(-two_to(-BOOST), x.max(-0.0))
}
