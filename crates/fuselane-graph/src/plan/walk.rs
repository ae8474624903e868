//! Follows a piece's coordinates from its results down to its reads, and writes its formula.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::affine::{Affine, Remedy};
use super::piece::{Frame, Piece, Root};
use super::{Origin, PlannedOperand, PlannedPiece, Reason};
use crate::layout::row_major;
use crate::{Axis, Formula, Graph, Layout, NodeId, Op, Source, Step, Strides, View};

/// Why a piece cannot be computed as it is.
pub enum Obstacle {
    /// Its coordinates do not suit this reshape or concatenation, or a read below it.
    Index(Remedy, Option<NodeId>),
    /// This node needs a kernel of its own.
    Store(NodeId, Reason),
}

/// From a piece's coordinates to a node's: a position in the row-major shape of `view`, which then applies.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Map {
    position: Affine,
    view: View,
}

/// A node, and the number of the map through which the piece sees it.
type Use = (NodeId, usize);

/// What a use turns out to be.
enum Found {
    Read(Origin, Affine),
    /// The same as another.
    Alias(Use),
    Computed(SmallVec<[Use; 4]>),
}

/// What a walk needs to know of the plan so far.
pub struct Context<'a> {
    pub graph: &'a Graph,
    pub arrays: &'a [Layout],
    pub frame: Option<&'a Frame>,
    pub roots: &'a [Root],
    /// The array from which a node can be read.
    pub stored: &'a dyn Fn(NodeId) -> Option<usize>,
}

struct Walk<'a> {
    context: &'a Context<'a>,
    piece: &'a Piece,
    maps: Vec<Map>,
    numbers: FxHashMap<Map, usize>,
    /// The last reshape that the walk has passed.
    reshape: Option<NodeId>,
}

pub fn walk(context: &Context<'_>, piece: &Piece) -> Result<PlannedPiece, Obstacle> {
    let mut walk = Walk { context, piece, maps: Vec::new(), numbers: FxHashMap::default(), reshape: None };
    let root_use = |(root, position): &(usize, Affine)| walk.anchored(context.roots[*root].node, position.clone());
    let targets: Vec<Use> = piece.targets.iter().map(root_use).collect();
    let (mut found, mut pending) = (FxHashMap::default(), targets.clone());
    while let Some(next) = pending.pop() {
        if let std::collections::hash_map::Entry::Vacant(entry) = found.entry(next) {
            match entry.insert(walk.visit(next)?) {
                Found::Read(..) => {}
                Found::Alias(other) => pending.push(*other),
                Found::Computed(operands) => pending.extend(operands.iter()),
            }
        }
    }
    let mut outputs = Vec::new();
    for (&(root, _), &target) in piece.targets.iter().zip(&targets) {
        if let Some(array) = context.roots[root].array {
            outputs.push((target, Origin::Array(array), walk.index(target.1, &context.arrays[array].strides)?));
        }
    }
    walk.write(found, outputs)
}

impl Walk<'_> {
    fn number(&mut self, map: Map) -> usize {
        *self.numbers.entry(map).or_insert_with_key(|map| {
            self.maps.push(map.clone());
            self.maps.len() - 1
        })
    }

    fn anchored(&mut self, node: NodeId, position: Affine) -> Use {
        let identity = View::identity(&self.context.graph[node].shape);
        (node, self.number(Map { position, view: identity.then(&identity) }))
    }

    fn through(&mut self, node: NodeId, view: &View, map: usize) -> Use {
        let Map { position, view: outer } = &self.maps[map];
        (node, self.number(Map { position: position.clone(), view: view.then(outer) }))
    }

    /// The index of a node's element, under these strides.
    fn index(&self, map: usize, strides: &[isize]) -> Result<Affine, Obstacle> {
        let Map { position, view } = &self.maps[map];
        let (offset, strides) = view.apply(strides);
        let index = position.unravel(&self.piece.extents, &view.shape, &strides);
        index
            .map(|index| Affine { offset: index.offset + offset, ..index })
            .map_err(|remedy| Obstacle::Index(remedy, self.reshape))
    }

    fn visit(&mut self, (node, map): Use) -> Result<Found, Obstacle> {
        let Context { graph, arrays, stored, .. } = *self.context;
        let (source, shape) = (&graph[node].source, &graph[node].shape);
        if let Some(array) = if let Source::Input(input) = *source { Some(input) } else { stored(node) } {
            return Ok(Found::Read(Origin::Array(array), self.index(map, &arrays[array].strides)?));
        }
        let mut broadcast = |&operand: &NodeId| match &graph[operand].shape {
            own if own == shape => (operand, map),
            own if own.is_empty() => self.anchored(operand, self.piece.origin()),
            own => {
                self.through(operand, &View::broadcast(own, shape).expect("operands broadcast to their result"), map)
            }
        };
        Ok(match source {
            Source::Apply(Op::Fill | Op::Clone | Op::Contiguous | Op::Detach, _) => {
                Found::Alias(broadcast(&source.values()[0]))
            }
            Source::Input(_) | Source::Scalar(_) | Source::Constant(_) | Source::Apply(..) | Source::Effect(..) => {
                Found::Computed(source.values().iter().map(broadcast).collect())
            }
            Source::Position => Found::Read(Origin::Counter, self.index(map, &row_major(shape))?),
            Source::View(source, view) => Found::Alias(self.through(*source, view, map)),
            Source::Reshape(source) => {
                let position = self.index(map, &row_major(shape))?;
                self.reshape = Some(node);
                Found::Alias(self.anchored(*source, position))
            }
            Source::Concat(dim, parts) => Found::Alias(self.part_of((node, map), *dim, parts)?),
            Source::Reduce(reduction) => {
                let position = self.combined_by((node, map), reduction.operands[0])?;
                let anchor = |&operand: &NodeId| match graph[operand].shape.is_empty() {
                    true => self.anchored(operand, self.piece.origin()),
                    false => self.anchored(operand, position.clone()),
                };
                Found::Computed(reduction.operands.iter().map(anchor).collect())
            }
        })
    }

    /// The one part of a concatenation that the piece sees.
    fn part_of(&mut self, (node, map): Use, dim: usize, parts: &[NodeId]) -> Result<Use, Obstacle> {
        let (graph, extents) = (self.context.graph, &self.piece.extents);
        let coordinate =
            self.index(map, &(0..graph[node].shape.len()).map(|own| isize::from(own == dim)).collect::<Strides>())?;
        let starts =
            parts.iter().scan(0, |end, &part| Some(std::mem::replace(end, *end + graph[part].shape[dim] as isize)));
        let (starts, (low, high)) = (starts.collect::<Vec<isize>>(), coordinate.range(extents));
        let [first, last] = [low, high].map(|place| starts.partition_point(|&start| start <= place) - 1);
        if first < last {
            return Err(Obstacle::Index(coordinate.cut_at(extents, starts[(first + last).div_ceil(2)]), Some(node)));
        }
        let mut shifted = View::identity(&graph[node].shape);
        shifted.axes[dim] = Axis { start: -starts[first] as usize, ..shifted.axes[dim] };
        Ok(self.through(parts[first], &shifted, map))
    }

    /// The positions of the elements that a reduction combines, if those are the piece's rows.
    fn combined_by(&mut self, (node, map): Use, operand: NodeId) -> Result<Affine, Obstacle> {
        let (graph, piece) = (self.context.graph, self.piece);
        let (kept, whole) = (&graph[node].shape, &graph[operand].shape);
        let (row, strides) = (self.index(map, &row_major(kept))?, row_major(whole));
        let moves_with_rows = row.strides.iter().enumerate().all(|(dim, &stride)| (stride != 0) == (dim < piece.kept));
        if !moves_with_rows
            || self.context.frame.is_none_or(|frame| frame.length() * graph[node].count() != graph[operand].count())
        {
            return Err(Obstacle::Store(node, Reason::OtherRows));
        }
        let reduced: crate::Shape = whole.iter().zip(kept).map(|(whole, kept)| whole / kept).collect();
        let within = piece.column().unravel(&piece.extents, &reduced, &strides);
        let mut position = self.index(map, &strides)?;
        position.add(&within.map_err(|remedy| Obstacle::Index(remedy, Some(node)))?, 1);
        Ok(position)
    }

    /// The order in which the user wrote the operations keeps as few values alive as the user's own code does.
    fn write(
        &self,
        found: FxHashMap<Use, Found>,
        outputs: Vec<(Use, Origin, Affine)>,
    ) -> Result<PlannedPiece, Obstacle> {
        let (graph, Piece { extents, kept, .. }) = (self.context.graph, self.piece);
        let mut uses: Vec<_> = found.into_iter().collect();
        uses.sort_unstable_by_key(|&(key, _)| key);
        let (mut formula, mut operands, mut scalars) = (Formula::default(), Vec::new(), Vec::new());
        let (mut steps, mut known, mut nodes) = (FxHashMap::<Use, u32>::default(), FxHashMap::default(), Vec::new());
        let (mut read_numbers, mut scalar_numbers) = (FxHashMap::default(), FxHashMap::default());
        let operand = |node: NodeId, origin, Affine { offset, strides }| PlannedOperand {
            origin,
            offset,
            layout: Layout { dtype: graph[node].dtype, shape: extents.clone(), strides },
        };
        for (key @ (node, _), found) in uses {
            let step = match (found, &graph[node].source) {
                (Found::Alias(other), _) => {
                    steps.insert(key, steps[&other]);
                    continue;
                }
                (Found::Read(origin, index), _) => {
                    Step::Read(*read_numbers.entry((origin, graph[node].dtype, index.clone())).or_insert_with(|| {
                        operands.push(operand(node, origin, index));
                        operands.len() - 1
                    }))
                }
                (_, &Source::Scalar(scalar)) => Step::Scalar(*scalar_numbers.entry(scalar).or_insert_with(|| {
                    scalars.push(scalar);
                    scalars.len() - 1
                })),
                (Found::Computed(uses), source) => {
                    let earlier = uses.iter().map(|operand| steps[operand]).collect();
                    match source {
                        Source::Constant(word) => Step::Constant(*word),
                        Source::Apply(op, _) => Step::Apply(*op, earlier),
                        Source::Effect(effect, _) => Step::Effect((**effect).clone(), earlier),
                        Source::Reduce(reduction) => Step::Reduce(reduction.reducer.clone(), reduction.part, earlier),
                        _ => unreachable!("`visit` resolves {source:?}"),
                    }
                }
            };
            // Equal steps are shared, but two effects never are.
            let identity = matches!(step, Step::Effect(..)).then_some(node);
            let number = *known.entry((step, graph[node].dtype, identity)).or_insert_with_key(|(step, dtype, _)| {
                formula.steps.push((step.clone(), *dtype));
                nodes.push(node);
                nodes.len() as u32 - 1
            });
            steps.insert(key, number);
        }
        let reads = operands.len();
        for (target, origin, index) in outputs {
            formula.results.push(steps[&target]);
            operands.push(operand(target.0, origin, index));
        }
        if let Some(frame) = self.context.frame {
            formula.is_per_row = operands
                .iter()
                .map(|operand| operand.layout.strides[*kept..].iter().all(|&stride| stride == 0))
                .collect();
            let is_shared = |&result: &usize| *kept > 0 && operands[result].layout.strides[kept - 1] == 0;
            formula.accumulated = (reads..operands.len()).filter(is_shared).collect();
            if let Some(step) = reused_reduction(&formula, reads).filter(|_| frame.is_long) {
                return Err(Obstacle::Store(nodes[step], Reason::LongRows));
            }
        }
        let is_along = self.context.frame.is_some_and(|frame| frame.is_along);
        Ok(PlannedPiece { formula, extents: extents.clone(), kept: *kept, is_along, operands, reads, scalars })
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
