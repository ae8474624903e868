//! Powers.

use fuselane_ir::Val;

use super::Pair;
use super::binary::{flip_sign, is_finite};
use super::exponential::{Reduced, highest, lowest, ordinary};
use super::logarithm::{Precision, log_pair};

/// A positive power.
pub fn by_squaring<T: Copy>(base: T, exponent: u8, times: impl Fn(T, T) -> T) -> T {
    (0..exponent.ilog2()).rev().fold(base, |power, bit| {
        let square = times(power, power);
        if exponent >> bit & 1 == 1 { times(square, base) } else { square }
    })
}

/// A small whole power. It carries its rounding errors along where plain products could lose over 2 ULP.
pub fn power(x: Val<'_>, exponent: i8) -> Val<'_> {
    let (count, exact) = (exponent.unsigned_abs(), Pair::from(x));
    match exponent {
        0 => x.like(1),
        -1 => 1.0 / x,
        1..=3 => by_squaring(x, count, |a, b| a * b),
        // The reciprocal comes first, because the power of `x` may overflow where the result is only small.
        _ => by_squaring(if exponent < 0 { exact.like(1.0) / exact } else { exact }, count, |a, b| a * b).rounded(),
    }
}

pub fn pow<'b>(x: Val<'b>, y: Val<'b>) -> Val<'b> {
    // Powers of one base share its logarithm.
    let [value, error] = x.builder().remember("fine logarithm", x, || {
        let log = log_pair(x.abs().into(), Precision::Fine);
        [log.value, log.error()]
    });
    let product = Pair::new(value, error) * Pair::from(y);
    let extreme = || {
        let bounded = product.value.max(lowest(x)).min(highest(x));
        let reduced = Reduced::of_pair(Pair::new(bounded, bounded.eq(product.value).select(product.error(), 0.0)), 1.0);
        reduced.significand().scale(reduced.whole)
    };
    let reduced = Reduced::of_pair(product, 1.0);
    let magnitude = product.value.abs().gt(ordinary(x)).rarely(extreme, reduced.significand() * reduced.power_of_two());
    let special = || {
        let is_whole = |y: Val<'b>| y.trunc().eq(y);
        let signed = (is_whole(y) & !is_whole(y * 0.5)).select(flip_sign(magnitude, x), magnitude);
        let real = (x.lt(0.0) & is_finite(x) & !is_whole(y)).select(x.like(f64::NAN), signed);
        (y.eq(0.0) | x.eq(1.0) | (x.eq(-1.0) & y.abs().eq(f64::INFINITY))).select(x.like(1.0), real)
    };
    (x.le(0.0) | magnitude.is_nan()).rarely(special, magnitude)
}
