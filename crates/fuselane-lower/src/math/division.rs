//! Whole quotients and exact remainders of floats.

use fuselane_ir::Val;

use super::binary::{copysign, flip_sign, frexp, has_sign, is_infinite, ldexp};
use super::two_to;

/// The remainder of two magnitudes whose quotient is a whole float if it is large. Rounding can raise it by one.
fn reduce<'b>(x: Val<'b>, y: Val<'b>) -> Val<'b> {
    let rest = (-(x / y).trunc()).fma(y, x);
    rest.lt(0.0).select(rest + y, rest)
}

pub fn fmod<'b>(x: Val<'b>, y: Val<'b>) -> Val<'b> {
    let (dividend, divisor, digits) = (x.abs(), y.abs(), x.scalar().fraction_bits());
    let is_far_above = |dividend: Val<'b>| (dividend / divisor).ge(two_to(digits));
    // Each step takes away a multiple of the divisor that is a little shorter than the dividend.
    let shorten = |dividend: Val<'b>| reduce(dividend, ldexp(frexp(divisor).0, frexp(dividend).1 - (digits - 2)));
    let far = || reduce(dividend.step_while(is_far_above, shorten), divisor);
    let rest = is_far_above(dividend).rarely(far, reduce(dividend, divisor));
    flip_sign(dividend.lt(divisor).select(dividend, rest), x)
}

pub fn remainder<'b>(x: Val<'b>, y: Val<'b>) -> Val<'b> {
    let rest = fmod(x, y);
    copysign((rest.ne(0.0) & has_sign(flip_sign(x, y))).select(rest + y, rest), y)
}

/// The floor of the exact quotient. As in Python, an infinite dividend has none.
pub fn floor_divide<'b>(x: Val<'b>, y: Val<'b>) -> Val<'b> {
    let quotient = (x / y).floor();
    let rest = quotient.eq(0.0).select(x, (-quotient).fma(y, x));
    let is_above = flip_sign(rest, y).lt(0.0) & quotient.abs().le(two_to(x.scalar().fraction_bits() + 1));
    (is_infinite(x) & y.ne(0.0)).select(x.like(f64::NAN), is_above.select(quotient - 1.0, quotient))
}
