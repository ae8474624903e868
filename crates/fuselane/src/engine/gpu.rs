//! Launches on a GPU, real or simulated.

use std::sync::{Arc, OnceLock};

use fuselane_cuda::{Architecture, Device, MAX_ARGUMENT_WORDS, Stream};
use fuselane_graph::Formula;
use fuselane_ir::{Features, Interpreter, Kernel, legalize};
use fuselane_lower::gpu::{self, Class, Launch, Word, Words};
use fuselane_lower::{Stage, Walk};
use smallvec::SmallVec;

use super::cache::KernelCache;
use super::kernel::{Scalars, address};
use super::threads::with_ieee_arithmetic;
use crate::{Backend, Error, Result};

const VECTOR_ALIGNMENT: usize = 16;
/// The argument words of a batch. All are copied at each launch, so a small one takes fewer.
const BATCH_WORDS: [usize; 2] = [512, MAX_ARGUMENT_WORDS];

type Key = (Vec<(Formula, Class)>, Backend);
/// The code, and the piece and meaning of each of its argument words.
type Compiled = (Code, Words);

/// Loaded modules are never unloaded, so forgetting them would free nothing.
static KERNELS: KernelCache<Key, Compiled> = KernelCache::new(usize::MAX);

pub enum Code {
    Loaded(fuselane_cuda::Function),
    Simulated(Interpreter),
}

impl Code {
    pub fn new(kernel: &Kernel, backend: Backend) -> Result<Self> {
        let architecture = architecture_of(backend)?;
        Ok(match backend {
            Backend::Cuda(ordinal) => Self::Loaded(
                Device::get(ordinal.into())?.load(&fuselane_cuda::emit(kernel, architecture), &kernel.name)?,
            ),
            _ => Self::Simulated(Interpreter::new(legalize(
                kernel,
                Features { worker_swaps: false, ..architecture.features() },
            ))),
        })
    }

    /// # Safety
    /// With these words, the kernel must stay within memory that it may use when it runs.
    #[inline]
    pub unsafe fn launch(&self, groups: u32, group_size: u32, words: &[u64], stream: Stream) -> Result<()> {
        // SAFETY: the caller vouches for the words.
        unsafe {
            match self {
                Self::Loaded(function) => function.launch(groups, group_size, words, stream)?,
                Self::Simulated(interpreter) => with_ieee_arithmetic(|| interpreter.run(words, groups)),
            }
        }
        Ok(())
    }
}

pub fn architecture_of(backend: Backend) -> Result<Architecture> {
    match backend {
        Backend::Cuda(ordinal) => Ok(Device::get(ordinal.into())?.architecture()),
        Backend::SimulatedGpu(capability) => Ok(Architecture(capability.into())),
        _ => unreachable!("{backend} is no GPU"),
    }
}

pub fn group_count(found: usize) -> Result<u32> {
    let limit = i32::MAX as usize;
    if found <= limit { Ok(found as u32) } else { Err(Error::Limit { what: "thread blocks", found, limit }) }
}

fn lower(pieces: &[(Formula, Class)]) -> Result<(Kernel, Words)> {
    let (kernel, words) = gpu::kernel(pieces);
    let (found, limit) = (words.len(), MAX_ARGUMENT_WORDS);
    if found > limit {
        return Err(Error::Limit { what: "addresses, strides and scalars", found, limit });
    }
    Ok((kernel.verified(), words))
}

fn compile((pieces, backend): &Key) -> Result<Compiled> {
    let (kernel, words) = lower(pieces)?;
    Ok((Code::new(&kernel, *backend)?, words))
}

/// The launch for one assumption about the addresses.
pub struct Variant {
    key: Key,
    code: Arc<Compiled>,
    groups: u32,
    template: Vec<u64>,
    /// Its code in a batch, with few argument words and with the most.
    batched: [OnceLock<Arc<Compiled>>; 2],
    /// The values of those words that the domain determines.
    batched_template: OnceLock<Vec<u64>>,
    launches: Vec<Launch>,
}

impl Variant {
    fn batched(&self, size: usize) -> Result<&Compiled> {
        static KERNELS: KernelCache<(Key, usize), Compiled> = KernelCache::new(usize::MAX);
        if let Some(code) = self.batched[size].get() {
            return Ok(code);
        }
        let code = KERNELS.get(&(self.key.clone(), size), || {
            let (kernel, words) = gpu::batch_kernel(&self.key.0[0], BATCH_WORDS[size]);
            Ok((Code::new(&kernel.verified(), self.key.1)?, words))
        })?;
        Ok(self.batched[size].get_or_init(|| code))
    }

    /// Variants with the same number can share a launch.
    pub fn class_number(&self) -> usize {
        Arc::as_ptr(&self.code) as usize
    }
}

/// One launch of a batch, ready to be queued.
pub struct Table<'a> {
    code: &'a Code,
    groups: u32,
    group_size: u32,
    words: Vec<u64>,
}

/// A launch of one stage, its variant, and its arrays and numbers.
pub type Member<'a> = (&'a GpuLaunch, &'a Variant, &'a [usize], Scalars<'a>);

impl<'a> Table<'a> {
    /// For as many of `members`, which have one class, as fit. It leaves the others.
    pub fn new(members: &mut &[Member<'a>]) -> Result<Self> {
        let first = members[0].1;
        // A launch alone has one word fewer, and a batch has one more for each item.
        let size = usize::from(2 + members.len() * (first.code.1.len() + 2) > BATCH_WORDS[0]);
        let (code, meanings) = first.batched(size)?;
        let taken;
        (taken, *members) = members.split_at(members.len().min((BATCH_WORDS[size] - 2) / (meanings.len() + 1)).max(1));
        let (mut words, mut groups) = (Vec::with_capacity(BATCH_WORDS[size]), 0);
        words.extend([taken.len(), meanings.len()].map(|count| count as u64));
        for (_, variant, ..) in taken {
            words.push(groups as u64);
            groups += (variant.groups as usize).div_ceil(gpu::BATCH_TURNS);
        }
        for &(launch, variant, arrays, scalars) in taken {
            let template = variant
                .batched_template
                .get_or_init(|| meanings.iter().map(|&(_, word)| variant.launches[0].word(word)).collect());
            words.extend(launch.words(meanings, template, arrays, scalars));
        }
        if words.len() > BATCH_WORDS[size] {
            return Err(Error::Limit {
                what: "addresses, strides and scalars",
                found: words.len(),
                limit: BATCH_WORDS[size],
            });
        }
        words.resize(BATCH_WORDS[size], 0);
        Ok(Self { code, groups: group_count(groups)?, group_size: first.key.0[0].1.group_size(), words })
    }

    /// # Safety
    /// The members' arrays must be valid until the kernel has run, and none may write what another uses.
    pub unsafe fn launch(&self, stream: Stream) -> Result<()> {
        // SAFETY: the words describe the members' operands, and the schedule stays within them.
        unsafe { self.code.launch(self.groups, self.group_size, &self.words, stream) }
    }
}

/// Stages that run at once, each on groups of its own.
pub struct GpuLaunch {
    pub stages: Vec<Stage>,
    backend: Backend,
    /// For addresses that have their usual alignment, and for all others.
    variants: [OnceLock<Variant>; 2],
}

/// An operand's alignment if its array starts on a vector boundary, as fresh arrays do.
fn usual_alignment(walk: &Walk) -> usize {
    walk.size().max(1 << (walk.offset as usize | VECTOR_ALIGNMENT).trailing_zeros())
}

impl GpuLaunch {
    pub fn new(stages: Vec<Stage>, backend: Backend) -> Result<Self> {
        let launch = Self { stages, backend, variants: Default::default() };
        if launch.arrays().any(|walk| walk.all_strides().any(|stride| stride % walk.unit() != 0)) {
            return Err(Error::Misaligned);
        }
        Ok(launch)
    }

    fn arrays(&self) -> impl Iterator<Item = &Walk> {
        self.stages.iter().flat_map(|stage| &stage.domain.operands).filter(|walk| !walk.is_counter())
    }

    /// The variant for arrays at these addresses, which is compiled on first use.
    pub fn prepare(&self, arrays: &[usize]) -> Result<&Variant> {
        let all_have = |alignment: fn(&Walk) -> usize| {
            self.arrays().all(|walk| address(walk, arrays) & (alignment(walk) - 1) == 0)
        };
        let is_usual = all_have(usual_alignment);
        if !is_usual && !all_have(Walk::size) {
            return Err(Error::Misaligned);
        }
        let slot = &self.variants[usize::from(!is_usual)];
        if let Some(variant) = slot.get() {
            return Ok(variant);
        }
        let launch = |stage: &Stage| {
            let alignments: Vec<usize> =
                stage.domain.operands.iter().map(if is_usual { usual_alignment } else { Walk::size }).collect();
            Launch::new(stage, &alignments, self.stages.len() == 1)
        };
        let launches: Vec<Launch> = self.stages.iter().map(launch).collect();
        let groups_before = |piece: usize| launches[..piece].iter().map(|launch| launch.groups).sum::<usize>();
        let groups = group_count(groups_before(launches.len()))?;
        let pieces =
            self.stages.iter().zip(&launches).map(|(stage, launch)| (stage.formula.clone(), launch.class.clone()));
        let key = (pieces.collect(), self.backend);
        let code = KERNELS.get(&key, || compile(&key))?;
        let value = |&(piece, word): &(usize, Word)| {
            if word == Word::FirstGroup { groups_before(piece) as u64 } else { launches[piece].word(word) }
        };
        let template = code.1.iter().map(value).collect();
        Ok(slot.get_or_init(|| Variant {
            key,
            code,
            groups,
            template,
            batched: Default::default(),
            batched_template: OnceLock::new(),
            launches,
        }))
    }

    /// The schedule in words, the IR, and the PTX.
    pub fn describe(&self, arrays: &[usize]) -> Result<[String; 3]> {
        let variant = self.prepare(arrays)?;
        let ((kernel, _), architecture) = (lower(&variant.key.0)?, architecture_of(self.backend)?);
        let extents: Vec<String> = self.stages.iter().map(|stage| format!("{:?}", stage.domain.extents)).collect();
        let schedule =
            format!("{} in {} groups of {} threads", extents.join(" and "), variant.groups, kernel.group_size);
        Ok([schedule, kernel.to_string(), fuselane_cuda::emit(&kernel, architecture)])
    }

    #[inline]
    fn words(
        &self,
        meanings: &[(usize, Word)],
        template: &[u64],
        arrays: &[usize],
        scalars: Scalars<'_>,
    ) -> impl Iterator<Item = u64> {
        meanings.iter().zip(template).map(move |(&(piece, meaning), &known)| match meaning {
            Word::Address(operand) => address(&self.stages[piece].domain.operands[operand], arrays) as u64,
            Word::Scalar(number) => scalars.word(self.stages[piece].scalars[number]),
            _ => known,
        })
    }

    /// # Safety
    /// The arrays must be valid at these addresses until the kernel has run.
    pub unsafe fn run(&self, arrays: &[usize], scalars: Scalars<'_>, stream: Stream) -> Result<()> {
        let Variant { key, code, groups, template, .. } = self.prepare(arrays)?;
        let words: SmallVec<[u64; 32]> = self.words(&code.1, template, arrays, scalars).collect();
        // SAFETY: the words describe the caller's operands, and the schedule stays within them.
        unsafe { code.0.launch(*groups, key.0[0].1.group_size(), &words, stream) }
    }
}
