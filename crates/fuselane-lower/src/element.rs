//! Runs a formula on one set of lanes. Every schedule calls this for the body of its loop.

use fuselane_graph::{DType, Formula, Op, Step};
use fuselane_ir::{Cell, Half, Scalar, Val};
use smallvec::SmallVec;

use crate::{cast, operations};

/// How an element of `dtype` lies in memory.
pub fn cell(dtype: DType) -> Cell {
    match dtype {
        DType::Bool => Cell::U8,
        DType::Float16 | DType::BFloat16 => Cell::U16,
        DType::Int32 => Cell::I32,
        DType::Int64 => Cell::I64,
        DType::Float32 => Cell::F32,
        DType::Float64 => Cell::F64,
    }
}

/// The type in which `dtype` is computed.
pub fn working_type(dtype: DType) -> Scalar {
    match dtype {
        DType::Bool => Scalar::Bool,
        DType::Float16 | DType::BFloat16 => Scalar::F32,
        _ => cell(dtype).scalar(),
    }
}

pub fn half(dtype: DType) -> Option<Half> {
    match dtype {
        DType::Float16 => Some(Half::F16),
        DType::BFloat16 => Some(Half::BF16),
        _ => None,
    }
}

/// A step's value in its working type.
#[derive(Clone, Copy)]
struct Element<'b> {
    dtype: DType,
    value: Val<'b>,
    /// Its form in memory, where that is known already.
    stored: Option<Val<'b>>,
}

impl<'b> Element<'b> {
    fn from_stored(dtype: DType, stored: Val<'b>) -> Self {
        match half(dtype) {
            Some(half) => Self { dtype, value: stored.widen(half), stored: Some(stored) },
            None => Self { dtype, value: if dtype == DType::Bool { stored.ne(0) } else { stored }, stored: None },
        }
    }

    fn to_stored(self) -> Val<'b> {
        self.stored.unwrap_or_else(|| match half(self.dtype) {
            Some(half) => self.value.narrow(half),
            None if self.dtype == DType::Bool => cast::from_bool(self.value, Scalar::I32),
            None => self.value,
        })
    }

    /// A half float without the extra precision that it gathers in float32.
    fn rounded(self) -> Self {
        if half(self.dtype).is_some() { Self::from_stored(self.dtype, self.to_stored()) } else { self }
    }
}

/// The values to store for each result. `read` gives a read's elements as they lie in memory, and `scalar` a
/// scalar's argument word as the type asked for.
pub fn evaluate<'b>(
    formula: &Formula,
    mut read: impl FnMut(usize) -> Val<'b>,
    mut scalar: impl FnMut(usize, Scalar) -> Val<'b>,
) -> Vec<Val<'b>> {
    let mut elements: Vec<Option<Element<'b>>> = vec![None; formula.steps.len()];
    // Reads happen at their first use, so that they hold no register before it.
    let mut element = |elements: &mut [Option<Element<'b>>], step: u32| {
        *elements[step as usize].get_or_insert_with(|| match formula.steps[step as usize] {
            (Step::Read(number), dtype) => Element::from_stored(dtype, read(number)),
            (Step::Scalar(number), DType::Bool) => Element::from_stored(DType::Bool, scalar(number, Scalar::I32)),
            (Step::Scalar(number), dtype) => {
                Element { dtype, value: scalar(number, working_type(dtype)), stored: None }
            }
            (Step::Apply(..), _) => unreachable!("a step comes after its operands"),
        })
    };
    for (number, (step, dtype)) in formula.steps.iter().enumerate() {
        let &Step::Apply(op, ref operands) = step else { continue };
        let operands = operands.iter().map(|&operand| element(&mut elements, operand));
        let operands: SmallVec<[Element; 4]> = operands.map(|x| if op.decides() { x.rounded() } else { x }).collect();
        let values: SmallVec<[Val; 4]> = operands.iter().map(|operand| operand.value).collect();
        let fresh = |value| Element { dtype: *dtype, value, stored: None };
        elements[number] = Some(match op {
            Op::Clone => operands[0],
            Op::Cast => fresh(cast::cast(values[0], *dtype)).rounded(),
            _ => fresh(operations::apply(op, &values)),
        });
    }
    formula.results.iter().map(|&result| element(&mut elements, result).to_stored()).collect()
}
