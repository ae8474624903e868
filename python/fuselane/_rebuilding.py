"""Copies of functions and objects that see proxies where the originals see captured arrays.

Throughout, a maker of None means that the original value will do.
"""

from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

from ._guards import Maker

Makers = dict[Any, Maker | None]


class StandIn:
    """An object, with some attributes and its call replaced."""

    def __init__(self, original: Any, replaced: dict[str, Any]) -> None:
        vars(self).update(replaced, _fuselane_original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fuselane_original, name)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return vars(self).get("__call__", self._fuselane_original)(*arguments, **keywords)

    def __eq__(self, other: object) -> bool:
        return self._fuselane_original is (other._fuselane_original if type(other) is StandIn else other)

    def __hash__(self) -> int:
        return hash(self._fuselane_original)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._fuselane_original)


def object_maker(original: Maker, members: Makers) -> Maker | None:
    replaced = {name: maker for name, maker in members.items() if maker}
    if not replaced:
        return None
    return lambda values: StandIn(original(values), {name: maker(values) for name, maker in replaced.items()})


class Surroundings(NamedTuple):
    """A maker for each value that a function reads beside its arguments, by name or position."""

    globals: Makers
    cells: Makers
    defaults: Makers
    keyword_defaults: Makers

    def has_makers(self) -> bool:
        return any(maker for makers in self for maker in makers.values())


def _replaced(originals: Any, makers: Makers, values: list[Any]) -> dict[Any, Any]:
    return {key: maker(values) if maker else originals[key] for key, maker in makers.items()}


def function_maker(function: FunctionType, surroundings: Surroundings, owner: Maker | None) -> Maker:
    """Makes `function` anew, bound to `owner` if that is given."""
    own_globals = {name: maker for name, maker in surroundings.globals.items() if name in function.__globals__}
    fixed = {name: function.__globals__.get(name) for name in ("__name__", "__builtins__")}

    def make(values: list[Any]) -> Any:
        namespace = function.__globals__
        if any(own_globals.values()):
            namespace = {**fixed, **_replaced(namespace, own_globals, values)}
        cells = zip(surroundings.cells.values(), function.__closure__ or (), strict=True)
        closure = tuple(CellType(maker(values)) if maker else cell for maker, cell in cells)
        defaults = tuple(_replaced(function.__defaults__, surroundings.defaults, values).values())
        copy = FunctionType(function.__code__, namespace, function.__name__, defaults, closure)
        copy.__kwdefaults__ = _replaced(function.__kwdefaults__, surroundings.keyword_defaults, values)
        copy = values[-1].setdefault(function, copy)
        return MethodType(copy, owner(values)) if owner else copy

    return make


def call_maker(function: Maker, replaced: dict[int | str, Maker]) -> Callable[..., tuple[Any, ...]]:
    """Makes the callee, and the arguments with those replaced that have a maker, by position or keyword."""

    def rebuild(values: list[Any], arguments: tuple[Any, ...], keywords: dict[str, Any] | None) -> tuple[Any, ...]:
        # A function has one copy, however it is reached, so that it equals itself.
        values = [*values, {}]

        def made(key: int | str, argument: Any) -> Any:
            return replaced[key](values) if key in replaced else argument

        positional = tuple(made(*pair) for pair in enumerate(arguments))
        return function(values), positional, keywords and {key: made(key, value) for key, value in keywords.items()}

    return rebuild
