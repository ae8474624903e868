//! Writes the formula of a piece from what a walk has found.

use rustc_hash::FxHashMap;

use super::affine::Affine;
use super::piece::Root;
use super::repeats::costly_repeats;
use super::walk::{Context, Found, Obstacle, Use, Walk};
use super::{Argument, Origin, PlannedOperand, PlannedPiece, Reason};
use crate::{DType, Formula, Layout, NodeId, Number, Op, Source, Step};

struct Writer<'a> {
    walk: &'a Walk<'a>,
    formula: Formula,
    operands: Vec<PlannedOperand>,
    scalars: Vec<Argument>,
    steps: FxHashMap<Use, u32>,
    /// Equal steps are shared, but two effects never are.
    known: FxHashMap<(Step, DType, Option<NodeId>), u32>,
    reads: FxHashMap<(Origin, DType, Affine), u32>,
    /// Whether two sizes happen to be equal must not change the code, so each literal node has its own.
    scalar_numbers: FxHashMap<(Argument, Option<NodeId>), usize>,
}

pub fn write(
    walk: &Walk<'_>,
    found: &FxHashMap<Use, Found>,
    outputs: Vec<(Use, Origin, Affine)>,
    offsets: Option<Use>,
) -> Result<PlannedPiece, Obstacle> {
    let (piece, frame) = (walk.piece, walk.context.frame);
    let mut writer = Writer {
        walk,
        formula: Formula::default(),
        operands: Vec::new(),
        scalars: Vec::new(),
        steps: FxHashMap::default(),
        known: FxHashMap::default(),
        reads: FxHashMap::default(),
        scalar_numbers: FxHashMap::default(),
    };
    // The order in which the user wrote the operations keeps as few values alive as the user's own code does. Only an
    // index can be younger than what needs it.
    let mut pending: Vec<Use> = found.keys().copied().collect();
    pending.sort_unstable_by_key(|&key| std::cmp::Reverse(key));
    let (mut nodes, mut order) = (Vec::new(), Vec::new());
    while let Some(&key) = pending.last() {
        match walk.needs(&found[&key]).into_iter().find(|need| !writer.steps.contains_key(need)) {
            Some(need) => pending.push(need),
            None if writer.steps.contains_key(&key) => _ = pending.pop(),
            None => {
                let step = writer.step_for(key.0, &found[&key]);
                writer.steps.insert(key, step);
                order.push(key);
                nodes.resize(writer.formula.steps.len(), key.0);
            }
        }
    }
    let reads = writer.operands.len();
    let repeated = costly_repeats(walk, found, &order, outputs.iter().map(|&(target, ..)| target).collect());
    for (target, origin, index) in outputs {
        let offset = writer.offset(&index);
        writer.formula.scattered.extend(offset.map(|offset| (writer.operands.len(), offset)));
        let dtype = writer.type_in(origin, target.0);
        let step = writer.retyped(writer.steps[&target], dtype);
        writer.formula.results.push(step);
        writer.add_operand(origin, dtype, &index);
    }
    let Writer { mut formula, operands, scalars, steps, .. } = writer;
    let (kept, segment_dim) = (piece.kept, piece.segment_dim);
    if let Some(frame) = frame {
        let is_per_row = |(number, operand): (usize, &PlannedOperand)| {
            operand.layout.strides[kept..].iter().all(|&stride| stride == 0)
                && (number < reads || operand.indexed.is_empty())
        };
        formula.is_per_row = operands.iter().enumerate().map(is_per_row).collect();
        let is_patch = |root: &Root| walk.context.graph.is_patch(root.node);
        formula.skips_empty = offsets.is_some() && walk.context.roots.iter().all(is_patch);
        formula.offsets = offsets.and_then(|offsets| formula.steps[steps[&offsets] as usize].0.read());
        let is_shared =
            |&result: &usize| segment_dim.is_none() && kept > 0 && operands[result].layout.strides[kept - 1] == 0;
        formula.accumulated = (reads..operands.len()).filter(is_shared).collect();
        if let Some(step) = reused_reduction(&formula, reads).filter(|_| frame.is_long) {
            return Err(Obstacle::Store(nodes[step], Reason::LongRows));
        }
    }
    let is_along = frame.is_some_and(|frame| frame.is_along);
    Ok(PlannedPiece {
        formula,
        extents: piece.extents.clone(),
        kept,
        segment_dim,
        is_along,
        operands,
        reads,
        scalars,
        repeated,
    })
}

impl Writer<'_> {
    fn push(&mut self, step: Step, dtype: DType, identity: Option<NodeId>) -> u32 {
        *self.known.entry((step, dtype, identity)).or_insert_with_key(|(step, dtype, _)| {
            self.formula.steps.push((step.clone(), *dtype));
            self.formula.steps.len() as u32 - 1
        })
    }

    fn apply(&mut self, op: Op, operands: &[u32], dtype: DType) -> u32 {
        self.push(Step::Apply(op, operands.into()), dtype, None)
    }

    /// A temporary may hold a half float as it is computed.
    fn type_in(&self, origin: Origin, node: NodeId) -> DType {
        let Context { graph, arrays, .. } = self.walk.context;
        if let Origin::Array(array) = origin { arrays[array].dtype } else { graph[node].dtype }
    }

    fn retyped(&mut self, step: u32, dtype: DType) -> u32 {
        if self.formula.steps[step as usize].1 == dtype { step } else { self.apply(Op::Retype, &[step], dtype) }
    }

    fn scalar(&mut self, argument: Argument, dtype: DType, owner: Option<NodeId>) -> u32 {
        let number = *self.scalar_numbers.entry((argument, owner)).or_insert_with(|| {
            self.scalars.push(argument);
            self.scalars.len() - 1
        });
        self.push(Step::Scalar(number), dtype, None)
    }

    fn literal(&mut self, number: isize, dtype: DType) -> u32 {
        self.scalars.push(Argument::Literal(Number::Int(number as i64).word(dtype).unwrap_or(0)));
        self.push(Step::Scalar(self.scalars.len() - 1), dtype, None)
    }

    fn add_operand(&mut self, origin: Origin, dtype: DType, index: &Affine) {
        let shape = self.walk.piece.extents.clone();
        let (strides, indexed) =
            (index.strides[..shape.len()].into(), self.walk.indices_of(index).map(|(_, dim)| dim).collect());
        self.operands.push(PlannedOperand {
            origin,
            offset: index.offset,
            layout: Layout { dtype, shape, strides },
            indexed,
        });
    }

    /// The step that gives what indices add to `index`, if any does.
    fn offset(&mut self, index: &Affine) -> Option<u32> {
        let (walk, dtype) = (self.walk, DType::Int64);
        walk.indices_of(index).fold(None, |sum, (index, (_, stride))| {
            // A GPU multiplies two narrow numbers into a wide one at once.
            let stride = self.literal(stride, if i32::try_from(stride).is_ok() { DType::Int32 } else { dtype });
            let factors = [self.steps[&index], stride].map(|factor| self.apply(Op::Cast, &[factor], dtype));
            let term = self.apply(Op::Mul, &factors, dtype);
            Some(sum.map_or(term, |sum| self.apply(Op::Add, &[sum, term], dtype)))
        })
    }

    fn read(&mut self, origin: Origin, dtype: DType, index: &Affine) -> u32 {
        let (key, rank) =
            ((origin, dtype, index.clone().padded(self.walk.extents.len())), self.walk.piece.extents.len());
        if let Some(&step) = self.reads.get(&key) {
            return step;
        }
        let (offset, read) = (self.offset(index), self.operands.len());
        let step = if origin != Origin::Counter {
            self.add_operand(origin, dtype, index);
            self.push(offset.map_or(Step::Read(read), |offset| Step::Fetch(read, offset)), dtype, None)
        } else {
            let counted = if index.strides[..rank].iter().all(|&stride| stride == 0) {
                self.literal(index.offset, dtype)
            } else {
                self.add_operand(origin, dtype, &index.clone().padded(rank));
                self.push(Step::Read(read), dtype, None)
            };
            let offset = offset.map(|offset| self.apply(Op::Cast, &[offset], dtype));
            offset.map_or(counted, |offset| self.apply(Op::Add, &[counted, offset], dtype))
        };
        self.reads.insert(key, step);
        step
    }

    fn step_for(&mut self, node: NodeId, found: &Found) -> u32 {
        let (source, dtype) = (&self.walk.context.graph[node].source, self.walk.context.graph[node].dtype);
        let uses = match found {
            Found::Alias(other) => return self.steps[other],
            Found::Read(origin, index) => {
                let stored = self.read(*origin, self.type_in(*origin, node), index);
                return self.retyped(stored, dtype);
            }
            Found::Guarded(value, is_valid) => {
                let zero = self.push(Step::Constant(0), dtype, None);
                return self.apply(Op::Where, &[self.steps[is_valid], self.steps[value], zero], dtype);
            }
            Found::Computed(uses) => uses,
        };
        let earlier = uses.iter().map(|operand| self.steps[operand]).collect();
        match source {
            Source::Scalar(scalar) => self.scalar(Argument::Given(*scalar), dtype, None),
            Source::Literal(word) => self.scalar(Argument::Literal(*word), dtype, Some(node)),
            Source::FaultRecord => self.scalar(Argument::FaultRecord, dtype, None),
            Source::Constant(word) => self.push(Step::Constant(*word), dtype, None),
            Source::Apply(op, _) => self.push(Step::Apply(*op, earlier), dtype, None),
            Source::Effect(effect, _) => self.push(Step::Effect((**effect).clone(), earlier), dtype, Some(node)),
            Source::Reduce(reduction) => {
                self.push(Step::Reduce(reduction.reducer.clone(), reduction.part, earlier), dtype, None)
            }
            _ => unreachable!("the walk resolves {source:?}"),
        }
    }
}

/// A reduction whose result a second pass over the row would need.
fn reused_reduction(formula: &Formula, reads: usize) -> Option<usize> {
    let timings = formula.timings();
    let results = formula.results.iter().zip(&formula.is_per_row[reads..]).filter(|&(_, &is_per_row)| !is_per_row);
    let reduced =
        formula.steps.iter().filter(|(step, _)| matches!(step, Step::Reduce(..))).flat_map(|(step, _)| step.operands());
    let is_late = |&&step: &&u32| timings[step as usize].passes > 0;
    let mut step = *results.map(|(step, _)| step).chain(reduced).find(is_late)? as usize;
    while !matches!(formula.steps[step].0, Step::Reduce(..)) {
        step = *formula.steps[step].0.operands().iter().find(is_late)? as usize;
    }
    Some(step)
}
