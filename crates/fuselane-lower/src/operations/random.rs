//! Random numbers from Philox 2x32-10 (Salmon, Moraes, Dror and Shaw, 2011), whose counter is an element's position.

use fuselane_graph::DType;
use fuselane_ir::{Scalar, Val};

use crate::element::working_type;
use crate::math::{log, sin_cos_pi};

/// 64 random bits. The key has 32, so the seed's upper half goes into the counter.
fn philox<'b>(seed: Val<'b>, position: Val<'b>) -> [Val<'b>; 2] {
    const MULTIPLIER: i64 = 0xd256_d193;
    const KEY_STEP: i64 = 0x9e37_79b9;
    let upper = if position.scalar() == Scalar::I64 { (seed >> 32) + (position >> 32) } else { seed >> 32 };
    let [key, low, high] = [seed, position, upper].map(|word| word.convert(Scalar::I32));
    (0..10).fold([low, high], |[low, high], round| {
        [low.mul_high(MULTIPLIER) ^ (key + round * KEY_STEP) ^ high, low * MULTIPLIER]
    })
}

/// A multiple of `2^-digits` below 1, so that its type holds it exactly.
fn fraction<'b>([low, high]: [Val<'b>; 2], digits: i64) -> Val<'b> {
    let whole = match digits {
        53 => {
            (((low.convert(Scalar::I64) << 32) | (high.convert(Scalar::I64) & 0xffff_ffff)) >> 11).convert(Scalar::F64)
        }
        _ => (low >> (32 - digits)).convert(Scalar::F32),
    };
    whole * 2_f64.powi(-digits as i32)
}

pub fn uniform<'b>(seed: Val<'b>, position: Val<'b>, dtype: DType) -> Val<'b> {
    let digits = match dtype {
        DType::Float16 => 11,
        DType::BFloat16 => 8,
        _ => working_type(dtype).fraction_bits() + 1,
    };
    fraction(philox(seed, position), digits)
}

/// By the Box-Muller transform.
pub fn normal<'b>(seed: Val<'b>, position: Val<'b>, dtype: DType) -> Val<'b> {
    let [low, high] = philox(seed, position);
    let (radius, turn) = match dtype {
        DType::Float64 => (1.0 - fraction([low, high], 53), fraction(philox(!seed, position), 53)),
        _ => (fraction([low, low], 31) + 2_f64.powi(-32), fraction([high, high], 24)),
    };
    (log(radius) * -2.0).sqrt() * sin_cos_pi(turn + turn)[1]
}
