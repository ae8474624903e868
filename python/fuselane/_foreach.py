"""`foreach`: one function over lists of arrays."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from . import _native
from ._errors import ShapeError
from ._fuse import fuse


def _is_listed(argument: Any) -> bool:
    return type(argument) in (list, tuple)


def foreach(function: Callable[..., Any], /, *, strict: bool = False) -> Callable[..., Any]:
    """Makes a function of arrays one of lists, with the outcome of a loop over them, in a few launches.

    Each list or tuple among the arguments gives one item to each call, and all calls share the other arguments. It
    returns the list of results, or a tuple of lists if each is a tuple.
    """
    fused = function if isinstance(function, _native.Fused) else fuse(function, strict=strict)

    @functools.wraps(function, updated=())
    def each(*arguments: Any, **keywords: Any) -> Any:
        values = (*arguments, *keywords.values())
        lengths = {len(value) for value in values if _is_listed(value)}
        if len(lengths) != 1:
            raise ShapeError(f"foreach needs lists of one length, not {sorted(lengths) or 'none'}")
        rows = zip(*(value if _is_listed(value) else itertools.repeat(value) for value in values), strict=False)
        count = len(arguments)
        calls = [
            (row[:count], dict(zip(keywords, row[count:], strict=True))) if keywords else (row, None) for row in rows
        ]
        results = _native.for_each(fused, calls)
        return tuple(map(list, zip(*results, strict=True))) if results and isinstance(results[0], tuple) else results

    return each
