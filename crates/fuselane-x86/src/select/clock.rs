//! Reads the cycle counter.

use fuselane_ir::Value;
use iced_x86::Code::*;
use iced_x86::Register;

use super::{Selector, Width, opcodes as op};
use crate::machine::Operand::{Fixed, Memory, Read};
use crate::machine::{Address, Base, Reg};

impl Selector<'_> {
    /// The counter in each 64-bit lane. `rdtsc` has registers of its own choosing, so these are saved and restored.
    pub(super) fn clock(&mut self, after: Value) -> Reg {
        let start = self.function.scratch_bytes as i64;
        self.function.scratch_bytes += 64;
        let at = |offset| Address { base: Base::Scratch, index: None, offset: start + offset };
        // The fence waits for these stores, and so for the value.
        for part in self.parts(after) {
            self.push(self.code(op::STORE, Width::Single), [Memory(at(0)), Read(part, self.full())], None);
        }
        let borrowed = [(Fixed(Register::RAX), Memory(at(8))), (Fixed(Register::RDX), Memory(at(16)))];
        borrowed.into_iter().for_each(|(register, place)| self.push(Mov_rm64_r64, [place, register], None));
        [Mfence, Lfence, Rdtsc, Lfence].into_iter().for_each(|code| self.push(code, [], None));
        self.push(Mov_rm32_r32, [Memory(at(0)), Fixed(Register::EAX)], None);
        self.push(Mov_rm32_r32, [Memory(at(4)), Fixed(Register::EDX)], None);
        borrowed.into_iter().for_each(|(register, place)| self.push(Mov_r64_rm64, [register, place], None));
        self.broadcast(at(0), Width::Double)
    }
}
