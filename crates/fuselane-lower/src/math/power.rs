//! Whole powers, by repeated squaring.

use fuselane_ir::Val;

/// A float and the rounding error that it carries.
#[derive(Clone, Copy)]
struct Compensated<'b> {
    value: Val<'b>,
    error: Val<'b>,
}

impl Compensated<'_> {
    fn times(self, other: Self) -> Self {
        let value = self.value * other.value;
        let rounding = self.value.fma(other.value, -value);
        Self { value, error: self.value.fma(other.error, self.error.fma(other.value, rounding)) }
    }
}

fn by_squaring<T: Copy>(base: T, exponent: u8, times: impl Fn(T, T) -> T) -> T {
    (0..exponent.ilog2()).rev().fold(base, |power, bit| {
        let square = times(power, power);
        if exponent >> bit & 1 == 1 { times(square, base) } else { square }
    })
}

/// Integers wrap. Floats carry their rounding errors along where plain products could lose over 2 ULP.
pub fn power(x: Val<'_>, exponent: i8) -> Val<'_> {
    let count = exponent.unsigned_abs();
    match exponent {
        0 => return x.like(1),
        -1 => return 1.0 / x,
        _ if x.scalar().is_integer() || (1..=3).contains(&exponent) => {
            return by_squaring(x, count, |a, b| a * b);
        }
        _ => {}
    }
    // The reciprocal comes first, because the power of `x` may overflow where the result is only small.
    let base = if exponent < 0 {
        let value = 1.0 / x;
        Compensated { value, error: (-value).fma(x, 1.0) * value }
    } else {
        Compensated { value: x, error: x.like(0.0) }
    };
    let Compensated { value, error } = by_squaring(base, count, Compensated::times);
    // Zeros keep their sign and infinities their value, which adding the error would spoil.
    error.abs().lt(value.abs()).select(value + error, value)
}
