//! The logarithm and the functions built on it.

use std::f64::consts::{FRAC_PI_2, LN_2};

use fuselane_ir::Val;

use super::arithmetic::fine_sqrt;
use super::exponential::fine_exp;
use super::{Complex, Fine, Plain};
use crate::math::binary::{by_size, copysign, flip_sign, is_infinite, is_wild, taming, taming_exponent};
use crate::math::coefficients::{LOG2_E, LOG10_E};
use crate::math::inverse_trigonometry::{atan2, fine_atan2};
use crate::math::logarithm::{self as real, Precision, log_of_scaled, log_pair};
use crate::math::{Pair, Table, two_to};

/// `log(|z|)`.
fn log_magnitude<'b>(z: Fine<'b>, precision: Precision) -> Pair<'b> {
    let (x, y) = (z.re.value, z.im.value);
    let parts = |square: Pair<'b>, exponent| [square.value, square.error(), exponent];
    let tamed = || {
        let (square, exponent) =
            (z.map(|part| part.times(taming(x, y, 2))).squared_magnitude(), 2 * taming_exponent(x));
        let square = Pair::select(is_infinite(x) | is_infinite(y), square.like(f64::INFINITY), square);
        parts(square, by_size(x, y, [-exponent as f64, exponent as f64, 0.0]))
    };
    let square = z.squared_magnitude();
    let is_untamed = is_wild(square.value) | square.value.gt(two_to(x.scalar().exponent_bias() - 4));
    let [value, error, exponent] = is_untamed.rarely_each(tamed, parts(square, x.like(0.0)));
    log_of_scaled(Pair::new(value, error).normalized(), exponent, precision).times(0.5)
}

/// Only the magnitude can cancel, so only it has extra digits.
fn log_of(z: Fine<'_>) -> Fine<'_> {
    Complex { re: log_magnitude(z, Precision::Plain).normalized(), im: atan2(z.im.value, z.re.value).into() }
}

pub fn log(z: Plain<'_>) -> Plain<'_> {
    log_of(z.fine()).map(|part| part.value)
}

fn log_times<'b>(z: Plain<'b>, factor: &Table) -> Plain<'b> {
    log_of(z.fine()).map(|part| (part * factor.pair(z.re)).rounded())
}

pub fn log2(z: Plain<'_>) -> Plain<'_> {
    log_times(z, &LOG2_E)
}

pub fn log10(z: Plain<'_>) -> Plain<'_> {
    log_times(z, &LOG10_E)
}

/// `1 + sign * z`, exactly.
fn one_plus(z: Plain<'_>, sign: f64) -> Fine<'_> {
    let z = z.map(|part| if sign < 0.0 { -part } else { part }).fine();
    Complex { re: z.re.like(1.0) + z.re, ..z }
}

pub fn log1p(z: Plain<'_>) -> Plain<'_> {
    Plain::select(z.is_zero(), z, log_of(one_plus(z, 1.0)).map(|part| part.value))
}

pub fn pow<'b>(z: Plain<'b>, w: Plain<'b>) -> Plain<'b> {
    let log = Complex { re: log_magnitude(z.fine(), Precision::Fine), im: fine_atan2(z.im, z.re) };
    let power = fine_exp((w.fine() * log.map(Pair::normalized)).map(Pair::normalized));
    Plain::select(w.is_zero(), z.like(1.0), Plain::select(z.is_zero() & w.re.gt(0.0), z.like(0.0), power))
}

/// Whether `z` is so large that 1 vanishes beside it.
fn is_vast(z: Plain<'_>) -> Val<'_> {
    let limit = two_to(z.re.scalar().fraction_bits() + 2);
    z.re.abs().gt(limit) | z.im.abs().gt(limit)
}

/// With `a = sqrt(1 - z)` and `b = sqrt(1 + z)`, no term of these cancels: `Re(a b)`, which is `cos(Re(asin(z)))` in
/// the proportion that `Re(z)` is its sine, and `Im(asin(z))`, whose `sinh` is `Im(conj(a) b)`.
fn arc_parts(z: Plain<'_>) -> (Val<'_>, Val<'_>) {
    let (a, b) = (fine_sqrt(one_plus(z, -1.0)), fine_sqrt(one_plus(z, 1.0)));
    let sinh = (a.conj() * b).im.map(|part| flip_sign(part, z.im));
    let near = log_pair(sinh + (sinh * sinh + sinh.like(1.0)).sqrt(), Precision::Plain).sum();
    let height = is_vast(z).rarely(|| log_magnitude(z.fine(), Precision::Plain).plus(z.re.like(LN_2)).rounded(), near);
    ((is_vast(z) | z.re.is_nan()).select(z.im.abs(), (a * b).re.rounded()), copysign(height, z.im))
}

pub fn asin(z: Plain<'_>) -> Plain<'_> {
    let (cos, im) = arc_parts(z);
    Complex { re: z.re.eq(0.0).select(z.re, atan2(z.re, cos)), im }
}

pub fn acos(z: Plain<'_>) -> Plain<'_> {
    let (cos, im) = arc_parts(z);
    let re = atan2(cos.abs(), z.re);
    Complex { re: z.re.eq(0.0).select(z.re.like(FRAC_PI_2), re), im: -im }
}

/// The real part is `log(1 + 4 x / |1 - z|^2) / 4`, and far out `Re(1 / z)`.
pub fn atanh(z: Plain<'_>) -> Plain<'_> {
    let (x, y) = (z.re.abs(), z.im.abs());
    let square = one_plus(Complex { re: x, im: y }, -1.0).squared_magnitude();
    let common = real::log1p(Pair::from(x * 4.0).tame_div(square).sum()) * 0.25;
    let re = square.value.lt(two_to(16 - x.scalar().exponent_bias())).rarely(|| (LN_2 - real::log(y)) * 0.5, common);
    let near = Complex { re, im: atan2(y + y, (-y).fma(y, (-x).fma(x, 1.0))) * 0.5 };
    let far = || {
        let re = (is_infinite(z.re) | is_infinite(z.im)).select(z.re.like(0.0), super::divide(z.like(1.0), z).re);
        Complex { re, im: (z.im.is_nan() | re.is_nan()).select(z.im.like(f64::NAN), FRAC_PI_2) }
    };
    let result = Plain::rarely(is_vast(z), far, near);
    Complex { re: copysign(z.re.eq(0.0).select(z.re, result.re), z.re), im: copysign(result.im, z.im) }
}
