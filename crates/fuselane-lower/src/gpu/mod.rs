//! The schedules for GPUs.
//!
//! [`Launch::new`] sorts a stage into a [`Class`]; [`kernel`] writes the code of one or more classes, with the list of
//! [`Word`]s that it takes; [`Launch::word`] gives their values.

mod class;
mod flat;
mod indexing;
mod launch;
mod records;
mod reduce;
mod segments;
pub mod sorting;
mod tiled;

use std::cell::RefCell;

use fuselane_graph::Formula;
use fuselane_ir::{Builder, Kernel, Scalar, Type};

use crate::segments::count_below;
use class::Schedule;
pub use class::{Class, Word};
use indexing::Indexer;
pub use launch::{Launch, chunking, needs_own_launch};
pub use segments::chunk_bits;

/// The groups of a launch alone that one group of a batch stands for, so that finding its item costs little.
pub const BATCH_TURNS: usize = 4;

/// The piece and meaning of each argument word.
pub type Words = Vec<(usize, Word)>;

fn indexer<'b>(
    builder: &'b Builder,
    (formula, class): &'b (Formula, Class),
    piece: usize,
    words: &'b RefCell<Words>,
) -> Indexer<'b> {
    let types = [formula.operand_types(), crate::segments::state_types(formula)].concat();
    Indexer { builder, class, formula, types, group: builder.group(), piece, first_word: None, words }
}

fn build(indexer: &Indexer<'_>) {
    match indexer.class.schedule {
        Schedule::Flat => flat::build(indexer),
        Schedule::Strips(threads) => flat::build_strips(indexer, threads.into()),
        Schedule::Tiled { side, kept } => tiled::build(indexer, side.into(), kept),
        Schedule::Rows(rows) => reduce::build(indexer, rows),
        Schedule::Segments(teams) => segments::build(indexer, teams),
    }
}

/// The kernel that applies each formula to any domain of its class. The pieces take the groups in turn. They must have
/// one group size.
pub fn kernel(pieces: &[(Formula, Class)]) -> (Kernel, Words) {
    let (builder, words) = (Builder::new(), RefCell::default());
    for (number, piece) in pieces.iter().enumerate() {
        let indexer = indexer(&builder, piece, number, &words);
        if pieces.len() == 1 {
            build(&indexer);
            continue;
        }
        let word = |word| indexer.argument(word, Type::uniform(Scalar::I32));
        let (group, groups) = (builder.group() - word(Word::FirstGroup), word(Word::Groups));
        builder.when(group.ge(0) & group.lt(groups), || build(&Indexer { group, ..indexer }));
    }
    let (formula, class) = &pieces[0];
    (builder.finish(&formula.name(), class.group_size()), words.take())
}

/// The kernel that applies a formula to many domains of one class, the *items*. Its `capacity` argument words hold the
/// number of items, the words of each, the first group of each, and then the words of one after another.
pub fn batch_kernel(piece: &(Formula, Class), capacity: usize) -> (Kernel, Words) {
    let (builder, words, integer) = (Builder::new(), RefCell::default(), Type::uniform(Scalar::I32));
    let [items, length] = [0, 1].map(|word| builder.argument(word, integer));
    let first_group = |item| builder.argument_from(item, 2, integer);
    let item = count_below(items - 1, |item| first_group(item + 1), builder.group() + 1);
    let indexer = Indexer { first_word: Some(items + item * length + 2), ..indexer(&builder, piece, 0, &words) };
    let first = (builder.group() - first_group(item)) * BATCH_TURNS as i64;
    let end = (first + BATCH_TURNS as i64).min(indexer.argument(Word::Groups, integer));
    builder.count(first, end, 1, |group| {
        build(&Indexer { group, ..indexer });
        if matches!(piece.1.schedule, Schedule::Tiled { .. }) {
            builder.barrier();
        }
    });
    let kernel = builder.finish(&format!("{}_each", piece.0.name()), piece.1.group_size());
    (Kernel { argument_words: capacity, ..kernel }, words.take())
}
