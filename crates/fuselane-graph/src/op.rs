//! The elementwise operations, and the rule by which each takes its types.

/// How an operation's types follow from those of its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rule {
    /// The operands' common type.
    Any,
    /// The common type, which must not be bool.
    Numbers,
    /// The common type, which must not be a float.
    Bits,
    /// The common type, which must be a float.
    Floats,
    /// The common type if it is a float, and otherwise a float type.
    ToFloat,
    /// Operands of the common type, and a bool result.
    Test,
    /// Operands cast to bool.
    Logic,
    /// A bool, then operands of their common type.
    Choice,
}

macro_rules! operations {
    ($($op:ident $name:literal $arity:literal $rule:ident;)*) => {
        /// An elementwise operation. Its name is ATen's.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Op {
            $(#[doc = concat!("`", $name, "`")] $op,)*
            /// To the type of the node.
            Cast,
            /// To a power that is known when compiling.
            PowerOf(i8),
        }

        impl Op {
            /// The operation that [`Graph::apply`](crate::Graph::apply) knows by this name.
            pub fn named(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$op),)*
                    _ => None,
                }
            }

            /// The operation's name.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$op => $name,)*
                    Self::Cast => "cast",
                    Self::PowerOf(_) => "pow",
                }
            }

            /// A number below 2^16 that no other operation has, for keys.
            #[inline]
            pub fn code(self) -> u32 {
                enum Plain {
                    $($op,)*
                    Cast,
                    PowerOf,
                }
                match self {
                    $(Self::$op => Plain::$op as u32,)*
                    Self::Cast => Plain::Cast as u32,
                    Self::PowerOf(exponent) => Plain::PowerOf as u32 | u32::from(exponent as u8) << 8,
                }
            }

            /// The number of operands.
            pub fn arity(self) -> usize {
                match self {
                    $(Self::$op => $arity,)*
                    Self::Cast | Self::PowerOf(_) => 1,
                }
            }

            pub(crate) fn rule(self) -> Rule {
                match self {
                    $(Self::$op => Rule::$rule,)*
                    Self::Cast | Self::PowerOf(_) => Rule::Any,
                }
            }
        }
    };
}

operations! {
    Add "add" 2 Any;
    Sub "sub" 2 Numbers;
    Mul "mul" 2 Any;
    Div "div" 2 ToFloat;
    Neg "neg" 1 Numbers;
    Abs "abs" 1 Any;
    Pow "pow" 2 Numbers;
    Square "square" 1 Numbers;
    Reciprocal "reciprocal" 1 ToFloat;
    Clone "clone" 1 Any;

    Eq "eq" 2 Test;
    Ne "ne" 2 Test;
    Lt "lt" 2 Test;
    Le "le" 2 Test;
    Gt "gt" 2 Test;
    Ge "ge" 2 Test;
    IsNan "isnan" 1 Test;
    IsInf "isinf" 1 Test;
    IsFinite "isfinite" 1 Test;

    LogicalAnd "logical_and" 2 Logic;
    LogicalOr "logical_or" 2 Logic;
    LogicalXor "logical_xor" 2 Logic;
    LogicalNot "logical_not" 1 Logic;
    BitwiseAnd "bitwise_and" 2 Bits;
    BitwiseOr "bitwise_or" 2 Bits;
    BitwiseXor "bitwise_xor" 2 Bits;
    BitwiseNot "bitwise_not" 1 Bits;

    Where "where" 3 Choice;
    Maximum "maximum" 2 Any;
    Minimum "minimum" 2 Any;
    Clamp "clamp" 3 Any;
    Lerp "lerp" 3 Floats;
    NanToNum "nan_to_num" 4 Any;

    Exp "exp" 1 ToFloat;
    Expm1 "expm1" 1 ToFloat;
    Sqrt "sqrt" 1 ToFloat;
    Rsqrt "rsqrt" 1 ToFloat;
    Tanh "tanh" 1 ToFloat;
    Sigmoid "sigmoid" 1 ToFloat;
    Silu "silu" 1 Floats;
    Relu "relu" 1 Numbers;
}

impl Op {
    /// Whether the result turns on the operands' exact values. Half floats are computed in float32, so such an
    /// operation first rounds them, to decide as unfused code does.
    pub fn decides(self) -> bool {
        self.rule() == Rule::Test || matches!(self, Self::Cast | Self::NanToNum)
    }
}
