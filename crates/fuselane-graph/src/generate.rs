//! Arrays that are computed from positions and never stored: constants, ranges and random numbers.

use crate::graph::checked;
use crate::{DType, Dialect, Error, Graph, Kind, NodeId, Number, Op, Operand, Source};

/// The distributions of random numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Distribution {
    /// From 0 up to 1.
    Uniform,
    /// Of mean 0 and variance 1.
    Normal,
}

impl Graph {
    /// Each element's number in row-major order, as int32 if that holds it.
    pub(crate) fn position(&mut self, shape: &[usize]) -> Result<NodeId, Error> {
        let shape = checked(shape.into())?;
        let is_small = i32::try_from(shape.iter().product::<usize>()).is_ok();
        Ok(self.push(Source::Position, if is_small { DType::Int32 } else { DType::Int64 }, shape))
    }

    /// `value`, broadcast to the shape of `model` and laid out as that is.
    pub fn fill(&mut self, model: NodeId, value: NodeId) -> Result<NodeId, Error> {
        self.operation(Op::Fill, [model, value].into_iter().collect(), self[value].dtype)
    }

    /// `start + step * i` for each `i` below `count`, computed in float64 or int64 and rounded once.
    pub fn arange(&mut self, count: usize, start: Operand, step: Operand, dtype: DType) -> Result<NodeId, Error> {
        if !matches!(dtype.kind(), Kind::Integer | Kind::Float) {
            return Err(Error::Type { op: "arange", dtype });
        }
        let position = self.position(&[count])?;
        let is_whole = !self.common_type(Dialect::NumPy, &[start, step]).is_inexact();
        let exact = match dtype.kind() {
            // Narrow integers wrap in the same way, at half the cost.
            Kind::Integer if is_whole && dtype.size() <= 4 && self[position].dtype == DType::Int32 => DType::Int32,
            _ if is_whole => DType::Int64,
            _ => DType::Float64,
        };
        let wide = if is_whole { DType::Int64 } else { exact };
        let [start, step] = [self.converted(start, wide)?, self.converted(step, wide)?];
        self.write(|term| (term(start).cast(exact) + term(step).cast(exact) * term(position).cast(exact)).cast(dtype))
    }

    /// Random numbers that depend only on the int64 `seed`, the number of the `draw` and each element's position.
    pub fn random(
        &mut self,
        distribution: Distribution,
        seed: NodeId,
        draw: u32,
        shape: &[usize],
        dtype: DType,
    ) -> Result<NodeId, Error> {
        /// 2^64 over the golden ratio, whose multiples lie far apart.
        const SPACING: u64 = 0x9e37_79b9_7f4a_7c15;
        let op = if distribution == Distribution::Uniform { Op::Uniform } else { Op::Normal };
        if !dtype.is_inexact() {
            return Err(Error::Type { op: op.name(), dtype });
        }
        let (position, offset) = (self.position(shape)?, Number::Int(u64::from(draw).wrapping_mul(SPACING) as i64));
        let key = self.typed(Op::Add, &[seed.into(), offset.into()], DType::Int64)?;
        self.operation(op, [key, position].into_iter().collect(), dtype)
    }

    /// `value` times 0 where float32 `uniform` is below `rate`, and elsewhere divided by `1 - rate`.
    pub fn dropout(&mut self, value: NodeId, rate: Operand, uniform: NodeId) -> Result<NodeId, Error> {
        let (dtype, rate) = (self[value].dtype, self.converted(rate, DType::Float64)?);
        if dtype.kind() != Kind::Float {
            return Err(Error::Type { op: "dropout", dtype });
        }
        self.write(|term| {
            let gain = (1.0 / (1.0 - term(rate))).cast(dtype.computed()).retype(dtype);
            term(value) * gain.only_where(term(uniform).with(Op::Ge, term(rate).cast(DType::Float32)))
        })
    }
}
