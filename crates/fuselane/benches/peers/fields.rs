//! A function from each of ten fields, on small, large and strided arrays.

use std::hint::black_box;

use fuselane::ndarray::parallel::prelude::*;
use fuselane::ndarray::{Array1, Array2, ArrayView1, ArrayView2, Axis, Zip, s};
use fuselane::{By, Complex, Element, Expr, Function, fuse};

use crate::{compare, row};

/// Rows of `width` values between 0 and 1.
fn table(count: usize, width: usize, is_strided: bool) -> Array2<f32> {
    let value = |(row, column): (usize, usize)| 0.5 + 0.49 * (0.37 * (row * width + column) as f32).sin();
    let dense = Array2::from_shape_fn((count / width, width), value);
    if is_strided { dense.t().as_standard_layout().into_owned().reversed_axes() } else { dense }
}

/// Times `fused` beside `plain`, which runs on one thread or on all, and checks that they agree.
fn measure<T: Element + Into<f64>>(
    name: &str,
    fused: impl Fn() -> fuselane::Result<Vec<T>>,
    plain: impl Fn(bool) -> Vec<T>,
) {
    let agrees = |(ours, theirs): (T, T)| (ours.into() - theirs.into()).abs() <= 1e-3 * (1.0 + theirs.into().abs());
    assert!(fused().unwrap().into_iter().zip(plain(false)).all(agrees), "{name}");
    let [ours, serial, parallel] =
        compare([&mut || drop(black_box(fused())), &mut || drop(black_box(plain(false))), &mut || {
            drop(black_box(plain(true)))
        }]);
    row(name, [ours, f64::NAN, serial, parallel]);
}

macro_rules! collect {
    ($zip:expr, $is_parallel:expr, $function:expr) => {{
        let results = if $is_parallel { $zip.par_map_collect($function) } else { $zip.map_collect($function) };
        results.into_raw_vec_and_offset().0
    }};
}

fn by_rows<E: Element + Sync, T: Element + Into<f64> + Send>(
    name: &str,
    x: ArrayView2<E>,
    fused: Function,
    plain: impl Fn(ArrayView1<E>) -> T + Sync + Send + Copy,
) {
    measure(name, || fused.call(x), |is_parallel| collect!(Zip::from(x.rows()), is_parallel, plain));
}

fn columns<const N: usize>(x: Expr) -> [Expr; N] {
    x.chunk(1).map(|column| column.squeeze(1))
}

/// The `size` sums to which `add` adds each row.
fn tally(
    rows: ArrayView2<f32>,
    size: usize,
    is_parallel: bool,
    add: impl Fn(&mut [f32], ArrayView1<f32>) + Sync,
) -> Vec<f32> {
    let part = |rows: ArrayView2<f32>| {
        let mut sums = vec![0.0; size];
        rows.rows().into_iter().for_each(|row| add(&mut sums, row));
        Array1::from(sums)
    };
    let parts = rows.axis_chunks_iter(Axis(0), 1 << 14).into_par_iter().map(part);
    if is_parallel { parts.reduce(|| Array1::zeros(size), |a, b| a + b) } else { part(rows) }.to_vec()
}

#[allow(clippy::reversed_empty_ranges, reason = "a negative end counts from the back")]
pub fn run(label: &str, count: usize, is_strided: bool) {
    let (name, table) = (|name: &str| format!("{name} {label}"), |width| table(count, width, is_strided));
    let (pairs, triples, quadruples, wide) = (table(2), table(3), table(4), table(64));

    let payoff = fuse(|[x]| (((x * 0.2 + 0.01).exp() * 100).mean(1) - 100).relu());
    by_rows(&name("asian payoff"), wide.view(), payoff, |x| {
        (x.iter().map(|x| 100.0 * (0.2 * x + 0.01).exp()).sum::<f32>() / 64.0 - 100.0).max(0.0)
    });
    let haversine = fuse(|[x]| {
        let [a, b, c, d] = columns(x);
        (((c - a) / 2).sin().square() + a.cos() * c.cos() * ((d - b) / 2).sin().square()).sqrt().asin()
    });
    by_rows(&name("haversine"), quadruples.view(), haversine, |x| {
        let across = x[0].cos() * x[2].cos() * ((x[3] - x[1]) / 2.0).sin().powi(2);
        (((x[2] - x[0]) / 2.0).sin().powi(2) + across).sqrt().asin()
    });
    let grey = fuse(|[x]| {
        let [red, green, blue] = columns(x.cast::<i32>());
        ((red * 77 + green * 150 + blue * 29) >> 8).cast::<u8>()
    });
    by_rows(&name("grey"), triples.mapv(|x| (x * 255.0) as u8).view(), grey, |x| {
        ((77 * u32::from(x[0]) + 150 * u32::from(x[1]) + 29 * u32::from(x[2])) >> 8) as u8
    });
    let signal = pairs.mapv(|x| Complex::new(x, 1.0 - x));
    let demodulate = fuse(|[z]| (columns::<2>(z)[1] * columns::<2>(z)[0].conj()).angle());
    by_rows(&name("demodulate"), signal.view(), demodulate, |z| (z[1] * z[0].conj()).arg());
    let turn = fuse(|[x]| {
        let [even, odd, angle] = columns(x);
        even * angle.cos() - odd * angle.sin()
    });
    by_rows(&name("rotary"), triples.view(), turn, |x| x[0] * x[2].cos() - x[1] * x[2].sin());
    let focal = fuse(|[x]| ((1 - x.sigmoid()).square() * -x.logsigmoid()).sum(1));
    by_rows(&name("focal loss"), wide.view(), focal, |x| {
        x.iter().map(|x| (1.0 / (1.0 + x.exp())).powi(2) * (-x).exp().ln_1p()).sum::<f32>()
    });

    let (centres, nearest) = (wide.slice(s![..16, ..]), fuse(|[x, y]| (x.unsqueeze(1) - y).square().sum(2).amin(1)));
    let distance = |x: ArrayView1<f32>, y| Zip::from(x).and(y).fold(0.0, |sum, x, y: &f32| sum + (x - y).powi(2));
    let least = |x: ArrayView1<f32>| centres.rows().into_iter().map(|y| distance(x, y)).fold(f32::INFINITY, f32::min);
    measure(
        &name("nearest centre"),
        || nearest.call((&wide, centres)),
        |all| collect!(Zip::from(wide.rows()), all, least),
    );

    let (grid, blur) =
        (table(count.isqrt()), fuse(|[u]| u.slice(1, ..-2, 1) + u.slice(1, 2.., 1) - u.slice(1, 1..-1, 1) * 2));
    let plain = |is_parallel| {
        let zip = Zip::from(grid.slice(s![.., ..-2])).and(grid.slice(s![.., 2..])).and(grid.slice(s![.., 1..-1]));
        collect!(zip, is_parallel, |left, right, own| left + right - 2.0 * own)
    };
    let ours = || blur.call::<Array2<f32>>(&grid).map(|result| result.into_raw_vec_and_offset().0);
    measure(&name("stencil"), ours, plain);

    let bin = |x: Expr, bins: usize| By::index((x * bins as f64).cast::<i32>(), bins);
    let histogram = fuse(|[x]| x.reshape(&[-1]).full_like(1).sum(bin(x.reshape(&[-1]), 64)));
    let count_each = |counts: &mut [f32], x: ArrayView1<f32>| x.iter().for_each(|x| counts[(x * 64.0) as usize] += 1.0);
    measure(&name("histogram"), || histogram.call(&wide), |all| tally(wide.view(), 64, all, count_each));
    let pool = fuse(|[x]| x.sum(bin(columns::<3>(x)[0], 512)));
    let add = |sums: &mut [f32], x: ArrayView1<f32>| (0..3).for_each(|k| sums[(x[0] * 512.0) as usize * 3 + k] += x[k]);
    measure(&name("pool points"), || pool.call(&triples), |all| tally(triples.view(), 512 * 3, all, add));
}
