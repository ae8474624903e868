"""Each library's spellings, result types, and unusual arrays."""

import itertools
import operator

import fuselane as fl
import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import DTYPES, sample
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

NUMPY_DTYPES = [np.bool_, np.int32, np.int64, np.float16, ml_dtypes.bfloat16, np.float32, np.float64]

TORCH_SPELLINGS = [
    lambda a, b: torch.add(a, b, alpha=2) - torch.sub(a, other=b, alpha=0.5) + torch.rsub(a, 1),
    lambda a, b: 2 / a + (1 - b) * +a - abs(-b) + torch.div(a, b, rounding_mode=None) + a.true_divide(3),
    lambda a, b: a.abs() ** 0.5 + torch.pow(b.abs(), -0.5) + a.pow(exponent=3.0) + b**-2,
    lambda a, b: torch.clamp(a, min=b) + a.clip(max=0.5) + a.clamp_min(0) + torch.clamp_max(a, b) + a.clamp(-1, 1),
    lambda a, b: torch.max(a, b) - a.min(b) + torch.where(a > b, 1.0, b) + a.where(b <= 0, other=2),
    lambda a, b: F.silu(a) + F.relu(b) + F.sigmoid(a) + F.tanh(b) + torch.special.expit(a) + torch.special.expm1(b),
    lambda a, b: a.lerp(b, weight=0.7) + torch.nan_to_num(a / 0, posinf=1.0, neginf=-1.0),
    lambda a, b: a.double().to(b) + a.to("cpu", torch.float16).type_as(b) + a.long().type(torch.float32),
    lambda a, b: a.T.mT + a.permute(1, 0).swapaxes(0, 1) + b.select(0, -1).expand_as(a) + sum(a.unbind()) + sum(b),
    lambda a, b: np.sqrt(2) * a + b * np.float32(3) + torch.tensor(2.0, dtype=torch.float64) * a,
]
NUMPY_SPELLINGS = [
    lambda np, a, b: np.add(a, b) * np.subtract(a, 2) / np.multiply(3, b) + np.negative(a) + np.reciprocal(b),
    lambda np, a, b: np.exp(a) + np.expm1(b) + np.sqrt(np.abs(a)) + np.tanh(b) + np.square(a) + np.power(b, 3),
    lambda np, a, b: np.clip(a, -1, 1) + a.clip(max=0) + np.clip(a, b, None) + np.maximum(a, b) + np.minimum(a, 0),
    lambda np, a, b: np.where(np.logical_and(a > 0, ~(b > 0)), a, 0) + np.where(np.isfinite(a), 1, 2.5),
    lambda np, a, b: np.nan_to_num(a * np.inf, nan=1, posinf=2, neginf=3) + a.astype("int32") + b.astype(np.float16),
    lambda np, a, b: a.T.transpose(1, 0) + np.transpose(b, axes=(1, 0)).T + a[::-1, None, ::-1].squeeze(1),
    lambda np, a, b: np.broadcast_to(a[0], a.shape) * np.expand_dims(b[:, 0], -1) * np.float64(2),
]


@pytest.mark.parametrize("function", TORCH_SPELLINGS)
def test_torch_spellings(function):
    a, b = torch.randn(3, 4), torch.randn(3, 4)
    assert_close(fl.fuse(function, strict=True)(a, b), function(a, b))


@pytest.mark.parametrize("function", NUMPY_SPELLINGS)
def test_numpy_spellings(function):
    a, b = torch.randn(2, 3, 4).numpy()
    actual = fl.fuse(function, strict=True)(np, a, b)
    assert type(actual) is np.ndarray
    assert_close(actual, function(np, a, b))


@pytest.mark.parametrize("function", NUMPY_SPELLINGS)
def test_cupy_spellings(gpu, function):
    cupy = pytest.importorskip("cupy", reason="CuPy is not installed")
    a, b = torch.randn(2, 3, 4).numpy()
    for namespace in (cupy, np):
        actual = fl.fuse(function, strict=True)(namespace, cupy.asarray(a), cupy.asarray(b))
        assert type(actual) is cupy.ndarray
        assert_close(actual.get(), function(np, a, b))


@pytest.mark.parametrize("function", [operator.mul, operator.truediv, operator.lt], ids=lambda f: f.__name__)
def test_torch_result_types(function):
    tensors = [sample(dtype, *shape) for dtype in DTYPES for shape in ((2,), ())]
    fused = fl.fuse(function, strict=True)
    for a, b in itertools.product(tensors, [*tensors, True, 2, 2.5]):
        assert (fused(a, b).dtype, fused(b, a).dtype) == (function(a, b).dtype, function(b, a).dtype), (a, b)


@pytest.mark.parametrize("function", [np.multiply, np.divide, np.less, np.maximum], ids=lambda f: f.__name__)
def test_numpy_result_types(function):
    arrays = [np.ones(shape, dtype) for dtype in NUMPY_DTYPES for shape in ((2,), ())]
    fused = fl.fuse(function, strict=True)
    for a, b in itertools.product(arrays, [*arrays, True, 2, 2.5, np.float64(2), np.int32(2)]):
        if a.dtype == ml_dtypes.bfloat16 and type(b) is float:
            continue  # Releases of ml_dtypes disagree.
        actual, expected = fused(a, b), function(a, b)
        assert (type(actual), actual.dtype) == (type(expected), expected.dtype), (a, b)


def test_three_numpy_types_promote_in_any_order():
    functions = [np.clip, lambda *arrays: np.stack(arrays)]
    for function, dtypes in itertools.product(functions, itertools.permutations(["i1", "u1", "u2", "f2", "f4"], 3)):
        arrays = [np.ones(2, dtype) for dtype in dtypes]
        assert fl.fuse(function, strict=True)(*arrays).dtype == function(*arrays).dtype, dtypes


@pytest.mark.parametrize("function", [np.positive, lambda x: +x, np.copy, lambda x: x.copy(), lambda x: x.astype("f8")])
def test_copies_of_an_array_without_dimensions_are_scalars_as_in_numpy(function):
    assert type(fl.fuse(function, strict=True)(np.ones(()))) is type(function(np.ones(())))


def test_integers_become_floats_as_in_each_library():
    fused = fl.fuse(torch.exp, strict=True)
    assert fused(torch.ones(2, dtype=torch.int64)).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert fused(torch.ones(2, dtype=torch.int64)).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    for dtype in NUMPY_DTYPES:
        assert fl.fuse(np.exp, strict=True)(np.ones(2, dtype)).dtype == np.exp(np.ones(2, dtype)).dtype


def test_a_numpy_scalar_is_immutable():
    def function(x):
        total = first = x + 1
        total += 1
        return first, total

    assert fl.fuse(function, strict=True)(np.zeros(())) == (1, 2)


@pytest.mark.parametrize("length", [1, 33, 1000])
def test_unaligned_reversed_and_read_only_numpy_arrays(length):
    values = np.arange(length, dtype=np.float64)
    records = np.zeros(length, [("tag", "u1"), ("value", "f8")])
    records["value"] = values
    unaligned = np.frombuffer(b"\0" + values.tobytes(), offset=1)
    fused = fl.fuse(lambda x: x * 2 + 1, strict=True)
    for x in (records["value"], unaligned, values[::-1].copy()[::-1]):
        assert fused(x).tolist() == (values * 2 + 1).tolist()
    fused(values, out=records["value"][::-1])
    assert records["value"].tolist() == (values * 2 + 1)[::-1].tolist() and not records["tag"].any()


def test_numpy_result_order():
    a = np.ones((3, 4), order="F")
    for b in (a, np.ones((3, 4)), np.ones(4)):
        assert fl.fuse(np.add, strict=True)(a, b).strides == (a + b).strides


class Subclass(torch.Tensor):
    pass


UNUSUAL = {
    "byte-swapped": lambda: np.arange(3, dtype=">f4"),
    "masked": lambda: np.ma.array([1.0, 2.0, 3.0], mask=[0, 1, 0]),
    "long double": lambda: np.arange(3, dtype=np.longdouble),
    "conjugated lazily": lambda: (torch.arange(3) * 1j).conj(),
    "negated lazily": lambda: (torch.arange(3) * 1j).conj().imag,
    "subclass": lambda: torch.arange(3.0).as_subclass(Subclass),
    "zero tensor": lambda: torch._efficientzerotensor(3),
}


@pytest.mark.parametrize("kind", UNUSUAL)
def test_arrays_that_kernels_cannot_use_go_to_their_library(kind):
    def function(x, y):
        return (x + 1) * y + y * 2 + x

    y = UNUSUAL[kind]()
    x = torch.ones(3) if isinstance(y, torch.Tensor) else np.ones(3)
    for _ in range(2):
        actual, expected = fl.fuse(function)(x, y), function(x, y)
        assert (type(actual), actual.tolist()) == (type(expected), expected.tolist())
    with pytest.raises(fl.TraceError, match="cannot fuse an array"):
        fl.fuse(lambda y: y * 2, strict=True)(y)


def test_tensors_without_memory():
    fused = fl.fuse(lambda x: x * 2)
    assert fused(torch.ones(3, device="meta")).is_meta
    assert fused(torch.eye(3).to_sparse()).to_dense().trace() == 6
    for remaining in (0, 200):
        freed = torch.ones(100)[50:]
        freed.untyped_storage().resize_(remaining)
        with pytest.raises(fl.TraceError, match="without plain memory"):
            fl.fuse(torch.exp, strict=True)(freed)


def test_a_warm_call_on_a_storage_that_refuses_access():
    fused, x = fl.fuse(torch.exp, strict=True), torch.ones(4)
    for _ in range(3):
        fused(x)
    # torch does this to the results of a CUDA graph that a later run has overwritten.
    torch._C._set_storage_data_ptr_access_error_msg(x.untyped_storage()._cdata, "overwritten")
    with pytest.raises(RuntimeError, match=r"overwritten|without plain memory"):
        fused(x)


def test_transforms_see_the_plain_function():
    fused, x = fl.fuse(lambda x: x * x), torch.arange(3.0)
    fused(x)
    assert_close(torch.vmap(fused)(x), x * x)
    assert_close(torch.func.grad(fused)(x[2]), 2 * x[2])
    assert_close(torch.func.functionalize(fused)(x), x * x)
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(fused(forward_ad.make_dual(x, torch.ones(3)))).tangent, 2 * x)


def test_tools_that_record_operations_see_the_plain_function():
    fused = fl.fuse(lambda x: x * x + 1, strict=True)

    def outer(x):
        return fused(x * 2) + fused(x, out=torch.empty(2))

    outer(torch.zeros(2))
    recorded = [make_fx(outer)(torch.zeros(2)), torch.compile(outer, backend="eager")]
    recorded += [torch.jit.trace(outer, torch.zeros(2))] if hasattr(torch.jit, "trace") else []
    assert [function(torch.ones(2)).tolist() for function in recorded] == [[7, 7]] * len(recorded)


def test_explain_under_a_dispatch_mode_changes_nothing():
    x = torch.ones(2)
    with FlopCounterMode(display=False):
        explanation = fl.fuse(lambda x: x.mul_(3), strict=True).explain(x)
    assert (len(explanation.kernels), x.tolist()) == (1, [1, 1])


def test_inference_mode():
    with torch.inference_mode():
        x = torch.ones(3)
        y = fl.fuse(lambda x: x.add_(1) * 2, strict=True)(x)
    assert y.is_inference() and y.tolist() == [4, 4, 4]
