"""The list of *fetches* that the native side repeats on every call, each with a guard on what it finds."""

from collections.abc import Callable
from typing import Any

MISSING = object()

# From the fetched values, with proxies for arrays, to what a function should see in the place of a value.
Maker = Callable[[list[Any]], Any]


class Place:
    """A value, and how each call gets it: by fetch number `number`, or as this very object."""

    __slots__ = ("number", "source", "value")

    def __init__(self, value: Any, source: str = "object", number: int = -1) -> None:
        self.value, self.source, self.number = value, source, number

    def maker(self) -> Maker:
        # A fetched value must not be kept alive.
        value, number = (self.value, -1) if self.source == "object" else (None, self.number)
        return lambda values: value if number < 0 else values[number]


class Guards:
    def __init__(self) -> None:
        self.fetches: list[list[Any]] = []
        self._known: dict[tuple[Any, ...], Place] = {}

    def fetch(self, parent: Place, key: Any, is_attribute: bool = False) -> Place:
        """An item or attribute of `parent`. It is guarded by its type until `guard` says more."""
        origin = parent.value if parent.source == "object" else parent.number
        identity = (parent.source, id(origin) if parent.source == "object" else origin, key, is_attribute)
        if identity not in self._known:
            try:
                value = getattr(parent.value, key) if is_attribute else parent.value[key]
            except (AttributeError, KeyError, ValueError):
                value = MISSING
            self._known[identity] = Place(value, "fetched", len(self.fetches))
            check = "missing" if value is MISSING else "type"
            self.fetches.append([parent.source, origin, is_attribute, key, check, type(value)])
        return self._known[identity]

    def guard(self, place: Place, check: str) -> None:
        """`check` is "is", "empty", or "data" for a value that becomes a part of the call's signature."""
        if place.source == "fetched":
            self.fetches[place.number][4:] = [check, place.value if check == "is" else type(place.value)]

    def pin(self, place: Place) -> Place:
        """Guards a value by its identity."""
        self.guard(place, "is")
        return Place(place.value)
