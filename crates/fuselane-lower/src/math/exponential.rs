//! The exponential and the functions built on it.

use std::f64::consts::{LN_2, LOG2_E};

use fuselane_ir::Val;

use super::coefficients::{EXP, EXPM1, LN2, TANH, TANH_LIMIT};
use super::{sign_bit, sign_of};

/// `x` as `whole * ln(2) + rest`, with `|rest| <= ln(2) / 2`.
struct Reduced<'b> {
    /// `whole` in the low bits of a float.
    shifted: Val<'b>,
    whole: Val<'b>,
    rest: Val<'b>,
}

impl<'b> Reduced<'b> {
    fn new(x: Val<'b>) -> Self {
        let shift = x.scalar().rounding_shift();
        let shifted = x.fma(LOG2_E, shift);
        let whole = shifted - shift;
        let rest = LN2.of(x).iter().fold(x, |rest, &part| whole.fma(-part, rest));
        Self { shifted, whole, rest }
    }

    /// `exp(rest)`.
    fn significand(&self) -> Val<'b> {
        EXP.at(self.rest).fma(self.rest, 1.0).fma(self.rest, 1.0)
    }

    /// `2^(whole + offset)`, which must be a normal number.
    fn power_of_two(&self, offset: i64) -> Val<'b> {
        let float = self.whole.scalar();
        ((self.shifted.bits() + (float.exponent_bias() + offset)) << float.fraction_bits()).bitcast(float)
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
    let half_power = reduced.power_of_two(-1);
    let halved = small.fma(half_power, half_power - 0.5);
    let is_tiny = x.abs().lt((-negligible(x)).exp());
    is_tiny.select(x, halved + halved)
}

pub fn tanh(x: Val<'_>) -> Val<'_> {
    let magnitude = x.abs().min(negligible(x));
    let square = magnitude * magnitude;
    let near_zero = (TANH.at(square) * square).fma(magnitude, magnitude);
    let reduced = Reduced::new(magnitude + magnitude);
    let far = 1.0 - 2.0 / reduced.significand().fma(reduced.power_of_two(0), 1.0);
    (magnitude.lt(TANH_LIMIT).select(near_zero, far).bits() | sign_of(x)).bitcast(x.scalar())
}

/// `-|x|`, kept where `exp` of it can be scaled.
fn falling(x: Val<'_>) -> Val<'_> {
    (x.bits() | sign_bit(x)).bitcast(x.scalar()).max(lowest(x))
}

/// Only ever takes `exp` of a negative number, which cannot overflow.
pub fn sigmoid(x: Val<'_>) -> Val<'_> {
    let reduced = Reduced::new(falling(x));
    let small = reduced.significand().scale(reduced.whole);
    x.lt(0.0).select(small, 1.0) / (small + 1.0)
}

/// For negative `x` the power of two comes last, so that a subnormal `exp(x)` costs the product no digits.
pub fn silu(x: Val<'_>) -> Val<'_> {
    let (falling, is_negative) = (falling(x), x.lt(0.0));
    let reduced = Reduced::new(falling);
    let significand = reduced.significand();
    let denominator = significand.scale(reduced.whole) + 1.0;
    let quotient = is_negative.select(falling * significand, x) / denominator;
    is_negative.select(quotient.scale(reduced.whole), quotient)
}
