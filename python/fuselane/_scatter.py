"""What `torch_scatter`'s three families compute, on proxies."""

import math
from typing import Any, NamedTuple

from . import _native
from ._dtypes import CODES, FIRST_FLOAT
from ._errors import DTypeError, ShapeError
from ._forms import CLAMP, DIVISIONS, WHERE, assigned, full_like
from ._indexing import type_name, unexpanded
from ._native import Spelling, cast, describe, indexed, proxy
from ._operations import operation
from ._rearranging import broadcast, cat, flattened, reshaped, shape_of
from ._reductions import IS_NAN, widened

LOGADDEXP = Spelling("logaddexp")


class By(NamedTuple):
    """Segments along a dimension."""

    array: Any
    dim: int
    grouping: tuple[str, int]

    def reduce(self, name: str, x: Any, setting: float = 0) -> Any:
        return indexed("reduce", (self.grouping, name, setting), self.dim, self.array, x)

    def count(self, x: Any) -> Any:
        return indexed("count", (self.grouping,), self.dim, self.array, x)

    def spread(self, values: Any, length: int) -> Any:
        return indexed("spread", (self.grouping, length), self.dim, self.array, values)


def last_dim(index: Any, rank: int) -> int:
    """The dimension that the segment functions work along."""
    if not 1 <= index.ndim <= rank:
        raise ShapeError(f"an index of {index.ndim} dimensions does not fit an array of {rank}")
    return int(index.ndim - 1)


def _with_rank(index: Any, rank: int) -> Any:
    return _native.index(index, (..., *[None] * (rank - index.ndim)))


def _by_index(kind: str, index: Any, rank: int, dim: int, size: int) -> By:
    index = proxy(index)
    return By(index if index.ndim == 1 else unexpanded(_with_rank(index, rank), dim), dim, (kind, size))


def _fitting(out: Any, result: Any) -> Any:
    out = proxy(out)
    if shape_of(out) != shape_of(result):
        raise ShapeError(f"out has shape {list(shape_of(out))}, but the result has {list(shape_of(result))}")
    if type_name(out) != type_name(result):
        raise DTypeError(f"out is of {type_name(out)}, but the result is of {type_name(result)}")
    return out


def _mean(src: Any, by: By, out: Any, rounding: str) -> Any:
    is_whole = describe(src)[0] < FIRST_FLOAT
    total = by.reduce("sum", cast(src, CODES["int64"]) if is_whole else widened(src))
    if out is not None:
        total = total + cast(out, describe(total)[0])
    count = cast(CLAMP(by.count(src), 1, None), describe(total)[0])
    return cast(DIVISIONS[rounding if is_whole else None](total, count), describe(src)[0])


def _reduced(name: str, src: Any, by: By, out: Any, rounding: str) -> tuple[Any, ...]:
    """The values, combined with those of `out`, and for a `min` or a `max` their positions."""
    values = by.reduce(name, src)
    if out is not None:
        out = _fitting(out, values)
    if name == "mean":
        return (_mean(src, by, out, rounding),)
    positions = [by.reduce(f"arg{name}", src)] if name in ("min", "max") else []
    if out is None:
        return values, *positions
    if name in ("sum", "prod"):
        return (indexed("reduce into", (by.grouping, name, True), by.dim, by.array, src, out),)
    is_filled = by.count(src) > 0
    if name == "logsumexp":
        return (WHERE(is_filled, LOGADDEXP(out, values), out),)
    wins = is_filled & ((values > out if name == "max" else values < out) | (IS_NAN(values) & ~IS_NAN(out)))
    return WHERE(wins, values, out), WHERE(wins, positions[0], shape_of(src)[by.dim])


def _delivered(results: tuple[Any, ...], out: Any, has_positions: bool) -> Any:
    values = results[0] if out is None else assigned(_fitting(out, results[0]), results[0])
    return (values, results[1]) if has_positions else values


@operation
def scatter_by(name: str, has_positions: bool, kind: str, src: Any, index: Any, dim: int, out: Any, size: int) -> Any:
    src = proxy(src)
    if (name.endswith("softmax") or name == "logsumexp") and describe(src)[0] < FIRST_FLOAT:
        raise ValueError(f"scatter_{name} needs floating-point numbers, not {type_name(src)}")
    by = _by_index(kind, index, src.ndim, dim, size)
    if name.endswith("std"):
        return _delivered((by.reduce("std", src, name == "unbiased std"),), out, False)
    return _delivered(_reduced(name, src, by, out, "floor" if kind == "index" else "trunc"), out, has_positions)


@operation
def gather_coo(src: Any, index: Any, out: Any) -> Any:
    src, dim = proxy(src), last_dim(index, src.ndim)
    by = _by_index("sorted index", index, src.ndim, dim, shape_of(src)[dim])
    return _delivered((by.spread(src, index.shape[-1]),), out, False)


class Batches:
    """Offsets with leading dimensions, as one vector over all batches. Each batch gets one more segment, for the
    elements that it leaves out."""

    def __init__(self, indptr: Any, shape: tuple[int, ...], length: int) -> None:
        indptr = proxy(indptr)
        self.dim = last_dim(indptr, len(shape))
        self.before, self.after, self.length = shape[: self.dim], shape[self.dim + 1 :], length
        self.size, self.count = max(shape_of(indptr)[-1] - 1, 0), math.prod(self.before)
        if not shape_of(indptr)[-1]:
            indptr = _native.full(describe(indptr)[2], [1], 0, describe(indptr)[0])
        if self.dim:
            location, wide = describe(indptr)[2], CODES["int64"]
            starts = reshaped(_native.arange(location, self.count, 0, length, wide), (*self.before, 1))
            offsets = broadcast(indexed("check offsets", (length,), 0, indptr), *self.before, self.size + 1) + starts
            indptr = cat([flattened(offsets), _native.full(location, [1], self.count * length, wide)])
        self.by = By(indptr, 0, ("offsets", 0))

    def joined(self, array: Any) -> Any:
        return flattened(array, 0, self.dim)

    def parted(self, array: Any, size: int) -> Any:
        return reshaped(array, (*self.before, size, *self.after))

    def values(self, joined: Any) -> Any:
        return (
            _native.rearrange("slice", [self.dim, 0, self.size, 1], self.parted(joined, self.size + 1))
            if self.dim
            else joined
        )

    def positions(self, joined: Any) -> Any:
        own = self.values(joined)
        return WHERE(own == self.count * self.length, self.length, own % max(self.length, 1)) if self.dim else own

    def spread(self, values: Any) -> Any:
        padded = _native.rearrange("pad", [self.dim, 0, int(self.dim > 0)], values, 0)
        return self.parted(self.by.spread(self.joined(padded), self.count * self.length), self.length)


@operation
def segment_csr(name: str, has_positions: bool, src: Any, indptr: Any, out: Any) -> Any:
    src = proxy(src)
    batches = Batches(indptr, shape_of(src), shape_of(src)[last_dim(indptr, src.ndim)])
    values, *positions = _reduced(name, batches.joined(src), batches.by, None, "trunc")
    return _delivered((batches.values(values), *map(batches.positions, positions)), out, has_positions)


@operation
def gather_csr(src: Any, indptr: Any, out: Any, length: int) -> Any:
    src = proxy(src)
    batches = Batches(indptr, shape_of(src), length)
    result = batches.spread(src)
    if out is not None:
        result = WHERE(batches.spread(full_like(src, True, dtype="bool")), result, _fitting(out, result))
    return _delivered((result,), out, False)
