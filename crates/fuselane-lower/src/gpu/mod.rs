//! The schedules for GPUs.
//!
//! [`Launch::new`] sorts a stage into a [`Class`]; [`kernel`] writes the code of one or more classes, with the list of
//! [`Word`]s that it takes; [`Launch::word`] gives their values.

mod class;
mod flat;
mod indexing;
mod launch;
mod reduce;
mod segments;
pub mod sorting;
mod tiled;

use std::cell::RefCell;

use fuselane_graph::Formula;
use fuselane_ir::{Builder, Kernel, Scalar, Type};

use class::Schedule;
pub use class::{Class, Word};
pub use launch::{Launch, chunking};
pub use segments::chunk_bits;

/// The kernel that applies each formula to any domain of its class, and for each argument word its piece and meaning.
/// The pieces take the groups in turn. They must have one group size.
pub fn kernel(pieces: &[(Formula, Class)]) -> (Kernel, Vec<(usize, Word)>) {
    let (builder, words) = (Builder::new(), RefCell::default());
    for (piece, (formula, class)) in pieces.iter().enumerate() {
        let mut indexer = indexing::Indexer {
            builder: &builder,
            class,
            formula,
            types: [formula.operand_types(), crate::segments::state_types(formula)].concat(),
            group: builder.group(),
            piece,
            words: &words,
        };
        let word = |word| indexer.argument(word, Type::uniform(Scalar::I32));
        let is_own = (pieces.len() > 1).then(|| (builder.group() - word(Word::FirstGroup), word(Word::Groups)));
        indexer.group = is_own.map_or(indexer.group, |(group, _)| group);
        let build = || match class.schedule {
            Schedule::Flat { is_by_rows } => flat::build(&indexer, is_by_rows),
            Schedule::Tiled(side) => tiled::build(&indexer, side.into()),
            Schedule::Rows(rows) => reduce::build(&indexer, rows),
            Schedule::Segments(teams) => segments::build(&indexer, teams),
        };
        match is_own {
            Some((group, groups)) => builder.when(group.ge(0) & group.lt(groups), build),
            None => build(),
        }
    }
    let (formula, class) = &pieces[0];
    (builder.finish(&formula.name(), class.group_size()), words.take())
}
