//! The methods of [`Expr`] that make arrays which are never stored.

use fuselane_graph::Distribution;

use super::Expr;
use crate::Element;
use crate::tape::{Entry, Tape};

impl Expr {
    /// `start + step * i` for each `i` below `count`, computed in `f64` or `i64` and rounded once.
    pub fn arange<T: Element>(start: impl Into<Expr>, step: impl Into<Expr>, count: usize) -> Self {
        let operands = [start.into(), step.into()];
        Tape::append(|tape| Entry::Arange(T::DTYPE, count, operands.map(|operand| tape.index_of(operand))))
    }

    /// `value` in the shape and type of `self`.
    #[must_use]
    pub fn full_like(self, value: impl Into<Expr>) -> Self {
        let operands = [self, value.into()];
        Tape::append(|tape| Entry::Fill(operands.map(|operand| tape.index_of(operand))))
    }

    fn random(self, distribution: Distribution, seed: Self) -> Self {
        Tape::append(|tape| Entry::Random(distribution, [self, seed].map(|operand| tape.index_of(operand))))
    }

    /// Random numbers from 0 up to 1, in the shape and type of `self`. They depend only on the integer `seed`, the
    /// place of this call in the closure, and each element's position.
    #[must_use]
    pub fn rand_like(self, seed: impl Into<Expr>) -> Self {
        self.random(Distribution::Uniform, seed.into())
    }

    /// As [`rand_like`](Self::rand_like), from the standard normal distribution.
    #[must_use]
    pub fn randn_like(self, seed: impl Into<Expr>) -> Self {
        self.random(Distribution::Normal, seed.into())
    }

    /// Zeroes each element with probability `rate`, and divides the others by `1 - rate`.
    #[must_use]
    pub fn dropout(self, rate: impl Into<Expr>, seed: impl Into<Expr>) -> Self {
        let operands = [self, rate.into(), self.cast::<f32>().rand_like(seed)];
        Tape::append(|tape| Entry::Dropout(operands.map(|operand| tape.index_of(operand))))
    }
}
