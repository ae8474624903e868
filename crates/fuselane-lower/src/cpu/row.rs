//! From a row and a column of a tile to its operands' elements: what the CPU schedules share.

use std::cell::RefCell;

use fuselane_graph::{DType, Formula, Step};
use fuselane_ir::{Access, Builder, Cell, Pattern, Scalar, Space, Type, Val};

use super::{Class, Route, VectorUnit, cost};
use crate::element::{Element, Stored, cell};
use crate::evaluate::{Evaluation, Lanes};
use crate::reduction::{costly_steps, has_few_steps};

pub const LINE: usize = 64;
/// A row that an index names is asked for this many rows before it is needed.
pub const ROWS_AHEAD: i64 = 8;
/// The processor finds the rest of a longer row by itself.
const GATHERED_BYTES: usize = 256;
const LONGEST_BURST: usize = 4 * LINE;
const MOST_STACK: usize = 64 << 10;

/// The places of a CPU kernel's argument words.
pub mod word {
    /// The number of rows.
    pub const ROWS: usize = 0;
    /// The number of elements in a row.
    pub const COLUMNS: usize = 1;

    /// The address of an operand's first element; for a counter, its value.
    pub const fn address(operand: usize) -> usize {
        2 + 3 * operand
    }

    /// From one of its rows to the next.
    pub const fn pitch(operand: usize) -> usize {
        address(operand) + 1
    }

    /// The bytes from an element to one that should be on its way from memory by then; for a counter, its step.
    pub const fn lead(operand: usize) -> usize {
        address(operand) + 2
    }

    /// A scalar, in a kernel with this many operands.
    pub const fn scalar(operands: usize, scalar: usize) -> usize {
        address(operands) + scalar
    }
}

pub struct Tile<'b> {
    pub builder: &'b Builder,
    pub formula: &'b Formula,
    pub class: &'b Class,
    pub types: Vec<DType>,
    pub rows: Val<'b>,
    pub columns: Val<'b>,
}

impl<'b> Tile<'b> {
    pub fn new(builder: &'b Builder, formula: &'b Formula, class: &'b Class) -> Self {
        let [rows, columns] =
            [word::ROWS, word::COLUMNS].map(|word| builder.argument(word, Type::uniform(Scalar::I64)));
        Self { builder, formula, class, types: formula.operand_types(), rows, columns }
    }

    fn integer(&self, word: usize) -> Val<'b> {
        self.builder.argument(word, Type::uniform(Scalar::I64))
    }

    fn route(&self, operand: usize) -> Route {
        self.class.reads.get(operand).copied().unwrap_or(Route::Direct)
    }

    fn record(&self, operand: usize) -> Option<&'b [usize]> {
        self.class.records.iter().map(|record| &record[..]).find(|record| record.contains(&operand))
    }

    /// How many registers' worth of lanes the main loop takes at once.
    pub fn unrolling(&self, unit: VectorUnit) -> u16 {
        // Elements that lie far apart pass through several registers each, and gathered ones take many masks too.
        let most = |(read, route): (usize, &Route)| match route {
            Route::Repeated if self.formula.fetches(read) => 1,
            Route::Spaced(3..) => 2,
            _ => u16::MAX,
        };
        let limits = self.class.reads.iter().enumerate().map(most).chain(self.class.records.iter().map(|_| 2));
        // A short formula waits only for memory, which long bursts from one array slow down.
        let is_short = has_few_steps(self.formula) && costly_steps(self.formula) == 0;
        let widest = self.types.iter().map(|dtype| dtype.size()).max().filter(|_| is_short).unwrap_or(1);
        let burst = (LONGEST_BURST / widest / usize::from(unit.lanes)).max(1) as u16;
        limits.fold(cost::unrolling(self.formula, unit).min(burst), u16::min)
    }

    /// A row, for `lanes` columns at a time. It reads the operands that are the same all along it.
    pub fn row(&self, row: Val<'b>, lanes: u16) -> Row<'_, 'b> {
        let start = |operand| row * self.integer(word::pitch(operand)) + self.integer(word::address(operand));
        let mut row = Row {
            tile: self,
            number: row,
            starts: (0..self.types.len()).map(start).collect(),
            lanes,
            repeated: Vec::new(),
            shelf: None,
            fields: RefCell::new(vec![None; self.types.len()]),
        };
        let load = |read: usize| {
            Stored::load(
                self.types[read],
                Access { pattern: Pattern::Broadcast, ..row.at(read, self.rows.like(0)) },
                lanes,
            )
        };
        row.repeated =
            (0..self.class.reads.len()).map(|read| (self.route(read) == Route::Repeated).then(|| load(read))).collect();
        row
    }

    /// Asks for the start of the rows that indices name for a later row than this one.
    pub fn prefetch_gathered(&self, number: Val<'b>, lanes: u16, longest: usize) {
        let is_early = |offset: u32| !self.formula.reduces() || self.formula.timings()[offset as usize].passes == 0;
        let fetch = |(step, _): &(Step, DType)| match *step {
            Step::Fetch(read, offset) if self.route(read) == Route::Direct && is_early(offset) => Some((read, offset)),
            _ => None,
        };
        let fetches: Vec<_> = self.formula.steps.iter().filter_map(fetch).collect();
        if fetches.is_empty() {
            return;
        }
        let (row, zero) = (self.row((number + ROWS_AHEAD).min(self.rows - 1), lanes), number.like(0));
        let span = row.span(zero, true);
        let mut evaluation = Evaluation::new(self.formula, &span, |_| None);
        for (read, offset) in fetches {
            evaluation.compute([offset]);
            let (bytes, last) = (evaluation.offset(offset), self.columns * self.types[read].size() as i64 - 1);
            let reach = longest.saturating_mul(self.types[read].size()).saturating_add(LINE).min(GATHERED_BYTES);
            for line in (0..reach as i64).step_by(LINE).filter(|_| bytes.lanes() == 1) {
                self.builder.prefetch(Access::consecutive(Cell::U8, row.starts[read] + bytes, last.min(line)));
            }
        }
    }

    /// The gap after a spaced operand's last element is not its own.
    pub fn has_gaps(&self) -> bool {
        self.class.reads.iter().any(|route| matches!(route, Route::Spaced(_)))
    }

    /// Where spans of `lanes` columns must start before, to need no mask.
    pub fn whole_end(&self, lanes: u16) -> Val<'b> {
        self.columns - (i64::from(lanes) - 1 + i64::from(self.has_gaps()))
    }

    /// Runs `body` for spans of `wide` columns, then of `narrow` ones, then of those with a mask. It gets the lanes and
    /// whether they are masked, and gives the work for a first column.
    pub fn each_span<F: FnOnce(Val<'b>)>(&self, wide: u16, narrow: u16, body: impl Fn(u16, bool) -> F) {
        let widths = [(wide, false), (narrow, false), (narrow, true)];
        widths.into_iter().skip(usize::from(wide == narrow)).fold(self.columns.like(0), |first, (lanes, is_masked)| {
            let end = if is_masked { self.columns } else { self.whole_end(lanes) };
            self.builder.count(first, end, lanes.into(), body(lanes, is_masked))
        });
    }
}

pub struct Row<'t, 'b> {
    tile: &'t Tile<'b>,
    number: Val<'b>,
    /// The address of each operand's first element.
    starts: Vec<Val<'b>>,
    lanes: u16,
    repeated: Vec<Option<Stored<'b>>>,
    shelf: Option<usize>,
    /// The values that wait for the rest of their record.
    fields: RefCell<Vec<Option<Val<'b>>>>,
}

impl<'b> Row<'_, 'b> {
    /// Lets a value for each of this many columns wait on the stack for a later pass.
    pub fn with_shelf(self, shelf: Option<usize>) -> Self {
        Self { shelf, ..self }
    }

    pub fn at(&self, operand: usize, column: Val<'b>) -> Access<Val<'b>> {
        Access::consecutive(cell(self.tile.types[operand]), self.starts[operand], column)
    }

    pub fn span(&self, column: Val<'b>, is_masked: bool) -> Span<'_, 'b> {
        Span { row: self, column, is_masked }
    }

    /// Asks for what follows the span at `column`, in the operands that `is_streamed` names.
    pub fn prefetch(&self, column: Val<'b>, is_streamed: impl Fn(usize) -> bool) {
        let tile = self.tile;
        for operand in (0..tile.types.len()).filter(|&operand| is_streamed(operand) && !tile.formula.fetches(operand)) {
            let cells = match (tile.route(operand), tile.record(operand)) {
                (Route::Repeated | Route::Counted, _) => continue,
                (Route::Spaced(step), _) => step.into(),
                (_, Some(record)) if record[0] == operand => record.len(),
                (_, Some(_)) => continue,
                _ => tile.types[operand].size() / tile.types[operand].part().size(),
            };
            let (cell, first): (Cell, _) = (cell(tile.types[operand]), times(column, cells));
            let base = self.starts[operand] + tile.integer(word::lead(operand));
            for ahead in (0..cells as i64 * i64::from(self.lanes)).step_by(LINE / cell.size()) {
                tile.builder.prefetch(Access::consecutive(cell, base, first + ahead));
            }
        }
    }
}

fn times(count: Val<'_>, factor: usize) -> Val<'_> {
    (1..factor).fold(count, |sum, _| sum + count)
}

/// Neighbouring columns of a row.
pub struct Span<'r, 'b> {
    row: &'r Row<'r, 'b>,
    column: Val<'b>,
    is_masked: bool,
}

impl<'b> Span<'_, 'b> {
    /// The first `count` of `lanes` lanes.
    fn first(&self, count: Val<'b>, lanes: u16) -> Option<Val<'b>> {
        self.is_masked.then(|| self.builder().iota(lanes).lt(count.convert(Scalar::I32)))
    }

    /// An access to `step` cells for each column, of which the last column's `gap` are left out.
    fn spread(&self, operand: usize, step: usize, gap: usize) -> Access<Val<'b>> {
        let cells = times(self.row.tile.columns - self.column, step) - gap as i64;
        Access {
            mask: self.first(cells, step as u16 * self.row.lanes),
            ..self.row.at(operand, times(self.column, step))
        }
    }

    /// A record is stored with the last of its fields.
    fn write_field(&self, operand: usize, record: &[usize], value: Val<'b>) {
        let mut fields = self.row.fields.borrow_mut();
        fields[operand] = Some(value);
        if let Some(values) = record.iter().map(|&field| fields[field]).collect::<Option<Vec<_>>>() {
            self.builder().store(self.spread(record[0], record.len(), 0), Val::in_turn(&values));
        }
    }

    fn access(&self, operand: usize) -> Access<Val<'b>> {
        Access { mask: self.mask(), ..self.row.at(operand, self.column) }
    }
}

impl<'b> Lanes<'b> for Span<'_, 'b> {
    fn builder(&self) -> &'b Builder {
        self.row.tile.builder
    }

    fn count(&self) -> u16 {
        self.row.lanes
    }

    fn read(&self, read: usize) -> Stored<'b> {
        let (Row { tile, lanes, .. }, column) = (self.row, self.column);
        match tile.route(read) {
            Route::Counted => {
                let (step, scalar) = (tile.integer(word::lead(read)), cell(tile.types[read]).scalar());
                (tile.builder.iota(*lanes).convert(scalar) * step.convert(scalar)
                    + (column * step + self.row.starts[read]).convert(scalar))
                .into()
            }
            Route::Spaced(step) => {
                let access = self.spread(read, step.into(), usize::from(step) - 1);
                tile.builder.load(access, u16::from(step) * lanes).every(step.into()).into()
            }
            _ => self
                .row
                .repeated
                .get(read)
                .copied()
                .flatten()
                .unwrap_or_else(|| Stored::load(tile.types[read], self.access(read), *lanes)),
        }
    }

    fn write(&self, operand: usize, value: Stored<'b>) {
        let Row { tile, number, lanes, .. } = *self.row;
        if let Some(record) = tile.record(operand) {
            return self.write_field(operand, record, value.first);
        } else if !tile.formula.accumulated.contains(&operand) {
            return value.store(self.access(operand));
        }
        let [term, sum] =
            [value, self.read(operand)].map(|stored| Element::from_stored(tile.types[operand], stored).value);
        self.builder()
            .store(self.access(operand), number.convert(Scalar::I32).splat(lanes).eq(0).select(term, sum + term));
    }

    fn place(&self, operand: usize) -> Access<Val<'b>> {
        match self.row.tile.route(operand) {
            Route::Repeated => Access { pattern: Pattern::Broadcast, ..self.row.at(operand, self.column.like(0)) },
            _ => self.access(operand),
        }
    }

    fn scalar(&self, scalar: usize, ty: Type) -> Val<'b> {
        self.builder().argument(word::scalar(self.row.tile.types.len(), scalar), ty)
    }

    fn counts_up(&self, read: usize) -> bool {
        self.row.tile.route(read) == Route::Counted
    }

    fn may_pair(&self, _: usize) -> bool {
        const WIDEST_REGISTER: u16 = 16;
        self.count().is_multiple_of(2 * WIDEST_REGISTER)
    }

    fn shelf(&self, scalar: Scalar) -> Option<Access<Val<'b>>> {
        let cell = Cell::of(scalar);
        let base = self.builder().scratch(Some(self.row.shelf? * cell.size()).filter(|&bytes| bytes <= MOST_STACK)?);
        Some(Access { space: Space::Shared, ..Access::consecutive(cell, base, self.column) })
    }

    fn mask(&self) -> Option<Val<'b>> {
        self.first(self.row.tile.columns - self.column, self.count())
    }
}
