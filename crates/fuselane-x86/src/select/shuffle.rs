//! Moves lanes between places.

use iced_x86::Code::*;

use super::{Parts, Selector, Width, opcodes as op};
use crate::machine::Operand::{Imm8, Read, ReadAnywhere};
use crate::machine::{Reg, View};

impl Selector<'_> {
    /// For AVX-512. Lane `k` of the result is lane `source(k)` of the two registers in a row.
    pub(super) fn permute_two(&mut self, width: Width, low: Reg, high: Reg, source: impl Fn(u64) -> u64) -> Reg {
        let sources = match width {
            Width::Single => self.table(source),
            Width::Double => self.vector_constant(std::array::from_fn(|lane| source(lane as u64))),
        };
        let operands = [Read(sources, View::Zmm), ReadAnywhere(high, View::Zmm)];
        self.update(self.code(op::PERMUTE_TWO, width), View::Zmm, low, &operands, None)
    }

    /// Lane `k` of the result is lane `source(k, n)` of three registers of `n` lanes in a row.
    pub(super) fn permute_three(&mut self, width: Width, three: &[Reg], source: impl Fn(u64, u64) -> u64) -> Reg {
        let (lanes, ymm) = (u64::from(self.isa.register_lanes()) >> width as u64, View::Ymm);
        let source = |lane: u64| source(lane % lanes, lanes);
        if self.is_avx512() {
            let early = self.permute_two(width, three[0], three[1], source);
            return self.permute_two(width, early, three[2], |lane| {
                source(lane).checked_sub(2 * lanes).map_or(lane, |late| lanes + late)
            });
        }
        let word = |lane: u64| source(lane >> width as u64) << width as u64 | lane & width as u64;
        let places = Read(self.table(word), ymm);
        let moved =
            [0, 1, 2].map(|k| self.emit(VEX_Vpermd_ymm_ymm_ymmm256, ymm, &[places, ReadAnywhere(three[k], ymm)]));
        (1..3).fold(moved[0], |result, k| {
            let taken = (0..8).map(|lane| u8::from(word(lane) / 8 == k as u64) << lane).sum();
            self.emit(
                VEX_Vpblendd_ymm_ymm_ymmm256_imm8,
                ymm,
                &[Read(result, ymm), ReadAnywhere(moved[k], ymm), Imm8(taken)],
            )
        })
    }

    /// Swaps 32-bit lanes whose numbers differ by this bit.
    pub(super) fn swap_lanes(&mut self, parts: Parts, distance: u64) -> Parts {
        let (registers, full) = ((distance / u64::from(self.isa.register_lanes())) as usize, self.full());
        if registers > 0 {
            return (0..parts.len()).map(|part| parts[part ^ registers]).collect();
        }
        let (sources, code) = (
            self.table(|lane| lane ^ distance),
            self.pick(EVEX_Vpermd_zmm_k1z_zmm_zmmm512b32, VEX_Vpermd_ymm_ymm_ymmm256),
        );
        self.each([parts], |this, [part]| this.emit(code, full, &[Read(sources, full), ReadAnywhere(part, full)]))
    }

    /// Every second lane of two registers.
    pub(super) fn alternate(&mut self, width: Width, first: u8, low: Reg, high: Reg) -> Reg {
        let ymm = View::Ymm;
        let mixed = match width {
            _ if self.is_avx512() => return self.permute_two(width, low, high, |lane| 2 * lane + u64::from(first)),
            Width::Single => {
                let chosen = Imm8([0b10_00_10_00, 0b11_01_11_01][usize::from(first)]);
                self.emit(VEX_Vshufps_ymm_ymm_ymmm256_imm8, ymm, &[Read(low, ymm), ReadAnywhere(high, ymm), chosen])
            }
            Width::Double => self.two([op::UNPACK_LOW, op::UNPACK_HIGH][usize::from(first)], width, low, high),
        };
        self.emit(VEX_Vpermq_ymm_ymmm256_imm8, ymm, &[Read(mixed, ymm), Imm8(0b11_01_10_00)])
    }

    /// The lanes of `a` and `b` in turn.
    pub(super) fn interleave(&mut self, width: Width, a: Reg, b: Reg) -> [Reg; 2] {
        if self.is_avx512() {
            let lanes = 16 >> width as u64;
            return [0, lanes / 2]
                .map(|first| self.permute_two(width, a, b, |lane| first + lane / 2 + lane % 2 * lanes));
        }
        let [low, high] = [op::UNPACK_LOW, op::UNPACK_HIGH].map(|opcodes| self.two(opcodes, width, a, b));
        let halves = |chosen| [Read(low, View::Ymm), ReadAnywhere(high, View::Ymm), Imm8(chosen)];
        [0x20, 0x31].map(|chosen| self.emit(VEX_Vperm2i128_ymm_ymm_ymmm256_imm8, View::Ymm, &halves(chosen)))
    }
}
