//! The optimizers from Rust, against their formulas in plain loops.

use fuselane::ndarray::{Array2, array};
use fuselane::optim::{Adagrad, AdamW, Lamb, Optimizer, Sgd};
use fuselane::{DeviceBuffer, Result, fuse};

fn wave(count: usize, phase: usize) -> Vec<f64> {
    (0..count).map(|k| ((k + 7 * phase) as f64).sin()).collect()
}

fn assert_close(actual: &[Vec<f64>], expected: &[Vec<f64>]) {
    let pairs = actual.concat().into_iter().zip(expected.concat());
    pairs.for_each(|(actual, expected)| assert!((actual - expected).abs() < 1e-12, "{actual} is not {expected}"));
}

const SIZES: [usize; 4] = [1, 70_001, 33, 0];
const ADAM: AdamW = AdamW { lr: 0.1, beta1: 0.9, beta2: 0.999, eps: 1e-8, weight_decay: 0.01, amsgrad: false };

/// Three steps of [`ADAM`] with the norm clipped to 1.
fn adam_by_hand() -> [Vec<f64>; 4] {
    let mut params = SIZES.map(|count| wave(count, 0));
    let mut moments = SIZES.map(|count| vec![(0.0, 0.0); count]);
    for step in 1..4 {
        let grads = SIZES.map(|count| wave(count, step));
        let norm = grads.concat().iter().map(|grad| grad * grad).sum::<f64>().sqrt();
        let elements = params.iter_mut().flatten().zip(moments.iter_mut().flatten());
        for ((param, (mean, square)), grad) in elements.zip(grads.concat()) {
            let grad = grad / (norm + 1e-6);
            (*mean, *square) = (0.9 * *mean + 0.1 * grad, 0.999 * *square + 0.001 * grad * grad);
            let [first, second] = [0.9_f64, 0.999].map(|beta| 1.0 - beta.powi(step as i32));
            *param = *param * 0.999 - 0.1 * *mean / first / ((*square / second).sqrt() + 1e-8);
        }
    }
    params
}

#[test]
fn adam_with_clipping() -> Result<()> {
    let (mut params, mut optimizer) = (SIZES.map(|count| wave(count, 0)), Optimizer::new(ADAM));
    optimizer.max_grad_norm = Some(1.0);
    for step in 1..4 {
        optimizer.step(params.iter_mut().zip(&SIZES.map(|count| wave(count, step))))?;
    }
    assert_close(&params, &adam_by_hand());
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn adam_on_device_buffers() -> Result<()> {
    let buffers = |phase| SIZES.map(|count| DeviceBuffer::from_slice(0, &wave(count, phase)).unwrap());
    let (mut params, mut optimizer) = (buffers(0), Optimizer::new(ADAM));
    optimizer.max_grad_norm = Some(1.0);
    for step in 1..4 {
        optimizer.step(params.iter_mut().zip(&buffers(step)))?;
    }
    assert_close(&params.map(|param| param.to_vec().unwrap()), &adam_by_hand());
    Ok(())
}

#[test]
fn a_gradient_with_other_strides_and_a_state_that_is_restored() -> Result<()> {
    let (mut param, grad) = (Array2::<f32>::zeros((2, 2)), array![[3.0_f32, -3.0], [0.0, 3.0]].reversed_axes());
    let mut optimizer = Optimizer::new(Adagrad { lr: 1.0, ..Adagrad::default() });
    optimizer.step([(&mut param, &grad)])?;
    assert_eq!(param, array![[-1.0, 0.0], [1.0, -1.0]]);

    let (sum, copy) = (&mut optimizer.states()[0][0], fuse(|[x]| x));
    assert_eq!((sum.name(), copy.call::<Vec<f32>>(&*sum)?), ("sum", vec![9.0, 0.0, 9.0, 9.0]));
    copy.call_into(&Array2::from_elem((2, 2), 27.0_f32), sum)?;
    optimizer.step([(&mut param, &grad)])?;
    assert_eq!(param, array![[-1.5, 0.0], [1.5, -1.5]]);
    Ok(())
}

#[test]
fn lamb_steps_by_the_norm_of_its_parameter() -> Result<()> {
    let mut param = [vec![3.0, 4.0]];
    let rule = Lamb { lr: 0.1, eps: 1e-30, weight_decay: 0.0, ..Lamb::default() };
    Optimizer::new(rule).step([(&mut param[0], &vec![0.0, -2.0])])?;
    assert_close(&param, &[vec![3.0, 4.5]]);
    Ok(())
}

#[test]
fn bad_input_changes_nothing() {
    let (mut params, grads) = ([vec![1.0_f32], vec![1.0]], [vec![1.0_f32], vec![1.0, 2.0]]);
    let error = Optimizer::new(Sgd::default()).step(params.iter_mut().zip(&grads)).unwrap_err();
    assert!(error.to_string().contains("[2]"), "{error}");
    let error = Optimizer::new(Sgd { lr: -1.0, ..Sgd::default() }).step([(&mut params[0], &grads[0])]).unwrap_err();
    assert!(error.to_string().contains("lr"), "{error}");
    assert_eq!(params, [[1.0], [1.0]]);
}
