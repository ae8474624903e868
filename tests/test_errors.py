"""Bad input gets a clear error, and nothing is written."""

import random

import fuselane as fl
import numpy as np
import pytest
import torch


def update_then_combine(x, y):
    x += 1
    return x * y


@pytest.mark.parametrize("ones", [np.ones, torch.ones])
def test_mismatched_shapes(ones):
    x = ones((2, 3))
    with pytest.raises(fl.ShapeError, match=r"`mul` cannot broadcast shapes \[2, 3\] and \[4\]"):
        fl.fuse(update_then_combine)(x, ones(4))
    assert (x == 1).all()


def read_only():
    array = np.zeros(3)
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("second", "error", "message"),
    [
        (read_only(), fl.OutputError, "read-only"),
        (np.zeros(4), fl.ShapeError, r"shape \[3\] cannot be written to an array of shape \[4\]"),
        (np.zeros(3, np.int32), fl.DTypeError, "a result of float64 cannot be written to an array of int32"),
        (np.lib.stride_tricks.as_strided(np.zeros(1), (3,), (0,)), fl.OutputError, "share memory"),
        (np.zeros(3, np.longdouble), fl.OutputError, "an array of float128"),
        (torch.zeros(3), fl.OutputError, "different libraries"),
        (0.0, fl.OutputError, "not an array"),
    ],
)
def test_bad_outputs(second, error, message):
    fused, first = fl.fuse(lambda x: (x + 1, x + 2)), np.zeros(3)
    fused(np.ones(3), out=(np.zeros(3), np.zeros(3)))
    with pytest.raises(error, match=message):
        fused(np.ones(3), out=(first, second))
    assert not first.any() and not np.any(np.asarray(second))


def test_wrong_number_of_outputs():
    with pytest.raises(fl.ShapeError, match="has 2 results, but `out` has 1"):
        fl.fuse(lambda x: (x + 1, x + 2))(np.ones(3), out=np.zeros(3))


def test_an_operation_that_a_type_lacks():
    with pytest.raises(TypeError, match="`bitwise_not` is not defined for float32"):
        fl.fuse(lambda x: ~x)(torch.ones(3))


def test_an_index_out_of_bounds():
    with pytest.raises(IndexError, match="index 3 is out of bounds for dimension 0 of size 3"):
        fl.fuse(lambda x: x[3] + 1)(torch.ones(3))


def test_a_result_too_large_to_count_or_to_allocate():
    x = np.broadcast_to(np.float32(1), (2**40,))
    with pytest.raises(fl.ShapeError, match="too large"):
        fl.fuse(lambda x: x[:, None] * x)(x)
    with pytest.raises(MemoryError):
        fl.fuse(lambda x: x[:, None] * x[: 2**12])(x)


def test_the_limit_on_dimensions():
    double = fl.fuse(lambda x: x * 2, strict=True)
    with pytest.raises(fl.FuselaneError, match="257 dimensions, and the limit is 256"):
        double(torch.ones([1] * 257))
    assert double(torch.ones([1] * 256)).view(-1).tolist() == [2]


def test_thousands_of_arguments_results_and_operations(device):
    def function(*parts):
        return torch.cat(parts[:300]) * 2, sum(parts), [part + 1 for part in parts]

    parts = torch.arange(3000 * 2, device=device).view(-1, 2).unbind()
    torch.testing.assert_close(fl.fuse(function, strict=True)(*parts), function(*parts))


def test_gradients_may_be_turned_off_inside():
    weight = torch.ones(3, requires_grad=True)
    fl.fuse(torch.no_grad()(lambda weight: weight.sub_(0.25)), strict=True)(weight)
    assert weight.tolist() == [0.75] * 3


def test_writes_before_the_functions_own_exception_stand():
    def function(x):
        x += 1
        raise KeyError("mine")

    x = np.zeros(2)
    with pytest.raises(KeyError, match="mine"):
        fl.fuse(function)(x)
    assert x.tolist() == [1, 1]


def test_native_code_that_needs_a_real_array_and_cannot_be_foreseen():
    with pytest.raises(fl.TraceError, match="needs a real array"):
        fl.fuse(lambda x: getattr(torch, "from_" + "numpy")(x + 1))(np.ones(3))


def test_an_array_that_is_freed_during_the_call():
    x = torch.ones(1000)
    storage = x.untyped_storage()

    def function(x):
        y = x + 1
        storage.resize_(0)
        return y

    with pytest.raises(fl.TraceError, match="resized or freed"):
        fl.fuse(function)(x)


def test_a_tensor_that_changes_behind_the_functions_back():
    x = torch.ones(3)
    hidden = iter([x])

    def function(x):
        y = x + 1
        next(hidden).zero_()
        return y

    with pytest.raises(fl.TraceError, match="changed in place, by code that fuselane cannot see"):
        fl.fuse(function)(x)


class Holder:
    def __init__(self, array):
        self._array = array

    @property
    def array(self):
        return self._array


@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize("make", [np.ones, torch.inference_mode()(torch.ones)], ids=["numpy", "inference tensor"])
@pytest.mark.parametrize("way", ["iterator", "property", "nested", "long list", "bound method", "argument"])
@torch.inference_mode()
def test_an_array_without_a_version_that_changes_behind_the_functions_back(way, make, size):
    x = make(size)
    items, holder, nested, long, method = iter([x]), Holder(x), {"a": [[Holder(x)]]}, [0] * 999 + [x], x.__getitem__
    reach = {
        "iterator": lambda _: next(items),
        "property": lambda _: holder.array,
        "nested": lambda _: nested["a"][0][0].array,
        "long list": lambda _: long[-1] if random.random() < 2 else None,
        "bound method": lambda _: method(...),
        "argument": lambda given: given[0].array,
    }[way]

    def function(x, given):
        y = x + 1
        reach(given)[...] = 0
        return y

    assert (fl.fuse(function)(x, [holder] * (way == "argument")) == 2).all() and not x.any()


@pytest.mark.parametrize("threads", [0, -1, 10**6])
def test_bad_thread_counts(threads):
    with pytest.raises(ValueError, match="number of threads"):
        fl.set_num_threads(threads)


def test_fusing_something_that_cannot_be_called():
    with pytest.raises(TypeError, match="needs a function or a module, not int"):
        fl.fuse(3)
