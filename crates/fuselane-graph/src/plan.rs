//! Splits a graph into kernels, and pushes its views down to the loads.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::{DType, Graph, NodeId, Op, Shape, Source, View};

/// Beyond this many results, a kernel has too many streams for the caches to follow.
const MAX_RESULTS: usize = 16;

/// One value of a [`Formula`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Step {
    /// The element of the kernel's read with this number.
    Read(usize),
    /// The kernel's scalar with this number.
    Scalar(usize),
    /// An operation on earlier steps.
    Apply(Op, SmallVec<[u32; 4]>),
}

/// What a kernel computes for one element. It knows no shapes, so one formula serves every size.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Formula {
    /// The steps and their types, in order.
    pub steps: Vec<(Step, DType)>,
    /// The step that each result stores.
    pub results: Vec<u32>,
}

/// An input, as one kernel sees it.
#[derive(Clone, Debug)]
pub struct Read {
    /// The number of the graph's input.
    pub input: usize,
    /// From the kernel's coordinates to the input's.
    pub view: View,
}

/// One pass over memory.
#[derive(Clone, Debug, Default)]
pub struct PlannedKernel {
    /// The shape of every result, and of every read.
    pub shape: Shape,
    /// What is computed at each position.
    pub formula: Formula,
    /// What each [`Step::Read`] reads.
    pub reads: Vec<Read>,
    /// The graph's number for each [`Step::Scalar`].
    pub scalars: Vec<usize>,
    /// For each result of the formula, its place among the requested ones.
    pub results: Vec<usize>,
}

/// The kernels that compute `results`: one for each shape among them. A value that two kernels need is computed
/// in both, so none is stored.
pub fn plan(graph: &Graph, results: &[NodeId]) -> Vec<PlannedKernel> {
    let mut kernels: Vec<PlannedKernel> = Vec::new();
    let mut latest: FxHashMap<&Shape, usize> = FxHashMap::default();
    for (place, &node) in results.iter().enumerate() {
        let shape = &graph[node].shape;
        match latest.get(shape) {
            Some(&kernel) if kernels[kernel].results.len() < MAX_RESULTS => kernels[kernel].results.push(place),
            _ => {
                latest.insert(shape, kernels.len());
                kernels.push(PlannedKernel { shape: shape.clone(), results: vec![place], ..PlannedKernel::default() });
            }
        }
    }
    kernels.iter_mut().for_each(|kernel| fill(graph, results, kernel));
    kernels
}

/// A node, and the number of the view through which a kernel sees it.
type Use = (NodeId, usize);

/// Numbers the distinct views of one kernel.
#[derive(Default)]
struct Views {
    all: Vec<View>,
    numbers: FxHashMap<View, usize>,
}

impl Views {
    fn number(&mut self, view: View) -> usize {
        *self.numbers.entry(view).or_insert_with_key(|view| {
            self.all.push(view.clone());
            self.all.len() - 1
        })
    }

    fn operands(&mut self, graph: &Graph, (node, seen): Use) -> SmallVec<[Use; 4]> {
        let shape = &graph[node].shape;
        match &graph[node].source {
            Source::Input(_) | Source::Scalar(_) => SmallVec::new(),
            Source::View(source, view) => [(*source, self.number(view.then(&self.all[seen])))].into_iter().collect(),
            Source::Apply(_, operands) => {
                let through_broadcast = |&operand: &NodeId| {
                    if graph[operand].shape == *shape {
                        return (operand, seen);
                    }
                    let view =
                        View::broadcast(&graph[operand].shape, shape).expect("operands broadcast to their result");
                    (operand, self.number(view.then(&self.all[seen])))
                };
                operands.iter().map(through_broadcast).collect()
            }
        }
    }
}

fn fill(graph: &Graph, results: &[NodeId], kernel: &mut PlannedKernel) {
    let mut views = Views::default();
    let identity = View::identity(&kernel.shape);
    let whole = views.number(identity.then(&identity));

    let mut operands: FxHashMap<Use, SmallVec<[Use; 4]>> = FxHashMap::default();
    let mut pending: Vec<Use> = kernel.results.iter().map(|&place| (results[place], whole)).collect();
    while let Some(next) = pending.pop() {
        operands.entry(next).or_insert_with(|| {
            let found = views.operands(graph, next);
            pending.extend(&found);
            found
        });
    }
    // The order in which the user wrote the operations keeps as few values alive as the user's own code does.
    let mut uses: Vec<_> = operands.into_iter().collect();
    uses.sort_unstable_by_key(|&(key, _)| key);

    let mut steps: FxHashMap<Use, u32> = FxHashMap::default();
    for ((node, seen), operands) in uses {
        let step = match graph[node].source {
            Source::View(..) => {
                steps.insert((node, seen), steps[&operands[0]]);
                continue;
            }
            Source::Input(input) => {
                kernel.reads.push(Read { input, view: views.all[seen].clone() });
                Step::Read(kernel.reads.len() - 1)
            }
            Source::Scalar(scalar) => {
                kernel.scalars.push(scalar);
                Step::Scalar(kernel.scalars.len() - 1)
            }
            Source::Apply(op, _) => Step::Apply(op, operands.iter().map(|operand| steps[operand]).collect()),
        };
        steps.insert((node, seen), kernel.formula.steps.len() as u32);
        kernel.formula.steps.push((step, graph[node].dtype));
    }
    kernel.formula.results = kernel.results.iter().map(|&place| steps[&(results[place], whole)]).collect();
}

impl Formula {
    /// The type of each read, then of each result: the kernel's operands.
    pub fn operand_types(&self) -> Vec<DType> {
        let reads = self.steps.iter().filter(|(step, _)| matches!(step, Step::Read(_))).map(|&(_, dtype)| dtype);
        reads.chain(self.results.iter().map(|&step| self.steps[step as usize].1)).collect()
    }

    /// A short identifier made of the first few operations, for profilers.
    pub fn name(&self) -> String {
        let mut words = vec!["fuselane"];
        for (step, _) in &self.steps {
            if let Step::Apply(op, _) = step
                && words.len() < 6
                && !words.contains(&op.name())
            {
                words.push(op.name());
            }
        }
        words.join("_")
    }
}
