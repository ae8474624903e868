//! The placeholder that a fused closure computes with.

use std::marker::PhantomData;
use std::ops;

use fuselane_graph::{Number, Op};

use crate::Element;
use crate::tape::{ABSENT, Entry, Tape};

/// An array inside a fused closure. Its operators and methods record work instead of doing it.
///
/// Wherever an operand is `impl Into<Expr>`, a plain number will do. It takes the type of the array beside it, and
/// reaches the kernel as an argument, so another value compiles nothing.
#[derive(Clone, Copy, Debug)]
pub struct Expr {
    pub(crate) tape: u32,
    pub(crate) index: u32,
    /// It refers to a recording on the current thread.
    stays_on_thread: PhantomData<*const ()>,
}

/// What a fused closure returns: an [`Expr`], or an array or tuple of them.
pub trait Results {
    #[doc(hidden)]
    fn each(self, visit: impl FnMut(Expr));
}

impl Results for Expr {
    fn each(self, mut visit: impl FnMut(Expr)) {
        visit(self);
    }
}

impl<const N: usize> Results for [Expr; N] {
    fn each(self, visit: impl FnMut(Expr)) {
        self.into_iter().for_each(visit);
    }
}

macro_rules! tuple_results {
    ($($count:literal: $tuple:ty;)*) => {$(
        impl Results for $tuple {
            fn each(self, visit: impl FnMut(Expr)) {
                <[Expr; $count]>::from(self).each(visit);
            }
        }
    )*};
}

tuple_results! {
    2: (Expr, Expr);
    3: (Expr, Expr, Expr);
    4: (Expr, Expr, Expr, Expr);
}

fn apply(op: Op, operands: &[Expr]) -> Expr {
    Tape::append(|tape| {
        Entry::Apply(op, std::array::from_fn(|k| operands.get(k).map_or(ABSENT, |&expr| tape.index_of(expr))))
    })
}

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
    pub(crate) fn new(tape: u32, index: u32) -> Self {
        Self { tape, index, stays_on_thread: PhantomData }
    }

    methods! {
        /// The magnitude.
        abs() => Abs;
        /// `self * self`.
        square() => Square;
        /// `1 / self`.
        reciprocal() => Reciprocal;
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
        /// `on_true` where `self` is true, and `on_false` elsewhere: `where` in NumPy and PyTorch.
        select(on_true, on_false) => Where;
        /// The larger. NaN wins, and +0 is above -0.
        maximum(other) => Maximum;
        /// The smaller. NaN wins, and -0 is below +0.
        minimum(other) => Minimum;
        /// `self.maximum(min).minimum(max)`.
        clamp(min, max) => Clamp;
        /// `self + weight * (end - self)`, exact at both ends.
        lerp(end, weight) => Lerp;
        /// Replaces NaN with 0, and each infinity with the type's finite limit.
        nan_to_num() => NanToNum;
        /// Replaces NaN and the infinities with the given values.
        nan_to_num_with(nan, positive, negative) => NanToNum;
        /// `e` to this power.
        exp() => Exp;
        /// `exp(self) - 1`, accurate near 0.
        expm1() => Expm1;
        /// The square root.
        sqrt() => Sqrt;
        /// `1 / sqrt(self)`.
        rsqrt() => Rsqrt;
        /// The hyperbolic tangent.
        tanh() => Tanh;
        /// `1 / (1 + exp(-self))`.
        sigmoid() => Sigmoid;
        /// `self * sigmoid(self)`.
        silu() => Silu;
        /// 0 where `self` is not above 0, and `self` elsewhere.
        relu() => Relu;
    }

    /// To the power 0.5, -0.5, or a whole number from -32 to 32. Each exponent has its own kernel.
    #[must_use]
    pub fn pow(self, exponent: impl Into<f64>) -> Self {
        let exponent = exponent.into();
        Tape::append(|tape| Entry::Power(tape.index_of(self), exponent))
    }

    /// The same values as another type. A float becomes an integer by truncating and saturating; NaN gives 0.
    #[must_use]
    pub fn cast<T: Element>(self) -> Self {
        Tape::append(|tape| Entry::Cast(T::DTYPE, tape.index_of(self)))
    }
}

macro_rules! numbers {
    ($($ty:ty => $variant:ident),*) => {$(
        impl From<$ty> for Expr {
            fn from(number: $ty) -> Self {
                Tape::append(|tape| {
                    tape.constants.push(Number::$variant(number.into()));
                    Entry::Constant(tape.constants.len() as u32 - 1)
                })
            }
        }
    )*};
}

numbers!(bool => Bool, i32 => Int, i64 => Int, f32 => Float, f64 => Float);

macro_rules! operators {
    ($($trait:ident $method:ident $op:ident),*) => {$(
        impl<T: Into<Expr>> ops::$trait<T> for Expr {
            type Output = Self;
            fn $method(self, other: T) -> Self {
                apply(Op::$op, &[self, other.into()])
            }
        }
        // One type for each kind of literal, so that `(2.0 * x).exp()` needs no annotation.
        operators!(@number_first $trait $method f64 i32);
    )*};
    (@number_first $trait:ident $method:ident $($ty:ty)*) => {$(
        impl ops::$trait<Expr> for $ty {
            type Output = Expr;
            fn $method(self, other: Expr) -> Expr {
                ops::$trait::$method(Expr::from(self), other)
            }
        }
    )*};
}

operators!(
    Add add Add, Sub sub Sub, Mul mul Mul, Div div Div,
    BitAnd bitand BitwiseAnd, BitOr bitor BitwiseOr, BitXor bitxor BitwiseXor
);

impl ops::Neg for Expr {
    type Output = Self;
    fn neg(self) -> Self {
        apply(Op::Neg, &[self])
    }
}

impl ops::Not for Expr {
    type Output = Self;
    fn not(self) -> Self {
        apply(Op::BitwiseNot, &[self])
    }
}
