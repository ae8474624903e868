//! Gathers and masked accesses to narrow cells, for an instruction set that lacks them.

use crate::{Access, Cell, Compare, Features, Op, Pattern, Scalar, Space, Type, Val};

pub fn needs_lane_loop<V>(features: Features, access: Access<V>, lanes: u16) -> bool {
    !features.narrow_masks && lanes > 1 && access.mask.is_some() && access.cell.size() < 4
}

/// Puts the lanes of `value` in scratch memory, where they can be reached one by one.
fn stage<'b>(cell: Cell, value: Val<'b>) -> Access<Val<'b>> {
    let base = value.builder.reserve_shared(cell.size() * usize::from(value.lanes()));
    let access = Access { space: Space::Shared, ..Access::consecutive(cell, base, base.like(0)) };
    value.builder.store(access, value);
    access
}

/// Runs `body` with the number and the element of each lane that the access's mask lets through.
fn each_active_lane<'b>(access: Access<Val<'b>>, lanes: u16, body: impl FnOnce(Val<'b>, Access<Val<'b>>)) {
    let Access { base, index, mask, pattern, .. } = access;
    let (builder, one) = (base.builder, base.number(1, Scalar::I32).splat(lanes));
    let flags = stage(Cell::I32, mask.map_or(one, |mask| mask.select(one, 0)));
    let offsets = (pattern == Pattern::Offsets).then(|| stage(Cell::I64, index));
    builder.count(base.like(0), base.like(i64::from(lanes)), 1, |lane| {
        let of_lane = |staged: Access<Val<'b>>| builder.load(Access { index: lane, ..staged }, 1);
        let element = match offsets {
            Some(offsets) => Access { index: of_lane(offsets), mask: None, ..access },
            None => Access { pattern: Pattern::Consecutive, index: index + lane, mask: None, ..access },
        };
        builder.when(of_lane(flags).ne(0), || body(lane, element));
    });
}

pub fn needs_gather<V>(features: Features, access: Access<V>, lanes: u16) -> bool {
    !features.gathers && lanes > 1 && access.pattern == Pattern::Offsets
}

/// Single lanes move through general registers.
fn as_integer(cell: Cell) -> Cell {
    if cell.scalar().is_float() { Cell::of(cell.scalar().integer()) } else { cell }
}

/// Lane by lane, which is as fast as the processor's own instruction and takes cells of any size. Lanes that the mask
/// leaves out read at the base, so that must be an element.
pub fn gather<'b>(access: Access<Val<'b>>, lanes: u16) -> Val<'b> {
    let (builder, cell) = (access.base.builder, as_integer(access.cell));
    let masked = |value: Val<'b>| access.mask.map_or(value, |mask| mask.select(value, 0));
    let offsets = stage(Cell::I64, masked(access.index));
    let whole = Cell::of(cell.scalar());
    let values = Access { cell: whole, base: builder.reserve_shared(whole.size() * usize::from(lanes)), ..offsets };
    for lane in (0..i64::from(lanes)).map(|lane| access.base.like(lane)) {
        let index = builder.load(Access { index: lane, ..offsets }, 1);
        builder.store(Access { index: lane, ..values }, builder.load(Access { cell, index, mask: None, ..access }, 1));
    }
    masked(builder.load(values, lanes)).bitcast(access.cell.scalar())
}

/// How many lanes a mask of consecutive cells lets through, if they are the first ones.
fn leading_count<'b>(access: Access<Val<'b>>, lanes: u16) -> Option<Val<'b>> {
    let builder = access.base.builder;
    let Op::Compare(Compare::Lt, lane, count) = builder.definition(access.mask?.value)? else { return None };
    let (Op::Iota, Op::Splat(count)) = (builder.definition(lane)?, builder.definition(count)?) else { return None };
    let count = builder.val(count).convert(Scalar::I64).min(i64::from(lanes));
    (access.pattern == Pattern::Consecutive && access.space == Space::Global).then_some(count)
}

/// Copies `count` cells in the widest words that they fill. The last word may overlap the one before.
fn copy_cells<'b>(target: Access<Val<'b>>, source: Access<Val<'b>>, count: Val<'b>) {
    let (builder, size) = (count.builder, source.cell.size() as i64);
    let bytes = count * size;
    let copy = |cell: Cell, offset: Val<'b>| {
        let [target, source] = [target, source].map(|access| Access {
            cell,
            index: access.index * size + offset,
            pattern: Pattern::Offsets,
            mask: None,
            ..access
        });
        builder.store(target, builder.load(source, 1));
    };
    let words = [Cell::I64, Cell::I32, Cell::U16, Cell::U8].into_iter().filter(|cell| cell.size() as i64 >= size);
    for (cell, width) in words.map(|cell| (cell, cell.size() as i64)) {
        let rest = if cell == Cell::I64 { bytes } else { bytes & (bytes - 2 * width).sign_mask() };
        builder.when(rest.ge(width), || {
            builder.count(bytes.like(0), bytes - width, width, |offset| copy(cell, offset));
            copy(cell, bytes - width);
        });
    }
}

pub fn load_lanes<'b>(access: Access<Val<'b>>, lanes: u16) -> Val<'b> {
    let builder = access.base.builder;
    let zeros = builder.constant(0, Type { scalar: Scalar::I32, lanes });
    let Some(count) = leading_count(access, lanes) else {
        let staged = stage(access.cell, zeros);
        each_active_lane(access, lanes, |lane, element| {
            builder.store(Access { index: lane, ..staged }, builder.load(element, 1));
        });
        return builder.load(staged, lanes);
    };
    let whole = builder.region(count.eq(i64::from(lanes)), false, &[zeros], |_| {
        (None, vec![builder.load(Access { mask: None, ..access }, lanes)])
    });
    let is_partial = (count & (count - i64::from(lanes)).sign_mask()).gt(0);
    builder.region(is_partial, false, &whole, |_| (None, vec![load_leading(access, lanes, count)]))[0]
}

/// The first `count` cells, one or more: those that fill whole words, then the last few one by one. A load from scratch
/// memory would wait until all the stores to it are done.
fn load_leading<'b>(access: Access<Val<'b>>, lanes: u16, count: Val<'b>) -> Val<'b> {
    let (builder, bits) = (count.builder, 8 * access.cell.size() as i64);
    let (lane, cells_per_word) = (builder.iota(lanes), 32 / bits);
    let mask = Some(lane.lt(count.shr_signed(i64::from(cells_per_word.ilog2())).convert(Scalar::I32)));
    let base = access.base + access.index * (bits / 8);
    let words = builder.load(Access { mask, ..Access::consecutive(Cell::I32, base, base.like(0)) }, lanes);
    let fields: Vec<_> = (0..cells_per_word).map(|field| (words >> (field * bits)) & ((1 << bits) - 1)).collect();
    (1..cells_per_word).fold(Val::in_turn(&fields).extract(0, lanes), |cells, back| {
        let place = (count - back).max(0);
        let last = Access { pattern: Pattern::Broadcast, index: access.index + place, mask: None, ..access };
        lane.eq(place.convert(Scalar::I32)).select(builder.load(last, lanes), cells)
    })
}

/// Writes the store in simpler operations and returns true, if `features` lacks it.
pub fn store<'b>(features: Features, access: Access<Val<'b>>, value: Val<'b>) -> bool {
    let is_lacking = needs_lane_loop(features, access, value.lanes()) || needs_gather(features, access, value.lanes());
    if is_lacking {
        let builder = value.builder;
        let (access, value) = (Access { cell: as_integer(access.cell), ..access }, value.bits());
        let staged = stage(access.cell, value);
        match leading_count(access, value.lanes()) {
            Some(count) => copy_cells(access, staged, count),
            None => each_active_lane(access, value.lanes(), |lane, element| {
                builder.store(element, builder.load(Access { index: lane, ..staged }, 1));
            }),
        }
    }
    is_lacking
}
