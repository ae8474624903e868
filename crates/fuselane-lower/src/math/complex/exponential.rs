//! The exponential and the functions built on it.

use std::f64::consts::LN_2;

use fuselane_ir::Val;

use super::{Complex, Fine, Plain};
use crate::math::binary::{copysign, flip_sign, is_finite, is_infinite};
use crate::math::coefficients::LN2;
use crate::math::exponential::{Reduced, exp_times, fine_expm1, lowest, negligible, ordinary};
use crate::math::trigonometry::{fine_sin_cos, sin_cos};
use crate::math::{Pair, two_to};

/// `exp(i * angle)`.
fn turn(angle: Val<'_>) -> Fine<'_> {
    let [im, re] = fine_sin_cos(angle);
    Complex { re, im }
}

/// `direction * exp(z.re)`, where the direction is that of the angle `z.im`, for any `z`.
fn stretched<'b>(z: Plain<'b>, direction: Fine<'b>) -> Plain<'b> {
    let result = direction.map(|part| exp_times(z.re, part));
    let limit = Plain::select(z.re.lt(0.0), z.like(0.0), Complex { re: z.re, ..result });
    let result = Plain::select(is_infinite(z.re) & !is_finite(z.im), limit, result);
    Complex { im: z.im.eq(0.0).select(z.im, result.im), ..result }
}

pub fn exp(z: Plain<'_>) -> Plain<'_> {
    let ([sin, cos], reduced) = (sin_cos(z.im), Reduced::new(z.re));
    let (direction, magnitude) = (Complex { re: cos, im: sin }, reduced.significand() * reduced.power_of_two());
    Plain::rarely(
        !z.re.abs().le(ordinary(z.re)),
        || stretched(z, direction.fine()),
        direction.map(|part| part * magnitude),
    )
}

/// The exponential of a number with more digits than its type.
pub fn fine_exp(z: Fine<'_>) -> Plain<'_> {
    let z = z.map(Pair::normalized);
    // The error of a huge angle is an angle in its own right.
    let (lost, limit) = (z.im.error(), two_to(-1 - z.im.value.scalar().fraction_bits() / 2));
    let [sin, cos] = (lost.abs().gt(limit) & is_finite(lost))
        .rarely_each(|| sin_cos(lost), [is_finite(lost).select(lost, 0.0), lost.like(1.0)]);
    let direction = turn(z.im.value) * Complex { re: cos, im: sin }.fine();
    let drift = z.re.error().abs().lt(0.5).select(z.re.error(), 0.0);
    stretched(z.map(|part| part.value), direction.map(|part| part.plus(part.value * drift)))
}

pub fn exp2(z: Plain<'_>) -> Plain<'_> {
    fine_exp(z.fine().map(|part| part * LN2.pair(z.re)))
}

/// `exp(z) - sign`, for a real part of ordinary size, and a sign of 1 or -1. With `c = sign * cos(y)`, its real
/// part is `sign * (c * expm1(x) - (1 - c))`, and `1 - c` is `sin(y)^2 / (1 + c)` where it would cancel.
fn exp_less<'b>(x: Val<'b>, direction: Fine<'b>, sign: f64) -> Fine<'b> {
    let (growth, cos) = (fine_expm1(x), direction.re.times(sign));
    let one = cos.like(1.0);
    let deficit = Pair::select(cos.value.gt(0.5), direction.im * direction.im / (one + cos), one - cos);
    Complex { re: (growth * cos - deficit).times(sign), im: (growth + one).normalized() * direction.im }
}

pub fn expm1(z: Plain<'_>) -> Plain<'_> {
    let direction = turn(z.im);
    let near = exp_less(z.re, direction, 1.0).rounded();
    let far = || stretched(z, direction) - z.like(1.0);
    Plain::select(z.is_zero(), z, Plain::rarely(!z.re.abs().le(negligible(z.re)), far, near))
}

/// `numerator / (1 + exp(-z))`. On the left, both are multiplied by `exp(z)`, whose magnitude comes last.
pub fn logistic<'b>(z: Plain<'b>, numerator: Plain<'b>) -> Plain<'b> {
    let is_left = z.re.lt(0.0);
    let direction = turn(is_left.select(z.im, -z.im));
    let denominator = exp_less((-z.re.abs()).max(-ordinary(z.re)), direction, -1.0).map(Pair::normalized);
    let one = z.like(1.0).fine();
    let top =
        Complex { re: Pair::select(is_left, direction.re, one.re), im: Pair::select(is_left, direction.im, one.im) };
    let bounded = Complex { re: numerator.re.max(2.0 * lowest(z.re)), ..numerator };
    let result = (top.over(denominator) * bounded.fine()).map(|part| exp_times(is_left.select(z.re, 0.0), part));
    let result = Plain::select(z.re.gt(-2.0 * lowest(z.re)), numerator, result);
    Plain::select(z.re.eq(f64::NEG_INFINITY), z.like(0.0), result)
}

/// `sinh(x)` and `cosh(x)`, up to where they are equal.
fn sinh_cosh(x: Val<'_>) -> [Pair<'_>; 2] {
    let growth = fine_expm1(x.abs().min(negligible(x)));
    let decay = growth / (growth + growth.like(1.0));
    let sinh = Pair::select(growth.value.eq(x.abs()), x.abs().into(), (growth + decay).times(0.5));
    [sinh.map(|part| flip_sign(part, x)), (growth - decay).times(0.5) + growth.like(1.0)]
}

/// `sinh(z)` if `is_odd`, and otherwise `cosh(z)`.
fn hyperbolic(z: Plain<'_>, is_odd: bool) -> Plain<'_> {
    let (direction, [sinh, cosh]) = (turn(z.im), sinh_cosh(z.re));
    let [first, second] = if is_odd { [sinh, cosh] } else { [cosh, sinh] };
    let near = Complex { re: first * direction.re, im: second * direction.im }.rounded();
    let far = || {
        // Halving a subnormal sine would round it.
        let shifted = Pair::from(z.re.abs()) - LN2.pair(z.re);
        let drift = shifted.error().abs().lt(LN_2).select(shifted.error(), 0.0);
        let Complex { re, im } =
            stretched(Complex { re: shifted.value, ..z }, direction.map(|part| part.plus(part.value * drift)));
        if is_odd { Complex { re: flip_sign(re, z.re), im } } else { Complex { re, im: flip_sign(im, z.re) } }
    };
    let result = Plain::rarely(!z.re.abs().le(negligible(z.re)), far, near);
    // A factor of zero stays zero, even if the angle is unknown.
    let settle = |part| (z.re.eq(0.0) & !is_finite(z.im)).select(z.re.like(0.0), part);
    if is_odd { Complex { re: settle(result.re), ..result } } else { Complex { im: settle(result.im), ..result } }
}

pub fn sinh(z: Plain<'_>) -> Plain<'_> {
    hyperbolic(z, true)
}

pub fn cosh(z: Plain<'_>) -> Plain<'_> {
    hyperbolic(z, false)
}

/// `(sinh(x) cosh(x) + i sin(y) cos(y)) / (sinh(x)^2 + cos(y)^2)`.
pub fn tanh(z: Plain<'_>) -> Plain<'_> {
    let (Complex { re: cos, im: sin }, [sinh, cosh]) = (turn(z.im), sinh_cosh(z.re));
    let denominator = sinh * sinh + cos * cos;
    let near = Complex { re: sinh * cosh, im: sin * cos }.map(|part| (part / denominator).rounded());
    let far = || {
        let result =
            Complex { re: copysign(z.re.like(1.0), z.re), im: exp_times(z.re.abs() * -2.0, (sin * cos).times(4.0)) };
        let unknown = Plain::select(is_infinite(z.re), Complex { im: copysign(z.im.like(0.0), z.im), ..result }, near);
        Plain::select(is_finite(z.im), result, unknown)
    };
    let result = Plain::rarely(z.re.abs().gt(negligible(z.re)), far, near);
    Complex { re: z.re.eq(0.0).select(z.re, result.re), im: z.im.eq(0.0).select(z.im, result.im) }
}
