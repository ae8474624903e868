//! Finds costly work that a piece would do many times over: on a broadcast array, or on each neighbour of a stencil.

use rustc_hash::FxHashMap;

use super::affine::Affine;
use super::walk::{Found, Use, Walk};
use crate::{NodeId, Op, Shape, Source};

/// Costs are in additions. These are those of a division, and of an operation that [is costly](Op::is_costly).
const DIVISION: usize = 8;
const FUNCTION: usize = 16;
/// What storing an element and reading it back costs.
const STORING: usize = 48;
/// What a kernel of its own must spare.
const LEAST_SPARED: usize = 1 << 19;
/// Smaller pieces are not looked into.
const LEAST_POSITIONS: usize = 1 << 12;
/// A value that stays the same for this many neighbours is computed once for them all.
const SHARED_RUN: usize = 256;
/// A gathered row costs as much as this many elements, however short it is.
const GATHERED_RUN: usize = 16;

/// A bit for each dimension of the piece.
type Dims = u64;

/// What the piece does for a use.
#[derive(Clone, Copy, Default)]
struct Work {
    /// Those along which the value changes.
    dims: Dims,
    /// Along the costliest way from a read.
    cost: usize,
    /// It comes from a reduction or an effect of the piece, and so cannot go before it.
    is_bound: bool,
}

impl Work {
    fn of(source: &Source) -> Self {
        use Op::*;
        let cost = match source {
            Source::Apply(op, _) if op.is_costly() => FUNCTION,
            Source::Apply(Uniform | Normal | Polar | Angle | Digamma, _) => FUNCTION,
            Source::Apply(Div | FloorDivide | Reciprocal | Sqrt | Rsqrt | Hypot | PowerOf(..0), _) => DIVISION,
            Source::Apply(op, _) => usize::from(*op != Retype),
            _ => 0,
        };
        Self { dims: 0, cost, is_bound: matches!(source, Source::Reduce(_) | Source::Effect(..)) }
    }

    fn beside(self, other: Self) -> Self {
        Self {
            dims: self.dims | other.dims,
            cost: self.cost.max(other.cost),
            is_bound: self.is_bound || other.is_bound,
        }
    }

    fn after(self, earlier: Self) -> Self {
        Self { cost: self.cost + earlier.cost, ..self.beside(earlier) }
    }
}

fn moving(index: &Affine, rank: usize) -> Dims {
    (0..rank).filter(|&dim| index.strides[dim] != 0).fold(0, |dims, dim| dims | 1 << dim)
}

/// The nodes that are better stored first. `order` has each use after those that it needs.
pub fn costly_repeats(walk: &Walk<'_>, found: &FxHashMap<Use, Found>, order: &[Use], results: Vec<Use>) -> Vec<NodeId> {
    let (graph, extents, kept) = (walk.context.graph, &walk.piece.extents, walk.piece.kept);
    let (rank, positions) = (extents.len(), extents.iter().product::<usize>());
    // A GPU has arithmetic to spare, and its launches are slow.
    if walk.context.is_for_gpu
        || walk.piece.segment_dim.is_some()
        || rank >= Dims::BITS as usize
        || positions < LEAST_POSITIONS
    {
        return Vec::new();
    }
    let (mut works, mut uses) = (FxHashMap::<Use, Work>::default(), FxHashMap::<NodeId, usize>::default());
    let mut innermost_first: Shape = (0..rank).rev().collect();
    for key @ &(node, _) in order {
        let own = match &found[key] {
            Found::Read(_, index) => {
                if moving(index, rank).count_ones() as usize == rank {
                    innermost_first.sort_by_key(|&dim| index.strides[dim].unsigned_abs());
                }
                Work { dims: moving(index, rank), ..Work::default() }
            }
            Found::Computed(_) => Work::of(&graph[node].source),
            Found::Alias(_) | Found::Guarded(..) => Work::default(),
        };
        let earlier = walk.needs(&found[key]).iter().map(|need| works[need]).fold(Work::default(), Work::beside);
        works.insert(*key, own.after(earlier));
        *uses.entry(node).or_default() += 1;
    }

    let is_worth_storing = |node: NodeId, Work { dims, cost, is_bound }: Work| {
        let run: usize =
            innermost_first.iter().take_while(|&&dim| dims >> dim & 1 == 0).map(|&dim| extents[dim]).product();
        // What is the same all along the row of a reduction is computed once for that.
        let times = if dims >> kept == 0 { extents[..kept].iter().product() } else { positions };
        let times = if walk.indices.is_empty() || run == 1 { times } else { times / run * run.max(GATHERED_RUN) };
        let work = times.saturating_mul(uses[&node] * cost);
        let spared = work.saturating_sub(graph[node].count().saturating_mul(cost + STORING));
        !is_bound && cost >= DIVISION && run < SHARED_RUN && spared >= LEAST_SPARED
    };
    let (mut pending, mut stored) = (results, Vec::new());
    while let Some(key @ (node, _)) = pending.pop() {
        match (works.remove(&key), &found[&key]) {
            (Some(work), Found::Computed(_)) if is_worth_storing(node, work) => stored.push(node),
            (Some(_), own) => pending.extend(walk.needs(own)),
            (None, _) => {}
        }
    }
    stored
}
