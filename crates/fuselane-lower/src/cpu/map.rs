//! The loop over the rows and columns of a tile without reductions.

use super::VectorUnit;
use super::row::Tile;
use crate::evaluate::evaluate;

pub fn build(tile: &Tile<'_>, unit: VectorUnit, longest: usize) {
    let wide = Some(unit.lanes * tile.unrolling(unit)).filter(|&wide| usize::from(wide) <= longest);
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
        } else {
            tile.each_span(wide.unwrap_or(unit.lanes), unit.lanes, span);
        }
    });
}
