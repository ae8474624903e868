"""Gathers and scatters in their torch and NumPy spellings, against the libraries themselves."""

import fuselane as fl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import ALL_DTYPES, assert_same, counting, sample
from torch.testing import assert_close


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def below(bound, *shape, low=0):
    return torch.randint(low, bound, shape)


def scatter_reduce(reduce, include_self):
    return lambda base, index, x: base.scatter_reduce(1, index, x, reduce, include_self=include_self)


def softmax_by_hand(x, index):
    wide = index[:, None].expand_as(x)
    e = (x - x.new_zeros(9, 3).scatter_reduce(0, wide, x, "amax", include_self=False).detach()[index]).exp()
    return e / x.new_zeros(9, 3).index_add_(0, index, e)[index]


def attention(x, scores, source, target):
    weights = softmax_by_hand(F.leaky_relu(scores[source] + scores[target]), target)
    return torch.zeros_like(x).index_add_(0, target, weights[:, :, None] * x[source])


CASES = {
    "rows": (lambda x, i: x[i], lambda: (normal(9, 70), below(9, 40, low=-9))),
    "short rows": (lambda x, i: x[i] * 2, lambda: (normal(9, 3), below(9, 400))),
    "elements": (lambda x, i: x[i], lambda: (normal(50), below(50, 7, 11).int())),
    "columns": (lambda x, i: x[1:, i].sin(), lambda: (normal(5, 9), below(9, 33))),
    "transposed source": (lambda x, i: x.T[i], lambda: (normal(40, 9), below(9, 35))),
    "every second": (lambda x, i: x[:, ::2][i], lambda: (normal(9, 80), below(9, 35))),
    "pairs": (lambda x, i, j: x[i, j], lambda: (normal(5, 6, 4), below(5, 7, 1, low=-5), below(6, 3))),
    "pairs apart": (lambda x, i, j: x[i, :, j], lambda: (normal(5, 6, 4), below(5, 7), below(4, 7))),
    "mixed key": (lambda x, i: x[1, ..., None, i], lambda: (normal(2, 3, 5), below(5, 4))),
    "index of an index": (lambda x, i, j: x[i[j]], lambda: (normal(6, 20), below(6, 9), below(9, 30))),
    "computed index": (lambda x, i: x[(i + 1) % 6], lambda: (normal(6, 20), below(6, 9))),
    "computed source": (lambda x, i: x.exp()[i], lambda: (normal(6, 20), below(6, 30))),
    "few of many": (lambda x, i: torch.cat([x, x.exp()])[i], lambda: (normal(60, 2), below(120, 5))),
    "of a reduction": (lambda x, i: x.sum(1)[i], lambda: (normal(6, 20), below(6, 6))),
    "row products": (lambda x, i, j: (x[i] * x[j]).sum(1), lambda: (normal(6, 40), below(6, 30), below(6, 30))),
    "short products": (lambda x, i, j: (x[i] * x[j]).sum(-1), lambda: (normal(6, 2, 5), below(6, 30), below(6, 30))),
    "column sums": (lambda x, i: x[i].sum(0), lambda: (normal(6, 40), below(6, 700))),
    "bags": (lambda x, i: x[i].mean(1), lambda: (normal(6, 40), below(6, 5, 9))),
    "index_select": (lambda x, i: x.index_select(1, i), lambda: (normal(3, 6, 5), below(6, 9))),
    "gather": (lambda x, i: x.gather(1, i), lambda: (normal(4, 6, 5), below(6, 3, 9, 5))),
    "gather of one": (lambda x, i: x.log_softmax(1).gather(1, i[:, None]), lambda: (normal(7, 40), below(40, 7))),
    "expanded gather": (lambda x, i: x.gather(0, i), lambda: (normal(6, 20), below(6, 9, 1).expand(9, 20))),
    "take": (lambda x, i: x.T.take(i), lambda: (normal(4, 6), below(24, 2, 9))),
    "take_along_dim": (lambda x, i: x.take_along_dim(i, 1), lambda: (normal(4, 6), below(6, 1, 9))),
    "embedding": (
        lambda w, i: F.layer_norm(F.embedding(i, w, padding_idx=2), [48]),
        lambda: (normal(9, 48), below(9, 3, 7)),
    ),
    "index_add": (
        lambda b, i, x: b.index_add(0, i, x, alpha=2),
        lambda: (normal(9, 70), below(8, 300), normal(300, 70)),
    ),
    "index_add last": (lambda b, i, x: b.index_add(1, i, x), lambda: (normal(3, 9), below(9, 50), normal(3, 50))),
    "as many as segments": (
        lambda b, i, x: b.index_add(0, i, x)[i] + x,
        lambda: (normal(9, 4), below(9, 9), normal(9, 4)),
    ),
    "one segment": (lambda b, i, x: b.index_add(0, i, x), lambda: (normal(1, 4), below(1, 9), normal(9, 4))),
    "one element": (lambda b, i, x: b.index_add(0, i, x)[i], lambda: (normal(5, 4), below(5, 1), normal(1, 4))),
    "no elements": (lambda b, i, x: b.index_add(0, i, x * b[i]), lambda: (normal(5, 4), below(5, 0), normal(0, 4))),
    "joined edges": (
        lambda b, i, x: b.index_add(0, torch.cat([i, i[:4]]), torch.cat([x, b[:4]])),
        lambda: (normal(9, 4), below(9, 30), normal(30, 4)),
    ),
    "joined features": (
        lambda b, i, x: b.index_add(0, i, torch.cat([x, b[i][:, :3]], 1)),
        lambda: (normal(9, 7), below(9, 30), normal(30, 4)),
    ),
    "index_put": (
        lambda b, i, j, x: b.index_put((i, j), x, accumulate=True),
        lambda: (normal(4, 5, 3), below(4, 6, 7, low=-4), below(5, 7), normal(6, 7, 3)),
    ),
    "index_fill": (lambda b, i: b.index_fill(1, i, 7.0), lambda: (normal(4, 9), below(9, 3))),
    "scatter": (lambda b, i: b.scatter(0, i, 7.0), lambda: (normal(9, 4), below(9, 3, 4))),
    "one hot": (lambda b, i: b.scatter(1, i[:, None], 1.0), lambda: (normal(5, 9), below(9, 5))),
    "scatter_add": (lambda b, i, x: b.scatter_add(0, i, x), lambda: (normal(5, 4), below(5, 30, 3), normal(30, 3))),
    **{
        f"scatter_reduce {reduce} {flag} of {count}": (
            scatter_reduce(reduce, flag),
            lambda count=count: (normal(2, 6, 3), below(5, 2, count, 3), normal(3, count, 2).transpose(0, 2)),
        )
        for reduce in ("sum", "prod", "mean", "amax", "amin")
        for flag, count in ((False, 9), (True, 9), (reduce in ("sum", "amax"), 4))
    },
    "gather of a few": (lambda x, i: x.log_softmax(1).gather(1, i), lambda: (normal(7, 40), below(6, 7, 3))),
    "a few rows for each": (
        lambda b, i, x: b.scatter_add(1, i[..., None].expand_as(x), x),
        lambda: (normal(3, 6, 5), below(4, 3, 8), normal(3, 8, 5)),
    ),
    "one of each row": (lambda x, i, j: x.softmax(1)[i, j], lambda: (normal(9, 40), below(9, 12), below(40, 12))),
    "softmax by hand": (softmax_by_hand, lambda: (normal(60, 3), below(9, 60))),
    "attention": (attention, lambda: (normal(9, 3, 4), normal(9, 3), below(9, 60), below(9, 60))),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(backend, name):
    function, make = CASES[name]
    arguments = make()
    outcomes = []
    for run, put in ((fl.fuse(function, strict=True), backend.put), (function, torch.Tensor.detach)):
        given = [put(x).detach().requires_grad_(x.is_floating_point()) for x in arguments]
        result = run(*given)
        seed = torch.arange(result.numel(), dtype=result.dtype, device=result.device).reshape(result.shape).cos()
        outcomes.append([result, *torch.autograd.grad(result, [x for x in given if x.requires_grad], seed)])
    assert_close(*outcomes, check_device=False)


@pytest.mark.parametrize("name", CASES)
def test_second_derivatives(name):
    function, make = CASES[name]
    arguments = [x.requires_grad_(x.is_floating_point()) for x in make()]
    assert torch.autograd.gradgradcheck(fl.fuse(lambda *given: function(*given) ** 2), arguments, fast_mode=True)


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_every_type_is_gathered(backend, dtype):
    x, index = sample(dtype, 9, 21), below(9, 35)
    expected = torch.stack([x[row] for row in index.tolist()])
    assert_same(backend.run(lambda x, i: x[i], x, index), expected)
    assert_same(backend.run(lambda x, i: x[:, 2][i], x, index), expected[:, 2])


def test_ties_share_the_gradient_with_the_base(backend):
    base, x = (backend.put(torch.tensor(values)).requires_grad_() for values in ([7.0, 1.0], [7.0, 7.0, 2.0, 2.0]))
    index = backend.put(torch.tensor([0, 0, 1, 1]))
    result = fl.scatter_reduce(base, 0, index, x, "amax")
    assert result.tolist() == [7, 2]
    assert [g.tolist() for g in torch.autograd.grad(result.sum() * 6, [base, x])] == [[2, 0], [2, 2, 3, 3]]


def added_at(base, index, x):
    np.add.at(base, index, x)
    return base


NUMPY_CASES = {
    "rows": lambda x, i: x[i] + 1,
    "pairs": lambda x, i: x[i, i % 3],
    "bytes": lambda x, i: x[i.astype(np.uint8)],
    "take": lambda x, i: np.take(x, i) + x.take(i % 3, axis=1)[0],
    "take_along_axis": lambda x, i: np.take_along_axis(x, i[:, None], 0),
    "add.at": lambda x, i: added_at(x * 2, i, x[i]),
    "add.at of a number": lambda x, i: added_at(x.copy(), (i, i % 3), 1),
    "add.at in a view": lambda x, i: added_at(x.copy(), (slice(None), i % 3), x[:, :1]),
    "bincount": lambda x, i: np.bincount(i),
    "weighted bincount": lambda x, i: np.bincount(i, weights=x[i, 0], minlength=20),
}


@pytest.mark.parametrize("name", NUMPY_CASES)
def test_numpy(name):
    x, index = np.random.default_rng(0).normal(size=(9, 3)).astype(np.float32)[::-1], below(9, 50).numpy()
    actual, expected = fl.fuse(NUMPY_CASES[name], strict=True)(x, index), NUMPY_CASES[name](x, index)
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def test_unaligned_arrays_are_gathered_and_scattered():
    packed = np.zeros(40, [("pad", "i1"), ("x", "f4"), ("index", "i8")])
    packed["x"], packed["index"] = np.arange(40), np.arange(40) * 7 % 5
    function = fl.fuse(lambda x, i: added_at(np.zeros(5, np.float32), i, x + x[i]), strict=True)
    np.testing.assert_array_equal(
        function(packed["x"], packed["index"]), function.function(packed["x"], packed["index"])
    )


def test_add_at_is_not_traced_again():
    function, arguments = fl.fuse(added_at, strict=True), (np.zeros(3), np.array([0, 0, 2]), np.ones(3))
    function(*arguments)
    with counting() as grown:
        assert function(*arguments).tolist() == [4, 0, 2]
    assert grown["traces"] == 0


@pytest.mark.parametrize("bad", [5, -6, 2**40])
@pytest.mark.parametrize("place", [0, 17, 69])
def test_a_bad_index_changes_nothing(backend, bad, place):
    def update(out, x, index):
        out += x[index]

    out, index = backend.put(torch.ones(70)), torch.zeros(70, dtype=torch.long)
    index[place] = bad
    with pytest.raises(IndexError, match=f"index {bad} is out of bounds for size 5"):
        fl.fuse(update, strict=True)(out, backend.put(torch.ones(5)), backend.put(index))
        fl.synchronize()
    # A GPU skips the element.
    assert out.tolist() == [1 + (backend.name == "cuda" and k != place) for k in range(70)]


@pytest.mark.parametrize("bad", [5, -1, 2**32])
def test_a_bad_index_among_a_few_changes_nothing(backend, bad):
    out, index = backend.put(torch.zeros(2, 5)), backend.put(torch.tensor([[1, 1], [bad, 4]]))
    with pytest.raises(IndexError, match=f"index {bad} is out of bounds for size 5"):
        fl.fuse(lambda out, i: out.scatter_add_(1, i, out[:, :2] + 1), strict=True)(out, index)
        fl.synchronize()
    assert out.tolist() == ([[0, 2, 0, 0, 0], [0, 0, 0, 0, 1]] if backend.name == "cuda" else [[0] * 5] * 2)


def test_a_few_elements_of_each_row_are_not_grouped_and_have_the_same_bits_in_any_batch(backend):
    route = fl.fuse(lambda base, i, x: base.scatter_add(1, i, x) * 2, strict=True)
    given = [backend.put(x) for x in (torch.randn(50, 300), below(2, 50, 8), torch.randn(50, 8))]
    assert [kernel.name == "fuselane_group" for kernel in route.explain(*given).kernels] == [False, False]
    assert torch.equal(route(*given), torch.cat([route(*(x[row : row + 1] for x in given)) for row in range(50)]))


def test_negative_indices_count_from_the_end_only_where_torch_allows(backend):
    x, index = backend.put(torch.arange(3.0)), backend.put(torch.tensor([-1]))
    assert fl.fuse(lambda x, i: x[i], strict=True)(x, index).tolist() == [2]
    for function in (fl.index_select, fl.gather, lambda x, dim, i: fl.index_add(x, dim, i, x[:1])):
        with pytest.raises(IndexError, match="index -1 is out of bounds for size 3"):
            function(x, 0, index)
            fl.synchronize()


def test_an_index_into_nothing_is_refused():
    with pytest.raises(IndexError, match="size 0"):
        fl.index_select(torch.zeros(0, 2), 0, torch.tensor([0]))


def test_masks_are_left_to_the_library():
    x, function = torch.arange(4.0), fl.fuse(lambda x, mask: x[mask] + 1)
    assert function(x, x > 1).tolist() == [3, 4]


def test_an_output_may_overlap_the_source_or_the_index(backend):
    x, index = backend.put(torch.arange(100)), backend.put(torch.arange(100).flip(0))
    fl.fuse(lambda x, i: x.copy_(x[i]), strict=True)(x, index)
    assert x.tolist() == index.tolist()
    fl.fuse(lambda x: x.index_add_(0, x, x), strict=True)(x)
    assert x.tolist() == [99] * 100


@pytest.mark.parametrize("reduce", ["sum", "amax"])
@pytest.mark.parametrize("case", ["alone", "from itself", "copied", "into another"])
def test_a_few_rows_of_a_table_are_updated_in_place(backend, reduce, case):
    def update(table, other, index, x):
        (other if case == "into another" else table).copy_(table.scatter_reduce(0, index.expand_as(x), x, reduce))
        if case == "copied":
            other.copy_(table)

    expected = [normal(40, 16), normal(40, 16), below(40, 9, 1), normal(9, 16)]
    found = [backend.put(x.clone()) for x in expected]
    for run, given in ((fl.fuse(update, strict=True), found), (update, expected)):
        run(*given[:3], given[0][:9] if case == "from itself" else given[3])
    assert_close(found, expected, check_device=False)


PATCHES = {
    "add": lambda table, index, x: table.index_add_(0, index, x),
    "mean": lambda table, index, x: table.index_reduce_(0, index, x, "mean"),
    "towards": lambda table, index, x: table.index_add_(0, index, (x - table[index]) / 8),
    "fill": lambda table, index, x: table.index_fill_(0, index, -1.0),
    "put": lambda table, index, x: table.index_put_((index - len(table),), x, accumulate=True),
    "points": lambda table, index, x: table.index_put_((index, index % table.shape[1]), x[:, 0], accumulate=True),
    "columns": lambda table, index, x: table.T.index_add_(1, index, x.T),
    "a part": lambda table, index, x: table[1::2].index_add_(0, index // 3, x),
    "each row": lambda table, index, x: table.view(-1, len(table)).scatter_(1, index // (x.T.long().abs() + 1), 7.0),
}
UPDATES = {
    **PATCHES,
    "each column": lambda table, index, x: table.T.scatter_add_(1, index // (x.T.long().abs() + 1), x.T),
    "twice": lambda table, index, x: table.index_add_(0, index, x).index_fill_(0, index // 2, 3.0).sum(1),
    "another part": lambda table, index, x: table[1:].copy_(table[:-1].index_add(0, index // 2, x)),
    "after a write": lambda table, index, x: table.mul_(2).index_add_(0, index, x),
    "a copy": lambda table, index, x: table.index_fill(0, index, 2.0).index_add(0, index // 2, x),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize(("count", "width"), [(9, 1), (300, 3), (300, 17)])
def test_a_large_table_is_updated_by_a_few_indices(backend, update, count, width):
    # One row has enough elements to be cut into chunks, and the first and the last have some.
    index = torch.cat([torch.tensor([11_999, 0]), below(12_000, count // 3), torch.full([count // 2], 4_321)])
    expected = [normal(12_000, width), index, normal(len(index), width)]
    found = [backend.put(x.clone()) for x in expected]
    results = fl.fuse(UPDATES[update], strict=True)(*found), UPDATES[update](*expected)
    assert_close([found[0], results[0]], [expected[0], results[1]], check_device=False)


@pytest.mark.parametrize("update", PATCHES)
def test_the_grouping_for_an_update_does_not_grow_with_the_table(update):
    explained = fl.fuse(UPDATES[update], strict=True).explain(normal(100_000, 2), below(100_000, 50), normal(50, 2))
    (grouping,) = (kernel for kernel in explained.kernels if kernel.name == "fuselane_group")
    assert grouping.bytes_written < 2000


def test_a_bad_index_leaves_a_large_table_as_it_is():
    table, index = torch.zeros(10_000, 2), torch.tensor([*range(20), 10_000])
    with pytest.raises(fl.BoundsError, match="10000"):
        fl.fuse(UPDATES["add"], strict=True)(table, index, torch.ones(21, 2))
    assert not table.any()


def test_an_expanded_index_is_grouped_once_for_all_scatters():
    explained = fl.fuse(softmax_by_hand, strict=True).explain(torch.randn(600, 3), below(9, 600))
    assert [kernel.name == "fuselane_group" for kernel in explained.kernels] == [False, True, False]


def test_new_sizes_compile_nothing():
    function = fl.fuse(lambda x, i, j: torch.zeros_like(x).index_add_(0, i, x[j]), strict=True)
    function(torch.randn(50, 64), below(50, 100), below(50, 100))
    with counting() as grown:
        function(torch.randn(70, 64), below(70, 90), below(70, 90))
    assert grown["compiles"] == 0


def test_a_repeated_lookup_is_one_gather_until_its_operands_change(backend):
    def lookups(table, index):
        first, second = table[index], table[index]
        first += 1
        table *= 2
        third = table[index]
        index += 1
        return first, second, third, table[index] * table[index]

    table, index = torch.arange(9.0), torch.tensor([4, 0, 4, -2])
    for ours, expected in zip(
        backend.run(lookups, table.clone(), index.clone()), lookups(table.clone(), index.clone()), strict=True
    ):
        assert ours.tolist() == expected.tolist()
    assert fl.fuse(lambda table, index: table[index] * table[index]).explain(table, index).graph.count("gather") == 1
