//! Gathers, scatters and segments from Rust on every back end, against plain loops.

use fuselane::ndarray::{Array2, array};
use fuselane::{Backend, By, DeviceBuffer, Error, Function, Reduce, Segments, fuse};
use proptest::prelude::*;

fn everywhere(make: impl Fn() -> Function) -> Vec<Function> {
    let backends = Backend::CPUS.into_iter().chain([Backend::SimulatedGpu(90)]);
    backends.filter_map(|backend| make().on(backend).ok()).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn segments_agree_with_a_loop(pairs in prop::collection::vec((0..4_i32, -50..50_i64), 0..1500), size in 4..9_usize) {
        let (index, x): (Vec<i32>, Vec<i64>) = pairs.iter().copied().unzip();
        let (mut sums, mut winners) = (vec![0; size], vec![x.len() as i64; size]);
        for (place, &(segment, value)) in pairs.iter().enumerate() {
            sums[segment as usize] += value;
            let winner = &mut winners[segment as usize];
            *winner = if x.get(*winner as usize).is_none_or(|&best| value > best) { place as i64 } else { *winner };
        }
        let spread: Vec<i64> = index.iter().map(|&segment| sums[segment as usize]).collect();
        let both = |x: fuselane::Expr, by| (x.sum(by), x.argmax(by), x.sum(by).spread(by));
        let (segments, expected) = (Segments::new(&index, size)?, (sums, winners, spread));
        for function in everywhere(|| fuse(|[x, index]| both(x, By::index(index, size)))) {
            prop_assert_eq!(&function.call::<(Vec<i64>, Vec<i64>, Vec<i64>)>((&x, &index))?, &expected);
        }
        for function in everywhere(|| fuse(|[x, segments]| both(x, By::segments(segments)))) {
            prop_assert_eq!(&function.call::<(Vec<i64>, Vec<i64>, Vec<i64>)>((&x, &segments))?, &expected);
        }
    }
}

#[test]
fn sums_by_index_may_replace_what_a_later_kernel_reads() -> fuselane::Result<()> {
    let make = || {
        fuse(|[x, y, index]| {
            let sums = x.sum(By::index(index, 3));
            (sums, y + x * sums.amax(..))
        })
    };
    for function in everywhere(make) {
        let (mut x, mut y) = ([1, 2, 4], [0, 0, 0]);
        function.call_in_place((&mut x, &mut y), &[2, 0, 0])?;
        assert_eq!((x, y), ([6, 0, 1], [6, 12, 24]));
    }
    Ok(())
}

#[test]
fn gathers_and_scatters_by_hand() -> fuselane::Result<()> {
    let (x, index) = (array![[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]], array![[2, 2], [0, 1]]);
    let make = || {
        fuse(|[x, index]| {
            let taken = x.gather(1, index);
            [
                taken,
                x.scatter(1, index, 0),
                x.scatter_add(1, index, taken),
                (-x).scatter_reduce(1, index, taken, Reduce::Mean, false),
            ]
        })
    };
    for function in everywhere(make) {
        let (taken, cleared, added, means): (Array2<f64>, Array2<f64>, Array2<f64>, Array2<f64>) =
            function.call((&x, &index))?;
        assert_eq!((taken, cleared), (array![[3.0, 3.0], [4.0, 5.0]], array![[1.0, 2.0, 0.0], [0.0, 0.0, 6.0]]));
        assert_eq!(
            (added, means),
            (array![[1.0, 2.0, 9.0], [8.0, 10.0, 6.0]], array![[-1.0, -2.0, 3.0], [4.0, 5.0, -6.0]])
        );
    }
    assert_eq!(fuse(|[x, i, j]| x.take_at(0, [i, j])).call::<Vec<f64>>((&x, &[1, 0], &[2]))?, [6.0, 3.0]);
    Ok(())
}

#[test]
fn first_and_second_derivatives_of_a_product() -> fuselane::Result<()> {
    let (x, segments) = ([0.0, 2.0, 3.0, 5.0], Segments::from_offsets(&[0, 3, 4], 4)?);
    let gradient = fuse(|[x, segments]| x.prod(By::segments(segments))).vjp();
    assert_eq!(gradient.call::<Vec<f64>>((&x, &segments, &[1.0, 7.0]))?, [6.0, 0.0, 0.0, 7.0]);
    let (second, _): (Vec<f64>, Vec<f64>) = gradient.vjp().call((&x, &segments, &[1.0, 7.0], &[1.0, 0.0, 0.0, 0.0]))?;
    assert_eq!(second, [0.0, 3.0, 2.0, 0.0]);
    Ok(())
}

#[test]
fn bad_indices_change_nothing() -> fuselane::Result<()> {
    let (mut out, sum) = ([7; 2], fuse(|[x, segments]| x.sum(By::segments(segments))));
    let failures = [
        (fuse(|[out, i]| out + out.take(0, i)).call_in_place(&mut out, &[0, 2]), "index 2 is out of bounds for size 2"),
        (fuse(|[out, i]| out.scatter_add(0, i, i)).call_in_place(&mut out, &[0, -1]), "index -1 is out of bounds"),
        (
            fuse(|[x, offsets]| x.sum(By::offsets(offsets))).call_into((&[1, 2], &[0, 2, 1]), &mut out),
            "must not decrease",
        ),
        (sum.call_into((&[1, 2, 3], &Segments::new(&[0, 1], 2)?), &mut out), "does not fit"),
        (sum.call_into((&[1, 2], &[0, 1]), &mut out), "in the place of `Segments`"),
        (Segments::from_offsets(&[0, 1], 2).map(drop), "must run from 0"),
        (Segments::new(&[0.5], 2).map(drop), "must hold integers"),
    ];
    for (outcome, expected) in failures {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    assert_eq!(out, [7; 2]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn device_buffers() -> fuselane::Result<()> {
    let segments = Segments::new(&DeviceBuffer::from_slice(0, &[1, 0, 1])?, 2)?;
    let x = DeviceBuffer::from_slice(0, &[1.0_f32, 2.0, 4.0])?;
    let means: DeviceBuffer<f32> = fuse(|[x, segments]| x.mean(By::segments(segments))).call((&x, &segments))?;
    assert_eq!(means.to_vec()?, [2.0, 2.5]);
    Segments::new(&DeviceBuffer::from_slice(0, &[5])?, 2)?;
    assert!(matches!(fuselane::synchronize(), Err(Error::Index(_))));
    fuselane::synchronize()
}
