//! The types of values in registers and in memory.

/// What one lane holds.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scalar {
    Bool,
    I32,
    I64,
    F32,
    F64,
}

impl Scalar {
    /// Whether this is `F32` or `F64`.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64)
    }

    /// Whether this is `I32` or `I64`.
    pub fn is_integer(self) -> bool {
        matches!(self, Self::I32 | Self::I64)
    }

    /// The number of bits that carry the value.
    pub fn bits(self) -> u32 {
        match self {
            Self::Bool => 1,
            Self::I32 | Self::F32 => 32,
            Self::I64 | Self::F64 => 64,
        }
    }

    /// The integer type of the same width.
    pub fn integer(self) -> Self {
        if self.bits() == 64 { Self::I64 } else { Self::I32 }
    }

    /// The stored bits of a float's significand.
    pub fn fraction_bits(self) -> i64 {
        if self == Self::F64 { 52 } else { 23 }
    }

    /// The exponent field of the float 1.
    pub fn exponent_bias(self) -> i64 {
        if self == Self::F64 { 1023 } else { 127 }
    }

    /// The float whose last place is worth 1. Adding it rounds a small number to an integer, and leaves that
    /// integer in the low bits of the sum.
    pub fn rounding_shift(self) -> f64 {
        (3_i64 << (self.fraction_bits() - 1)) as f64
    }
}

/// A scalar type and a lane count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    /// What each lane holds.
    pub scalar: Scalar,
    /// How many lanes there are; 1 for a uniform value.
    pub lanes: u16,
}

impl Type {
    /// The type with one lane.
    pub fn uniform(scalar: Scalar) -> Self {
        Self { scalar, lanes: 1 }
    }

    /// The same number of lanes of another scalar type.
    pub fn with(self, scalar: Scalar) -> Self {
        Self { scalar, ..self }
    }
}

/// One element in memory. The narrow ones are zero-extended to `I32` by a load and cut by a store.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cell {
    U8,
    U16,
    I32,
    I64,
    F32,
    F64,
}

impl Cell {
    /// The cell that holds a number of this type.
    pub fn of(scalar: Scalar) -> Self {
        [Self::U8, Self::I32, Self::I64, Self::F32, Self::F64][scalar as usize]
    }

    /// The size in bytes.
    pub fn size(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::U16 => 2,
            Self::I32 | Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }

    /// The type that a load gives.
    pub fn scalar(self) -> Scalar {
        match self {
            Self::U8 | Self::U16 | Self::I32 => Scalar::I32,
            Self::I64 => Scalar::I64,
            Self::F32 => Scalar::F32,
            Self::F64 => Scalar::F64,
        }
    }
}

/// A 16-bit float format. Its values are held as bits in an `I32`.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Half {
    F16,
    BF16,
}
