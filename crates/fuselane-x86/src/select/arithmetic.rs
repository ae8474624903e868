//! Lane-wise arithmetic, comparisons and masks. AVX-512 keeps a mask in mask registers, AVX2 in vectors.

use fuselane_ir::{Binary, Compare, Half, Op, Scalar, Type, Unary, Value};
use iced_x86::Code;

use super::opcodes::{self as op, Opcodes};
use super::{Parts, Selector, Width};
use crate::machine::Operand::{Imm8, Memory, Read, ReadAnywhere};
use crate::machine::{Address, Base, Reg, View};

pub(super) fn predicate(compare: Compare) -> crate::machine::Operand {
    Imm8(match compare {
        Compare::Eq => 0,
        Compare::Lt => 1,
        Compare::Le => 2,
        Compare::Ne => 4,
    })
}

impl Selector<'_> {
    /// The registers and lane width of a value with many lanes.
    pub(super) fn lanes(&mut self, operation: Op, ty: Type) -> Option<(Parts, Width)> {
        let is_mask = ty.scalar == Scalar::Bool;
        let width = if is_mask { self.width(*operation.operands().first()?) } else { Width::of(ty.scalar) };
        let parts = match operation {
            Op::Constant(bits) => {
                let reg = self.splat_constant(bits, width);
                self.repeated(reg, ty)
            }
            Op::Argument(word) => {
                let reg =
                    self.broadcast(Address { base: Base::Arguments, index: None, offset: 8 * i64::from(word) }, width);
                self.repeated(reg, ty)
            }
            Op::Splat(value) if self.kernel.type_of(value).lanes > 1 => {
                self.parts(value).into_iter().cycle().take(self.part_count(ty.lanes, width)).collect()
            }
            Op::Extract(first, a) => {
                self.parts(a)[self.part_count(first, width)..][..self.part_count(ty.lanes, width)].into()
            }
            Op::SwapLanes(distance, a) => self.swap_lanes(self.parts(a), u64::from(distance) << width as u64),
            Op::Splat(value) if !is_mask => {
                let reg = self.splat(self.parts(value)[0], width);
                self.repeated(reg, ty)
            }
            Op::Iota => {
                let firsts = (0..ty.lanes).step_by(self.isa.register_lanes().into());
                firsts.map(|first| self.table(|lane| u64::from(first) + lane)).collect()
            }
            Op::Unary(Unary::CountOnes, _) => return None,
            Op::Unary(unary, a) => self.each([self.parts(a)], |this, [a]| this.unary(unary, ty.scalar, width, a)),
            Op::Binary(binary, a, b) => self.binary(binary, ty.scalar, width, a, b)?,
            Op::Fma(a, b, c) => self.fma(width, a, b, c),
            Op::Compare(compare, a, b) => {
                let is_float = self.kernel.type_of(a).scalar.is_float();
                self.each([self.parts(a), self.parts(b)], |this, [a, b]| this.compare(compare, is_float, width, a, b))
            }
            Op::Select(mask, a, b) => {
                let operands = [self.parts_as(mask, width), self.parts(a), self.parts(b)];
                self.each(operands, |this, [mask, a, b]| this.blend_with(this.code(op::BLEND, width), mask, a, b))
            }
            Op::Convert(a) => self.convert(self.kernel.type_of(a).scalar, ty.scalar, self.parts(a)),
            Op::Bitcast(a) => self.parts(a),
            Op::Widen(Half::F16, a) => self.each([self.parts(a)], |this, [a]| this.widen_f16(a)),
            Op::Narrow(Half::F16, a) => self.each([self.parts(a)], |this, [a]| this.narrow_f16(a)),
            Op::Widen(Half::BF16, a) => {
                let is_loaded = matches!(self.definitions[a.index()], Some(Op::Load(_)));
                self.each([self.parts(a)], |this, [a]| this.widen_bf16(a, is_loaded))
            }
            Op::Narrow(Half::BF16, a) => self.each([self.parts(a)], |this, [a]| this.narrow_bf16(a)),
            Op::Alternate(first, a) => {
                self.join(&self.parts(a), |this, low, high| this.alternate(width, first, low, high))
            }
            Op::Interleave(a, b) => {
                let pairs = self.parts(a).into_iter().zip(self.parts(b));
                pairs.flat_map(|(a, b)| self.interleave(width, a, b)).collect()
            }
            Op::EveryThird(a) => {
                let threes = self.parts(a);
                threes.chunks(3).map(|three| self.permute_three(width, three, |lane, _| 3 * lane)).collect()
            }
            Op::InterleaveThree(a, b, c) => {
                let (all, count) = ([a, b, c].map(|value| self.parts(value)), self.part_count(ty.lanes, width));
                let part = |part: usize| {
                    self.permute_three(width, &all.each_ref().map(|parts| parts[part / 3]), |lane, lanes| {
                        let turn = part as u64 % 3 * lanes + lane;
                        turn % 3 * lanes + turn / 3
                    })
                };
                (0..count).map(part).collect()
            }
            Op::Clock(after) => {
                let reg = self.clock(after);
                self.repeated(reg, ty)
            }
            Op::Load(access) => self.load(access, ty)?,
            Op::Splat(_)
            | Op::Any(_)
            | Op::Worker
            | Op::Group
            | Op::SwapWorkers(..)
            | Op::Peers(..)
            | Op::ArgumentFrom(..) => return None,
        };
        Some((parts, width))
    }

    pub(super) fn code(&self, opcodes: Opcodes, width: Width) -> Code {
        opcodes[if self.is_avx512() { 0 } else { 2 } + width as usize]
    }

    pub(super) fn broadcast(&mut self, address: Address, width: Width) -> Reg {
        self.emit(self.code(op::BROADCAST, width), self.full(), &[Memory(address)])
    }

    /// A general register's value in every lane.
    pub(super) fn splat(&mut self, general: Reg, width: Width) -> Reg {
        let (code, source) = (self.code(op::FROM_GENERAL, width), [Read(general, width.general())]);
        if self.is_avx512() {
            return self.emit(code, View::Zmm, &source);
        }
        let low = self.emit(code, View::Xmm, &source);
        self.emit(self.code(op::BROADCAST, width), View::Ymm, &[Read(low, View::Xmm)])
    }

    pub(super) fn two(&mut self, opcodes: Opcodes, width: Width, a: Reg, b: Reg) -> Reg {
        let full = self.full();
        self.emit(self.code(opcodes, width), full, &[Read(a, full), ReadAnywhere(b, full)])
    }

    pub(super) fn with_constant(&mut self, opcodes: Opcodes, width: Width, a: Reg, bits: u64) -> Reg {
        let constant = self.splat_constant(bits, width);
        self.two(opcodes, width, a, constant)
    }

    pub(super) fn shift_by(&mut self, opcodes: Opcodes, width: Width, a: Reg, amount: u8) -> Reg {
        self.emit(self.code(opcodes, width), self.full(), &[Read(a, self.full()), Imm8(amount)])
    }

    fn unary(&mut self, unary: Unary, scalar: Scalar, width: Width, a: Reg) -> Reg {
        let (full, sign) = (self.full(), 1 << (scalar.bits() - 1));
        match unary {
            Unary::Neg if scalar.is_float() => self.with_constant(op::XOR, width, a, sign),
            Unary::Abs if scalar.is_float() => self.with_constant(op::AND, width, a, !sign),
            Unary::Neg => {
                let zero = self.splat_constant(0, width);
                self.two(op::SUB, width, zero, a)
            }
            Unary::Abs => self.emit(self.code(op::ABS, width), full, &[ReadAnywhere(a, full)]),
            Unary::Sqrt => self.emit(self.code(op::SQRT, width), full, &[ReadAnywhere(a, full)]),
            Unary::Round | Unary::Floor | Unary::Ceil | Unary::Trunc => {
                const QUIET: u8 = 8;
                let mode =
                    [Unary::Round, Unary::Floor, Unary::Ceil].iter().position(|&mode| mode == unary).unwrap_or(3);
                self.emit(self.code(op::ROUND, width), full, &[ReadAnywhere(a, full), Imm8(QUIET | mode as u8)])
            }
            Unary::Not if scalar == Scalar::Bool && self.is_avx512() => {
                self.emit(Code::VEX_Knotw_kr_kr, View::Mask, &[Read(a, View::Mask)])
            }
            Unary::Not => self.with_constant(op::XOR, width, a, u64::MAX),
            Unary::CountOnes => unreachable!("only GPU schedules count bits"),
        }
    }

    fn binary(&mut self, binary: Binary, scalar: Scalar, width: Width, a: Value, b: Value) -> Option<Parts> {
        let commutes = matches!(binary, Binary::Add | Binary::Mul | Binary::And | Binary::Or | Binary::Xor);
        // Only the second operand can come straight from the constant pool.
        let (a, b) = if commutes && self.constant_bits(a).is_some() { (b, a) } else { (a, b) };
        let operands = [self.parts(a), self.parts_as(b, width)];
        if scalar == Scalar::Bool && self.is_avx512() {
            let code = match binary {
                Binary::And => Code::VEX_Kandw_kr_kr_kr,
                Binary::Or => Code::VEX_Korw_kr_kr_kr,
                _ => Code::VEX_Kxorw_kr_kr_kr,
            };
            let mask = View::Mask;
            return Some(self.each(operands, |this, [a, b]| this.emit(code, mask, &[Read(a, mask), Read(b, mask)])));
        }
        if let Some(parts) = self.three_way_logic(binary, a, b) {
            return Some(parts);
        }
        let by_constant = match binary {
            Binary::ShiftLeft => Some(op::LEFT_BY),
            Binary::ShiftRight => Some(op::RIGHT_BY),
            Binary::ShiftRightSigned => Some(op::SIGNED_RIGHT_BY),
            _ => None,
        };
        if let Some((opcodes, amount)) = by_constant.zip(self.constant_bits(b)) {
            return Some(self.each(operands, |this, [a, _]| this.shift_by(opcodes, width, a, amount as u8)));
        }
        let opcodes = match binary {
            Binary::Add if scalar.is_float() => op::FLOAT_ADD,
            Binary::Sub if scalar.is_float() => op::FLOAT_SUB,
            Binary::Mul if scalar.is_float() => op::FLOAT_MUL,
            Binary::Mul if scalar == Scalar::I64 && !self.is_avx512() => {
                return Some(self.each(operands, |this, [a, b]| this.multiply_by_halves(a, b)));
            }
            Binary::Add => op::ADD,
            Binary::Sub => op::SUB,
            Binary::Mul => op::MUL,
            Binary::Div | Binary::TameDiv => op::FLOAT_DIV,
            Binary::Min => op::MIN,
            Binary::Max => op::MAX,
            Binary::Lesser => op::LESSER,
            Binary::Greater => op::GREATER,
            Binary::And => op::AND,
            Binary::Or => op::OR,
            Binary::Xor => op::XOR,
            Binary::ShiftLeft => op::LEFT,
            Binary::ShiftRight => op::RIGHT,
            Binary::Scale => op::SCALE,
            Binary::ShiftRightSigned => op::SIGNED_RIGHT,
            Binary::MulHigh => return Some(self.each(operands, |this, [a, b]| this.multiply_high(a, b))),
        };
        Some(self.each(operands, |this, [a, b]| this.two(opcodes, width, a, b)))
    }

    /// For 32-bit lanes. The processor multiplies only the even ones in full.
    fn multiply_high(&mut self, a: Reg, b: Reg) -> Reg {
        let width = Width::Double;
        let even = self.two(op::MUL_LOW_HALVES, width, a, b);
        let [a, b] = [a, b].map(|x| self.shift_by(op::RIGHT_BY, width, x, 32));
        let odd = self.two(op::MUL_LOW_HALVES, width, a, b);
        if self.is_avx512() {
            return self.permute_two(Width::Single, even, odd, |lane| (lane | 1) + 16 * (lane % 2));
        }
        let even = self.shift_by(op::RIGHT_BY, width, even, 32);
        self.emit(
            Code::VEX_Vpblendd_ymm_ymm_ymmm256_imm8,
            View::Ymm,
            &[Read(even, View::Ymm), ReadAnywhere(odd, View::Ymm), Imm8(0xaa)],
        )
    }

    fn multiply_by_halves(&mut self, a: Reg, b: Reg) -> Reg {
        let width = Width::Double;
        let [one, other] = [(a, b), (b, a)].map(|(x, y)| {
            let high = self.shift_by(op::RIGHT_BY, width, x, 32);
            self.two(op::MUL_LOW_HALVES, width, high, y)
        });
        let cross = self.two(op::ADD, width, one, other);
        let cross = self.shift_by(op::LEFT_BY, width, cross, 32);
        let low = self.two(op::MUL_LOW_HALVES, width, a, b);
        self.two(op::ADD, width, low, cross)
    }

    /// Overwrites an operand that dies here if there is one, and leaves a constant in the last place.
    fn fma(&mut self, width: Width, a: Value, b: Value, c: Value) -> Parts {
        let is_constant = |value| self.constant_bits(value).is_some();
        let dies = |value: Value| self.facts[value.index()].last_read == self.position && !is_constant(value);
        let (a, b) = if is_constant(a) || (dies(b) && !dies(a)) { (b, a) } else { (a, b) };
        let (opcodes, order) = if dies(c) {
            (op::FMA_231, [c, a, b])
        } else if is_constant(b) && !is_constant(c) {
            (op::FMA_132, [a, c, b])
        } else if is_constant(b) && !dies(a) {
            (op::FMA_213, [b, a, c])
        } else {
            (op::FMA_213, [a, b, c])
        };
        let (code, full) = (self.code(opcodes, width), self.full());
        self.each(order.map(|value| self.parts(value)), |this, [first, second, third]| {
            this.update(code, full, first, &[Read(second, full), ReadAnywhere(third, full)], None)
        })
    }

    fn compare(&mut self, compare: Compare, is_float: bool, width: Width, a: Reg, b: Reg) -> Reg {
        let full = self.full();
        if is_float || self.is_avx512() {
            let code = self.code(if is_float { op::FLOAT_COMPARE } else { op::COMPARE }, width);
            let mask = if self.is_avx512() { View::Mask } else { full };
            return self.emit(code, mask, &[Read(a, full), ReadAnywhere(b, full), predicate(compare)]);
        }
        let found = match compare {
            Compare::Eq | Compare::Ne => self.two(op::IS_EQUAL, width, a, b),
            Compare::Lt => self.two(op::IS_GREATER, width, b, a),
            Compare::Le => self.two(op::IS_GREATER, width, a, b),
        };
        let is_opposite = matches!(compare, Compare::Ne | Compare::Le);
        if is_opposite { self.unary(Unary::Not, Scalar::Bool, width, found) } else { found }
    }

    pub(super) fn blend_with(&mut self, code: Code, mask: Reg, on_true: Reg, on_false: Reg) -> Reg {
        let full = self.full();
        let (on_false, on_true) = (Read(on_false, full), ReadAnywhere(on_true, full));
        if self.is_avx512() {
            self.emit_masked(code, full, &[on_false, on_true], Some((mask, false)))
        } else {
            self.emit(code, full, &[on_false, on_true, Read(mask, full)])
        }
    }
}
