//! Random numbers from Philox 2x32-10 (Salmon, Moraes, Dror and Shaw, 2011). A counter gives two: for neighbours,
//! or for the parts of a complex number.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_PI_2};

use fuselane_graph::{DType, Kind, Op};
use fuselane_ir::{Scalar, Val};

use crate::element::{Element, working_type};
use crate::math::{log_of_normal, sin_cos_of_quarters};

/// 64 random bits. The key has 32, so the seed's upper half goes into the counter.
fn philox<'b>(seed: Val<'b>, counter: Val<'b>) -> [Val<'b>; 2] {
    const MULTIPLIER: i64 = 0xd256_d193;
    const KEY_STEP: i64 = 0x9e37_79b9;
    let upper = if counter.scalar() == Scalar::I64 { (seed >> 32) + (counter >> 32) } else { seed >> 32 };
    let [key, low, high] = [seed, counter, upper].map(|word| word.convert(Scalar::I32));
    (0..10).fold([low, high], |[low, high], round| {
        [low.mul_high(MULTIPLIER) ^ (key + round * KEY_STEP) ^ high, low * MULTIPLIER]
    })
}

/// A multiple of `2^-digits` below 1, from the top bits of a word.
fn fraction(word: Val<'_>, digits: i64) -> Val<'_> {
    let float = if word.scalar() == Scalar::I64 { Scalar::F64 } else { Scalar::F32 };
    (word >> (i64::from(float.bits()) - digits)).convert(float) * 2_f64.powi(-digits as i32)
}

fn pair<'b>(op: Op, seed: Val<'b>, counter: Val<'b>, dtype: DType) -> [Val<'b>; 2] {
    let joined =
        |[low, high]: [Val<'b>; 2]| (low.convert(Scalar::I64) << 32) | (high.convert(Scalar::I64) & 0xffff_ffff);
    let words = match dtype {
        DType::Float64 => [seed, !seed].map(|seed| joined(philox(seed, counter))),
        _ => philox(seed, counter),
    };
    let digits = working_type(dtype).fraction_bits() + 1;
    match (op, dtype) {
        // The type must hold them exactly, or one could round up to 1.
        (Op::Uniform, DType::Float16) => words.map(|word| fraction(word, 11)),
        (Op::Uniform, DType::BFloat16) => words.map(|word| fraction(word, 8)),
        (Op::Uniform, _) => words.map(|word| fraction(word, digits)),
        _ => {
            // The Box-Muller transform.
            let bits = i64::from(words[0].scalar().bits());
            let radius = (log_of_normal(fraction(words[0], bits - 1) + 2_f64.powi(-bits as i32)) * -2.0).sqrt();
            let rest = fraction(words[1], digits).fma(FRAC_PI_2, -FRAC_PI_2 / 2.0);
            sin_cos_of_quarters(words[1], rest).map(|part| part * radius)
        }
    }
}

/// The draws at these positions. With `may_pair`, the lanes probably follow each other, and can share their work.
pub fn draw<'b>(op: Op, [seed, position]: [Val<'b>; 2], dtype: DType, may_pair: bool) -> Element<'b> {
    let each_alone = || {
        let [even, odd] = pair(op, seed, position >> 1, dtype);
        (position & 1).eq(0).select(even, odd)
    };
    if dtype.kind() == Kind::Complex {
        let spread = |part| if op == Op::Normal { part * FRAC_1_SQRT_2 } else { part };
        return Element::from_parts(dtype, pair(op, seed, position, dtype.part()).map(spread));
    } else if !may_pair {
        return Element::new(dtype, each_alone());
    }
    let (first, shared) = (position.alternate(0) & !1, seed.first_lane());
    let [even, odd] = pair(op, shared.splat(first.lanes()), first >> 1, dtype);
    let is_apart = position.ne(first.interleave(first | 1)) | seed.ne(shared);
    Element::new(dtype, is_apart.rarely(each_alone, even.interleave(odd)))
}
