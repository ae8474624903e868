//! How arrays lie in memory, and how a result should.

use std::iter::repeat_n;
use std::ops::Range;

use smallvec::SmallVec;

use crate::{DType, Dialect, Graph, NodeId, Op, Source, View};

/// The size of each dimension.
pub type Shape = SmallVec<usize, 4>;
/// The distance in bytes between neighbours along each dimension.
pub type Strides = SmallVec<isize, 4>;

/// Everything about an array but its address.
#[allow(missing_docs)]
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub dtype: DType,
    pub shape: Shape,
    pub strides: Strides,
}

impl Layout {
    /// Row-major order without gaps.
    pub fn contiguous(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.into(), strides: dense_strides(dtype, shape, (0..shape.len()).rev()) }
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The bytes of all elements together.
    pub fn bytes(&self) -> usize {
        self.count() * self.dtype.size()
    }

    /// The same order of dimensions, without gaps, repeats or reversals.
    pub fn densified(&self) -> Self {
        let magnitudes = self.strides.iter().map(|stride| stride.abs()).collect();
        let order = order(self.shape.len(), &[magnitudes], Dialect::default());
        Self { strides: dense_strides(self.dtype, &self.shape, order.into_iter()), ..self.clone() }
    }

    /// Whether two layouts of one shape put each element at the same bytes.
    pub fn steps_like(&self, other: &Self) -> bool {
        let agree = |dim: usize| self.shape[dim] == 1 || self.strides[dim] == other.strides[dim];
        self.dtype.size() == other.dtype.size() && (0..self.shape.len()).all(agree)
    }

    /// The bytes from the lowest element to the end of the highest, counted from the first element.
    #[inline]
    pub fn span(&self) -> Range<isize> {
        let mut span = 0..self.dtype.size() as isize;
        for (&size, &stride) in self.shape.iter().zip(&self.strides) {
            if size == 0 {
                return 0..0;
            }
            *(if stride < 0 { &mut span.start } else { &mut span.end }) += (size as isize - 1) * stride;
        }
        span
    }

    /// Whether no two elements can share a byte. It is false for a few exotic layouts in which none do.
    pub fn has_distinct_elements(&self) -> bool {
        let mut dims: SmallVec<(usize, usize), 4> =
            self.strides.iter().map(|stride| stride.unsigned_abs()).zip(self.shape.iter().copied()).collect();
        dims.sort_unstable();
        let mut covered = self.dtype.size();
        let steps_clear = |(stride, size): (usize, usize)| {
            let is_clear = size == 1 || stride >= covered;
            covered += stride * (size - 1);
            is_clear
        };
        self.count() == 0 || dims.into_iter().all(steps_clear)
    }

    /// The same elements in another shape, if strides can say that.
    pub fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        let mut result = Self::contiguous(self.dtype, shape);
        if self.count() <= 1 {
            return Some(result);
        }
        let mut runs = runs(&self.shape, &self.strides).into_iter();
        let (mut left, mut stride) = (1, 0);
        for (&size, own) in shape.iter().zip(&mut result.strides).rev() {
            if left == 1 && size > 1 {
                (left, stride) = runs.next()?;
            }
            if !left.is_multiple_of(size) {
                return None;
            }
            (*own, left, stride) = (stride, left / size, stride * size as isize);
        }
        Some(result)
    }

    /// Whether the elements lie in row-major order without gaps.
    pub fn is_contiguous(&self) -> bool {
        self.count() == 0 || self.steps_like(&Self::contiguous(self.dtype, &self.shape))
    }

    /// The byte offset and layout of a view of this array.
    pub fn view(&self, view: &View) -> (isize, Self) {
        let (offset, strides) = view.apply(&self.strides);
        (offset, Self { dtype: self.dtype, shape: view.shape.clone(), strides })
    }
}

/// The size and stride of each run of dimensions that one stride can cross, innermost first.
pub(crate) fn runs(shape: &[usize], strides: &[isize]) -> SmallVec<(usize, isize), 4> {
    let mut runs: SmallVec<(usize, isize), 4> = SmallVec::new();
    for (&size, &stride) in shape.iter().zip(strides).rev().filter(|&(&size, _)| size != 1) {
        match runs.last_mut() {
            Some((inner, step)) if step.checked_mul(*inner as isize) == Some(stride) => *inner *= size,
            _ => runs.push((size, stride)),
        }
    }
    runs
}

/// The strides of row-major order, in elements.
pub(crate) fn row_major(shape: &[usize]) -> Strides {
    Layout::contiguous(DType::UInt8, shape).strides
}

fn dense_strides(dtype: DType, shape: &[usize], innermost_first: impl Iterator<Item = usize>) -> Strides {
    let mut strides = Strides::from_iter(repeat_n(0, shape.len()));
    let mut stride = dtype.size() as isize;
    for dim in innermost_first {
        strides[dim] = stride;
        stride = stride.saturating_mul(shape[dim].max(1) as isize);
    }
    strides
}

/// The strides that each node would have in unfused code, where a result keeps the order of its operands'
/// dimensions: a channels-last input gives a channels-last result.
pub fn natural_strides(graph: &Graph, inputs: &[Strides], dialect: Dialect) -> Vec<Strides> {
    let mut strides: Vec<Strides> = Vec::with_capacity(graph.nodes().len());
    for node in graph.nodes() {
        let rank = node.shape.len();
        let seen = |operand: &NodeId| {
            let shape = &graph[*operand].shape;
            let own = shape.iter().zip(&strides[operand.index()]);
            let own = own.map(|(&size, &stride)| if size == 1 { 0 } else { stride.abs() });
            repeat_n(0, rank - shape.len()).chain(own).collect()
        };
        let order_of = |operands: &[NodeId], dialect| {
            order(rank, &operands.iter().map(seen).collect::<SmallVec<Strides, 4>>(), dialect)
        };
        let dense = |order: Shape| dense_strides(node.dtype, &node.shape, order.into_iter());
        let row_major = || dense((0..rank).rev().collect());
        strides.push(match &node.source {
            Source::Input(input) => inputs[*input].clone(),
            Source::Scalar(_) | Source::Constant(_) | Source::Position | Source::Apply(Op::Contiguous, _) => {
                row_major()
            }
            Source::View(source, view) => view.apply(&strides[source.index()]).1,
            Source::Reshape(source) => {
                let layout = Layout {
                    dtype: node.dtype,
                    shape: graph[*source].shape.clone(),
                    strides: strides[source.index()].clone(),
                };
                layout.reshaped(&node.shape).map_or_else(row_major, |layout| layout.strides)
            }
            Source::Apply(Op::Fill | Op::Graft, operands) | Source::Effect(_, operands) => {
                dense(order_of(&operands[..1], dialect))
            }
            Source::Apply(_, operands) => dense(order_of(operands, dialect)),
            // Of the orders that all parts share, PyTorch keeps only channels-last.
            Source::Concat(_, parts) => {
                let shared = order_of(parts, Dialect::NumPy);
                let is_channels_last = matches!(shared[..], [1, 3, 2, 0] | [1, 4, 3, 2, 0]);
                if dialect == Dialect::NumPy || is_channels_last { dense(shared) } else { row_major() }
            }
            Source::Reduce(reduction) if dialect == Dialect::NumPy && reduction.segments.is_none() => {
                dense(order_of(&reduction.operands[..1], dialect))
            }
            // PyTorch's `x[index]`, whose index wraps, keeps the order of the other dimensions.
            Source::Gather(gather) if dialect != Dialect::NumPy && matches!(gather.origin, Some((_, true))) => {
                let mut source: Strides = seen(&gather.operands[0]);
                source[gather.dim] = 0;
                dense(order(rank, &[source], dialect))
            }
            Source::Reduce(_) | Source::Gather(_) | Source::Group(_) | Source::Search(_) => row_major(),
            Source::Tally(..) | Source::Literal(_) | Source::FaultRecord => row_major(),
        });
    }
    strides
}

/// The dimensions, innermost first. Where operands disagree, PyTorch follows the first and NumPy stays row-major.
fn order(rank: usize, operands: &[Strides], dialect: Dialect) -> Shape {
    let belongs_inside = |dim: usize, other: usize| {
        let opinions = operands.iter().map(|strides| (strides[dim], strides[other]));
        let mut opinions = opinions.filter(|&(a, b)| a != 0 && b != 0 && a != b).map(|(a, b)| a < b);
        if dialect == Dialect::NumPy { opinions.reduce(|a, b| a && b) } else { opinions.next() }
    };
    let mut order: Shape = (0..rank).rev().collect();
    for next in 1..rank {
        let mut place = next;
        for earlier in (0..next).rev() {
            match belongs_inside(order[next], order[earlier]) {
                Some(true) => place = earlier,
                Some(false) => break,
                None => {}
            }
        }
        order[place..=next].rotate_right(1);
    }
    order
}
