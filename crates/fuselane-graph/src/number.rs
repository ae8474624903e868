//! Numbers that are not arrays.

use std::fmt;

use crate::{DType, Kind};

/// A plain number. It takes the type of the arrays beside it, if that is of its kind or above.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Bool(bool),
    Int(i64),
    UInt(u64),
    Float(f64),
    Complex(f64, f64),
}

impl Number {
    /// The number's family.
    pub fn kind(self) -> Kind {
        match self {
            Self::Bool(_) => Kind::Bool,
            Self::Int(_) | Self::UInt(_) => Kind::Integer,
            Self::Float(_) => Kind::Float,
            Self::Complex(..) => Kind::Complex,
        }
    }

    /// The `f64` nearest to the real part.
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Bool(value) => value.into(),
            Self::Int(value) => value as f64,
            Self::UInt(value) => value as f64,
            Self::Float(value) | Self::Complex(value, _) => value,
        }
    }

    /// The imaginary part.
    pub fn imaginary(self) -> Self {
        Self::Float(if let Self::Complex(_, part) = self { part } else { 0.0 })
    }

    /// The real part, without its fraction. NaN has none.
    #[inline]
    pub fn whole(self) -> Option<i128> {
        match self {
            Self::Bool(value) => Some(value.into()),
            Self::Int(value) => Some(value.into()),
            Self::UInt(value) => Some(value.into()),
            Self::Float(value) | Self::Complex(value, _) => (!value.is_nan()).then_some(value as i128),
        }
    }

    /// The argument word that a kernel reads for a scalar of the real type `dtype`, if the number fits. Half types
    /// are computed in float32, so theirs is a float32.
    #[inline]
    pub fn word(self, dtype: DType) -> Option<u64> {
        match dtype.kind() {
            Kind::Bool => Some((self.to_f64() != 0.0 || self.imaginary().to_f64() != 0.0).into()),
            Kind::Integer => {
                let (lowest, highest) = dtype.limits();
                let whole = self.whole().filter(|whole| (lowest..=highest).contains(whole))?;
                Some(if dtype.size() == 8 { whole as u64 } else { (whole as u32).into() })
            }
            _ if dtype == DType::Float64 => Some(self.to_f64().to_bits()),
            _ => Some((self.to_f64() as f32).to_bits().into()),
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(value) => write!(f, "{value}"),
            Self::Int(value) => write!(f, "{value}"),
            Self::UInt(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Complex(real, imaginary) => write!(f, "{real:?}{imaginary:+?}j"),
        }
    }
}
