//! The graph itself: nodes in the order in which they were written.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::{fmt, ops, slice};

use smallvec::SmallVec;

use crate::patch::Sparse;
use crate::segments::Grouped;
use crate::{DType, Error, Gather, Grouping, Kind, Number, Op, Reduction, Shape, View};

/// A node's place in its graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(pub(crate) u32);

impl NodeId {
    /// The position in [`Graph::nodes`].
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Work that is done once for each element, in the order written, whether or not its result is used.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Effect {
    /// Prints this name, a value and its position, and gives the value.
    Print(Arc<str>),
    /// Reads the cycle counter once a value is computed.
    Clock,
}

impl Effect {
    /// The name of the operation.
    pub fn name(&self) -> &'static str {
        if *self == Self::Clock { "clock" } else { "debug_print" }
    }
}

/// Where a node's value comes from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    /// The array input with this number.
    Input(usize),
    /// The run-time scalar with this number.
    Scalar(usize),
    /// A number that is known when compiling, as a [`Number::word`].
    Constant(u64),
    /// As `Constant`, but it follows from shapes, so it is an argument of the launch.
    Literal(u64),
    /// The address at which kernels record a bad index.
    FaultRecord,
    /// Each element's number in row-major order.
    Position,
    /// An operation on operands that broadcast to the node's shape, and have the types that it computes in.
    Apply(Op, SmallVec<NodeId, 4>),
    /// An effect on operands of the node's shape.
    Effect(Box<Effect>, SmallVec<NodeId, 4>),
    /// An affine rearrangement.
    View(NodeId, Box<View>),
    /// The same elements in row-major order.
    Reshape(NodeId),
    /// Parts that follow each other along a dimension. None is empty.
    Concat(usize, Box<[NodeId]>),
    /// A reduction, whose dimensions stay with size 1.
    Reduce(Box<Reduction>),
    /// The elements that an index names.
    Gather(Box<Gather>),
    /// For keys from 0 to `n`: where the run of each starts once they are sorted, then the stable order that sorts them.
    Group(NodeId),
    /// For each number from 0 up, how many of these are below it. On a GPU, they must be sorted.
    Search(NodeId),
    /// For keys and their values, or one value for all, each key's sum as a reduction over segments would give it. Only
    /// for a CPU.
    Tally([NodeId; 2], crate::Blocks),
}

impl Source {
    /// The nodes that it names.
    pub fn operands(&self) -> &[NodeId] {
        match self {
            Self::Input(_)
            | Self::Scalar(_)
            | Self::Constant(_)
            | Self::Literal(_)
            | Self::FaultRecord
            | Self::Position => &[],
            Self::Apply(_, operands) | Self::Effect(_, operands) => operands,
            Self::Tally(operands, _) => operands,
            Self::Gather(gather) => &gather.operands,
            Self::View(source, _) | Self::Reshape(source) | Self::Group(source) | Self::Search(source) => {
                slice::from_ref(source)
            }
            Self::Concat(_, parts) => parts,
            Self::Reduce(reduction) => &reduction.operands,
        }
    }

    /// The nodes whose values it needs.
    pub fn values(&self) -> &[NodeId] {
        match self {
            Self::Apply(Op::Fill, operands) => &operands[1..],
            Self::Apply(Op::Graft, operands) => &operands[..1],
            _ => self.operands(),
        }
    }
}

/// An array value.
#[allow(missing_docs)]
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub source: Source,
    pub dtype: DType,
    pub shape: Shape,
}

impl Node {
    /// The number of elements.
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }
}

/// Which scalar an [`Operand::Argument`](crate::Operand::Argument) has become.
#[derive(Clone, Copy, Debug)]
pub struct Binding {
    /// The place among [`Graph::scalars`].
    pub scalar: usize,
    /// The argument's name.
    pub name: u32,
    dtype: DType,
    is_imaginary: bool,
}

impl Binding {
    /// The scalar's word for another value of the argument.
    #[inline]
    pub fn word(self, number: Number) -> Result<u64, Error> {
        let part = if self.is_imaginary { number.imaginary() } else { number };
        part.word(self.dtype).ok_or(Error::Range { number, dtype: self.dtype })
    }
}

/// A view of a node, the first dimension that is indexed, the indices, and whether they wrap.
type Lookup = ((NodeId, View), usize, Vec<NodeId>, bool);

/// Array expressions over inputs and scalars. Graphs with equal [`nodes`](Self::nodes) share their kernels.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    nodes: Vec<Node>,
    inputs: SmallVec<NodeId, 4>,
    scalars: SmallVec<u64, 8>,
    bindings: Vec<Binding>,
    /// The indices that are grouped already.
    pub(crate) grouped: Vec<Grouped>,
    /// The results of [`take`](Self::take), by its arguments. Equal arithmetic is shared later, but not equal reads.
    pub(crate) taken: rustc_hash::FxHashMap<Lookup, NodeId>,
    /// The inputs that are prepared segments.
    pub(crate) declared: Vec<(NodeId, Grouping)>,
    /// Nodes that are stored before all else is computed.
    pub(crate) early: Vec<NodeId>,
    pub(crate) sparse: Vec<Sparse>,
}

impl Graph {
    /// An empty graph with room for this many nodes.
    pub fn with_capacity(nodes: usize) -> Self {
        Self { nodes: Vec::with_capacity(nodes), ..Self::default() }
    }

    /// The nodes; each comes after its operands.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The names of the nodes, in order.
    pub fn ids(&self) -> impl DoubleEndedIterator<Item = NodeId> + Clone + use<> {
        (0..self.nodes.len() as u32).map(NodeId)
    }

    /// The nodes with an effect.
    pub fn effects(&self) -> impl Iterator<Item = NodeId> {
        self.ids().filter(|&node| matches!(self[node].source, Source::Effect(..)))
    }

    /// A quick hash of the nodes. It leaves out the shapes that follow from others.
    pub fn fingerprint(&self) -> u64 {
        let mut hasher = rustc_hash::FxHasher::default();
        for Node { source, dtype, shape } in &self.nodes {
            let (tag, operands) = match source {
                Source::Apply(op, operands) => (op.code(), &operands[..]),
                Source::Scalar(_) => (u32::MAX, &[][..]),
                _ => {
                    (source, shape, dtype).hash(&mut hasher);
                    continue;
                }
            };
            let word = operands
                .iter()
                .fold(u64::from(tag) << 4 | *dtype as u64, |word, operand| word.rotate_left(11) ^ u64::from(operand.0));
            hasher.write_u64(word);
        }
        hasher.finish()
    }

    /// The node of each input.
    pub fn inputs(&self) -> &[NodeId] {
        &self.inputs
    }

    /// The argument word of each scalar; see [`Number::word`].
    pub fn scalars(&self) -> &[u64] {
        &self.scalars
    }

    /// The scalars that come from named arguments.
    pub fn bindings(&self) -> &[Binding] {
        &self.bindings
    }

    pub(crate) fn push(&mut self, source: Source, dtype: DType, shape: Shape) -> NodeId {
        self.nodes.push(Node { source, dtype, shape });
        NodeId(self.nodes.len() as u32 - 1)
    }

    /// As [`push`](Self::push), unless there is such a node.
    pub(crate) fn intern(&mut self, source: Source, dtype: DType, shape: Shape) -> NodeId {
        let (first, node) = (source.operands()[0].index(), Node { source, dtype, shape });
        let known = self.ids().skip(first).find(|&other| self[other] == node);
        known.unwrap_or_else(|| self.push(node.source, dtype, node.shape))
    }

    /// Adds a number that follows from shapes, in a type that holds it. Other shapes then need no other code.
    pub(crate) fn literal(&mut self, number: Number, dtype: DType) -> NodeId {
        let real = self.push(Source::Literal(number.word(dtype.part()).unwrap_or(0)), dtype.part(), Shape::new());
        self.retype(real, dtype)
    }

    pub(crate) fn redefine(&mut self, node: NodeId, source: Source) {
        if let Source::Input(_) = source {
            self.inputs.push(node);
        }
        self.nodes[node.index()].source = source;
    }

    /// Adds the next input.
    pub fn input(&mut self, dtype: DType, shape: &[usize]) -> NodeId {
        let node = self.push(Source::Input(self.inputs.len()), dtype, Shape::from(shape));
        self.inputs.push(node);
        node
    }

    /// Adds a scalar. Its value is an argument of the launch, so another value compiles nothing.
    pub(crate) fn scalar(&mut self, number: Number, dtype: DType, name: Option<u32>) -> Result<NodeId, Error> {
        let mut part = |is_imaginary| {
            let binding =
                Binding { scalar: self.scalars.len(), name: name.unwrap_or(0), dtype: dtype.part(), is_imaginary };
            self.scalars.push(binding.word(number)?);
            self.bindings.extend(name.map(|_| binding));
            Ok(self.push(Source::Scalar(binding.scalar), dtype.part(), Shape::new()))
        };
        if dtype.kind() != Kind::Complex {
            return part(false);
        }
        let parts = [part(false)?, part(true)?];
        self.operation(Op::Complex, parts.into_iter().collect(), dtype)
    }

    /// Adds a number that becomes a part of the code. An integer type takes the nearest value that it has.
    pub fn constant(&mut self, value: f64, dtype: DType) -> NodeId {
        let (lowest, highest) = dtype.limits();
        let number = match dtype.kind() {
            Kind::Integer if value < 0.0 => Number::Int((value as i128).max(lowest) as i64),
            Kind::Integer => Number::UInt((value as i128).min(highest) as u64),
            _ => Number::Float(value),
        };
        let real = self.push(Source::Constant(number.word(dtype.part()).unwrap_or(0)), dtype.part(), Shape::new());
        self.retype(real, dtype)
    }

    /// The value of `node` in another type.
    pub fn cast(&mut self, node: NodeId, dtype: DType) -> NodeId {
        self.convert(Op::Cast, node, dtype)
    }

    /// As [`cast`](Self::cast), but a half float keeps the precision that it has gathered in float32.
    pub(crate) fn retype(&mut self, node: NodeId, dtype: DType) -> NodeId {
        self.convert(if self[node].dtype.computed() == dtype.computed() { Op::Retype } else { Op::Cast }, node, dtype)
    }

    fn convert(&mut self, op: Op, node: NodeId, dtype: DType) -> NodeId {
        if self[node].dtype == dtype {
            return node;
        }
        self.push(Source::Apply(op, [node].into_iter().collect()), dtype, self[node].shape.clone())
    }

    /// Adds an effect on `node`.
    pub fn effect(&mut self, effect: Effect, node: NodeId) -> Result<NodeId, Error> {
        let shape = self[node].shape.clone();
        let (dtype, position) = match effect {
            Effect::Print(_) => (self[node].dtype, Some(self.position(&shape)?)),
            Effect::Clock => (DType::Int64, None),
        };
        Ok(self.push(Source::Effect(Box::new(effect), [node].into_iter().chain(position).collect()), dtype, shape))
    }

    /// Which nodes the values of `results` need.
    pub fn needed_by(&self, results: impl IntoIterator<Item = NodeId>) -> Vec<bool> {
        let mut is_needed = vec![false; self.nodes.len()];
        results.into_iter().for_each(|result| is_needed[result.index()] = true);
        for node in self.ids().rev() {
            if is_needed[node.index()] {
                self[node].source.values().iter().for_each(|operand| is_needed[operand.index()] = true);
            }
        }
        is_needed
    }
}

/// Refuses a shape whose bytes cannot be counted.
pub(crate) fn checked(shape: Shape) -> Result<Shape, Error> {
    let bytes = shape.iter().try_fold(16_isize, |bytes, &size| bytes.checked_mul(size.max(1).try_into().ok()?));
    if bytes.is_some() { Ok(shape) } else { Err(Error::TooLarge(shape.to_vec())) }
}

impl ops::Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, node: NodeId) -> &Node {
        &self.nodes[node.index()]
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v{}", self.0)
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (number, Node { source, dtype, shape }) in self.nodes.iter().enumerate() {
            let operands = source.operands().iter().map(NodeId::to_string).collect::<Vec<_>>().join(", ");
            let text = match source {
                Source::Input(input) => format!("input {input}"),
                Source::Scalar(scalar) => format!("scalar {scalar}"),
                Source::Constant(word) => format!("constant {word:#x}"),
                Source::Literal(word) => format!("literal {word:#x}"),
                Source::FaultRecord => "fault record".to_owned(),
                Source::Gather(gather) => format!("gather({operands}, dim={})", gather.dim),
                Source::Group(_) => format!("group({operands})"),
                Source::Tally(..) => format!("tally({operands})"),
                Source::Search(_) => format!("search({operands})"),
                Source::Position => "position".to_owned(),
                Source::Apply(Op::PowerOf(exponent), _) => format!("pow({operands}, {exponent})"),
                Source::Apply(op, _) => format!("{}({operands})", op.name()),
                Source::Effect(effect, _) => format!("{}({operands})", effect.name()),
                Source::View(..) => format!("view({operands})"),
                Source::Reshape(_) => format!("reshape({operands})"),
                Source::Concat(dim, _) => format!("cat({operands}, dim={dim})"),
                Source::Reduce(reduction) => {
                    let prefix = if reduction.segments.is_some() { "segment_" } else { "" };
                    format!("{prefix}{}({operands})", reduction.reducer.name())
                }
            };
            writeln!(f, "v{number}: {dtype}{shape:?} = {text}")?;
        }
        Ok(())
    }
}
