//! Outputs that overlap inputs: finding the overlaps that matter, and the way round them.

use std::ops::Range;

use fuselane_graph::{Dialect, Graph, Strides};

use super::memory::overlaps;
use crate::Result;

use super::kernel::Kernel;
use super::{Placement, Program};

/// A write that would spoil a read if the two overlapped.
pub struct Hazard {
    pub written: (usize, Range<isize>),
    pub read: (usize, Range<isize>),
    /// The offset of the read, if it is harmless when it starts where the write does: it then takes each element
    /// just before that one is written.
    pub in_step_at: Option<isize>,
}

/// The way round an overlap: results go to scratch memory, and are then copied.
pub struct Detour {
    pub compute: Program,
    pub copy: Program,
    /// For each existing output, its array's number and its place in the scratch memory.
    pub diverted: Vec<(usize, usize)>,
    pub bytes: usize,
}

impl Program {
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

    pub(super) fn detour(&self) -> Result<&Detour> {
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
}

/// Each existing output, against each read of its own kernel and of the later ones.
pub fn hazards(kernels: &[Kernel], is_existing: impl Fn(usize) -> bool) -> Vec<Hazard> {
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
