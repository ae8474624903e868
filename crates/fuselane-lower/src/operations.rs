//! What each elementwise operation computes. The operands have their working types already.

use fuselane_graph::Op;
use fuselane_ir::{Scalar, Val};

use crate::cast::from_bool;
use crate::math;

pub fn apply<'b>(op: Op, operands: &[Val<'b>]) -> Val<'b> {
    let [x, y, z, w] = std::array::from_fn(|k| operands[k.min(operands.len() - 1)]);
    let is_bool = x.scalar() == Scalar::Bool;
    let ordered = |x: Val<'b>| if is_bool { from_bool(x, Scalar::I32) } else { x };
    let as_float = |x: Val<'b>| if x.scalar().is_float() { x } else { x.number(0, Scalar::F32) };
    match op {
        Op::Add | Op::Maximum if is_bool => x | y,
        Op::Mul | Op::Minimum if is_bool => x & y,
        Op::Clamp if is_bool => (x | y) & z,
        Op::Abs if is_bool => x,
        Op::Where if y.scalar() == Scalar::Bool => (x & y) | (!x & z),

        Op::Add => x + y,
        Op::Sub => x - y,
        Op::Mul => x * y,
        Op::Div => x / y,
        Op::Neg => -x,
        Op::Abs => x.abs(),
        Op::Square => x * x,
        Op::Reciprocal => 1.0 / x,
        Op::PowerOf(exponent) => math::power(x, exponent),

        Op::Eq => ordered(x).eq(ordered(y)),
        Op::Ne => ordered(x).ne(ordered(y)),
        Op::Lt => ordered(x).lt(ordered(y)),
        Op::Le => ordered(x).le(ordered(y)),
        Op::Gt => ordered(x).gt(ordered(y)),
        Op::Ge => ordered(x).ge(ordered(y)),
        Op::IsNan => as_float(x).is_nan(),
        Op::IsInf => as_float(x).abs().eq(f64::INFINITY),
        Op::IsFinite => as_float(x).abs().lt(f64::INFINITY),

        Op::LogicalAnd | Op::BitwiseAnd => x & y,
        Op::LogicalOr | Op::BitwiseOr => x | y,
        Op::LogicalXor | Op::BitwiseXor => x ^ y,
        Op::LogicalNot | Op::BitwiseNot => !x,

        Op::Where => x.select(y, z),
        Op::Maximum => x.max(y),
        Op::Minimum => x.min(y),
        Op::Clamp => x.max(y).min(z),
        Op::Relu => x.le(0).select(x.like(0), x),
        Op::Lerp => lerp(x, y, z),
        Op::NanToNum => nan_to_num(x, y, z, w),

        Op::Exp => math::exp(x),
        Op::Expm1 => math::expm1(x),
        Op::Sqrt => x.sqrt(),
        Op::Rsqrt => 1.0 / x.sqrt(),
        Op::Tanh => math::tanh(x),
        Op::Sigmoid => math::sigmoid(x),
        Op::Silu => math::silu(x),

        Op::Cast | Op::Clone | Op::Pow => unreachable!("{op:?} is resolved before it gets here"),
    }
}

/// Exact at both ends: each half is measured from its nearer end.
fn lerp<'b>(start: Val<'b>, end: Val<'b>, weight: Val<'b>) -> Val<'b> {
    let is_near_start = weight.abs().lt(0.5);
    (end - start).fma(is_near_start.select(weight, weight - 1.0), is_near_start.select(start, end))
}

fn nan_to_num<'b>(x: Val<'b>, nan: Val<'b>, high: Val<'b>, low: Val<'b>) -> Val<'b> {
    let bounded_below = x.eq(f64::NEG_INFINITY).select(low, x);
    let bounded = x.eq(f64::INFINITY).select(high, bounded_below);
    x.is_nan().select(nan, bounded)
}
