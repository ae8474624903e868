//! Lets a CPU update a few rows of a large array in a time that does not depend on the others.

use super::{Origin, PlannedKernel, PlannedOperand, PlannedPiece, SortingKind};
use crate::patch::SEGMENTS_PER_LISTED_KEY;
use crate::{DType, Layout};

const UNIT: isize = size_of::<i32>() as isize;

/// Whether the piece skips the empty ones of these `size` segments, and reads their grouping only as the offsets of
/// the one that it is at, or as the order.
fn suits(piece: &PlannedPiece, grouping: Origin, size: usize) -> bool {
    let (Some(dim), Some(offsets)) = (piece.segment_dim, piece.formula.offsets) else { return false };
    let is_plain = |own: &PlannedOperand| match own.layout.strides[dim] {
        0 => own.offset > size as isize * UNIT,
        stride => stride == UNIT && own.offset <= UNIT && own.indexed.is_empty(),
    };
    piece.formula.skips_empty
        && (piece.operands[offsets].origin, piece.extents[dim]) == (grouping, size)
        && piece.operands.iter().filter(|own| own.origin == grouping).all(is_plain)
}

/// Turns each [`SortingKind::Group`] of a few keys into a [`SortingKind::List`], if all its readers can do with that.
/// The temporaries are the arrays from `first_temporary` on.
pub fn list_segments(kernels: &mut [PlannedKernel], arrays: &mut [Layout], first_temporary: usize) {
    for number in 0..kernels.len() {
        let Some(sorting) = kernels[number].sorting.as_ref().filter(|own| own.kind == SortingKind::Group) else {
            continue;
        };
        let (target, keys) = (sorting.target, &sorting.sources[0].2);
        let (grouping, length) = (Origin::Array(target), keys.count());
        let size = arrays[target].count() - length - 1;
        let reads = |piece: &PlannedPiece| piece.operands.iter().any(|own| own.origin == grouping);
        let serves = |kernel: &PlannedKernel| {
            kernel.sorting.iter().flat_map(|own| &own.sources).all(|source| source.0 != target)
                && kernel.pieces.iter().all(|piece| !reads(piece) || suits(piece, grouping, size))
        };
        let pays = size / SEGMENTS_PER_LISTED_KEY >= length && keys.dtype == DType::Int32;
        if !(pays && target >= first_temporary && kernels.iter().all(serves)) {
            continue;
        }
        arrays[target] = Layout::contiguous(DType::Int32, &[3 * length + 1]);
        kernels[number].sorting.iter_mut().for_each(|sorting| sorting.kind = SortingKind::List { size });
        for piece in kernels.iter_mut().flat_map(|kernel| &mut kernel.pieces).filter(|piece| reads(piece)) {
            piece.formula.is_listed = true;
            let orders = piece.operands.iter_mut().filter(|own| own.origin == grouping && own.offset > UNIT);
            orders.for_each(|order| order.offset -= (size - 2 * length) as isize * UNIT);
        }
    }
}
