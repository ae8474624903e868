//! The ways in which a value can share the memory of another.

use fuselane_graph::{DType, Dialect, Error, Graph, Layout, NodeId, Op, Shape, View};

/// One step from a base toward a view of it.
#[derive(Clone, PartialEq)]
pub enum Transform {
    View(View),
    Reshape(Shape),
    /// `Real`, `Imag`, `Conj` or `Detach`.
    Apply(Op),
    Bitcast(DType),
}

impl Transform {
    /// The view's content, given that of its source.
    pub fn read(&self, graph: &mut Graph, node: NodeId) -> Result<NodeId, Error> {
        match self {
            Self::View(view) => graph.view(node, view.clone()),
            Self::Reshape(shape) => graph.reshape(node, shape),
            Self::Apply(op) => graph.apply(Dialect::default(), *op, &[node.into()]),
            Self::Bitcast(dtype) => graph.bitcast(node, *dtype),
        }
    }

    /// The view's type and shape.
    pub fn result(&self, dtype: DType, shape: &Shape) -> (DType, Shape) {
        match self {
            Self::View(View { shape, .. }) | Self::Reshape(shape) => (dtype, shape.clone()),
            Self::Apply(Op::Real | Op::Imag) => (dtype.part(), shape.clone()),
            Self::Apply(_) => (dtype, shape.clone()),
            Self::Bitcast(other) => (*other, shape.clone()),
        }
    }

    pub fn stops_gradients(&self) -> bool {
        matches!(self, Self::Apply(Op::Detach) | Self::Bitcast(_))
    }
}

/// The node of a view of `base`.
pub fn read_through(graph: &mut Graph, base: NodeId, transforms: &[Transform]) -> Result<NodeId, Error> {
    transforms.iter().try_fold(base, |node, transform| transform.read(graph, node))
}

/// The byte offset and layout of a view in its base, if it has one.
pub fn locate(base: &Layout, transforms: &[Transform]) -> Option<(isize, Layout)> {
    transforms.iter().try_fold((0, base.clone()), |(offset, layout), transform| {
        let dtype = transform.result(layout.dtype, &layout.shape).0;
        let (shift, layout) = match transform {
            Transform::View(view) => layout.view(view),
            Transform::Reshape(shape) => (0, layout.reshaped(shape)?),
            Transform::Apply(Op::Imag) => (dtype.size() as isize, layout),
            _ => (0, layout),
        };
        Some((offset + shift, Layout { dtype, ..layout }))
    })
}
