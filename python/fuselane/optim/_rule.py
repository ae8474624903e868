"""Optimizers from a user's own update rule."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from .. import _native
from .._errors import TraceError
from ._base import Fused, Group

# Stands for a setting that reaches the kernels as a number of the launch.
VARIABLE = object()


class Formula(NamedTuple):
    """A rule with the settings that are a part of its code. It is called with proxies."""

    function: Callable[..., Any]
    states: tuple[str, ...]
    takes_step: bool
    settings: tuple[tuple[str, Any], ...]

    def __call__(self, values: list[Any], given: list[Any], variables: list[Any]) -> list[Any]:
        (param, *states), (grad, step), supply = values, given, iter(variables)

        def filled(value: Any) -> Any:
            return tuple(map(filled, value)) if type(value) is tuple else next(supply) if value is VARIABLE else value

        keywords = {name: filled(value) for name, value in self.settings}
        results = self.function(param, grad, *states, **keywords, **{"step": step} if self.takes_step else {})
        results = list(results) if isinstance(results, tuple | list) else [results]
        if len(results) != len(values) or any(type(result) is not _native.Traced for result in results):
            raise TypeError(f"the rule must return {len(values)} arrays: the new parameter, then each new state")
        return results


@functools.lru_cache(maxsize=256)
def _rule(formula: Formula, maximizes: bool, rounds: bool) -> _native.Rule:
    return _native.Rule(formula.__call__, formula.states, True, maximizes, rounds)


class Custom(Fused):
    _formula: ClassVar[Formula]
    _reduces = True
    # Its code decides by a setting, or gives one to a function that takes only plain numbers.
    _needs_numbers = False

    def __init__(self, params: Any, *arguments: Any, **keywords: Any) -> None:
        settings = {**dict(self._formula.settings), "maximize": False}
        given = dict(zip(settings, arguments, strict=False))
        given.update({name: keywords.pop(name) for name in settings.keys() & keywords})
        if missing := [name for name, value in {**settings, **given}.items() if value is inspect.Parameter.empty]:
            raise TypeError(f"{type(self).__name__} needs a value for {', '.join(missing)}")
        super().__init__(params, {**settings, **given}, **keywords)

    def _check(self, group: Group) -> None:
        super()._check(group)
        if type(group.get("lr")) in (int, float):
            _native.check_setting("lr", group["lr"])

    def _rule(self, group: Group) -> tuple[_native.Rule, list[Any]]:
        variables = []

        def pattern(value: Any) -> Any:
            if isinstance(value, Tensor) or (isinstance(value, float) and not self._needs_numbers):
                variables.append(value)
                return VARIABLE
            return tuple(map(pattern, value)) if isinstance(value, tuple | list) else value

        formula = self._formula._replace(
            settings=tuple((name, pattern(group[name])) for name, _ in self._formula.settings)
        )
        maximizes = bool(group["maximize"]) and "maximize" not in dict(formula.settings)
        return _rule(formula, maximizes, bool(group.get("stochastic_rounding"))), variables

    def _update(self) -> None:
        try:
            super()._update()
        except TraceError:
            if self._needs_numbers:
                raise
            self._needs_numbers = True
            super()._update()


def rule(function: Callable[..., Any] | None = None, /, *, state: Sequence[str] = ()) -> Any:
    """Makes an optimizer class of `function(param, grad, *states, **settings)`.

    It returns the new parameter and states, which start as zeros. The settings are its keyword-only parameters, but
    for `step`, which counts from 1.
    """
    if function is None:
        return functools.partial(rule, state=state)
    states, parameters = (state,) if isinstance(state, str) else tuple(state), inspect.signature(function).parameters
    settings = {name: own.default for name, own in parameters.items() if own.kind is own.KEYWORD_ONLY}
    if len(parameters) - len(settings) != 2 + len(states) or "step" in states:
        raise TypeError(f"the rule must take the parameter, its gradient and {list(states)}, and then only keywords")
    formula = Formula(
        function, states, "step" in settings, tuple((name, value) for name, value in settings.items() if name != "step")
    )
    members = {name: getattr(function, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(function.__name__, (Custom,), {**members, "_formula": formula})
