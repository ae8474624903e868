//! The record of a closure: operations without types or shapes, which a call turns into a graph.

use std::cell::RefCell;

use fuselane_graph::{DType, Dialect, Graph, NodeId, Number, Op, Operand, Source};

use crate::expr::Results;
use crate::{Error, Expr, Result};

/// Stands for an operand that is left at its default.
pub const ABSENT: u32 = u32::MAX;

#[derive(Clone, Copy, Debug)]
pub enum Entry {
    /// The constant with this number.
    Constant(u32),
    Apply(Op, [u32; 4]),
    Cast(DType, u32),
    Power(u32, f64),
}

/// Values are numbered: the parameters, then one for each entry.
#[derive(Debug, Default)]
pub struct Tape {
    serial: u32,
    pub parameters: usize,
    pub entries: Vec<Entry>,
    pub constants: Vec<Number>,
    pub results: Vec<u32>,
    pub has_stray: bool,
}

#[derive(Default)]
struct Recorder {
    open: Option<Tape>,
    /// A used tape, kept for its capacity.
    spare: Tape,
    tapes_opened: u32,
}

thread_local!(static RECORDER: RefCell<Recorder> = RefCell::default());

/// Where a graph's scalar gets its value on each call.
#[derive(Clone, Copy)]
pub enum Origin {
    Argument(usize),
    Constant(usize),
    Fixed,
}

/// The origin and type of each of a graph's scalars.
pub type Scalars = Vec<(Origin, DType)>;

impl Tape {
    /// Runs `function` on placeholders, and records what it does.
    pub fn record<const N: usize, R: Results>(function: impl FnOnce([Expr; N]) -> R) -> Self {
        crate::stats::count_trace();
        let (serial, outer) = RECORDER.with_borrow_mut(|recorder| {
            recorder.tapes_opened = recorder.tapes_opened.wrapping_add(1);
            let tape = Self { serial: recorder.tapes_opened, parameters: N, ..std::mem::take(&mut recorder.spare) };
            (tape.serial, recorder.open.replace(tape))
        });
        let results = function(std::array::from_fn(|index| Expr::new(serial, index as u32)));
        let mut tape =
            RECORDER.with_borrow_mut(|recorder| std::mem::replace(&mut recorder.open, outer)).unwrap_or_default();
        results.each(|result| {
            let index = tape.index_of(result);
            tape.results.push(index);
        });
        tape
    }

    /// Lets the next recording on this thread reuse this tape's memory.
    pub fn recycle(mut self) {
        self.entries.clear();
        self.constants.clear();
        self.results.clear();
        RECORDER.with_borrow_mut(|recorder| recorder.spare = Self { has_stray: false, ..self });
    }

    /// Adds the entry that `describe` returns to the open tape.
    pub fn append(describe: impl FnOnce(&mut Self) -> Entry) -> Expr {
        RECORDER.with_borrow_mut(|recorder| {
            let Some(tape) = &mut recorder.open else { return Expr::new(0, ABSENT) };
            let entry = describe(tape);
            tape.entries.push(entry);
            Expr::new(tape.serial, (tape.parameters + tape.entries.len() - 1) as u32)
        })
    }

    pub fn index_of(&mut self, expr: Expr) -> u32 {
        let is_own = expr.tape == self.serial && (expr.index as usize) < self.parameters + self.entries.len();
        self.has_stray |= !is_own;
        expr.index
    }

    /// Everything that the kernels depend on: the constants' kinds, but not their values.
    pub fn describe(&self, mut push: impl FnMut(u64)) {
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        push(pair(self.entries.len() as u32, self.results.len() as u32));
        for entry in &self.entries {
            match *entry {
                Entry::Constant(number) => push(pair(0, self.constants[number as usize].kind() as u32)),
                Entry::Cast(dtype, value) => push(pair(1 | (dtype as u32) << 8, value)),
                Entry::Power(base, exponent) => [pair(2, base), exponent.to_bits()].into_iter().for_each(&mut push),
                Entry::Apply(op, [a, b, c, d]) => {
                    push(pair(3 | op.code() << 8, a));
                    [pair(b, c), d.into()].into_iter().take(op.arity() / 2).for_each(&mut push);
                }
            }
        }
        self.results.iter().for_each(|&result| push(result.into()));
    }

    /// Adds the operations to a graph that holds the parameters. Returns the results, and each scalar's origin and type.
    pub fn replay(&self, graph: &mut Graph, parameters: &[Operand]) -> Result<(Vec<NodeId>, Scalars)> {
        if self.has_stray {
            return Err(Error::StrayExpression);
        }
        let mut values: Vec<(Operand, Origin)> =
            parameters.iter().enumerate().map(|(k, &value)| (value, Origin::Argument(k))).collect();
        let mut origins = Vec::new();
        let mut apply = |graph: &mut Graph, op: Op, operands: &[(Operand, Origin)]| {
            let plain: Vec<Operand> = operands.iter().map(|&(operand, _)| operand).collect();
            // Arithmetic among numbers alone keeps their precision, and still widens no array.
            let has_array = plain.iter().any(|operand| matches!(operand, Operand::Node(_)));
            let dialect = if has_array { Dialect::default() } else { Dialect::Torch { default_float: DType::Float64 } };
            let node = graph.apply(dialect, op, &plain)?;
            let numbers =
                operands.iter().filter(|(operand, _)| matches!(operand, Operand::Number(_))).map(|&(_, origin)| origin);
            let added = graph.scalars().len() - origins.len();
            origins.extend(numbers.chain(std::iter::repeat(Origin::Fixed)).take(added));
            Result::Ok(node)
        };
        let mut node_of = |graph: &mut Graph, op: Op, operands: &[(Operand, Origin)]| match (op, operands) {
            (Op::Clone, &[(Operand::Node(node), _)]) => Ok(node),
            _ => apply(graph, op, operands),
        };
        for entry in &self.entries {
            let value = |index: u32| values.get(index as usize).copied().unwrap_or((Operand::Absent, Origin::Fixed));
            let node = match *entry {
                Entry::Constant(number) => {
                    values.push((self.constants[number as usize].into(), Origin::Constant(number as usize)));
                    continue;
                }
                Entry::Apply(op, operands) => node_of(graph, op, &operands.map(value)[..op.arity()])?,
                Entry::Cast(dtype, source) => {
                    let source = node_of(graph, Op::Clone, &[value(source)])?;
                    graph.cast(source, dtype)
                }
                Entry::Power(base, exponent) => {
                    let exponent =
                        if exponent.fract() == 0.0 { Number::Int(exponent as i64) } else { Number::Float(exponent) };
                    node_of(graph, Op::Pow, &[value(base), (exponent.into(), Origin::Fixed)])?
                }
            };
            values.push((node.into(), Origin::Fixed));
        }
        let results = self
            .results
            .iter()
            .map(|&result| node_of(graph, Op::Clone, &[values[result as usize]]))
            .collect::<Result<_>>()?;
        let types = graph.nodes().iter().filter(|node| matches!(node.source, Source::Scalar(_))).map(|node| node.dtype);
        Ok((results, origins.into_iter().zip(types).collect()))
    }
}
