//! The schedules for GPUs.
//!
//! [`Launch::new`] sorts a domain into a [`Class`]; [`kernel`] writes the code of a class, with the list of
//! [`Word`]s that it takes; [`Launch::word`] gives their values.

mod class;
mod flat;
mod indexing;
mod tiled;

use fuselane_graph::Formula;
use fuselane_ir::{Builder, Kernel};

pub use class::{Class, GROUP_SIZE, Launch, Word};

/// The kernel that applies `formula` to any domain of `class`, and the meaning of its argument words.
pub fn kernel(formula: &Formula, class: &Class) -> (Kernel, Vec<Word>) {
    let builder = Builder::new();
    let indexer = indexing::Indexer::new(&builder, formula, class);
    match class.tile_side {
        Some(side) => tiled::build(&indexer, side.into()),
        None => flat::build(&indexer),
    }
    let words = indexer.into_words();
    (builder.finish(&formula.name(), GROUP_SIZE), words)
}
