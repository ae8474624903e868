//! Conversions between element types, each rounded once.

use fuselane_graph::DType;
use fuselane_ir::{Scalar, Val};

use crate::element::{half, working_type};

/// `x` in the working type of `dtype`. For a half type, it is a float32 that rounds to the right half float.
pub fn cast(x: Val<'_>, dtype: DType) -> Val<'_> {
    let to = working_type(dtype);
    match x.scalar() {
        from if from == to => x,
        Scalar::Bool => from_bool(x, to),
        _ if to == Scalar::Bool => x.ne(0),
        Scalar::I64 if half(dtype).is_some() => round_to_odd(x.to_sticky_f64()),
        _ if half(dtype).is_some() => round_to_odd(x.convert(Scalar::F64)),
        from if from.is_float() && to.is_integer() => saturate(x, to),
        _ => x.convert(to),
    }
}

pub fn from_bool(mask: Val<'_>, to: Scalar) -> Val<'_> {
    mask.select(mask.number(1, to), 0)
}

/// An inexact result gets an odd last bit, so it cannot look like a tie to a second, coarser rounding.
fn round_to_odd(x: Val<'_>) -> Val<'_> {
    let nearest = x.convert(Scalar::F32);
    let back = nearest.convert(Scalar::F64);
    let truncated = nearest.bits() - from_bool(back.abs().gt(x.abs()), Scalar::I32);
    (truncated | from_bool(back.ne(x), Scalar::I32)).bitcast(Scalar::F32)
}

/// Truncates toward zero. Values beyond the range give its ends, and NaN gives 0.
fn saturate(x: Val<'_>, to: Scalar) -> Val<'_> {
    let lowest = i64::MIN >> (64 - to.bits());
    let in_range = x.abs().lt(-(lowest as f64)).select(x.convert(to), 0);
    let bounded_below = x.le(lowest).select(in_range.like(lowest), in_range);
    x.ge(-(lowest as f64)).select(in_range.like(!lowest), bounded_below)
}
