"""`Segments`: an index that is checked and grouped once."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

from . import _native
from ._errors import BoundsError, DimensionError, OrderError, ShapeError
from ._forms import WHERE
from ._native import indexed
from ._operations import ALL, operation
from ._purity import PURE_IDS
from ._rearranging import pad, shape_of, sliced
from ._reductions import combined
from ._tracing import is_compiling, peek


def checked_dim(dim: Any, rank: int) -> int:
    if not -rank <= operator.index(dim) < rank:
        raise DimensionError(f"dimension {dim} is out of range for {rank} dimensions")
    return operator.index(dim) % rank


def checked_size(size: Any) -> int:
    if not 0 <= operator.index(size) < 2**56:
        raise ShapeError(f"the number of segments must be from 0 to 2^56, not {size}")
    return operator.index(size)


def size_for(index: Any) -> int:
    """The fewest segments that have room for an index. It waits for the device."""
    return 0 if 0 in index.shape else max(int(peek(ALL["amax"](index))) + 1, 1)


@operation
def _is_sorted(vector: Any) -> Any:
    return (vector[1:] >= vector[:-1]).all()


@operation
def _prepare(vector: Any, kind: str, size: int, first: int, length: int) -> Any:
    return indexed("prepare", ((kind, size), length), 0, vector - first if first else vector)


def _vector(array: Any, what: str) -> Any:
    if getattr(array, "ndim", None) != 1:
        raise ShapeError(f"Segments needs {what} of one dimension, not {getattr(array, 'shape', type(array).__name__)}")
    return array


def _padded(values: Any, dim: int, before: int, after: int) -> Any:
    return pad(values, [0, 0] * (len(shape_of(values)) - 1 - dim) + [before, after]) if before or after else values


def _elements(x: Any, dim: int, length: int, first: int | None) -> Any:
    """Those that are in segments. Offsets, which have a `first`, may leave out some at either end."""
    size = shape_of(x)[checked_dim(dim, len(shape_of(x)))]
    if size != length if first is None else size < first + length:
        raise ShapeError(
            f"the segments have {(first or 0) + length} elements, but the array has {size} along dimension {dim}"
        )
    return x if size == length else sliced(x, dim, slice(first, (first or 0) + length))


@operation
def _segment_reduce(
    name: str, setting: float, x: Any, dim: int, plan: Any, kind: str, length: int, first: int | None
) -> Any:
    x = _native.proxy(x)
    result = indexed("reduce", ((kind, length), name, setting), dim, plan, _elements(x, dim, length, first))
    size = shape_of(x)[dim]
    if name.endswith("softmax"):
        return _padded(result, dim % x.ndim, first or 0, size - length - (first or 0))
    return WHERE(result == length, size, result + first) if name.startswith("arg") and size != length else result


@operation
def _segment_gather(x: Any, dim: int, plan: Any, kind: str, length: int, first: int | None) -> Any:
    dim = checked_dim(dim, x.ndim)
    return _padded(indexed("spread", ((kind, length), length), dim, plan, x), dim, first or 0, 0)


@operation
def _segment_combine(
    x: Any, combine: Any, identity: Any, dim: int, plan: Any, kind: str, length: int, first: int | None
) -> Any:
    def elements(array: Any) -> Any:
        return _elements(_native.proxy(array), dim, length, first)

    arrays = tuple(map(elements, x)) if isinstance(x, tuple | list) else elements(x)
    return combined(
        arrays, combine, identity, lambda part, listed: indexed("combine", ((kind, length), part), dim, plan, *listed)
    )


def _reduction(name: str, meaning: str) -> Callable[..., Any]:
    def method(self: Segments, x: Any, dim: int = 0) -> Any:
        return _segment_reduce(name, 0, x, dim, *self)

    method.__name__, method.__doc__ = name, meaning
    return method


# It is a tuple, so that a fused function sees the array in it as it does those in any other.
class Segments(tuple[Any, ...]):
    """Which elements each segment has. It owns a checked copy of its index, on the index's device.

    Its methods work along dimension 0 unless given `dim`, alone or as a part of a fused function, and keep their
    operand's type. An empty segment gives 0.
    """

    __module__ = "fuselane"
    __slots__ = ()

    def __new__(cls, index: Any, size: int | None = None) -> Segments:
        """`index` names each element's segment. Without `size`, the last segment is the highest that it names."""
        length = len(_vector(index, "an index"))
        size = size_for(index) if size is None else checked_size(size)
        # Asking a GPU would wait for it, and asking in a fused function would end its kernel.
        can_ask = type(index) is not _native.Traced and not is_compiling() and str(index.device) == "cpu"
        is_sorted = can_ask and bool(_is_sorted(index))
        plan = _prepare(index, "index", size, 0, length)
        return cls._make((plan, "prepared in order" if is_sorted else "prepared", length, None))

    @classmethod
    def from_offsets(cls, indptr: Any) -> Segments:
        """Segment `k` has the elements from `indptr[k]` up to `indptr[k + 1]`. Any others are ignored."""
        if not len(_vector(indptr, "offsets")):
            return cls._make((cls(indptr, 0)[0], "prepared in order", 0, 0))
        if not peek(_is_sorted(indptr)):
            raise OrderError("offsets must not decrease")
        first, last = (int(peek(indptr[place : place + 1 or None])) for place in (0, -1))
        if first < 0:
            raise BoundsError(f"offset {first} is out of bounds, since it is negative")
        return cls._make(
            (_prepare(indptr, "offsets", 0, first, last - first), "prepared in order", last - first, first)
        )

    @classmethod
    def _make(cls, fields: Iterable[Any]) -> Segments:
        return tuple.__new__(cls, fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._make, (tuple(self),)

    def __repr__(self) -> str:
        return f"<{self.size} segments of {self[2]} elements>"

    @property
    def size(self) -> int:
        """The number of segments."""
        return int(len(self[0]) - 2 * self[2] - 1)

    sum = _reduction("sum", "The sum of each segment.")
    prod = _reduction("prod", "The product of each segment; 1 for an empty one.")
    mean = _reduction("mean", "The mean of each segment. That of integers rounds down.")
    min = _reduction("min", "The smallest value of each segment. NaN wins, and the first of a tie gets the gradient.")
    max = _reduction("max", "The largest value of each segment. NaN wins, and the first of a tie gets the gradient.")
    argmin = _reduction("argmin", "The position of `min` along `dim`; for an empty segment, the size of that.")
    argmax = _reduction("argmax", "The position of `max` along `dim`; for an empty segment, the size of that.")
    logsumexp = _reduction("logsumexp", "`log(sum(exp(x)))` of each segment, without overflow on the way.")
    softmax = _reduction("softmax", "`exp(x)` over the sum of that in its segment.")
    log_softmax = _reduction("log_softmax", "The logarithm of `softmax`.")

    def var(self, x: Any, dim: int = 0, *, correction: float = 1) -> Any:
        """The variance of each segment. It divides by `max(n - correction, 1)`."""
        return _segment_reduce("var", correction, x, dim, *self)

    def std(self, x: Any, dim: int = 0, *, correction: float = 1) -> Any:
        """The root of `var`."""
        return _segment_reduce("std", correction, x, dim, *self)

    def reduce(self, x: Any, combine: Callable[[Any, Any], Any], identity: Any = None, dim: int = 0) -> Any:
        """As `fuselane.reduce`, for each segment. An empty one gives `identity`, or 0."""
        return _segment_combine(x, combine, identity, dim, *self)

    def gather(self, x: Any, dim: int = 0) -> Any:
        """For each element, its segment's value in `x`."""
        return _segment_gather(x, dim, *self)


PURE_IDS.add(id(Segments))
