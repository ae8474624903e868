"""Any rank, broadcasting and strides, for inputs and outputs, on each back end."""

import random

import fuselane as fl
import pytest
import torch
from support import DTYPES, assert_same, fenced, sample, using

SIZES = [1, 2, 3, 4, 5, 8, 16, 17, 33, 64, 70, 130]


def scrambled(rng, dtype, shape):
    """A tensor of this shape with its dimensions in any order in memory, perhaps with gaps and an offset."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.5 else list(range(len(shape)))
    steps = [rng.choice([1, 1, 1, 1, 2, 3]) for _ in shape]
    starts = [rng.choice([0, 0, 0, 1, 4]) for _ in shape]
    whole = sample(dtype, *(shape[dim] * steps[dim] + starts[dim] for dim in order))
    whole = whole.permute([order.index(dim) for dim in range(len(shape))])
    return whole[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]


def random_shape(rng):
    while True:
        shape = [rng.choice(SIZES) for _ in range(rng.randrange(6))]
        if torch.Size(shape).numel() <= 12_000:
            return shape


def broadcastable(rng, shape):
    return [size if rng.random() < 0.7 else 1 for size in shape[rng.choice([0, 0, 0, 1]) :]]


@pytest.mark.parametrize("seed", range(8))
def test_random_layouts(backend, seed):
    def function(mask, a, b):
        return torch.where(mask, a, b)

    rng, fused = random.Random(seed), fl.fuse(function, strict=True)
    for _ in range(6 if backend.name == "cuda" else 25):
        shape, dtype = random_shape(rng), rng.choice(DTYPES)
        operands = [scrambled(rng, kind, broadcastable(rng, shape)) for kind in (torch.bool, dtype)]
        operands.append(scrambled(rng, dtype, shape))
        assert_same(backend.run(function, *operands), function(*operands))

        # Nothing but the output's own elements may change.
        expected = scrambled(rng, dtype, shape)
        whole = torch.empty(0, dtype=dtype).set_(expected.untyped_storage())
        moved = backend.put(whole.clone())
        fused(*map(backend.put, operands), out=moved.as_strided(shape, expected.stride(), expected.storage_offset()))
        expected.copy_(function(*operands))
        assert_same(moved.cpu(), whole)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(16, 16), (64, 128), (300, 517), (3, 68, 36), (1000, 3), (3, 1000)])
def test_transposed(backend, dtype, shape):
    def function(a, b, c):
        return torch.where(a == b.mT, c.mT, a)

    a, b, c = sample(dtype, *shape), *(sample(dtype, *shape).mT.contiguous() for _ in range(2))
    assert_same(backend.run(function, a, b, c), function(a, b, c))

    # A GPU walks the tiles of a longer formula in another way.
    def longer(a, b, c):
        for _ in range(4):
            a = function(a.maximum(c.mT), b, c)
        return a

    torch.testing.assert_close(backend.run(longer, a, b, c), longer(a, b, c), rtol=0, atol=0)


@pytest.mark.parametrize("inner", [1, 2, 3, 5, 8, 12, 24, 100])
def test_short_inner_dimension(backend, inner):
    x, bias, gain = (sample(torch.float32, 3001, inner), sample(torch.float32, inner), sample(torch.float32, 3001, 1))
    assert_same(backend.run(lambda x, bias: x + bias, x, bias), x + bias)
    assert_same(backend.run(lambda x, bias, gain: (x + bias) * gain, x, bias, gain), (x + bias) * gain)


@pytest.mark.parametrize("shape", [(9, 130, 7, 7), (17, 3000, 1, 3), (8, 5, 5, 5)])
def test_a_scale_for_each_channel(backend, shape):
    x, scale = sample(torch.float32, *shape), sample(torch.float32, shape[1], 1, 1)
    assert_same(backend.run(torch.mul, x, scale), x * scale)


@pytest.mark.parametrize("seed", range(3))
def test_layouts_large_enough_for_threads(seed):
    rng, fused = random.Random(seed), fl.fuse(torch.where, strict=True)
    shapes = ([rng.choice([1, 2, 3, 9, 49, 129, 300, 4099]) for _ in range(rng.randrange(2, 5))] for _ in range(150))
    for shape in (shape for shape in shapes if 50_000 < torch.Size(shape).numel() < 600_000):
        dtype = rng.choice(DTYPES)
        operands = [scrambled(rng, kind, broadcastable(rng, shape)) for kind in (torch.bool, dtype)]
        operands.append(scrambled(rng, dtype, shape))
        assert_same(fused(*operands), torch.where(*operands))
        assert_same(fused(*operands, out=scrambled(rng, dtype, shape)), torch.where(*operands))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.int32, torch.float64])
def test_every_short_length_and_offset(backend, dtype):
    source, fused = sample(dtype, 160), fl.fuse(torch.clone, strict=True)
    for length in range(150):
        start, target = length % 5, backend.put(torch.zeros(160, dtype=dtype))
        fused(backend.put(source[3 - start % 4 :][:length]), out=target[start : start + length])
        expected = torch.zeros(160, dtype=dtype)
        expected[start : start + length] = source[3 - start % 4 :][:length]
        assert_same(target.cpu(), expected)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,) * 9, (2,) * 11])
def test_no_elements_one_element_and_high_rank(backend, shape):
    a = sample(torch.float32, *shape)
    b = sample(torch.float32, *shape[::-1]).permute(list(range(len(shape)))[::-1])
    assert_same(backend.run(lambda a, b: a * 2 - b, a, b), a * 2 - b)


def test_views_inside_the_function_are_one_kernel(backend):
    def stencil(x, w):
        y = (x * 2).transpose(0, 1)[None]
        left, right = y.chunk(2, -1)
        return (left[:, 2:] - right[:, :-2] * w[1, ::2].unsqueeze(-1).expand(-1, 10)[:9]).squeeze(0)

    x, w = sample(torch.float32, 20, 11), sample(torch.float32, 2, 18)
    assert_same(backend.run(stencil, x, w), stencil(x, w))
    assert len(fl.fuse(stencil).explain(backend.put(x), backend.put(w)).kernels) == 1


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float64])
def test_short_rows_are_updated_in_place_once(backend, dtype):
    for length in (17, 24, 33, 63):
        x, shift = torch.randint(50, (5, length + 2)).to(dtype), torch.randint(1, 9, (5, 1)).to(dtype)
        found = backend.put(x.clone())
        fl.fuse(lambda x, shift: x[:, 1:-1].add_(shift), strict=True)(found, backend.put(shift))
        x[:, 1:-1] += shift
        assert_same(found.cpu(), x)


def test_results_keep_the_order_of_their_inputs(backend):
    x, bias = (sample(torch.float32, 2, 3, 4, 5).to(memory_format=torch.channels_last), sample(torch.float32, 3, 1, 1))
    for function in (lambda x, bias: bias + x.exp(), lambda x, bias: x.permute(3, 0, 2, 1) * 2):
        assert backend.run(function, x, bias).stride() == function(x, bias).stride()


@pytest.mark.parametrize("shape", [(40, 33), (260, 256)])
def test_results_are_row_major_where_torchs_always_are(backend, shape):
    def function(x, index):
        normalized = x.softmax(0), x.log_softmax(1), torch.nn.functional.layer_norm(x, shape[:1])
        return tuple(own.view(-1) for own in (*normalized, x.masked_fill(x > 0, 1), x.index_add(0, index, x[:2])))

    x, index = torch.randn(shape).T, torch.tensor([3, 1])
    torch.testing.assert_close(backend.run(function, x, index), function(x, index))


@pytest.mark.parametrize("order", [(0, 2, 3, 1), (0, 1, 3, 2), (0, 2, 1, 3)])
def test_norms_and_lookups_lay_their_results_out_as_torch_does(backend, order):
    def function(x, index):
        F = torch.nn.functional
        norms = F.rms_norm(x, [6]), F.batch_norm(x, None, None, training=True)
        losses = F.cross_entropy(x, (x[:, 0] > 0).long(), reduction="none")
        return *norms, losses, x[index], torch.stack([x[0], x[1]]), x.take_along_dim(index.view(-1, 1, 1, 1), 0)

    x = torch.randn([3 + dim for dim in order]).permute([order.index(dim) for dim in range(4)])
    index = torch.tensor([2, 0])
    for ours, expected in zip(backend.run(function, x, index), function(x, index), strict=True):
        torch.testing.assert_close(ours, expected, check_stride=True)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last, torch.channels_last_3d])
@pytest.mark.parametrize("source", ["dense", "turned", "in that format"])
def test_memory_formats(device, memory_format, source):
    def function(x):
        same, doubled = x.contiguous(memory_format=memory_format), (x * 2).contiguous(memory_format=memory_format)
        copies = (torch.clone(x, memory_format=own) for own in (memory_format, torch.preserve_format))
        return same, doubled, torch.ones_like(x, memory_format=memory_format), *copies

    x = torch.randn(2, 3, 4, 5, *[6] * (memory_format is torch.channels_last_3d), device=device, requires_grad=True)
    given = x.transpose(0, 2) if source == "turned" else x
    given = x.contiguous(memory_format=memory_format) if source == "in that format" else given
    found, expected = fl.fuse(function, strict=True)(given), function(given)
    for ours, theirs in zip(found, expected, strict=True):
        assert torch.equal(ours, theirs) and (ours.stride(), ours is given) == (theirs.stride(), theirs is given)
        if theirs.requires_grad:
            assert torch.equal(*(torch.autograd.grad(own, x, given, retain_graph=True)[0] for own in (ours, theirs)))
        else:
            assert not ours.requires_grad


def test_a_memory_format_of_another_rank_is_torchs_error():
    with pytest.raises(RuntimeError, match="required rank 4"):
        fl.fuse(lambda x: (x * 2).clone(memory_format=torch.channels_last))(torch.ones(2, 3))


def test_results_of_several_shapes_and_types(backend):
    def function(a, b):
        doubled = a * 2
        return doubled, doubled + b, doubled > b, b.int()

    a, b = sample(torch.float32, 37), sample(torch.float32, 5, 1)
    for actual, expected in zip(backend.run(function, a, b), function(a, b), strict=True):
        assert_same(actual, expected)
    assert len(fl.fuse(function).explain(backend.put(a), backend.put(b)).kernels) == 3


UNARY = [torch.exp, torch.expm1, torch.tanh, torch.sigmoid, torch.rsqrt, torch.nan_to_num, lambda x: x.float() ** 5]
BINARY = [torch.add, torch.mul, torch.div, torch.maximum, torch.minimum, torch.lt, lambda a, b: a.where(a > b, b)]


@pytest.mark.parametrize("seed", range(4))
def test_random_expressions_have_the_same_bits_as_the_interpreter(backend, seed):
    rng = random.Random(seed)
    for _ in range(4 if backend.name == "cuda" else 12):
        shape = random_shape(rng)
        operands = [scrambled(rng, rng.choice(DTYPES), broadcastable(rng, shape)) for _ in range(4)]
        choices = [(rng.random(), rng.randrange(99), rng.randrange(99), rng.randrange(99)) for _ in range(25)]

        def function(*values, choices=choices):
            values = list(values)
            for draw, which, first, second in choices:
                a, b = values[-1 - first % 4], values[second % len(values)]
                values.append(
                    a.to(DTYPES[which % 7])
                    if draw < 0.2
                    else UNARY[which % 7](a)
                    if draw < 0.5
                    else BINARY[which % 7](a, b)
                )
            return tuple(values[-6:])

        actual = backend.run(function, *operands)
        with using("portable") as interpreter:
            for one, other in zip(actual, interpreter.run(function, *operands), strict=True):
                assert_same(one, other)
        fl._native.use_backend(None if backend.name == "cuda" else backend.name)


@pytest.mark.parametrize("fields", [2, 3, 4, 8])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.float32, torch.float64])
def test_the_fields_of_records(backend, dtype, fields):
    def function(x):
        return torch.stack([x[..., field] * 2 + x[..., field - 1] for field in range(fields)], -1)

    whole = torch.randint(50, (3, 1104, fields)).to(dtype)
    for x in (whole[:, 1:], whole[:, 16:], whole[0, :1001], whole[:, :5]):
        assert torch.equal(backend.run(function, x), function(x))


@pytest.mark.parametrize("fields", [2, 3, 4])
@pytest.mark.parametrize("dtype", ["uint8", "float16", "int32", "float64"])
def test_records_of_every_short_length_stay_within_their_arrays(backend, dtype, fields):
    def swapped(x, out):
        out.copy_(torch.stack([x[:, -1 - field] + field for field in range(fields)], 1))

    if backend.name == "cuda":
        pytest.skip("only the host's pages can be fenced")
    fused = fl.fuse(swapped, strict=True)
    for count in [*range(16, 70), 127, 128, 129]:
        x, out = (torch.from_numpy(fenced(count * fields, dtype, at_end=True)).view(count, fields) for _ in range(2))
        x.copy_(torch.randint(50, x.shape))
        fused(x, out)
        assert torch.equal(out, x.flip(1) + torch.arange(fields))
        assert torch.equal(backend.run(torch.neg, x[:, -1]), -x[:, -1])


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
@pytest.mark.parametrize("at_end", [False, True])
def test_narrow_rows_of_any_length_stay_within_their_arrays(backend, dtype, at_end):
    if backend.name == "cuda":
        pytest.skip("only the host's pages can be fenced")
    fused = fl.fuse(lambda x, out: (out.copy_(x + 1), x.sum()), strict=True)
    for count in range(1, 70):
        x, out = (torch.from_numpy(fenced(count, dtype, at_end)) for _ in range(2))
        x.copy_(torch.randint(-30_000, 30_000, x.shape))
        assert fused(x, out)[1] == x.sum()
        assert torch.equal(out, x + 1)


@pytest.mark.parametrize("shape", [(70, 1100, 3), (33, 5, 40, 2), (3, 50, 300, 7), (300, 20, 40)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.float64])
def test_short_reductions_of_an_array_in_reverse_order(backend, dtype, shape):
    def function(x, y):
        return x.amax(-1), (x + y).amin(-1), x - x.amin(-1, keepdim=True)

    x, y = torch.randint(99, shape[::-1]).to(dtype).permute(*reversed(range(len(shape)))), torch.randint(99, shape)
    assert all(map(torch.equal, backend.run(function, x, y.to(dtype)), function(x, y.to(dtype))))


@pytest.mark.parametrize("shape", [(1, 1100), (1, 2049), (3, 2000), (26, 66), (17, 130), (2, 32, 270)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.complex64])
def test_stencils_in_place_and_into_gaps(backend, dtype, shape):
    def function(x, out):
        out[..., 1:-1] += x[..., :-2] + x[..., 2:] + x[..., :1] + torch.arange(shape[-1] - 2, device=x.device) % 3

    x = torch.randint(50, shape).to(dtype)
    for copies in (1, 3):
        found, expected = backend.put(torch.stack([x] * copies, -1)), torch.stack([x] * copies, -1)
        fl.fuse(function, strict=True)(backend.put(x), found[..., -1])
        function(x, expected[..., -1])
        assert torch.equal(found.cpu(), expected)


@pytest.mark.parametrize("shape", [(300, 301), (2, 5, 20000), (3, 150, 500), (256, 272), (40, 33, 70)])
def test_a_long_reduction_of_arrays_in_both_orders(backend, shape):
    def function(a, b):
        return (a * b).sum((-2, -1)), (a - b).argmax()

    a, b = torch.randint(9, shape), torch.randint(1000, (*shape[:-2], shape[-1], shape[-2])).mT
    assert all(map(torch.equal, backend.run(function, a, b), function(a, b)))
