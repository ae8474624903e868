//! The graph itself: nodes in the order in which they were written.

use std::hash::{Hash, Hasher};
use std::{fmt, ops};

use smallvec::SmallVec;

use crate::{DType, Error, Number, Op, Shape, View};

/// A node's place in its graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(u32);

impl NodeId {
    /// The position in [`Graph::nodes`].
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Where a node's value comes from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    /// The array input with this number.
    Input(usize),
    /// The run-time scalar with this number.
    Scalar(usize),
    /// An operation on operands that broadcast to the node's shape, and have the types that it computes in.
    Apply(Op, SmallVec<[NodeId; 4]>),
    /// A rearrangement.
    View(NodeId, Box<View>),
}

/// An array value.
#[allow(missing_docs)]
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub source: Source,
    pub dtype: DType,
    pub shape: Shape,
}

/// Array expressions over inputs and scalars. Graphs with equal [`nodes`](Self::nodes) share their kernels.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    nodes: Vec<Node>,
    inputs: Vec<NodeId>,
    scalars: Vec<u64>,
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

    /// A quick hash of the nodes. It leaves out the shapes that follow from others.
    pub fn fingerprint(&self) -> u64 {
        let mut hasher = rustc_hash::FxHasher::default();
        for Node { source, dtype, shape } in &self.nodes {
            let (tag, operands) = match source {
                Source::Apply(op, operands) => (op.code(), &operands[..]),
                Source::Scalar(_) => (u32::MAX, &[][..]),
                Source::Input(_) | Source::View(..) => {
                    (source, shape, dtype).hash(&mut hasher);
                    continue;
                }
            };
            let word = operands
                .iter()
                .fold(u64::from(tag) << 3 | *dtype as u64, |word, operand| word.rotate_left(11) ^ u64::from(operand.0));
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

    pub(crate) fn push(&mut self, source: Source, dtype: DType, shape: Shape) -> NodeId {
        self.nodes.push(Node { source, dtype, shape });
        NodeId(self.nodes.len() as u32 - 1)
    }

    /// Adds the next input.
    pub fn input(&mut self, dtype: DType, shape: &[usize]) -> NodeId {
        let node = self.push(Source::Input(self.inputs.len()), dtype, Shape::from_slice(shape));
        self.inputs.push(node);
        node
    }

    /// Adds a scalar. Its value is an argument of the launch, so another value compiles nothing.
    pub fn scalar(&mut self, number: Number, dtype: DType) -> Result<NodeId, Error> {
        self.scalars.push(number.word(dtype).ok_or(Error::Range { number, dtype })?);
        Ok(self.push(Source::Scalar(self.scalars.len() - 1), dtype, Shape::new()))
    }

    /// The value of `node` in another type.
    pub fn cast(&mut self, node: NodeId, dtype: DType) -> NodeId {
        if self[node].dtype == dtype {
            return node;
        }
        self.push(Source::Apply(Op::Cast, [node].into_iter().collect()), dtype, Shape::from_slice(&self[node].shape))
    }

    /// A rearrangement of `node`.
    pub fn view(&mut self, node: NodeId, view: View) -> Result<NodeId, Error> {
        if !view.fits(&self[node].shape) {
            return Err(Error::Expand { from: self[node].shape.to_vec(), to: view.shape.to_vec() });
        }
        let shape = checked(view.shape.clone())?;
        Ok(self.push(Source::View(node, Box::new(view)), self[node].dtype, shape))
    }

    /// `node` repeated to fill `shape`.
    pub fn broadcast(&mut self, node: NodeId, shape: &[usize]) -> Result<NodeId, Error> {
        if self[node].shape[..] == *shape {
            return Ok(node);
        }
        self.view(node, View::broadcast(&self[node].shape, shape)?)
    }
}

/// Refuses a shape whose bytes cannot be counted.
pub(crate) fn checked(shape: Shape) -> Result<Shape, Error> {
    let bytes = shape.iter().try_fold(8_isize, |bytes, &size| bytes.checked_mul(size.max(1).try_into().ok()?));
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
            let text = match source {
                Source::Input(input) => format!("input {input}"),
                Source::Scalar(scalar) => format!("scalar {scalar}"),
                Source::View(source, _) => format!("view({source})"),
                Source::Apply(Op::PowerOf(exponent), base) => format!("pow({}, {exponent})", base[0]),
                Source::Apply(op, operands) => {
                    format!("{}({})", op.name(), operands.iter().map(NodeId::to_string).collect::<Vec<_>>().join(", "))
                }
            };
            writeln!(f, "v{number}: {dtype}{shape:?} = {text}")?;
        }
        Ok(())
    }
}
