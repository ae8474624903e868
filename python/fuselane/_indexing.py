"""Gathers and scatters, with torch's names and meaning, for arrays of any library."""

import operator
from collections.abc import Sequence
from typing import Any

from . import _native
from ._dtypes import DTYPE_NAMES, FIRST_FLOAT
from ._errors import DTypeError, ShapeError, Unfusable
from ._forms import CLONE, WHERE, assigned
from ._native import assign, describe, indexed, permute, proxy
from ._rearranging import WHOLE, dimension, flattened, shape_of
from ._reductions import DETACH, reduced
from ._vocabulary import Adapter

REDUCERS = ("sum", "prod", "mean", "amax", "amin")
# The size comes from the array that is scattered into.
INDEX = ("index", 0)


def type_name(array: Any) -> str:
    return DTYPE_NAMES[describe(array)[0]]


def index_of(index: Any) -> Any:
    """Masks are left to the library. To torch, bytes are one."""
    index = proxy(index)
    name, library = type_name(index), describe(index)[2][0]
    if name not in ("int32", "int64") and (library == "torch" or "int" not in name):
        raise Unfusable(f"its index is of {name}")
    return index


def unexpanded(index: Any, dim: int) -> Any:
    """With size 1 in the other dimensions along which it repeats, so that it is grouped once for them all."""
    repeated = set(_native.repeated_dims(index)) - {dim}
    return _native.index(index, (*(slice(1) if own in repeated else WHOLE for own in range(index.ndim)), ...))


def _size_for(index: Any) -> int:
    """That of the smallest dimension that has room for an index."""
    return 0 if 0 in shape_of(index) else max(int(_native.peek(reduced("amax", index, None))) + 1, 1)


def _corner(array: Any, shape: Sequence[int], dim: int | None = None) -> Any:
    """The first elements of `array` that fill `shape`, but all along `dim`."""
    own = shape_of(array)
    if len(own) != len(shape) or any(size < shape[other] for other, size in enumerate(own) if other != dim):
        raise ShapeError(f"an index of shape {list(shape)} does not fit an array of shape {list(own)}")
    return _native.index(array, (*(WHOLE if other == dim else slice(size) for other, size in enumerate(shape)), ...))


def _indexed_dims(array: Any, items: Sequence[Any]) -> tuple[Any, int, list[Any], list[int]]:
    """For an array or None for each dimension: `array` with the indexed dimensions side by side, the first of these,
    their indices, and the order of its dimensions."""
    dims = [dim for dim, item in enumerate(items) if item is not None]
    order = list(range(len(shape_of(array))))
    if not dims or dims[-1] >= len(order):
        raise Unfusable("there is no index, or there are too many")
    if dims[-1] - dims[0] >= len(dims):
        order = [*dims, *(dim for dim in order if dim not in dims)]
    return permute(array, order), order.index(dims[0]), [index_of(items[dim]) for dim in dims], order


def index_by_arrays(array: Any, items: Sequence[Any]) -> Any:
    source, dim, indices, _ = _indexed_dims(proxy(array), items)
    return indexed("take", (True,), dim, *indices, source)


def _split_key(array: Any, key: Any) -> tuple[Any, list[Any]]:
    """The view that a key's plain items make, and for each of its first dimensions an index or None."""
    items = key if type(key) is tuple else (key,)
    is_array = [getattr(item, "ndim", 0) > 0 for item in items]
    # To NumPy, a number beside an array is one too, which bears on the order of the result's dimensions.
    places = [place for place, item in enumerate(items) if is_array[place] or type(item) is int]
    if (
        describe(array)[2][0] != "torch"
        and any(type(item) is int for item in items)
        and len(places) <= places[-1] - places[0]
    ):
        raise Unfusable("a slice lies between a number and an array")
    view = _native.index(array, tuple(WHOLE if flag else item for item, flag in zip(items, is_array, strict=True)))
    shown = [(item, flag) for item, flag in zip(items, is_array, strict=True) if type(item) is not int]
    skipped = len(shape_of(view)) - len(shown) + 1
    return view, [item if flag else None for item, flag in shown for _ in range(skipped if item is ... else 1)]


def _has_arrays(key: Any) -> bool:
    return any(getattr(item, "ndim", 0) for item in (key if type(key) is tuple else (key,)))


def get_item(array: Any, key: Any) -> Any:
    return index_by_arrays(*_split_key(proxy(array), key)) if _has_arrays(key) else _native.index(array, key)


def _accumulated(array: Any, items: Sequence[Any], values: Any) -> Any:
    base, dim, indices, order = _indexed_dims(array, items)
    return permute(
        indexed("accumulate", (True,), dim, *indices, base, values), list(map(order.index, range(len(order))))
    )


def add_at(array: Any, key: Any, values: Any) -> None:
    """NumPy's `add.at`."""
    if not _has_arrays(key):
        raise Unfusable("its index is no array")
    view, items = _split_key(proxy(array), key)
    # NumPy rounds after each addition of wider values, which for integers loses their fractions.
    is_inexact = type(values) in (float, complex) or getattr(getattr(values, "dtype", None), "kind", "i") in "fcV"
    if is_inexact and describe(view)[0] < FIRST_FLOAT:
        raise Unfusable("it adds floats to integers")
    assign(view, _accumulated(view, items, values))


def index_put(input: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    if not accumulate:
        raise Unfusable("only accumulating index_put is fused")
    return _accumulated(proxy(input), indices, _of_same_type(input, values))


def _of_same_type(input: Any, source: Any) -> Any:
    input, source = proxy(input), proxy(source)
    if type_name(input) != type_name(source):
        raise DTypeError(f"cannot scatter {type_name(source)} into an array of {type_name(input)}")
    return source


def _vector(index: Any) -> Any:
    index = index_of(index)
    if len(shape_of(index)) > 1:
        raise Unfusable("its index has several dimensions")
    return flattened(index)


def index_select(input: Any, dim: int, index: Any) -> Any:
    return indexed("take", (False,), operator.index(dim), _vector(index), input)


def take(input: Any, index: Any) -> Any:
    return indexed("take", (True,), 0, index_of(index), flattened(proxy(input)))


def take_along(input: Any, indices: Any, dim: int | None = None) -> Any:
    if dim is None:
        return take(input, flattened(index_of(indices)))
    return indexed("gather", (True,), operator.index(dim), index_of(indices), input)


def gather(input: Any, dim: int, index: Any, *, sparse_grad: bool = False) -> Any:
    input, index = proxy(input), index_of(index)
    dim = dimension(dim, len(shape_of(input)))
    if sparse_grad:
        raise Unfusable("its gradient is sparse")
    return indexed("gather", (False,), dim, unexpanded(index, dim), _corner(input, shape_of(index), dim))


def embedding(
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    index, weight = index_of(input), proxy(weight)
    needs_gradient = describe(weight)[3]
    if max_norm is not None or len(shape_of(weight)) != 2 or (needs_gradient and (scale_grad_by_freq or sparse)):
        raise Unfusable("it renormalizes, or its gradient is scaled or sparse")
    rows, count = indexed("take", (False,), 0, index, weight), shape_of(weight)[0]
    if padding_idx is None:
        return rows
    is_padding = _native.index(index == dimension(padding_idx, count), (..., None))
    return WHERE(is_padding, DETACH(rows), rows) if needs_gradient else rows


def index_reduce(input: Any, dim: int, index: Any, source: Any, reduce: str, *, include_self: bool = True) -> Any:
    source, index = _of_same_type(input, source), _vector(index)
    if reduce not in REDUCERS or shape_of(index)[0] != shape_of(source)[dimension(dim, len(shape_of(source)))]:
        raise Unfusable("there is no such reduction, or not one index for each slice")
    return indexed("reduce into", (INDEX, reduce, include_self), dim, index, source, input)


def index_add(input: Any, dim: int, index: Any, source: Any, *, alpha: Any = 1) -> Any:
    return index_reduce(input, dim, index, source if alpha == 1 else source * alpha, "sum")


def _into_corner(input: Any, dim: int, index: Any, name: str, details: tuple[Any, ...], source: Any) -> Any:
    """The index may be smaller than `input` in the other dimensions too."""
    input = proxy(input)
    dim = dimension(dim, len(shape_of(input)))
    corner = _corner(input, shape_of(index), dim)
    result = indexed(name, (INDEX, *details), dim, unexpanded(index, dim), source, corner)
    if shape_of(corner) == shape_of(input):
        return result
    whole = CLONE(input)
    assign(_corner(whole, shape_of(index), dim), result)
    return whole


def scatter_reduce(input: Any, dim: int, index: Any, src: Any, reduce: str, *, include_self: bool = True) -> Any:
    if reduce not in REDUCERS:
        raise ValueError(f"reduce must be one of {', '.join(REDUCERS)}, not {reduce!r}")
    index = index_of(index)
    source = _corner(_of_same_type(input, src), shape_of(index))
    return _into_corner(input, dim, index, "reduce into", (reduce, include_self), source)


def scatter(input: Any, dim: int, index: Any, value: Any) -> Any:
    if hasattr(value, "shape"):
        raise Unfusable("only a scatter of a number is fused")
    return _into_corner(input, dim, index_of(index), "fill", (), value)


def bincount(input: Any, weights: Any = None, minlength: int = 0) -> Any:
    index = proxy(input)
    is_numpy = describe(index)[2][0] != "torch"
    if "int" not in type_name(index) or len(shape_of(index)) != 1 or minlength < 0:
        raise Unfusable("it needs a vector of integers, and a length that is not negative")
    if weights is not None and (shape_of(proxy(weights)) != shape_of(index) or "complex" in type_name(proxy(weights))):
        raise Unfusable("it needs a real weight for each element")
    grouping = ("index", max(_size_for(index), operator.index(minlength)))
    if weights is None:
        return indexed("count", (grouping,), 0, index, index)
    keeps_type = not is_numpy and type_name(proxy(weights)) == "float32"
    terms = weights if keeps_type else _native.cast(weights, DTYPE_NAMES.index("float64"))
    return indexed("reduce", (grouping, "sum", 0), 0, index, terms)


def in_place(form: Adapter) -> Adapter:
    return lambda input, *arguments, **keywords: assigned(input, form(input, *arguments, **keywords))


SCATTERS: dict[str, Adapter] = {
    **{form.__name__: form for form in (index_add, index_reduce, index_put, scatter, scatter_reduce)},
    "scatter_add": lambda input, dim, index, src: scatter_reduce(input, dim, index, src, "sum"),
    "index_fill": lambda input, dim, index, value: indexed(
        "fill", (("wrapping index", 0),), dim, _vector(index), value, input
    ),
}
INDEXING: dict[str, Adapter] = {
    **SCATTERS,
    **{form.__name__: form for form in (index_select, gather, take, embedding, bincount)},
    "take_along_dim": take_along,
}
