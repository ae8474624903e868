//! Element types, and plain numbers.

use std::fmt;

/// The type of an array's elements.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    Bool,
    Int32,
    Int64,
    Float16,
    BFloat16,
    Float32,
    Float64,
}

/// A family of types. Each can stand for those before it.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Bool,
    Integer,
    Float,
}

impl DType {
    /// Every type, in the order of the enum.
    pub const ALL: [Self; 7] =
        [Self::Bool, Self::Int32, Self::Int64, Self::Float16, Self::BFloat16, Self::Float32, Self::Float64];

    /// The name that NumPy and PyTorch use.
    pub fn name(self) -> &'static str {
        ["bool", "int32", "int64", "float16", "bfloat16", "float32", "float64"][self as usize]
    }

    /// The size of an element in bytes.
    #[inline]
    pub fn size(self) -> usize {
        [1, 4, 8, 2, 2, 4, 8][self as usize]
    }

    /// The type's family.
    pub fn kind(self) -> Kind {
        match self {
            Self::Bool => Kind::Bool,
            Self::Int32 | Self::Int64 => Kind::Integer,
            _ => Kind::Float,
        }
    }

    /// The largest finite value of a float type.
    pub fn largest(self) -> f64 {
        match self {
            Self::Float16 => half::f16::MAX.into(),
            Self::BFloat16 => half::bf16::MAX.into(),
            Self::Float32 => f32::MAX.into(),
            _ => f64::MAX,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A number that is not an array. It takes the type of the arrays beside it, if that is of its kind or above.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Bool(bool),
    Int(i64),
    Float(f64),
}

impl Number {
    /// The number's family.
    pub fn kind(self) -> Kind {
        match self {
            Self::Bool(_) => Kind::Bool,
            Self::Int(_) => Kind::Integer,
            Self::Float(_) => Kind::Float,
        }
    }

    /// The nearest `f64`.
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Bool(value) => value.into(),
            Self::Int(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    /// The argument word that a kernel reads for a scalar of `dtype`, if the number fits. Half types are computed
    /// in float32, so theirs is a float32.
    #[inline]
    pub fn word(self, dtype: DType) -> Option<u64> {
        let whole = || match self {
            Self::Bool(value) => Some(value.into()),
            Self::Int(value) => Some(value),
            Self::Float(value) => (value.abs() < i64::MAX as f64).then_some(value as i64),
        };
        match dtype {
            DType::Bool => Some((self.to_f64() != 0.0).into()),
            DType::Int32 => i32::try_from(whole()?).ok().map(|value| (value as u32).into()),
            DType::Int64 => whole().map(|value| value as u64),
            DType::Float64 => Some(self.to_f64().to_bits()),
            _ => Some((self.to_f64() as f32).to_bits().into()),
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(value) => write!(f, "{value}"),
            Self::Int(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
        }
    }
}
