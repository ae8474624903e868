//! The arrays that an optimizer owns.

use fuselane_graph::{DType, Layout};

use crate::arrays::implement;
use crate::arrays::sealed::{Described, Read, Visitor, Write};
use crate::storage::Storage;
use crate::tape::{Entry, Tape};
use crate::{Argument, Backend, Result, Target};

/// An array of an [`Optimizer`](super::Optimizer), on its parameter's device. To save or restore it, pass it to a fused
/// function as an argument or a target.
#[derive(Debug)]
pub struct State {
    pub(super) name: &'static str,
    pub(super) layout: Layout,
    pub(super) storage: Storage,
    gpu: Option<u16>,
}

impl State {
    pub(super) fn filled(name: &'static str, layout: Layout, backend: Backend, value: f64) -> Result<Self> {
        let gpu = if let Backend::Cuda(gpu) = backend { Some(gpu) } else { None };
        let mut state = Self { name, storage: Storage::new(backend, layout.bytes())?, layout, gpu };
        let dtype = state.layout.dtype;
        let value = num_complex::Complex::new(value, value);
        crate::fuse(|[value]| Tape::append(|tape| Entry::Cast(dtype, tape.index_of(value))))
            .call_into(value, &mut state)?;
        Ok(state)
    }

    pub(super) fn backend(&self) -> Result<Backend> {
        self.gpu.map_or_else(Backend::cpu, |gpu| Ok(Backend::Cuda(gpu)))
    }

    /// Its name in PyTorch.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.layout.dtype
    }

    fn describe(&self, visitor: &mut impl Visitor) {
        let Layout { dtype, ref shape, ref strides } = self.layout;
        let strides: Vec<isize> = strides.iter().map(|stride| stride / dtype.size() as isize).collect();
        visitor.array(Described {
            dtype,
            shape,
            strides: Some(&strides),
            address: self.storage.address(),
            gpu: self.gpu,
        });
    }
}

implement!(read [] &State: |self, visitor| self.describe(visitor));
implement!(write [] &mut State: |self, visitor| self.describe(visitor));
