//! The meaning of each lane-wise operation, in plain Rust. Every lane is a zero-extended 64-bit word.

use half::{bf16, f16};

use crate::{Binary, Compare, Half, Op, Scalar, Unary};

trait Lane: Copy {
    fn from_word(word: u64) -> Self;
    fn to_word(self) -> u64;
}

macro_rules! lanes {
    ($($ty:ty: $from:expr, $to:expr;)*) => {$(
        impl Lane for $ty {
            fn from_word(word: u64) -> Self {
                $from(word)
            }
            fn to_word(self) -> u64 {
                $to(self)
            }
        }
    )*};
}

lanes! {
    bool: |word| word != 0, u64::from;
    i32: |word| word as i32, |lane| u64::from(lane as u32);
    i64: |word| word as i64, |lane| lane as u64;
    f32: |word| f32::from_bits(word as u32), |lane: f32| u64::from(lane.to_bits());
    f64: f64::from_bits, f64::to_bits;
}

/// The result and up to three operands of one operation, all with the same number of lanes.
pub(crate) struct Lanes<'a> {
    pub result: &'a mut [u64],
    pub operands: [&'a [u64]; 3],
}

impl Lanes<'_> {
    fn one<A: Lane, R: Lane>(self, f: impl Fn(A) -> R) {
        for (result, &a) in self.result.iter_mut().zip(self.operands[0]) {
            *result = f(A::from_word(a)).to_word();
        }
    }

    fn two<A: Lane, R: Lane>(self, f: impl Fn(A, A) -> R) {
        let [a, b, _] = self.operands;
        for ((result, &a), &b) in self.result.iter_mut().zip(a).zip(b) {
            *result = f(A::from_word(a), A::from_word(b)).to_word();
        }
    }

    fn three<A: Lane>(self, f: impl Fn(A, A, A) -> A) {
        let [a, b, c] = self.operands;
        for (((result, &a), &b), &c) in self.result.iter_mut().zip(a).zip(b).zip(c) {
            *result = f(A::from_word(a), A::from_word(b), A::from_word(c)).to_word();
        }
    }
}

/// The operations that every number type has.
macro_rules! any_number {
    ($ty:ty, $op:expr, $to:expr, $lanes:expr) => {
        match ($op, $to) {
            (Op::Compare(Compare::Eq, ..), _) => $lanes.two(|a: $ty, b| a == b),
            (Op::Compare(Compare::Ne, ..), _) => $lanes.two(|a: $ty, b| a != b),
            (Op::Compare(Compare::Lt, ..), _) => $lanes.two(|a: $ty, b| a < b),
            (Op::Compare(Compare::Le, ..), _) => $lanes.two(|a: $ty, b| a <= b),
            (Op::Convert(_), Scalar::I32) => $lanes.one(|a: $ty| a as i32),
            (Op::Convert(_), Scalar::I64) => $lanes.one(|a: $ty| a as i64),
            (Op::Convert(_), Scalar::F32) => $lanes.one(|a: $ty| a as f32),
            (Op::Convert(_), Scalar::F64) => $lanes.one(|a: $ty| a as f64),
            (op, _) => unreachable!("the verifier refuses {op:?} of {}", stringify!($ty)),
        }
    };
}

macro_rules! integer_operations {
    ($name:ident, $ty:ty, $unsigned:ty, $double:ty) => {
        fn $name(op: Op, to: Scalar, lanes: Lanes<'_>) {
            match op {
                Op::Unary(Unary::Neg, _) => lanes.one(<$ty>::wrapping_neg),
                Op::Unary(Unary::Abs, _) => lanes.one(<$ty>::wrapping_abs),
                Op::Unary(Unary::Not, _) => lanes.one(|a: $ty| !a),
                Op::Unary(Unary::CountOnes, _) => lanes.one(|a: $ty| a.count_ones() as $ty),
                Op::Binary(Binary::Add, ..) => lanes.two(<$ty>::wrapping_add),
                Op::Binary(Binary::Sub, ..) => lanes.two(<$ty>::wrapping_sub),
                Op::Binary(Binary::Mul, ..) => lanes.two(<$ty>::wrapping_mul),
                Op::Binary(Binary::ShiftRightSigned, ..) => lanes.two(|a: $ty, b| a.wrapping_shr(b as u32)),
                Op::Binary(Binary::MulHigh, ..) => lanes.two(|a: $ty, b| {
                    ((<$double>::from(a as $unsigned) * <$double>::from(b as $unsigned)) >> <$ty>::BITS) as $ty
                }),
                Op::Binary(Binary::Min, ..) => lanes.two(<$ty>::min),
                Op::Binary(Binary::Max, ..) => lanes.two(<$ty>::max),
                Op::Binary(Binary::ShiftLeft, ..) => lanes.two(|a: $ty, b| a.wrapping_shl(b as u32)),
                Op::Binary(Binary::ShiftRight, ..) => {
                    lanes.two(|a: $ty, b| (a as $unsigned).wrapping_shr(b as u32) as $ty)
                }
                _ => any_number!($ty, op, to, lanes),
            }
        }
    };
}

macro_rules! float_operations {
    ($name:ident, $ty:ty, $bits:ty, $scalar:expr) => {
        fn $name(op: Op, to: Scalar, lanes: Lanes<'_>) {
            let power_of_two = |exponent: i64| {
                <$ty>::from_bits(((exponent + $scalar.exponent_bias()) as $bits) << $scalar.fraction_bits())
            };
            let extreme = |a: $ty, b: $ty, a_wins: bool| if a.is_nan() || (a_wins && !b.is_nan()) { a } else { b };
            match op {
                Op::Unary(Unary::Neg, _) => lanes.one(|a: $ty| -a),
                Op::Unary(Unary::Abs, _) => lanes.one(<$ty>::abs),
                Op::Unary(Unary::Sqrt, _) => lanes.one(<$ty>::sqrt),
                Op::Unary(Unary::Floor, _) => lanes.one(<$ty>::floor),
                Op::Unary(Unary::Ceil, _) => lanes.one(<$ty>::ceil),
                Op::Unary(Unary::Trunc, _) => lanes.one(<$ty>::trunc),
                Op::Unary(Unary::Round, _) => lanes.one(<$ty>::round_ties_even),
                Op::Binary(Binary::Add, ..) => lanes.two(|a: $ty, b| a + b),
                Op::Binary(Binary::Sub, ..) => lanes.two(|a: $ty, b| a - b),
                Op::Binary(Binary::Mul, ..) => lanes.two(|a: $ty, b| a * b),
                Op::Binary(Binary::Div | Binary::TameDiv, ..) => lanes.two(|a: $ty, b| a / b),
                Op::Binary(Binary::Min, ..) => lanes.two(|a: $ty, b| extreme(a, b, a.total_cmp(&b).is_lt())),
                Op::Binary(Binary::Max, ..) => lanes.two(|a: $ty, b| extreme(a, b, a.total_cmp(&b).is_gt())),
                Op::Binary(Binary::Lesser, ..) => lanes.two(|a: $ty, b| if a < b { a } else { b }),
                Op::Binary(Binary::Greater, ..) => lanes.two(|a: $ty, b| if a > b { a } else { b }),
                Op::Binary(Binary::Scale, ..) => lanes.two(|a: $ty, b| {
                    let exponent = i64::from(b as i32);
                    a * power_of_two(exponent / 2) * power_of_two(exponent - exponent / 2)
                }),
                Op::Fma(..) => lanes.three(<$ty>::mul_add),
                _ => any_number!($ty, op, to, lanes),
            }
        }
    };
}

integer_operations!(on_i32, i32, u32, u64);
integer_operations!(on_i64, i64, u64, u128);
float_operations!(on_f32, f32, u32, Scalar::F32);
float_operations!(on_f64, f64, u64, Scalar::F64);

#[cfg(target_arch = "x86_64")]
fn cycles() -> u64 {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { std::arch::x86_64::_rdtsc() }
}

/// Nanoseconds stand in for cycles.
#[cfg(not(target_arch = "x86_64"))]
fn cycles() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

/// Computes a lane-wise `op` whose first operand has type `from` and whose result has type `to`.
pub(crate) fn evaluate(op: Op, from: Scalar, to: Scalar, lanes: Lanes<'_>) {
    match op {
        Op::Splat(_) => {
            lanes.result.iter_mut().zip(lanes.operands[0].iter().cycle()).for_each(|(lane, &word)| *lane = word)
        }
        Op::Extract(first, _) => lanes.result.copy_from_slice(&lanes.operands[0][first.into()..][..lanes.result.len()]),
        Op::SwapLanes(distance, _) => {
            lanes
                .result
                .iter_mut()
                .enumerate()
                .for_each(|(place, lane)| *lane = lanes.operands[0][place ^ usize::from(distance)]);
        }
        Op::Any(_) => lanes.result[0] = lanes.operands[0].iter().fold(0, |any, lane| any | lane),
        Op::Bitcast(_) => lanes.result.copy_from_slice(lanes.operands[0]),
        Op::Alternate(first, _) => {
            lanes
                .result
                .iter_mut()
                .zip(lanes.operands[0].chunks(2))
                .for_each(|(lane, pair)| *lane = pair[usize::from(first)]);
        }
        Op::Interleave(..) => {
            lanes.result.iter_mut().enumerate().for_each(|(place, lane)| *lane = lanes.operands[place % 2][place / 2]);
        }
        Op::EveryThird(_) => {
            lanes.result.iter_mut().zip(lanes.operands[0].chunks(3)).for_each(|(lane, three)| *lane = three[0])
        }
        Op::InterleaveThree(..) => {
            lanes.result.iter_mut().enumerate().for_each(|(place, lane)| *lane = lanes.operands[place % 3][place / 3]);
        }
        Op::Clock(_) => lanes.result.fill(cycles()),
        Op::Select(..) => lanes.three(|mask: i64, a, b| if mask != 0 { a } else { b }),
        Op::Binary(Binary::And, ..) => lanes.two(|a: i64, b| a & b),
        Op::Binary(Binary::Or, ..) => lanes.two(|a: i64, b| a | b),
        Op::Binary(Binary::Xor, ..) => lanes.two(|a: i64, b| a ^ b),
        Op::Widen(Half::F16, _) => lanes.one(|bits: i32| f16::from_bits(bits as u16).to_f32()),
        Op::Widen(Half::BF16, _) => lanes.one(|bits: i32| bf16::from_bits(bits as u16).to_f32()),
        Op::Narrow(Half::F16, _) => lanes.one(|x: f32| i32::from(f16::from_f32(x).to_bits())),
        Op::Narrow(Half::BF16, _) => lanes.one(|x: f32| i32::from(bf16::from_f32(x).to_bits())),
        _ => match from {
            // `Not` is the only operation on a mask that is left.
            Scalar::Bool => lanes.one(|a: bool| !a),
            Scalar::I32 => on_i32(op, to, lanes),
            Scalar::I64 => on_i64(op, to, lanes),
            Scalar::F32 => on_f32(op, to, lanes),
            Scalar::F64 => on_f64(op, to, lanes),
        },
    }
}
