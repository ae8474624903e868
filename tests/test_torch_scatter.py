"""`fuselane.torch_scatter`, against a loop over the elements and values worked out by hand."""

import inspect
import itertools
import math
import subprocess
import sys

import fuselane as fl
import numpy as np
import pytest
import torch
from fuselane import torch_scatter as ts
from support import assert_same
from torch.testing import assert_close


def by_loop(reduce, src, index, dim, size):
    """The values, and for `min` and `max` their positions."""
    shape, groups = (*src.shape[:dim], size, *src.shape[dim + 1 :]), {}
    for at in itertools.product(*map(range, src.shape)):
        groups.setdefault((*at[:dim], index[at].item(), *at[dim + 1 :]), []).append((src[at].item(), at[dim]))
    values, positions = torch.full(shape, float(reduce == "mul"), dtype=src.dtype), torch.full(shape, src.shape[dim])
    for at, pairs in groups.items():
        numbers = [number for number, _ in pairs]
        ways = {"sum": sum, "mul": math.prod, "mean": lambda x: sum(x) / len(x), "min": min, "max": max}
        values[at] = result = ways[reduce](numbers)
        positions[at] = next((place for number, place in pairs if number == result), -1)
    return (values, positions) if reduce in ("min", "max") else values


def on(backend, function, *arguments, **keywords):
    result = function(*map(backend.put, arguments), **{key: backend.put(x) for key, x in keywords.items()})
    return tuple(part.cpu() for part in result) if isinstance(result, tuple) else result.cpu()


def halves(*shape):
    """Numbers with ties, whose sums are exact."""
    return torch.randint(-4, 5, shape).double() / 2


@pytest.mark.parametrize("reduce", ["sum", "mul", "mean", "min", "max"])
@pytest.mark.parametrize(
    ("dim", "index_shape"),
    [(0, (4,)), (1, (5,)), (2, (3,)), (0, (4, 5)), (1, (4, 5)), (1, (1, 5, 3)), (2, (4, 1, 3)), (2, (4, 5))],
)
def test_scatter_of_any_layout(backend, reduce, dim, index_shape):
    src = halves(3, 5, 8).transpose(0, 2)[::2]
    index = torch.randint(3, index_shape[::-1]).permute(*range(len(index_shape))[::-1])
    placed = (
        index.reshape([-1 if own == dim else 1 for own in range(3)])
        if index.ndim == 1
        else index.reshape([*index.shape, 1][:3])
    )
    actual = on(backend, getattr(ts, f"scatter_{reduce}"), src, index, dim - 3, dim_size=4)
    assert_close(actual, by_loop(reduce, src, placed.expand_as(src), dim, 4))


@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
@pytest.mark.parametrize("batch", [(), (2,), (1,), (2, 3)])
def test_sorted_indices_and_offsets(backend, reduce, batch):
    full = tuple(2 if size == 1 else size for size in batch)
    src, index, dim = halves(*full, 9, 2), torch.randint(4, (*batch, 9)).sort().values, len(batch)
    indptr = (index[..., None] < torch.arange(6)).sum(-2)
    expected = by_loop(reduce, src, index[..., None].expand_as(src), dim, 5)
    assert_close(on(backend, getattr(ts, f"segment_{reduce}_coo"), src, index, dim_size=5), expected)
    assert_close(on(backend, getattr(ts, f"segment_{reduce}_csr"), src, indptr), expected)
    values = expected[0] if reduce in ("min", "max") else expected
    assert_close(on(backend, ts.segment_csr, src, indptr.int(), reduce=reduce), values)
    assert_close(on(backend, ts.segment_coo, src, index, dim_size=5, reduce=reduce), values)
    spread = values.gather(dim, index[..., None].expand_as(src))
    assert_same(on(backend, ts.gather_coo, values, index), spread)
    assert_same(on(backend, ts.gather_csr, values, indptr), spread)


def test_there_are_25_functions_with_the_original_parameters():
    assert len(ts.__all__) == 25
    assert list(inspect.signature(ts.scatter_log_softmax).parameters) == ["src", "index", "dim", "eps", "dim_size"]
    assert list(inspect.signature(ts.segment_max_coo).parameters) == ["src", "index", "out", "dim_size"]


@pytest.mark.parametrize("name", ts.__all__)
@pytest.mark.parametrize("is_batched", [False, True])
def test_derivatives(name, is_batched):
    index = torch.tensor([1, 3, 3, 6] if name.endswith("csr") else [0, 0, 2, 2, 2, 2, 2])
    src = torch.randn(3 if name.startswith("gather") else 7, 2, dtype=torch.float64)
    if is_batched:
        src, index = torch.stack([src, src.flip(0)]), torch.stack([index, index.clamp(min=2)])
    keywords = {"dim": int(is_batched)} if name.startswith("scatter") else {}

    def function(src):
        result = getattr(ts, name)(src, index, **keywords)
        return (result[0] if isinstance(result, tuple) else result) ** 2

    assert torch.autograd.gradcheck(function, [src.requires_grad_()])
    assert torch.autograd.gradgradcheck(function, [src])


T, NAN, INF = torch.tensor, math.nan, math.inf
INDEX = T([0, 0, 2])
BY_HAND = {
    "sum into out": (ts.scatter_sum, (T([1.0, 2, 3]), INDEX, 0, T([10.0, 20, 30])), [13, 20, 33]),
    "mul into out": (ts.scatter_mul, (T([2, 2, 3]), INDEX, 0, T([10, 20, 30])), [40, 20, 90]),
    "mean into out": (ts.scatter_mean, (T([1.0, 2, 3]), INDEX, 0, T([10.0, 20, 30])), [6.5, 20, 33]),
    "out wins a tie": (ts.scatter_max, (T([1.0, 2, 3]), INDEX, 0, T([2.0, -5, 0])), ([2, -5, 3], [3, 3, 2])),
    "first of a tie": (ts.scatter_max, (T([7, 7, 7]), T([0, 0, 0])), ([7], [0])),
    "NaN wins": (ts.scatter_min, (T([1, NAN, INF]), INDEX), ([NAN, 0, INF], [1, 3, 2])),
    "an infinity is a value": (ts.scatter_max, (T([-INF, -INF, 1]), INDEX), ([-INF, 0, 1], [0, 3, 2])),
    "logsumexp into out": (ts.scatter_logsumexp, (T([0.0, 0, 1]), INDEX, 0, T([0, 5, -INF])), [math.log(3), 5, 1]),
    "std overwrites": (ts.scatter_std, (T([1.0, 3, 3]), INDEX, 0, T([9.0, 9, 9])), [2**0.5, 0, 0]),
    "biased std": (ts.scatter_std, (T([1.0, 3, 3]), INDEX, 0, None, None, False), [1, 0, 0]),
    "a mean rounds down": (ts.scatter_mean, (T([-1, -2, 3]), INDEX), [-2, 0, 3]),
    "a sorted one toward zero": (ts.segment_mean_coo, (T([-1, -2, 3]), INDEX), [-1, 0, 3]),
    "bytes do not overflow": (ts.scatter_mean, (T([200, 200, 3], dtype=torch.uint8), INDEX), [200, 0, 3]),
    "no elements": (ts.scatter_sum, (torch.zeros(0), INDEX[:0], 0, None, 3), [0, 0, 0]),
    "no elements or size": (ts.scatter_max, (torch.zeros(0), INDEX[:0]), ([], [])),
    "an empty product": (ts.scatter_mul, (torch.zeros(0), INDEX[:0], 0, None, 2), [1, 1]),
    "offsets overwrite": (ts.segment_sum_csr, (T([1, 2, 4, 8]), T([1, 3, 3]), T([9, 9])), [6, 0]),
    "no offsets": (ts.segment_min_csr, (T([1, 2]), INDEX[:0]), ([], [])),
    "rows left out": (ts.gather_csr, (T([5, 6]), T([1, 2, 4])), [0, 5, 6, 6]),
    "rows left in out": (ts.gather_csr, (T([5, 6]), T([1, 2, 3]), T([9, 9, 9, 9])), [9, 5, 6, 9]),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_by_hand(backend, name):
    function, arguments, expected = BY_HAND[name]
    given = [backend.put(x.clone()) if isinstance(x, torch.Tensor) else x for x in arguments]
    result = function(*given)
    results, expected = (result, expected) if isinstance(result, tuple) else ((result,), (expected,))
    assert results[0].dtype == arguments[0].dtype
    assert [part.tolist() for part in results] == [pytest.approx(part, nan_ok=True) for part in expected]
    assert all(results[0] is out for out in given[2:] if isinstance(out, torch.Tensor))


def test_numpy_arrays():
    values, positions = ts.scatter_max(np.array([[1, 5], [3, 2]], np.float32), np.array([1, 1]), 0)
    assert (values.dtype, values.tolist(), positions.tolist()) == (np.float32, [[0, 0], [3, 5]], [[2, 2], [1, 0]])
    assert ts.segment_mean_csr(np.ones((2, 3), np.float32), np.array([[0, 2]])).dtype == np.float32


def test_the_mean_of_many_half_floats(backend):
    ones, index = torch.ones(70_000, dtype=torch.float16), torch.zeros(70_000, dtype=torch.long)
    assert on(backend, ts.segment_mean_coo, ones, index).tolist() == [1]


def test_gradients_by_hand(backend):
    def gradient(function, values):
        x = backend.put(T(values)).requires_grad_()
        return torch.autograd.grad(function(x, backend.put(T([0, 0, 0]))).sum(), x)[0].tolist()

    assert gradient(ts.scatter_mul, [0.0, 2, 3]) == [6, 0, 0]
    assert gradient(ts.scatter_std, [2.0, 2, 2]) == [0, 0, 0]
    assert gradient(lambda x, i: ts.scatter_max(x, i)[0], [7.0, 7, 7]) == [1, 0, 0]


def test_they_join_a_fused_function():
    fused = fl.fuse(lambda x, i: ts.scatter_mean(x * 2, i, 0, dim_size=3).relu(), strict=True)
    assert fused(T([1.0, 2, -3]), INDEX).tolist() == [3, 0, 0]
    assert fused.explain(T([1.0, 2, -3]), INDEX).retraces is None


ONES = torch.ones(3)


@pytest.mark.parametrize(
    ("function", "arguments", "error", "words"),
    [
        (ts.scatter_sum, (ONES, T([0, 3, 1]), 0, ONES), IndexError, "index 3 is out of bounds for size 3"),
        (ts.scatter_max, (ONES, T([0, -1, 1]), 0, ONES), IndexError, "index -1 is out of bounds for size 3"),
        (ts.segment_sum_coo, (ONES, T([0, 2, 1]), ONES), ValueError, "must be sorted"),
        (ts.gather_coo, (ONES, T([0, 2, 1]), ONES), ValueError, "must be sorted"),
        (ts.segment_sum_csr, (ONES, T([0, 2, 1, 3]), ONES), ValueError, "must not decrease"),
        (ts.segment_sum_csr, (ONES, T([0, 2, 2, 4]), ONES), IndexError, "offset 4 is out of bounds for 3 elements"),
        (ts.segment_sum_csr, (torch.ones(2, 3), T([[0, 4], [1, 2]])), IndexError, "offset 4 is out of bounds for 3"),
        (ts.scatter_sum, (ONES, ONES, 0, ONES), TypeError, "integers, not float32"),
        (ts.scatter_sum, (ONES, T([0, 1]), 0, ONES), ValueError, r"index of shape \[2\]"),
        (ts.scatter_sum, (ONES, INDEX, 1), IndexError, "dimension 1"),
        (ts.scatter_sum, (ONES, INDEX, 0, ONES.double()), TypeError, "float64"),
        (ts.scatter, (ONES, INDEX, 0, None, None, "median"), ValueError, "median"),
        (ts.scatter_softmax, (INDEX, INDEX), ValueError, "floating-point"),
        (ts.segment_csr, (ONES, T([[0, 1]])), ValueError, "2 dimensions"),
    ],
)
def test_bad_input(backend, function, arguments, error, words):
    given = [backend.put(x.clone()) if isinstance(x, torch.Tensor) else x for x in arguments]
    with pytest.raises(error, match=words):
        function(*given)
        fl.synchronize()
    if backend.device == "cpu":
        assert all(torch.equal(a, b) for a, b in zip(given, arguments, strict=True) if isinstance(a, torch.Tensor))
    assert on(backend, ts.scatter_sum, ONES, INDEX).tolist() == [2, 0, 1]


def test_install():
    program = """
import fuselane as fl, numpy as np
fl.torch_scatter.install()
from torch_scatter import scatter_add
from torch_scatter.composite import scatter_softmax
from torch_scatter.utils import broadcast
import importlib.util, sys
assert importlib.util.find_spec("torch_scatter") and "torch" not in sys.modules
print(scatter_add(np.ones(3), np.array([1, 1, 0])), broadcast(np.arange(2), np.ones((2, 3)), 0).shape)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[1. 2.] (2, 3)\n"
