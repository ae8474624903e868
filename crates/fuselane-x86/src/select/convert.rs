//! Conversions. Those between widths split one register into two, or join two into one.

use fuselane_ir::{Cell, Scalar, Value};
use iced_x86::Code::{self, *};

use super::{Parts, Selector, Width, opcodes as op};
use crate::machine::Operand::{Imm8, Read, ReadAnywhere};
use crate::machine::{Reg, View};

impl Selector<'_> {
    pub(super) fn pick(&self, avx512: Code, avx2: Code) -> Code {
        if self.is_avx512() { avx512 } else { avx2 }
    }

    pub(super) fn convert(&mut self, from: Scalar, to: Scalar, parts: Parts) -> Parts {
        use Scalar::{F32, F64, I32, I64};
        let code = match (from, to) {
            (I32, I64) => self.pick(EVEX_Vpmovsxdq_zmm_k1z_ymmm256, VEX_Vpmovsxdq_ymm_xmmm128),
            (I32, F32) => self.pick(EVEX_Vcvtdq2ps_zmm_k1z_zmmm512b32_er, VEX_Vcvtdq2ps_ymm_ymmm256),
            (I32, F64) => self.pick(EVEX_Vcvtdq2pd_zmm_k1z_ymmm256b32_er, VEX_Vcvtdq2pd_ymm_xmmm128),
            (F32, I32) => self.pick(EVEX_Vcvttps2dq_zmm_k1z_zmmm512b32_sae, VEX_Vcvttps2dq_ymm_ymmm256),
            (F32, F64) => self.pick(EVEX_Vcvtps2pd_zmm_k1z_ymmm256b32_sae, VEX_Vcvtps2pd_ymm_xmmm128),
            (F64, I32) => self.pick(EVEX_Vcvttpd2dq_ymm_k1z_zmmm512b64_sae, VEX_Vcvttpd2dq_xmm_ymmm256),
            (F64, F32) => self.pick(EVEX_Vcvtpd2ps_ymm_k1z_zmmm512b64_er, VEX_Vcvtpd2ps_xmm_ymmm256),
            (I64, I32) => return self.join(&parts, |this, low, high| this.alternate(Width::Single, 0, low, high)),
            // For AVX2, legalization has replaced the rest.
            (I64, F32) => EVEX_Vcvtqq2ps_ymm_k1z_zmmm512b64_er,
            (I64, F64) => EVEX_Vcvtqq2pd_zmm_k1z_zmmm512b64_er,
            (F32, I64) => EVEX_Vcvttps2qq_zmm_k1z_ymmm256b32_sae,
            (F64, I64) => EVEX_Vcvttpd2qq_zmm_k1z_zmmm512b64_sae,
            _ => unreachable!("the verifier refuses a conversion from {from:?} to {to:?}"),
        };
        let (full, half) = (self.full(), self.half());
        match (Width::of(from), Width::of(to)) {
            (Width::Single, Width::Double) => {
                let extract = self.pick(EVEX_Vextracti64x4_ymmm256_k1z_zmm_imm8, VEX_Vextracti128_xmmm128_ymm_imm8);
                let halves = self.split(parts, |this, whole| this.emit(extract, half, &[Read(whole, full), Imm8(1)]));
                self.each([halves], |this, [source]| this.emit(code, full, &[ReadAnywhere(source, half)]))
            }
            (Width::Double, Width::Single) => {
                let insert =
                    self.pick(EVEX_Vinserti64x4_zmm_k1z_zmm_ymmm256_imm8, VEX_Vinserti128_ymm_ymm_xmmm128_imm8);
                let halves = self.each([parts], |this, [source]| this.emit(code, half, &[Read(source, full)]));
                self.join(&halves, |this, low, high| {
                    this.emit(insert, full, &[Read(low, full), ReadAnywhere(high, half), Imm8(1)])
                })
            }
            _ => self.each([parts], |this, [source]| this.emit(code, full, &[ReadAnywhere(source, full)])),
        }
    }

    /// Each part, followed by its upper half moved down.
    fn split(&mut self, parts: Parts, upper: impl Fn(&mut Self, Reg) -> Reg) -> Parts {
        let uppers = self.each([parts.clone()], |this, [whole]| upper(this, whole));
        parts.into_iter().zip(uppers).flat_map(|(low, high)| [low, high]).collect()
    }

    pub(super) fn join(&mut self, parts: &Parts, combine: impl Fn(&mut Self, Reg, Reg) -> Reg) -> Parts {
        let halves = [0, 1].map(|first| parts.iter().copied().skip(first).step_by(2).collect());
        self.each(halves, |this, [low, high]| combine(this, low, high))
    }

    /// The parts of a value for use on lanes of `width`. Only a mask can have another width.
    pub(super) fn parts_as(&mut self, value: Value, width: Width) -> Parts {
        let (parts, mask) = (self.parts(value), View::Mask);
        match (self.width(value) == width, width, self.is_avx512()) {
            (true, ..) => parts,
            (_, Width::Double, false) => self.convert(Scalar::I32, Scalar::I64, parts),
            (_, Width::Single, false) => self.convert(Scalar::I64, Scalar::I32, parts),
            (_, Width::Double, true) => {
                self.split(parts, |this, whole| this.emit(VEX_Kshiftrw_kr_kr_imm8, mask, &[Read(whole, mask), Imm8(8)]))
            }
            (_, Width::Single, true) => self.join(&parts, |this, low, high| {
                this.emit(VEX_Kunpckbw_kr_kr_kr, mask, &[Read(high, mask), Read(low, mask)])
            }),
        }
    }

    /// The low bytes of each 32-bit lane, side by side at the bottom of a register.
    pub(super) fn pack(&mut self, lanes: Reg, cell: Cell) -> Reg {
        let (full, is_byte) = (self.full(), cell == Cell::U8);
        if let Some(&packed) = self.packed.get(&lanes).filter(|_| !is_byte) {
            return packed;
        }
        if self.is_avx512() {
            let (code, view) = if is_byte {
                (EVEX_Vpmovdb_xmmm128_k1z_zmm, View::Xmm)
            } else {
                (EVEX_Vpmovdw_ymmm256_k1z_zmm, View::Ymm)
            };
            return self.emit(code, view, &[Read(lanes, full)]);
        }
        // Pack within each 128-bit half, then bring the halves together.
        let bytes =
            self.table(|lane| if is_byte { 0x0c08_0400 } else { [0x0504_0100, 0x0d0c_0908][lane as usize % 2] });
        let words = self.table(|lane| if is_byte { 4 * (lane % 2) } else { [0, 1, 4, 5][lane as usize % 4] });
        let halves = self.emit(VEX_Vpshufb_ymm_ymm_ymmm256, full, &[Read(lanes, full), ReadAnywhere(bytes, full)]);
        self.emit(VEX_Vpermd_ymm_ymm_ymmm256, full, &[Read(words, full), ReadAnywhere(halves, full)])
    }

    pub(super) fn unpack_code(&self, cell: Cell) -> Code {
        match cell {
            Cell::U8 => self.pick(EVEX_Vpmovzxbd_zmm_k1z_xmmm128, VEX_Vpmovzxbd_ymm_xmmm64),
            _ => self.pick(EVEX_Vpmovzxwd_zmm_k1z_ymmm256, VEX_Vpmovzxwd_ymm_xmmm128),
        }
    }

    pub(super) fn widen_f16(&mut self, bits: Reg) -> Reg {
        let packed = self.pack(bits, Cell::U16);
        let code = self.pick(EVEX_Vcvtph2ps_zmm_k1z_ymmm256_sae, VEX_Vcvtph2ps_ymm_xmmm128);
        self.emit(code, self.full(), &[ReadAnywhere(packed, self.half())])
    }

    pub(super) fn narrow_f16(&mut self, value: Reg) -> Reg {
        const TO_NEAREST_EVEN: u8 = 0;
        let code = self.pick(EVEX_Vcvtps2ph_ymmm256_k1z_zmm_imm8_sae, VEX_Vcvtps2ph_xmmm128_ymm_imm8);
        let packed = self.emit(code, self.half(), &[Read(value, self.full()), Imm8(TO_NEAREST_EVEN)]);
        let bits = self.emit(self.unpack_code(Cell::U16), self.full(), &[ReadAnywhere(packed, self.half())]);
        self.packed.insert(bits, packed);
        bits
    }

    pub(super) fn widen_bf16(&mut self, bits: Reg, is_loaded: bool) -> Reg {
        match self.packed.get(&bits).copied().filter(|_| is_loaded && self.is_avx512()) {
            // The load has zeroed the upper half of the register, so word 31 supplies the low bits.
            Some(packed) => self.permute_words(packed, |lane| lane << 16 | 31),
            None => self.shift_by(op::LEFT_BY, Width::Single, bits, 16),
        }
    }

    /// For AVX-512. It rounds in integers, because `vcvtneps2bf16` flushes subnormals.
    pub(super) fn narrow_bf16(&mut self, value: Reg) -> Reg {
        /// For `vfixupimmps`: both kinds of NaN become the default one, and everything else stays.
        const PLAIN_NANS: u64 = 0x1111_1133;
        let (zmm, width) = (View::Zmm, Width::Single);
        let [fixes, last_place, half] = [PLAIN_NANS, 0x1_0000, 0x8000].map(|bits| self.splat_constant(bits, width));
        let fix = [Read(value, zmm), ReadAnywhere(fixes, zmm), Imm8(0)];
        let value = self.update(EVEX_Vfixupimmps_zmm_k1z_zmm_zmmm512b32_imm8_sae, zmm, value, &fix, None);
        let is_odd = self.emit(
            EVEX_Vptestmd_kr_k1_zmm_zmmm512b32,
            View::Mask,
            &[Read(value, zmm), ReadAnywhere(last_place, zmm)],
        );
        let ties_down = self.with_constant(op::ADD, width, value, 0x7fff);
        let ties_up = [Read(value, zmm), ReadAnywhere(half, zmm)];
        let rounded = self.update(self.code(op::ADD, width), zmm, ties_down, &ties_up, Some((is_odd, false)));
        let bits = self.shift_by(op::RIGHT_BY, width, rounded, 16);
        let packed = self.permute_words(rounded, |lane| (4 * lane + 3) << 16 | (4 * lane + 1));
        self.packed.insert(bits, packed);
        bits
    }

    /// For AVX-512. `sources` gives the numbers of the two words that go to a 32-bit lane.
    fn permute_words(&mut self, words: Reg, sources: impl Fn(u64) -> u64) -> Reg {
        let sources = [Read(self.table(sources), View::Zmm), ReadAnywhere(words, View::Zmm)];
        self.emit(EVEX_Vpermw_zmm_k1z_zmm_zmmm512, View::Zmm, &sources)
    }
}
