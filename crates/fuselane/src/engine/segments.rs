//! Launches over segments on the CPU.

use std::iter::repeat_n;
use std::ops::Range;
use std::sync::Arc;

use fuselane_graph::{DType, Formula};
use fuselane_lower::cpu::segments::{CHUNK_BITS, Class, kernel, word};
use fuselane_lower::{Domain, Phase, Stage};

use super::cache::KernelCache;
use super::cpu::{Code, Words, nanos_on, unit_of};
use super::kernel::{Scalars, address};
use super::threads::{Executor, share};
use crate::{Backend, Result};

/// Where a segment is passed over once for each of its rows of columns, this many elements are taken at a time, so
/// that they stay in the cache.
const TILE_ELEMENTS: usize = 256;

static KERNELS: KernelCache<(Formula, Class, Backend), Code> = KernelCache::new(4096);

/// All phases of a formula.
pub struct SegmentLaunch {
    pub stage: Stage,
    backend: Backend,
    /// Those for chunks are compiled only once a segment has one.
    phases: Vec<(Class, std::sync::OnceLock<Arc<Code>>)>,
    dim: usize,
    /// The number of segments that have an offset.
    size: usize,
    template: Words,
    pub nanos: f64,
}

impl SegmentLaunch {
    /// `stages` are from [`Stage::phases`].
    pub fn new(mut stages: Vec<Stage>, backend: Backend) -> Result<Self> {
        let phases = stages.iter().map(|stage| (Class::new(stage, unit_of(backend)), Default::default())).collect();
        let stage = stages.pop().expect("there is a last phase");
        let domain @ Domain { extents, kept, operands, .. } = &stage.domain;
        let dim = domain.segment_dim.expect("the stage has segments");
        let mut template = Words::from_iter(repeat_n(0, word::scalar(operands.len(), stage.scalars.len())));
        let size = if stage.formula.is_listed { domain.length() } else { extents[dim] };
        for (place, size) in [(word::SIZE, size), (word::LENGTH, domain.length()), (word::COLUMNS, extents[kept - 1])] {
            template[place] = size as u64;
        }
        for (operand, walk) in operands.iter().enumerate() {
            template[word::address(operand) + 1..][..3]
                .copy_from_slice(&[dim, kept - 1, *kept].map(|dim| walk.strides[dim] as u64));
        }
        let mut visited = stage.clone();
        visited.domain.extents[dim] = size;
        let launch = Self { nanos: nanos_on(backend, &visited), stage, backend, phases, dim, size, template };
        launch.code(launch.phases.len() - 1)?;
        Ok(launch)
    }

    fn code(&self, phase: usize) -> Result<&Code> {
        let ((class, slot), Self { stage: Stage { formula, .. }, backend, .. }) = (&self.phases[phase], self);
        if let Some(code) = slot.get() {
            return Ok(code);
        }
        let key = (formula.clone(), class.clone(), *backend);
        let code = KERNELS.get(&key, || Code::new(kernel(formula, class).verified(), *backend))?;
        Ok(slot.get_or_init(|| code))
    }

    /// The schedule in words, the IR, and the assembly.
    pub fn describe(&self) -> Result<[String; 3]> {
        let (last, Stage { formula, domain, .. }) = (self.phases.len() - 1, &self.stage);
        let schedule =
            format!("segments along {} of {:?}, long ones in chunks of {}", self.dim, domain.extents, 1 << CHUNK_BITS);
        Ok(self.code(last)?.describe(schedule, &kernel(formula, &self.phases[last].0)))
    }

    /// The share of the elements that lie in chunks.
    unsafe fn share_in_chunks(&self, arrays: &[usize]) -> f64 {
        let Stage { formula, domain, .. } = &self.stage;
        let walk = &domain.operands[formula.offsets.expect("the formula has segments")];
        let (first, stride) = (address(walk, arrays), walk.strides[self.dim]);
        let count = |offset: &dyn Fn(*const u8) -> i64| {
            let at = |segment: usize| offset(first.wrapping_add_signed(segment as isize * stride) as *const u8);
            (0..self.size)
                .fold(0_i64, |sum, own| sum.saturating_add((at(own + 1).wrapping_sub(at(own)) >> CHUNK_BITS).max(0)))
        };
        // SAFETY: the caller vouches for the array, which has an offset for each segment and one more.
        let chunks = unsafe {
            match walk.dtype {
                DType::Int32 => count(&|at| at.cast::<i32>().read_unaligned().into()),
                _ => count(&|at| at.cast::<i64>().read_unaligned()),
            }
        };
        (chunks as f64 * f64::from(1 << CHUNK_BITS) / domain.length() as f64).min(1.0)
    }

    /// # Safety
    /// The arrays must be valid at these addresses, with the layouts that the stage was planned for.
    pub unsafe fn run(&self, arrays: &[usize], scalars: Scalars<'_>, executor: &dyn Executor) -> Result<()> {
        let (domain, last) = (&self.stage.domain, self.phases.len() - 1);
        let mut words = self.template.clone();
        for (operand, walk) in domain.operands.iter().enumerate() {
            words[word::address(operand)] = address(walk, arrays) as u64;
        }
        for (number, &scalar) in self.stage.scalars.iter().enumerate() {
            words[word::scalar(domain.operands.len(), number)] = scalars.word(scalar);
        }
        // SAFETY: the caller vouches for the arrays.
        let in_chunks = if last > 0 { unsafe { self.share_in_chunks(arrays) } } else { 0.0 };
        let phases = if in_chunks > 0.0 { 0 } else { last }..=last;
        phases.clone().try_for_each(|phase| self.code(phase).map(drop))?;
        for phase in phases {
            let (code, is_whole) = (self.code(phase)?, self.phases[phase].0.phase == Phase::Whole);
            let (count, part) =
                if is_whole { (self.size, 1.0 - 0.9 * in_chunks) } else { (domain.length() >> CHUNK_BITS, in_chunks) };
            let outer: usize = domain.extents[..self.dim].iter().product();
            // SAFETY: the ranges are disjoint, and so is what different segments and slots write.
            share(executor, outer * count, self.nanos * part, &|range| unsafe {
                self.run_range(code, &words, count, range)
            });
        }
        Ok(())
    }

    /// `range` counts the segments or slots, `count` for each place in the dimensions before theirs.
    unsafe fn run_range(&self, code: &Code, origin: &[u64], count: usize, range: Range<usize>) {
        let (domain, mut words, mut next) = (&self.stage.domain, Words::from(origin), range.start);
        let others = || (0..domain.kept - 1).rev().filter(|&dim| dim != self.dim);
        let inner: usize = domain.extents[self.dim + 1..domain.kept - 1].iter().product();
        let tile = if inner == 1 { count } else { (TILE_ELEMENTS * count).div_ceil(domain.length()) };
        while next < range.end {
            let (outer, first) = (next / count, next % count);
            let end = count.min(first + tile).min(first + range.end - next);
            (words[word::FIRST], words[word::END], next) = (first as u64, end as u64, next + end - first);
            for row in outer * inner..(outer + 1) * inner {
                for (operand, walk) in domain.operands.iter().enumerate() {
                    let step = |(rest, sum): (usize, isize), dim: usize| {
                        (rest / domain.extents[dim], sum + (rest % domain.extents[dim]) as isize * walk.strides[dim])
                    };
                    let (_, offset) = others().fold((row, 0), step);
                    words[word::address(operand)] = origin[word::address(operand)].wrapping_add_signed(offset as i64);
                }
                // SAFETY: the words describe a part of the domain, and the kernel keeps offsets and indices in range.
                unsafe { code.run(&words) };
            }
        }
    }
}
