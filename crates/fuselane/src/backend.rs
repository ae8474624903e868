//! The machines that kernels run on.

use std::fmt;
use std::sync::OnceLock;

use fuselane_cuda::Device;
use fuselane_x86::Isa;

use crate::{Error, Result};

/// What runs a kernel. All back ends give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Backend {
    /// Compiled x86 code with 512-bit vectors.
    Avx512,
    /// Compiled x86 code with 256-bit vectors.
    Avx2,
    /// The interpreter, on any processor.
    Portable,
    /// The kernels for a GPU of this compute capability (90 for an H100), interpreted on host memory. It is slow,
    /// and meant for tests.
    SimulatedGpu(u16),
    /// The GPU with this number.
    Cuda(u16),
}

impl Backend {
    /// The CPU back ends, best first.
    pub const CPUS: [Self; 3] = [Self::Avx512, Self::Avx2, Self::Portable];

    /// The CPU back end that the `FUSELANE_CPU` variable names, or else the best that this processor has.
    #[inline]
    pub fn cpu() -> Result<Self> {
        static CHOSEN: OnceLock<Backend> = OnceLock::new();
        if let Some(&chosen) = CHOSEN.get() {
            return Ok(chosen);
        }
        let chosen = match std::env::var_os("FUSELANE_CPU").filter(|name| !name.is_empty()) {
            Some(name) => {
                let named = Self::CPUS.into_iter().find(|backend| name == *backend.to_string());
                named.ok_or_else(|| Error::UnknownBackend(name.to_string_lossy().into_owned()))?
            }
            None => Self::CPUS.into_iter().find(|backend| backend.check().is_ok()).unwrap_or(Self::Portable),
        };
        chosen.check()?;
        Ok(*CHOSEN.get_or_init(|| chosen))
    }

    /// Succeeds if this back end can run here, and otherwise says why it cannot.
    pub fn check(self) -> Result<()> {
        match (self, self.isa()) {
            (Self::Cuda(ordinal), _) => Ok(Device::get(ordinal.into()).map(drop)?),
            (_, Some(isa)) if !isa.is_supported() => Err(fuselane_x86::Error::MissingIsa(isa).into()),
            _ => Ok(()),
        }
    }

    /// Each GPU that the driver sees, with its product name or the reason that it cannot be used.
    pub fn gpus() -> Result<Vec<(Self, Result<String>)>> {
        let describe = |ordinal| (Self::Cuda(ordinal as u16), Device::name_of(ordinal).map_err(Error::from));
        Ok((0..fuselane_cuda::device_count()?).map(describe).collect())
    }

    pub(crate) fn isa(self) -> Option<Isa> {
        match self {
            Self::Avx512 => Some(Isa::Avx512),
            Self::Avx2 => Some(Isa::Avx2),
            _ => None,
        }
    }

    /// A number that no other back end has, for keys.
    #[inline]
    pub fn code(self) -> u64 {
        match self {
            Self::Avx512 => 0,
            Self::Avx2 => 1,
            Self::Portable => 2,
            Self::SimulatedGpu(capability) => 3 | u64::from(capability) << 8,
            Self::Cuda(ordinal) => 4 | u64::from(ordinal) << 8,
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Avx512 => f.write_str("avx512"),
            Self::Avx2 => f.write_str("avx2"),
            Self::Portable => f.write_str("portable"),
            Self::SimulatedGpu(capability) => write!(f, "simulated sm_{capability}"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// Waits for the work on every GPU that fuselane has used, and returns any error that it met.
pub fn synchronize() -> Result<()> {
    Device::opened().try_for_each(Device::synchronize)?;
    crate::engine::raise_gpu_faults()
}
