//! Whole quotients and exact remainders of floats.

use fuselane_ir::Val;

use super::binary::{copysign, flip_sign, frexp, is_infinite, ldexp, least_normal};
use super::two_to;

/// The remainder of two magnitudes whose quotient is a whole float if it is large. Rounding can raise it by one.
fn reduce<'b>(x: Val<'b>, y: Val<'b>) -> Val<'b> {
    let rest = (-(x / y).trunc()).fma(y, x);
    rest.lt(0.0).select(rest + y, rest)
}

/// The remainder of two magnitudes at any ratio.
fn reduce_far<'b>(dividend: Val<'b>, divisor: Val<'b>) -> Val<'b> {
    let digits = dividend.scalar().fraction_bits();
    let is_far_above = |dividend: Val<'b>| (dividend / divisor).ge(two_to(digits));
    // Each step takes away a multiple of the divisor that is a little shorter than the dividend.
    let shorten = |dividend: Val<'b>| reduce(dividend, ldexp(frexp(divisor).0, frexp(dividend).1 - (digits - 2)));
    dividend.lt(divisor).select(dividend, reduce(dividend.step_while(is_far_above, shorten), divisor))
}

/// What is left of `x` above the multiple of the positive `y` below it, rounded once. The difference from a multiple
/// that is nearly the nearest is exact, so a rough quotient will do.
fn modulo<'b>(x: Val<'b>, y: Val<'b>) -> Val<'b> {
    let (shift, inverse) = (x.scalar().rounding_shift(), 1.0 / y);
    let quotient = x.fma(inverse, shift) - shift;
    let is_near = quotient.abs().lt(two_to(x.scalar().fraction_bits() - 2)) & inverse.gt(least_normal(y));
    let rest = (!is_near).rarely(|| flip_sign(reduce_far(x.abs(), y), x), (-quotient).fma(y, x));
    rest.lt(0.0).select(rest + y, rest)
}

pub fn fmod<'b>(x: Val<'b>, y: Val<'b>) -> Val<'b> {
    flip_sign(modulo(x.abs(), y.abs()), x)
}

pub fn remainder<'b>(x: Val<'b>, y: Val<'b>) -> Val<'b> {
    copysign(modulo(flip_sign(x, y), y.abs()), y)
}

/// The floor of the exact quotient. As in Python, an infinite dividend has none.
pub fn floor_divide<'b>(x: Val<'b>, y: Val<'b>) -> Val<'b> {
    let quotient = (x / y).floor();
    let rest = quotient.eq(0.0).select(x, (-quotient).fma(y, x));
    let is_above = flip_sign(rest, y).lt(0.0) & quotient.abs().le(two_to(x.scalar().fraction_bits() + 1));
    (is_infinite(x) & y.ne(0.0)).select(x.like(f64::NAN), is_above.select(quotient - 1.0, quotient))
}
