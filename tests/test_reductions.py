"""Reductions: their values on every schedule, their types, their order of combining, and their kernels."""

import itertools
import math
import random
import warnings

import fuselane as fl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import COMPLEX, DTYPES, FLOATS, assert_same, sample, using
from torch.testing import assert_close

# Everything, rows short and long, columns, and several dimensions.
SHAPES = [
    ((1000,), 0), ((70_001,), 0), ((50, 3), 1), ((9, 33), 1), ((5, 1024), 1), ((2, 5000), 1), ((300, 70), 0),
    ((20, 130), 0), ((3000, 3), 0), ((4, 5, 6), (0, 2)), ((6, 20, 7, 7), (0, 2, 3)), ((7, 40, 9), 1), ((5, 1), 1),
]  # fmt: skip


def all_kinds(x, dim):
    flat = [x.argmax(dim), *x.min(dim)] if type(dim) is int else []
    spread = [x.var(dim, correction=0), x.logsumexp(dim), x.norm(3, dim), x.mean(dim)] if x.is_floating_point() else []
    return x.sum(dim), x.amax(dim), (x > 4).any(dim), x.count_nonzero(dim), *flat, *spread


@pytest.mark.parametrize(("shape", "dim"), SHAPES)
@pytest.mark.parametrize("dtype", [torch.int8, torch.float32, torch.float64])
def test_every_schedule(backend, shape, dim, dtype):
    x = sample(dtype, *shape)
    order = tuple(range(x.ndim))[::-1]
    for laid_out in (x, x.permute(order).contiguous().permute(order), torch.stack([x, x], -1)[..., 1]):
        actual = backend.run(lambda x: all_kinds(x, dim), laid_out)
        for ours, exact in zip(actual, all_kinds(x.double() if dtype in FLOATS else x, dim), strict=True):
            tolerance = 3 * math.sqrt(x.numel()) * torch.finfo(dtype).eps if dtype in FLOATS else 0
            assert_close(ours, exact.to(ours.dtype), rtol=4 * tolerance**1.5, atol=4 * tolerance)


NAMES = "sum prod mean amax amin argmax argmin any all count_nonzero var std logsumexp nansum nanmean"


def as_complex(result):
    return result.cdouble() if isinstance(result, torch.Tensor) else np.asarray(result, complex)


def outcome(function, *arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return function(*arguments)
        except (RuntimeError, TypeError):
            return None


@pytest.mark.parametrize("name", NAMES.split())
def test_types_are_the_libraries(name):
    for dtype, dim in itertools.product([*DTYPES, *COMPLEX[1:], torch.uint32], [0, (0, 1)]):
        x = torch.tensor([[3, 1, 2], [0, 5, 1]]).to(dtype)
        cases = [(torch, x), *([(np, x.numpy())] if dtype != torch.bfloat16 and hasattr(np, name) else [])]
        for library, array in cases:
            expected = outcome(getattr(library, name), array, dim)
            if expected is not None:
                is_break = dtype in COMPLEX and name in ("amax", "amin", "argmax", "argmin", "logsumexp")
                actual = outcome(fl.fuse(getattr(library, name), strict=not is_break), array, dim)
                assert (type(actual), actual.dtype) == (type(expected), expected.dtype), (library.__name__, dtype)
                assert_close(as_complex(actual), as_complex(expected), rtol=0.01, atol=0)


TORCH_FORMS = [
    lambda x: (x.sum(), x.sum(()), torch.sum(x, axis=1, keepdims=True), x.sum([0, -1], dtype=torch.float32)),
    lambda x: (
        x.max(),
        x.min(1).values,
        torch.max(x, 0, True).indices,
        torch.max(x, -x),
        x.detach().aminmax(dim=1).max,
    ),
    lambda x: (x.var(False), x.std(1, True, True), *torch.var_mean(x, (0, 2), correction=2), *torch.std_mean(x)),
    lambda x: (x.norm(), x.norm(1, 1), torch.linalg.norm(x, dim=0), torch.linalg.vector_norm(x, -math.inf, (0, 1))),
    lambda x: (
        x.norm(0).detach(),
        x.norm(-1.5, 0),
        x.argmax(),
        x.argmin(keepdim=True),
        x.all(dim=()),
        x[0, 0, 0].sum(0),
    ),
    lambda x: (x.softmax(0), F.log_softmax(x, 1), F.softmax(x, dim=-1, dtype=torch.float32), F.normalize(x, 1, 2)),
    lambda x: (F.layer_norm(x, (6, 5), x[0], x[1]), F.rms_norm(x, [5], x[0, 0]), F.group_norm(x, 3, x[0, :, 0])),
    lambda x: (F.batch_norm(x, x[0, :, 0].detach(), x[1, :, 0].detach().exp(), x[2, :, 0]), F.mse_loss(x, x.flip(0))),
    lambda x: (F.batch_norm(x, None, None, x[0, :, 0], x[1, :, 1], training=True), x.prod(1), x.relu().prod(2)),
    lambda x: (x.round().amax(1), x.round().max(), x.round().max(2).values, x.where(x > 0, math.nan).nansum(1)),
    lambda x: ((x - x.mean(0)).sum(1).softmax(-1) * x[:, 0], x.sum(2).sum(1).sum(0), x / x.sum(1, keepdim=True).amax()),
]


@pytest.mark.parametrize("function", TORCH_FORMS)
def test_torch_forms_and_their_gradients(backend, function):
    x = backend.put(sample(torch.float64, 4, 6, 5)).requires_grad_()
    actual, expected = fl.fuse(function, strict=True)(x), function(x)
    assert_close(actual, expected)
    for ours, theirs in zip(actual, expected, strict=True):
        if theirs.requires_grad:
            weights = torch.rand_like(theirs)
            gradients = (torch.autograd.grad(y, x, weights, retain_graph=True) for y in (ours, theirs))
            assert_close(*gradients, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.softmax(1), x.log_softmax(0), x.logsumexp(1), F.layer_norm(x, [4], x[0], x[1]), x.std(1)),
        lambda x: (x.norm(dim=1), F.normalize(x), F.rms_norm(x, [4]), x.amax(0), x.max(0)[0], x.prod(1), x.mean()),
        lambda x: F.cross_entropy(x, torch.arange(3), label_smoothing=0.2),
    ],
)
def test_second_derivatives(function):
    x = sample(torch.float64, 3, 4)
    x[0, 0] = x[1, 1] = x[1, 2] = 0
    assert torch.autograd.gradgradcheck(fl.fuse(function, strict=True), [x.requires_grad_()])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.sum(), x.mean(axis=(0, 2), keepdims=True), np.var(x, 1, ddof=1), x.std(), np.sum(x, axis=())),
        lambda x: (x.max(-1), np.ptp(x, 0), x.argmin(), np.linalg.norm(x, 1, axis=1), np.linalg.vector_norm(x)),
        lambda x: (np.nanmean(np.where(x > 0, x, np.nan), (0, 1)), (x > 0).sum(dtype=np.int8), np.linalg.norm(x)),
    ],
)
def test_numpy_forms(function):
    x = sample(torch.float64, 4, 6, 5).numpy().T
    for actual, expected in zip(fl.fuse(function, strict=True)(x), function(x), strict=True):
        assert (type(actual), actual.dtype, actual.shape) == (type(expected), expected.dtype, expected.shape)
        np.testing.assert_allclose(actual, expected, rtol=1e-12)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("shape", [(7,), (6, 40), (3, 5, 4), (3, 20_001)])
def test_cross_entropy(backend, shape, reduction):
    x, dim = backend.put(sample(torch.float64, *shape)).requires_grad_(), int(len(shape) > 1)
    labels, weight = (
        torch.randint_like(x.sum(dim), 5).long(),
        torch.rand_like(x.movedim(dim, 0).flatten())[: shape[dim]],
    )
    fused = fl.fuse(F.cross_entropy, strict=True)
    cases = [(labels, {}), (labels, {"ignore_index": 2, "weight": weight, "label_smoothing": 0.1})]
    for target, options in [*cases, (torch.rand_like(x), {"weight": weight, "label_smoothing": 0.3})]:
        ours, theirs = (f(x, target, reduction=reduction, **options) for f in (fused, F.cross_entropy))
        assert_close(ours, theirs, equal_nan=True)
        assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, theirs)), equal_nan=True)


@pytest.mark.parametrize(
    ("shape", "order"),
    [((2048, 64), (0, 1)), ((27, 171, 67), (0, 1, 2)), ((2048, 70), (1, 0)), ((64, 32, 80), (1, 0, 2))],
)
def test_the_gradients_of_a_norm_layers_parameters(backend, shape, order):
    def function(x, r, w, b):
        return F.layer_norm(x + r, w.shape, w, b)

    x = sample(torch.float64, *shape).permute(order).contiguous().permute(order)
    inputs = [backend.put(part).requires_grad_() for part in (x, x * x, *sample(torch.float64, 2, shape[-1]))]
    seed = torch.randn_like(inputs[0])
    assert_close(*(torch.autograd.grad(f(*inputs), inputs, seed) for f in (fl.fuse(function, strict=True), function)))


def test_masked_logits_and_classes_that_do_not_exist(backend):
    x, inf = torch.tensor([[0.0, -math.inf, 0]] * 4), math.inf
    losses = backend.run(lambda x, y: F.cross_entropy(x, y, reduction="none"), x, torch.tensor([0, 1, -100, 2]))
    assert_close(losses, torch.tensor([math.log(2), inf, 0, math.log(2)]))
    with pytest.raises(IndexError, match="class 4294967296 is out of bounds for 3 classes"):
        backend.run(F.cross_entropy, x, torch.tensor([0, 1, -100, 2**32]))
        fl.synchronize()
    x = torch.tensor([[-inf, -inf], [inf, 1], [inf, inf], [math.nan, 1], [-inf, 3], [1e30, 1e30]])
    for function in (torch.logsumexp, torch.softmax, torch.log_softmax):
        assert_close(backend.run(function, x, 1), function(x, 1), equal_nan=True)


def test_a_large_mean_does_not_cancel(backend):
    x = torch.tensor([[10000.0, 10001, 10002, 10003], [10000.1] * 4])
    expected = torch.tensor([[-1.3416, -0.4472, 0.4472, 1.3416], [0, 0, 0, 0]])
    assert_close(backend.run(fl.layer_norm, x, 4), expected, rtol=0, atol=1e-4)


def test_a_hundred_million_values_with_a_large_mean(backend):
    if backend.name.startswith(("portable", "simulated")):
        pytest.skip("it would take minutes in the interpreter")
    block = backend.put(torch.randn(10**6) + 10_000)
    total, variance, columns = backend.run(
        lambda x: (x.sum(), x.var(correction=0), x.sum(0)), block.repeat(100).view(-1, 4)
    )
    exact = block.double().cpu()
    assert_close(total.double(), 100 * exact.sum(), rtol=3e-7, atol=0)
    assert_close(columns.double(), 100 * exact.view(-1, 4).sum(0), rtol=3e-7, atol=0)
    assert_close(variance.double(), exact.var(correction=0), rtol=1e-6, atol=0)


@pytest.mark.parametrize(("shape", "dim"), [((2, 70_001), 1), ((1000, 37), 0), ((30, 3, 19), (0, 2))])
def test_the_variance_of_far_rows_takes_one_pass(backend, shape, dim):
    plain = torch.randn(shape)
    first_is_far, ramp = plain.clone(), torch.arange(plain.numel()).view(shape) + 1e6
    first_is_far.view(-1)[0] = 1e7
    fused = fl.fuse(lambda x: torch.var_mean(x, dim), strict=True)
    for x in (plain + 1e5, first_is_far, ramp, torch.full(shape, 1e30), plain * 1e-15):
        assert_close(fused(backend.put(x))[0].cpu().double(), x.double().var(dim), rtol=3e-6, atol=0)
    assert fused(backend.put(plain.where(plain < 0, math.inf)))[0].isnan().all()
    assert len(fused.explain(backend.put(plain)).kernels) == 1


def test_two_derivatives_of_the_variance_of_far_rows(device):
    x = torch.randn(300, 2, dtype=torch.float64, device=device, requires_grad=True)
    fused = fl.fuse(lambda x: x.std(0) + F.batch_norm(x, None, None, training=True)[:3], strict=True)
    assert torch.autograd.gradcheck(fused, x, fast_mode=True) and torch.autograd.gradgradcheck(fused, x, fast_mode=True)


def test_costly_work_on_a_stored_reduction_is_done_once(backend):
    fused = fl.fuse(lambda x: (x * (x.sum(1, keepdim=True) + 1).exp()).sum(0), strict=True)
    x = torch.randn(50, 3)
    assert ["exp" in kernel.name for kernel in fused.explain(backend.put(x)).kernels] == [True, False]
    assert_close(fused(backend.put(x)).cpu(), fused.__wrapped__(x.double()).float(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("length", [3, 50, 70_000])
def test_nan_and_the_first_of_a_tie_win(backend, length):
    x = torch.ones(length, 4)
    x[1:, 0], x[length // 2 :, 1], x[1, 2], x[:, 3] = math.nan, 2, math.nan, -math.inf
    for laid_out in (x, x.t().contiguous().t()):
        largest, places, overall = backend.run(lambda x: (x.amax(0), x.argmax(0), x[:, 1::2].argmax()), laid_out)
        assert_same(largest, torch.tensor([math.nan, 2, math.nan, -math.inf]))
        assert (places.tolist(), overall.item()) == ([1, length // 2, 1, 0], length // 2 * 2)


@pytest.mark.parametrize("length", [5, 33, 1000, 20_000, 70_001])
def test_a_row_has_the_same_bits_alone_and_in_any_batch(backend, length):
    def function(x):
        return x.sum(-1), x.var(-1), x.softmax(-1)

    x = sample(torch.float32, 20 if length < 2000 else 3, length)
    for batch, alone in zip(backend.run(function, x), backend.run(function, x[1]), strict=True):
        assert_same(batch[1], alone)


def test_the_bits_depend_on_neither_threads_nor_the_vector_unit():
    x, results = sample(torch.float32, 700, 900), []
    for name, threads in ((fl.info().cpu, 1), (fl.info().cpu, 3), ("avx2", 7), ("portable", 2)):
        fl.set_num_threads(threads)
        with using(name) as backend:
            results.append(backend.run(lambda x: (x.sum(), x.sum(0), x.var(1), x.t()[::2].logsumexp((0, 1))), x))
    fl.set_num_threads(torch.get_num_threads())
    for result in results[1:]:
        list(map(assert_same, result, results[0]))


def by_hand(x, w):
    centred = x - x.mean(-1, keepdim=True)
    exponentials = (x - x.amax(-1, keepdim=True)).exp()
    return centred * centred.square().mean(-1, keepdim=True).rsqrt() * w + exponentials / exponentials.sum(-1, True)


def test_what_shares_a_kernel():
    x, w = sample(torch.float32, 50, 300), sample(torch.float32, 300)
    for function in (by_hand, lambda x, w: torch.aminmax(x * w), lambda x, w: ((x - w) ** 2).sum()):
        fused = fl.fuse(function, strict=True)
        assert_close(fused(x, w), function(x, w))
        [kernel] = fused.explain(x, w).kernels
        # Partial results are read too.
        assert 1 <= kernel.bytes_read / (x.nbytes + w.nbytes) < 1.01
    explanation = fl.fuse(lambda x: (x - x.mean(0)).sum(1), strict=True).explain(x)
    assert len(explanation.kernels) == 2 and "a reduction over other elements" in str(explanation)


def test_llama_fuses_unchanged(backend):
    from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

    norm, x = LlamaRMSNorm(64).to(backend.device, torch.bfloat16), backend.put(sample(torch.bfloat16, 2, 5, 64))
    fused = fl.fuse(norm, strict=True)
    assert_close(fused(x), norm(x))
    assert len(fused.explain(x).kernels) == 1
    q, k, cos, sin = (backend.put(sample(torch.float32, 2, *heads, 5, 16)) for heads in ([4], [2], [], []))
    assert_close(fl.fuse(apply_rotary_pos_emb, strict=True)(q, k, cos, sin), apply_rotary_pos_emb(q, k, cos, sin))


def test_batch_norm_updates_its_running_statistics(backend):
    plain, fused = (torch.nn.BatchNorm2d(6).to(backend.device) for _ in range(2))
    fused = fl.fuse(fused, strict=True)
    for _ in range(3):
        x = backend.put(sample(torch.float32, 4, 6, 5, 5))
        assert_close(fused(x), plain(x))
    assert_close(fused.state_dict(), plain.state_dict())
    assert_close(fused.eval()(x), plain.eval()(x))


def test_autocast_types(backend):
    def function(x):
        return (
            x.sum(),
            x.prod(1),
            x.mean(),
            x.softmax(1),
            F.layer_norm(x, [5]),
            F.rms_norm(x, [5]),
            x.norm(),
            x.logsumexp(0),
            F.normalize(x),
            F.mse_loss(x, -x),
            F.cross_entropy(x, x[:, 0].long() * 0),
            F.group_norm(x, 1),
        )

    fused, x = fl.fuse(function, strict=True), backend.put(sample(torch.bfloat16, 4, 5))
    for is_enabled in (False, True, False):
        with torch.autocast(backend.device, torch.bfloat16, enabled=is_enabled):
            assert_close(fused(x), function(x), rtol=0.03, atol=0.02)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (math.sqrt(abs(x.sum())), round(x.mean().item(), 2), f"{x.max():.3f}", [0] * x[0].argmax()),
        lambda x: (x[0][x[0].argmin()], list(range((x > 0).sum())), x.std() > 1 and x.any(), max(x.min(), -1) + 0),
        lambda x: (x[: x[0].argmax()], float(x.sum()) + int(x.argmax()), str(x.max()), x.sum().shape),
    ],
)
@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_results_serve_as_numbers(function, convert):
    x = convert([[1.0, 3, -2], [4, 0, 6]])
    assert repr(fl.fuse(function)(x)) == repr(function(x))


def test_numpy_results_are_scalars_inside_too():
    def function(x):
        total = x.sum()
        return isinstance(total, np.floating), np.isscalar(total), {total: 1}, round(total, 1), total.is_integer()

    assert fl.fuse(function)(np.ones(3)) == function(np.ones(3))


@pytest.mark.parametrize("shape", [(6, 5), (40, 300), (3, 70_000), (700, 9)])
def test_updates_in_place(backend, shape):
    def function(x, y):
        x -= x.mean(0)
        x /= x.norm(dim=1, keepdim=True)
        y[:, 0] = y.sum(1)
        torch.amax(x, 0, out=y[1])

    fused, plain = ([backend.put(sample(torch.float64, *shape)) for _ in range(2)] for _ in range(2))
    list(map(torch.Tensor.copy_, fused, plain))
    fl.fuse(function, strict=True)(*fused)
    function(*plain)
    assert_close(fused, plain)


def test_reversed_repeated_and_unaligned_input():
    x = sample(torch.float64, 300, 50).numpy()
    unaligned = np.frombuffer(b"." + x.tobytes(), offset=1).reshape(x.shape)
    for array in (x[::-1, ::-2], np.broadcast_to(x[0], x.shape), np.broadcast_to(x[:, :1], x.shape), unaligned):
        for axis in (None, 0, 1):
            actual = fl.fuse(lambda x, axis: (x.sum(axis), x.argmax(axis)), strict=True)(array, axis)
            assert_close(actual, (array.sum(axis), array.argmax(axis)))


def test_empty_input_and_bad_dimensions():
    x = torch.zeros(0, 3)
    for name in ("sum", "prod", "mean", "any", "all", "logsumexp", "count_nonzero", "softmax"):
        for dim in (0, 1):
            assert_close(fl.fuse(getattr(fl, name), strict=True)(x, dim), getattr(torch, name)(x, dim), equal_nan=True)
    assert fl.amax(x, 1).shape == (0,) and fl.reduce(x, torch.mul, 1, 0).tolist() == [1, 1, 1]
    failures = {
        "`amax` of no elements": lambda: fl.amax(x, 0),
        "`argmin` of no elements": lambda: fl.argmin(x.numpy()),
        "`reduce` of no elements": lambda: fl.reduce(x, torch.mul),
        "dimension 2 of an array with 2": lambda: fl.sum(x, 2),
        "dimension -2 is named twice": lambda: fl.fuse(np.mean)(x.numpy(), (0, -2)),
    }
    for message, call in failures.items():
        with pytest.raises(fl.DimensionError, match=message):
            call()
    with pytest.raises(fl.ShapeError, match="3 channels do not make 2 equal groups"):
        fl.group_norm(x, 2)
    with pytest.raises(fl.DTypeError, match="`mean` is not defined for int32"):
        fl.mean(x.int())


@pytest.mark.parametrize(("shape", "dim"), SHAPES)
def test_combiners_of_ones_own(backend, shape, dim):
    def pooled(a, b):
        return a[0] + b[0], (a[0] * a[1] + b[0] * b[1]) / (a[0] + b[0])

    def function(x, k):
        count, mean = fl.reduce((torch.ones_like(x), x), pooled, dim=dim)
        return (
            count,
            mean,
            fl.reduce(k, lambda a, b: (a + b) % 1009, 0, dim),
            fl.reduce(k > 90, torch.logical_or, dim=dim),
        )

    x, k = sample(torch.float64, *shape), sample(torch.int32, *shape).abs()
    expected = torch.ones_like(x).sum(dim), x.mean(dim), (k.sum(dim) % 1009).int(), (k > 90).any(dim)
    assert_close(backend.run(function, x, k), expected)


def test_a_combiner_sees_what_it_captures_change():
    def capped(a, b):
        return np.minimum(a + b, limit)

    inside = fl.fuse(lambda x: fl.reduce(x, capped), strict=True)
    for limit in (5, 70, 500):
        assert fl.reduce(np.ones(100), capped) == inside(np.ones(100)) == min(limit, 100)


def test_combiners_that_cannot_be_used():
    x = torch.ones(5, requires_grad=True)
    with pytest.raises(fl.GradientError, match="combiner"):
        fl.reduce(x, torch.add).backward()
    with pytest.raises(fl.TraceError, match="only its arguments, numbers and elementwise"):
        fl.reduce(x, lambda a, b: a + b + x[:1])
    with pytest.raises(fl.TraceError, match="higher kind"):
        fl.reduce(x.int(), lambda a, b: a / b)
    with pytest.raises(fl.TraceError, match="combiner"):
        fl.reduce(x, lambda a, b: a if a > b else b)


@pytest.mark.parametrize("seed", range(40))
def test_random_programs(backend, seed):
    rng = random.Random(seed)
    shape, steps = [rng.choice([1, 2, 5, 12, 36]) for _ in range(3)], []
    for _ in range(5):
        dim, dims = rng.randrange(3), rng.sample(range(3), rng.randrange(1, 4))
        steps.append(
            rng.choice(
                [
                    lambda x, y, dims=dims: x - y.sum(dims, keepdim=True),
                    lambda x, y, dims=dims: x.amax(dims, keepdim=True) + y[:1, :1, :1],
                    lambda x, y, dim=dim: x.argmin(dim, keepdim=True) * y,
                    lambda x, y, dim=dim: x.flip(dim) + y.roll(1, dim),
                    lambda x, y, dim=dim: torch.cat([x, -x * 2], dim).amin(dim, keepdim=True),
                    lambda x, y: x.mT.reshape(x.shape) * 3,
                ]
            )
        )

    def function(*values):
        for step in steps:
            values = (*values, step(*values[:-3:-1]))
        return values[-3:]

    x, y = sample(torch.int64, *shape), sample(torch.int64, *shape[::-1]).permute(2, 1, 0)
    assert_close(backend.run(function, x, y), function(x, y))


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
def test_numpy_reductions_into_a_lower_kind():
    def function(x, z):
        return x.var(dtype=np.int64), x.mean(dtype=np.int8), np.nansum(x, dtype=np.uint8), z.var(dtype=np.float32)

    x, z = np.array([0.75, 3.5, 9.25]), np.array([1 + 2j, -3j, 4])
    assert list(map(repr, fl.fuse(function)(x, z))) == list(map(repr, function(x, z)))


@pytest.mark.parametrize("length", [5, 100, 700, 70_001])
def test_the_first_of_equal_extremes_wins_in_any_order_of_memory(backend, length):
    def places(x):
        return (
            x.argmax(1),
            x.flip(1).argmax(1),
            (-x).argmin(1),
            x[1:].argmax(),
            x[1:].T.argmax(),
            x[1:].flip(0).argmax(),
        )

    x = torch.randint(3, (20, length)).float()
    x[0, [1, -2]], x[1], x[2, :-1] = math.nan, -math.inf, -math.inf
    for own in (x, x.T.contiguous().T):
        assert_close(backend.run(places, own), places(own))
