//! An element in memory and in registers.

use fuselane_graph::{DType, Kind};
use fuselane_ir::{Access, Cell, Half, Pattern, Scalar, Val};

use crate::operations::from_bool;

/// How an element of `dtype`, or each part of a complex one, lies in memory.
pub fn cell(dtype: DType) -> Cell {
    match (dtype.part().size(), dtype.is_inexact()) {
        (1, _) => Cell::U8,
        (2, _) => Cell::U16,
        (4, false) => Cell::I32,
        (4, true) => Cell::F32,
        (_, false) => Cell::I64,
        (_, true) => Cell::F64,
    }
}

/// The type in which `dtype`, or each part of it, is computed.
pub fn working_type(dtype: DType) -> Scalar {
    if dtype == DType::Bool { Scalar::Bool } else { cell(dtype.computed()).scalar() }
}

pub fn half(dtype: DType) -> Option<Half> {
    match dtype.part() {
        DType::Float16 => Some(Half::F16),
        DType::BFloat16 => Some(Half::BF16),
        _ => None,
    }
}

/// The cells of an element: two for a complex one.
#[derive(Clone, Copy)]
pub struct Stored<'b> {
    pub first: Val<'b>,
    pub second: Option<Val<'b>>,
}

impl<'b> From<Val<'b>> for Stored<'b> {
    fn from(first: Val<'b>) -> Self {
        Self { first, second: None }
    }
}

/// An access to twice as many lanes, for both cells of neighbouring elements.
pub fn doubled(access: Access<Val<'_>>) -> Access<Val<'_>> {
    fn twice(mask: Val<'_>) -> Val<'_> {
        let flags = from_bool(mask, Scalar::I32);
        if mask.lanes() == 1 { mask } else { flags.interleave(flags).ne(0) }
    }
    Access { index: access.index + access.index, mask: access.mask.map(twice), ..access }
}

/// An access to elements of `dtype` that lie further on by `bytes`, which is uniform or has all the lanes.
pub fn shifted<'b>(access: Access<Val<'b>>, dtype: DType, bytes: Val<'b>) -> Access<Val<'b>> {
    if bytes.lanes() == 1 {
        return Access { base: access.base + bytes, ..access };
    }
    let (index, size) = (access.index.convert(Scalar::I64), dtype.size() as i64);
    let own = match access.pattern {
        Pattern::Offsets => return Access { index: index + bytes, ..access },
        Pattern::Consecutive | Pattern::Aligned => {
            bytes.builder().iota(bytes.lanes()).convert(Scalar::I64) * size + index * size
        }
        Pattern::Broadcast | Pattern::Indexed => index * size,
        Pattern::Records(_) => unreachable!("what an index moves is no field of a record"),
    };
    Access { pattern: Pattern::Offsets, index: bytes + own, ..access }
}

impl<'b> Stored<'b> {
    pub fn map(self, function: impl Fn(Val<'b>) -> Val<'b>) -> Self {
        Self { first: function(self.first), second: self.second.map(function) }
    }

    /// The accesses to the two cells, unless one access can take both.
    fn apart(access: Access<Val<'b>>) -> Option<[Access<Val<'b>>; 2]> {
        if access.pattern == Pattern::Offsets {
            return Some([access, Access { base: access.base + access.cell.size() as i64, ..access }]);
        }
        let first = Access { index: access.index + access.index, ..access };
        matches!(access.pattern, Pattern::Broadcast | Pattern::Indexed)
            .then(|| [first, Access { index: first.index + 1, ..first }])
    }

    /// Reads elements of `dtype`. The access counts whole elements, and names [`cell`].
    pub fn load(dtype: DType, access: Access<Val<'b>>, lanes: u16) -> Self {
        let builder = access.base.builder();
        if access.pattern == Pattern::Broadcast && matches!(access.cell, Cell::I32 | Cell::I64) {
            // It may be an index, from which addresses are computed.
            return builder.load(access, 1).splat(lanes).into();
        } else if dtype.kind() != Kind::Complex {
            return builder.load(access, lanes).into();
        }
        let [first, second] = match Self::apart(access) {
            Some(accesses) => accesses.map(|access| builder.load(access, lanes)),
            None => {
                let both = builder.load(doubled(access), 2 * lanes);
                [both.alternate(0), both.alternate(1)]
            }
        };
        Self { first, second: Some(second) }
    }

    pub fn store(self, access: Access<Val<'b>>) {
        let builder = access.base.builder();
        match self.second.map(|second| (second, Self::apart(access))) {
            None => builder.store(access, self.first),
            Some((second, None)) => builder.store(doubled(access), self.first.interleave(second)),
            Some((second, Some([one, other]))) => {
                builder.store(one, self.first);
                builder.store(other, second);
            }
        }
    }
}

/// A value in its working type. It may be *inexact*: a half float with the precision that it has gathered in
/// float32, or a narrow integer that has left its range.
#[derive(Clone, Copy)]
pub struct Element<'b> {
    pub dtype: DType,
    /// Of a complex number, the real part.
    pub value: Val<'b>,
    imaginary: Option<Val<'b>>,
    /// Its form in memory, where that is known already.
    stored: Option<Stored<'b>>,
}

impl<'b> Element<'b> {
    pub fn new(dtype: DType, value: Val<'b>) -> Self {
        Self::from_parts(dtype, [value; 2])
    }

    /// A real type ignores the second part.
    pub fn from_parts(dtype: DType, [value, imaginary]: [Val<'b>; 2]) -> Self {
        Self { dtype, value, imaginary: (dtype.kind() == Kind::Complex).then_some(imaginary), stored: None }
    }

    /// The real and imaginary part, or a real number twice.
    pub fn parts(self) -> [Val<'b>; 2] {
        [self.value, self.imaginary.unwrap_or(self.value)]
    }

    pub fn from_stored(dtype: DType, stored: Stored<'b>) -> Self {
        let Stored { first, second } = stored.map(|part| match half(dtype) {
            Some(half) => part.widen(half),
            None if dtype == DType::Bool => part.ne(0),
            None => part,
        });
        // Any byte but 0 is true, and is stored again as 1.
        Self { dtype, value: first, imaginary: second, stored: (dtype != DType::Bool).then_some(stored) }
    }

    pub fn to_stored(self) -> Stored<'b> {
        let encode = |part: Val<'b>| match half(self.dtype) {
            Some(half) => part.narrow(half),
            None if self.dtype == DType::Bool => from_bool(part, Scalar::I32),
            None => part,
        };
        self.stored.unwrap_or_else(|| Stored { first: self.value, second: self.imaginary }.map(encode))
    }

    /// The value that a store and a load would leave.
    pub fn exact(self) -> Self {
        let spare = 32 - 8 * self.dtype.size() as i64;
        match self.dtype.kind() {
            Kind::Integer if spare > 0 && !self.dtype.is_unsigned() => {
                Self { value: (self.value << spare).shr_signed(spare), ..self }
            }
            Kind::Integer if spare > 0 && self.stored.is_none() => {
                Self::from_stored(self.dtype, (self.value & (0xffff_ffff >> spare)).into())
            }
            _ if half(self.dtype).is_some() => Self::from_stored(self.dtype, self.to_stored()),
            _ => self,
        }
    }

    /// The bits of a half float, if they are known without rounding it.
    pub fn half_bits(self) -> Option<Val<'b>> {
        half(self.dtype).and(self.stored).map(|stored| stored.first)
    }

    /// With these bits as its form in memory.
    pub fn stored_as(self, bits: Option<Val<'b>>) -> Self {
        Self { stored: bits.map(Stored::from), ..self }
    }

    /// See [`Val::splat`].
    pub fn splat(self, lanes: u16) -> Self {
        Self::from_parts(self.dtype, self.parts().map(|part| part.splat(lanes)))
    }

    pub fn select(mask: Val<'b>, on_true: Self, on_false: Self) -> Self {
        if on_true.dtype == DType::Bool {
            return Self::new(DType::Bool, (mask & on_true.value) | (!mask & on_false.value));
        }
        let (a, b) = (on_true.parts(), on_false.parts());
        let chosen = Self::from_parts(on_true.dtype, [0, 1].map(|k| mask.select(a[k], b[k])));
        // Choosing between stored forms spares a half float its rounding.
        let stored = on_true.stored.zip(on_false.stored).map(|(a, b)| Stored {
            first: mask.select(a.first, b.first),
            second: a.second.zip(b.second).map(|(a, b)| mask.select(a, b)),
        });
        Self { stored, ..chosen }
    }
}
