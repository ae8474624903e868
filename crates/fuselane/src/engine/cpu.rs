//! Launches on the CPU: compiles the row kernel, and walks the tiles on as many threads as pay.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use fuselane_graph::{DType, Formula, Op, Shape, Step, Strides};
use fuselane_ir::{Interpreter, Kernel};
use fuselane_lower::Domain;
use fuselane_lower::cpu::{self, Class, Route, Tiling, VectorUnit, word};
use fuselane_x86::Executable;
use smallvec::SmallVec;

use super::cache::{KernelCache, Key};
use super::staging::{self, Side};
use super::threads::{Executor, share, threads_for, with_ieee_arithmetic};
use crate::{Backend, Result};

/// No executor gains from a second thread on less work than this, in nanoseconds.
pub const LEAST_SHARED_NANOS: f64 = 3e3;
const LINE: usize = 64;
/// How many bytes ahead a kernel prefetches.
const LEAD: usize = 2048;

static KERNELS: KernelCache<Class, Code> = KernelCache::new(4096);

type Words = SmallVec<[u64; 32]>;

enum Code {
    Native(Executable),
    Interpreted(Interpreter),
}

impl Code {
    #[inline]
    unsafe fn run(&self, words: &[u64]) {
        // SAFETY: the caller vouches for the words.
        unsafe {
            match self {
                Self::Native(executable) => executable.run(words),
                Self::Interpreted(interpreter) => interpreter.run(words, 1),
            }
        }
    }
}

fn lower((formula, class, backend): &Key<Class>) -> Kernel {
    let unit = match backend.isa() {
        Some(isa) => VectorUnit { lanes: isa.register_lanes(), registers: isa.registers() },
        None => VectorUnit { lanes: 32, registers: usize::MAX },
    };
    cpu::kernel(formula, class, unit).verified()
}

/// Compiles a small kernel and drops it. That builds the encoder's tables and pages the compiler in, which costs
/// more than compiling most functions.
pub fn warm_up() {
    let Some((backend, isa)) = Backend::cpu().ok().and_then(|backend| Some((backend, backend.isa()?))) else {
        return;
    };
    let steps = [Step::Read(0), Step::Apply(Op::Silu, SmallVec::from_slice(&[0]))].map(|step| (step, DType::Float32));
    let formula = Formula { steps: steps.into(), results: vec![1] };
    drop(fuselane_x86::compile(&lower(&(formula, Class { reads: vec![Route::Direct] }, backend)), isa));
}

/// A staged operand's buffer.
struct Buffer {
    operand: usize,
    /// From the start of the thread's scratch memory.
    offset: usize,
    strides: Strides,
}

pub struct CpuLaunch {
    key: Key<Class>,
    code: Arc<Code>,
    tiling: Tiling,
    counts: Shape,
    tiles: usize,
    buffers: Vec<Buffer>,
    scratch_bytes: usize,
    /// One run of the kernel can cover the whole domain.
    is_one_block: bool,
    /// The argument words of the whole domain, but for addresses and scalars.
    template: Words,
    pub nanos: f64,
}

impl CpuLaunch {
    pub fn new(formula: Formula, domain: Domain, scalars: usize, backend: Backend) -> Result<Self> {
        let nanos = cpu::nanos_per_element(&formula) * domain.count() as f64;
        let nanos = nanos * if backend == Backend::Portable { 50.0 } else { 1.0 };
        let tiling = Tiling::new(domain, nanos >= LEAST_SHARED_NANOS);
        let key = (formula, tiling.class(), backend);
        let code = KERNELS.get(&key, || match backend.isa() {
            Some(isa) => Ok(Code::Native(fuselane_x86::compile(&lower(&key), isa)?)),
            None => Ok(Code::Interpreted(Interpreter::new(lower(&key)))),
        })?;

        let Tiling { domain, tile, routes, joins_rows } = &tiling;
        let rows = domain.rank() - 2;
        let mut template = Words::from_elem(0, word::scalar(routes.len(), scalars));
        let (mut buffers, mut scratch_bytes) = (Vec::new(), 0);
        for (operand, walk) in domain.operands.iter().enumerate() {
            let mut pitch = walk.strides[rows];
            if routes[operand] == Route::Staged {
                let mut strides = Strides::from_elem(0, tile.len());
                let mut bytes = walk.size;
                for dim in (0..tile.len()).rev() {
                    // An odd number of lines from row to row spreads a column over all the cache's sets.
                    bytes = if dim == rows && !joins_rows { (bytes.div_ceil(LINE) | 1) * LINE } else { bytes };
                    strides[dim] = bytes as isize;
                    bytes *= tile[dim];
                }
                pitch = strides[rows];
                buffers.push(Buffer { operand, offset: scratch_bytes, strides });
                scratch_bytes += bytes.next_multiple_of(LINE);
            }
            template[word::pitch(operand)] = pitch as u64;
            let row_bytes = tile[rows + 1] * walk.size;
            template[word::lead(operand)] = match routes[operand] {
                Route::Repeated => 0,
                Route::Staged => LEAD as isize / 2,
                // What follows a short row in memory is not what comes next.
                _ if !joins_rows && tile[rows] > 1 && row_bytes <= 2 * LEAD => {
                    pitch * LEAD.div_ceil(row_bytes) as isize
                }
                _ => LEAD as isize,
            } as u64;
        }
        set_extents(&mut template, &domain.extents, *joins_rows);
        let counts = tiling.counts();
        let is_one_block = buffers.is_empty() && counts[..rows].iter().all(|&count| count == 1) && !joins_rows;
        let nanos = nanos * (1 + buffers.len()) as f64;
        Ok(Self {
            key,
            code,
            tiles: counts.iter().product(),
            counts,
            tiling,
            buffers,
            scratch_bytes,
            is_one_block,
            template,
            nanos,
        })
    }

    /// # Safety
    /// The operands must be valid at these addresses, with the layouts that the domain was made from.
    #[inline]
    pub unsafe fn run(
        &self,
        addresses: impl Iterator<Item = usize>,
        scalars: impl Iterator<Item = u64>,
        executor: &dyn Executor,
    ) {
        let mut words = Words::from_slice(&self.template);
        let slots = &mut words[..];
        addresses.enumerate().for_each(|(operand, address)| slots[word::address(operand)] = address as u64);
        scalars.enumerate().for_each(|(number, scalar)| slots[word::scalar(self.tiling.routes.len(), number)] = scalar);
        if self.is_one_block && (self.tiles == 1 || threads_for(executor, self.nanos) == 1) {
            // SAFETY: the template's extents are those of the whole domain.
            with_ieee_arithmetic(|| unsafe { self.code.run(&words) });
        } else {
            // SAFETY: the ranges are disjoint, and so are the results' elements in different tiles.
            share(executor, self.tiles, self.nanos, &|tiles| unsafe { self.run_tiles(tiles, &words) });
        }
    }

    /// `origin` holds the addresses of the first tile.
    unsafe fn run_tiles<'s>(&'s self, tiles: Range<usize>, origin: &[u64]) {
        thread_local!(static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });
        let mut scratch = Vec::new();
        if self.scratch_bytes > 0 {
            scratch = SCRATCH.try_with(Cell::take).unwrap_or_default();
            scratch.reserve(self.scratch_bytes + LINE);
        }
        let scratch_start = (scratch.as_mut_ptr() as usize).next_multiple_of(LINE);

        let Tiling { domain, joins_rows, .. } = &self.tiling;
        let (tile, sizes, counts) = (&self.tiling.tile[..], &domain.extents[..], &self.counts[..]);
        let mut state = (Words::from_slice(origin), self.counts.clone(), self.tiling.tile.clone());
        let (words, places, extents) = (&mut state.0[..], &mut state.1[..], &mut state.2[..]);
        let mut rest = tiles.start;
        for place in places.iter_mut().rev() {
            (rest, *place) = (rest / *place, rest % *place);
        }
        // Where each staged operand's tile lies. A buffer that holds that tile already is not filled again.
        let mut homes: SmallVec<[usize; 8]> = SmallVec::from_elem(0, self.buffers.len());
        for _ in tiles {
            for (dim, extent) in extents.iter_mut().enumerate() {
                let fitting = tile[dim].min(sizes[dim] - places[dim] * tile[dim]);
                if std::mem::replace(extent, fitting) != fitting {
                    homes.fill(0);
                }
            }
            set_extents(words, extents, *joins_rows);
            for (operand, walk) in domain.operands.iter().enumerate() {
                let steps = places.iter().zip(tile).zip(&walk.strides[..]);
                let offset: isize = steps.map(|((place, extent), stride)| (place * extent) as isize * stride).sum();
                words[word::address(operand)] = origin[word::address(operand)].wrapping_add_signed(offset as i64);
            }
            let sides = |Buffer { operand, offset, strides }: &'s Buffer, home: usize| {
                let walk = &domain.operands[*operand];
                (
                    Side { address: scratch_start + offset, strides },
                    Side { address: home, strides: &walk.strides },
                    walk.size,
                )
            };
            // SAFETY: the tile lies within the domain, and each buffer has room for a whole tile.
            unsafe {
                for (staged, home) in self.buffers.iter().zip(&mut homes[..]) {
                    let (buffer, source, size) = sides(staged, words[word::address(staged.operand)] as usize);
                    words[word::address(staged.operand)] = buffer.address as u64;
                    if std::mem::replace(home, source.address) != source.address && staged.operand < domain.reads {
                        staging::copy(buffer, source, extents, size);
                    }
                }
                self.code.run(words);
                for (staged, &home) in
                    self.buffers.iter().zip(&homes).filter(|(staged, _)| staged.operand >= domain.reads)
                {
                    let (buffer, target, size) = sides(staged, home);
                    staging::copy(target, buffer, extents, size);
                }
            }
            for (place, &count) in places.iter_mut().zip(counts).rev() {
                *place = if *place + 1 < count { *place + 1 } else { 0 };
                if *place > 0 {
                    break;
                }
            }
        }
        if self.scratch_bytes > 0 {
            let _ = SCRATCH.try_with(|kept| kept.set(scratch));
        }
    }

    /// The schedule in words, the IR, and the assembly.
    pub fn describe(&self) -> [String; 3] {
        let Tiling { domain, tile, routes, .. } = &self.tiling;
        let schedule = format!("{:?} in tiles of {tile:?}, operands {routes:?}", domain.extents).to_lowercase();
        let ir = lower(&self.key).to_string();
        let code = if let Code::Native(executable) = &*self.code { executable.disassemble() } else { ir.clone() };
        [schedule, ir, code]
    }
}

fn set_extents(words: &mut [u64], extents: &[usize], joins_rows: bool) {
    let rows = if joins_rows { 1 } else { extents[extents.len() - 2] };
    let columns = if joins_rows { extents.iter().product() } else { extents[extents.len() - 1] };
    (words[word::ROWS], words[word::COLUMNS]) = (rows as u64, columns as u64);
}
