//! The loop over the rows and columns of a tile without reductions.

use super::VectorUnit;
use super::row::Tile;
use crate::evaluate::evaluate;

pub fn build(tile: &Tile<'_>, unit: VectorUnit) {
    let wide = unit.lanes * tile.unrolling(unit);
    tile.builder.count(tile.rows.like(0), tile.rows, 1, |number| {
        tile.prefetch_gathered(number, unit.lanes);
        tile.each_span(wide, unit.lanes, |lanes, is_masked| {
            let row = tile.row(number, lanes);
            move |column| {
                row.prefetch(column, |_| !is_masked);
                evaluate(tile.formula, &row.span(column, is_masked));
            }
        });
    });
}
