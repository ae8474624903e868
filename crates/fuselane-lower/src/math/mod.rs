//! Math functions in IR primitives. They use only correctly rounded steps, so every back end gives the same bits.

mod coefficients;
mod exponential;
mod power;

use fuselane_ir::{Scalar, Val};

pub use exponential::{exp, expm1, sigmoid, silu, tanh};
pub use power::power;

/// Constants for each float type.
struct Table {
    single: &'static [f64],
    double: &'static [f64],
}

impl Table {
    fn of(&self, x: Val<'_>) -> &'static [f64] {
        if x.scalar() == Scalar::F64 { self.double } else { self.single }
    }

    /// The polynomial with these coefficients, by Horner's rule.
    fn at<'b>(&self, x: Val<'b>) -> Val<'b> {
        let (&highest, lower) = self.of(x).split_last().expect("a polynomial has coefficients");
        lower.iter().rev().fold(x.like(highest), |sum, &coefficient| sum.fma(x, coefficient))
    }
}

/// The bits of `x` that are its sign.
fn sign_of(x: Val<'_>) -> Val<'_> {
    x.bits() & sign_bit(x)
}

fn sign_bit(x: Val<'_>) -> i64 {
    i64::MIN >> (64 - x.scalar().bits())
}
