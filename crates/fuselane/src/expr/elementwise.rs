//! The elementwise methods of [`Expr`].

use fuselane_graph::Op;

use super::{Expr, apply};
use crate::Element;
use crate::tape::{Entry, Tape};

macro_rules! methods {
    ($($(#[$doc:meta])* $name:ident($($operand:ident),*) => $op:ident;)*) => {$(
        $(#[$doc])*
        #[must_use]
        pub fn $name(self, $($operand: impl Into<Expr>),*) -> Self {
            apply(Op::$op, &[self, $($operand.into()),*])
        }
    )*};
}

impl Expr {
    methods! {
        /// The magnitude.
        abs() => Abs;
        /// `self * self`.
        square() => Square;
        /// `1 / self`.
        reciprocal() => Reciprocal;
        /// `self * factor + addend`, rounded once.
        fma(factor, addend) => Fma;
        /// `self + value * a * b`.
        addcmul(a, b, value) => Addcmul;
        /// `self + value * a / b`.
        addcdiv(a, b, value) => Addcdiv;
        /// The quotient, rounded down. Integers divided by 0 give 0.
        floor_divide(divisor) => FloorDivide;
        /// The quotient, rounded toward zero.
        trunc_divide(divisor) => TruncDivide;
        /// The quotient, rounded up.
        ceil_div(divisor) => CeilDiv;
        /// The next multiple of `step`.
        align_up(step) => AlignUp;
        /// The exact remainder, with the sign of the divisor. The `%` operator is this too.
        remainder(divisor) => Remainder;
        /// The exact remainder, with the sign of the dividend, as Rust's own `%` has it.
        fmod(divisor) => Fmod;
        /// The same values, through which no gradient flows.
        detach() => Detach;
        /// `self == other`, as bools.
        eq(other) => Eq;
        /// `self != other`, as bools.
        ne(other) => Ne;
        /// `self < other`, as bools.
        lt(other) => Lt;
        /// `self <= other`, as bools.
        le(other) => Le;
        /// `self > other`, as bools.
        gt(other) => Gt;
        /// `self >= other`, as bools.
        ge(other) => Ge;
        /// Whether each element is NaN.
        isnan() => IsNan;
        /// Whether each element is infinite.
        isinf() => IsInf;
        /// Whether each element is neither NaN nor infinite.
        isfinite() => IsFinite;
        /// Whether each element is plus infinity.
        isposinf() => IsPosInf;
        /// Whether each element is minus infinity.
        isneginf() => IsNegInf;
        /// Whether the imaginary part is zero.
        isreal() => IsReal;
        /// Whether the sign bit is set.
        signbit() => SignBit;
        /// Whether both are not zero.
        logical_and(other) => LogicalAnd;
        /// Whether either is not zero.
        logical_or(other) => LogicalOr;
        /// Whether exactly one is not zero.
        logical_xor(other) => LogicalXor;
        /// Whether each element is zero.
        logical_not() => LogicalNot;
        /// `on_true` where `self` is true, and `on_false` elsewhere: `where` in NumPy and PyTorch.
        select(on_true, on_false) => Where;
        /// The larger. NaN wins, and +0 is above -0.
        maximum(other) => Maximum;
        /// The smaller. NaN wins, and -0 is below +0.
        minimum(other) => Minimum;
        /// The larger, ignoring NaN.
        fmax(other) => Fmax;
        /// The smaller, ignoring NaN.
        fmin(other) => Fmin;
        /// `self.maximum(min).minimum(max)`.
        clamp(min, max) => Clamp;
        /// As `maximum`, but a tie gives `self` the whole gradient.
        clamp_min(min) => ClampMin;
        /// As `minimum`, but a tie gives `self` the whole gradient.
        clamp_max(max) => ClampMax;
        /// `self + weight * (end - self)`, exact at both ends.
        lerp(end, weight) => Lerp;
        /// Replaces NaN with 0, and each infinity with the type's finite limit.
        nan_to_num() => NanToNum;
        /// Replaces NaN and the infinities with the given values.
        nan_to_num_with(nan, positive, negative) => NanToNum;
        /// -1, 0 or 1; NaN gives 0.
        sign() => Sign;
        /// As `sign`, and `self / self.abs()` for complex numbers.
        sgn() => Sgn;
        /// The magnitude of `self` with the sign bit of `sign`.
        copysign(sign) => CopySign;
        /// The whole number below.
        floor() => Floor;
        /// The whole number above.
        ceil() => Ceil;
        /// The whole number toward zero.
        trunc() => Trunc;
        /// The nearest whole number; a tie goes to the even one.
        round() => Round;
        /// `self - self.trunc()`.
        frac() => Frac;
        /// `self * 2^exponent`.
        ldexp(exponent) => Ldexp;
        /// `sqrt(self^2 + other^2)`, without overflow on the way.
        hypot(other) => Hypot;
        /// `e` to this power.
        exp() => Exp;
        /// 2 to this power.
        exp2() => Exp2;
        /// `exp(self) - 1`, accurate near 0.
        expm1() => Expm1;
        /// The square root.
        sqrt() => Sqrt;
        /// `1 / sqrt(self)`.
        rsqrt() => Rsqrt;
        /// The natural logarithm.
        log() => Log;
        /// The logarithm to base 2.
        log2() => Log2;
        /// The logarithm to base 10.
        log10() => Log10;
        /// `log(1 + self)`, accurate near 0.
        log1p() => Log1p;
        /// `log(exp(self) + exp(other))`, without overflow on the way.
        logaddexp(other) => LogAddExp;
        /// `self * log(other)`, and 0 where `self` is.
        xlogy(other) => Xlogy;
        /// `log(self / (1 - self))`.
        logit() => Logit;
        /// The sine.
        sin() => Sin;
        /// The cosine.
        cos() => Cos;
        /// The tangent.
        tan() => Tan;
        /// The inverse sine.
        asin() => Asin;
        /// The inverse cosine.
        acos() => Acos;
        /// The inverse tangent.
        atan() => Atan;
        /// The angle of the point `(x, self)`.
        atan2(x) => Atan2;
        /// The hyperbolic sine.
        sinh() => Sinh;
        /// The hyperbolic cosine.
        cosh() => Cosh;
        /// The hyperbolic tangent.
        tanh() => Tanh;
        /// Degrees as radians.
        deg2rad() => Deg2Rad;
        /// Radians as degrees.
        rad2deg() => Rad2Deg;
        /// The error function.
        erf() => Erf;
        /// `1 - erf(self)`, accurate where that is small.
        erfc() => Erfc;
        /// The standard normal distribution function.
        ndtr() => Ndtr;
        /// The logarithm of the gamma function's magnitude.
        lgamma() => Lgamma;
        /// 0 where `self` is not above 0, and `self` elsewhere.
        relu() => Relu;
        /// `value` where `self` is not above `limit`, and `self` elsewhere.
        threshold(limit, value) => Threshold;
        /// `1 / (1 + exp(-self))`.
        sigmoid() => Sigmoid;
        /// `self * sigmoid(self)`.
        silu() => Silu;
        /// `self * ndtr(self)`.
        gelu() => Gelu;
        /// The approximation of `gelu` by a hyperbolic tangent.
        gelu_tanh() => GeluTanh;
        /// `log(1 + exp(beta * self)) / beta`, and `self` where `beta * self` is above `threshold`.
        softplus(beta, threshold) => Softplus;
        /// `self * tanh(softplus(self))`.
        mish() => Mish;
        /// `self` where that is positive, and `alpha * expm1(self)` elsewhere.
        elu(alpha) => Elu;
        /// `self` where that is positive, and `slope * self` elsewhere.
        leaky_relu(slope) => LeakyRelu;
        /// As `clamp`, with no gradient at the bounds.
        hardtanh(min, max) => Hardtanh;
        /// `self * hardsigmoid(self)`.
        hardswish() => Hardswish;
        /// `clamp(self + 3, 0, 6) / 6`.
        hardsigmoid() => Hardsigmoid;
        /// `log(sigmoid(self))`.
        logsigmoid() => LogSigmoid;
        /// The real part.
        real() => Real;
        /// The imaginary part.
        imag() => Imag;
        /// The complex conjugate.
        conj() => Conj;
        /// The angle in the complex plane.
        angle() => Angle;
        /// The complex number with `self` as its real part.
        complex(imaginary) => Complex;
        /// The complex number with `self` as its magnitude.
        polar(angle) => Polar;
    }

    /// To any power. An exponent that is written as 0.5, -0.5 or a whole number up to 32 has a faster kernel of its
    /// own. Integers wrap, and to a negative power give 0, except for the bases 1 and -1.
    #[must_use]
    pub fn pow(self, exponent: impl Into<Expr>) -> Self {
        let exponent = exponent.into();
        Tape::append(|tape| {
            let (base, exponent) = (tape.index_of(self), tape.index_of(exponent));
            match tape.constant(exponent).filter(|&number| Op::power(number).is_some()) {
                Some(number) => Entry::Power(base, number.to_f64()),
                None => Entry::Apply(Op::Pow, [base, exponent, 0, 0]),
            }
        })
    }

    /// A mantissa of magnitude from 0.5 up to 1, and an `i32` exponent. Zeros, infinities and NaN give themselves and 0.
    #[must_use]
    pub fn frexp(self) -> (Self, Self) {
        (apply(Op::Mantissa, &[self]), apply(Op::Exponent, &[self]))
    }

    /// The polynomial with these coefficients, highest degree first.
    #[must_use]
    pub fn polyval(self, coefficients: impl IntoIterator<Item = impl Into<Expr>>) -> Self {
        coefficients.into_iter().fold(self.full_like(0), |sum, coefficient| sum * self + coefficient)
    }

    /// `value` where `mask` is true, and `self` elsewhere.
    #[must_use]
    pub fn masked_fill(self, mask: Self, value: impl Into<Expr>) -> Self {
        mask.select(self.full_like(value), self)
    }

    /// The same values as another type. A float becomes an integer by truncating and saturating; NaN gives 0.
    #[must_use]
    pub fn cast<T: Element>(self) -> Self {
        Tape::append(|tape| Entry::Cast(T::DTYPE, tape.index_of(self)))
    }

    /// The same bits as another type of the same size.
    #[must_use]
    pub fn bitcast<T: Element>(self) -> Self {
        Tape::append(|tape| Entry::Bitcast(T::DTYPE, tape.index_of(self)))
    }

    /// `self`. The kernel prints `name`, and each element's position and value, to standard output.
    pub fn debug_print(self, name: &str) -> Self {
        Tape::append(|tape| Entry::Print(name.into(), tape.index_of(self)))
    }

    /// The cycle counter as `i64`, read after each element is computed and earlier memory operations have finished.
    #[must_use]
    pub fn clock(self) -> Self {
        Tape::append(|tape| Entry::Clock(tape.index_of(self)))
    }
}
