"""What all the optimizers share: their step, their state, and its saving and loading."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from .. import _native
from .._errors import DeviceError, ShapeError
from .._fuse import fuse
from .._libraries.torch import device_of
from ._sharding import add_across_processes, is_distributed, local_part, shardings

Group = dict[str, Any]
_is_profiling = torch._C._autograd._profiler_enabled
STATE_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@fuse
def _total(sums: Tensor) -> Tensor:
    return sums[:, 0].sum()


def _plain(tensor: Any, param: Any) -> Any:
    """What kernels can use in the place of a tensor. For a sparse one, those are its values and their rows."""
    if is_distributed(tensor):
        return local_part(tensor, param)
    if tensor.is_sparse:
        return (tensor._values(), tensor._indices()[0]) if tensor.sparse_dim() == 1 else tensor.to_dense()
    if (
        type(tensor) not in (Tensor, torch.nn.Parameter)
        and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    ):
        raise DeviceError(f"an optimizer cannot update tensors of the subclass {type(tensor).__name__}")
    return tensor.detach().as_subclass(Tensor).resolve_conj().resolve_neg()


def _on(tensor: Any, gpu: int | None) -> Any:
    if tensor is None:
        return None
    tensor = tensor.full_tensor() if is_distributed(tensor) else tensor
    return tensor.to(device_of(gpu), non_blocking=gpu is not None)


def _state_type(param: Tensor, group: Group) -> torch.dtype:
    dtype: torch.dtype = group.get("state_dtype") or param.dtype
    return torch.promote_types(dtype, torch.complex64) if param.is_complex() and not dtype.is_complex else dtype


def _counter(value: Any, param: Tensor) -> Tensor:
    """As torch's own, but where a kernel can reach it."""
    dtype = torch.float64 if torch.get_default_dtype() == torch.float64 else torch.float32
    if not isinstance(value, Tensor):
        return torch.full((), value, dtype=dtype, device=param.device)
    return value.to(param.device, value.dtype if value.dtype == torch.float64 else dtype, copy=True).reshape(())


class Fused(torch.optim.Optimizer):
    """Comes before torch's class among an optimizer's bases, and replaces its step."""

    _step_supports_amp_scaling = True
    # Its rule takes sums over a parameter.
    _reduces = False

    def __init__(
        self,
        params: Any,
        *arguments: Any,
        state_dtype: torch.dtype | None = None,
        stochastic_rounding: bool = False,
        max_grad_norm: float | None = None,
        **keywords: Any,
    ) -> None:
        options = {
            "state_dtype": state_dtype,
            "stochastic_rounding": stochastic_rounding or None,
            "max_grad_norm": max_grad_norm,
        }
        # A group has these keys only where they are used, so that it is otherwise as torch's.
        self._options = {key: value for key, value in options.items() if value is not None}
        super().__init__(params, *arguments, **keywords)
        self.defaults.update(self._options)
        # torch's Adagrad makes its state at once.
        started = list(self.state)
        self.state.clear()
        self._complete_states(lambda _: bool(started))

    def _rule(self, group: Group) -> tuple[_native.Rule, list[Any]]:
        """A group's rule, and the values of its settings."""
        raise NotImplementedError

    def _initial_value(self, group: Group) -> float:
        return 0.0

    def _check_sparse(self, group: Group) -> None:
        raise RuntimeError(f"{type(self).__name__} does not take sparse gradients; Adagrad and SGD do")

    def _check(self, group: Group) -> None:
        if group.get("differentiable"):
            raise ValueError("fuselane's optimizers cannot be differentiated; use torch's with differentiable=True")
        if group.get("state_dtype") not in (None, *STATE_TYPES):
            raise ValueError(f"state_dtype must be a float type of 16 bits or more, not {group['state_dtype']}")
        rule, values = self._rule(group)
        for name, value in [*zip(rule.settings, values, strict=False), ("max_grad_norm", group.get("max_grad_norm"))]:
            if value is not None and not isinstance(value, Tensor):
                _native.check_setting(name, value)

    def add_param_group(self, param_group: Group) -> None:
        for key, value in getattr(self, "_options", {}).items():
            param_group.setdefault(key, value)
        self._check({**self.defaults, **param_group})
        super().add_param_group(param_group)
        self._seed(param_group)

    def _seed(self, group: Group) -> None:
        if group.get("stochastic_rounding"):
            # Copies of a parameter must round alike, whatever their processes' seeds.
            is_shared = torch.distributed.is_available() and torch.distributed.is_initialized()
            group.setdefault("rounding_seed", 0 if is_shared else torch.initial_seed())

    def _complete_states(self, is_wanted: Callable[[Tensor], bool]) -> None:
        for group in self.param_groups:
            rule, initial = self._rule(group)[0], self._initial_value(group)
            for param in filter(is_wanted, group["params"] if rule.states or rule.counters else ()):
                state = self.state[param]
                # SGD counts its steps only when it must, and one that has a buffer has made a step.
                has_started = any(state.get(key) is not None for key in rule.states)
                for key, first in rule.counters:
                    if (
                        not isinstance(value := state.get(key, max(first, has_started)), Tensor)
                        or value.device != param.device
                    ):
                        state[key] = _counter(value, param)
                for key in rule.states:
                    if state.get(key) is None:
                        value = complex(initial, initial) if param.is_complex() else initial
                        state[key] = torch.full_like(param, value, dtype=_state_type(param, group), requires_grad=False)
                    state[key] = state[key].to(param.device)

    @functools.cached_property
    def _collector(self) -> _native.Collector:
        return _native.Collector(_plain)

    def _collect(self) -> _native.Step:
        groups = []
        for group in self.param_groups:
            rule, values = self._rule(group)
            largest = group.get("max_grad_norm")
            groups.append(
                (
                    rule,
                    group["params"],
                    [*values, math.inf if largest is None else largest],
                    group.get("rounding_seed", 0),
                )
            )
        step = self._collector.collect(groups, self.state)
        if step is None:
            self._complete_states(lambda param: param.grad is not None)
            step = self._collector.collect(groups, self.state)
        assert step is not None
        for number in step.sparse_groups:
            self._check_sparse(self.param_groups[number])
        return step

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch's wrapper takes as long as the step of a small net, so it runs only for hooks and the profiler."""
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: Fused, *arguments: Any, **keywords: Any) -> Any:
            has_hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
            is_observed = has_hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks or _is_profiling()
            return (observed if is_observed else func)(self, *arguments, **keywords)

        return step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient. `closure` computes the loss first, which is returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # There is nothing in it for `torch.compile` to gain.
        disable: Any = torch.compiler.disable
        (disable(self._update) if torch.compiler.is_dynamo_compiling() else self._update)()
        return loss

    def _update(self) -> None:
        step, members = self._collect(), vars(self)
        scale, found_inf, squares, devices = members.get("grad_scale"), members.get("found_inf"), None, step.devices
        if found_inf is not None and not isinstance(found_inf, Tensor):
            if found_inf:
                return
            found_inf = None

        def shared(sums: list[Any]) -> list[tuple[Any, ...]]:
            return [
                (_on(scale, gpu), _on(found_inf, gpu), _on(squares, gpu), own)
                for gpu, own in zip(devices, sums, strict=True)
            ]

        def summed(purpose: str) -> Tensor:
            params = step.params
            make = torch.zeros if len(devices) > 1 else torch.empty
            parts = [make(len(params), 2, dtype=torch.float64, device=device_of(gpu)) for gpu in devices]
            step.run(purpose, shared(parts))
            sums = functools.reduce(lambda sums, part: sums + part.to(sums.device), parts)
            add_across_processes(sums, shardings(params))
            return sums

        if devices and any(group.get("max_grad_norm") is not None for group in self.param_groups):
            squares = _total(summed("gradient squares"))
        if self._reduces and shardings(step.params):
            sums = summed("rule sums")
            step.run("step from sums", shared([_on(sums, gpu) for gpu in devices]))
        else:
            step.run("step", shared([None] * len(devices)))

    def state_dict(self) -> dict[str, Any]:
        """As torch's, which keeps its counters on the CPU unless it is told to be `fused` or `capturable`."""

        def to_host(_: Any, saved: dict[str, Any]) -> None:
            for own, group in zip(self.param_groups, saved["param_groups"], strict=True):
                counters = () if group.get("fused") or group.get("capturable") else dict(self._rule(own)[0].counters)
                for key in saved["state"].keys() & group["params"]:
                    saved["state"][key] = {
                        name: value.cpu() if name in counters else value for name, value in saved["state"][key].items()
                    }

        with self.register_state_dict_post_hook(to_host, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but it keeps `state_dtype`, takes copies, and checks each shape before anything changes."""
        states: dict[Tensor, Any] = {}

        def take(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            if [len(group["params"]) for group in saved["param_groups"]] != [
                len(group["params"]) for group in self.param_groups
            ]:
                raise ValueError("the loaded state has other numbers of groups or parameters than the optimizer")
            groups = [{**own, **group} for own, group in zip(self.param_groups, saved["param_groups"], strict=True)]
            for own, group in zip(self.param_groups, groups, strict=True):
                self._check(group)
                loaded = (
                    (param, saved["state"].get(key)) for param, key in zip(own["params"], group["params"], strict=True)
                )
                states.update(
                    {param: self._restored(state, param, group) for param, state in loaded if state is not None}
                )
            named = set(itertools.chain.from_iterable(group["params"] for group in groups))
            return {
                "param_groups": groups,
                "state": {key: state for key, state in saved["state"].items() if key not in named},
            }

        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _restored(self, state: dict[str, Any], param: Tensor, group: Group) -> dict[str, Any]:
        rule, restored = self._rule(group)[0], dict(state)
        for key in state.keys() & {"step", *dict(rule.counters)}:
            if isinstance(state[key], Tensor) and state[key].numel() != 1:
                raise ShapeError(f"the loaded `{key}` has shape {list(state[key].shape)}, and should be one number")
            restored[key] = _counter(state[key], param)
        for key in (key for key in rule.states if state.get(key) is not None):
            if state[key].shape != param.shape:
                raise ShapeError(
                    f"the loaded `{key}` has shape {list(state[key].shape)}, but its parameter has {list(param.shape)}"
                )
            fresh = torch.empty_like(param, dtype=_state_type(param, group), requires_grad=False)
            restored[key] = fresh.copy_(state[key].to_dense().detach() if state[key].is_sparse else state[key].detach())
        return restored
