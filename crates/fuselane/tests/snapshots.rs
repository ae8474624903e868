//! Generated code, kept so that a change to a schedule or an emitter shows in a diff.

use fuselane::ndarray::Array2;
use fuselane::{Backend, bf16, fuse};

#[test]
fn cpu_schedule() {
    let bias = fuse(|[x, bias]| (x + bias).relu()).on(Backend::Portable).unwrap();
    let report = bias.explain((&Array2::<f32>::zeros((4, 100)), &Array2::<f32>::zeros((4, 1)))).unwrap();
    insta::assert_snapshot!(report[0].ir);
}

#[test]
fn gpu_tile_schedule() {
    let x = Array2::<f32>::zeros((32, 32));
    let report = fuse(|[a, b]| a + b).on(Backend::SimulatedGpu(90)).unwrap().explain((&x, x.t())).unwrap();
    insta::assert_snapshot!(report[0].ir);
}

#[test]
fn ptx() {
    let report = fuse(|[x]| x * 2).on(Backend::SimulatedGpu(90)).unwrap().explain(&vec![bf16::ONE; 64]).unwrap();
    insta::assert_snapshot!(report[0].code);
}
