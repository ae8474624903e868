//! One GPU launch for many runs of a kernel, whose arguments are a table in its parameters.

use std::sync::Arc;

use fuselane_cuda::{MAX_ARGUMENT_WORDS, Stream};
use fuselane_graph::{Argument, Origin};
use fuselane_lower::gpu::{self, Word};

use super::cache::KernelCache;
use super::gpu::{Code, Compiled, GpuLaunch, Key, Variant, group_count};
use crate::{Error, Result};

/// The argument words of a table. All are copied at each launch, so a small one takes fewer.
const CAPACITIES: [usize; 2] = [512, MAX_ARGUMENT_WORDS];

static KERNELS: KernelCache<(Key, usize), Compiled> = KernelCache::new(1024);

/// A launch of one stage, and where its arrays and numbers start in those of the batch.
pub struct Member<'a> {
    pub launch: &'a GpuLaunch,
    pub variant: &'a Variant,
    pub first_array: usize,
    pub first_scalar: usize,
}

pub struct Table {
    code: Arc<Compiled>,
    groups: u32,
    group_size: u32,
    words: Vec<u64>,
    /// The words that are addresses, each with its array and offset.
    addresses: Vec<(u32, u32, isize)>,
    /// The words that are given numbers, each with its scalar.
    scalars: Vec<(u32, u32)>,
}

fn code_of(variant: &Variant, size: usize) -> Result<Arc<Compiled>> {
    if let Some(code) = variant.batched[size].get() {
        return Ok(code.clone());
    }
    let code = KERNELS.get(&(variant.key.clone(), size), || {
        let (kernel, words) = gpu::batch_kernel(&variant.key.0[0], CAPACITIES[size]);
        Ok((Code::new(&kernel.verified(), variant.key.1)?, words))
    })?;
    Ok(variant.batched[size].get_or_init(|| code).clone())
}

impl Table {
    /// For as many of `members`, which have one class, as fit. It leaves the others.
    pub fn new(members: &mut &[Member<'_>]) -> Result<Self> {
        let first = members[0].variant;
        // A launch alone has one word fewer, and a table has one more for each item.
        let size = usize::from(2 + members.len() * (first.code.1.len() + 2) > CAPACITIES[0]);
        let (code, capacity) = (code_of(first, size)?, CAPACITIES[size]);
        let meanings = &code.1;
        let taken;
        (taken, *members) = members.split_at(members.len().min((capacity - 2) / (meanings.len() + 1)));
        if taken.is_empty() {
            return Err(Error::Limit {
                what: "addresses, strides and scalars",
                found: meanings.len(),
                limit: capacity,
            });
        }
        let (mut words, mut groups) = (Vec::with_capacity(capacity), 0);
        words.extend([taken.len(), meanings.len()].map(|count| count as u64));
        for member in taken {
            words.push(groups as u64);
            groups += (member.variant.groups as usize).div_ceil(gpu::BATCH_TURNS);
        }
        let (mut addresses, mut scalars) = (Vec::new(), Vec::new());
        for &Member { launch, variant, first_array, first_scalar } in taken {
            let template = || meanings.iter().map(|&(_, word)| variant.launches[0].word(word)).collect();
            for (&(_, meaning), &known) in meanings.iter().zip(variant.batched_template.get_or_init(template)) {
                let (stage, word, mut value) = (&launch.stages[0], words.len() as u32, known);
                match meaning {
                    Word::Address(operand) => {
                        let walk = &stage.domain.operands[operand];
                        match walk.origin {
                            Origin::Array(array) => addresses.push((word, (first_array + array) as u32, walk.offset)),
                            Origin::Counter => value = walk.offset as u64,
                        }
                    }
                    Word::Scalar(number) => match stage.scalars[number] {
                        Argument::Given(scalar) => scalars.push((word, (first_scalar + scalar) as u32)),
                        Argument::Literal(literal) => value = literal,
                        Argument::FaultRecord => unreachable!("a run that checks indices is apart"),
                    },
                    _ => {}
                }
                words.push(value);
            }
        }
        words.resize(capacity, 0);
        let group_size = first.key.0[0].1.group_size();
        Ok(Self { code, groups: group_count(groups)?, group_size, words, addresses, scalars })
    }

    /// # Safety
    /// The members' arrays must be valid until the kernel has run, and aligned as they were. None may write what
    /// another uses.
    pub unsafe fn launch(&mut self, arrays: &[usize], scalars: &[u64], stream: Stream) -> Result<()> {
        for &(word, array, offset) in &self.addresses {
            self.words[word as usize] = arrays[array as usize].wrapping_add_signed(offset) as u64;
        }
        self.scalars.iter().for_each(|&(word, scalar)| self.words[word as usize] = scalars[scalar as usize]);
        // SAFETY: the words describe the members' operands, and the schedule stays within them.
        unsafe { self.code.0.launch(self.groups, self.group_size, &self.words, stream) }
    }
}
