//! A graph made ready for given strides: its kernels, their launches, and the overlaps to watch for.

use std::fmt;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use fuselane_cuda::Stream;
use fuselane_graph::{DType, Dialect, Graph, Layout, NodeId, PlannedKernel, Shape, Strides, natural_strides, plan};
use fuselane_lower::Domain;
use smallvec::SmallVec;

use super::cpu::CpuLaunch;
use super::gpu::GpuLaunch;
use super::memory::{WORTH_HUGE_PAGES, advise_huge_pages, overlaps};
use super::threads::{Executor, with_ieee_arithmetic};
use crate::stats::LAUNCHES;
use crate::{Backend, Error, Result};

/// Where a result goes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Placement {
    /// A fresh array, with the order of dimensions that unfused code would give it.
    Natural,
    /// A fresh row-major array.
    RowMajor,
    /// An array that exists, with these strides. It may overlap the inputs.
    Existing(Strides),
}

/// What a run needs from its caller, beside the arrays.
pub struct Context<'a> {
    /// The threads for CPU kernels.
    pub executor: &'a dyn Executor,
    /// The stream for GPU kernels.
    pub stream: Stream,
    /// The address of [`Program::scratch_bytes`] bytes of fresh memory, if that is more than 0.
    pub scratch: Option<usize>,
}

/// One kernel of a call, for people to read.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelReport {
    /// The name that profilers show.
    pub name: String,
    /// What runs it.
    pub backend: Backend,
    /// The shape of its results.
    pub shape: Vec<usize>,
    /// The bytes of the distinct elements that it reads.
    pub bytes_read: usize,
    /// The bytes that it writes.
    pub bytes_written: usize,
    /// How the work is cut up.
    pub schedule: String,
    /// The kernel in fuselane's own language.
    pub ir: String,
    /// The x86 assembly or the PTX; for the interpreter, the IR again.
    pub code: String,
}

impl fmt::Display for KernelReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, backend, shape, bytes_read, bytes_written, schedule, code, .. } = self;
        writeln!(f, "kernel {name} on {backend}, shape {shape:?}: reads {bytes_read} bytes, writes {bytes_written}")?;
        write!(f, "schedule: {schedule}\n{code}")
    }
}

enum Launch {
    Cpu(CpuLaunch),
    Gpu(GpuLaunch),
}

/// One operand of a kernel: an array of the program, or a view into one.
struct Operand {
    array: usize,
    offset: isize,
    layout: Layout,
}

struct Kernel {
    name: String,
    launch: Launch,
    /// The reads, then the results.
    operands: Vec<Operand>,
    reads: usize,
    scalars: Vec<usize>,
}

impl Kernel {
    #[inline]
    fn addresses<'a>(&'a self, arrays: &'a [usize]) -> impl Iterator<Item = usize> + Clone + 'a {
        self.operands.iter().map(|operand| arrays[operand.array].wrapping_add_signed(operand.offset))
    }
}

/// A write that would spoil a read if the two overlapped.
struct Hazard {
    written: (usize, Range<isize>),
    read: (usize, Range<isize>),
    /// The offset of the read, if it is harmless when it starts where the write does: it then takes each element
    /// just before that one is written.
    in_step_at: Option<isize>,
}

/// The way round an overlap: results go to scratch memory, and are then copied.
struct Detour {
    compute: Program,
    copy: Program,
    /// For each existing output, its array's number and its place in the scratch memory.
    diverted: Vec<(usize, usize)>,
    bytes: usize,
}

/// The kernels of a graph, for inputs and outputs of given layouts. Its *arrays* are the inputs, then the outputs.
pub struct Program {
    backend: Backend,
    graph: Graph,
    results: Vec<(NodeId, Placement)>,
    arrays: Vec<Layout>,
    kernels: Vec<Kernel>,
    hazards: Vec<Hazard>,
    /// The fresh outputs that are worth huge pages, with their sizes.
    large_outputs: Vec<(usize, usize)>,
    detour: OnceLock<Box<Detour>>,
    nanos: f64,
}

impl Program {
    /// Plans `results`, and compiles what the cache lacks. `inputs` holds the strides of each input of the graph.
    pub fn new(
        backend: Backend,
        dialect: Dialect,
        graph: &Graph,
        inputs: &[Strides],
        results: &[(NodeId, Placement)],
    ) -> Result<Self> {
        let layout = |node: NodeId, strides: &Strides| Layout {
            dtype: graph[node].dtype,
            shape: graph[node].shape.clone(),
            strides: strides.clone(),
        };
        let natural = natural_strides(graph, inputs, dialect);
        let mut arrays: Vec<Layout> =
            graph.inputs().iter().zip(inputs).map(|(&node, strides)| layout(node, strides)).collect();
        for (node, placement) in results {
            arrays.push(match placement {
                Placement::Natural => layout(*node, &natural[node.index()]).densified(),
                Placement::RowMajor => Layout::contiguous(graph[*node].dtype, &graph[*node].shape),
                Placement::Existing(strides) => {
                    Some(layout(*node, strides)).filter(Layout::has_distinct_elements).ok_or(Error::SharedElements)?
                }
            });
        }
        let nodes: Vec<NodeId> = results.iter().map(|&(node, _)| node).collect();
        let planned = plan(graph, &nodes).into_iter().filter(|kernel| !kernel.shape.contains(&0));
        // Constants are rounded while compiling, so the thread's floating-point mode matters here too.
        let kernels = with_ieee_arithmetic(|| {
            planned.map(|kernel| prepare(kernel, &arrays, inputs.len(), backend)).collect::<Result<Vec<_>>>()
        })?;

        let is_existing = |array: usize| matches!(results[array - inputs.len()].1, Placement::Existing(_));
        let sizes = (inputs.len()..arrays.len())
            .filter(|&array| !is_existing(array))
            .map(|array| (array, arrays[array].bytes()));
        let is_host = !matches!(backend, Backend::Cuda(_));
        Ok(Self {
            backend,
            graph: graph.clone(),
            results: results.to_vec(),
            hazards: hazards(&kernels, is_existing),
            large_outputs: sizes.filter(|&(_, bytes)| is_host && bytes >= WORTH_HUGE_PAGES).collect(),
            nanos: kernels
                .iter()
                .map(|kernel| if let Launch::Cpu(launch) = &kernel.launch { launch.nanos } else { 0.0 })
                .sum(),
            detour: OnceLock::new(),
            arrays,
            kernels,
        })
    }

    /// What runs the kernels.
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// The graph that the program was made from.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The layout of each input.
    pub fn inputs(&self) -> &[Layout] {
        &self.arrays[..self.graph.inputs().len()]
    }

    /// The layout of each output.
    pub fn outputs(&self) -> &[Layout] {
        &self.arrays[self.graph.inputs().len()..]
    }

    /// The node and placement of each output.
    pub fn results(&self) -> &[(NodeId, Placement)] {
        &self.results
    }

    /// Roughly how many nanoseconds a run keeps one thread busy.
    pub fn nanos(&self) -> f64 {
        self.nanos
    }

    /// The scratch memory that a run on these arrays needs: none, unless an output overlaps an input.
    #[inline]
    pub fn scratch_bytes(&self, arrays: &[usize]) -> Result<usize> {
        let spoils = |Hazard { written, read, in_step_at }: &Hazard| {
            let (target, source) = (arrays[written.0], arrays[read.0]);
            overlaps((target, &written.1), (source, &read.1))
                && in_step_at.is_none_or(|offset| source.wrapping_add_signed(offset) != target)
        };
        if self.hazards.iter().any(spoils) { Ok(self.detour()?.bytes) } else { Ok(0) }
    }

    fn detour(&self) -> Result<&Detour> {
        if let Some(detour) = self.detour.get() {
            return Ok(detour);
        }
        let strides: Vec<Strides> = self.inputs().iter().map(|layout| layout.strides.clone()).collect();
        let (mut results, mut diverted, mut bytes) = (self.results.clone(), Vec::new(), 0);
        let (mut copy, mut sources, mut targets) = (Graph::default(), Vec::new(), Vec::new());
        for (array, (_, placement)) in (strides.len()..).zip(&mut results) {
            let dense = self.arrays[array].densified();
            if let Placement::Existing(_) = std::mem::replace(placement, Placement::Existing(dense.strides.clone())) {
                diverted.push((array, bytes));
                bytes += dense.bytes().next_multiple_of(64);
                targets.push((
                    copy.input(dense.dtype, &dense.shape),
                    Placement::Existing(self.arrays[array].strides.clone()),
                ));
                sources.push(dense.strides);
            }
        }
        let compute = Self::new(self.backend, Dialect::default(), &self.graph, &strides, &results)?;
        let copy = Self::new(self.backend, Dialect::default(), &copy, &sources, &targets)?;
        Ok(self.detour.get_or_init(|| Box::new(Detour { compute, copy, diverted, bytes })))
    }

    /// Runs the kernels; on a GPU, queues them. Outputs get the values that they would if all inputs were read first.
    ///
    /// # Safety
    /// Each of `arrays` must be the address of an array with its layout, in the back end's memory, and stay valid
    /// until the kernels have run. The outputs must be writable and must not overlap each other. `scalars` holds a
    /// word for each scalar of the graph, and `context.scratch` is as its documentation says.
    #[inline]
    pub unsafe fn run(&self, arrays: &[usize], scalars: &[u64], context: &Context<'_>) -> Result<()> {
        self.large_outputs.iter().for_each(|&(array, bytes)| advise_huge_pages(arrays[array], bytes, context.executor));
        let Some(scratch) = context.scratch else {
            // SAFETY: the caller vouches for the arrays, and found no harmful overlap.
            return unsafe { self.launch(arrays, scalars, context) };
        };
        let Detour { compute, copy, diverted, .. } = self.detour()?;
        let mut first_leg = arrays.to_vec();
        diverted.iter().for_each(|&(array, offset)| first_leg[array] = scratch + offset);
        let second_leg: Vec<usize> =
            [&first_leg, arrays].iter().flat_map(|leg| diverted.iter().map(|&(array, _)| leg[array])).collect();
        // SAFETY: the scratch memory is fresh, and has room for the diverted outputs at these offsets.
        unsafe { compute.launch(&first_leg, scalars, context).and_then(|()| copy.launch(&second_leg, &[], context)) }
    }

    #[inline]
    unsafe fn launch(&self, arrays: &[usize], scalars: &[u64], context: &Context<'_>) -> Result<()> {
        // No kernel may write before the later ones are known to be in order.
        for kernel in self.kernels.iter().skip(1) {
            if let Launch::Gpu(launch) = &kernel.launch {
                launch.prepare(kernel.addresses(arrays))?;
            }
        }
        for kernel in &self.kernels {
            let addresses = kernel.addresses(arrays);
            // SAFETY: every operand is a view within one of the caller's arrays.
            unsafe {
                match &kernel.launch {
                    Launch::Cpu(launch) => {
                        launch.run(addresses, kernel.scalars.iter().map(|&k| scalars[k]), context.executor)
                    }
                    Launch::Gpu(launch) => {
                        let known: SmallVec<[usize; 8]> = addresses.collect();
                        launch.prepare(known.iter().copied())?.run(
                            |k| known[k],
                            |k| scalars[kernel.scalars[k]],
                            context.stream,
                        )?;
                    }
                }
            }
        }
        LAUNCHES.fetch_add(self.kernels.len() as u64, Relaxed);
        Ok(())
    }

    /// Describes the kernels that a run on these arrays launches. An array that does not exist yet has address 0.
    pub fn report(&self, arrays: &[usize]) -> Result<Vec<KernelReport>> {
        if self.scratch_bytes(arrays)? == 0 {
            return self.report_kernels(arrays);
        }
        let Detour { compute, copy, .. } = self.detour()?;
        Ok([compute.report_kernels(arrays)?, copy.report_kernels(&vec![0; copy.arrays.len()])?].concat())
    }

    fn report_kernels(&self, arrays: &[usize]) -> Result<Vec<KernelReport>> {
        let report = |kernel: &Kernel| {
            let [schedule, ir, code] = match &kernel.launch {
                Launch::Cpu(launch) => launch.describe(),
                Launch::Gpu(launch) => launch.describe(launch.prepare(kernel.addresses(arrays))?)?,
            };
            let (reads, results) = kernel.operands.split_at(kernel.reads);
            let [bytes_read, bytes_written] =
                [reads, results].map(|operands| operands.iter().map(|operand| distinct_bytes(&operand.layout)).sum());
            let (name, shape) = (kernel.name.clone(), results[0].layout.shape.to_vec());
            Ok(KernelReport { name, backend: self.backend, shape, bytes_read, bytes_written, schedule, ir, code })
        };
        self.kernels.iter().map(report).collect()
    }
}

fn distinct_bytes(Layout { dtype, shape, strides }: &Layout) -> usize {
    let moving: Shape = shape.iter().zip(strides).filter(|&(_, &stride)| stride != 0).map(|(&size, _)| size).collect();
    moving.iter().product::<usize>() * DType::size(*dtype)
}

fn prepare(planned: PlannedKernel, arrays: &[Layout], inputs: usize, backend: Backend) -> Result<Kernel> {
    let PlannedKernel { formula, reads, scalars, results, .. } = planned;
    let read_operands = reads.iter().map(|read| {
        let (offset, layout) = arrays[read.input].view(&read.view);
        Operand { array: read.input, offset, layout }
    });
    let result_operands = results.iter().map(|place| Operand {
        array: inputs + place,
        offset: 0,
        layout: arrays[inputs + place].clone(),
    });
    let operands: Vec<Operand> = read_operands.chain(result_operands).collect();
    let layouts: Vec<Layout> = operands.iter().map(|operand| operand.layout.clone()).collect();
    let (name, domain) = (formula.name(), Domain::new(&layouts, reads.len()));
    let launch = match backend {
        Backend::Cuda(_) | Backend::SimulatedGpu(_) => {
            Launch::Gpu(GpuLaunch::new(formula, domain, operands.iter().map(|operand| operand.offset), backend)?)
        }
        _ => Launch::Cpu(CpuLaunch::new(formula, domain, scalars.len(), backend)?),
    };
    Ok(Kernel { name, launch, operands, reads: reads.len(), scalars })
}

/// Each existing output, against each read of its own kernel and of the later ones.
fn hazards(kernels: &[Kernel], is_existing: impl Fn(usize) -> bool) -> Vec<Hazard> {
    let mut hazards = Vec::new();
    for (number, kernel) in kernels.iter().enumerate() {
        for written in kernel.operands[kernel.reads..].iter().filter(|result| is_existing(result.array)) {
            for (later, reader) in kernels[number..].iter().enumerate() {
                hazards.extend(reader.operands[..reader.reads].iter().map(|read| {
                    let span = read.layout.span();
                    Hazard {
                        written: (written.array, written.layout.span()),
                        read: (read.array, span.start + read.offset..span.end + read.offset),
                        in_step_at: (later == 0 && read.layout.steps_like(&written.layout)).then_some(read.offset),
                    }
                }));
            }
        }
    }
    hazards
}
