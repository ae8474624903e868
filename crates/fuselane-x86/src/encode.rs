//! Lays out the frame and the constants, and writes the bytes of an allocated function.

use iced_x86::{Code, Encoder, IcedError, Instruction, OpKind, Register};

use crate::allocate::{Allocation, Place, Step};
use crate::machine::{Function, Home};
use crate::{Error, Isa};

const CALLEE_SAVED: [Register; 6] =
    [Register::RBX, Register::R12, Register::R13, Register::R14, Register::R15, Register::RBP];
const CACHE_LINE: usize = 64;
const PAGE: usize = 4096;
const MAX_FRAME: usize = 512 << 10;

struct Writer<'a> {
    function: &'a Function,
    allocation: &'a Allocation,
    slot_bytes: usize,
    encoder: Encoder,
    /// The offset of the next byte in the image.
    offset: usize,
}

/// The image, constants first, and the offset of its first instruction.
pub fn encode(function: &Function, allocation: &Allocation, isa: Isa) -> Result<(Vec<u8>, usize), Error> {
    let slot_bytes = 4 * usize::from(isa.register_lanes());
    let frame = function.scratch_bytes.next_multiple_of(CACHE_LINE) + allocation.slot_count * slot_bytes;
    if frame > MAX_FRAME {
        return Err(Error::FrameTooLarge(frame));
    }
    let entry = function.pool.len().next_multiple_of(CACHE_LINE);
    let mut image = function.pool.clone();
    image.resize(entry, 0);
    let mut writer = Writer { function, allocation, slot_bytes, encoder: Encoder::new(64), offset: entry };
    writer.encoder.set_buffer(image);

    writer.prologue(frame)?;
    let mut open = Vec::new();
    let mut skips = Vec::new();
    for step in &allocation.steps {
        match *step {
            Step::Instruction { code, ref places, mask } => writer.instruction(code, places, mask)?,
            Step::Save(reg, number, _) => {
                let (view, _, store) = function.class(reg).moves(isa);
                writer.instruction(store, &[Place::Home(reg), Place::Register(view.register(number))], None)?;
            }
            Step::Enter { skip } => {
                writer.write(Instruction::with_branch(skip, writer.offset as u64)?)?;
                open.push(writer.offset);
            }
            Step::Exit { repeat } => {
                let top = open.pop().expect("regions nest");
                if let Some(repeat) = repeat {
                    writer.write(Instruction::with_branch(repeat, top as u64)?)?;
                }
                skips.push((top, writer.offset));
            }
        }
    }
    writer.epilogue()?;

    let mut image = writer.encoder.take_buffer();
    for (top, end) in skips {
        // The jump's distance is its last four bytes.
        image[top - 4..top].copy_from_slice(&((end - top) as u32).to_le_bytes());
    }
    Ok((image, entry))
}

impl Writer<'_> {
    fn write(&mut self, instruction: Instruction) -> Result<(), IcedError> {
        self.offset += self.encoder.encode(&instruction, self.offset as u64)?;
        Ok(())
    }

    fn prologue(&mut self, frame: usize) -> Result<(), IcedError> {
        for register in CALLEE_SAVED {
            self.write(Instruction::with1(Code::Push_r64, register)?)?;
        }
        self.write(Instruction::with2(Code::Mov_r64_rm64, Register::RBP, Register::RSP)?)?;
        self.write(Instruction::with2(Code::And_rm64_imm8, Register::RSP, -(CACHE_LINE as i32))?)?;
        // Each page is touched in turn, so that a large frame cannot step over the stack's guard page.
        for start in (0..frame).step_by(PAGE) {
            self.write(Instruction::with2(Code::Sub_rm64_imm32, Register::RSP, (frame - start).min(PAGE) as i32)?)?;
            let top = Place::Memory { base: Register::RSP, index: Register::None, scale: 1, offset: 0 };
            self.instruction(Code::Mov_rm64_r64, &[top, Place::Register(Register::RBP)], None)?;
        }
        Ok(())
    }

    fn epilogue(&mut self) -> Result<(), IcedError> {
        self.write(Instruction::with(Code::VEX_Vzeroupper))?;
        self.write(Instruction::with2(Code::Mov_r64_rm64, Register::RSP, Register::RBP)?)?;
        for register in CALLEE_SAVED.into_iter().rev() {
            self.write(Instruction::with1(Code::Pop_r64, register)?)?;
        }
        self.write(Instruction::with(Code::Retnq))
    }

    fn instruction(&mut self, code: Code, places: &[Place], mask: Option<(Register, bool)>) -> Result<(), IcedError> {
        let mut instruction = Instruction::new();
        instruction.set_code(code);
        for (operand, &place) in (0..).zip(places) {
            let kind = match self.resolve(place) {
                Place::Register(register) => {
                    instruction.set_op_register(operand, register);
                    OpKind::Register
                }
                Place::Memory { base, index, scale, offset } => {
                    instruction.set_memory_base(base);
                    instruction.set_memory_index(index);
                    instruction.set_memory_index_scale(scale);
                    instruction.set_memory_displacement64(offset as u64);
                    // Size 1 lets the encoder take the shortest form that fits.
                    instruction.set_memory_displ_size(if base == Register::RIP { 8 } else { (offset != 0).into() });
                    OpKind::Memory
                }
                Place::Imm8(value) => {
                    instruction.set_immediate8(value);
                    OpKind::Immediate8
                }
                Place::Imm32(value) => {
                    instruction.set_immediate32to64(value.into());
                    OpKind::Immediate32to64
                }
                Place::Home(_) => unreachable!("a home resolves to memory"),
            };
            instruction.set_op_kind(operand, kind);
        }
        if let Some((register, zeroes)) = mask {
            instruction.set_op_mask(register);
            instruction.set_zeroing_masking(zeroes);
        }
        self.write(instruction)
    }

    fn resolve(&self, place: Place) -> Place {
        let Place::Home(reg) = place else { return place };
        let (base, offset) = match self.function.home(reg) {
            Home::Pool(offset) => (Register::RIP, offset as usize),
            Home::Argument(offset) => (Register::RDI, offset as usize),
            Home::Stack => {
                let slot = self.allocation.slots[reg.index()].expect("a value read from its slot has one");
                let slots = self.function.scratch_bytes.next_multiple_of(CACHE_LINE);
                (Register::RSP, slots + slot as usize * self.slot_bytes)
            }
        };
        Place::Memory { base, index: Register::None, scale: 1, offset: offset as i64 }
    }
}
