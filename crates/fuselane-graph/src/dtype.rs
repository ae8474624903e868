//! Element types.

use std::fmt;

/// A family of types. Each can stand for those before it.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Bool,
    Integer,
    Float,
    Complex,
}

macro_rules! dtypes {
    ($($dtype:ident $name:literal $size:literal $kind:ident;)*) => {
        /// The type of an array's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum DType {
            $(#[doc = $name] $dtype,)*
        }

        impl DType {
            /// Every type, in the order of the enum.
            pub const ALL: [Self; [$($size),*].len()] = [$(Self::$dtype),*];

            /// The name that NumPy and PyTorch use.
            pub fn name(self) -> &'static str {
                [$($name),*][self as usize]
            }

            /// The size of an element in bytes.
            #[inline]
            pub fn size(self) -> usize {
                [$($size),*][self as usize]
            }

            /// The type's family.
            #[inline]
            pub fn kind(self) -> Kind {
                [$(Kind::$kind),*][self as usize]
            }
        }
    };
}

dtypes! {
    Bool "bool" 1 Bool;
    Int8 "int8" 1 Integer;
    Int16 "int16" 2 Integer;
    Int32 "int32" 4 Integer;
    Int64 "int64" 8 Integer;
    UInt8 "uint8" 1 Integer;
    UInt16 "uint16" 2 Integer;
    UInt32 "uint32" 4 Integer;
    UInt64 "uint64" 8 Integer;
    Float16 "float16" 2 Float;
    BFloat16 "bfloat16" 2 Float;
    Float32 "float32" 4 Float;
    Float64 "float64" 8 Float;
    Complex32 "complex32" 4 Complex;
    Complex64 "complex64" 8 Complex;
    Complex128 "complex128" 16 Complex;
}

impl DType {
    /// Whether it is an integer type without negative values.
    pub fn is_unsigned(self) -> bool {
        matches!(self, Self::UInt8 | Self::UInt16 | Self::UInt32 | Self::UInt64)
    }

    /// Whether it is a float or complex type, and so can have a gradient.
    pub fn is_inexact(self) -> bool {
        self.kind() >= Kind::Float
    }

    /// The type of a complex number's parts. Any other type is its own.
    pub fn part(self) -> Self {
        match self {
            Self::Complex32 => Self::Float16,
            Self::Complex64 => Self::Float32,
            Self::Complex128 => Self::Float64,
            _ => self,
        }
    }

    /// The narrowest complex type that holds a float type.
    pub fn complex(self) -> Self {
        match self.part() {
            Self::Float16 => Self::Complex32,
            Self::Float64 => Self::Complex128,
            _ => Self::Complex64,
        }
    }

    /// The type in which a half type is computed. Any other is its own.
    pub fn computed(self) -> Self {
        match self {
            Self::Float16 | Self::BFloat16 => Self::Float32,
            Self::Complex32 => Self::Complex64,
            _ => self,
        }
    }

    /// The lowest and highest value of an integer type.
    pub fn limits(self) -> (i128, i128) {
        let count = 1_i128 << (8 * self.size().min(8));
        if self.is_unsigned() { (0, count - 1) } else { (-count / 2, count / 2 - 1) }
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
