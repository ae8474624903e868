//! A formula on its domain, and its split in two where rows are too long for one worker.

use fuselane_graph::{Argument, DType, Formula, Layout, Op, Origin, PlannedPiece, Step};

use crate::segments::state_types;
use crate::{Domain, Phase, Walk};

/// The shape of a chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    /// Positions that follow each other.
    Even,
    /// A square in the last two dimensions, for a read that is transposed.
    Squares,
    /// No more than one dense run of a row with gaps, such as a channel of a batch of images.
    Runs,
}

/// How a schedule cuts the rows of a reduction. The partial stage has other operands than the whole one, and must not
/// decide again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunking {
    /// The number of chunks in a row.
    pub count: usize,
    /// The partial results of one row are neighbours. Otherwise those of one chunk are.
    pub is_along: bool,
    /// The shape of a chunk.
    pub cut: Cut,
}

/// The work of one launch.
#[derive(Clone, Debug)]
pub struct Stage {
    /// What is computed.
    pub formula: Formula,
    /// Where.
    pub domain: Domain,
    /// The formula's scalars.
    pub scalars: Vec<Argument>,
    /// If its results are those of each chunk of a row, how the rows were cut.
    pub chunks: Option<Chunking>,
    /// Which of the launches over segments it is.
    pub phase: Phase,
}

impl Stage {
    /// All the work of a piece.
    pub fn new(piece: PlannedPiece) -> Self {
        Self {
            domain: Domain::new(&piece),
            formula: piece.formula,
            scalars: piece.scalars,
            chunks: None,
            phase: Phase::Whole,
        }
    }

    /// Whether its results are those of each chunk of a row.
    pub fn is_partial(&self) -> bool {
        self.chunks.is_some()
    }

    /// Whether it passes over a row only once, as it must for [`split`](Self::split).
    pub fn is_single_pass(&self) -> bool {
        crate::reduction::pass_count(&self.formula) == 1
    }

    /// The stage that reduces each chunk into arrays which it adds to `arrays`, and the one that finishes from these.
    pub fn split(&self, chunking: Chunking, arrays: &mut Vec<Layout>) -> [Self; 2] {
        let Self { formula, domain, .. } = self;
        let (kept, rows) = (domain.kept, domain.count() / domain.length());
        let (mut head, mut tail) = (self.clone(), self.clone());
        let results = || formula.results.iter().copied().zip(domain.operands[domain.reads..].iter().cloned());
        let (mut late, mut early): (Vec<_>, Vec<_>) =
            results().partition(|(_, walk)| walk.is_still(kept..domain.rank()));

        tail.domain.extents.truncate(kept);
        tail.domain.extents.push(chunking.count);
        tail.domain.is_along = chunking.is_along;
        for walk in tail.domain.operands.iter_mut().chain(late.iter_mut().map(|(_, walk)| walk)) {
            walk.strides.truncate(kept);
            walk.strides.push(0);
        }
        for (reducer, operands) in crate::reduction::distinct(formula) {
            let mut partials = operands.clone();
            for part in 0..reducer.width() {
                let dtype = formula.steps[operands[part] as usize].1;
                arrays.push(Layout::contiguous(dtype, &[rows * chunking.count]));
                let (size, inner) = (dtype.size() as isize, if chunking.is_along { chunking.count } else { 1 });
                let mut strides = Layout::contiguous(dtype, &[&domain.extents[..kept], &[inner]].concat()).strides;
                strides[kept] = if chunking.is_along { size } else { size * rows as isize };
                let read = Walk {
                    dtype,
                    origin: Origin::Array(arrays.len() - 1),
                    offset: 0,
                    strides,
                    chunk_stride: 0,
                    indexed: Vec::new(),
                };
                let mut written = Walk { chunk_stride: read.strides[kept], ..read.clone() };
                written.strides.truncate(kept);
                written.strides.resize(domain.rank(), 0);
                early.push((
                    push(&mut head.formula, Step::Reduce(reducer.clone(), part as u8, operands.clone()), dtype),
                    written,
                ));
                partials[part] = push(&mut tail.formula, Step::Read(tail.domain.operands.len()), dtype);
                tail.domain.operands.push(read);
            }
            for (step, _) in &mut tail.formula.steps {
                if let Step::Reduce(own, _, values) = step
                    && (&*own, &*values) == (&reducer, &operands)
                {
                    values.clone_from(&partials);
                }
            }
        }
        [Self { chunks: Some(chunking), ..head.keeping(early) }, tail.keeping(late)]
    }

    /// The launches for a stage over segments with chunks of 2^`chunk_bits` elements. Their states are added to `arrays`.
    pub fn phases(mut self, chunk_bits: u32, arrays: &mut Vec<Layout>) -> Vec<Self> {
        let (dim, domain) = (self.domain.segment_dim.expect("the stage has segments"), &mut self.domain);
        let (slots, mut shape) = (domain.length() >> chunk_bits, domain.extents[..domain.kept].to_vec());
        shape[dim] = slots + 1;
        for dtype in state_types(&self.formula) {
            arrays.push(Layout::contiguous(dtype, &shape));
            let strides = arrays[arrays.len() - 1].strides.iter().copied().chain([0]).collect();
            let origin = Origin::Array(arrays.len() - 1);
            domain.operands.push(Walk { dtype, origin, offset: 0, strides, chunk_stride: 0, indexed: Vec::new() });
        }
        let phases = Phase::for_chunks(&self.formula).into_iter().filter(|_| slots > 0).chain([Phase::Whole]);
        phases.map(|phase| Self { phase, ..self.clone() }).collect()
    }

    /// The same work, where the reads that an index moves have no strides of their own: a counter adds those to the
    /// index. A counter can pass through a buffer, and they cannot.
    pub fn with_counted_fetches(&self) -> Self {
        let (mut stage, reads) = (self.clone(), self.domain.reads);
        let (mut formula, mut renamed, mut counters) =
            (Formula { steps: Vec::new(), ..self.formula.clone() }, Vec::new(), Vec::new());
        for (mut step, dtype) in self.formula.steps.iter().cloned() {
            match &mut step {
                Step::Fetch(read, offset) => {
                    let walk = &mut stage.domain.operands[*read];
                    let (extents, strides) = (self.domain.extents.iter().copied(), walk.strides.clone());
                    counters.push(Walk {
                        dtype: DType::Int64,
                        origin: Origin::Counter,
                        offset: 0,
                        indexed: Vec::new(),
                        ..walk.clone()
                    });
                    walk.indexed.extend(extents.zip(strides));
                    walk.strides.fill(0);
                    let counter = push(&mut formula, Step::Read(reads + counters.len() - 1), DType::Int64);
                    *offset = push(
                        &mut formula,
                        Step::Apply(Op::Add, [renamed[*offset as usize], counter][..].into()),
                        DType::Int64,
                    );
                }
                Step::Apply(_, earlier) | Step::Reduce(.., earlier) | Step::Effect(_, earlier) => {
                    earlier.iter_mut().for_each(|step| *step = renamed[*step as usize]);
                }
                _ => {}
            }
            renamed.push(push(&mut formula, step, dtype));
        }
        formula.results.iter_mut().for_each(|step| *step = renamed[*step as usize]);
        formula.accumulated.iter_mut().for_each(|operand| *operand += counters.len());
        stage.domain.reads += counters.len();
        stage.domain.operands.splice(reads..reads, counters);
        let (domain, reduced) = (&stage.domain, self.domain.kept..self.domain.rank());
        formula.is_per_row =
            domain.operands.iter().filter(|_| domain.reduces()).map(|walk| walk.is_still(reduced.clone())).collect();
        Self { formula, ..stage }
    }

    /// The stage with these results, and only the steps and reads that they need.
    fn keeping(&self, results: Vec<(u32, Walk)>) -> Self {
        let steps = &self.formula.steps;
        // The reads that a split has appended go back before their uses.
        let is_leaf = |&step: &usize| steps[step].0.operands().is_empty();
        let order: Vec<usize> =
            (0..steps.len()).filter(is_leaf).chain((0..steps.len()).filter(|step| !is_leaf(step))).collect();
        let mut is_needed = vec![false; steps.len()];
        results.iter().for_each(|&(step, _)| is_needed[step as usize] = true);
        for &step in order.iter().rev() {
            steps[step].0.operands().iter().for_each(|&operand| is_needed[operand as usize] |= is_needed[step]);
        }
        let (mut formula, mut operands, mut renamed) = (Formula::default(), Vec::new(), vec![0; steps.len()]);
        for number in order.into_iter().filter(|&step| is_needed[step]) {
            let (mut step, dtype) = steps[number].clone();
            match &mut step {
                Step::Fetch(_, offset) => *offset = renamed[*offset as usize],
                Step::Apply(_, earlier) | Step::Reduce(.., earlier) => {
                    earlier.iter_mut().for_each(|step| *step = renamed[*step as usize])
                }
                _ => {}
            }
            if let Step::Read(read) | Step::Fetch(read, _) = &mut step {
                operands.push(self.domain.operands[*read].clone());
                *read = operands.len() - 1;
            }
            renamed[number] = push(&mut formula, step, dtype);
        }
        let reads = operands.len();
        formula.results = results.iter().map(|&(step, _)| renamed[step as usize]).collect();
        operands.extend(results.into_iter().map(|(_, walk)| walk));
        formula.is_per_row = operands.iter().map(|walk| walk.is_still(self.domain.kept..self.domain.rank())).collect();
        Self { formula, domain: Domain { operands, reads, ..self.domain.clone() }, ..self.clone() }
    }
}

fn push(formula: &mut Formula, step: Step, dtype: DType) -> u32 {
    formula.steps.push((step, dtype));
    formula.steps.len() as u32 - 1
}
