//! Adds operations to a graph: infers their shapes and types, and makes every conversion explicit.

use smallvec::SmallVec;

use crate::graph::checked;
use crate::op::Rule;
use crate::promotion::Contribution;
use crate::{DType, Dialect, Error, Graph, Kind, NodeId, Number, Op, Shape, Source};

const LARGEST_EXPONENT: f64 = 32.0;

/// What an operation is applied to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operand {
    /// An array.
    Node(NodeId),
    /// A plain number.
    Number(Number),
    /// A bound of `clamp` or a replacement of `nan_to_num` that is left at its default.
    Absent,
}

impl From<NodeId> for Operand {
    fn from(node: NodeId) -> Self {
        Self::Node(node)
    }
}

impl From<Number> for Operand {
    fn from(number: Number) -> Self {
        Self::Number(number)
    }
}

impl Graph {
    /// Adds `op` of `operands`, which broadcast and promote as in `dialect`.
    pub fn apply(&mut self, dialect: Dialect, op: Op, operands: &[Operand]) -> Result<NodeId, Error> {
        use Operand::Absent;
        match (op, operands) {
            (Op::Clamp, &[value, Absent, high]) => return self.apply(dialect, Op::Minimum, &[value, high]),
            (Op::Clamp, &[value, low, Absent]) => return self.apply(dialect, Op::Maximum, &[value, low]),
            (Op::NanToNum, &[Operand::Node(value), nan, high, low]) => {
                return self.nan_to_num(value, [nan, high, low]);
            }
            _ if operands.len() != op.arity() || operands.contains(&Absent) => {
                return Err(Error::Unsupported("a missing operand"));
            }
            _ => {}
        }
        let dtype = self.operand_type(dialect, op, operands)?;
        match op {
            Op::Pow => self.power(operands[0], operands[1], dtype),
            _ => self.typed(op, operands, dtype),
        }
    }

    /// The type that the operands are converted to.
    fn operand_type(&self, dialect: Dialect, op: Op, operands: &[Operand]) -> Result<DType, Error> {
        let rule = op.rule();
        let contributions = operands[usize::from(rule == Rule::Choice)..].iter().filter_map(|operand| match *operand {
            Operand::Node(node) if self[node].shape.is_empty() => Some(Contribution::ZeroDim(self[node].dtype)),
            Operand::Node(node) => Some(Contribution::Array(self[node].dtype)),
            Operand::Number(number) => Some(Contribution::Number(number.kind())),
            Operand::Absent => None,
        });
        let common = dialect.promote(contributions);
        let is_of_bool = matches!(operands[0], Operand::Node(node) if self[node].dtype == DType::Bool);
        let is_numpy = dialect == Dialect::NumPy;
        match (rule, common.kind()) {
            _ if is_of_bool && matches!(op, Op::Square | Op::Pow) => Err(Error::Unsupported("a power of a bool")),
            (_, Kind::Bool | Kind::Integer) if is_numpy && op == Op::Reciprocal => {
                Err(Error::Unsupported("an integer reciprocal"))
            }
            (Rule::ToFloat, Kind::Bool) if is_numpy && op != Op::Div => Ok(DType::Float16),
            (Rule::ToFloat, _) => Ok(dialect.float_of(common)),
            (Rule::Logic, _) => Ok(DType::Bool),
            (Rule::Numbers | Rule::Floats, Kind::Bool) | (Rule::Floats, Kind::Integer) | (Rule::Bits, Kind::Float) => {
                Err(Error::Type { op: op.name(), dtype: common })
            }
            _ => Ok(common),
        }
    }

    fn typed(&mut self, op: Op, operands: &[Operand], dtype: DType) -> Result<NodeId, Error> {
        let mut shape = Shape::new();
        let mut nodes = SmallVec::new();
        for (place, &operand) in operands.iter().enumerate() {
            let dtype = if op.rule() == Rule::Choice && place == 0 { DType::Bool } else { dtype };
            nodes.push(match operand {
                Operand::Node(node) => {
                    shape = broadcast(op, shape, &self[node].shape)?;
                    self.cast(node, dtype)
                }
                Operand::Number(number) => self.scalar(number, dtype)?,
                Operand::Absent => return Err(Error::Unsupported("a missing operand")),
            });
        }
        let result = if op.rule() == Rule::Test { DType::Bool } else { dtype };
        Ok(self.push(Source::Apply(op, nodes), result, shape))
    }

    fn power(&mut self, base: Operand, exponent: Operand, dtype: DType) -> Result<NodeId, Error> {
        let Operand::Number(exponent) = exponent else {
            return Err(Error::Unsupported("an array as an exponent"));
        };
        let op = match exponent.to_f64() {
            0.5 => Op::Sqrt,
            -0.5 => Op::Rsqrt,
            ..0.0 if dtype.kind() == Kind::Integer => {
                return Err(Error::Unsupported("a negative power of an integer"));
            }
            whole if whole.fract() == 0.0 && whole.abs() <= LARGEST_EXPONENT => Op::PowerOf(whole as i8),
            _ => {
                return Err(Error::Unsupported("an exponent other than 0.5, -0.5 or a whole number up to 32"));
            }
        };
        self.typed(op, &[base], dtype)
    }

    /// The replacements take the array's type, and default to 0 and its finite limits.
    fn nan_to_num(&mut self, value: NodeId, replacements: [Operand; 3]) -> Result<NodeId, Error> {
        let dtype = self[value].dtype;
        if dtype.kind() != Kind::Float {
            return self.typed(Op::Clone, &[value.into()], dtype);
        }
        let defaults = [0.0, dtype.largest(), -dtype.largest()];
        let [nan, high, low] = std::array::from_fn(|k| match replacements[k] {
            Operand::Absent => Number::Float(defaults[k]).into(),
            given => given,
        });
        self.typed(Op::NanToNum, &[value.into(), nan, high, low], dtype)
    }
}

fn broadcast(op: Op, left: Shape, right: &[usize]) -> Result<Shape, Error> {
    if left.is_empty() || left[..] == *right {
        return Ok(Shape::from_slice(right));
    }
    let rank = left.len().max(right.len());
    let size = |shape: &[usize], dim: usize| (dim + shape.len()).checked_sub(rank).map_or(1, |own| shape[own]);
    let sizes = (0..rank).map(|dim| match (size(&left, dim), size(right, dim)) {
        (1, size) | (size, 1) => Ok(size),
        (a, b) if a == b => Ok(a),
        _ => Err(Error::Broadcast { op: op.name(), left: left.to_vec(), right: right.to_vec() }),
    });
    checked(sizes.collect::<Result<_, _>>()?)
}
