//! Reductions of rows, of columns and of groups.

use fuselane::ndarray::parallel::prelude::*;
use fuselane::ndarray::{Array1, Array2, ArrayView1, ArrayView2, Axis, Zip};
use fuselane::{By, Expr, Keep, fuse};

use super::{Case, columns};

const BLOCK: usize = 1 << 14;

/// The `size` values, from 0, that `add` updates with each row. `merge` joins those of two threads.
fn tally(
    rows: &Array2<f32>,
    size: usize,
    is_parallel: bool,
    merge: fn(f32, f32) -> f32,
    add: impl Fn(&mut [f32], ArrayView1<f32>) + Sync,
) -> Array1<f32> {
    let part = |rows: ArrayView2<f32>| {
        let mut values = vec![0.0; size];
        rows.rows().into_iter().for_each(|row| add(&mut values, row));
        Array1::from(values)
    };
    let merged = |a: Array1<f32>, b| Zip::from(&a).and(&b).map_collect(|&a, &b| merge(a, b));
    let parts = rows.axis_chunks_iter(Axis(0), BLOCK).into_par_iter().map(part);
    if is_parallel { parts.reduce(|| Array1::zeros(size), merged) } else { part(rows.view()) }
}

fn sum(a: f32, b: f32) -> f32 {
    a + b
}

pub fn run(case: &Case) {
    of_rows(case);
    of_columns(case);
    of_groups(case);
}

fn of_rows(case: &Case) {
    let wide = case.table(64);
    let payoff = fuse(|[x]| (((x * 0.2 + 0.01).exp() * 100).mean(1) - 100).relu());
    case.by_rows("asian payoff", &wide, payoff, |x| {
        [(x.iter().map(|x| 100.0 * (0.2 * x + 0.01).exp()).sum::<f32>() / 64.0 - 100.0).max(0.0)]
    });
    let focal = fuse(|[x]| ((1 - x.sigmoid()).square() * -x.logsigmoid()).sum(1));
    case.by_rows("focal loss", &wide, focal, |x| {
        [x.iter().map(|x| (1.0 / (1.0 + x.exp())).powi(2) * (-x).exp().ln_1p()).sum::<f32>()]
    });
    let entropy = fuse(|[x]| {
        let shares = x / x.sum(Keep(1));
        -(shares * shares.log2()).sum(1)
    });
    case.by_rows("entropy", &wide, entropy, |x| {
        let total = x.sum();
        [-x.iter().map(|x| x / total * (x / total).log2()).sum::<f32>()]
    });
    let quantize = fuse(|[x]| (x * (127 / x.abs().amax(Keep(1)))).round().cast::<i8>());
    case.by_rows::<_, _, 64>("quantize rows", &wide, quantize, |x| {
        let scale = 127.0 / x.fold(0.0_f32, |most, x| most.max(x.abs()));
        std::array::from_fn(|k| (x[k] * scale).round_ties_even() as i8)
    });

    // The two halves of a row are the two operands.
    let both = case.table(128);
    let cosine = fuse(|[x]| {
        let [a, b] = x.chunk(1);
        (a * b).sum(1) / ((a * a).sum(1) * (b * b).sum(1)).sqrt()
    });
    case.by_rows("cosine similarity", &both, cosine, |x| {
        let (a, b) = x.split_at(Axis(0), 64);
        [a.dot(&b) / (a.dot(&a) * b.dot(&b)).sqrt()]
    });
    let dice = fuse(|[x]| {
        let [a, b] = x.gt(0.5).chunk(1);
        2.0 * (a & b).sum(1) / (a.sum(1) + b.sum(1) + 1)
    });
    case.by_rows("dice score", &both, dice, |x| {
        let (a, b) = x.split_at(Axis(0), 64);
        let shared = Zip::from(a).and(b).fold(0, |count, &a, &b| count + u16::from((a > 0.5) & (b > 0.5)));
        [2.0 * f32::from(shared) / f32::from(x.fold(1, |count, &x| count + u16::from(x > 0.5)))]
    });
    let distillation = fuse(|[x]| {
        let [student, teacher] = x.chunk(1).map(|logits| logits.log_softmax(1));
        (teacher.exp() * (teacher - student)).sum(1)
    });
    case.by_rows("distillation loss", &both, distillation, |x| {
        let (student, teacher) = x.split_at(Axis(0), 64);
        let [a, b] = [student, teacher].map(|logits| logits.fold(0.0, |sum, x| sum + x.exp()).ln());
        [Zip::from(student).and(teacher).fold(0.0, |sum, x, y| sum + (y - b).exp() * (y - b - x + a))]
    });
}

fn of_columns(case: &Case) {
    let (wide, triples, grid) = (case.table(64), case.table(3), case.table(case.count.isqrt()));
    // The mean and the deviation of each column's mapped values.
    let moments = |all, map: fn(f32) -> f32| {
        let sums = tally(&wide, 128, all, sum, |sums, x| {
            let (first, second) = sums.split_at_mut(64);
            Zip::from(first).and(second).and(x).for_each(|first, second, &x| {
                (*first, *second) = (*first + map(x), *second + map(x) * map(x));
            });
        }) / wide.nrows() as f32;
        Array1::from_shape_fn(64, |k| (sums[k], (sums[64 + k] - sums[k] * sums[k]).sqrt()))
    };
    let sharpe = fuse(|[x]| x.log1p().mean(0) / x.log1p().std(0, 0.0));
    case.measure("sharpe ratios", || sharpe.call(&wide), |all| moments(all, f32::ln_1p).mapv(|(mean, std)| mean / std));
    let scores = fuse(|[x]| (x - x.mean(0)) / x.std(0, 0.0));
    let plain = |all| {
        let moments = moments(all, |x| x);
        collect!(Zip::from(&wide).and_broadcast(&moments), all, |x, (mean, std)| (x - mean) / std)
    };
    case.measure("standard scores", || scores.call(&wide), plain);

    let balance = fuse(|[x]| (x * (x.mean(0).mean(0) / x.mean(0))).clamp(0, 1));
    let plain = |all| {
        let sums = tally(&triples, 3, all, sum, |sums, x| (0..3).for_each(|k| sums[k] += x[k]));
        let gains = sums.sum() / 3.0 / sums;
        collect!(Zip::from(&triples).and_broadcast(&gains), all, |x, gain| (x * gain).clamp(0.0, 1.0))
    };
    case.measure("white balance", || balance.call(&triples), plain);
    let bounds = fuse(|[x]| Expr::stack(&[x.amax(0), 1 - x.amin(0)], 0));
    let widen = |ends: &mut [f32], x: ArrayView1<f32>| {
        (0..3).for_each(|k| (ends[k], ends[3 + k]) = (ends[k].max(x[k]), ends[3 + k].max(1.0 - x[k])));
    };
    case.measure("bounding box", || bounds.call(&triples), |all| tally(&triples, 6, all, f32::max, widen));

    let error = fuse(|[x]| (x - x.transpose(0, 1)).abs().amax(..));
    let plain = |all| {
        let (pairs, worst) = (Zip::from(&grid).and(grid.t()), |most: f32, a: &f32, b: &f32| most.max((a - b).abs()));
        [if all { pairs.par_fold(|| 0.0, worst, f32::max) } else { pairs.fold(0.0, worst) }]
    };
    case.measure("symmetric error", || error.call(&grid), plain);
}

fn of_groups(case: &Case) {
    let (wide, triples) = (case.table(64), case.table(3));
    let bin = |x: Expr, bins: usize| By::index((x * bins as f64).cast::<i32>(), bins);
    let histogram = fuse(|[x]| x.reshape(&[-1]).full_like(1).sum(bin(x.reshape(&[-1]), 64)));
    let count_each = |counts: &mut [f32], x: ArrayView1<f32>| x.iter().for_each(|x| counts[(x * 64.0) as usize] += 1.0);
    case.measure("histogram", || histogram.call(&wide), |all| tally(&wide, 64, all, sum, count_each));

    let pool = fuse(|[x]| x.sum(bin(columns::<3>(x)[0], 512)));
    let add = |sums: &mut [f32], x: ArrayView1<f32>| (0..3).for_each(|k| sums[(x[0] * 512.0) as usize * 3 + k] += x[k]);
    case.measure("pool points", || pool.call(&triples), |all| tally(&triples, 512 * 3, all, sum, add));

    let centres = fuse(|[x]| x.sum(bin(x.slice(1, ..1, 1).squeeze(1), 16)));
    let add = |sums: &mut [f32], x: ArrayView1<f32>| {
        Zip::from(&mut sums[(x[0] * 16.0) as usize * 64..][..64]).and(x).for_each(|sum, x| *sum += x);
    };
    case.measure("move centres", || centres.call(&wide), |all| tally(&wide, 16 * 64, all, sum, add));
}
