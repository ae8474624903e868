//! Loads and stores of many lanes.

use fuselane_ir::{Access, Binary, Cell, Compare, Op, Pattern, Scalar, Space, Type, Value};
use iced_x86::Code::{self, *};

use super::{Parts, Selector, Width, opcodes as op};
use crate::machine::Operand::{Memory, Read};
use crate::machine::{Address, Base, Reg, View};

impl Selector<'_> {
    /// The address of the first lane.
    pub(super) fn address(&self, access: Access) -> Option<Address> {
        if self.kernel.type_of(access.index) != Type::uniform(Scalar::I64) {
            return None;
        }
        let (base, offset) = match access.space {
            Space::Global => (Base::Register(self.parts(access.base)[0]), 0),
            Space::Shared => (Base::Scratch, self.constant_bits(access.base)? as i64),
        };
        let small = |value| self.constant_bits(value).and_then(|bits| i16::try_from(bits as i64).ok());
        let (index, skipped) = match (small(access.index), self.definitions[access.index.index()]) {
            (Some(constant), _) => (None, constant),
            (_, Some(Op::Binary(Binary::Add, index, step))) if small(step).is_some() => (Some(index), small(step)?),
            _ => (Some(access.index), 0),
        };
        let size = if access.pattern == Pattern::Offsets { 1 } else { access.cell.size() as u32 };
        let address = match (index, self.definitions[access.base.index()]) {
            (None, Some(Op::Binary(Binary::Add, a, b))) if self.facts[access.base.index()].readers == 1 => {
                self.sum(a, b)
            }
            _ => Address { base, index: index.map(|index| (self.parts(index)[0], size)), offset },
        };
        Some(Address { offset: address.offset + i64::from(skipped) * i64::from(size), ..address })
    }

    /// The address and mask of each part.
    fn places(&mut self, access: Access, lanes: u16) -> Option<Vec<(Address, Option<Reg>)>> {
        let (first, width) = (self.address(access)?, Width::of(access.cell.scalar()));
        let masks = match access.mask {
            Some(mask) if self.kernel.type_of(mask).lanes == 1 => return None,
            mask => mask.map(|mask| self.parts_as(mask, width)),
        };
        let count = self.part_count(lanes, width);
        let part_bytes = usize::from(lanes) / count * access.cell.size();
        let place = |part: usize| {
            let address = Address { offset: first.offset + (part * part_bytes) as i64, ..first };
            (address, masks.as_ref().map(|masks| masks[part]))
        };
        Some((0..count).map(place).collect())
    }

    /// The narrow register that holds all that a mask lets through, with its load and store. A wider access would fetch
    /// the next cache line too.
    fn narrow_move(&self, access: Access) -> Option<(View, [Code; 2])> {
        let definition = |value: Value| self.definitions[value.index()];
        let Op::Compare(Compare::Lt, lane, count) = definition(access.mask?)? else { return None };
        let (Op::Iota, Op::Splat(count)) = (definition(lane)?, definition(count)?) else { return None };
        let Op::Binary(Binary::Min, _, most) = definition(count)? else { return None };
        match self.constant_bits(most).filter(|_| self.is_avx512() && access.cell.size() == 4)? {
            ..=4 => Some((View::Xmm, [EVEX_Vmovups_xmm_k1z_xmmm128, EVEX_Vmovups_xmmm128_k1z_xmm])),
            5..=8 => Some((self.half(), [EVEX_Vmovups_ymm_k1z_ymmm256, EVEX_Vmovups_ymmm256_k1z_ymm])),
            _ => None,
        }
    }

    pub(super) fn load(&mut self, access: Access, ty: Type) -> Option<Parts> {
        let (cell, width, full) = (access.cell, Width::of(ty.scalar), self.full());
        if access.pattern == Pattern::Broadcast {
            let address = self.address(access).filter(|_| access.mask.is_none())?;
            let reg = if cell.size() < 4 {
                let general = self.load_uniform(access)?;
                self.splat(general, width)
            } else {
                self.broadcast(address, width)
            };
            return Some(self.repeated(reg, ty));
        }
        let code = if cell.size() < 4 { self.unpack_code(cell) } else { self.code(op::LOAD, width) };
        let (view, code) = self.narrow_move(access).map_or((full, code), |(view, [load, _])| (view, load));
        let mut parts = Parts::new();
        for (address, mask) in self.places(access, ty.lanes)? {
            let (source, zeroing) = ([Memory(address)], mask.map(|mask| (mask, true)));
            let part = match mask {
                Some(mask) if !self.is_avx512() => {
                    self.emit(self.code(op::MASKED_LOAD, width), full, &[Read(mask, full), Memory(address)])
                }
                _ => self.emit_masked(code, view, &source, zeroing),
            };
            if cell == Cell::U16 {
                let code = self.pick(EVEX_Vmovdqu16_ymm_k1z_ymmm256, VEX_Vmovdqu_xmm_xmmm128);
                let packed = self.emit_masked(code, self.half(), &source, zeroing);
                self.packed.insert(part, packed);
            }
            parts.push(part);
        }
        Some(parts)
    }

    pub(super) fn store(&mut self, access: Access, value: Value) -> Option<()> {
        let (cell, ty, full) = (access.cell, self.kernel.type_of(value), self.full());
        if ty.lanes == 1 {
            return self.store_uniform(access, value);
        }
        let width = Width::of(ty.scalar);
        let (code, view) = match cell {
            Cell::U8 => (self.pick(EVEX_Vmovdqu8_xmmm128_k1z_xmm, VEX_Vmovq_xmmm64_xmm), View::Xmm),
            Cell::U16 => (self.pick(EVEX_Vmovdqu16_ymmm256_k1z_ymm, VEX_Vmovdqu_xmmm128_xmm), self.half()),
            _ => {
                self.narrow_move(access).map_or((self.code(op::STORE, width), full), |(view, [_, store])| (store, view))
            }
        };
        for (part, (address, mask)) in self.parts(value).into_iter().zip(self.places(access, ty.lanes)?) {
            let source = Read(if cell.size() < 4 { self.pack(part, cell) } else { part }, view);
            match mask {
                Some(mask) if !self.is_avx512() => {
                    self.push(self.code(op::MASKED_STORE, width), [Memory(address), Read(mask, full), source], None);
                }
                _ => self.push(code, [Memory(address), source], mask.map(|mask| (mask, false))),
            }
        }
        Some(())
    }
}
