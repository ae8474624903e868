"""In-place operations and `out=`, with every kind of overlap."""

import fuselane as fl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import LENGTHS, assert_same, counting, sample


def update(x, y):
    x.mul_(2).add_(y, alpha=3)
    x -= 1
    return F.relu(x, inplace=True)


def through_views(x, y):
    before = x + 0
    x[0] = y[1] * 2
    x.t()[1:] += 1
    y[:, 0] = 5
    return before, x * y


def into_a_temporary(x, y):
    z = x + y
    row = z[1]
    row *= 3
    z[z > 1] = 0
    return z, row


def swap(x, y):
    kept = x.clone()
    x.copy_(y)
    y.copy_(kept)


def out_of_one_operation(x, y):
    torch.add(x, 1, out=y)
    return y * x, y.zero_()


@pytest.mark.parametrize("function", [update, through_views, into_a_temporary, swap, out_of_one_operation])
@pytest.mark.parametrize("aliasing", ["apart", "same", "same memory"])
def test_writes_act_as_in_the_plain_function(backend, function, aliasing):
    def arguments(x, y):
        return x, {"apart": y, "same": x, "same memory": x[:]}[aliasing]

    fused = fl.fuse(function, strict=True)
    # A trace that was made for separate arrays must not serve overlapping ones.
    fused(*(backend.put(torch.ones(4, 5)) for _ in range(2)))
    for _ in range(2):
        plain = [sample(torch.int32, 4, 5).float() for _ in range(2)]
        ours = [backend.put(x.clone()) for x in plain]
        expected, actual = function(*arguments(*plain)), fused(*arguments(*ours))
        torch.testing.assert_close(
            (actual or ()) if function is swap else actual,
            expected if function is not swap else (),
            rtol=0,
            atol=0,
            check_device=False,
        )
        torch.testing.assert_close(ours, plain, rtol=0, atol=0, check_device=False)


def test_a_chain_of_updates_is_one_kernel_and_returns_its_argument(backend):
    x, y = backend.put(torch.ones(50)), backend.put(torch.ones(50))
    version = x._version
    with counting() as grown:
        assert fl.fuse(update, strict=True)(x, y) is x
    assert (grown["launches"], x.tolist()) == (1, [4.0] * 50)
    assert x._version > version


def test_returned_views_share_memory(backend):
    x = backend.put(torch.zeros(3, 4))
    fused = fl.fuse(lambda x: (x, x.t()[1:], x.float()), strict=True)
    for value in (1.0, 2.0):
        same, view, cast = fused(x)
        view.fill_(value)
        assert same is x and cast is x and x[0].tolist() == [0, value, value, value]


@pytest.mark.parametrize("length", [*LENGTHS, 100_000])
@pytest.mark.parametrize("shift", [-3, 0, 1])
def test_an_overlapping_output_gives_the_result_of_reading_first(backend, length, shift):
    values = sample(torch.float32, length + 6)
    memory = backend.put(values.clone())
    fl.fuse(lambda x: x * 2, strict=True)(memory[3:-3], out=memory[3 + shift :][:length])
    values[3 + shift :][:length] = values[3:-3] * 2
    assert_same(memory.cpu(), values)


def test_adding_a_transpose_in_place(backend):
    x = sample(torch.float32, 70, 70)
    assert_same(backend.run(lambda x: x.add_(x.t()), x.clone()), x + x.t())


def test_a_later_kernel_reads_what_an_earlier_one_overwrites(backend):
    def function(x):
        outer = x[:, None] * x
        x += 1
        return outer

    x = sample(torch.float32, 9)
    assert_same(backend.run(function, x.clone()), x[:, None] * x)


@pytest.mark.parametrize("length", [3, *LENGTHS])
def test_adding_the_reverse_in_place(length):
    @fl.fuse(strict=True)
    def mirror(x):
        x += x[::-1]

    x = np.arange(1, length + 1)
    mirror(x)
    assert x.tolist() == [length + 1] * length


def test_out_takes_several_results_and_returns_them(backend):
    a, b = backend.put(torch.tensor([1.0, 2.0])), backend.put(torch.tensor([10.0, 20.0]))
    fused = fl.fuse(lambda a, b: (b, a + b), strict=True)
    for expected in ([[10, 20], [11, 22]], [[11, 22], [21, 42]]):
        first, second = fused(a, b, out=(a, b))
        assert first is a and second is b and [a.tolist(), b.tolist()] == expected


def test_a_function_keeps_its_own_out():
    x, y = np.ones(3), np.zeros(3)
    assert fl.fuse(lambda x, out: x + out, strict=True)(x, out=y) is not y
    assert y.tolist() == [0, 0, 0]


def test_writing_in_place_fails_a_later_backward_pass():
    weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * x).sum()
    fl.fuse(torch.Tensor.exp_, strict=True)(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
