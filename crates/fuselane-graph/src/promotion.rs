//! The common type of several operands, by PyTorch's rules or NumPy's.

use crate::{DType, Kind};

/// Whose conventions an expression follows, for result types and result layouts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dialect {
    /// PyTorch's.
    Torch {
        /// The type that integers take when they must become floats.
        default_float: DType,
    },
    /// NumPy 2's.
    NumPy,
}

impl Default for Dialect {
    fn default() -> Self {
        Self::Torch { default_float: DType::Float32 }
    }
}

/// What an operand brings to a promotion.
#[derive(Clone, Copy)]
pub(crate) enum Contribution {
    Array(DType),
    ZeroDim(DType),
    Number(Kind),
}

impl Dialect {
    fn default_of(self, kind: Kind) -> DType {
        match (kind, self) {
            (Kind::Bool, _) => DType::Bool,
            (Kind::Integer, _) => DType::Int64,
            (Kind::Float, Self::Torch { default_float }) => default_float,
            (Kind::Float, Self::NumPy) => DType::Float64,
        }
    }

    fn promote_pair(self, a: DType, b: DType) -> DType {
        let (low, high) = if (a.kind(), a.size()) <= (b.kind(), b.size()) { (a, b) } else { (b, a) };
        match (low.kind(), high.kind()) {
            (Kind::Float, _) if low != high && high.size() == 2 => DType::Float32,
            (Kind::Integer, Kind::Float) if self == Self::NumPy => DType::Float64,
            _ => high,
        }
    }

    /// Operands fall into tiers, and a lower tier counts only if it is of a higher kind.
    pub(crate) fn promote(self, operands: impl Iterator<Item = Contribution>) -> DType {
        let mut tiers: [Option<DType>; 3] = [None; 3];
        for operand in operands {
            let (tier, dtype) = match operand {
                Contribution::ZeroDim(dtype) if self != Self::NumPy => (1, dtype),
                Contribution::Array(dtype) | Contribution::ZeroDim(dtype) => (0, dtype),
                Contribution::Number(kind) => (2, self.default_of(kind)),
            };
            tiers[tier] = Some(tiers[tier].map_or(dtype, |common| self.promote_pair(common, dtype)));
        }
        let outranks = |upper: DType, lower: DType| if lower.kind() > upper.kind() { lower } else { upper };
        tiers.into_iter().flatten().reduce(outranks).unwrap_or(DType::Bool)
    }

    /// The type in which a float function of `dtype` is computed.
    pub(crate) fn float_of(self, dtype: DType) -> DType {
        if dtype.kind() == Kind::Float { dtype } else { self.default_of(Kind::Float) }
    }
}
