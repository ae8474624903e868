//! Follows a piece's coordinates from its results down to its reads.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::affine::{Affine, Remedy};
use super::piece::{Frame, Piece, Root};
use super::{Origin, PlannedPiece, Reason};
use crate::layout::row_major;
use crate::{Axis, Gather, Graph, Layout, NodeId, Op, Segments, Shape, Source, Strides, View};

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
pub type Use = (NodeId, usize);

/// What a use turns out to be.
pub enum Found {
    Read(Origin, Affine),
    /// The same as another.
    Alias(Use),
    /// The first where the second holds, and 0 elsewhere.
    Guarded(Use, Use),
    Computed(SmallVec<Use, 4>),
}

/// What a walk needs to know of the plan so far.
pub struct Context<'a> {
    pub graph: &'a Graph,
    pub arrays: &'a [Layout],
    pub frame: Option<&'a Frame>,
    pub roots: &'a [Root],
    /// For each root, whether it has one value for a whole row.
    pub is_per_row: &'a [bool],
    /// The array from which a node can be read.
    pub stored: &'a dyn Fn(NodeId) -> Option<usize>,
    pub is_for_gpu: bool,
}

/// An index is one more dimension of the piece, whose coordinate is read and not counted. All that lies below a gather
/// then stays affine.
pub struct Walk<'a> {
    pub context: &'a Context<'a>,
    pub piece: &'a Piece,
    /// Those of the piece, then the bound of each index.
    pub extents: Shape,
    pub indices: Vec<Use>,
    /// The dimension that counts the elements of segments as they lie.
    elements: usize,
    maps: Vec<Map>,
    numbers: FxHashMap<Map, usize>,
    /// The last reshape that the walk has passed.
    reshape: Option<NodeId>,
}

pub fn walk(context: &Context<'_>, piece: &Piece) -> Result<PlannedPiece, Obstacle> {
    let mut walk = Walk {
        context,
        piece,
        extents: piece.extents.clone(),
        indices: Vec::new(),
        elements: piece.kept,
        maps: Vec::new(),
        numbers: FxHashMap::default(),
        reshape: None,
    };
    let offsets = context.frame.and_then(|frame| frame.segments).map(|segments| walk.enter(segments)).transpose()?;
    let (mut pending, mut outputs) = (Vec::from_iter(offsets), Vec::new());
    for (root, position) in &piece.targets {
        let Root { node, array } = context.roots[*root];
        let mut position = position.clone().padded(walk.extents.len());
        if walk.elements != piece.kept {
            position.strides.swap(piece.kept, walk.elements);
        }
        let target = walk.anchored(node, position);
        pending.push(target);
        if let Some(array) = array {
            let index = walk.index(target.1, &context.arrays[array].strides)?;
            pending.extend(walk.indices_of(&index).map(|(index, _)| index));
            outputs.push((target, Origin::Array(array), index));
        }
    }
    let mut found = FxHashMap::default();
    while let Some(next) = pending.pop() {
        if let std::collections::hash_map::Entry::Vacant(entry) = found.entry(next) {
            let outcome = walk.visit(next)?;
            pending.extend(walk.needs(entry.insert(outcome)));
        }
    }
    super::steps::write(&walk, &found, outputs, offsets)
}

impl Walk<'_> {
    /// The uses that must be computed first.
    pub fn needs(&self, found: &Found) -> SmallVec<Use, 4> {
        match found {
            Found::Read(_, index) => self.indices_of(index).map(|(index, _)| index).collect(),
            Found::Alias(other) => [*other][..].into(),
            Found::Guarded(value, is_valid) => [*value, *is_valid][..].into(),
            Found::Computed(operands) => operands.clone(),
        }
    }

    /// The indices that move `index`, each with its bound and stride.
    pub fn indices_of(&self, index: &Affine) -> impl Iterator<Item = (Use, (usize, isize))> {
        let dims = self.extents.iter().copied().zip(index.strides.iter().copied()).skip(self.piece.extents.len());
        self.indices.iter().copied().zip(dims).filter(|&(_, (_, stride))| stride != 0)
    }

    /// The coordinate along one dimension.
    fn coordinate(&self, dim: usize) -> Affine {
        Affine { offset: 0, strides: (0..self.extents.len()).map(|own| isize::from(own == dim)).collect() }
    }

    /// The dimension whose coordinate is `index`.
    fn dimension_for(&mut self, index: Use, bound: usize) -> usize {
        let place = self.indices.iter().position(|&known| known == index).unwrap_or_else(|| {
            self.indices.push(index);
            self.extents.push(bound);
            self.indices.len() - 1
        });
        self.piece.extents.len() + place
    }

    /// Lets the segments' order choose the elements, and returns the read of their offsets.
    fn enter(&mut self, Segments { offsets, order, .. }: Segments) -> Result<Use, Obstacle> {
        if let Some(order) = order {
            let index = self.anchored(order, self.coordinate(self.piece.kept));
            self.elements = self.dimension_for(index, self.extents[self.piece.kept]);
        }
        let start = self.anchored(offsets, self.coordinate(self.piece.segment_dim.unwrap_or(0)));
        let mut next = start;
        loop {
            match self.visit(next)? {
                Found::Read(..) => return Ok(start),
                Found::Alias(other) => next = other,
                _ => return Err(Obstacle::Store(offsets, Reason::Grouping)),
            }
        }
    }

    fn number(&mut self, mut map: Map) -> usize {
        let last = map.position.strides.iter().rposition(|&stride| stride != 0);
        map.position.strides.truncate(last.map_or(0, |last| last + 1));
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

    /// An operand that broadcasts to the node of a use.
    fn broadcast(&mut self, operand: NodeId, (node, map): Use) -> Use {
        let graph = self.context.graph;
        match (&graph[operand].shape, &graph[node].shape) {
            (own, shape) if own == shape => (operand, map),
            (own, _) if own.is_empty() => self.anchored(operand, self.piece.origin()),
            (own, shape) => {
                self.through(operand, &View::broadcast(own, shape).expect("operands broadcast to their result"), map)
            }
        }
    }

    /// The index of a node's element, under these strides.
    fn index(&self, map: usize, strides: &[isize]) -> Result<Affine, Obstacle> {
        let Map { position, view } = &self.maps[map];
        let (offset, strides) = view.apply(strides);
        let index = position.clone().padded(self.extents.len()).unravel(&self.extents, &view.shape, &strides);
        index
            .map(|index| Affine { offset: index.offset + offset, ..index })
            .map_err(|remedy| Obstacle::Index(remedy, self.reshape))
    }

    /// A use's coordinate along one dimension of its node.
    fn coordinate_of(&self, (node, map): Use, dim: usize) -> Result<Affine, Obstacle> {
        let rank = self.context.graph[node].shape.len();
        self.index(map, &(0..rank).map(|own| isize::from(own == dim)).collect::<Strides>())
    }

    /// The position in `operand` that has a use's coordinates, but along `dim` that of the dimension `follows`.
    fn position_in(&self, operand: NodeId, map: usize, dim: usize, follows: usize) -> Result<Affine, Obstacle> {
        let mut strides = row_major(&self.context.graph[operand].shape);
        let stride = std::mem::take(&mut strides[dim]);
        let mut position = self.index(map, &strides)?;
        position.add(&self.coordinate(follows), stride);
        Ok(position)
    }

    fn visit(&mut self, own @ (node, map): Use) -> Result<Found, Obstacle> {
        let Context { graph, arrays, stored, .. } = *self.context;
        let (source, shape) = (&graph[node].source, &graph[node].shape);
        if let Some(array) = if let Source::Input(input) = *source { Some(input) } else { stored(node) } {
            return Ok(Found::Read(Origin::Array(array), self.index(map, &arrays[array].strides)?));
        }
        Ok(match source {
            Source::Apply(Op::Stored, _) if self.context.roots.iter().all(|root| root.node != node) => {
                return Err(Obstacle::Store(node, Reason::Early));
            }
            Source::Apply(
                Op::Fill | Op::Graft | Op::Stored | Op::Patch | Op::Clone | Op::Contiguous | Op::Detach,
                _,
            ) => Found::Alias(self.broadcast(source.values()[0], own)),
            Source::Input(_) | Source::Scalar(_) | Source::Constant(_) | Source::Literal(_) | Source::FaultRecord => {
                Found::Computed(SmallVec::new())
            }
            Source::Apply(..) | Source::Effect(..) => {
                Found::Computed(source.values().iter().map(|&operand| self.broadcast(operand, own)).collect())
            }
            Source::Position => Found::Read(Origin::Counter, self.index(map, &row_major(shape))?),
            Source::View(source, view) => Found::Alias(self.through(*source, view, map)),
            Source::Reshape(source) => {
                let position = self.index(map, &row_major(shape))?;
                self.reshape = Some(node);
                Found::Alias(self.anchored(*source, position))
            }
            Source::Concat(dim, parts) => Found::Alias(self.part_of(own, *dim, parts)?),
            Source::Gather(gather) => self.gathered(own, gather)?,
            Source::Group(_) | Source::Search(_) | Source::Tally(..) => {
                return Err(Obstacle::Store(node, Reason::Grouping));
            }
            Source::Reduce(reduction) => {
                let position = match reduction.segments {
                    Some(segments) => self.in_segment(own, reduction.operands[0], segments)?,
                    None => self.combined_by(own, reduction.operands[0])?,
                };
                let anchor = |&operand: &NodeId| match graph[operand].shape.is_empty() {
                    true => self.anchored(operand, self.piece.origin()),
                    false => self.anchored(operand, position.clone()),
                };
                Found::Computed(reduction.tuple().iter().map(anchor).collect())
            }
        })
    }

    fn gathered(&mut self, own @ (node, map): Use, gather: &Gather) -> Result<Found, Obstacle> {
        let (&Gather { operands: [source, index, is_valid], dim, origin, .. }, graph) = (gather, self.context.graph);
        let (bound, segments) = (graph[source].shape[dim], self.context.frame.and_then(|frame| frame.segments));
        let is_own = |segments: Segments| {
            segments.size == bound && [Some(segments.origin), Some((segments.origin.0, true))].contains(&origin)
        };
        // The index of a segment's element names that segment.
        if let Some(segment_dim) = self.piece.segment_dim.filter(|_| segments.is_some_and(is_own))
            && self.coordinate_of(own, dim)? == self.coordinate(self.elements)
        {
            return Ok(Found::Alias(self.anchored(source, self.position_in(source, map, dim, segment_dim)?)));
        } else if graph[node].count() > graph[source].count() && self.is_computed(source) {
            return Err(Obstacle::Store(source, Reason::Gathered));
        }
        let [index, is_valid] = [index, is_valid].map(|operand| self.broadcast(operand, own));
        let follows = self.dimension_for(index, bound);
        Ok(Found::Guarded(self.anchored(source, self.position_in(source, map, dim, follows)?), is_valid))
    }

    /// Whether a node costs more than a read.
    fn is_computed(&self, mut node: NodeId) -> bool {
        while (self.context.stored)(node).is_none() {
            match &self.context.graph[node].source {
                Source::Apply(
                    Op::Fill | Op::Graft | Op::Clone | Op::Contiguous | Op::Detach | Op::Retype | Op::Cast,
                    _,
                )
                | Source::View(..)
                | Source::Reshape(_) => node = self.context.graph[node].source.values()[0],
                source => return !source.values().is_empty(),
            }
        }
        false
    }

    /// The positions of the elements that a reduction over segments combines, if those are the piece's.
    fn in_segment(&mut self, own @ (node, map): Use, operand: NodeId, segments: Segments) -> Result<Affine, Obstacle> {
        let is_framed =
            self.context.frame.and_then(|frame| frame.segments).is_some_and(|own| own.offsets == segments.offsets);
        let segment_dim =
            self.piece.segment_dim.filter(|_| is_framed).ok_or(Obstacle::Store(node, Reason::OtherRows))?;
        let position = self.position_in(operand, map, segments.dim, self.elements)?;
        let mut others = position.clone();
        others.add(&self.coordinate(self.elements), -row_major(&self.context.graph[operand].shape)[segments.dim]);
        let moves =
            |(dim, &stride): (usize, &isize)| (stride != 0) == self.piece.is_divisible(dim) || self.extents[dim] == 1;
        let follows = segments.size == 1 || self.coordinate_of(own, segments.dim)? == self.coordinate(segment_dim);
        if follows && others.strides.iter().enumerate().all(moves) {
            Ok(position)
        } else {
            Err(Obstacle::Store(node, Reason::OtherRows))
        }
    }

    /// The one part of a concatenation that the piece sees.
    fn part_of(&mut self, (node, map): Use, dim: usize, parts: &[NodeId]) -> Result<Use, Obstacle> {
        let (graph, extents, coordinate) = (self.context.graph, &self.extents, self.coordinate_of((node, map), dim)?);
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
            || piece.segment_dim.is_some()
            || self.context.frame.is_none_or(|frame| frame.length() * graph[node].count() != graph[operand].count())
        {
            return Err(Obstacle::Store(node, Reason::OtherRows));
        }
        let reduced: Shape = whole.iter().zip(kept).map(|(whole, kept)| whole / kept).collect();
        let within = piece.column().unravel(&piece.extents, &reduced, &strides);
        let mut position = self.index(map, &strides)?;
        position.add(&within.map_err(|remedy| Obstacle::Index(remedy, Some(node)))?, 1);
        Ok(position)
    }
}
