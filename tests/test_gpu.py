"""What only a GPU has: streams, graph capture, contexts. The PTX itself is checked without one too."""

import contextlib
import functools
import importlib.metadata
import re
import shutil
import subprocess
import threading

import fuselane as fl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fuselane._vocabulary import OPERATIONS
from support import ALL_DTYPES, DTYPES, FLOATS, sample, using
from torch.testing import assert_close
from workloads import workloads


def find_ptxas():
    return shutil.which("ptxas") or next(
        file.locate() for file in importlib.metadata.files("nvidia-cuda-nvcc") if file.name == "ptxas"
    )


def everything(a, b):
    compared = torch.where((a < b) | (a == b) ^ ~a.isnan(), a, b).maximum(b).minimum(a) * b + a
    if a.is_floating_point():
        compared = F.silu(a).lerp(b.tanh().exp(), 0.3).expm1().abs().rsqrt().sigmoid().nan_to_num() ** -3 / compared
    return tuple(compared.to(dtype) for dtype in DTYPES)


def layouts(dtype):
    yield sample(dtype, 1000), sample(dtype, 1000)
    yield sample(dtype, 1001)[1:], sample(dtype, 2000)[::2]
    yield sample(dtype, 50, 3), sample(dtype, 3)
    yield sample(dtype, 5, 6, 32), sample(dtype, 6, 1)
    yield sample(dtype, 64, 64), sample(dtype, 64, 64).t()
    yield sample(dtype, 2, 17, 33), sample(dtype, 2, 33, 17).mT
    yield torch.empty(2**31 + 9, dtype=torch.bool).as_strided((2, 8), (2**31, 1)), sample(dtype, 8)


def assemble(directory, architecture, kernels, may_spill=False):
    for code in (module for kernel in kernels for module in re.split(r"(?m)^(?=\.version)", kernel.code)[1:]):
        source = directory / "kernel.ptx"
        source.write_text(code)
        command = [find_ptxas(), "-v", f"-arch={architecture}", source, "-o", directory / "kernel.cubin"]
        finished = subprocess.run(command, capture_output=True, text=True)
        assert finished.returncode == 0, finished.stderr
        assert may_spill or " 0 bytes spill stores" in finished.stderr
        # Without a rounding, the assembler may contract or approximate. A quotient refines its reciprocal.
        code = code.replace("rcp.approx.ftz", "")
        assert not re.search(r"\b(add|sub|mul|div|fma|sqrt)\.f(32|64)|\.approx|\.ftz", code)


def kernels_of(architecture, function, *arguments):
    with using(f"simulated {architecture}"):
        return fl.fuse(function, strict=True).explain(*arguments).kernels


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.int64, torch.bfloat16, torch.float32])
def test_ptxas_takes_every_schedule_without_spills(tmp_path, architecture, dtype):
    for pair in layouts(dtype):
        assemble(tmp_path, architecture, kernels_of(architecture, everything, *pair))


@pytest.mark.parametrize("dtype", ALL_DTYPES)
def test_ptxas_takes_every_operation(tmp_path, dtype):
    def applied(name, x, y):
        return getattr(fl, name)(x, *[y for part in OPERATIONS[name].parameters.split() if "=" not in part])

    x, names = sample(dtype, 9), []
    for name in (name for name, entry in OPERATIONS.items() if entry.torch is not None):
        with contextlib.suppress(fl.DTypeError, fl.TraceError):
            fl.fuse(functools.partial(applied, name), strict=True).explain(x, x)
            names.append(name)
    assert len(names) > 25

    def function(x, y):
        drawn = [torch.rand_like(x), torch.randn_like(x)] if dtype in FLOATS else []
        return *(applied(name, x, y) for name in names), *drawn, fl.clock(x), fl.debug_print("%d \n", x)

    # Strided operands get one lane, which keeps the kernel small enough to assemble quickly.
    assemble(tmp_path, "sm_75", kernels_of("sm_75", function, x[:-1:2], x[1::2]), may_spill=True)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_ptxas_takes_gathers_and_segments_without_spills(tmp_path, architecture):
    def function(x, w, source, target):
        edges = fl.Segments(target, 600)
        return edges.sum(x[source] * edges.softmax(w)[:, None]), edges.argmax(x[source])

    arguments = torch.ones(600, 64), torch.ones(9000), *torch.randint(600, (2, 9000))
    assemble(tmp_path, architecture, kernels_of(architecture, function, *arguments))


def test_ptxas_spills_nothing_in_the_benchmarks(tmp_path):
    # `explain` runs the simulated kernels, so the arrays are smaller.
    for workload in workloads("cpu", shrink=32):
        assemble(tmp_path, "sm_90", kernels_of("sm_90", workload.formula.torch, *workload.make()))


@pytest.mark.parametrize("dtype", FLOATS)
def test_dense_arrays_move_sixteen_bytes_at_a_time(dtype):
    with using("simulated sm_90"):
        code = fl.fuse(torch.exp, strict=True).explain(sample(dtype, 1000)).kernels[0].code
    assert re.search(r"ld\.global\.(v4\.b32|v2\.b64)", code) and re.search(r"st\.global\.(v4\.b32|v2\.b64)", code)


def test_a_call_runs_on_the_current_stream(gpu):
    fused, x, side = (fl.fuse(lambda x: x * 2, strict=True), torch.zeros(1000, device="cuda"), torch.cuda.Stream())
    fused(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        y = fused(x.fill_(3))
    side.synchronize()
    assert y.unique().tolist() == [6]


def test_graph_capture_even_of_a_first_call(gpu):
    fused, x = (fl.fuse(lambda x: x[1:].add_(x[:-1].relu().square()) + 1, strict=True), torch.zeros(99, device="cuda"))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = fused(x)
    for value in (2.0, 3.0):
        x.fill_(value)
        graph.replay()
        assert y.unique().tolist() == [value + value**2 + 1]


def test_a_captured_graph_draws_new_numbers_on_each_replay(gpu):
    fused, x = fl.fuse(lambda x: F.dropout(x, 0.5), strict=True), torch.ones(1000, device="cuda")
    graph, draws = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        y = fused(x)
    for _ in range(2):
        graph.replay()
        draws.append(y.tolist())
    assert draws[0] != draws[1] and set(draws[0]) == {0, 2}


def test_reductions_on_two_streams_share_no_scratch_memory(gpu):
    fused, streams = fl.fuse(torch.sum, strict=True), [torch.cuda.Stream() for _ in range(2)]
    arrays = [torch.full((1 << 22,), value, device="cuda") for value in (1.0, 2.0)]
    torch.cuda.synchronize()
    sums = []
    for turn in range(200):
        with torch.cuda.stream(streams[turn % 2]):
            sums.append(fused(arrays[turn % 2]))
    torch.cuda.synchronize()
    assert torch.stack(sums).tolist() == [2**22, 2**23] * 100


def test_a_thread_without_a_context(gpu):
    x, results = torch.ones(10, device="cuda"), []
    thread = threading.Thread(target=lambda: results.append(fl.fuse(lambda x: x.add_(4), strict=True)(x)))
    thread.start()
    thread.join()
    fl.synchronize()
    assert results[0].tolist() == [5] * 10


def test_mismatched_devices_write_nothing(gpu):
    on_gpu, on_cpu = torch.ones(3, device="cuda"), torch.ones(3)
    with pytest.raises(fl.DeviceError, match="different devices, cuda:0 and cpu"):
        fl.fuse(lambda x, y: x.add_(1) * y)(on_gpu, on_cpu)
    with pytest.raises(fl.DeviceError, match="different devices"):
        fl.fuse(torch.exp)(on_gpu, out=on_cpu)
    assert on_gpu.tolist() == on_cpu.tolist() == [1, 1, 1]


def test_cpu_scalars_and_work_on_both_devices(gpu):
    def function(x, y, scale):
        return x * scale + scale * 2, (y + 1).to(x.device) * x, y * 3

    fused = fl.fuse(function)
    for scale in (2.0, 5.0):
        arguments = torch.randn(5, device="cuda"), torch.randn(5), torch.tensor(scale)
        assert_close(fused(*arguments), function(*arguments))


def test_autocast_types(gpu):
    def function(x):
        return x.exp(), x.tanh(), x**2, 1 / x, x.square(), x.rsqrt(), x.sqrt(), x.expm1(), x * x

    fused, x = fl.fuse(function, strict=True), torch.rand(5, device="cuda", dtype=torch.float16) + 1
    for is_enabled in (False, True, False):
        with torch.autocast("cuda", enabled=is_enabled):
            assert_close(fused(x), function(x))


def test_more_arguments_than_four_kilobytes(gpu):
    def function(x):
        for k in range(600):
            x = x + k
        return x

    assert fl.fuse(function, strict=True)(torch.zeros(9, device="cuda")).tolist() == [sum(range(600))] * 9


def test_cupy_streams_writes_and_breaks(gpu):
    cupy = pytest.importorskip("cupy", reason="CuPy is not installed")

    def function(x, y):
        assert isinstance(x, cupy.ndarray)
        x[::-1] += y.T * 2
        return cupy.sum(x * x, axis=0) + cupy.asarray(x)[0] + (x @ x)[0] + cupy.sin(y)[0] + captured * x[0], y.T + 1

    captured = cupy.arange(40.0)
    with cupy.cuda.Stream(non_blocking=True):
        x, y = (cupy.asarray(np.random.default_rng(seed).random((40, 40))) for seed in range(2))
        for actual, expected in zip(fl.fuse(function)(x.copy(), y), function(x, y), strict=True):
            assert type(actual) is cupy.ndarray and actual.strides == expected.strides
            assert_close(actual.get(), expected.get())


def test_a_scatter_with_a_size_does_not_wait_and_can_be_captured(gpu):
    x, index = torch.randn(9000, 8, device="cuda"), torch.randint(700, (9000,), device="cuda")
    functions = [
        fl.torch_scatter.scatter_mean,
        fl.torch_scatter.scatter_softmax,
        lambda x, i, dim, dim_size: fl.Segments(i, dim_size).max(x),
    ]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for function in functions:
            function(x, index, 0, dim_size=700)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [function(x, index, 0, dim_size=700) for function in functions]
    for changed in (index.sort().values, index.flip(0) // 100):
        index.copy_(changed)
        graph.replay()
        assert all(
            torch.equal(result, function(x, index, 0, dim_size=700))
            for result, function in zip(results, functions, strict=True)
        )


def test_a_bad_index_is_skipped_and_raised_once_by_a_later_call(gpu):
    x = torch.ones(3, device="cuda")
    result = fl.torch_scatter.scatter_sum(x, torch.tensor([0, 2, 1], device="cuda"), dim_size=2)
    assert result.tolist() == [1, 1]
    with pytest.raises(IndexError, match="index 2 is out of bounds for size 2"):
        fl.neg(x)
    assert fl.neg(x).tolist() == [-1] * 3


def test_a_scatter_places_every_element_past_two_to_the_31(gpu):
    count = 2**31 + 64
    ones, index = (
        torch.ones(count, dtype=torch.int8, device="cuda"),
        torch.zeros(count, dtype=torch.int32, device="cuda"),
    )
    index[0], index[-3:], ones[-1] = 2, 1, 5
    values, positions = fl.torch_scatter.scatter_max(ones, index, dim_size=3)
    assert (values.tolist(), positions.tolist()) == ([1, 5, 1], [1, count - 1, 0])
    rows = fl.torch_scatter.scatter_sum(ones.view(-1, 64), torch.arange(count // 64, device="cuda").flip(0), 0)
    assert (rows[0, -1].item(), rows[-1, -1].item(), rows.min().item()) == (5, 1, 1)
    del rows, index
    far = fl.torch_scatter.scatter_sum(ones[-2:], torch.tensor([3, count - 1], device="cuda"), dim_size=count)
    assert (far[3].item(), far[-1].item(), fl.sum(far).item()) == (1, 5, 6)
    assert fl.index_select(far, 0, torch.tensor([count - 1], device="cuda")).tolist() == [5]


def two_optimizers(kind, **options):
    """On the GPU and on the CPU, with the same parameters and gradients."""
    params = [torch.randn(shape) for shape in ((300, 7), (1,), (4099,))]
    sides = [[param.to(device, copy=True).requires_grad_() for param in params] for device in ("cuda", "cpu")]
    for ours, theirs in zip(*sides, strict=True):
        theirs.grad = torch.randn_like(theirs)
        ours.grad = theirs.grad.cuda()
    return sides, [kind(side, 0.1, **options) for side in sides]


@pytest.mark.parametrize("kind", ["Adagrad", "AdamW", "Lamb"])
def test_a_captured_step_follows_its_rate_and_waits_for_nothing(gpu, kind):
    (ours, theirs), (captured, plain) = two_optimizers(getattr(fl.optim, kind), max_grad_norm=1.0)
    captured.param_groups[0]["lr"] = rate = torch.tensor(0.1, device="cuda")
    scaler = torch.amp.GradScaler(init_scale=1.0)
    scaler.scale(rate)
    torch.cuda.set_sync_debug_mode("error")
    try:
        scaler.step(captured)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    plain.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured.step()
    for value in (0.5, 0.25):
        rate.fill_(value)
        graph.replay()
        plain.param_groups[0]["lr"] = value
        plain.step()
    assert_close([param.cpu() for param in ours], theirs)


def test_a_checkpoint_from_the_cpu_goes_on_on_the_gpu(gpu):
    (ours, theirs), (resumed, plain) = two_optimizers(fl.optim.NAdam)
    plain.step()
    resumed.load_state_dict(plain.state_dict())
    torch._foreach_copy_([param.data for param in ours], [param.data for param in theirs])
    for optimizer in (resumed, plain) * 2:
        optimizer.step()
    assert_close([param.cpu() for param in ours], theirs)


def test_one_norm_for_parameters_on_two_devices(gpu):
    params = [torch.zeros(1, device=device, requires_grad=True) for device in ("cuda", "cpu")]
    for param, grad in zip(params, (3.0, 4.0), strict=True):
        param.grad = torch.full_like(param, grad)
    fl.optim.SGD(params, 1.0, max_grad_norm=1.0).step()
    assert [param.item() for param in params] == pytest.approx([-0.6, -0.8])


@pytest.mark.parametrize("kind", ["Adagrad", "Lamb"])
def test_a_step_past_two_to_the_31_needs_no_temporary(gpu, kind):
    params = [torch.zeros(count, dtype=torch.bfloat16, device="cuda", requires_grad=True) for count in (2**31 + 1, 5)]
    for param in params:
        param.grad = torch.zeros_like(param)
        param.grad[-1] = 1
    optimizer = getattr(fl.optim, kind)(params, 0.5, max_grad_norm=10.0)
    optimizer.step()
    assert [(param[-2].item(), param[-1].item()) for param in params] == [(0, -0.5)] * 2
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < params[0].nbytes / 100
