//! Operands that are neighbours in memory, such as the parts of a quaternion, move as one vector.

use std::ops::Range;

use fuselane_graph::Kind;
use fuselane_ir::{Access, Pattern, Val};

use super::class::Field;
use super::indexing::Position;
use crate::Domain;

/// The field of each operand that is one. `alignments` holds a power of two that divides each one's address.
pub(super) fn fields(domain: &Domain, alignments: &[usize]) -> Vec<Option<Field>> {
    let mut fields = vec![None; domain.operands.len()];
    for (leader, walk) in domain.operands.iter().enumerate() {
        let peers: Range<usize> = if leader < domain.reads { 0..domain.reads } else { domain.reads..fields.len() };
        let neighbour = |place: u8| {
            let offset = walk.offset + isize::from(place) * walk.unit();
            peers.clone().filter(|&peer| fields[peer].is_none()).find(|&peer| {
                let other = &domain.operands[peer];
                other.offset == offset && *other == crate::Walk { offset, ..walk.clone() }
            })
        };
        let record = |width: u8| {
            let bytes = usize::from(width) * walk.size();
            let is_aligned = (4..=alignments[leader].min(16)).contains(&bytes)
                && walk.strides.iter().all(|stride| stride.unsigned_abs().is_multiple_of(bytes));
            is_aligned.then(|| (0..width).map(neighbour).collect::<Option<Vec<usize>>>())?
        };
        let is_plain = !walk.is_counter() && walk.indexed.is_empty() && walk.dtype.kind() != Kind::Complex;
        let members = [8, 4, 2].into_iter().filter(|_| is_plain).find_map(record).unwrap_or_default();
        for (place, &member) in (0..).zip(&members) {
            fields[member] = Some(Field { leader, place, width: members.len() as u8 });
        }
    }
    fields
}

impl<'b> Position<'_, 'b> {
    /// An operand's field, if each lane has a record of its own.
    pub(super) fn field(&self, operand: usize, access: Access<Val<'b>>) -> Option<Field> {
        self.indexer.class.operands[operand].field.filter(|_| access.pattern == Pattern::Indexed)
    }

    fn record(&self, field: Field) -> Access<Val<'b>> {
        Access { pattern: Pattern::Records(field.width), ..self.access(field.leader) }
    }

    fn waiting(&self, operand: usize) -> Option<Val<'b>> {
        self.fields.borrow().iter().find(|&&(own, _)| own == operand).map(|&(_, value)| value)
    }

    /// The leader's entry holds the whole record.
    pub(super) fn read_field(&self, field: Field) -> Val<'b> {
        let record = self.waiting(field.leader).unwrap_or_else(|| {
            let record = self.indexer.builder.load(self.record(field), self.lanes * u16::from(field.width));
            self.fields.borrow_mut().push((field.leader, record));
            record
        });
        (0..field.width.ilog2()).fold(record, |lanes, bit| lanes.alternate(field.place >> bit & 1))
    }

    /// The record is stored with the last of its fields.
    pub(super) fn write_field(&self, operand: usize, field: Field, value: Val<'b>, mask: Option<Val<'b>>) {
        self.fields.borrow_mut().push((operand, value));
        let at = |place| {
            let mut operands = self.indexer.class.operands.iter();
            self.waiting(operands.position(|reach| reach.field == Some(Field { place, ..field }))?)
        };
        let Some(mut parts) = (0..field.width).map(at).collect::<Option<Vec<Val>>>() else { return };
        while parts.len() > 1 {
            let later = parts.split_off(parts.len() / 2);
            parts = parts.into_iter().zip(later).map(|(one, other)| one.interleave(other)).collect();
        }
        self.indexer.builder.store(Access { mask, ..self.record(field) }, parts[0]);
    }
}
