//! An index that is grouped once, for many calls.

use fuselane_graph::{DType, Grouping, Indexing, counting_type};

use crate::arrays::implement;
use crate::arrays::sealed::{Read, Visitor};
use crate::call::{Detail, Details};
use crate::{Argument, DeviceBuffer, Expr, Result, fuse};

/// Which elements each segment has. It owns a checked copy of its index, on the index's device. A fused closure takes
/// it as one argument, for [`By::segments`](crate::By::segments).
///
/// ```
/// use fuselane::{By, Segments};
///
/// let message = fuselane::fuse(|[x, weight, source, edges]| (x.take(0, source) * weight).sum(By::segments(edges)));
/// let edges = Segments::new(&[1, 0, 1], 3)?;
/// let sums: Vec<f32> = message.call((&[10.0_f32, 20.0], &[1.0_f32, 2.0, 3.0], &[0, 0, 1], &edges))?;
/// assert_eq!(sums, [20.0, 70.0, 0.0]);
/// # Ok::<(), fuselane::Error>(())
/// ```
#[derive(Debug)]
pub struct Segments {
    plan: Plan,
    size: usize,
    length: usize,
}

#[derive(Debug)]
enum Plan {
    Narrow(Vec<i32>),
    Wide(Vec<i64>),
    NarrowOnGpu(DeviceBuffer<i32>),
    WideOnGpu(DeviceBuffer<i64>),
}

/// The number of an array's elements, and whether it is on a GPU.
fn inspect(array: &impl Argument) -> (usize, bool) {
    let mut details = Details::default();
    array.visit(&mut details);
    (if let [Detail::Array(layout)] = &details.0[..] { layout.count() } else { 1 }, details.1.is_some())
}

impl Segments {
    /// `size` segments, from a vector that names each element's.
    pub fn new(index: impl Argument, size: usize) -> Result<Self> {
        let length = inspect(&index).0;
        Self::prepare(index, Grouping::Index { size, wraps: false, is_sorted: false }, size, length)
    }

    /// Segments of `length` elements that lie one after another. `offsets` runs from 0 to `length`.
    pub fn from_offsets(offsets: impl Argument, length: usize) -> Result<Self> {
        let size = inspect(&offsets).0.saturating_sub(1);
        Self::prepare(offsets, Grouping::Offsets, size, length)
    }

    fn prepare(array: impl Argument, grouping: Grouping, size: usize, length: usize) -> Result<Self> {
        let prepare = fuse(|[array]| Expr::indexed(Indexing::Prepare(grouping, length), 0, &[array]));
        let plan = match (inspect(&array).1, counting_type(size.max(length))) {
            (false, DType::Int32) => Plan::Narrow(prepare.call(array)?),
            (false, _) => Plan::Wide(prepare.call(array)?),
            (true, DType::Int32) => Plan::NarrowOnGpu(prepare.call(array)?),
            (true, _) => Plan::WideOnGpu(prepare.call(array)?),
        };
        Ok(Self { plan, size, length })
    }

    /// The number of segments.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The number of elements.
    pub fn length(&self) -> usize {
        self.length
    }
}

implement!(read [] &Segments: |self, visitor| {
    match &self.plan {
        Plan::Narrow(plan) => Read::visit(&plan, visitor),
        Plan::Wide(plan) => Read::visit(&plan, visitor),
        Plan::NarrowOnGpu(plan) => Read::visit(&plan, visitor),
        Plan::WideOnGpu(plan) => Read::visit(&plan, visitor),
    }
    visitor.segments(self.length);
});
