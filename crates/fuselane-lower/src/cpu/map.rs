//! The loop over the rows and columns of a tile without reductions.

use super::row::Tile;
use super::{SHORT_CLASSES, VectorUnit};
use crate::evaluate::{evaluate, evaluate_around};

pub fn build(tile: &Tile<'_>, unit: VectorUnit, longest: usize) {
    let wide = Some(unit.lanes * tile.unrolling(unit)).filter(|&wide| usize::from(wide) <= longest);
    // Masks are costly without registers of their own. The rows of the later classes are longer than a register.
    let steps_back =
        unit.registers < 32 && SHORT_CLASSES.contains(&longest) && !tile.formula.has_effects() && !tile.has_gaps();
    tile.builder.count(tile.rows.like(0), tile.rows, 1, |number| {
        tile.prefetch_gathered(number, unit.lanes, longest);
        let span = |lanes, is_masked: bool| {
            let row = tile.row(number, lanes);
            move |column| {
                row.prefetch(column, |_| !is_masked);
                evaluate(tile.formula, &row.span(column, is_masked));
            }
        };
        if longest <= unit.lanes.into() {
            span(unit.lanes, true)(number.like(0));
        } else if steps_back {
            // The last span overlaps the one before. It is read first, in case a result overwrites a read.
            let (row, last) = (tile.row(number, unit.lanes), tile.columns - i64::from(unit.lanes));
            evaluate_around(tile.formula, &row.span(last, false), || {
                let spans = wide.map(|wide| (wide, tile.whole_end(wide))).filter(|&(wide, _)| wide > unit.lanes);
                spans.into_iter().chain([(unit.lanes, last)]).fold(last.like(0), |first, (lanes, end)| {
                    tile.builder.count(first, end, lanes.into(), span(lanes, false))
                });
            });
        } else {
            tile.each_span(wide.unwrap_or(unit.lanes), unit.lanes, span);
        }
    });
}
