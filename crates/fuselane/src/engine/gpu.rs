//! Launches on a GPU, real or simulated.

use std::sync::{Arc, OnceLock};

use fuselane_cuda::{Architecture, Device, MAX_ARGUMENT_WORDS, Stream};
use fuselane_graph::Formula;
use fuselane_ir::{Interpreter, Kernel, legalize};
use fuselane_lower::Domain;
use fuselane_lower::gpu::{self, Class, GROUP_SIZE, Launch, Word};
use smallvec::SmallVec;

use super::cache::{KernelCache, Key};
use super::threads::with_ieee_arithmetic;
use crate::{Backend, Error, Result};

const VECTOR_ALIGNMENT: usize = 16;

/// Loaded modules are never unloaded, so forgetting them would free nothing.
static KERNELS: KernelCache<Class, (Code, Vec<Word>)> = KernelCache::new(usize::MAX);

enum Code {
    Loaded(fuselane_cuda::Function),
    Simulated(Interpreter),
}

fn lower((formula, class, backend): &Key<Class>) -> Result<(Kernel, Vec<Word>, Architecture)> {
    let architecture = match *backend {
        Backend::Cuda(ordinal) => Device::get(ordinal.into())?.architecture(),
        Backend::SimulatedGpu(capability) => Architecture(capability.into()),
        _ => unreachable!("{backend} is no GPU"),
    };
    let (kernel, words) = gpu::kernel(formula, class);
    if words.len() > MAX_ARGUMENT_WORDS {
        return Err(Error::Limit {
            what: "addresses, strides and scalars",
            found: words.len(),
            limit: MAX_ARGUMENT_WORDS,
        });
    }
    Ok((kernel.verified(), words, architecture))
}

fn compile(key: &Key<Class>) -> Result<(Code, Vec<Word>)> {
    let (kernel, words, architecture) = lower(key)?;
    let code = match key.2 {
        Backend::Cuda(ordinal) => {
            Code::Loaded(Device::get(ordinal.into())?.load(&fuselane_cuda::emit(&kernel, architecture), &kernel.name)?)
        }
        _ => Code::Simulated(Interpreter::new(legalize(&kernel, architecture.features()))),
    };
    Ok((code, words))
}

/// The launch for one assumption about the addresses.
pub struct Variant {
    key: Key<Class>,
    code: Arc<(Code, Vec<Word>)>,
    groups: u32,
    template: Vec<u64>,
}

pub struct GpuLaunch {
    formula: Formula,
    domain: Domain,
    backend: Backend,
    /// Each operand's alignment, if its array starts on a vector boundary, as fresh arrays do.
    usual_alignments: Vec<usize>,
    /// For addresses that are at least that aligned, and for all others.
    variants: [OnceLock<Variant>; 2],
}

impl GpuLaunch {
    /// `offsets` holds the bytes from the start of each operand's array to its first element.
    pub fn new(
        formula: Formula,
        domain: Domain,
        offsets: impl Iterator<Item = isize>,
        backend: Backend,
    ) -> Result<Self> {
        if domain.operands.iter().any(|walk| walk.strides.iter().any(|stride| stride % walk.size as isize != 0)) {
            return Err(Error::Misaligned);
        }
        let usual_alignments = offsets.map(|offset| 1 << (offset as usize | VECTOR_ALIGNMENT).trailing_zeros());
        let usual_alignments =
            usual_alignments.zip(&domain.operands).map(|(usual, walk)| walk.size.max(usual)).collect();
        Ok(Self { formula, domain, backend, usual_alignments, variants: Default::default() })
    }

    /// The variant for these addresses, which is compiled on first use.
    pub fn prepare(&self, addresses: impl Iterator<Item = usize> + Clone) -> Result<&Variant> {
        let sizes = self.domain.operands.iter().map(|walk| walk.size);
        let is_usual = addresses.clone().zip(&self.usual_alignments).all(|(address, usual)| address & (usual - 1) == 0);
        if !is_usual && addresses.zip(sizes.clone()).any(|(address, size)| address & (size - 1) != 0) {
            return Err(Error::Misaligned);
        }
        let slot = &self.variants[usize::from(!is_usual)];
        if let Some(variant) = slot.get() {
            return Ok(variant);
        }
        let alignments = if is_usual { self.usual_alignments.clone() } else { sizes.collect() };
        let launch = Launch::new(self.domain.clone(), &alignments);
        let too_many = Error::Limit { what: "thread blocks", found: launch.groups, limit: i32::MAX as usize };
        let groups = i32::try_from(launch.groups).map_err(|_| too_many)? as u32;
        let key = (self.formula.clone(), launch.class.clone(), self.backend);
        let code = KERNELS.get(&key, || compile(&key))?;
        let template = code.1.iter().map(|&word| launch.word(word)).collect();
        Ok(slot.get_or_init(|| Variant { key, code, groups, template }))
    }

    /// The schedule in words, the IR, and the PTX.
    pub fn describe(&self, variant: &Variant) -> Result<[String; 3]> {
        let (kernel, _, architecture) = lower(&variant.key)?;
        let schedule = format!("{:?} in {} groups of {GROUP_SIZE} threads", self.domain.extents, variant.groups);
        Ok([schedule, kernel.to_string(), fuselane_cuda::emit(&kernel, architecture)])
    }
}

impl Variant {
    /// # Safety
    /// The operands must be valid at the addresses that `prepare` saw, until the kernel has run.
    pub unsafe fn run(
        &self,
        address: impl Fn(usize) -> usize,
        scalar: impl Fn(usize) -> u64,
        stream: Stream,
    ) -> Result<()> {
        let (code, meanings) = &*self.code;
        let fill = |(&meaning, &known): (&Word, &u64)| match meaning {
            Word::Address(operand) => address(operand) as u64,
            Word::Scalar(number) => scalar(number),
            _ => known,
        };
        let words: SmallVec<[u64; 32]> = meanings.iter().zip(&self.template).map(fill).collect();
        // SAFETY: the words describe the caller's operands, and the schedule stays within them.
        unsafe {
            match code {
                Code::Loaded(function) => function.launch(self.groups, GROUP_SIZE, &words, stream)?,
                Code::Simulated(interpreter) => with_ieee_arithmetic(|| interpreter.run(&words, self.groups)),
            }
        }
        Ok(())
    }
}
