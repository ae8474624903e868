"""The optimizers, against torch's own in float64, and against their papers' formulas."""

import copy
import io
import math
import pickle

import fuselane as fl
import pytest
import torch
from fuselane import optim
from support import assert_same, counting
from torch.testing import assert_close

OPTIONS = {
    "Adagrad": [{"lr_decay": 0.1, "initial_accumulator_value": 0.3, "eps": 1e-3}],
    "Adam": [{"amsgrad": True, "betas": (0.8, 0.9)}],
    "AdamW": [{"amsgrad": True, "eps": 1e-3}],
    "SGD": [{"momentum": 0.9, "dampening": 0.3}, {"momentum": 0.5, "nesterov": True}],
    "RMSprop": [{"centered": True}, {"momentum": 0.5, "alpha": 0.9}, {"momentum": 0.5, "centered": True}],
    "Adadelta": [{"rho": 0.5}],
    "Adamax": [{"betas": (0.5, 0.9)}],
    "NAdam": [{"momentum_decay": 0.1, "decoupled_weight_decay": True}],
    "RAdam": [{"betas": (0.5, 0.9), "decoupled_weight_decay": True}],
}
SETTINGS = [
    pytest.param(name, options, id=f"{name} {' '.join(options)}")
    for name, listed in OPTIONS.items()
    for options in ({}, {"weight_decay": 0.1, "maximize": True}, *({"weight_decay": 0.05, **own} for own in listed))
]


@optim.rule(state=("moment",))
def SignMomentum(param, grad, moment, *, lr=1e-4, beta=0.9):
    moment = torch.lerp(grad, moment, beta)
    return param - lr * moment.sign(), moment


ALL = [*(getattr(optim, name) for name in OPTIONS), optim.Lion, optim.Lamb, SignMomentum]


def parameters(dtype=torch.float64, device="cpu"):
    """Of no dimensions, transposed, unaligned, complex, and last an empty one."""
    torch.manual_seed(1)
    tensors = [
        torch.randn(shape, dtype=torch.float64).to(device, dtype) for shape in ((), (5, 7), (34,), (3, 2), (0, 2))
    ]
    tensors[1:3] = tensors[1].T, tensors[2][1:]
    tensors[3] = torch.view_as_complex(tensors[3]) if dtype.itemsize > 2 else tensors[3]
    return list(map(torch.nn.Parameter, tensors))


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, steps, first=0):
    """Now and then, a parameter has no gradient."""
    for step in range(first, first + steps):
        generator = torch.Generator().manual_seed(step)
        for number, param in enumerate(params_of(optimizer)):
            grad = torch.randn(
                param.shape, dtype=torch.cdouble if param.is_complex() else torch.double, generator=generator
            )
            param.grad = None if (step + number) % 7 == 6 else grad.to(param)
        optimizer.step()
    return [param.detach().cpu() for param in params_of(optimizer)]


@pytest.mark.parametrize(("name", "options"), SETTINGS)
def test_a_hundred_steps_match_torch(backend, name, options):
    steps = 8 if backend.name.startswith("simulated") else 100
    ours = getattr(optim, name)(parameters(device=backend.device), 0.01, **options)
    theirs = getattr(torch.optim, name)(parameters(), 0.01, **options)
    assert isinstance(ours, type(theirs))
    assert_close(train(ours, steps), train(theirs, steps), rtol=1e-11, atol=1e-11)
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    states = [{key: dict(state) for key, state in own.state_dict()["state"].items()} for own in (ours, theirs)]
    if name == "SGD":
        states = [{key: state["momentum_buffer"] for key, state in own.items()} for own in states]
    assert_close(*states, rtol=1e-11, atol=1e-11, check_device=False)


@pytest.mark.parametrize("name", OPTIONS)
def test_float32_and_a_state_dict_that_moves_both_ways(backend, name):
    options = OPTIONS[name][0]
    expected = train(getattr(torch.optim, name)(parameters(), 0.01, **options), 9)
    params, saved = parameters(torch.float32, backend.device), None
    for turn, package in enumerate((torch.optim, optim, torch.optim)):
        optimizer = getattr(package, name)(params, 0.01 if saved is None else 5.0, **options)
        if saved:
            optimizer.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), map_location="cpu"))
        actual = train(optimizer, 3, 3 * turn)
        torch.save(optimizer.state_dict(), saved := io.BytesIO())
    assert_close(actual, expected, rtol=1e-5, atol=1e-5, check_dtype=False)


def by_formula(update, steps):
    """`update(param, grad, state, step)` gives the change. Complex numbers are pairs of real ones."""

    class Reference(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for param in (param for param in params_of(self) if param.grad is not None):
                p, g = (torch.view_as_real(x) if x.is_complex() else x for x in (param, param.grad))
                state = self.state[param] = self.state.get(param, {"m": 0, "v": 0, "step": 0})
                state["step"] += 1
                p -= update(p, g, state, state["step"])

    return train(Reference(parameters(), {}), steps)


def lion(p, g, state, step):
    direction, state["m"] = (0.9 * state["m"] + 0.1 * g).sign(), 0.99 * state["m"] + 0.01 * g
    return 0.01 * (direction + 0.1 * p)


def lamb(p, g, state, step):
    state["m"], state["v"] = 0.9 * state["m"] + 0.1 * g, 0.999 * state["v"] + 0.001 * g * g
    u = state["m"] / (1 - 0.9**step) / ((state["v"] / (1 - 0.999**step)).sqrt() + 1e-6) + 0.1 * p
    return 0.01 * u * (p.norm() / u.norm() if p.numel() else 1)


@optim.rule(state=("m", "v"))
def OwnLamb(param, grad, m, v, *, lr, betas=(0.9, 0.999), weight_decay=0.0, step):
    m.lerp_(grad, 1 - betas[0])
    v = betas[1] * v + (1 - betas[1]) * grad**2
    u = m / (1 - betas[0] ** step) / ((v / (1 - betas[1] ** step)).sqrt() + 1e-6) + weight_decay * param
    return param - lr * u * param.norm() / u.norm(), m, v


@optim.rule(state="m")
def OwnLion(param, grad, m, *, lr, weight_decay=0.0):
    if weight_decay:
        param = param * (1 - lr * weight_decay)
    return param.add((0.9 * m + 0.1 * grad).sign(), alpha=-lr), 0.99 * m + 0.01 * grad


@pytest.mark.parametrize(("kind", "update"), [(optim.Lion, lion), (OwnLion, lion), (optim.Lamb, lamb), (OwnLamb, lamb)])
def test_the_rules_that_torch_lacks(backend, kind, update):
    assert_close(train(kind(parameters(device=backend.device), lr=0.01, weight_decay=0.1), 10), by_formula(update, 10))


def test_lamb_on_a_long_parameter(backend):
    param = torch.nn.Parameter(torch.randn(70_000, dtype=torch.float64, device=backend.device))
    param.grad = torch.randn_like(param)
    expected = param - lamb(param, param.grad, {"m": 0, "v": 0}, 1)
    optim.Lamb([param], 0.01, weight_decay=0.1).step()
    assert_close(param, expected)


@pytest.mark.parametrize("kind", ALL, ids=lambda kind: kind.__name__)
def test_copies_and_checkpoints_go_on_as_if_never_stopped(kind):
    options = {"lr": 0.01, "state_dtype": torch.float32, "stochastic_rounding": True, "max_grad_norm": 2.0}
    original = kind(parameters(torch.bfloat16), **options)
    train(original, 3)
    resumed = kind([torch.nn.Parameter(param.detach().clone()) for param in params_of(original)], lr=1.0)
    torch.save(original.state_dict(), saved := io.BytesIO())
    resumed.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    assert {value.dtype for state in resumed.state.values() for value in state.values()} == {torch.float32}
    others = [resumed, copy.deepcopy(original), pickle.loads(pickle.dumps(original))]
    expected = train(original, 3, 3)
    for other in others:
        assert_close(train(other, 3, 3), expected, rtol=0, atol=0)


def test_a_checkpoint_of_the_first_release_loads():
    group = {"lr": 0.5, "momentum": 0.5, "dampening": 0, "weight_decay": 0, "nesterov": False, "maximize": False}
    own = {"state_dtype": torch.float32, "stochastic_rounding": True, "rounding_seed": 7, "max_grad_norm": 100.0}
    state = {"step": torch.tensor(3.0), "momentum_buffer": torch.tensor([2.0 + 2**-20])}
    param = torch.nn.Parameter(torch.zeros(1, dtype=torch.bfloat16))
    optimizer, param.grad = optim.SGD([param]), torch.zeros_like(param)
    optimizer.load_state_dict({"state": {0: state}, "param_groups": [{**group, **own, "params": [0]}]})
    optimizer.step()
    assert [value.item() for value in (param, *optimizer.state[param].values())] == [-0.5, 4, 1 + 2**-21]


def test_groups_schedulers_closures_and_hooks_compile_nothing_new(backend):
    outcomes = []
    for package in (optim, torch.optim):
        params, calls = parameters(device=backend.device)[:3], []
        optimizer = package.AdamW([{"params": params[:1], "weight_decay": 0.0}, {"params": params[1:2]}], lr=0.1)
        optimizer.add_param_group({"params": params[2:], "betas": (0.5, 0.6)})
        optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append("hook"))
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)

        def closure(optimizer=optimizer, params=params):
            optimizer.zero_grad()
            (loss := sum(param.cos().sum() for param in params)).backward()
            return loss

        optimizer.step(closure)
        with counting() as grown:
            for _ in range(5):
                scheduler.step()
                calls.append(optimizer.step(closure).item())
        assert (grown["compiles"], grown["traces"], calls.count("hook")) == (0, 0, 6)
        outcomes.append([*params, torch.tensor(calls[2::2])])
    assert_close(*outcomes)


def test_hundreds_of_tensors_take_a_few_launches(backend):
    params = [torch.nn.Parameter(torch.zeros(4 + size % 50, device=backend.device)) for size in range(400)]
    for number, param in enumerate(params):
        param.grad = torch.full_like(param, number)
    with counting() as grown:
        optim.Adagrad(params, lr=1.0, initial_accumulator_value=1.0).step()
    assert grown["launches"] <= (3 if backend.name in ("avx512", "avx2", "portable") else 5)
    assert_close(
        torch.stack([param[-1] for param in params]).cpu(), -torch.arange(400.0) / (torch.arange(400.0) ** 2 + 1).sqrt()
    )


def one_step(kind, values, grad, backend, **options):
    param = torch.nn.Parameter(backend.put(values))
    param.grad = backend.put(grad)
    kind([param], **options).step()
    return param.detach().cpu()


def test_by_hand(backend):
    columns = torch.tensor([[1.0, -3], [2, 4]]).T
    assert one_step(optim.SGD, torch.zeros(2, 2), columns, backend, lr=1.0).tolist() == [[-1, -2], [3, -4]]
    zero = torch.zeros(1, dtype=torch.complex64)
    assert_close(one_step(optim.Adam, zero, zero + (3 + 4j), backend, lr=0.1), torch.tensor([-0.1 - 0.1j]))
    assert one_step(optim.SGD, torch.tensor([math.inf]), torch.ones(1), backend, lr=1.0).item() == math.inf


@pytest.mark.parametrize("kind", ALL, ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("found_inf", [1.0, 2.0])
def test_nothing_changes_when_an_infinity_is_found(backend, kind, found_inf):
    optimizer = kind(parameters(torch.float32, backend.device), lr=0.1, max_grad_norm=1.0)
    train(optimizer, 1)
    params_of(optimizer)[1].grad[0, 0] = math.inf
    tensors = [x for param in params_of(optimizer) for x in (param, param.grad, *optimizer.state[param].values())]
    before = copy.deepcopy(tensors)
    optimizer.grad_scale, optimizer.found_inf = (torch.tensor(x, device=backend.device) for x in (8.0, found_inf))
    optimizer.step()
    assert_close(tensors, before, rtol=0, atol=0)


@pytest.mark.parametrize("unscales", [False, True])
def test_a_grad_scaler_with_clipping(backend, unscales):
    outcomes = []
    for is_ours in (True, False):
        params, scaler = parameters(torch.float32, backend.device)[:3], torch.amp.GradScaler(backend.device, 1024.0)
        optimizer = optim.Adagrad(params, 0.1, max_grad_norm=0.5) if is_ours else torch.optim.Adagrad(params, 0.1)
        for factor in (1, math.inf, 1e-3, 1):
            optimizer.zero_grad()
            scaler.scale(sum(param.cos().sum() for param in params) * factor).backward()
            if unscales or not is_ours:
                scaler.unscale_(optimizer)
            grads = [param.grad if is_ours else param.grad.clone() for param in params]
            if not is_ours:
                torch.nn.utils.clip_grad_norm_(params, 0.5)
            scaler.step(optimizer)
            scaler.update()
        # The gradients are written back unscaled, but not clipped.
        outcomes.append([*params, *grads, optimizer.state[params[0]]["step"].cpu(), torch.tensor(scaler.get_scale())])
    assert_close(*outcomes)


def test_stochastic_rounding_follows_steps_that_plain_rounding_loses(backend):
    def trained(**options):
        params = [torch.nn.Parameter(torch.ones(2000, dtype=torch.bfloat16, device=backend.device)) for _ in range(2)]
        optimizer = optim.SGD(params, lr=2**-11, **options)
        for _ in range(32):
            params[0].grad, params[1].grad = torch.ones_like(params[0]), torch.ones_like(params[0])
            optimizer.step()
        return torch.stack(params).detach().cpu().double()

    assert trained().unique().tolist() == [1]
    rounded = trained(stochastic_rounding=True)
    # Each step goes down by 2^-8 with a chance of 1 in 8, independently of all others.
    downs = (1 - rounded) * 256
    assert (downs.mean().item(), downs.var().item()) == (pytest.approx(4, abs=0.12), pytest.approx(3.5, abs=0.3))
    assert torch.corrcoef(downs)[0, 1].abs() < 0.1
    assert_same(trained(stochastic_rounding=True), rounded)


@pytest.mark.parametrize(("name", "options"), [("Adagrad", {"lr_decay": 0.1}), ("SGD", {}), ("SGD", {"momentum": 0.9})])
@pytest.mark.parametrize("max_grad_norm", [None, 0.5])
@pytest.mark.parametrize(("rows", "width"), [(50, 3), (50, 64), (5000, 3)])
def test_sparse_gradients(backend, name, options, max_grad_norm, rows, width):
    outcomes = []
    for is_ours in (True, False):
        torch.manual_seed(0)
        table = torch.nn.Embedding(rows, width, sparse=is_ours, dtype=torch.float64).to(backend.device)
        own = {"max_grad_norm": max_grad_norm} if is_ours else {}
        optimizer = getattr(optim if is_ours else torch.optim, name)(table.parameters(), 0.1, **options, **own)
        for count in (300, 0, 7):
            optimizer.zero_grad()
            table(backend.put((torch.rand(count) ** 12 * rows).long())).sin().sum().backward()
            if max_grad_norm and not is_ours:
                torch.nn.utils.clip_grad_norm_(table.parameters(), max_grad_norm)
            optimizer.step()
        outcomes.append(table.weight)
    assert_close(*outcomes)


def test_a_sparse_gradient_touches_only_its_rows():
    import mmap

    # Reading a row that is not named would fill its page.
    memory = mmap.mmap(-1, 1 << 30, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    param = torch.nn.Parameter(torch.frombuffer(memory, dtype=torch.float32).view(-1, 4096))
    param.grad = torch.sparse_coo_tensor(
        torch.tensor([[5, 9, 5]]), torch.ones(3, 4096), param.shape, check_invariants=False
    )
    resident = lambda: int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE  # noqa: E731, SIM115
    before = resident()
    optim.SGD([param], lr=1.0).step()
    assert resident() - before < 1 << 26
    assert param[4:10, -1].tolist() == [0, -2, 0, 0, 0, -1]


def test_a_tensor_as_the_rate_and_tensors_that_are_replaced(backend):
    param, rate = torch.nn.Parameter(torch.zeros(3, device=backend.device)), torch.tensor(1.0, device=backend.device)
    optimizer = optim.SGD([param], lr=rate, momentum=0.5)
    for turn in range(4):
        param.grad = torch.ones_like(param)
        optimizer.step()
        rate *= 2
        param.data = param.data.clone() if turn == 1 else param.data
        optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)
    assert param.tolist() == [-15] * 3


def test_parameters_that_share_memory_are_updated_in_turn(backend):
    base = torch.zeros(5000, device=backend.device)
    params = [torch.nn.Parameter(base[:4000]), torch.nn.Parameter(base[1000:])]
    optimizer = optim.SGD(params, lr=1.0)
    for _ in range(2):
        params[0].grad, params[1].grad = torch.ones_like(params[0]), torch.ones_like(params[0])
        optimizer.step()
    assert base.unique_consecutive().tolist() == [-2, -4, -2]


def test_autograd_notices_a_step():
    param = torch.nn.Parameter(torch.ones(2))
    loss, param.grad = (param * param).sum(), torch.ones(2)
    optim.SGD([param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_step_keeps_no_gradient_alive():
    import weakref

    param = torch.nn.Parameter(torch.ones(2))
    optimizer, param.grad = optim.Adam([param]), torch.ones(2)
    grad = weakref.ref(param.grad)
    optimizer.step()
    optimizer.zero_grad()
    assert grad() is None


def spoil_state(optimizer, params):
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][1]["exp_avg"], saved["param_groups"][0]["lr"] = torch.zeros(3), 9.0
    optimizer.load_state_dict(saved)


@pytest.mark.parametrize(
    ("spoil", "error", "words"),
    [
        (lambda own, _: own.param_groups[0].update(lr=-1.0), ValueError, "lr must be finite and at least 0, not -1"),
        (lambda own, _: own.param_groups[0].update(betas=(0.9, math.nan)), ValueError, "beta2 must be"),
        (lambda own, _: own.param_groups[0].update(max_grad_norm=0), ValueError, "max_grad_norm must be above 0"),
        (
            lambda _, params: setattr(params[2].grad, "data", torch.zeros(2).double()),
            ValueError,
            r"gradient of shape \[2\]",
        ),
        (lambda own, params: own.state[params[2]].update(exp_avg=torch.zeros(2)), ValueError, r"state of shape \[2\]"),
        (lambda _, params: setattr(params[1], "grad", params[1].grad.to_sparse(1)), RuntimeError, "sparse gradients"),
        (lambda _, params: params[2].grad.untyped_storage().resize_(0), ValueError, "ordinary memory"),
        (spoil_state, ValueError, r"`exp_avg` has shape \[3\], but its parameter has \[7, 5\]"),
    ],
)
def test_bad_input_changes_nothing(spoil, error, words):
    optimizer = optim.Adam(params := parameters(), 0.1)
    before = [x.clone() for x in train(optimizer, 2)]
    with pytest.raises(error, match=words):
        spoil(optimizer, params)
        optimizer.step()
    assert_close(params, before, rtol=0, atol=0)
    assert [state["step"].item() for state in optimizer.state.values()] == [2] * 5


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda params: optim.Lion(params, lr=-1), ValueError, "lr must be"),
        (lambda params: optim.Lamb(params, betas=(1.0, 0.9)), ValueError, "beta1 must be"),
        (lambda params: optim.SGD(params, state_dtype=torch.int8), ValueError, "state_dtype"),
        (lambda params: optim.Adam(params, differentiable=True), ValueError, "differentiated"),
        (lambda params: SignMomentum(params, gamma=1), TypeError, "gamma"),
        (lambda params: OwnLion(params), TypeError, "needs a value for lr"),
        (lambda params: train(optim.rule(lambda p, g: (p, g))(params), 1), TypeError, "must return 1 arrays"),
        (
            lambda params: train(optim.rule(lambda p, g: p if g.sum() > 0 else g)(params), 1),
            fl.TraceError,
            "cannot fuse",
        ),
        (lambda params: train(optim.rule(lambda p, g: p + params[0])(params), 1), fl.TraceError, "only its own"),
    ],
)
def test_bad_optimizers(make, error, words):
    with pytest.raises(error, match=words):
        make(parameters())
