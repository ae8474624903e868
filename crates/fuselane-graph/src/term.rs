//! Arithmetic notation for nodes, so that formulas on a graph read as formulas.

use std::cell::RefCell;
use std::ops;

use crate::{DType, Error, Graph, Kind, NodeId, Number, Op, Operand, Shape};

/// A graph that is being written to, and the first error that this met.
pub(crate) struct Writer(RefCell<(Graph, Option<Error>)>);

/// A node together with its graph. Operands of one operation have one type, which a plain `f64` takes too.
#[derive(Clone, Copy)]
pub(crate) struct Term<'g> {
    writer: &'g Writer,
    pub node: NodeId,
}

impl Graph {
    /// Adds the nodes of a formula. It gets the function that makes a term of a node.
    pub(crate) fn write(
        &mut self,
        formula: impl for<'g> FnOnce(&dyn Fn(NodeId) -> Term<'g>) -> Term<'g>,
    ) -> Result<NodeId, Error> {
        let writer = Writer(RefCell::new((std::mem::take(self), None)));
        let node = formula(&|node| Term { writer: &writer, node }).node;
        let error;
        (*self, error) = writer.0.into_inner();
        error.map_or(Ok(node), Err)
    }
}

pub(crate) trait IntoTerm<'g> {
    fn beside(self, other: Term<'g>) -> Term<'g>;
}

impl<'g> IntoTerm<'g> for Term<'g> {
    fn beside(self, _: Term<'g>) -> Term<'g> {
        self
    }
}

impl<'g> IntoTerm<'g> for f64 {
    fn beside(self, other: Term<'g>) -> Term<'g> {
        other.change(|graph, node| Ok(graph.constant(self, graph[node].dtype)))
    }
}

impl<'g> Term<'g> {
    /// The node that `make` adds. After an error, terms only stand in for the nodes that were meant.
    pub fn change(self, make: impl FnOnce(&mut Graph, NodeId) -> Result<NodeId, Error>) -> Self {
        let (graph, failure) = &mut *self.writer.0.borrow_mut();
        match failure {
            Some(_) => self,
            None => Self {
                node: make(graph, self.node).unwrap_or_else(|error| {
                    *failure = Some(error);
                    self.node
                }),
                ..self
            },
        }
    }

    pub fn dtype(self) -> DType {
        self.writer.0.borrow().0[self.node].dtype
    }

    pub fn is_complex(self) -> bool {
        self.dtype().kind() == Kind::Complex
    }

    pub fn like(self, value: impl IntoTerm<'g>) -> Self {
        value.beside(self)
    }

    /// `op` of this term and others.
    pub fn apply<const N: usize>(self, op: Op, others: [Self; N]) -> Self {
        let dtype = if op == Op::Where { others[0] } else { self }.dtype();
        let nodes = [self].into_iter().chain(others).map(|term| term.node);
        self.change(|graph, _| match op {
            // The exponent keeps its own type.
            Op::Ldexp | Op::FromEnd => graph.operation(op, nodes.collect(), dtype),
            _ => graph.typed(op, &nodes.map(Operand::Node).collect::<Vec<_>>(), dtype),
        })
    }

    pub fn then(self, op: Op) -> Self {
        self.apply(op, [])
    }

    pub fn with(self, op: Op, other: impl IntoTerm<'g>) -> Self {
        self.apply(op, [self.like(other)])
    }

    pub fn select(self, on_true: Self, on_false: impl IntoTerm<'g>) -> Self {
        self.apply(Op::Where, [on_true, on_true.like(on_false)])
    }

    /// This term where `mask` holds, and 0 elsewhere.
    pub fn only_where(self, mask: Self) -> Self {
        mask.select(self, 0.0)
    }

    /// 0 where `mask` holds, and this term elsewhere.
    pub fn except_where(self, mask: Self) -> Self {
        mask.select(self.like(0.0), self)
    }

    pub fn zeros(self) -> Self {
        self.with(Op::Fill, 0.0)
    }

    pub fn cast(self, dtype: DType) -> Self {
        self.change(|graph, node| Ok(graph.cast(node, dtype)))
    }

    pub fn real(self) -> Self {
        self.then(Op::Real)
    }

    pub fn imag(self) -> Self {
        self.then(Op::Imag)
    }

    pub fn conj(self) -> Self {
        if self.is_complex() { self.then(Op::Conj) } else { self }
    }
}

impl<'g> Term<'g> {
    pub fn shape(self) -> Shape {
        self.writer.0.borrow().0[self.node].shape.clone()
    }

    pub fn retype(self, dtype: DType) -> Self {
        self.change(|graph, node| Ok(graph.retype(node, dtype)))
    }

    /// In the type in which it is computed.
    pub fn widened(self) -> Self {
        self.retype(self.dtype().computed())
    }

    pub fn reshape(self, shape: &[usize]) -> Self {
        self.change(|graph, node| graph.reshape(node, shape))
    }

    pub fn broadcast(self, shape: &[usize]) -> Self {
        self.change(|graph, node| graph.broadcast(node, shape))
    }

    /// A number that follows from shapes, in this term's type.
    pub fn literal(self, number: Number) -> Self {
        self.change(|graph, node| Ok(graph.literal(number, graph[node].dtype)))
    }

    pub fn size(self, size: usize) -> Self {
        self.literal(Number::Int(size as i64))
    }

    /// This term, whose gradient goes to `carrier`.
    pub fn grafted(self, carrier: Self) -> Self {
        self.change(|graph, node| {
            graph.operation(Op::Graft, [node, carrier.node].into_iter().collect(), graph[node].dtype)
        })
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $op:ident),*) => {$(
        impl<'g, T: IntoTerm<'g>> ops::$trait<T> for Term<'g> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.with(Op::$op, other)
            }
        }

        impl<'g> ops::$trait<Term<'g>> for f64 {
            type Output = Term<'g>;

            fn $method(self, other: Term<'g>) -> Term<'g> {
                other.like(self).with(Op::$op, other)
            }
        }
    )*};
}

operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, BitAnd bitand BitwiseAnd, BitOr bitor BitwiseOr);

impl ops::Neg for Term<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.then(Op::Neg)
    }
}
