//! Operands that are neighbours in memory, such as the parts of a quaternion, move as one vector.

use std::ops::Range;

use fuselane_graph::Kind;
use fuselane_ir::{Access, Pattern, Val};

use super::class::Field;
use super::indexing::Position;
use crate::Domain;

/// Records of this width are aligned only as a whole run: a thread's neighbouring ones make three vectors.
pub(super) const TRIPLE: u8 = 3;

/// The field of each operand that is one. `alignments` holds a power of two that divides each one's address, and `run`
/// the lanes of a thread, if they can be neighbours in a row.
pub(super) fn fields(domain: &Domain, alignments: &[usize], run: Option<usize>) -> Vec<Option<Field>> {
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
            let (bytes, strides) = match (width, &walk.strides[..]) {
                (TRIPLE, [outer @ .., step]) if *step == 3 * walk.unit() => ((run? * walk.size()).min(16), outer),
                (TRIPLE, _) => return None,
                (_, all) => (usize::from(width) * walk.size(), all),
            };
            let is_aligned = (4..=alignments[leader].min(16)).contains(&bytes)
                && strides.iter().all(|stride| stride.unsigned_abs().is_multiple_of(bytes));
            is_aligned.then(|| (0..width).map(neighbour).collect::<Option<Vec<usize>>>())?
        };
        let is_plain = !walk.is_counter() && walk.indexed.is_empty() && walk.dtype.kind() != Kind::Complex;
        let members = [8, 4, TRIPLE, 2].into_iter().filter(|_| is_plain).find_map(record).unwrap_or_default();
        for (place, &member) in (0..).zip(&members) {
            fields[member] = Some(Field { leader, place, width: members.len() as u8 });
        }
    }
    fields
}

impl<'b> Position<'_, 'b> {
    /// An operand's field, if these lanes can move its records.
    pub(super) fn field(&self, operand: usize, access: Access<Val<'b>>) -> Option<Field> {
        let is_run = self.run.is_some() && self.spacing == 1;
        let suits = |field: &Field| access.pattern == Pattern::Indexed && (field.width != TRIPLE || is_run);
        self.indexer.class.operands[operand].field.filter(suits)
    }

    /// The accesses that move all lanes' records one after another, each with its lanes.
    fn transfers(&self, field: Field) -> Vec<(Access<Val<'b>>, u16)> {
        let (access, width) = (self.access(field.leader), u16::from(field.width));
        if field.width != TRIPLE {
            return vec![(Access { pattern: Pattern::Records(field.width), ..access }, self.lanes * width)];
        }
        let index = |vector: u16| access.index.extract(0, 1) + i64::from(vector * self.lanes);
        (0..width)
            .map(|vector| (Access { pattern: Pattern::Aligned, index: index(vector), ..access }, self.lanes))
            .collect()
    }

    fn members(&self, field: Field) -> impl Iterator<Item = usize> {
        let operands = &self.indexer.class.operands;
        (0..field.width)
            .filter_map(move |place| operands.iter().position(|reach| reach.field == Some(Field { place, ..field })))
    }

    pub(super) fn read_field(&self, read: usize, field: Field) -> Val<'b> {
        let mut fields = self.fields.borrow_mut();
        if !fields.contains_key(&read) {
            let load = |(access, lanes)| apart(self.indexer.builder.load(access, lanes));
            let cells: Vec<Val> = self.transfers(field).into_iter().flat_map(load).collect();
            for (place, member) in self.members(field).enumerate() {
                fields.insert(
                    member,
                    Val::in_turn(&cells[place..].iter().copied().step_by(field.width.into()).collect::<Vec<_>>()),
                );
            }
        }
        fields[&read]
    }

    /// The records are stored with the last of their fields.
    pub(super) fn write_field(&self, operand: usize, field: Field, value: Val<'b>, mask: Option<Val<'b>>) {
        let mut fields = self.fields.borrow_mut();
        fields.insert(operand, value);
        let values: Option<Vec<Val>> = self.members(field).map(|member| fields.get(&member).copied()).collect();
        let Some(values) = values else { return };
        let mut cells = (0..self.lanes).flat_map(|lane| values.iter().map(move |value| value.extract(lane, 1)));
        for (access, lanes) in self.transfers(field) {
            self.indexer
                .builder
                .store(Access { mask, ..access }, Val::in_turn(&cells.by_ref().take(lanes.into()).collect::<Vec<_>>()));
        }
    }
}

/// Lanes are registers on a GPU, so rearranging them costs nothing.
fn apart(value: Val<'_>) -> impl Iterator<Item = Val<'_>> {
    (0..value.lanes()).map(move |lane| value.extract(lane, 1))
}
