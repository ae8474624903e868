"""The views that the libraries share, in terms of the engine's `index`, `permute` and `expand`."""

from collections.abc import Sequence
from typing import Any

from ._errors import Unfusable
from ._native import describe, index, permute

WHOLE = slice(None)


def shape_of(array: Any) -> tuple[int, ...]:
    return describe(array)[1]


def dimension(dim: Any, rank: int) -> int:
    if type(dim) is not int or not -rank <= dim < rank:
        raise Unfusable(f"{dim!r} is not one of {rank} dimensions")
    return dim % rank


def spread(values: tuple[Any, ...]) -> Sequence[Any]:
    """Several arguments, or one sequence of them."""
    return values[0] if len(values) == 1 and isinstance(values[0], tuple | list) else values


def permuted(array: Any, *order: Any) -> Any:
    rank = len(shape_of(array))
    return permute(array, [dimension(dim, rank) for dim in spread(order)])


def reversed_dimensions(array: Any) -> Any:
    return permute(array, range(len(shape_of(array)))[::-1])


def swapped(array: Any, dim0: int, dim1: int) -> Any:
    order = list(range(len(shape_of(array))))
    dim0, dim1 = dimension(dim0, len(order)), dimension(dim1, len(order))
    order[dim0], order[dim1] = dim1, dim0
    return permute(array, order)


def sliced(array: Any, dim: int, item: Any) -> Any:
    """`item` as the index of one dimension; None adds a dimension there."""
    rank = len(shape_of(array)) + (item is None)
    return index(array, (*[WHOLE] * dimension(dim, rank), item, ...))


def squeezed(array: Any, dims: Any, must_be_one: bool) -> Any:
    shape = shape_of(array)
    chosen = range(len(shape)) if dims is None else [dimension(dim, len(shape)) for dim in spread((dims,))]
    if must_be_one and dims is not None and any(shape[dim] != 1 for dim in chosen):
        raise Unfusable("a dimension to remove is not of size 1")
    return index(array, (*(0 if size == 1 and dim in chosen else WHOLE for dim, size in enumerate(shape)), ...))
