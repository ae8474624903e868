//! The loops over a range of segments or slots. Each lane takes a column, so the order of combining is that of the
//! elements, whatever the register width.

use fuselane_graph::{DType, Formula, Kind};
use fuselane_ir::{Access, Builder, Kernel, Pattern, Scalar, Type, Val};

use super::row::{LINE, ROWS_AHEAD};
use super::{VectorUnit, cost};
use crate::element::{Stored, cell, doubled, shifted};
use crate::evaluate::Lanes;
use crate::fault::MOST_LANES;
use crate::segments::{Columns, RUN_BITS, Task, state_types};
use crate::{Phase, Stage, Walk};

/// A chunk has 2 to this power of elements.
pub const CHUNK_BITS: u32 = RUN_BITS;
/// A row is asked for when about this many cache lines come before it.
const LINES_AHEAD: i64 = 48;
/// An index is asked for this many places before it is needed for that.
const INDICES_AHEAD: i64 = 24;

/// The places of a kernel's argument words.
pub mod word {
    /// The first of its segments or slots.
    pub const FIRST: usize = 0;
    /// The end of these.
    pub const END: usize = 1;
    /// The number of segments.
    pub const SIZE: usize = 2;
    /// The number of elements.
    pub const LENGTH: usize = 3;
    /// The number of columns.
    pub const COLUMNS: usize = 4;

    /// The address of an operand's first element. Its strides follow, along the segments, the columns and the order.
    pub const fn address(operand: usize) -> usize {
        5 + 4 * operand
    }

    /// A scalar, in a kernel with this many operands.
    pub const fn scalar(operands: usize, scalar: usize) -> usize {
        address(operands) + scalar
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Across {
    Repeated,
    Direct,
    Strided,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Reach {
    across: Across,
    is_counter: bool,
    follows_segments: bool,
    /// It has a place for every segment, where the offsets have one only for those that are listed.
    is_looked_up: bool,
    follows_order: bool,
    is_dense_in_order: bool,
}

/// All that a kernel over segments knows of its domain.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Class {
    /// Which of the launches it is.
    pub phase: Phase,
    operands: Vec<Reach>,
    /// The lanes of each loop over the columns, and whether they have a mask.
    spans: Vec<(u16, bool)>,
    /// No span has more columns, if they are few.
    most_columns: Option<u8>,
}

impl Class {
    /// The class of one of [`Stage::phases`].
    pub fn new(Stage { formula, domain, phase, .. }: &Stage, unit: VectorUnit) -> Self {
        let (last, columns) = (domain.kept - 1, domain.extents[domain.kept - 1]);
        let list = formula.offsets.filter(|_| formula.is_listed).map(|offsets| domain.operands[offsets].origin);
        let reach = |(operand, walk): (usize, &Walk)| Reach {
            across: match walk.strides[last] {
                _ if columns == 1 && operand < domain.reads => Across::Repeated,
                step if columns == 1 || step == walk.unit() => Across::Direct,
                0 => Across::Repeated,
                _ => Across::Strided,
            },
            is_counter: walk.is_counter(),
            follows_segments: domain.segment_dim.is_some_and(|dim| walk.strides[dim] != 0),
            is_looked_up: list.is_some_and(|list| list != walk.origin) && operand < formula.is_per_row.len(),
            follows_order: walk.strides[domain.kept] != 0,
            is_dense_in_order: walk.strides[domain.kept] == walk.unit(),
        };
        let register = usize::from(unit.lanes);
        let most = (2 * usize::from(cost::unrolling(formula, unit))).min(MOST_LANES / register);
        // Each span is a walk of its own over the segment, so there are as few as can be.
        let registers = columns.div_ceil(register);
        let wide = register * registers.div_ceil(registers.div_ceil(most));
        let (mut spans, rest) = (Vec::from_iter((columns >= wide).then_some((wide, false))), columns % wide);
        match (rest / register * register, rest % register) {
            (0, 0) => {}
            (whole, 0) => spans.push((whole, false)),
            // Masks are costly without registers of their own.
            (whole @ 1.., _) if unit.registers != 32 => spans.extend([(whole, false), (register, true)]),
            (whole, _) => spans.push((whole + register, true)),
        }
        let spans = spans.into_iter().map(|(lanes, is_masked)| (lanes as u16, is_masked)).collect();
        let most_columns = [4, 8].into_iter().find(|&most| columns <= most.into());
        Self { phase: *phase, operands: domain.operands.iter().enumerate().map(reach).collect(), spans, most_columns }
    }
}

/// The kernel that applies `formula` to a range of segments or slots. Its arguments are those of [`word`].
pub fn kernel(formula: &Formula, class: &Class) -> Kernel {
    let builder = Builder::new();
    let types = [formula.operand_types(), state_types(formula)].concat();
    let word = |word| builder.argument(word, Type::uniform(Scalar::I64));
    let (offsets, zero) = (formula.offsets.expect("the formula has segments"), word(word::FIRST).like(0));
    let origin = Span {
        builder: &builder,
        class,
        types: &types,
        offsets,
        lanes: 1,
        is_masked: false,
        at: [zero; 3],
        prefetches: None,
    };
    let offset = |segment| Span { at: [segment, zero, zero], ..origin }.read(offsets).first.convert(Scalar::I64);
    builder.count(word(word::FIRST), word(word::END), 1, |number| {
        let task = Task::new(formula, class.phase, CHUNK_BITS, number, [word::SIZE, word::LENGTH].map(word), offset);
        let run = || {
            class.spans.iter().fold(zero, |first, &(lanes, is_masked)| {
                let end = word(word::COLUMNS) - if is_masked { 0 } else { i64::from(lanes) - 1 };
                builder.count(first, end, lanes.into(), |column| {
                    if formula.is_listed && class.phase == Phase::Whole {
                        let at = [(number + ROWS_AHEAD).min(word(word::SIZE) - 1), column, zero];
                        Span { lanes, is_masked, at, prefetches: Some(Asked::Rest), ..origin }.ask_for_listed();
                    }
                    task.with_work().run(formula, &Span { lanes, is_masked, at: [zero, column, zero], ..origin });
                })
            });
        };
        match task.slack {
            Some(slack) => builder.when(slack.ge(0), run),
            None => run(),
        }
    });
    builder.finish(&formula.name(), 1)
}

/// What a span asks for, in the place of reading.
#[derive(Clone, Copy, PartialEq)]
enum Asked {
    /// Single integers. They may be needed to find rows, so they are asked for first.
    Indices,
    Rest,
}

/// Neighbouring columns.
#[derive(Clone, Copy)]
struct Span<'a, 'b> {
    builder: &'b Builder,
    class: &'a Class,
    types: &'a [DType],
    /// The operand that holds the segments' offsets.
    offsets: usize,
    lanes: u16,
    is_masked: bool,
    /// The segment, the first column, and the place in the order.
    at: [Val<'b>; 3],
    prefetches: Option<Asked>,
}

impl<'b> Span<'_, 'b> {
    fn word(&self, word: usize) -> Val<'b> {
        self.builder.argument(word, Type::uniform(Scalar::I64))
    }

    /// The number of the segment at a place in the list, which follows the offsets.
    fn listed(&self, place: Val<'b>) -> Val<'b> {
        let (offsets, index) = (self.word(word::address(self.offsets)), self.word(word::SIZE) + 1 + place);
        let access = Access { pattern: Pattern::Broadcast, ..Access::consecutive(cell(DType::Int32), offsets, index) };
        self.builder.load(access, 1).convert(Scalar::I64)
    }

    fn ask_for_listed(&self) {
        for (operand, reach) in self.class.operands.iter().enumerate() {
            if reach.is_looked_up && reach.follows_segments && !reach.is_counter {
                self.load(self.types[operand], self.place(operand), true);
            }
        }
    }

    fn load(&self, dtype: DType, access: Access<Val<'b>>, is_scattered: bool) -> Stored<'b> {
        let is_row = access.pattern == Pattern::Consecutive;
        let kind = if !is_row && dtype.kind() == Kind::Integer { Asked::Indices } else { Asked::Rest };
        if self.prefetches == Some(kind) && access.pattern != Pattern::Offsets && (is_scattered || is_row) {
            let access = if dtype.kind() == Kind::Complex { doubled(access) } else { access };
            let (columns, size) = (self.class.most_columns.map_or(self.lanes, u16::from), access.cell.size());
            let bytes = if is_row { usize::from(columns) * dtype.size() } else { size };
            // A scattered row may reach into one more line than it fills.
            let last = (is_scattered && bytes > size).then_some(bytes - size);
            for line in (0..bytes).step_by(LINE).chain(last) {
                let index = if line == 0 { access.index } else { access.index + (line / size) as i64 };
                self.builder.prefetch(Access { index, mask: None, ..access });
            }
        }
        Stored::load(dtype, access, self.lanes)
    }
}

impl<'b> Columns<'b> for Span<'_, 'b> {
    fn at(&self, segment: Val<'b>, place: Val<'b>, _: Option<Val<'b>>) -> Box<dyn Lanes<'b> + '_> {
        Box::new(Self { at: [segment, self.at[1], place], ..*self })
    }

    fn ahead(&self, segment: Val<'b>, place: Val<'b>) -> Vec<Box<dyn Lanes<'b> + '_>> {
        let distance = (LINES_AHEAD * 16 / i64::from(self.lanes)).clamp(8, 32);
        let ahead = |(asked, distance): (Asked, i64)| {
            let place = (place + distance).min(self.word(word::LENGTH) - 1);
            Box::new(Self { at: [segment, self.at[1], place], prefetches: Some(asked), ..*self }) as Box<dyn Lanes<'b>>
        };
        [(Asked::Indices, distance + INDICES_AHEAD), (Asked::Rest, distance)].map(ahead).into()
    }
}

impl<'b> Lanes<'b> for Span<'_, 'b> {
    fn builder(&self) -> &'b Builder {
        self.builder
    }

    fn count(&self) -> u16 {
        self.lanes
    }

    fn place(&self, operand: usize) -> Access<Val<'b>> {
        let (reach, [segment, column, place]) = (self.class.operands[operand], self.at);
        let [address, pitch, step, stride] = [0, 1, 2, 3].map(|part| self.word(word::address(operand) + part));
        let base = match reach.follows_segments {
            true if reach.is_looked_up => address + self.listed(segment) * pitch,
            true => address + segment * pitch,
            false => address,
        };
        if reach.is_dense_in_order && reach.across == Across::Repeated && !reach.is_counter {
            return Access {
                pattern: Pattern::Broadcast,
                ..Access::consecutive(cell(self.types[operand]), base, place)
            };
        }
        let base = if reach.follows_order { base + place * stride } else { base };
        let direct = Access { mask: self.live(), ..Access::consecutive(cell(self.types[operand]), base, column) };
        match reach.across {
            Across::Repeated => Access { pattern: Pattern::Broadcast, index: column.like(0), mask: None, ..direct },
            Across::Direct if !reach.is_counter => direct,
            _ => {
                let index = self.builder.iota(self.lanes).convert(Scalar::I64) * step;
                Access { pattern: Pattern::Offsets, base: base + column * step, index, ..direct }
            }
        }
    }

    fn read(&self, read: usize) -> Stored<'b> {
        let (access, dtype) = (self.place(read), self.types[read]);
        if self.class.operands[read].is_counter {
            return (access.index + access.base).splat(self.lanes).convert(access.cell.scalar()).into();
        }
        self.load(dtype, access, false)
    }

    fn fetch(&self, read: usize, dtype: DType, bytes: Val<'b>) -> Stored<'b> {
        self.load(dtype, shifted(self.place(read), dtype, bytes), true)
    }

    fn announce(&self, operand: usize, bytes: Val<'b>) {
        if bytes.lanes() == 1 {
            self.load(self.types[operand], shifted(self.place(operand), self.types[operand], bytes), true);
        }
    }

    fn write(&self, operand: usize, value: Stored<'b>) {
        value.store(self.place(operand));
    }

    fn scalar(&self, scalar: usize, ty: Type) -> Val<'b> {
        self.builder.argument(word::scalar(self.types.len(), scalar), ty)
    }

    /// Columns never mix, so only accesses need the mask.
    fn live(&self) -> Option<Val<'b>> {
        let left = (self.word(word::COLUMNS) - self.at[1]).convert(Scalar::I32);
        let left = self.class.most_columns.map_or(left, |most| left.min(i64::from(most)));
        self.is_masked.then(|| self.builder.iota(self.lanes).lt(left))
    }
}
