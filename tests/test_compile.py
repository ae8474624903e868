"""The back end of `torch.compile`, against eager torch in float64."""

import copy
import math
import os
import subprocess
import sys

import fuselane as fl
import pytest
import torch
import torch.nn.functional as F
from fuselane import _native
from support import counting
from timing import peak_bytes
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from zoo import MODELS

FOLLOWS_SEGMENTS = torch.__version__ >= "2.9"
PRODUCTS = ("mm`", "convolution", "attention")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, backend="fuselane", **options)


def with_gradients(function, *arguments):
    """The results, the arguments afterwards, and their gradients."""
    arguments = tree_map(
        lambda x: x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x, arguments
    )
    results = tree_leaves(function(*arguments))
    total = sum(
        (result * torch.arange(result.numel()).view(result.shape).sin().to(result)).sum()
        for result in results
        if result.requires_grad
    )
    if torch.is_tensor(total):
        total.backward()
    tensors = [x for x in tree_leaves(arguments) if torch.is_tensor(x)]
    return results, tensors, [x.grad for x in tensors]


def normal(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)


def saved_sizes(function, *arguments):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.untyped_storage().nbytes()) or x, lambda x: x
    ):
        function(*arguments)
    return sizes


@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", MODELS)
def test_models_match_eager(device, name, trains):
    with torch.device(device):
        model, inputs = MODELS[name].make(True).double(), MODELS[name].inputs(3, True)
    inputs = {key: value.double() if value.is_floating_point() else value for key, value in inputs.items()}
    # Only the residual network has no dropout, and running statistics instead.
    model.train(trains and name == "ResNet-18")
    sides = []
    for own, wrap in ((model, compiled), (copy.deepcopy(model), lambda model: model)):
        with torch.set_grad_enabled(trains):
            results = wrap(own)(**inputs)
        if trains:
            results["loss"].backward()
        sides.append([results["logits"], results["loss"], [param.grad for param in own.parameters()], own.state_dict()])
    # The language models compute their loss, and Llama its norms, in float32.
    assert_close(*sides, rtol=1e-5, atol=1e-6)
    with torch.set_grad_enabled(trains):
        left = {found.operation for found in fl.explain(model, **inputs).breaks}
    assert {name for name in left if not any(word in name for word in (*PRODUCTS, "max_pool", "cumsum"))} == set()


FUNCTIONS = {
    "activations": lambda x, y: [
        f(x) * y for f in (F.gelu, F.silu, F.mish, F.elu, F.softplus, F.hardswish, F.logsigmoid, F.leaky_relu, F.relu6)
    ],
    "norms": lambda x, y: (
        F.layer_norm(x, (6,), y[0], y[1]),
        F.group_norm(x[None], 2),
        F.rms_norm(x, (6,), y[0]),
        F.normalize(x),
        x.softmax(0),
        x.log_softmax(1),
    ),
    "reductions": lambda x, y: (
        x.sum(),
        x.var(0),
        x.std(1, correction=0),
        x.max(1),
        x.amin(),
        x.logsumexp(1),
        (x > y).any(0),
        x.prod(0),
        x.norm(dim=1),
    ),
    "losses": lambda x, y: (
        F.mse_loss(x, y),
        F.smooth_l1_loss(x, y),
        F.binary_cross_entropy_with_logits(x, y.sigmoid()),
        F.cross_entropy(x, y.argmax(1), ignore_index=2, label_smoothing=0.1),
    ),
    "views": lambda x, y: (
        x.T[1:, ::2] * 2,
        (x + y).view(2, 2, 6).transpose(0, 2),
        x[2],
        *x.exp().chunk(2, 1),
        torch.cat([x, y]).roll(3, 0),
        F.pad(x, (1, -2)),
        x.flip(0).tril(),
    ),
    "indices": lambda x, y: (
        x[y.argmax(0) % 4],
        x.gather(1, y.argsort(1)),
        x.index_add(0, y[:, 0].argsort() // 2, y),
        x.scatter_reduce(0, (y > 0).long(), y, "amax"),
    ),
    "left to torch": lambda x, y: (
        (x.exp().cumsum(0) * 2).sort().values + 1,
        torch.fft.rfft(x * y).abs(),
        (x * 2).diagonal() + 1,
        (x + 1).as_strided((3, 3), (2, 1), 4).sin(),
    ),
    "products": lambda x, y: F.linear(F.linear(x, y, x[:, 0]).relu(), y.T, x[0]) + x,
    "copies": lambda x, y: (
        x.clone(),
        x.T.contiguous(),
        x.to(torch.float64, copy=True),
        F.dropout(y, training=False) + 1,
        torch.zeros_like(x),
        x.new_ones(3),
    ),
    "images": lambda x, y: (
        F.max_pool2d(F.conv2d(x.repeat(2, 3, 5, 2), y.reshape(2, 3, 2, 2)).relu(), 3, 2, 1),
        (x * y).reshape(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
    ),
    "pools": lambda x, y: (
        F.max_pool2d((x * y).repeat(2, 16, 1, 1), 2) + 1,
        F.max_pool2d(x.repeat(1, 16, 1, 1), 3, 1, return_indices=True),
    ),
    "bounds that cross": lambda x, y: x.sigmoid().logit(0.6),
    "no work": lambda x, y: (x, y.T),
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_operations_match_eager(device, name, dynamic):
    if dynamic and name == "norms" and torch.__version__ < "2.7":
        pytest.skip("this torch cannot trace the gradient of a group norm with dynamic shapes")
    function, arguments = FUNCTIONS[name], (normal(4, 6, device=device), normal(6, 4, device=device).T)
    ours, expected = compiled(function, dynamic=dynamic), with_gradients(function, *arguments)
    for _ in range(2):
        assert_close(found := with_gradients(ours, *arguments), expected)
    assert [x.stride() for x in found[0]] == [x.stride() for x in expected[0]]


def test_equal_results_share_no_memory(device):
    x = torch.ones(4, 4, device=device)
    with torch.no_grad():
        results = compiled(lambda x: (x.exp(), x.exp(), x.double().T, x.T.double(), x.clone(), x * 1))(x)
    assert len({own.untyped_storage().data_ptr() for own in (x, *results)}) == 7


def test_products_of_odd_sizes_are_padded(gpu):
    x, w, bias = (
        torch.randn(shape, device="cuda").half().requires_grad_() for shape in ((2048, 1027), (4099, 1027), (4099,))
    )

    def function(x, w, bias):
        return F.linear(x, w, bias), F.linear(x, w) / 32

    with torch.no_grad():
        x /= 32
    found, expected = (with_gradients(own, x, w, bias) for own in (compiled(function), function))
    assert_close(found, expected, rtol=0.01, atol=0.1)
    assert [result.stride() for result in found[0]] == [(4099, 1)] * 2


def test_new_sizes_compile_no_kernels(device):
    def function(x, w):
        return F.layer_norm(F.gelu(x @ w), (64,)).view(x.shape[0], 2, -1).softmax(-1) * x.shape[0]

    ours, w = compiled(function, dynamic=True), normal(64, 64, device=device)
    with_gradients(ours, normal(9, 64, device=device), w)
    with counting() as grown, torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (10, 13, 11):
            x = normal(rows, 64, device=device)
            assert_close(with_gradients(ours, x, w), with_gradients(function, x, w))
    assert grown["compiles"] == 0


def test_a_warm_call_traces_nothing():
    model, inputs = compiled(MODELS["BERT"].make(True)), MODELS["BERT"].inputs(2, True)
    for _ in range(2):
        model(**inputs).loss.backward()
    with counting() as grown:
        model(**inputs).loss.backward()
    assert grown["traces"] == 0 < grown["launches"]


def test_inputs_that_are_written(device):
    def function(x, table, count, index):
        rows, before = table[index] * x, count * 1
        table.mul_(2)
        count[1:] += count[:-1].clone()
        return rows.sin() @ x.T, before

    index = torch.randint(3, (40,), device=device)
    arguments = (
        normal(40, 5, device=device),
        normal(3, 5, device=device).detach(),
        torch.arange(4, device=device),
        index,
    )
    assert_close(with_gradients(compiled(function), *arguments), with_gradients(function, *arguments))


def assign(target, key, value):
    target[key] = value


UPDATES = {
    "index_copy": lambda cache, x, i: cache.index_copy_(1, i, x * 2),
    "index": lambda cache, x, i: assign(cache, (slice(None), i), x),
    "slices": lambda cache, x, i: (assign(cache[:, 2:], (slice(None), slice(3)), x), cache[1, 7].add_(x[0, 0])),
    "reshaped": lambda cache, x, i: assign(cache.view(-1, 16), i + 30, x[0]),
    "transposed": lambda cache, x, i: cache.transpose(0, 1)[5].mul_(x[:, 0]),
    "index_add": lambda cache, x, i: cache.index_add_(1, i, x).index_fill_(1, i[:2], 0.5),
}


@pytest.mark.parametrize("name", UPDATES)
def test_a_part_of_an_input_is_written_without_a_copy_of_the_rest(device, name):
    def function(cache, x, index):
        before = cache[:, :8] * 3
        UPDATES[name](cache, x, index)
        return cache[:, :8] @ x.mT, before + 1

    cache, x = (normal(2, rows, 16, device=device).detach() for rows in (500, 3))
    arguments, fused = (cache, x, torch.tensor([4, 0, 6], device=device)), compiled(function, dynamic=name == "slices")
    assert_close(with_gradients(fused, *arguments), with_gradients(function, *arguments))
    assert peak_bytes(lambda: fused(*arguments), device) < cache.nbytes / 2


def test_old_values_outlast_a_write_to_a_part(device):
    def function(cache, state, x, index):
        old, product = cache.clone(), x @ x.T
        cache[:2] = cache[1:3].clone() + 1
        spare = cache.index_add(0, index, x[:1])
        changed, fresh = product.index_copy(0, index, product[:1] * 2), state.index_copy(0, index, x[:1])
        state.copy_(fresh)
        total = torch.zeros_like(x)
        for row in range(3):
            total.index_add_(0, index + row, total[index] @ x[:16] + 1)
        return old @ x.T + spare.sum(), changed + product, fresh, total

    arguments = [normal(40, 16, device=device).detach() for _ in range(3)] + [torch.tensor([4], device=device)]
    found = with_gradients(compiled(function), *arguments)
    assert_close(found, with_gradients(function, *arguments))
    assert found[0][2].data_ptr() != found[1][1].data_ptr()


def test_dropout_follows_the_seed_and_its_gradient_the_mask(device):
    function = compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x @ torch.eye(100, device=device), 0.25)))
    x = torch.ones(100, 100, device=device, requires_grad=True)
    runs = [(torch.manual_seed(seed), function(x))[1] for seed in (1, 1, 2)]
    (first, second), again, other = runs
    assert torch.equal(first, again[0]) and not torch.equal(first, other[0])
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert ((first == 0) & (second == 0)).float().mean().item() == pytest.approx(1 / 16, abs=0.01)
    assert_close(torch.autograd.grad((first + 2 * second).sum(), x)[0], first + 2 * second)


def test_autocast(device):
    with torch.device(device):
        model, inputs = MODELS["Llama"].make(True), MODELS["Llama"].inputs(2, True)
    sides = []
    for forward in (compiled(model), model):
        with torch.autocast(device, torch.bfloat16):
            result = forward(**inputs)
        sides.append([result.logits, *torch.autograd.grad(result.loss, model.parameters())])
    assert_close(*sides, rtol=0.05, atol=0.01)


def test_a_float_that_changes(device):
    function, x = compiled(lambda x, gain: (x * gain).tanh() + gain), normal(5, device=device)
    for gain in (0.5, 1.5, 2.5, torch.tensor(0.25), torch.tensor(0.75)):
        assert_close(function(x, gain), (x * gain).tanh() + gain)


def test_a_training_step_can_be_captured(gpu):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.GELU()).cuda()
    x, gain = torch.randn(4, 8, device="cuda"), torch.tensor(1.5, dtype=torch.float64)

    def step(forward):
        return torch.autograd.grad(forward(x, gain).square().sum(), model.parameters())

    def plain(x, gain):
        return model(x) * gain

    ours = compiled(plain)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        step(ours)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        gradients = step(ours)
    x.mul_(-2)
    graph.replay()
    assert_close(gradients, step(plain), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_attention_stays_whole_under_a_mask_with_gaps(device, is_transposed):
    def attend(q, k, v):
        places = torch.arange(24, device=q.device)
        mask = (places[:, None] <= places).t() if is_transposed else (places[:, None] >= 0).expand(2, 1, 24, 24)
        return F.scaled_dot_product_attention(q, k, v, mask), F.scaled_dot_product_attention(k, q, v, attn_mask=mask)

    arguments = [torch.randn(2, 3, 24, 16, device=device, requires_grad=True) for _ in range(3)]
    sides = [torch.stack(forward(*arguments)) for forward in (compiled(attend), attend)]
    assert_close(
        *([side, *torch.autograd.grad(side.square().sum(), arguments)] for side in sides), rtol=1e-3, atol=1e-3
    )
    assert "`bmm`" not in {found.operation for found in fl.explain(attend, *arguments).breaks}


def repeated_heads(x, times):
    batch, heads, length, width = x.shape
    return x[:, :, None].expand(batch, heads, times, length, width).reshape(batch, heads * times, length, width)


@pytest.mark.parametrize("repeat", [repeated_heads, lambda x, times: x.repeat_interleave(times, 1)])
@pytest.mark.parametrize(
    "case", ["one token", "dynamic", "two tokens", "a mask for each head", "causal", "overwritten"]
)
def test_heads_that_share_a_key_attend_together(device, repeat, case):
    def attend(q, k, v, mask):
        k = k * 2
        keys, values = repeat(k, 3), repeat(v, 3)
        if case == "overwritten":
            k.zero_()
        options = {"is_causal": True} if case == "causal" else {"attn_mask": mask}
        return F.scaled_dot_product_attention(q, keys, values, scale=0.3, **options)

    q = normal(4, 6, 2 if case == "two tokens" else 1, 8, device=device)
    mask = torch.randn(4, 6 if case == "a mask for each head" else 1, 1, 50, dtype=torch.float64, device=device)
    arguments = q, normal(4, 2, 50, 8, device=device), normal(4, 2, 50, 8, device=device), mask
    ours = compiled(attend, dynamic=case == "dynamic")
    assert_close(with_gradients(ours, *arguments), with_gradients(attend, *arguments))
    repeats_the_cache = max(saved_sizes(ours, *arguments)) > arguments[1].nbytes
    assert repeats_the_cache == (case not in ("one token", "dynamic")) or device != "cpu"


def test_a_rehearsal_compiles_and_touches_nothing(device):
    function, x = fl.fuse(lambda x, i: x.add_(x[i].sum(0).tanh())), torch.ones(6, 5, device=device)
    _native.rehearse(lambda: function(x, torch.full((3,), 99, device=device)))
    fl.synchronize()
    before = fl.stats()
    assert_close(function(x, torch.arange(3, device=device)), torch.full_like(x, 1 + math.tanh(3)))
    assert fl.stats()[:2] == before[:2]


def test_the_library_sees_nothing_of_a_rehearsal():
    x = torch.ones(3)
    with FlopCounterMode(display=False):
        _native.rehearse(lambda: fl.fuse(torch.Tensor.zero_)(x))
    with pytest.raises(fl.TraceError):
        _native.rehearse(lambda: fl.fuse(lambda x: x.cumsum_(0))(x))
    assert x.tolist() == [1, 1, 1]


def test_a_first_run_on_a_gpu_finds_its_kernels_ready(gpu, monkeypatch):
    layers = [torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.Dropout(), torch.nn.Linear(8, 8), torch.nn.GELU()]
    rehearse, counts = _native.rehearse, []
    monkeypatch.setattr(_native, "rehearse", lambda work: (rehearse(work), counts.append(fl.stats()[:2])))
    result = compiled(torch.nn.Sequential(*layers).double().cuda())(normal(4, 8, device="cuda"))
    assert counts == [fl.stats()[:2]]
    result.backward(torch.ones_like(result))
    assert counts[1:] == [fl.stats()[:2]]


def test_gathers_are_not_saved_and_cross_entropy_stores_no_one_hot(device):
    def messages(x, w, source, target):
        return torch.zeros_like(x).index_add(0, target, x.index_select(0, source) * w[:, None] * x[target])

    arguments = normal(10, 32, device=device), normal(500, device=device), *torch.randint(10, (2, 500), device=device)
    assert max(saved_sizes(compiled(messages), *arguments)) <= 8 * 1000
    assert max(kernel.bytes_written for kernel in fl.explain(messages, *arguments).kernels) < 500 * 32 * 8 / 4

    logits, labels = normal(50, 3000, device=device), torch.randint(3000, (50,), device=device)
    written = [
        kernel.bytes_written for kernel in fl.explain(lambda x, y: F.cross_entropy(x, y), logits, labels).kernels
    ]
    assert logits.nbytes <= sum(written) < 1.05 * logits.nbytes


def test_explain_names_what_is_left_and_changes_nothing():
    norm, x = torch.nn.BatchNorm1d(4), torch.randn(8, 4)
    report = fl.explain(lambda x: norm(x.exp().cumsum(0)).relu(), x)
    assert [(found.operation, found.file) for found in report.breaks] == [("`cumsum`", "test_compile.py")]
    assert "left to torch: `cumsum`" in str(report) and "fuselane_exp" in str(report)
    assert (norm.running_mean.tolist(), norm.num_batches_tracked.item(), norm.weight.grad) == ([0] * 4, 0, None)
    report = fl.explain(lambda x: (x.exp() + x).relu(), x)
    assert (len(report.kernels), report.bytes_moved, report.bytes_saved) == (1, 2 * x.nbytes, 5 * x.nbytes)


def test_the_profiler_shows_kernels_by_name(device):
    function, x = compiled(lambda x: x.exp().tanh()), torch.ones(4, device=device)
    function(x)
    with torch.profiler.profile() as profile:
        function(x).cpu()
    assert device in {event.device_type.name.lower() for event in profile.events() if event.name == "fuselane_exp_tanh"}


def test_no_compiler_and_no_triton():
    code = """if True:
        import sys
        sys.modules["triton"] = None
        import torch
        x = torch.ones(3, requires_grad=True)
        torch.compile(lambda x: (x * x + 1).sum(), backend="fuselane")(x).backward()
        print(x.grad.tolist(), sys.modules["fuselane"].stats().launches)
    """
    output = subprocess.check_output([sys.executable, "-c", code], env={**os.environ, "PATH": ""}, text=True)
    assert output == "[2.0, 2.0, 2.0] 2\n"


@fl.fuse
def message(x, w, source, edges):
    return edges.sum(fl.exp(x[source]) * edges.softmax(w)[:, None]) + edges.max(w)[:, None]


class Layer(torch.nn.Module):
    @fl.fuse
    def scaled(self, x):
        return F.silu(x) * 2

    def forward(self, x, w, source, target, edges):
        scatter = fl.torch_scatter
        rows, offsets = self.scaled(x)[source], torch.arange(7, device=x.device) * 3
        return (
            message(x, w, source, edges),
            edges.gather(x) * fl.Segments(source, 6).mean(rows)[target],
            scatter.scatter_max(rows, target, 0, dim_size=6),
            scatter.scatter_mean(rows, target, 0, out=x.clone()),
            scatter.scatter_softmax(rows, target, 0, dim_size=6),
            scatter.gather_csr(scatter.segment_min_csr(rows, offsets)[0], offsets, out=rows.clone()),
            scatter.gather_coo(scatter.segment_sum_coo(rows, target.sort().values, dim_size=6), target.sort().values),
        )


def layer_arguments(device):
    source, target = torch.randint(6, (2, 20), device=device)
    return normal(6, 3, device=device), normal(20, device=device), source, target, fl.Segments(target, 6)


def layer_gradients(layer, arguments):
    return with_gradients(lambda *tensors: layer(*tensors, arguments[-1]), *arguments[:-1])


@pytest.mark.parametrize("backend_name", ["eager", "aot_eager", "fuselane"])
def test_fused_functions_and_segments_in_a_compiled_model(device, backend_name):
    arguments = layer_arguments(device)
    ours = torch.compile(Layer(), backend=backend_name, fullgraph=FOLLOWS_SEGMENTS)
    assert_close(layer_gradients(ours, arguments), layer_gradients(Layer(), arguments))


@pytest.mark.skipif(not FOLLOWS_SEGMENTS, reason="this Dynamo cannot follow a subclass of tuple")
def test_a_compiled_message_is_one_kernel():
    x, w, source, _, edges = layer_arguments("cpu")
    function = fl.fuse(lambda x, w: edges.sum(x[source] * w[:, None]))
    with torch.no_grad():
        report = fl.explain(lambda x, w: function(x, w).relu(), x, w)
    assert (len(report.kernels), report.breaks) == (1, ())


def test_what_dynamo_cannot_follow_still_runs():
    module, x = fl.fuse(torch.nn.Sequential(torch.nn.Softplus(), torch.nn.Tanh())), normal(4, 3)
    index = torch.tensor([0, 2, 2, 1])

    def function(x):
        return module(x), fl.reduce(x.detach(), lambda a, b: a * b, dim=0), fl.torch_scatter.scatter_sum(x, index, 0)

    assert_close(with_gradients(compiled(function), x), with_gradients(function, x))
    assert_close(compiled(module)(x), F.softplus(x).tanh())
    assert_close(compiled(fl.fuse(lambda x: x.exp()))(x), x.exp())


@pytest.mark.parametrize("how", ["plain", "reentrant", "compiled"])
def test_checkpoints(device, how):
    arguments = layer_arguments(device)

    def function(*tensors):
        return checkpoint(
            lambda *given: tuple(tree_leaves(Layer()(*given, arguments[-1]))[:3]),
            *tensors,
            use_reentrant=how == "reentrant",
        )

    found = with_gradients(compiled(function) if how == "compiled" else function, *arguments[:-1])
    assert_close(found, with_gradients(lambda *given: tree_leaves(Layer()(*given, arguments[-1]))[:3], *arguments[:-1]))


def test_segments_under_autocast_keep_their_type(device):
    x, index = torch.ones(4, 2, device=device), torch.tensor([0, 1, 1, 1], device=device)
    with torch.autocast(device, torch.bfloat16):
        for function in (fl.torch_scatter.scatter_sum, compiled(fl.torch_scatter.scatter_sum)):
            result = function(x @ x[:2], index, 0, dim_size=2)
            assert (result.dtype, result.tolist()) == (torch.bfloat16, [[2, 2], [6, 6]])


def test_a_compiled_optimizer_step():
    param = torch.nn.Parameter(torch.zeros(3))
    param.grad, optimizer = torch.ones(3), fl.optim.SGD([param], 0.5, momentum=0.5)
    step = compiled(lambda: optimizer.step())
    assert [(step(), param[0].item())[1] for _ in range(2)] == [-0.5, -1.25]
