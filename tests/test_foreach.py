"""`foreach`, against a plain loop."""

import fuselane as fl
import numpy as np
import pytest
import torch
from support import counting
from torch.testing import assert_close


def mixed(backend):
    tensors = [torch.randn(size) for size in (0, 1, 7, 4099, 20_000)] + [torch.randn(34)[1:], torch.randn(40, 70).T]
    return [backend.put(x) for x in (*tensors, torch.randn(9, 4, dtype=torch.float64)[:, ::2], torch.randn(()))]


def test_an_update_of_mixed_tensors(backend):
    averages, params = mixed(backend), [x.contiguous() for x in mixed(backend)]
    expected = [average.lerp(param, 0.25).lerp(param, 0.25) for average, param in zip(averages, params, strict=True)]
    update = fl.foreach(lambda average, param, weight: average.lerp_(param, weight), strict=True)
    for _ in range(2):
        assert all(a is b for a, b in zip(update(averages, params, 0.25), averages, strict=True))
    assert_close(averages, expected)


def test_results_reductions_keywords_and_numbers_for_each(backend):
    def function(x, factor, *, shift):
        return x * factor + shift, (x * x).sum()

    tensors, shift = mixed(backend), backend.put(torch.tensor(2.0))
    expected = [function(x, factor, shift=shift) for factor, x in enumerate(tensors)]
    assert_close(
        fl.foreach(function)(tensors, list(range(9)), shift=shift), tuple(map(list, zip(*expected, strict=True)))
    )


def test_hundreds_of_sizes_take_one_launch(backend):
    tensors = [backend.put(torch.full((size,), float(size))) for size in range(2, 400)]
    with counting() as grown:
        results = fl.foreach(torch.neg)(tensors)
    assert grown["launches"] == 1
    assert [result[-1].item() for result in results] == list(range(-2, -400, -1))


def test_items_that_depend_on_each_other_run_in_turn(backend):
    a, b, c = (backend.put(torch.full((3000,), value)) for value in (1.0, 2.0, 4.0))
    fl.foreach(lambda x, y: x.add_(y))([b, c, b, a[1:]], [a, b, c, c[1:]])
    assert [x[-1].item() for x in (a, b, c)] == [8, 10, 7]


def test_a_break_sees_what_earlier_items_wrote():
    x = torch.ones(2)
    assert fl.foreach(lambda x, is_read: x.sum().item() if is_read else x.mul_(3))([x, x], [False, True])[1] == 6


def test_numpy_arrays_and_gradients():
    assert fl.foreach(lambda x: x.sum() + 1)([np.arange(3), np.ones(2)]) == [4, 3]
    tensors = [torch.full((size,), 3.0, requires_grad=True) for size in (1, 2)]
    grads = torch.autograd.grad([y.sum() for y in fl.foreach(torch.square)(tensors)], tensors)
    assert [grad.tolist() for grad in grads] == [[6], [6, 6]]


def test_bad_input_changes_nothing():
    tensors, add = [torch.zeros(2), torch.zeros(3)], fl.foreach(lambda x, y: x.add_(y))
    with pytest.raises(ValueError, match=r"one length, not \[1, 2\]"):
        add(tensors, [1])
    with pytest.raises(ValueError, match="broadcast"):
        add(tensors, [torch.ones(2), torch.ones(2)])
    assert [x.tolist() for x in tensors] == [[0, 0], [0, 0, 0]]
    assert add([], 1) == []
