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
        self.at_signed(x, 1.0)
    }

    /// The polynomial at `sign * x`, for a sign of 1 or -1.
    fn at_signed<'b>(&self, x: Val<'b>, sign: f64) -> Val<'b> {
        let coefficients =
            self.of(x).iter().enumerate().map(|(degree, value)| x.like(value * sign.powi(degree as i32)));
        coefficients.rev().reduce(|sum, coefficient| sum.fma(x, coefficient)).expect("a polynomial has coefficients")
    }
}

/// The bits of `x` that are its sign.
fn sign_of(x: Val<'_>) -> Val<'_> {
    x.bits() & (i64::MIN >> (64 - x.scalar().bits()))
}
