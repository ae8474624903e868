//! Sine and cosine.

use std::f64::consts::{FRAC_2_PI, PI};

use fuselane_ir::{Scalar, Val};

use super::binary::flip_sign;
use super::coefficients::{COS, HALF_PI, SIN, TAN, TURNS_PER_RADIAN};
use super::{Pair, two_to};

/// A positive angle as whole quarter turns and the rest.
struct Angle<'b> {
    /// An integer whose two lowest bits count them.
    quarters: Val<'b>,
    rest: Val<'b>,
}

impl<'b> Angle<'b> {
    fn new(x: Val<'b>) -> Self {
        let (shift, parts) = (x.scalar().rounding_shift(), HALF_PI.of(x));
        let shifted = x.fma(FRAC_2_PI, shift);
        let whole = shifted - shift;
        let rest = parts.iter().fold(x, |rest, &part| whole.fma(-part, rest));
        let is_huge = x.gt(two_to(if x.scalar() == Scalar::F64 { 40 } else { 16 })) & x.lt(f64::INFINITY);
        let [quarters, rest] =
            x.builder().remember("angle", x, || is_huge.rarely_each(|| reduce_huge(x), [shifted.bits(), rest]));
        Self { quarters, rest }
    }

    /// Turns the sine and cosine of the rest into those of the angle, and of its negative where `sign` is negative.
    fn rotate(&self, [sin, cos]: [Val<'b>; 2], sign: Val<'b>) -> [Val<'b>; 2] {
        let is_odd = (self.quarters & 1).ne(0);
        let half_turns = |quarters: Val<'b>| quarters << i64::from(sin.scalar().bits() - 2);
        let sin_sign = half_turns(self.quarters) ^ sign.bits();
        [
            flip_sign(is_odd.select(cos, sin), sin_sign),
            flip_sign(is_odd.select(sin, cos), half_turns(self.quarters + 1)),
        ]
    }

    fn sin_cos(&self, sign: Val<'b>) -> [Val<'b>; 2] {
        self.rotate([SIN.odd(self.rest), COS.even(self.rest)], sign)
    }
}

/// Multiplies the significand by the 192 bits of `1 / (2 pi)` that matter at its exponent: earlier ones give whole
/// turns, and later ones vanish.
fn reduce_huge(x: Val<'_>) -> [Val<'_>; 2] {
    let (float, bits) = (x.scalar(), x.convert(Scalar::F64).bits());
    let significand = (bits & ((1 << 52) - 1)) | (1 << 52);
    let first_bit = (bits >> 52) - (1075 - 64);
    let mut words: Vec<Val> = TURNS_PER_RADIAN.iter().map(|&word| bits.like(word as i64)).collect();
    for stage in (0..if float == Scalar::F64 { 5 } else { 2 }).rev() {
        let is_later = (first_bit & (64 << stage)).ne(0);
        words = (0..words.len())
            .map(|k| words.get(k + (1 << stage)).map_or(words[k], |&later| is_later.select(later, words[k])))
            .collect();
    }
    let shift = first_bit & 63;
    let [first, second, third] = [0, 1, 2].map(|k| (words[k] << shift) | ((words[k + 1] >> 1) >> (shift ^ 63)));
    let low = significand * second + significand.mul_high(third);
    let carry = (low ^ i64::MIN).lt((significand * second) ^ i64::MIN).select(bits.like(1), 0);
    let high = significand * first + significand.mul_high(second) + carry;
    // Past the two bits of the quadrant, the fraction is signed. Its magnitude converts without cancelling.
    let top = (high << 2) | (low >> 62);
    let sign = top.shr_signed(63);
    let (top, bottom) = (top ^ sign, ((low << 2) ^ sign) >> 12);
    let [head, tail] = [top & !0x7ff, ((top & 0x7ff) << 52) | bottom].map(|part| part.convert(Scalar::F64));
    let quarter = HALF_PI.of(head);
    let rest = head.fma(quarter[0], tail.fma(quarter[0] * two_to(-52), head * quarter[1])) * two_to(-64);
    [((high >> 62) - sign).convert(float.integer()), flip_sign(rest, sign).convert(float)]
}

pub fn sin_cos(x: Val<'_>) -> [Val<'_>; 2] {
    Angle::new(x.abs()).sin_cos(x)
}

pub fn tan(x: Val<'_>) -> Val<'_> {
    let Angle { quarters, rest } = Angle::new(x.abs());
    let slope = TAN.odd(rest.abs());
    let sign = (quarters << i64::from(x.scalar().bits() - 1)) ^ rest.bits() ^ x.bits();
    flip_sign((quarters & 1).ne(0).select(x.like(1.0).tame_div(slope), slope), sign)
}

/// The sine and cosine of `pi * x`.
pub fn sin_cos_pi(x: Val<'_>) -> [Val<'_>; 2] {
    let turn = (x * 0.5).round().fma(-2.0, x);
    let whole = (turn + turn).round();
    sin_cos_of_quarters((whole + x.scalar().rounding_shift()).bits(), whole.fma(-0.5, turn) * PI)
}

/// The sine and cosine of whole quarter turns, as an integer, and a rest of up to `pi / 4` either way.
pub fn sin_cos_of_quarters<'b>(quarters: Val<'b>, rest: Val<'b>) -> [Val<'b>; 2] {
    Angle { quarters, rest }.sin_cos(rest.like(1.0))
}

/// The sine and cosine without their last rounding, so that their distance from 1 keeps its digits.
pub fn fine_sin_cos(x: Val<'_>) -> [Pair<'_>; 2] {
    let angle @ Angle { rest, .. } = Angle::new(x.abs());
    let square = rest * rest;
    let (sin, cos) =
        (Pair::fused(SIN.at(square) * square, rest, rest), Pair::fused(COS.at(square), square, x.like(1.0)));
    let [values, errors] = [[sin.value, cos.value], [sin.error(), cos.error()]].map(|parts| angle.rotate(parts, x));
    [0, 1].map(|k| Pair::new(values[k], errors[k]))
}
