"""The built-in optimizers. Each only says which of the engine's rules a group asks for."""

import functools
from typing import Any

import torch

from .. import _native
from ._base import Fused, Group


@functools.cache
def _rule(*choices: Any) -> tuple[_native.Rule, list[str]]:
    rule = _native.Rule(*choices)
    return rule, rule.settings


class BuiltIn(Fused):
    _method: str
    # The keys of a group that are the rule's two flags.
    _flags: tuple[str, str] = ("", "")

    def _counts_steps(self, group: Group) -> bool:
        return True

    def _rule(self, group: Group) -> tuple[_native.Rule, list[Any]]:
        get, (first, second) = group.get, self._flags
        rounds = bool(get("stochastic_rounding"))
        rule, names = _rule(
            self._method,
            (bool(get(first)), bool(get(second))),
            rounds or self._counts_steps(group),
            bool(get("maximize")),
            rounds,
        )
        return rule, [group["betas"][name == "beta2"] if name in ("beta1", "beta2") else group[name] for name in names]

    def _check_sparse(self, group: Group) -> None:
        if self._method not in ("adagrad", "sgd"):
            super()._check_sparse(group)
        if group["weight_decay"]:
            raise RuntimeError("weight_decay is not compatible with sparse gradients")


class Adagrad(BuiltIn, torch.optim.Adagrad):
    """torch's `Adagrad`. A sparse gradient touches only the rows that it names."""

    _method = "adagrad"

    def _initial_value(self, group: Group) -> float:
        return float(group["initial_accumulator_value"])


class Adam(BuiltIn, torch.optim.Adam):
    """torch's `Adam`."""

    _method, _flags = "adam", ("amsgrad", "decoupled_weight_decay")


class AdamW(BuiltIn, torch.optim.AdamW):
    """torch's `AdamW`."""

    # Every group has betas, so the decay is always decoupled.
    _method, _flags = "adam", ("amsgrad", "betas")


class SGD(BuiltIn, torch.optim.SGD):
    """torch's `SGD`. Without momentum, a sparse gradient touches only the rows that it names."""

    _method, _flags = "sgd", ("momentum", "nesterov")

    def _counts_steps(self, group: Group) -> bool:
        return bool(group["momentum"] and group["dampening"])


class RMSprop(BuiltIn, torch.optim.RMSprop):
    """torch's `RMSprop`."""

    _method, _flags = "rmsprop", ("momentum", "centered")


class Adadelta(BuiltIn, torch.optim.Adadelta):
    """torch's `Adadelta`."""

    _method = "adadelta"


class Adamax(BuiltIn, torch.optim.Adamax):
    """torch's `Adamax`."""

    _method = "adamax"


class NAdam(BuiltIn, torch.optim.NAdam):
    """torch's `NAdam`."""

    _method, _flags = "nadam", ("decoupled_weight_decay", "")


class RAdam(BuiltIn, torch.optim.RAdam):
    """torch's `RAdam`."""

    _method, _flags = "radam", ("decoupled_weight_decay", "")


class Lion(BuiltIn):
    """Steps by the sign of a running mean of the gradients (Chen et al., 2023). Its decay is decoupled."""

    _method = "lion"

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-4,
        betas: Any = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}, **options
        )


class Lamb(BuiltIn):
    """Scales the direction of `AdamW` to the norm of its parameter (You et al., 2020)."""

    _method, _reduces = "lamb", True

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-3,
        betas: Any = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "maximize": maximize},
            **options,
        )
