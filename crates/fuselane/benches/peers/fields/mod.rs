//! Functions from other fields than deep learning, on small, large and strided arrays.

#![allow(clippy::reversed_empty_ranges, reason = "a negative end counts from the back")]

/// The results of a `Zip`, on one thread or on all.
macro_rules! collect {
    ($zip:expr, $is_parallel:expr, $function:expr) => {
        if $is_parallel { $zip.par_map_collect($function) } else { $zip.map_collect($function) }
    };
}

mod grids;
mod records;
mod statistics;

use std::hint::black_box;

use fuselane::ndarray::{Array2, ArrayD, ArrayView1, Zip};
use fuselane::{Element, Expr, Function, fuse};

use crate::{compare, row};

/// The size and the layout of all arrays.
struct Case {
    label: &'static str,
    count: usize,
    is_strided: bool,
}

impl Case {
    /// Rows of `width` values between 0 and 1.
    fn table(&self, width: usize) -> Array2<f32> {
        let value = |(row, column): (usize, usize)| 0.5 + 0.49 * (0.37 * (row * width + column) as f32).sin();
        let dense = Array2::from_shape_fn((self.count / width, width), value);
        if self.is_strided { dense.t().as_standard_layout().into_owned().reversed_axes() } else { dense }
    }

    /// Times `fused` beside `plain`, which runs on one thread or on all, and checks that they agree.
    fn measure<T: Element + Into<f64>, R: IntoIterator<Item = T>>(
        &self,
        name: &str,
        fused: impl Fn() -> fuselane::Result<ArrayD<T>>,
        plain: impl Fn(bool) -> R,
    ) {
        let agrees = |(ours, theirs): &(f64, f64)| (ours - theirs).abs() <= 2e-3 * (1.0 + theirs.abs());
        let ours = fused().unwrap();
        let pairs = ours.iter().zip(plain(true)).map(|(&ours, theirs)| (ours.into(), theirs.into()));
        // Rounding tips a few values over a threshold.
        assert!(ours.len() - pairs.filter(agrees).count() <= ours.len() / 10_000, "{name} {}", self.label);
        let [ours, serial, parallel] =
            compare([&mut || drop(black_box(fused())), &mut || drop(black_box(plain(false))), &mut || {
                drop(black_box(plain(true)))
            }]);
        row(&format!("{name} {}", self.label), [ours, f64::NAN, serial, parallel]);
    }

    /// For a function that gives `M` values for each row.
    fn by_rows<E: Element, T: Element + Into<f64>, const M: usize>(
        &self,
        name: &str,
        x: &Array2<E>,
        fused: Function,
        plain: impl Fn(ArrayView1<E>) -> [T; M] + Sync + Send + Copy,
    ) {
        let plain = |all| collect!(Zip::from(x.rows()), all, plain).into_raw_vec_and_offset().0.into_flattened();
        self.measure(name, || fused.call(x), plain);
    }

    /// For a function from records of `N` fields to records of `M`. `field` makes one from a value between 0 and 1.
    fn by_records<E: Element, T: Element + Into<f64>, const N: usize, const M: usize>(
        &self,
        name: &str,
        field: fn(f32) -> E,
        fused: impl Fn([Expr; N]) -> [Expr; M],
        plain: impl Fn([E; N]) -> [T; M] + Sync + Send + Copy,
    ) {
        let (table, fused) = (self.table(N).mapv(field), fuse(|[x]| Expr::stack(&fused(columns(x)), 1)));
        if let Some(dense) = table.as_slice() {
            let records = ArrayView1::from(dense.as_chunks::<N>().0);
            let plain = |all| collect!(Zip::from(records), all, |&record| plain(record));
            self.measure(name, || fused.call(&table), |all| plain(all).into_raw_vec_and_offset().0.into_flattened());
        } else {
            self.by_rows(name, &table, fused, move |row| plain(std::array::from_fn(|field| row[field])));
        }
    }
}

fn columns<const N: usize>(x: Expr) -> [Expr; N] {
    x.chunk(1).map(|column| column.squeeze(1))
}

pub fn run(label: &'static str, count: usize, is_strided: bool) {
    let case = Case { label, count, is_strided };
    [records::run, grids::run, statistics::run].iter().for_each(|run| run(&case));
}
