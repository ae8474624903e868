"""A fused function returns what the plain one would, on every call."""

import collections
import copy
import dataclasses
import functools
import gc
import math
import pickle
import random
import types
import weakref

import fuselane as fl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import counting
from torch import nn
from torch.testing import assert_close

SCALE = 2.0
TABLE = np.ones(3)
Pair = collections.namedtuple("Pair", "first second")


def scaled(x):
    return x * SCALE + TABLE


@fl.fuse
def decorated(x):
    """Adds one."""
    return x + 1


def test_a_warm_call_neither_traces_nor_compiles():
    def chain(a, b, *, weight=0.3):
        return torch.lerp(F.silu(a), b.abs() * math.pi, weight).clamp(-2, 2).to(a.dtype) / a.shape[-1]

    fused, a, b = fl.fuse(chain, strict=True), torch.randn(100), torch.randn(100)
    fused(a, b)
    with counting() as grown:
        assert_close(fused(b, a), chain(b, a))
    assert grown == {"traces": 0, "compiles": 0, "launches": 1}


def test_new_sizes_and_scalars_compile_nothing(backend):
    fused = fl.fuse(lambda x, scale: (x * scale).tanh() + 0.25, strict=True)
    fused(backend.put(torch.ones(64)), 1.5)
    with counting() as grown:
        for size, scale in ((1, 0.0), (7, 1.0), (1001, -2.5), (70_000, 3)):
            x = torch.randn(size)
            assert_close(fused(backend.put(x), scale).cpu(), (x * scale).tanh() + 0.25)
    assert grown["compiles"] == 0


def test_changed_globals_are_seen(monkeypatch):
    fused, x = fl.fuse(lambda x: scaled(x) - 1, strict=True), np.ones(3)
    assert fused(x).tolist() == [2, 2, 2]
    monkeypatch.setitem(globals(), "SCALE", 5)
    assert fused(x).tolist() == [5, 5, 5]
    monkeypatch.setitem(globals(), "TABLE", np.arange(3.0))
    assert fused(x).tolist() == [4, 5, 6]
    TABLE[0] = 10
    with counting() as grown:
        assert fused(x).tolist() == [14, 5, 6]
    assert grown["traces"] == 0
    monkeypatch.setitem(globals(), "scaled", np.negative)
    assert fused(x).tolist() == [-2, -2, -2]


def test_changed_cells_attributes_and_containers_are_seen():
    weight, settings, terms = (torch.ones(2), types.SimpleNamespace(inner=types.SimpleNamespace(gain=1.0)), [1.0])

    def function(x, activation=torch.relu):
        return activation(x * weight.exp() * settings.inner.gain) + sum(term for term in terms)

    fused, x = fl.fuse(function, strict=True), torch.tensor([1.0, -2.0])
    changes = [
        lambda: None,
        lambda: weight.add_(1),
        lambda: setattr(settings.inner, "gain", -3.0),
        lambda: setattr(settings, "inner", types.SimpleNamespace(gain=torch.tensor([2.0, 4.0]))),
        lambda: terms.append(torch.tensor(7.0)),
        lambda: setattr(function, "__defaults__", (torch.tanh,)),
    ]
    for change in changes:
        change()
        assert_close(fused(x), function(x))
    weight = torch.zeros(2, dtype=torch.float64)
    assert_close(fused(x), function(x))
    assert_close(fused(x, activation=torch.sigmoid), function(x, torch.sigmoid))
    assert fused.explain(x).retraces is None


def test_values_that_no_guard_can_watch_are_never_frozen():
    class Counter:
        count = 0

        @property
        def next(self):
            self.count += 1
            return self.count

    counter, numbers, x = Counter(), iter(range(99)), np.zeros(4)
    draws = [
        lambda: counter.next,
        lambda: next(numbers),
        random.random,
        lambda: np.random.rand(4),
        lambda: torch.rand(4).numpy(),
    ]
    for draw in draws:
        for fused in (fl.fuse(lambda x, draw=draw: x + draw()), fl.fuse(lambda x, calls=[draw]: x + calls[0]())):
            assert len({fused(x)[0] for _ in range(3)}) == 3


def test_an_attribute_of_a_function_that_is_passed_around_is_seen():
    def helper(x):
        return x

    def function(x):
        alias = helper
        return alias(x) * alias.gain

    fused = fl.fuse(function)
    for helper.gain in (2.0, 3.0):
        assert fused(np.ones(1)).tolist() == [helper.gain]


@pytest.mark.parametrize("size", [3, 200_000])
@pytest.mark.parametrize("ones", [np.ones, torch.ones])
@pytest.mark.parametrize("is_watched", [True, False])
def test_a_captured_array_that_changes_during_the_call(size, ones, is_watched):
    state, log = {"mean": ones(size)}, []

    def watched(x):
        centred = x - state["mean"]
        state["mean"][...] *= 2
        return centred + state["mean"]

    def unwatched(x):
        log.append(0)
        return watched(x)

    fused = fl.fuse(watched if is_watched else unwatched, strict=True)
    assert [float(fused(ones(size))[-1]) for _ in range(3)] == [2, 3, 5]


def test_an_argument_that_changes_through_another_name():
    shared = np.ones(3)

    def function(x):
        doubled = x * 2
        np.copyto(shared, 7)
        return doubled + x

    assert fl.fuse(function)(shared[:]).tolist() == [9, 9, 9]


def test_an_array_that_changes_after_it_was_handed_out():
    def function(x):
        y = x + 1
        raw = np.asarray(y)
        doubled = y * 2
        raw[0] = 100
        return doubled + y

    assert fl.fuse(function)(np.ones(2)).tolist() == [104, 6]


def test_keywords_and_nested_containers():
    def function(inputs, *rest, scale=1, **named):
        first, second = inputs["pair"]
        return {"sum": Pair(first + second, [rest[0] * scale]), "label": named["label"], "shape": first.shape}

    fused = fl.fuse(function, strict=True)
    for _ in range(2):
        arguments = {"pair": Pair(torch.randn(3), torch.randn(3))}, torch.randn(2)
        actual, expected = fused(*arguments, scale=3, label="x"), function(*arguments, scale=3, label="x")
        assert (actual.pop("label"), type(actual["sum"]), type(actual["shape"])) == (
            expected.pop("label"),
            Pair,
            torch.Size,
        )
        assert_close(actual, expected)


def test_changes_to_lists_and_dicts_reach_the_caller():
    def function(arrays, named):
        arrays.append(arrays[0] + 1)
        named["last"] = arrays[-1] * 2

    fused, arrays, named = fl.fuse(function, strict=True), [np.zeros(1)], {}
    fused(arrays, named)
    fused(arrays, named)
    assert [type(array) for array in (*arrays, named["last"])] == [np.ndarray] * 4
    assert (np.concatenate(arrays).tolist(), named["last"].tolist()) == ([0, 1, 1], [2])


@dataclasses.dataclass
class Box:
    value: object


def test_arrays_that_are_stored_or_returned_in_objects_are_real():
    store, log = Box(None), []

    def function(box):
        store.value = box.value + 1
        log.append((box.value * 3,))
        return Box(collections.OrderedDict(inner=store.value * 2))

    result = fl.fuse(function)(Box(torch.ones(1)))
    assert [(type(y), y.item()) for y in (store.value, log[0][0], result.value["inner"])] == [
        (torch.Tensor, n) for n in (2, 3, 4)
    ]
    result = fl.fuse(lambda x: function(Box(x)))(torch.ones(1))
    assert [(type(y), y.item()) for y in (store.value, log[1][0], result.value["inner"])] == [
        (torch.Tensor, n) for n in (2, 3, 4)
    ]


def test_a_proxy_that_outlives_its_call_forwards_to_the_array():
    lazy = fl.fuse(lambda x: (y + 1 for y in [x * 2]))(torch.ones(2))
    assert_close(next(lazy), torch.full((2,), 3.0))
    kept = collections.deque()
    fl.fuse(lambda x: kept.append(x * 2))(torch.ones(2))
    assert (kept[0].tolist(), torch.sum(kept[0]).item(), decorated(kept[0]).tolist()) == ([2, 2], 4, [3, 3])


def test_isinstance_shape_type_and_device():
    def facts(x, cls):
        y = x * 2
        return (isinstance(x, cls), isinstance(y, cls), isinstance(y, int), y.shape, y.dtype, y.ndim, y.device, len(y))

    for x, cls in ((torch.ones(2, 3), torch.Tensor), (np.ones((2, 3)), np.ndarray)):
        assert fl.fuse(facts, strict=True)(x, cls) == facts(x, cls)
    fused = fl.fuse(lambda x: (torch.is_tensor(x + 1), isinstance(x, nn.Parameter), x.size(-1), x.numel()), strict=True)
    assert fused(torch.ones(2, 3)) == (True, False, 3, 6)
    assert fused(nn.Parameter(torch.ones(2, 3), requires_grad=False)) == (True, True, 3, 6)


def test_torchs_native_code_never_mistakes_a_proxy_for_a_tensor():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 2

    def function(x):
        return Double.apply(x + 1) + torch.ones(3)[x.long()] + torch.cat([x, x])[:3] + torch.as_tensor(x)

    assert_close(fl.fuse(function)(torch.ones(3)), function(torch.ones(3)))


def test_breaks_resume_fusing_and_name_the_line():
    def function(x, w):
        hidden = (x * 2 + 1) @ w
        if hidden.sum() > 0:
            return hidden.tanh() * 3
        return -hidden.exp()

    fused, x = fl.fuse(function), torch.rand(4, 4)
    for w in (torch.rand(4, 4), -torch.rand(4, 4)):
        assert_close(fused(x, w), function(x, w))
    explanation, first = fused.explain(x, x), function.__code__.co_firstlineno
    assert [(found.operation, found.file, found.line - first) for found in explanation.breaks] == [
        ("`operator.matmul`", "test_tracing.py", 1),
        ("`bool`", "test_tracing.py", 2),
    ]
    assert [kernel.name for kernel in explanation.kernels] == [
        "fuselane_mul_add",
        "fuselane_sum_gt",
        "fuselane_tanh_mul",
    ]
    with pytest.raises(fl.TraceError, match=r"cannot fuse `torch.matmul` \(test_tracing.py:\d+\)"):
        fl.fuse(lambda x: torch.matmul(x, x), strict=True)(x)


def test_native_code_that_takes_only_real_arrays_runs_the_plain_function():
    def helper(x):
        return torch.from_numpy(x + 1).numpy()

    functions = [lambda x: helper(x * 2), lambda x: x * memoryview(x + 2)[0], lambda x: np.ndarray.clip(x, 3, 4)]
    for function in functions:
        out = np.zeros(2)
        assert fl.fuse(function)(np.ones(2)).tolist() == fl.fuse(function)(np.ones(2), out=out).tolist() == [3, 3]
        with pytest.raises(fl.TraceError, match="takes only real arrays"):
            fl.fuse(function, strict=True)(np.ones(2))


def test_a_very_long_chain_of_views():
    def function(x):
        for _ in range(50_000):
            x = x[1:]
        return x + 1

    assert fl.fuse(function)(np.arange(50_001)).tolist() == [50_001]


def test_a_break_that_changes_its_argument():
    def function(x):
        before = x[1:] + 1
        x.unsqueeze_(0).cumsum_(1)
        return before, x * 2, x.shape

    assert_close(fl.fuse(function)(torch.ones(3)), function(torch.ones(3)))


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.activation, self.shift = nn.Parameter(torch.randn(4)), nn.SiLU(), 1.0
        self.register_buffer("calls", torch.zeros(()))

    def scale(self, x):
        return x * self.weight

    def forward(self, x):
        self.calls.add_(1)
        return self.activation(self.scale(x)) + (self.shift if self.training else 0)


@torch.no_grad()
def test_a_module():
    plain = Gate()
    fused, x = fl.fuse(plain, strict=True), torch.randn(3, 4)
    changes = [
        lambda: plain.weight.mul_(2),
        lambda: setattr(plain, "shift", 4.0),
        plain.eval,
        lambda: setattr(plain, "activation", nn.Tanh()),
        lambda: setattr(plain, "weight", nn.Parameter(torch.ones(4))),
        lambda: plain.activation.register_forward_hook(lambda module, inputs, output: output + 1),
    ]
    for change in changes:
        assert fused.explain(x).retraces is None
        change()
        assert_close(fused(x), plain(x))
    assert plain.calls == 2 * len(changes)
    assert isinstance(fused, Gate) and fused.state_dict().keys() == plain.state_dict().keys()


@torch.no_grad()
def test_a_fused_module_can_be_a_child_and_be_copied():
    model, x = nn.Sequential(nn.Linear(4, 4), fl.fuse(Gate(), strict=True)), torch.randn(3, 4)
    expected = model(x)
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(duplicate(x), expected)
        duplicate[1].weight.zero_()
        assert_close(duplicate(x), torch.ones(3, 4))
    assert_close(model(x), expected)


def test_methods_partials_and_callable_objects():
    class Affine:
        def __init__(self, gain):
            self.gain = gain

        def __call__(self, x):
            return x * self.gain

        @fl.fuse(strict=True)
        def shifted(self, x, by=0):
            return self(x) + by

    x = np.ones(2)
    for gain in (2.0, 3.0, np.array([1.0, 5.0])):
        affine = Affine(gain)
        assert_close(affine.shifted(x, by=1), x * gain + 1)
        assert_close(fl.fuse(affine, strict=True)(x), x * gain)
        assert_close(fl.fuse(affine.__call__, strict=True)(x), x * gain)
        assert_close(fl.fuse(functools.partial(np.multiply, gain), strict=True)(x), x * gain)
        assert len(affine.shifted.explain(x).kernels) == 1


def test_fused_functions_nest_into_one_kernel():
    outer = fl.fuse(lambda x: decorated(decorated(x) * 2), strict=True)
    assert outer(np.ones(2)).tolist() == [5, 5]
    assert len(outer.explain(np.ones(2)).kernels) == 1


def test_a_decorated_function_keeps_its_name_and_pickles():
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Adds one.")
    assert pickle.loads(pickle.dumps(decorated)) is decorated


def test_explain_counts_bytes_and_changes_nothing():
    x, bias = np.ones((10, 20), np.float32), np.ones(20, np.float32)
    explanation = fl.fuse(lambda x, bias: np.add(x, bias, out=x), strict=True).explain(x, bias)
    assert (explanation.bytes_moved, explanation.breaks) == (800 + 80 + 800, ())
    assert "add(v0, v1)" in str(explanation) and explanation.kernels[0].code in str(explanation)
    assert (x == 1).all()


def test_long_functions_and_deep_stencils():
    def long(x):
        for _ in range(5000):
            x = x + 1
        return x

    def smooth(x):
        for _ in range(30):
            x = x[1:, 1:] + x[:-1, 1:] - x[1:, :-1]
        return x

    assert fl.fuse(long, strict=True)(np.zeros(3)).tolist() == [5000] * 3
    x = np.random.default_rng(0).integers(0, 9, (40, 40))
    assert_close(fl.fuse(smooth, strict=True)(x), smooth(x))
    many = [np.full(3, k) for k in range(500)]
    assert fl.fuse(sum, strict=True)(many).tolist() == [sum(range(500))] * 3


def test_nothing_is_kept_alive():
    class Holder:
        def __init__(self):
            self.weight, self.fused = np.ones(3), fl.fuse(self.apply)

        def apply(self, x):
            return (x * self.weight)[1:]

    holder, x = Holder(), np.ones(3)
    results = [holder.fused(x), holder.fused(x), fl.fuse(lambda x: np.cumsum(x + 1) * 2)(x)]
    references = [weakref.ref(value) for value in (holder, holder.weight, x, *results)]
    del holder, x, results
    gc.collect()
    assert [reference() for reference in references] == [None] * 6


def test_arrays_are_freed_between_breaks():
    references = []

    def function(x):
        for _ in range(4):
            x = np.cumsum(x + 1)
            references.append(weakref.ref(np.asarray(x)))
        return [reference() is None for reference in references]

    assert fl.fuse(function)(np.ones(3))[:2] == [True, True]


def test_objects_that_are_passed_around_keep_their_identity():
    weight, layer = torch.ones(2), torch.nn.LayerNorm(2)

    def scaled(x):
        return x * weight

    def count_same(module, own_layer, function):
        return (module is torch) + 2 * (own_layer is layer) + 4 * (function is scaled)

    def count_equal(module, own_layer, function):
        return (module in (torch,)) + 2 * (own_layer == layer) + 4 * (function == scaled)

    for count in (count_same, count_equal):
        fused = fl.fuse(lambda x, count=count: x + count(torch, layer, scaled))
        assert [fused(torch.zeros(1)).item() for _ in range(2)] == [7, 7]
    assert fused.explain(torch.zeros(1)).retraces is None
