//! The schedules for vector CPUs.
//!
//! A kernel handles rows of neighbouring elements and nothing else. A [`Tiling`] cuts any domain into tiles of
//! that kind, and names the operands that must be copied to a small buffer to become so.

mod cost;
mod map;
mod reduce;
mod row;
pub mod segments;
mod tiling;

use fuselane_graph::Formula;
use fuselane_ir::{Builder, Kernel};

pub use cost::nanos;
pub use row::word;
pub use tiling::{Route, Tiling};

/// What the schedule needs to know of a processor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct VectorUnit {
    /// The 32-bit lanes of a register.
    pub lanes: u16,
    /// The number of registers.
    pub registers: usize,
}

/// The lengths up to which rows share a kernel.
pub const ROW_CLASSES: [usize; 4] = [128, 512, 16384, usize::MAX];

/// The same for a map, where the loops that a short row skips would cost more than its work.
pub const SHORT_CLASSES: [usize; 3] = [8, 16, 63];

/// What a kernel does with its tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Schedule {
    /// Computes each element.
    Map {
        /// No row is longer: the first of [`SHORT_CLASSES`] that fits several short rows, or else the largest number.
        longest: usize,
    },
    /// Reduces each row.
    Along {
        /// No row of a tile is longer: one of [`ROW_CLASSES`], or below the first a whole number of vectors.
        longest: usize,
        /// No row is shorter either, so none needs a mask.
        is_full: bool,
        /// A row's second pass prefetches a later row. Otherwise its first one prefetches what follows.
        looks_ahead: bool,
    },
    /// Reduces each column.
    Across,
    /// Reduces each column a few rows at a time, into its partial results.
    Accumulating,
}

impl Schedule {
    /// A map of rows of any length.
    pub const MAP: Self = Self::Map { longest: usize::MAX };

    /// Its kind, in a word.
    pub fn name(self) -> &'static str {
        match self {
            Self::Map { .. } => "map",
            Self::Along { .. } => "along",
            Self::Across => "across",
            Self::Accumulating => "accumulating",
        }
    }
}

/// All that a CPU kernel knows of its operands' layouts.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Class {
    /// What it does.
    pub schedule: Schedule,
    /// The route of each read. To a kernel, a staged operand is a direct one.
    pub reads: Vec<Route>,
    /// The results that are all the fields of one record, in its order.
    pub records: Vec<Vec<usize>>,
}

/// The kernel that applies `formula` to a tile. Its arguments are those of [`word`].
pub fn kernel(formula: &Formula, class: &Class, unit: VectorUnit) -> Kernel {
    let builder = Builder::new();
    let tile = row::Tile::new(&builder, formula, class);
    match class.schedule {
        Schedule::Map { longest } => map::build(&tile, unit, longest),
        Schedule::Along { longest, is_full, looks_ahead } => reduce::along(&tile, unit, longest, is_full, looks_ahead),
        Schedule::Across | Schedule::Accumulating => reduce::across(&tile, unit),
    }
    builder.finish(&formula.name(), 1)
}
