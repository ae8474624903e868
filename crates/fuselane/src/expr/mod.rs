//! The placeholder that a fused closure computes with.

mod elementwise;
mod generate;
mod index;
mod rearrange;
mod reduce;

use std::marker::PhantomData;
use std::ops;

use fuselane_graph::{Number, Op};

pub use index::{By, Reduce};
pub use reduce::{Dims, Keep};

use crate::Scalar;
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

impl Expr {
    pub(crate) fn new(tape: u32, index: u32) -> Self {
        Self { tape, index, stays_on_thread: PhantomData }
    }

    fn constant(number: Number) -> Self {
        Tape::append(|tape| {
            tape.constants.push(number);
            Entry::Constant(tape.constants.len() as u32 - 1)
        })
    }
}

impl<T: Scalar> From<T> for Expr {
    fn from(number: T) -> Self {
        Self::constant(number.number())
    }
}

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
    Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Remainder, Shl shl ShiftLeft, Shr shr ShiftRight,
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
