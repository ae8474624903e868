//! Whole-kernel rewrites.

use crate::{Builder, Carried, Features, Kernel, Op, Region, Statement, Value};

/// The same kernel, with every operation that `features` lacks written out in ones that it has.
pub fn legalize(kernel: &Kernel, features: Features) -> Kernel {
    let builder = Builder::limited_to(features);
    builder.reserve_shared(kernel.shared_bytes);
    let mut renamed = vec![Value(0); kernel.types.len()];
    for &statement in &kernel.body {
        let rename = |value: Value| renamed[value.index()];
        match statement {
            Statement::Define(value, op) => {
                renamed[value.index()] = builder.define(op.map(rename), kernel.type_of(value)).value;
            }
            Statement::Store(access, value) => {
                builder.store(access.map(|value| builder.val(rename(value))), builder.val(rename(value)));
            }
            Statement::Prefetch(access) => builder.prefetch(access.map(|value| builder.val(rename(value)))),
            Statement::Enter(region) => {
                let Region { repeat, carried, .. } = &kernel.regions[region];
                let types: Vec<_> = carried.iter().map(|carried| kernel.type_of(carried.variable)).collect();
                for (old, new) in carried.iter().zip(builder.open(repeat.is_some(), &types)) {
                    renamed[old.variable.index()] = new.value;
                }
            }
            Statement::Exit(region) => {
                let Region { guard, repeat, carried } = &kernel.regions[region];
                let carried = carried.iter().map(|carried| Carried {
                    variable: rename(carried.variable),
                    initial: rename(carried.initial),
                    next: rename(carried.next),
                });
                let (guard, repeat) = (rename(*guard), repeat.map(rename));
                builder.close(Region { guard, repeat, carried: carried.collect() });
            }
            Statement::Barrier => builder.barrier(),
            Statement::Print(line) => builder.print(&kernel.lines[line].map(|value| builder.val(rename(value)))),
        }
    }
    Kernel { argument_words: kernel.argument_words, ..builder.finish(&kernel.name, kernel.group_size) }.verified()
}

/// Drops the definitions that no store or region depends on, and counts the arguments that remain.
pub(crate) fn remove_unused(mut kernel: Kernel) -> Kernel {
    let mut used = vec![false; kernel.types.len()];
    let mut body = std::mem::take(&mut kernel.body);
    body.reverse();
    body.retain(|&statement| {
        match statement {
            Statement::Define(_, Op::Clock(_)) => {}
            Statement::Define(value, _) if !used[value.index()] => return false,
            Statement::Define(_, Op::Argument(word)) => {
                kernel.argument_words = kernel.argument_words.max(word as usize + 1);
            }
            _ => {}
        }
        kernel.reads(statement).iter().for_each(|value| used[value.index()] = true);
        true
    });
    body.reverse();
    Kernel { body, ..kernel }
}
