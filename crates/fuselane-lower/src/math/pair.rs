//! Floats that carry their rounding errors along.

use std::ops;

use fuselane_ir::{Operand, Val};

/// `value` is what plain arithmetic gives, infinities and signed zeros included, and `error` what it has lost.
#[derive(Clone, Copy)]
pub struct Pair<'b> {
    pub value: Val<'b>,
    /// `None` where nothing is lost, which spares the work.
    error: Option<Val<'b>>,
}

impl<'b> From<Val<'b>> for Pair<'b> {
    fn from(value: Val<'b>) -> Self {
        Self { value, error: None }
    }
}

impl<'b> Pair<'b> {
    pub fn new(value: Val<'b>, error: Val<'b>) -> Self {
        Self { value, error: Some(error) }
    }

    /// The sum of two floats, of which the first is 0 or the larger.
    pub fn ordered_sum(large: Val<'b>, small: Val<'b>) -> Self {
        let value = large + small;
        Self::new(value, small - (value - large))
    }

    /// `a * b + large`, where the product is the smaller term.
    pub fn fused(a: Val<'b>, b: Val<'b>, large: Val<'b>) -> Self {
        let value = a.fma(b, large);
        Self::new(value, a.fma(b, large - value))
    }

    pub fn like(self, number: f64) -> Self {
        self.value.like(number).into()
    }

    pub fn error(self) -> Val<'b> {
        self.error.unwrap_or_else(|| self.value.like(0.0))
    }

    /// With more error.
    pub fn plus(self, error: Val<'b>) -> Self {
        Self::new(self.value, self.error.map_or(error, |own| own + error))
    }

    /// With `factor` times the error of `source`.
    pub fn inherit(self, source: Self, factor: impl FnOnce() -> Val<'b>) -> Self {
        match (source.error, self.error) {
            (None, _) => self,
            (Some(error), None) => self.plus(error * factor()),
            (Some(error), Some(own)) => Self::new(self.value, error.fma(factor(), own)),
        }
    }

    /// The nearest float, for a finite pair.
    pub fn sum(self) -> Val<'b> {
        self.error.map_or(self.value, |error| self.value + error)
    }

    /// The nearest float. Zeros keep their sign and infinities their value, which adding the error would spoil.
    pub fn rounded(self) -> Val<'b> {
        let magnitude = self.error().abs();
        (magnitude.gt(0.0) & magnitude.lt(f64::INFINITY)).select(self.sum(), self.value)
    }

    /// The same number, with an error below the last place of its value.
    pub fn normalized(self) -> Self {
        let value = self.rounded();
        Self::new(value, (self.value - value) + self.error())
    }

    /// Applies an exact linear function.
    pub fn map(self, function: impl Fn(Val<'b>) -> Val<'b>) -> Self {
        Self { value: function(self.value), error: self.error.map(function) }
    }

    /// Times a power of two, or the negative of one.
    pub fn times(self, factor: impl Operand<'b> + Copy) -> Self {
        self.map(|part| part * factor)
    }

    pub fn select(mask: Val<'b>, on_true: Self, on_false: Self) -> Self {
        Self::new(mask.select(on_true.value, on_false.value), mask.select(on_true.error(), on_false.error()))
    }

    pub fn sqrt(self) -> Self {
        let root = self.value.sqrt();
        Self::new(root, self.plus((-root).fma(root, self.value)).error() * root.like(1.0).tame_div(root + root))
    }

    /// As [`Val::tame_div`]. Quotients with one divisor share its reciprocal.
    pub fn tame_div(self, divisor: Self) -> Self {
        let inverse = divisor.value.like(1.0).tame_div(divisor.value);
        let value = self.value * inverse;
        Self::new(value, self.remainder(divisor, value) * inverse)
    }

    fn remainder(self, divisor: Self, quotient: Val<'b>) -> Val<'b> {
        self.plus((-quotient).fma(divisor.value, self.value)).inherit(divisor, || -quotient).error()
    }
}

impl ops::Neg for Pair<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.map(|part| -part)
    }
}

impl ops::Add for Pair<'_> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let value = self.value + other.value;
        let share = value - self.value;
        let rounding = (self.value - (value - share)) + (other.value - share);
        [self.error, other.error].into_iter().flatten().fold(Self::new(value, rounding), Self::plus)
    }
}

impl ops::Sub for Pair<'_> {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self + -other
    }
}

impl ops::Mul for Pair<'_> {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        let value = self.value * other.value;
        Self::new(value, self.value.fma(other.value, -value))
            .inherit(self, || other.value)
            .inherit(other, || self.value)
    }
}

impl ops::Div for Pair<'_> {
    type Output = Self;

    fn div(self, other: Self) -> Self {
        let value = self.value / other.value;
        Self::new(value, self.remainder(other, value) / other.value)
    }
}
