//! The exponential and the functions built on it.

use std::f64::consts::{LN_2, LOG2_E};

use fuselane_ir::Val;

use super::coefficients::{EXP, EXPM1, LN2, TANH, TANH_LIMIT};
use super::sign_of;

/// `x` as `whole * ln(2) + rest`, with `|rest| <= ln(2) / 2`.
struct Reduced<'b> {
    /// A float whose low bits are the exponent field of `2^whole`.
    shifted: Val<'b>,
    whole: Val<'b>,
    /// Times `sign`.
    rest: Val<'b>,
    sign: f64,
}

impl<'b> Reduced<'b> {
    fn new(x: Val<'b>) -> Self {
        Self::signed(x, 1.0)
    }

    /// The reduction of `-x`. The sign goes into the constants, and costs no instruction.
    fn of_negated(x: Val<'b>) -> Self {
        Self::signed(x, -1.0)
    }

    fn signed(x: Val<'b>, sign: f64) -> Self {
        let shift = x.scalar().rounding_shift() + x.scalar().exponent_bias() as f64;
        let shifted = x.fma(sign * LOG2_E, shift);
        let whole = shifted - shift;
        let rest = LN2.of(x).iter().fold(x, |rest, &part| whole.fma(-sign * part, rest));
        Self { shifted, whole, rest, sign }
    }

    /// `exp(rest)`.
    fn significand(&self) -> Val<'b> {
        EXP.at_signed(self.rest, self.sign).fma(self.rest, self.sign).fma(self.rest, 1.0)
    }

    /// `2^whole`, which must be a normal number.
    fn power_of_two(&self) -> Val<'b> {
        let float = self.whole.scalar();
        (self.shifted.bits() << float.fraction_bits()).bitcast(float)
    }
}

/// From here up, `exp` overflows.
fn highest(x: Val<'_>) -> f64 {
    (x.scalar().exponent_bias() as f64 + 1.25) * LN_2
}

/// From here down, even `x * exp(x)` rounds to zero.
fn lowest(x: Val<'_>) -> f64 {
    -((x.scalar().exponent_bias() + x.scalar().fraction_bits() + 12) as f64) * LN_2
}

/// Beyond this magnitude, `exp(-|x|)` vanishes beside 1.
fn negligible(x: Val<'_>) -> f64 {
    (x.scalar().fraction_bits() + 4) as f64 * LN_2
}

pub fn exp(x: Val<'_>) -> Val<'_> {
    let reduced = Reduced::new(x.max(lowest(x)).min(highest(x)));
    reduced.significand().scale(reduced.whole)
}

/// `2^whole * expm1(rest) + (2^whole - 1)`, halved on the way so that the last finite results do not overflow.
pub fn expm1(x: Val<'_>) -> Val<'_> {
    let reduced = Reduced::new(x.max(-negligible(x)).min(highest(x)));
    let rest = reduced.rest;
    let small = EXPM1.at(rest).fma(rest * rest, rest);
    let half_power = Reduced { shifted: reduced.shifted - 1.0, ..reduced }.power_of_two();
    let halved = small.fma(half_power, half_power - 0.5);
    let is_tiny = x.abs().lt((-negligible(x)).exp());
    is_tiny.select(x, halved + halved)
}

pub fn tanh(x: Val<'_>) -> Val<'_> {
    let magnitude = x.abs().min(negligible(x));
    let square = magnitude * magnitude;
    let near_zero = (TANH.at(square) * square).fma(magnitude, magnitude);
    let reduced = Reduced::new(magnitude + magnitude);
    let far = 1.0 - 2.0 / reduced.significand().fma(reduced.power_of_two(), 1.0);
    (magnitude.lt(TANH_LIMIT).select(near_zero, far).bits() | sign_of(x)).bitcast(x.scalar())
}

pub fn sigmoid(x: Val<'_>) -> Val<'_> {
    logistic(x, |_| x.like(1.0))
}

pub fn silu(x: Val<'_>) -> Val<'_> {
    logistic(x, |x| x)
}

/// `numerator(x) / (1 + exp(-x))`.
fn logistic<'b>(x: Val<'b>, numerator: impl Fn(Val<'b>) -> Val<'b>) -> Val<'b> {
    let reduced = Reduced::of_negated(x);
    let common = numerator(x) / reduced.significand().fma(reduced.power_of_two(), 1.0);
    // Where `exp(-x)` would leave the normal numbers, one of the denominator's terms is negligible.
    let extreme = || {
        let x = x.max(lowest(x));
        let reduced = Reduced::new(x.min(-1.0));
        // The power of two comes last, so that a subnormal `exp(x)` costs the product no digits.
        x.lt(0.0).select((numerator(x) * reduced.significand()).scale(reduced.whole), numerator(x))
    };
    x.abs().gt((x.scalar().exponent_bias() - 3) as f64 * LN_2).rarely(extreme, common)
}
