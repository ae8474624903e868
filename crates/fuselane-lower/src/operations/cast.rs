//! Conversions between element types, each rounded once.

use fuselane_graph::{DType, Kind};
use fuselane_ir::{Scalar, Val};

use crate::element::{Element, Stored, cell, half, working_type};

/// `x` is exact. A complex number gives a real type its real part, and a bool whether either part is not zero.
pub fn cast(x: Element<'_>, dtype: DType) -> Element<'_> {
    let [real, imaginary] = x.parts();
    if x.dtype.kind() == Kind::Complex && dtype == DType::Bool {
        return Element::new(dtype, real.ne(0.0) | imaginary.ne(0.0));
    }
    let part = |value| convert(value, x.dtype.part(), dtype.part());
    let imaginary = if x.dtype.kind() == Kind::Complex { part(imaginary) } else { real.number(0, working_type(dtype)) };
    let result = Element::from_parts(dtype, [part(real), imaginary]);
    if dtype.is_inexact() { result.exact() } else { result }
}

/// For a half type, the result is a float32 that rounds to the right half float.
fn convert(x: Val<'_>, from: DType, dtype: DType) -> Val<'_> {
    let to = working_type(dtype);
    match (from.kind(), dtype.kind()) {
        (Kind::Bool, Kind::Bool) => x,
        (Kind::Bool, _) => from_bool(x, to),
        (_, Kind::Bool) => x.ne(0),
        (Kind::Integer, Kind::Integer) if from == DType::UInt32 && to == Scalar::I64 => x.convert(to) & 0xffff_ffff,
        (Kind::Integer, Kind::Float) if half(dtype).is_none() || from.size() < 4 => integer_to_float(x, from, to),
        (Kind::Integer, Kind::Float) if from.size() == 4 => round_to_odd(integer_to_float(x, from, Scalar::F64)),
        (Kind::Integer, Kind::Float) => round_to_odd(within_sign(x, from, Val::to_sticky_f64)),
        (Kind::Float, Kind::Integer) if dtype.is_unsigned() && dtype.size() >= 4 => saturate_unsigned(x, to),
        (Kind::Float, Kind::Integer) => saturate(x, to),
        _ if from == DType::Float64 && half(dtype).is_some() => round_to_odd(x),
        _ => x.convert(to),
    }
}

pub fn from_bool(mask: Val<'_>, to: Scalar) -> Val<'_> {
    mask.select(mask.number(1, to), 0)
}

pub fn integer_to_float(x: Val<'_>, from: DType, to: Scalar) -> Val<'_> {
    if from == DType::UInt32 && to == Scalar::F64 {
        return (x ^ i64::from(i32::MIN)).convert(to) - f64::from(i32::MIN);
    }
    within_sign(x, from, |x| x.convert(to))
}

/// Applies a signed conversion. An unsigned number with its top bit set is halved, and its last bit kept for rounding.
fn within_sign<'b>(x: Val<'b>, from: DType, to_float: impl Fn(Val<'b>) -> Val<'b>) -> Val<'b> {
    if !from.is_unsigned() || from.size() < 4 {
        return to_float(x);
    }
    let float = to_float(x.lt(0).select((x >> 1) | (x & 1), x));
    x.lt(0).select(float + float, float)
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
    let end = || x.gt(0.0).select(x.number(!lowest, to), x.lt(0.0).select(x.number(lowest, to), 0));
    (!x.abs().lt(-(lowest as f64))).rarely(end, x.convert(to))
}

fn saturate_unsigned(x: Val<'_>, to: Scalar) -> Val<'_> {
    let top = i64::MIN >> (64 - to.bits());
    let has_top = x.ge(-(top as f64));
    let rest = saturate(has_top.select(x + top, x), to).max(0);
    has_top.select(rest | top, rest)
}

/// The same bytes in memory, as another type.
pub fn bitcast<'b>(x: Element<'b>, dtype: DType) -> Element<'b> {
    let (Stored { first, second }, part_bits) = (x.to_stored(), 4 * dtype.size() as i64);
    let (word, low_bits) = (if dtype.size() == 8 { Scalar::I64 } else { Scalar::I32 }, (1 << part_bits) - 1);
    let bits = match second {
        Some(second) => (first.bits().convert(word) & low_bits) | (second.bits().convert(word) << part_bits),
        // Narrow values may hold anything above their own bits.
        None if dtype.size() < 4 => first & ((1 << (2 * part_bits)) - 1),
        None => first.bits(),
    };
    let part = |bits: Val<'b>| bits.convert(cell(dtype).scalar().integer()).bitcast(cell(dtype).scalar());
    Element::from_stored(
        dtype,
        match dtype.kind() {
            Kind::Complex => Stored { first: part(bits & low_bits), second: Some(part(bits >> part_bits)) },
            _ => part(bits).into(),
        },
    )
}
