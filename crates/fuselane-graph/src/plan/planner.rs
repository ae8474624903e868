//! Chooses the kernel for each result, and what must be stored between kernels.

use rustc_hash::{FxHashMap, FxHashSet};

use super::piece::{Frame, Root, cut_up};
use super::walk::Context;
use super::{MAX_RESULTS, PlannedKernel, Reason, Sorting, SortingKind};
use crate::{DType, Dialect, Error, Graph, Kind, Layout, NodeId, Op, Reducer, Source, Strides, View, natural_strides};

/// A result looks for a kernel to join among this many.
const MOST_CANDIDATES: usize = 4;

/// The kernels that compute `results`, in order. `arrays` holds the layouts of the inputs and the results, and gets
/// those of the temporaries. `natural` is from [`natural_strides`].
pub fn plan(
    graph: &Graph,
    results: &[NodeId],
    arrays: &mut Vec<Layout>,
    natural: &[Strides],
    is_for_gpu: bool,
) -> Vec<PlannedKernel> {
    let (given, sums) = (arrays.len(), graph.decisive_sums(results));
    let mut planner = Planner { is_for_gpu, ..Planner::new(graph, results, natural, arrays) };
    place_all(&mut planner, results, &[]);
    let pieces = planner.groups.iter().flat_map(|group| &group.kernel.pieces);
    let mut first: Vec<_> = pieces.flat_map(|piece| &piece.repeated).map(|&node| (node, Reason::Repeated)).collect();
    if !first.is_empty() || sums.iter().any(|&sum| planner.computations(sum) > 1) {
        first.extend(sums.into_iter().map(|sum| (sum, Reason::Compared)));
        first.sort_by_key(|&(node, _)| node);
        arrays.truncate(given);
        planner = Planner { is_for_gpu, ..Planner::new(graph, results, natural, arrays) };
        place_all(&mut planner, results, &first);
    }
    planner.groups.into_iter().map(|group| group.kernel).collect()
}

/// The nodes of `first` are stored before the results.
fn place_all(planner: &mut Planner<'_>, results: &[NodeId], first: &[(NodeId, Reason)]) {
    let graph = planner.graph;
    let outputs = results.iter().zip(graph.inputs().len()..).map(|(&node, array)| Root { node, array: Some(array) });
    let mut roots: Vec<Root> = outputs.filter(|root| graph[root.node].count() > 0).collect();
    planner.place_early(&mut roots);
    for &(node, reason) in first {
        if !planner.homes.contains_key(&node) {
            // Whether it is stored depends on sizes, so that must not round it.
            let dtype = if reason == Reason::Repeated { graph[node].dtype.computed() } else { graph[node].dtype };
            let root = planner.temporary_of(node, dtype);
            planner.place(vec![root], Some(reason));
        }
    }
    let effects: Vec<NodeId> = graph.effects().filter(|&node| graph[node].count() > 0).collect();
    if !effects.is_empty() && can_share_kernel(graph, &effects, &roots) {
        roots.extend(effects.iter().map(|&node| Root { node, array: None }));
        planner.place(std::mem::take(&mut roots), None);
    } else {
        for node in effects {
            let root = planner.temporary(node);
            planner.place(vec![root], Some(Reason::Effect));
        }
    }
    // Larger results go first, so that those of a reduction find its kernel. A patch waits for its array's readers.
    roots.sort_by_key(|&Root { node, .. }| {
        (!is_sorting(graph, node), graph.is_patch(node), std::cmp::Reverse(graph[node].count()))
    });
    roots.into_iter().for_each(|root| planner.place(vec![root], None));
}

/// Kernels that do nothing but check the indices which `results` need. `arrays` is as [`plan`] has left it.
pub fn plan_checks(
    graph: &Graph,
    results: &[NodeId],
    arrays: &mut Vec<Layout>,
    inputs: &[Strides],
    dialect: Dialect,
) -> Result<Vec<PlannedKernel>, Error> {
    let (is_needed, mut graph) = (graph.needed_by(results.iter().copied()), graph.clone());
    let is_check =
        |node: &NodeId| is_needed[node.index()] && matches!(graph[*node].source, Source::Apply(Op::Check, _));
    let mut tallies = Vec::new();
    for check in graph.ids().filter(is_check).collect::<Vec<_>>() {
        let all = vec![1; graph[check].shape.len()];
        tallies.push(graph.write(|term| term(check).cast(DType::Int32).sum(&all))?);
    }
    graph.silence_prints();
    let natural = natural_strides(&graph, inputs, dialect);
    let mut planner = Planner::new(&graph, &tallies, &natural, arrays);
    for node in tallies {
        let root = planner.temporary(node);
        planner.place(vec![root], Some(Reason::Check));
    }
    Ok(planner.groups.into_iter().map(|group| group.kernel).collect())
}

fn is_sorting(graph: &Graph, node: NodeId) -> bool {
    matches!(graph[node].source, Source::Group(_) | Source::Search(_) | Source::Tally(..))
}

/// Whether one kernel would reach each element of each effect exactly once.
fn can_share_kernel(graph: &Graph, effects: &[NodeId], roots: &[Root]) -> bool {
    let shape = &graph[effects[0]].shape;
    let mut follows_effect = vec![false; graph.nodes().len()];
    let is_harmless = |node: NodeId| {
        let source = &graph[node].source;
        let follows = matches!(source, Source::Effect(..))
            || source.values().iter().any(|operand| follows_effect[operand.index()]);
        follows_effect[node.index()] = follows;
        match source {
            Source::Reduce(_) => false,
            Source::Apply(..) | Source::Effect(..) => !follows || graph[node].shape == *shape,
            _ => !follows,
        }
    };
    roots.len() <= MAX_RESULTS
        && roots.iter().all(|root| graph[root.node].shape == *shape)
        && graph.ids().all(is_harmless)
}

/// A kernel that can still take more roots.
struct Group {
    roots: Vec<Root>,
    /// The reduction that gives the kernel its rows.
    leader: Option<NodeId>,
    kernel: PlannedKernel,
}

struct Planner<'a> {
    graph: &'a Graph,
    natural: &'a [Strides],
    arrays: &'a mut Vec<Layout>,
    /// The arrays that are no temporaries.
    given: usize,
    groups: Vec<Group>,
    /// The group and the array of each stored node.
    homes: FxHashMap<NodeId, (usize, usize)>,
    /// The nodes that use each node.
    users: Vec<Users>,
    is_for_gpu: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Users {
    None,
    One(NodeId),
    Several,
}

/// A result counts as several.
fn users(graph: &Graph, results: &[NodeId]) -> Vec<Users> {
    let (is_needed, mut users) = (graph.needed_by(results.iter().copied()), vec![Users::None; graph.nodes().len()]);
    for node in graph.ids().filter(|node| is_needed[node.index()]) {
        for operand in graph[node].source.values() {
            let is_first = [Users::None, Users::One(node)].contains(&users[operand.index()]);
            users[operand.index()] = if is_first { Users::One(node) } else { Users::Several };
        }
    }
    results.iter().for_each(|result| users[result.index()] = Users::Several);
    users
}

impl<'a> Planner<'a> {
    fn new(graph: &'a Graph, results: &[NodeId], natural: &'a [Strides], arrays: &'a mut Vec<Layout>) -> Self {
        Self {
            graph,
            natural,
            given: arrays.len(),
            arrays,
            groups: Vec::new(),
            homes: FxHashMap::default(),
            users: users(graph, results),
            is_for_gpu: false,
        }
    }

    fn temporary(&mut self, node: NodeId) -> Root {
        self.temporary_of(node, self.graph[node].dtype)
    }

    fn temporary_of(&mut self, node: NodeId, dtype: DType) -> Root {
        self.arrays.push(Layout::contiguous(dtype, &self.graph[node].shape));
        Root { node, array: Some(self.arrays.len() - 1) }
    }

    fn natural_layout(&self, node: NodeId) -> Layout {
        let (dtype, shape) = (self.graph[node].dtype, self.graph[node].shape.clone());
        Layout { dtype, shape, strides: self.natural[node.index()].clone() }.densified()
    }

    /// Finds one kernel for `roots`, after those for whatever must be stored first.
    fn place(&mut self, roots: Vec<Root>, reason: Option<Reason>) {
        let mut pending = vec![(roots, reason)];
        while let Some((roots, reason)) = pending.last().cloned() {
            match self.try_to_place(&roots) {
                Ok(group) => {
                    if let (Some(reason), Root { node, array: Some(array) }) = (reason, roots[0]) {
                        self.homes.insert(node, (group, array));
                        self.groups[group].kernel.stores.push((node, reason));
                    }
                    pending.pop();
                }
                Err((node, reason)) => {
                    assert!(
                        pending.len() <= self.graph.nodes().len() + 1 && !self.homes.contains_key(&node),
                        "the planner makes no progress at {node} ({reason}) of\n{}",
                        self.graph
                    );
                    let is_wanted = |node| pending.iter().any(|(roots, _)| roots.iter().any(|root| root.node == node));
                    let is_result = matches!(reason, Reason::OtherRows | Reason::LongRows);
                    let node = if is_result { self.finished(node, is_wanted) } else { node };
                    pending.push((vec![self.temporary(node)], Some(reason)));
                    if reason == Reason::Transposed {
                        *self.arrays.last_mut().expect("it has a temporary") = self.natural_layout(node);
                    }
                }
            }
        }
    }

    /// What to store for a reduction: its last costly descendant of the same size, so that no element that uses it
    /// computes that again.
    fn finished(&self, reduction: NodeId, is_wanted: impl Fn(NodeId) -> bool) -> NodeId {
        let (graph, mut node, mut best) = (self.graph, reduction, reduction);
        while let Users::One(next) = self.users[node.index()] {
            let is_number = |&operand: &NodeId| {
                operand == node || graph[operand].source.values().is_empty() && graph[operand].count() == 1
            };
            let is_costly = match &graph[next].source {
                Source::Apply(op, operands) if operands.iter().all(is_number) => op.is_costly(),
                Source::View(..) | Source::Reshape(_) => false,
                _ => break,
            };
            // A stored half float would be rounded.
            let is_exact = graph[next].dtype == graph[next].dtype.computed();
            if graph[next].count() != graph[reduction].count() || is_wanted(next) || self.homes.contains_key(&next) {
                break;
            }
            (node, best) = (next, if is_costly && is_exact { next } else { best });
        }
        best
    }

    /// The single numbers among the graph's early nodes share a kernel, with those of `roots` that need no reduction.
    fn place_early(&mut self, roots: &mut Vec<Root>) {
        let graph = self.graph;
        let (numbers, arrays): (Vec<NodeId>, Vec<NodeId>) =
            graph.early.iter().partition(|&&node| graph[node].shape.is_empty());
        if !numbers.is_empty() {
            let mut early: Vec<Root> = numbers.iter().map(|&node| self.temporary(node)).collect();
            early.extend(
                roots.extract_if(.., |root| graph[root.node].shape.is_empty() && self.survey(&[*root]).0.is_none()),
            );
            self.place(early.clone(), None);
            for Root { node, array } in early.into_iter().take(numbers.len()) {
                self.homes.extend(array.map(|array| (node, (0, array))));
                self.groups[0].kernel.stores.push((node, Reason::Early));
            }
        }
        for node in arrays.into_iter().filter(|&node| graph[node].count() > 0) {
            let root = self.temporary(node);
            self.place(vec![root], Some(Reason::Early));
        }
    }

    /// The last reduction that `roots` compute themselves, and the last group that they read from.
    fn survey(&self, roots: &[Root]) -> (Option<NodeId>, Option<usize>) {
        let (mut leader, mut after) = (None, None);
        let (mut pending, mut seen) = (roots.iter().map(|root| root.node).collect::<Vec<_>>(), FxHashSet::default());
        while let Some(node) = pending.pop() {
            if let Some(&(group, _)) = self.homes.get(&node) {
                after = after.max(Some(group));
            } else if seen.insert(node) && self.graph[node].count() > 0 && !is_sorting(self.graph, node) {
                leader = leader.max(matches!(self.graph[node].source, Source::Reduce(_)).then_some(node));
                pending.extend(self.graph[node].source.values());
            }
        }
        (leader, after)
    }

    /// The number of pieces that compute a node themselves.
    fn computations(&self, wanted: NodeId) -> usize {
        let computes = |&(number, group): &(usize, &Group)| {
            let (mut pending, mut seen) =
                (Vec::from_iter(group.roots.iter().map(|root| root.node)), FxHashSet::default());
            while let Some(node) = pending.pop() {
                if self.homes.get(&node).is_none_or(|&(home, _)| home >= number) && seen.insert(node) {
                    pending.extend(self.graph[node].source.values());
                }
            }
            seen.contains(&wanted)
        };
        self.groups.iter().enumerate().filter(computes).map(|(_, group)| group.kernel.pieces.len()).sum()
    }

    fn try_to_place(&mut self, roots: &[Root]) -> Result<usize, (NodeId, Reason)> {
        // Of the outputs, only a grouping that is kept for a backward pass is sure to be fresh and dense.
        let Root { node, array } = roots[0];
        let is_own = array >= Some(self.given) || matches!(self.graph[node].source, Source::Group(_));
        if is_sorting(self.graph, node) && is_own && !self.homes.contains_key(&node) {
            return self.place_sorting(roots[0]);
        } else if let Some(group) = self.place_across(roots[0]) {
            return Ok(group);
        }
        let graph = self.graph;
        let (leader, after) = self.survey(roots);
        let frame_of = |leader: Option<NodeId>| leader.map(|leader| Frame::of(graph, self.natural, leader));
        let (frame, count) = (frame_of(leader), graph[roots[0].node].count());
        let fits = |frame: &Frame| match self.is_per_row(roots[0], Some(frame), usize::MAX) {
            true => count == frame.rows(),
            false => {
                count == frame.count()
                    && frame.segments.is_none_or(|segments| segments.covers)
                    && !(self.is_for_gpu && frame.scatters_short_writes())
            }
        };
        if let Some((leader, _)) = leader.zip(frame.as_ref()).filter(|(_, frame)| !fits(frame)) {
            return Err((leader, Reason::OtherRows));
        } else if let Source::Apply(Op::Contiguous, operands) = &graph[node].source
            && frame.as_ref().is_some_and(|frame| frame.turns_long_rows() && count == frame.count())
            && self.users[operands[0].index()] == Users::One(node)
            && !self.natural_layout(operands[0]).is_contiguous()
        {
            return Err((operands[0], Reason::Transposed));
        }
        let is_silent =
            |roots: &[Root]| !roots.iter().any(|root| matches!(graph[root.node].source, Source::Effect(..)));
        let suits = |&number: &usize| {
            let group = &self.groups[number];
            let (own, first) = (frame_of(group.leader), &graph[group.roots[0].node]);
            // In the kernel that stores what they read, they compute it again, which suits only a reduction.
            let is_once = |&(_, reason): &(NodeId, Reason)| matches!(reason, Reason::Effect | Reason::Transposed);
            let is_after = after < Some(number) || (own.is_some() && !group.kernel.stores.iter().any(is_once));
            let agrees = match (&own, &frame) {
                (None, None) => first.shape == graph[roots[0].node].shape,
                (None, Some(frame)) => frame.segments.is_none() && first.count() == frame.count(),
                (Some(own), None) => own.segments.is_none() && fits(own),
                (Some(own), Some(frame)) => own == frame,
            };
            agrees
                && is_after
                && group.kernel.sorting.is_none()
                && is_silent(&group.roots)
                && is_silent(roots)
                && group.roots.len() + roots.len() <= MAX_RESULTS
        };
        let candidates: Vec<usize> =
            (after.unwrap_or(0)..self.groups.len()).rev().take(64).filter(suits).take(MOST_CANDIDATES).collect();
        for number in candidates {
            let group = &self.groups[number];
            let (roots, leader) = ([&group.roots[..], roots].concat(), group.leader.or(leader));
            if let Ok(kernel) = self.kernel(number, &roots, leader) {
                return Ok(self.renew(number, roots, leader, kernel));
            }
        }
        let kernel = self.kernel(self.groups.len(), roots, leader)?;
        self.groups.push(Group { roots: roots.to_vec(), leader, kernel });
        Ok(self.groups.len() - 1)
    }

    /// Where a node lies without gaps, if it does.
    fn dense_home(&self, node: NodeId) -> Option<(usize, isize, Layout)> {
        let (base, view) = if self.homes.contains_key(&node) {
            (node, View::identity(&self.graph[node].shape))
        } else {
            self.graph.unviewed(node)
        };
        let input = if let Source::Input(input) = self.graph[base].source { Some(input) } else { None };
        let array = self.homes.get(&base).map(|&(_, array)| array).or(input)?;
        let (offset, layout) = self.arrays[array].view(&view);
        layout.is_contiguous().then_some((array, offset, layout))
    }

    fn place_sorting(&mut self, root @ Root { node, array }: Root) -> Result<usize, (NodeId, Reason)> {
        let (own, target) = (&self.graph[node], array.expect("only an effect has no array"));
        let sources =
            own.source.operands().iter().map(|&source| self.dense_home(source).ok_or((source, Reason::Grouping)));
        let kind = match own.source {
            Source::Group(_) => SortingKind::Group,
            Source::Tally(_, blocks) => SortingKind::Tally(blocks),
            _ => SortingKind::Search,
        };
        let (keys, sorting) =
            (own.source.operands()[0], Some(Sorting { kind, sources: sources.collect::<Result<_, _>>()?, target }));
        let kernel =
            PlannedKernel { shape: self.graph[keys].shape.clone(), pieces: Vec::new(), sorting, stores: Vec::new() };
        self.homes.insert(node, (self.groups.len(), target));
        self.groups.push(Group { roots: vec![root], leader: None, kernel });
        Ok(self.groups.len() - 1)
    }

    /// Whether a root of group `number` has a value for each row, and not for each element. Segments may be as many as
    /// their elements, so it counts whether the root uses their values as they are.
    fn is_per_row(&self, root: Root, frame: Option<&Frame>, number: usize) -> bool {
        let Some(segments) = frame.and_then(|frame| frame.segments) else {
            return frame.is_some_and(|frame| self.graph[root.node].count() != frame.count());
        };
        let (mut pending, mut seen) = (vec![root.node], FxHashSet::default());
        while let Some(node) = pending.pop() {
            match &self.graph[node].source {
                _ if !seen.insert(node) || self.homes.get(&node).is_some_and(|&(group, _)| group < number) => {}
                Source::Reduce(reduction) if reduction.segments.is_some_and(|own| own.offsets == segments.offsets) => {
                    return true;
                }
                Source::Reduce(_) => {}
                Source::Gather(gather) => pending.extend(&gather.operands[1..]),
                source => pending.extend(source.values()),
            }
        }
        false
    }

    /// Lets the kernel that reduces some rows also take a temporary that sums blocks of them.
    fn place_across(&mut self, Root { node, array }: Root) -> Option<usize> {
        let (graph, array) = (self.graph, array.filter(|&array| array >= self.given)?);
        let Source::Reduce(sum) = &graph[node].source else { return None };
        if sum.reducer != Reducer::Fold(Op::Add) || graph[node].dtype.kind() != Kind::Float {
            return None;
        }
        let (terms, own) = (Root { node: sum.operands[0], array: Some(array) }, Frame::of(graph, self.natural, node));
        let crossed =
            |number: usize| Some((number, own.crosses(&Frame::of(graph, self.natural, self.groups[number].leader?))?));
        let (number, extents) = (self.survey(&[terms]).1.unwrap_or(0)..self.groups.len()).rev().find_map(crossed)?;
        let group = &self.groups[number];
        if graph[terms.node].shape[..] != extents || group.roots.len() >= MAX_RESULTS {
            return None;
        }
        // The rows of a block then share their place in the array.
        self.arrays[array].strides[1] = 0;
        let (roots, leader) = ([&group.roots[..], &[terms]].concat(), group.leader);
        let kernel = self.kernel(number, &roots, leader).ok()?;
        Some(self.renew(number, roots, leader, kernel))
    }

    fn renew(&mut self, number: usize, roots: Vec<Root>, leader: Option<NodeId>, kernel: PlannedKernel) -> usize {
        let stores = std::mem::take(&mut self.groups[number].kernel.stores);
        self.groups[number] = Group { roots, leader, kernel: PlannedKernel { stores, ..kernel } };
        number
    }

    /// The kernel that computes `roots` in the place of group `number`.
    fn kernel(&self, number: usize, roots: &[Root], leader: Option<NodeId>) -> Result<PlannedKernel, (NodeId, Reason)> {
        let (graph, frame) = (self.graph, leader.map(|leader| Frame::of(self.graph, self.natural, leader)));
        let stored = |node| self.homes.get(&node).filter(|&&(group, _)| group < number).map(|&(_, array)| array);
        let (frame, arrays) = (frame.as_ref(), &*self.arrays);
        let is_per_row: Vec<bool> = roots.iter().map(|&root| self.is_per_row(root, frame, number)).collect();
        let expected = |is_per_row: bool| frame.map(|frame| if is_per_row { frame.rows() } else { frame.count() });
        let misfits = |(root, &is_per_row): (&Root, &bool)| expected(is_per_row) != Some(graph[root.node].count());
        if let Some(leader) = leader.filter(|_| roots.iter().zip(&is_per_row).any(misfits)) {
            return Err((leader, Reason::OtherRows));
        }
        let (is_per_row, is_for_gpu) = (&is_per_row[..], self.is_for_gpu);
        let pieces = cut_up(&Context { graph, arrays, frame, roots, is_per_row, stored: &stored, is_for_gpu }, leader)?;
        // The schedules sum rows only in one piece of blocks, rows and columns.
        let is_crossed =
            |root: &Root| root.array.is_some_and(|array| self.arrays[array].count() < graph[root.node].count());
        let is_plain = matches!(&pieces[..], [piece] if (piece.extents.len(), piece.kept) == (3, 2));
        if let Some(root) = roots.iter().find(|root| is_crossed(root) && !is_plain) {
            return Err((root.node, Reason::Rearrangement));
        }
        let largest = leader.map_or(roots[0].node, |leader| graph[leader].source.operands()[0]);
        Ok(PlannedKernel { shape: graph[largest].shape.clone(), pieces, sorting: None, stores: Vec::new() })
    }
}
