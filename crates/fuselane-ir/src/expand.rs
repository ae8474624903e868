//! What to write in place of an operation that an instruction set lacks. Each expansion has the same bits.

use crate::lanewise::{gather, load_lanes, needs_gather, needs_lane_loop};
use crate::{Access, Binary, Builder, Cell, Half, Op, Pattern, Scalar, Space, Type, Unary, Val};

/// The optional operations that an instruction set has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Features {
    /// [`Binary::Scale`].
    pub scale: bool,
    /// [`Binary::Min`] and [`Binary::Max`] of `F32`. Those of `F64` are always expanded.
    pub f32_min_max: bool,
    /// [`Op::Narrow`] to bfloat16.
    pub narrow_bf16: bool,
    /// `Abs`, `Min`, `Max`, signed shifts and conversion to and from floats, on lanes of `I64`.
    pub wide_integers: bool,
    /// [`Binary::MulHigh`] of `I64`.
    pub wide_products: bool,
    /// [`Op::SwapWorkers`], [`Op::Peers`], increments and warp barriers. The interpreter, whose workers take turns,
    /// lacks them.
    pub teamwork: bool,
    /// Masked access to cells of one or two bytes.
    pub narrow_masks: bool,
    /// [`Pattern::Offsets`] of many lanes.
    pub gathers: bool,
    /// [`Op::Alternate`] and [`Op::Interleave`] cost nothing.
    pub free_shuffles: bool,
    /// A branch for all lanes takes no more code than one for a single lane.
    pub wide_branches: bool,
    /// [`Binary::Div`] of `F32` needs no branch for each lane.
    pub quick_division: bool,
}

impl Features {
    /// Expands nothing.
    pub const ALL: Self = Self {
        scale: true,
        f32_min_max: true,
        narrow_bf16: true,
        wide_integers: true,
        wide_products: true,
        teamwork: true,
        narrow_masks: true,
        gathers: true,
        free_shuffles: true,
        wide_branches: true,
        quick_division: true,
    };
}

/// The value of `op` in simpler operations, if `features` lacks it.
pub(crate) fn define(builder: &Builder, features: Features, op: Op, ty: Type) -> Option<Val<'_>> {
    if features == Features::ALL {
        return None;
    }
    let val = |value| builder.val(value);
    let lacks_wide = !features.wide_integers && ty.lanes > 1;
    let lacks_min_max = ty.scalar == Scalar::F64 || (ty.scalar == Scalar::F32 && !features.f32_min_max);
    Some(match op {
        Op::Binary(Binary::Scale, x, exponent) if !features.scale => scale(val(x), val(exponent)),
        Op::Binary(op @ (Binary::Min | Binary::Max), a, b) if lacks_min_max => extreme(op, val(a), val(b)),
        Op::Binary(Binary::Div, a, b) if !features.quick_division && ty.scalar == Scalar::F32 && !val(a).is_even() => {
            quotient(val(a), val(b))
        }
        Op::Narrow(Half::BF16, x) if !features.narrow_bf16 => narrow_bf16(val(x)),
        Op::Load(access) if needs_gather(features, access, ty.lanes) => gather(access.map(val), ty.lanes),
        Op::Interleave(a, b) if !features.free_shuffles => whole(val(a), val(b), 4)?,
        Op::Peers(_, x) if !features.teamwork => peers(val(x)),
        Op::Load(access) if needs_lane_loop(features, access, ty.lanes) => load_lanes(access.map(val), ty.lanes),
        Op::Binary(Binary::MulHigh, a, b) if ty.scalar == Scalar::I64 && !features.wide_products => {
            mul_high(val(a), val(b))
        }
        Op::SwapWorkers(distance, x) if !features.teamwork => swap_workers(val(x), distance),
        Op::Convert(x) if lacks_wide => match (val(x).scalar(), ty.scalar) {
            (Scalar::I64, Scalar::F64) => i64_to_f64(val(x)),
            (Scalar::I64, Scalar::F32) => val(x).to_sticky_f64().convert(Scalar::F32),
            (Scalar::F32 | Scalar::F64, Scalar::I64) => f64_to_i64(val(x).convert(Scalar::F64)),
            _ => return None,
        },
        _ if !(lacks_wide && ty.scalar == Scalar::I64) => return None,
        Op::Unary(Unary::Abs, x) => val(x).lt(0).select(-val(x), val(x)),
        Op::Binary(Binary::ShiftRightSigned, x, amount) => {
            let sign = -(val(x) >> 63);
            ((val(x) ^ sign) >> val(amount)) ^ sign
        }
        Op::Binary(Binary::Min, a, b) => val(a).lt(val(b)).select(val(a), val(b)),
        Op::Binary(Binary::Max, a, b) => val(a).lt(val(b)).select(val(b), val(a)),
        _ => return None,
    })
}

/// The lanes of `even` and `odd` in turn, if the same work gives each from those lanes of other values, as it does the
/// parts of a complex sum. That work is then done on the whole values.
fn whole<'b>(even: Val<'b>, odd: Val<'b>, depth: usize) -> Option<Val<'b>> {
    let (builder, ty) = (even.builder, Type { lanes: 2 * even.lanes(), ..even.ty });
    let of = |a, b| whole(builder.val(a), builder.val(b), depth.checked_sub(1)?).map(|both| both.value);
    let op = match (builder.definition(even.value)?, builder.definition(odd.value)?) {
        (Op::Alternate(0, a), Op::Alternate(1, b)) if a == b => return Some(builder.val(a)),
        (op @ (Op::Constant(_) | Op::Argument(_)), other) if op == other => op,
        (Op::Unary(op, a), Op::Unary(other, b)) if op == other => Op::Unary(op, of(a, b)?),
        (Op::Binary(op, a, c), Op::Binary(other, b, d)) if op == other => Op::Binary(op, of(a, b)?, of(c, d)?),
        _ => return None,
    };
    Some(builder.define(op, ty))
}

/// Multiplies by each half of the power in turn: only the second product can round.
fn scale<'b>(x: Val<'b>, exponent: Val<'b>) -> Val<'b> {
    let float = x.scalar();
    let biased_twice = (exponent + (float.rounding_shift() + 2.0 * float.exponent_bias() as f64)).bits();
    let first = (biased_twice >> 1) << float.fraction_bits();
    let second = (biased_twice << float.fraction_bits()) - first;
    x * first.bitcast(float) * second.bitcast(float)
}

/// One branch serves all lanes, and zeros do not take it. A tiny divisor and an overflow give NaN.
fn quotient<'b>(x: Val<'b>, divisor: Val<'b>) -> Val<'b> {
    let tame = (x.tame_div(divisor.abs()).bits() ^ (divisor.bits() & i64::from(i32::MIN))).bitcast(Scalar::F32);
    let may_underflow = x.is_tiny(2_f64.powi(-80)).any() | divisor.abs().gt(2_f64.powi(44)).any();
    let exact = || x.builder.define_as_it_is(Op::Binary(Binary::Div, x.value, divisor.value), x.ty);
    x.builder.region(may_underflow | tame.is_nan().any(), false, &[tame], |_| (None, vec![exact()]))[0]
}

/// `Lesser` and `Greater` give their second operand for NaN and for a tie, so they are asked both ways.
fn extreme<'b>(op: Binary, a: Val<'b>, b: Val<'b>) -> Val<'b> {
    let pick = if op == Binary::Min { Binary::Lesser } else { Binary::Greater };
    let is_ordinary_constant = |x: Val<'b>| {
        let number = x.builder.constant_bits(x.value).map(|bits| match x.scalar() {
            Scalar::F32 => f32::from_bits(bits as u32).into(),
            _ => f64::from_bits(bits),
        });
        // A zero will do if it loses a tie.
        number.is_some_and(|number| {
            number.abs() > 0.0 || (number == 0.0 && number.is_sign_negative() == (op == Binary::Max))
        })
    };
    if is_ordinary_constant(b) {
        return b.binary(pick, a);
    }
    let (one, other) = (a.binary(pick, b).bits(), b.binary(pick, a).bits());
    // An `or` keeps a NaN and a zero's minus sign. A maximum then takes the sign back where the two differ.
    let either = one | other;
    let sign = (-a.like(0.0)).bits();
    (if op == Binary::Min { either } else { either ^ ((one ^ other) & sign) }).bitcast(a.scalar())
}

/// Long multiplication, in digits of 32 bits.
fn mul_high<'b>(a: Val<'b>, b: Val<'b>) -> Val<'b> {
    let digits = |x: Val<'b>| (x >> 32, x & 0xffff_ffff);
    let ((a_high, a_low), (b_high, b_low)) = (digits(a), digits(b));
    let (carry, middle) = digits(a_high * b_low + ((a_low * b_low) >> 32));
    a_high * b_high + carry + ((a_low * b_high + middle) >> 32)
}

/// Shows each worker's `x` to the others while `read` runs, which gets the function that reads a worker's.
fn exchange<'b>(x: Val<'b>, read: impl FnOnce(&dyn Fn(Val<'b>) -> Val<'b>) -> Val<'b>) -> Val<'b> {
    const MOST_WORKERS: usize = 1024;
    let (builder, cell) = (x.builder, Cell::of(x.scalar()));
    let mailbox = |worker: Val<'b>| Access {
        space: Space::Shared,
        pattern: Pattern::Indexed,
        ..Access::consecutive(cell, builder.scratch(8 * MOST_WORKERS), worker)
    };
    builder.store(mailbox(builder.worker()), x);
    builder.barrier();
    let received = read(&|worker| builder.load(mailbox(worker), worker.lanes()));
    builder.barrier();
    received
}

fn swap_workers(x: Val<'_>, distance: u16) -> Val<'_> {
    exchange(x, |of| of(x.builder.worker() ^ i64::from(distance)))
}

fn peers(x: Val<'_>) -> Val<'_> {
    exchange(x, |of| {
        let lane = x.builder.iota(32);
        let bits = of((x.builder.worker() & !31) + lane).eq(x).select(lane.like(1) << lane, 0);
        (0..5).fold(bits, |bits, _| bits.alternate(0) | bits.alternate(1))
    })
}

fn narrow_bf16(x: Val<'_>) -> Val<'_> {
    let bits = x.bits();
    let rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    x.is_nan().select(bits.like(0x7fc0), rounded)
}

/// Both 32-bit halves convert exactly, so their sum is the only rounding.
fn i64_to_f64(x: Val<'_>) -> Val<'_> {
    const TWO_52: f64 = (1_i64 << 52) as f64;
    let high = (x >> 32).convert(Scalar::I32).convert(Scalar::F64);
    let low = ((x & 0xffff_ffff) | TWO_52.to_bits() as i64).bitcast(Scalar::F64) - TWO_52;
    high.fma((1_i64 << 32) as f64, low)
}

/// Puts the significand at the top of the word and shifts it down by the exponent.
fn f64_to_i64(x: Val<'_>) -> Val<'_> {
    let bits = x.bits();
    let shift = bits.like(1023 + 63) - ((bits >> 52) & 0x7ff);
    let magnitude = x.abs().lt(1.0).select(bits.like(0), ((bits << 11) | i64::MIN) >> (shift & 63));
    x.lt(0.0).select(-magnitude, magnitude)
}
