//! How arrays lie in memory, and how a result should.

use std::ops::Range;

use smallvec::SmallVec;

use crate::{DType, Dialect, Graph, Source, View};

/// The size of each dimension.
pub type Shape = SmallVec<[usize; 4]>;
/// The distance in bytes between neighbours along each dimension.
pub type Strides = SmallVec<[isize; 4]>;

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
        let mut dims: SmallVec<[(usize, usize); 4]> =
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

    /// The byte offset and layout of a view of this array.
    pub fn view(&self, view: &View) -> (isize, Self) {
        let (offset, strides) = view.apply(&self.strides);
        (offset, Self { dtype: self.dtype, shape: view.shape.clone(), strides })
    }
}

fn dense_strides(dtype: DType, shape: &[usize], innermost_first: impl Iterator<Item = usize>) -> Strides {
    let mut strides = Strides::from_elem(0, shape.len());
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
        strides.push(match &node.source {
            Source::Input(input) => inputs[*input].clone(),
            Source::Scalar(_) => Strides::new(),
            Source::View(source, view) => view.apply(&strides[source.index()]).1,
            Source::Apply(_, operands) => {
                let seen = |operand: &crate::NodeId| {
                    let shape = &graph[*operand].shape;
                    let own = shape.iter().zip(&strides[operand.index()]);
                    let own = own.map(|(&size, &stride)| if size == 1 { 0 } else { stride.abs() });
                    std::iter::repeat_n(0, node.shape.len() - shape.len()).chain(own).collect()
                };
                let operands: SmallVec<[Strides; 4]> = operands.iter().map(seen).collect();
                dense_strides(node.dtype, &node.shape, order(node.shape.len(), &operands, dialect).into_iter())
            }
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
