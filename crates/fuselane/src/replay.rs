//! Turns a tape into a graph, for arguments of known types and shapes.

use fuselane_graph::{DType, Dialect, Effect, Error as GraphError, Graph, NodeId, Number, Op, Operand};

use crate::tape::{Entry, Tape};
use crate::{Error, Result};

pub fn check_count(what: &'static str, expected: usize, found: usize) -> Result<()> {
    if expected == found { Ok(()) } else { Err(Error::Count { what, expected, found }) }
}

/// Arithmetic among numbers alone keeps their precision, and still widens no array.
fn dialect_of(operands: &[Operand]) -> Dialect {
    let has_array = operands.iter().any(|operand| matches!(operand, Operand::Node(_)));
    if has_array { Dialect::default() } else { Dialect::Torch { default_float: DType::Float64 } }
}

fn node_of(graph: &mut Graph, operand: Operand) -> std::result::Result<NodeId, GraphError> {
    graph.converted(operand, graph.common_type(dialect_of(&[operand]), &[operand]))
}

impl Tape {
    /// Adds the operations to a graph that holds the parameters, and returns the results. A number among the
    /// parameters is named by its place, and the tape's constants follow.
    pub fn replay(&self, graph: &mut Graph, parameters: &[Operand], is_for_gpu: bool) -> Result<Vec<NodeId>> {
        if self.has_stray {
            return Err(Error::StrayExpression);
        }
        let mut taken = self.parameters;
        let mut values = parameters.get(..taken).map(<[_]>::to_vec).ok_or(Error::Count {
            what: "parameters",
            expected: taken,
            found: parameters.len(),
        })?;
        for (place, entry) in self.entries.iter().enumerate() {
            values.push(match *entry {
                Entry::Constant(number) => {
                    Operand::Argument(self.constants[number as usize], parameters.len() as u32 + number)
                }
                _ => add(graph, entry, place as u32, |index| {
                    values.get(index as usize).copied().unwrap_or(Operand::Absent)
                })?
                .into(),
            });
        }
        let mut results = self
            .results
            .iter()
            .map(|&result| node_of(graph, values[result as usize]))
            .collect::<std::result::Result<Vec<_>, _>>()?;
        for _ in 0..self.derivatives {
            let seeds = parameters.get(taken..taken + results.len());
            check_count(
                "parameters",
                taken + results.len(),
                seeds.map_or(parameters.len(), |_| taken + results.len()),
            )?;
            results = differentiate(graph, &parameters[..taken], &results, seeds.unwrap_or_default(), is_for_gpu)?;
            taken += seeds.map_or(0, <[_]>::len);
        }
        check_count("parameters", taken, parameters.len())?;
        Ok(results)
    }
}

/// The node of an entry that is no constant.
fn add(
    graph: &mut Graph,
    entry: &Entry,
    place: u32,
    value: impl Fn(u32) -> Operand,
) -> std::result::Result<NodeId, GraphError> {
    let operands: Vec<Operand> = entry.operands().iter().map(|&index| value(index)).collect();
    let dialect = dialect_of(&operands);
    match *entry {
        Entry::Apply(op, _) => return graph.apply(dialect, op, &operands),
        Entry::Power(_, exponent) => {
            let exponent = if exponent.fract() == 0.0 { Number::Int(exponent as i64) } else { Number::Float(exponent) };
            return graph.apply(dialect, Op::Pow, &[operands[0], exponent.into()]);
        }
        Entry::Arange(dtype, count, _) => return graph.arange(count, operands[0], operands[1], dtype),
        Entry::Rearrange(kind, ref parameters, _) => return graph.rearrange(dialect, kind, parameters, &operands),
        Entry::Index(indexing, dim, _) => return graph.indexed(indexing, dim, &operands),
        Entry::Combine(part, ref over, _) => return graph.reduce_by(part, over, &operands),
        _ => {}
    }
    let first = node_of(graph, operands[0])?;
    match *entry {
        Entry::Cast(dtype, _) => Ok(graph.cast(first, dtype)),
        Entry::Bitcast(dtype, _) => graph.bitcast(first, dtype),
        Entry::Print(ref name, _) => graph.effect(Effect::Print(name.clone()), first),
        Entry::Clock(_) => graph.effect(Effect::Clock, first),
        Entry::Aggregate(kind, ref over, _) => graph.aggregate(dialect, kind, over, first, &operands[1..]),
        Entry::StandIn(_) => graph.stand_in(first),
        Entry::Fill(_) => {
            let value = graph.converted(operands[1], graph[first].dtype)?;
            graph.fill(first, value)
        }
        Entry::Random(distribution, _) => {
            let (seed, model) = (graph.converted(operands[1], DType::Int64)?, graph[first].clone());
            graph.random(distribution, seed, place, &model.shape, model.dtype)
        }
        _ => {
            let uniform = node_of(graph, operands[2])?;
            graph.dropout(first, operands[1], uniform)
        }
    }
}

/// The gradient of each float or complex array among `parameters`.
fn differentiate(
    graph: &mut Graph,
    parameters: &[Operand],
    results: &[NodeId],
    seeds: &[Operand],
    is_for_gpu: bool,
) -> Result<Vec<NodeId>> {
    let arrays = parameters.iter().filter(|parameter| matches!(parameter, Operand::Node(_))).count();
    if !graph.silence().is_empty() {
        return Err(GraphError::Unsupported("the gradient of a function that reads the clock").into());
    }
    let mut pairs = Vec::new();
    for (&result, &seed) in results.iter().zip(seeds) {
        pairs.push((result, node_of(graph, seed)?));
    }
    let gradients = graph.vjp(&pairs, |input| input < arrays, is_for_gpu)?;
    let inputs: Vec<NodeId> = graph.inputs()[..arrays].to_vec();
    let mut found = Vec::new();
    for (input, gradient) in
        inputs.into_iter().zip(gradients).filter(|&(input, _)| graph[input].dtype.is_inexact()).collect::<Vec<_>>()
    {
        let gradient = gradient.unwrap_or_else(|| graph.constant(0.0, graph[input].dtype));
        found.push(graph.fill(input, gradient)?);
    }
    Ok(found)
}
