//! Times the Rust API beside iterators and `ndarray` with `rayon`. Run it with `cargo bench -p fuselane`.

mod fields;

use std::hint::black_box;
use std::time::Instant;

use fuselane::ndarray::{Array1, Array2, Zip};
use fuselane::{Backend, DeviceBuffer, Expr};

/// The median nanoseconds of each call, over interleaved batches.
fn compare<const N: usize>(mut calls: [&mut dyn FnMut(); N]) -> [f64; N] {
    let batch = |call: &mut dyn FnMut(), count: usize| {
        let start = Instant::now();
        (0..count).for_each(|_| call());
        start.elapsed().as_nanos() as f64 / count as f64
    };
    let counts = calls.each_mut().map(|call| (2e7 / batch(call, 1).min(batch(call, 3))) as usize + 1);
    let rounds: [[f64; N]; 7] =
        std::array::from_fn(|_| std::array::from_fn(|which| batch(calls[which], counts[which])));
    std::array::from_fn(|which| *rounds.map(|round| round[which]).select_nth_unstable_by(3, f64::total_cmp).1)
}

fn row(name: &str, times: [f64; 4]) {
    println!(
        "| {name:24} | {} |",
        times.map(|nanos| format!("{:12.2}", nanos / 1e3).replace("NaN", "  -")).join(" | ")
    );
}

fn sweep(name: &str, fused: fn(Expr, Expr) -> Expr, plain: impl Fn(f32, f32) -> f32 + Sync) {
    let function = fuselane::fuse(|[a, b]| fused(a, b));
    for count in [16, 1 << 10, 1 << 16, 1 << 25] {
        let [a, b] = [0.37, 0.11].map(|step| Array1::from_shape_fn(count, |k| 3.0 * (step * k as f32).sin()));
        let [x, y] = [&a, &b].map(|array| array.as_slice().unwrap());
        let ours: Vec<f32> = function.call((x, y)).unwrap();
        assert!((0..count).all(|k| (ours[k] - plain(x[k], y[k])).abs() < 1e-4));
        let times = compare([
            &mut || drop(black_box(function.call::<Vec<f32>>((x, y)))),
            &mut || drop(black_box(fuselane::map2::<f32>(x, y, fused))),
            &mut || drop(black_box(black_box(x).iter().zip(y).map(|(&a, &b)| plain(a, b)).collect::<Vec<_>>())),
            &mut || drop(black_box(Zip::from(&a).and(&b).par_map_collect(|&a, &b| plain(a, b)))),
        ]);
        row(&format!("{name} {count}"), times);
    }
}

/// `fuse` has the built-in sum, and `map2_reduce` a combiner of its own.
fn squared_distances() {
    let function = fuselane::fuse(|[a, b]| (a - b).square().sum(..));
    for count in [100, 10_000, 1_000_000, 100_000_000] {
        let [a, b] = [0.37, 0.11].map(|step| Array1::from_shape_fn(count, |k| (step * k as f32).sin()));
        let ([x, y], square) = ([&a, &b].map(|array| array.as_slice().unwrap()), |a: &f32, b: &f32| (a - b) * (a - b));
        let own = || fuselane::map2_reduce(x, y, Some(0.0_f32), |a, b| (a - b).square(), |a, b| a + b).unwrap();
        let exact: f64 = x.iter().zip(y).map(|(a, b)| f64::from(square(a, b))).sum();
        assert!((f64::from(own()) / exact - 1.0).abs() < 1e-6);
        let times = compare([
            &mut || drop(black_box(function.call::<Vec<f32>>((x, y)))),
            &mut || _ = black_box(own()),
            &mut || _ = black_box(black_box(x).iter().zip(y).map(|(a, b)| square(a, b)).sum::<f32>()),
            &mut || _ = black_box(Zip::from(&a).and(&b).par_fold(|| 0.0, |sum, a, b| sum + square(a, b), |a, b| a + b)),
        ]);
        row(&format!("sqdist {count}"), times);
    }
}

fn main() {
    println!("Microseconds on {}.\n", Backend::cpu().unwrap());
    println!(
        "| {:24} | {} |\n| --- | ---: | ---: | ---: | ---: |",
        "workload",
        ["fuse", "map2", "one thread", "with rayon"].map(|title| format!("{title:>12}")).join(" | ")
    );
    sweep("add", |a, b| a + b, |a, b| a + b);
    sweep("swiglu", |a, b| a.silu() * b, |a, b| a / (1.0 + (-a).exp()) * b);
    sweep(
        "chain",
        |a, b| a.expm1().lerp((b.abs() + 1).rsqrt(), 0.3).nan_to_num().clamp(-2, 2),
        |a, b| {
            let y = a.exp_m1() + 0.3 * (1.0 / (b.abs() + 1.0).sqrt() - a.exp_m1());
            if y.is_nan() { 0.0 } else { y.clamp(-2.0, 2.0) }
        },
    );
    squared_distances();

    let (a, b) = (Array2::from_elem((8192, 4096), 1.0_f32), Array2::from_elem((4096, 8192), 2.0_f32));
    let add = fuselane::fuse(|[a, b]| a + b);
    let [ours, serial, parallel] = compare([
        &mut || drop(black_box(add.call::<Array2<f32>>((&a, b.t())))),
        &mut || drop(black_box(&a + &b.t())),
        &mut || drop(black_box(Zip::from(&a).and(b.t()).par_map_collect(|a, b| a + b))),
    ]);
    row("add transposed", [ours, f64::NAN, serial, parallel]);
    for (label, count, is_strided) in [("small", 1 << 10, false), ("large", 1 << 22, false), ("strided", 1 << 22, true)]
    {
        fields::run(label, count, is_strided);
    }
    if Backend::Cuda(0).check().is_ok() {
        on_gpu().unwrap();
    }
}

fn on_gpu() -> fuselane::Result<()> {
    const CALLS: u32 = 200;
    let swiglu = fuselane::fuse(|[a, b]| a.silu() * b);
    for count in [1 << 10, 1 << 20, 1 << 27] {
        let values: Vec<f32> = (0..count).map(|k| (k % 977) as f32 / 100.0 - 5.0).collect();
        let [a, b, mut out] = [(); 3].map(|()| DeviceBuffer::from_slice(0, &values).unwrap());
        let time = |call: &mut dyn FnMut() -> fuselane::Result<()>| {
            call().and_then(|()| fuselane::synchronize())?;
            let start = Instant::now();
            (0..CALLS).try_for_each(|_| call()).and_then(|()| fuselane::synchronize())?;
            fuselane::Result::Ok(start.elapsed() / CALLS)
        };
        let fresh = time(&mut || swiglu.call::<DeviceBuffer<f32>>((&a, &b)).map(drop))?;
        let into = time(&mut || swiglu.call_into((&a, &b), &mut out))?;
        println!("swiglu {count} on cuda:0: {fresh:.1?} with a fresh result, {into:.1?} into an existing one");
    }
    Ok(())
}
