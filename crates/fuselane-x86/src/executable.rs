//! Executable memory: written first, then made executable, and never both at once.

use std::fmt::Write;

use iced_x86::{Decoder, DecoderOptions, Formatter, IntelFormatter};
use memmap2::{Mmap, MmapMut};

/// A compiled kernel. Its memory is released when it is dropped.
pub struct Executable {
    /// The constants, then the code.
    image: Mmap,
    entry: usize,
}

impl Executable {
    pub(crate) fn new(image: &[u8], entry: usize) -> std::io::Result<Self> {
        let mut memory = MmapMut::map_anon(image.len())?;
        memory.copy_from_slice(image);
        Ok(Self { image: memory.make_exec()?, entry })
    }

    /// Runs the kernel on this thread.
    ///
    /// # Safety
    /// `arguments` must hold every word that the kernel reads, and with these, every access that it makes must
    /// lie in memory that it may use.
    #[inline]
    pub unsafe fn run(&self, arguments: &[u64]) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: `encode` put a System V function of one pointer at `entry`, in an instruction set that `compile`
        // found on this processor. The caller vouches for what it does.
        unsafe {
            let code = self.image.as_ptr().add(self.entry);
            std::mem::transmute::<*const u8, unsafe extern "sysv64" fn(*const u64)>(code)(arguments.as_ptr());
        }
        #[cfg(not(target_arch = "x86_64"))]
        unreachable!("`compile` refuses other processors, so nothing runs with {arguments:?}");
    }

    /// The machine code as Intel-syntax assembly.
    pub fn disassemble(&self) -> String {
        let mut formatter = IntelFormatter::new();
        formatter.options_mut().set_space_after_operand_separator(true);
        formatter.options_mut().set_branch_leading_zeros(false);
        let mut text = String::new();
        for instruction in Decoder::with_ip(64, &self.image[self.entry..], self.entry as u64, DecoderOptions::NONE) {
            let _ = write!(text, "{:5X}  ", instruction.ip());
            formatter.format(&instruction, &mut text);
            text.push('\n');
        }
        text
    }
}
