//! Operations on floats.

use std::f64::consts::PI;

use fuselane_graph::Op;
use fuselane_ir::{Scalar, Val};

use super::compare;
use crate::math::*;

pub fn apply<'b>(op: Op, [x, y, z, w]: [Val<'b>; 4]) -> Val<'b> {
    use Op::*;
    let ignoring_nan = |pick: fn(Val<'b>, Val<'b>) -> Val<'b>| pick(x.is_nan().select(y, x), y.is_nan().select(x, y));
    let ramp = || (x + 3.0).max(0.0).min(6.0) * (1.0 / 6.0);
    match op {
        Add => x + y,
        Sub => x - y,
        Mul => x * y,
        Div => x / y,
        Fma => x.fma(y, z),
        Neg => -x,
        Abs => x.abs(),
        Reciprocal => 1.0 / x,
        PowerOf(exponent) => power(x, exponent),
        Pow => pow(x, y),
        FloorDivide => floor_divide(x, y),
        CeilDiv => -floor_divide(-x, y),
        TruncDivide => (x / y).trunc(),
        Remainder => remainder(x, y),
        Fmod => fmod(x, y),

        IsNan => x.is_nan(),
        IsInf => x.abs().eq(f64::INFINITY),
        IsFinite => x.abs().lt(f64::INFINITY),
        IsPosInf => x.eq(f64::INFINITY),
        IsNegInf => x.eq(f64::NEG_INFINITY),
        SignBit => has_sign(x),

        Maximum | ClampMin => x.max(y),
        Minimum | ClampMax => x.min(y),
        Fmax => ignoring_nan(Val::max),
        Fmin => ignoring_nan(Val::min),
        Clamp | Hardtanh => x.max(y).min(z),
        Lerp => lerp(x, y, z),
        NanToNum => nan_to_num(x, y, z, w),
        Sign => x.gt(0.0).select(x.like(1.0), x.lt(0.0).select(x.like(-1.0), 0.0)),
        CopySign => copysign(x, y),
        Floor => x.floor(),
        Ceil => x.ceil(),
        Trunc => x.trunc(),
        Round => x.round(),
        Frac => x - x.trunc(),
        Mantissa => frexp_whole(x)[0],
        Exponent => frexp_whole(x)[1].convert(Scalar::I32),
        Ldexp => ldexp(x, y.convert(x.scalar())),
        Hypot => hypot(x, y),
        Angle => x.is_nan().select(x, has_sign(x).select(x.like(PI), 0.0)),

        Exp => exp(x),
        Exp2 => exp2(x),
        Expm1 => expm1(x),
        Sqrt => x.sqrt(),
        Rsqrt => 1.0 / x.sqrt(),
        Log => log(x),
        Log2 => log2(x),
        Log10 => log10(x),
        Log1p => log1p(x),
        LogAddExp => logaddexp(x, y),
        Xlogy => (x.eq(0.0) & !y.is_nan()).select(x.like(0.0), x * log(y)),
        Logit => logit(x),
        Sin => sin_cos(x)[0],
        Cos => sin_cos(x)[1],
        Tan => tan(x),
        Asin => asin(x),
        Acos => acos(x),
        Atan => atan(x),
        Atan2 => atan2(x, y),
        Sinh => sinh_cosh(x)[0],
        Cosh => sinh_cosh(x)[1],
        Tanh => tanh(x),
        Erf => erf(x),
        Erfc => erfc(x),
        Ndtr => ndtr(x),
        Lgamma => lgamma(x),
        Digamma => digamma(x),
        Trigamma => trigamma(x),

        Relu => x.le(0).select(x.like(0), x),
        Sigmoid => sigmoid(x),
        Silu => silu(x),
        Gelu => gelu(x),
        GeluTanh => gelu_tanh(x),
        Softplus => softplus(x, y, z),
        Mish => mish(x),
        Elu => elu(x, y),
        LeakyRelu => x.gt(0.0).select(x, x * y),
        Hardswish => x.max(-3.0) * ramp(),
        Hardsigmoid => ramp(),
        LogSigmoid => logsigmoid(x),
        _ => compare(op, x, y).unwrap_or_else(|| unreachable!("typing refuses {op:?} of floats")),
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
