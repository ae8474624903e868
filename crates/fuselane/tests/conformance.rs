//! The Rust API on every back end, against plain Rust arithmetic.

use fuselane::ndarray::{Array, Array2, ArrayD, Axis, IxDyn, Slice, Zip, array, concatenate, s};
use fuselane::{Backend, Complex, DeviceBuffer, Error, Expr, Function, Keep, bf16, f16, fuse};
use proptest::prelude::*;

/// The function on each host back end that this machine has.
fn everywhere(make: impl Fn() -> Function) -> Vec<Function> {
    let backends = Backend::CPUS.into_iter().chain([Backend::SimulatedGpu(75), Backend::SimulatedGpu(90)]);
    backends.filter_map(|backend| make().on(backend).ok()).collect()
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| if value.is_nan() { f32::NAN } else { *value }.to_bits()).collect()
}

fn seeded() -> ProptestConfig {
    ProptestConfig {
        cases: 64,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// An array of `shape` whose dimensions are stepped, reversed and reordered in memory as `twists` says.
fn twisted(shape: &[usize], twists: &[(isize, usize)]) -> ArrayD<i64> {
    let mut order: Vec<usize> = (0..shape.len()).collect();
    order.sort_by_key(|&dim| twists[dim].1);
    let stored: Vec<usize> = order.iter().map(|&dim| shape[dim] * twists[dim].0.unsigned_abs()).collect();
    let array =
        Array::from_iter(0..stored.iter().product::<usize>() as i64).into_shape_with_order(IxDyn(&stored)).unwrap();
    let back: Vec<usize> = (0..shape.len()).map(|dim| order.iter().position(|&own| own == dim).unwrap()).collect();
    let mut array = array.permuted_axes(back);
    (0..shape.len()).for_each(|dim| array.slice_axis_inplace(Axis(dim), Slice::new(0, None, twists[dim].0)));
    array
}

fn twists() -> impl Strategy<Value = Vec<(isize, usize)>> {
    prop::collection::vec((prop::sample::select(vec![1, 1, 1, -1, 2, -3]), 0..3_usize), 3)
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn float_arithmetic_is_ieee(pairs in prop::collection::vec(any::<(u32, u32)>(), 0..200)) {
        let (a, b): (Vec<f32>, Vec<f32>) = pairs.iter().map(|&(a, b)| (f32::from_bits(a), f32::from_bits(b))).unzip();
        let expected: Vec<f32> = a.iter().zip(&b).map(|(a, b)| (a * b + a) / b.abs().sqrt() - 0.5).collect();
        for function in everywhere(|| fuse(|[a, b]| (a * b + a) / b.abs().sqrt() - 0.5)) {
            prop_assert_eq!(bits(&function.call::<Vec<f32>>((&a, &b))?), bits(&expected));
        }
    }

    #[test]
    fn integers_wrap_and_convert_as_in_rust(values in prop::collection::vec((any::<i64>(), 0..64), 0..100)) {
        let x: Vec<i64> = values.iter().map(|&(value, shift)| value >> shift).collect();
        let make = || fuse(|[x]| [x * x - x.abs(), x.cast::<f32>(), x.cast::<f64>(), (x.cast::<f64>() * 1.5).cast::<i64>()]);
        for function in everywhere(make) {
            let (wrapped, single, double, back): (Vec<i64>, Vec<f32>, Vec<f64>, Vec<i64>) = function.call(&x)?;
            for (k, &x) in x.iter().enumerate() {
                let expected = (x.wrapping_mul(x).wrapping_sub(x.wrapping_abs()), x as f32, x as f64, (x as f64 * 1.5) as i64);
                prop_assert_eq!((wrapped[k], single[k], double[k], back[k]), expected);
            }
        }
    }

    #[test]
    fn narrow_and_unsigned_integers_wrap(triples in prop::collection::vec(any::<(i8, u16, u64)>(), 0..150), divisor in 1..300_u16) {
        let (a, b, c): (Vec<i8>, Vec<u16>, Vec<u64>) = triples.iter().copied().collect();
        let expected: (Vec<i8>, Vec<u16>, Vec<u64>) = triples
            .iter()
            .map(|&(a, b, c)| (a.wrapping_mul(a) ^ (a >> 2), b.div_ceil(divisor), c.wrapping_pow(3) % u64::from(divisor)))
            .collect();
        for function in everywhere(|| fuse(|[a, b, c, by]| ((a * a) ^ (a >> 2), b.ceil_div(by), c.pow(3) % by))) {
            prop_assert_eq!(&function.call::<(Vec<i8>, Vec<u16>, Vec<u64>)>((&a, &b, &c, divisor))?, &expected);
        }
    }

    #[test]
    fn complex_functions_agree_with_num_complex(parts in prop::collection::vec((-9.0..9.0, -9.0..9.0), 1..40)) {
        let z: Vec<Complex<f64>> = parts.iter().map(|&(re, im)| Complex::new(re, im)).collect();
        for function in everywhere(|| fuse(|[z]| z.sqrt() * z.exp() / z.conj())) {
            for (actual, z) in function.call::<Vec<Complex<f64>>>(&z)?.iter().zip(&z) {
                let expected = z.sqrt() * z.exp() / z.conj();
                prop_assert!((actual - expected).norm() <= 1e-14 * expected.norm());
            }
        }
    }

    #[test]
    fn any_strides_give_the_same_result(shape in prop::collection::vec(0..24_usize, 0..=3), twists in [twists(), twists(), twists()]) {
        let [a, b, out] = twists.map(|twists| twisted(&shape, &twists));
        let expected = Zip::from(&a).and(&b).map_collect(|a, b| a * 1000 - b);
        for function in everywhere(|| fuse(|[a, b]| a * 1000 - b)) {
            prop_assert_eq!(&function.call::<ArrayD<i64>>((&a, b.view()))?, &expected);
            prop_assert_eq!(function.call::<Vec<i64>>((&a, &b))?, expected.iter().copied().collect::<Vec<_>>());
            let mut out = out.clone();
            function.call_into((&a, &b), &mut out)?;
            prop_assert_eq!(&out, &expected);
        }
    }
}

#[test]
fn half_floats_and_numbers_promote_as_in_torch() {
    for function in everywhere(|| fuse(|[a, b, rate]| (a * (rate * 2), a + b, a.gt(b).select(1, 0)))) {
        let (a, b) = ([f16::from_f32(1.5)], [bf16::from_f32(0.25)]);
        let results: (Vec<f16>, Vec<f32>, Vec<i64>) = function.call((&a, &b, 0.25)).unwrap();
        assert_eq!(results, (vec![f16::from_f32(0.75)], vec![1.75], vec![1]));
    }
}

#[test]
fn rearrangements_agree_with_ndarray() -> fuselane::Result<()> {
    let x = Array2::from_shape_fn((5, 6), |(row, column)| (row * 10 + column) as i32);
    let rotated = concatenate![Axis(1), -&x.slice(s![.., 3..]), x.slice(s![.., ..3])];
    let rolled = concatenate![Axis(0), x.slice(s![3.., ..]), x.slice(s![..3, ..])];
    let padded = concatenate![Axis(1), Array2::from_elem((6, 1), 9), x.t().slice(s![..;-1, ..;2])];
    let make = || {
        fuse(|[x]| {
            let [left, right] = x.chunk(-1);
            (Expr::cat(&[-right, left], -1), x.roll(2, 0), x.transpose(0, 1).flip(0).slice(1, .., 2).pad(1, 1, 0, 9))
        })
    };
    for function in everywhere(make) {
        let results: (Array2<i32>, Array2<i32>, Array2<i32>) = function.call(&x)?;
        assert_eq!((&results.0, &results.1, &results.2), (&rotated, &rolled, &padded));
    }
    Ok(())
}

#[test]
fn ranges_and_random_numbers() -> fuselane::Result<()> {
    let make =
        || fuse(|[x, seed]| (Expr::arange::<f32>(1, 0.5, 1000) + x, x.rand_like(seed), (x + 1).dropout(0.5, seed)));
    let (zeros, mut draws) = ([0.0_f32; 1000], Vec::new());
    for function in everywhere(make) {
        let (range, uniform, kept): (Vec<f32>, Vec<f32>, Vec<f32>) = function.call((&zeros, 7))?;
        assert!(range.iter().zip(0_u16..).all(|(&value, k)| value == 1.0 + 0.5 * f32::from(k)));
        assert!(
            (uniform.iter().sum::<f32>() - 500.0).abs() < 40.0 && (kept.iter().sum::<f32>() - 1000.0).abs() < 130.0
        );
        assert_ne!(function.call::<(Vec<f32>, Vec<f32>, Vec<f32>)>((&zeros, 8))?.1, uniform);
        draws.push(uniform);
    }
    assert!(draws.iter().all(|uniform| *uniform == draws[0]));
    Ok(())
}

#[test]
fn first_and_second_derivatives() -> fuselane::Result<()> {
    let (x, gain, ones) = (array![[1.0, 2.0], [3.0, 4.0]], [2.0, -1.0], Array2::<f64>::ones((2, 2)));
    for function in everywhere(|| fuse(|[x, gain]| x.pow(3) * gain)) {
        let (dx, dgain): (Array2<f64>, Vec<f64>) = function.vjp().call((&x, &gain, &ones))?;
        assert_eq!((dx, dgain), (array![[6.0, -12.0], [54.0, -48.0]], vec![28.0, 72.0]));
        // The derivatives of the sum of `dx`, which is `3 x^2 gain`.
        let (dx, dgain, _): (Array2<f64>, Vec<f64>, Array2<f64>) =
            function.vjp().vjp().call((&x, &gain, &ones, &ones, &[0.0, 0.0]))?;
        assert_eq!((dx, dgain), (array![[12.0, -12.0], [36.0, -24.0]], vec![30.0, 60.0]));
    }
    Ok(())
}

#[test]
fn reductions_agree_with_ndarray() -> fuselane::Result<()> {
    let x = Array2::from_shape_fn((70, 300), |(row, column)| ((row * 37 + column * 101) % 257) as f64 / 64.0);
    let exponentials = x.exp();
    let softmax = &exponentials / &exponentials.sum_axis(Axis(1)).insert_axis(Axis(1));
    let place = |row: &[f64]| row.iter().position(|value| row.iter().all(|other| other <= value)).unwrap() as i64;
    let places: Vec<i64> = x.as_slice().unwrap().chunks(300).map(place).collect();
    let make = || fuse(|[x]| (x.sum(0), x.argmax(-1), x.softmax(1), x.var(Keep([0, 1]), 1.0)));
    for function in everywhere(make) {
        let results: (Vec<f64>, Vec<i64>, Array2<f64>, Array2<f64>) = function.call(&x)?;
        assert_eq!((&results.0, &results.1), (&x.sum_axis(Axis(0)).to_vec(), &places));
        assert!((results.2 - &softmax).iter().all(|error| error.abs() < 1e-16));
        assert!((results.3[(0, 0)] - x.var(1.0)).abs() < 1e-12);
    }
    Ok(())
}

#[test]
fn norm_layers_and_losses_by_hand() -> fuselane::Result<()> {
    let (x, labels) = (array![[1.0, 3.0], [5.0, 5.0]], [0, 1]);
    let layers = fuse(|[x]| {
        [
            x.layer_norm(-1, 3),
            x.rms_norm(-1, 11),
            x.batch_norm(None, None, 0),
            x.group_norm(1, None, 3),
            x.normalize(1, 1.0, 0),
        ]
    });
    type Values = Vec<f64>;
    let (layer, rms, batch, group, unit): (Values, Values, Values, Values, Values) = layers.call(&x)?;
    assert_eq!(
        (&layer, &batch, &unit),
        (&vec![-0.5, 0.5, 0.0, 0.0], &vec![-1.0, -1.0, 1.0, 1.0], &vec![0.25, 0.75, 0.5, 0.5])
    );
    assert_eq!((&rms[..2], group), (&[0.25, 0.75][..], layer));
    let loss = fuse(|[x, labels]| x.cross_entropy(labels, None, 0.0));
    assert_eq!(loss.call::<Vec<f64>>((&x, &labels))?[1], 2_f64.ln());
    assert_eq!(loss.vjp().call::<Vec<f64>>((&x, &labels, &[0.0, 1.0]))?[2..], [0.5, -0.5]);
    Ok(())
}

#[test]
fn the_reduce_family() -> fuselane::Result<()> {
    for length in [1, 15, 33, 1000, 100_003] {
        let x: Vec<i64> = (1..=length).collect();
        let ((low, high), cap) = (fuselane::reduce2(&x, None, Expr::minimum, Expr::maximum)?, length * 7);
        assert_eq!((low, high, fuselane::reduce(&x, None, |a, b| a ^ b)?), (1, length, x.iter().fold(0, |a, b| a ^ b)));
        let capped = fuselane::map_reduce::<i64>(&x, None, |x| x * 2, |a, b| (a + b).minimum(cap))?;
        assert_eq!(capped, if length == 1 { 2 } else { cap });
        let cubes = fuselane::map3_reduce(&x, &x, &x, Some(0), |a, b, c| a * b * c % 1000, |a, b| a + b)?;
        assert_eq!(x.iter().map(|x| x.pow(3) % 1000).sum::<i64>(), cubes);
    }
    assert_eq!(fuselane::reduce(&[], Some(1.0), |a, b| a * b)?, 1.0);
    let message = fuselane::reduce::<f32>(&[], None, |a, b| a * b).unwrap_err().to_string();
    assert!(message.contains("of no elements"), "{message}");
    Ok(())
}

#[test]
fn interleaved_views_of_one_array() {
    for function in everywhere(|| fuse(|[x, y]| x + y)) {
        let mut array = Array2::from_shape_fn((50, 2), |(row, column)| (row * 10 + column) as i32);
        let (even, odd) = array.multi_slice_mut((s![.., 0], s![.., 1]));
        function.call_in_place(even, odd.view()).unwrap();
        assert_eq!(array, Array2::from_shape_fn((50, 2), |(row, column)| (row * 10 * (2 - column) + 1) as i32));
    }
}

#[test]
fn maps_see_captured_values_change() {
    let x: Vec<f64> = (0..100_000).map(f64::from).collect();
    for (gain, exponent) in [(2.0, 2), (-0.5, 2), (3.0, 3)] {
        let y: Vec<f64> = fuselane::map(&x, |x| x.pow(exponent) * gain).unwrap();
        assert!(y.iter().zip(&x).all(|(y, x)| *y == x.powi(exponent) * gain));
    }
}

#[test]
fn the_map_family() -> fuselane::Result<()> {
    let (mut a, b, c, mask) = ([1, 2], [10, 20], [0.5_f32, 0.25], [true, false]);
    assert_eq!(fuselane::map3::<f32>(&a, &b, &c, |a, b, c| (a + b) * c)?, [5.5, 5.5]);
    assert_eq!(fuselane::map4::<f32>(&a, &b, &c, &mask, |a, b, c, mask| mask.select(a + b, c))?, [11.0, 0.25]);
    let mut out = [0.0_f32; 2];
    fuselane::map2_into(&a, &c, &mut out, |a, c| a - c)?;
    fuselane::map2_in_place(&mut a, &b, |a, b| b - a)?;
    fuselane::map_in_place(&mut a, |a| -a)?;
    assert_eq!((out, a), ([0.5, 1.75], [-9, -18]));
    assert_eq!(fuselane::map::<f32>(&[0.0_f32; 0], Expr::exp)?, []);
    Ok(())
}

#[test]
fn bad_calls_are_errors_and_write_nothing() {
    let (add, mut out) = (fuse(|[a, b]| a + b), [7; 3]);
    let mut stray = None;
    fuse(|[x]| *stray.insert(x));
    let failures = [
        (add.call_into((&[1, 2, 3], &[1, 2]), &mut out), "`add` cannot broadcast shapes [3] and [2] together"),
        (add.call_into((&[1, 2], 1), &mut out), "cannot fit a value of shape [2] into shape [3]"),
        (add.call_into(&[1, 2, 3], &mut out), "the function has 2 parameters, but the call has 1"),
        (add.call_into((&[1, 2, 3], 0.5), &mut out), "result 0 is float32, but the array for it holds int32"),
        (add.call_into((&[1, 2, 3], 1_i64 << 40), &mut out), "1099511627776 does not fit in int32"),
        (add.call::<Array2<i32>>((&[1], 1)).map(drop), "does not fit an array of 2 dimensions"),
        (add.call::<DeviceBuffer<i32>>((&[1], 1)).map(drop), "different devices"),
        (fuselane::map2_in_place(&mut out, &[1], |a, b| a + b), "the lengths 3 and 1 should be equal"),
        (fuselane::map_in_place(&mut out, Expr::silu), "`silu` is not defined for int32"),
        (fuselane::map_in_place(&mut out, |x| x.reshape(&[2, -1])), "[2, -1]"),
        (fuselane::map_in_place(&mut out, |x| x.flip(1)), "dimension 1"),
        (fuselane::map_in_place(&mut out, |x| x.sum(2)), "cannot reduce dimension 2"),
        (add.vjp().call_into((&[1, 2, 3], 1), &mut out), "parameters"),
        (fuselane::map_in_place(&mut out, |x| x + stray.unwrap()), "outside the closure that made it"),
    ];
    for (outcome, expected) in failures {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    assert_eq!(out, [7; 3]);
}

#[test]
fn a_long_closure_runs_up_to_the_limit() {
    let count_to = |steps| fuse(|[x, one]| (0..steps).fold(x, |x, _| x + one)).call::<Vec<i32>>((&[0], &[1]));
    assert_eq!(count_to(20_000).unwrap(), [20_000]);
    assert!(matches!(count_to(300_000), Err(Error::Limit { what: "operations", .. })));
}

#[test]
fn a_missing_gpu_is_an_error() {
    let error = DeviceBuffer::from_slice(999, &[1.0_f32]).unwrap_err();
    assert!(matches!(error, Error::Cuda(_)) && error.to_string().to_lowercase().contains("cuda"), "{error}");
}

#[test]
#[ignore = "needs a GPU"]
fn device_buffers() -> fuselane::Result<()> {
    let values: Vec<f32> = (0..3003).map(|k| k as f32 / 100.0 - 15.0).collect();
    let (mut x, bias) = (DeviceBuffer::from_slice(0, &values)?.reshape(&[1001, 3])?, [1.0_f32, 2.0, 3.0]);
    let function = fuse(|[x, bias, gain]| (x + bias).silu() * gain);
    let expected: Vec<f32> = function.call((&Array2::from_shape_vec((1001, 3), values).unwrap(), &bias, 2.0))?;

    assert!(matches!(function.call_in_place(&mut x, (&bias, 2.0)), Err(Error::Devices(..))));
    let bias = DeviceBuffer::from_slice(0, &bias)?;
    let y: DeviceBuffer<f32> = function.call((&x, &bias, 2.0))?;
    function.call_in_place(&mut x, (&bias, 2.0))?;
    fuselane::synchronize()?;
    assert_eq!((y.shape(), bits(&y.to_vec()?), bits(&x.to_vec()?)), (&[1001, 3][..], bits(&expected), bits(&expected)));
    let gradients = fuse(|[x, bias]| x * bias).vjp();
    let ones = DeviceBuffer::from_slice(0, &[1.0_f32; 3003])?.reshape(&[1001, 3])?;
    let (_, sums): (DeviceBuffer<f32>, DeviceBuffer<f32>) = gradients.call((&ones, &bias, &ones))?;
    assert_eq!(sums.to_vec()?, [1001.0; 3]);
    let empty: DeviceBuffer<f32> = function.call((&DeviceBuffer::<f32>::from_slice(0, &[])?, 1.0, 2.0))?;
    assert_eq!(empty.to_vec()?, []);
    Ok(())
}
