"""The operations that move elements, for arrays of any library, in terms of the engine's few."""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ._errors import Unfusable
from ._native import Spelling, describe, expand, index, is_contiguous, permute, rearrange, reshape

WHOLE = slice(None)
CLONE, CONTIGUOUS = Spelling("clone"), Spelling("contiguous")


def shape_of(array: Any) -> tuple[int, ...]:
    return describe(array)[1]


def dimension(dim: Any, rank: int) -> int:
    if type(dim) is not int or not -rank <= dim < rank:
        raise Unfusable(f"{dim!r} is not one of {rank} dimensions")
    return dim % rank


def spread(values: tuple[Any, ...]) -> Sequence[Any]:
    """Several arguments, or one sequence of them."""
    return values[0] if len(values) == 1 and isinstance(values[0], tuple | list) else values


def permuted(input: Any, *order: Any, dims: Any = None) -> Any:
    rank = len(shape_of(input))
    return permute(input, [dimension(dim, rank) for dim in spread(order or (dims,))])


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


def moved(array: Any, source: Any, destination: Any) -> Any:
    rank = len(shape_of(array))
    sources, places = ([dimension(dim, rank) for dim in spread((dims,))] for dims in (source, destination))
    order = [dim for dim in range(rank) if dim not in sources]
    for place, dim in sorted(zip(places, sources, strict=True)):
        order.insert(place, dim)
    return permute(array, order)


def reshaped(input: Any, *sizes: Any, shape: Any = None) -> Any:
    """A view where the strides allow one, and otherwise a copy."""
    wanted = spread(sizes or (shape,))
    view = reshape(input, wanted)
    return rearrange("reshape", wanted, input) if view is None else view


def flattened(input: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    shape = shape_of(input) or (1,)
    start, end = dimension(start_dim, len(shape)), dimension(end_dim, len(shape)) + 1
    return reshaped(input, (*shape[:start], math.prod(shape[start:end]), *shape[end:]))


def cut(array: Any, dim: int, places: Iterable[int]) -> tuple[Any, ...]:
    """The parts between these places."""
    return tuple(sliced(array, dim, slice(*ends)) for ends in itertools.pairwise([0, *places, None]))


def size_of(array: Any, dim: int) -> int:
    shape = shape_of(array)
    return shape[dimension(dim, len(shape))]


def split(tensor: Any, split_size_or_sections: Any, dim: int = 0) -> tuple[Any, ...]:
    size, sizes = size_of(tensor, dim), split_size_or_sections
    if type(sizes) is int and sizes > 0:
        return cut(tensor, dim, range(sizes, size, sizes))
    if not isinstance(sizes, tuple | list) or sum(sizes) != size or min(sizes, default=-1) < 0:
        raise Unfusable(f"the sizes do not add up to {size}")
    return cut(tensor, dim, itertools.accumulate(sizes[:-1]))


def chunk(input: Any, chunks: int, dim: int = 0) -> tuple[Any, ...]:
    if type(chunks) is not int or chunks < 1:
        raise Unfusable("the number of chunks is not positive")
    size = size_of(input, dim)
    return split(input, -(-size // chunks) if size else [0] * chunks, dim)


def sections(array: Any, wanted: Any, dim: int = 0) -> tuple[Any, ...]:
    """That many parts of nearly one size, or those between the places in a list."""
    if isinstance(wanted, tuple | list):
        return cut(array, dim, wanted)
    if type(wanted) is not int or wanted < 1:
        raise Unfusable("the number of sections is not positive")
    size, larger = divmod(size_of(array, dim), wanted)
    return cut(array, dim, (part * size + min(part, larger) for part in range(1, wanted)))


def flip(input: Any, *listed: Any, dims: Any = None) -> Any:
    flipped = [dimension(dim, len(shape_of(input))) for dim in spread(listed or (dims,))]
    if len(set(flipped)) < len(flipped):
        raise Unfusable("a dimension is named twice")
    return functools.reduce(
        lambda array, dim: rearrange("flip", [dim], array), flipped, input if flipped else CLONE(input)
    )


def roll(input: Any, shifts: Any, dims: Any = None) -> Any:
    if dims is None or dims == ():
        return reshaped(rearrange("roll", [0, sum(spread((shifts,)))], flattened(input)), shape_of(input))
    amounts, dims = spread((shifts,)), spread((dims,))
    if len(amounts) != len(dims):
        raise Unfusable("there is not one shift for each dimension")
    return functools.reduce(lambda array, pair: rearrange("roll", pair, array), zip(dims, amounts, strict=True), input)


def tile(input: Any, *dims: Any) -> Any:
    counts = spread(dims)
    return rearrange("repeat", [*[1] * (len(shape_of(input)) - len(counts)), *counts], input)


def repeat_each(input: Any, repeats: int, dim: int | None = None) -> Any:
    array = flattened(input) if dim is None else input
    shape = shape_of(array)
    dim = dimension(dim or 0, len(shape))
    copies = expand(sliced(array, dim + 1, None), (*shape[: dim + 1], repeats, *shape[dim + 1 :]))
    return rearrange("reshape", (*shape[:dim], shape[dim] * repeats, *shape[dim + 1 :]), copies)


def diff(input: Any, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Any:
    parts = [part for part in (prepend, input, append) if part is not None]
    if type(n) is not int or n < 1 or not all(getattr(part, "shape", ()) for part in parts):
        raise Unfusable("its order is not positive, or it is extended by a number")
    array = cat(parts, dim) if len(parts) > 1 else input
    return functools.reduce(lambda array, _: rearrange("diff", [dim], array), range(n), array)


def pad(input: Any, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Any:
    """`pad` holds the counts before and after, from the last dimension backward."""
    if mode != "constant" or len(pad) % 2:
        raise Unfusable("only constant padding is fused")
    array = CLONE(input)
    for place in range(len(pad) // 2):
        array = rearrange("pad", [-1 - place, *pad[2 * place : 2 * place + 2]], array, value or 0)
    return array


def slice_scatter(input: Any, src: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    if tuple(src.shape) != shape_of(sliced(input, dim, slice(start, end, step))):
        raise Unfusable("the source has not the shape of the slice")
    return rearrange("slice_scatter", [dim, start or 0, sys.maxsize if end is None else end, step], input, src)


def cat(tensors: Sequence[Any], dim: int = 0) -> Any:
    return rearrange("cat", [dim], *tensors)


def stack(tensors: Sequence[Any], dim: int = 0) -> Any:
    return rearrange("stack", [dim], *tensors)


def broadcast(input: Any, *sizes: Any) -> Any:
    shape, wanted = shape_of(input), spread(sizes)
    added = len(wanted) - len(shape)
    return expand(
        input, [shape[dim - added] if size == -1 and dim >= added else size for dim, size in enumerate(wanted)]
    )


# By torch's names, with its meaning.
REARRANGEMENTS: dict[str, Callable[..., Any]] = {
    "transpose": swapped,
    "permute": permuted,
    "movedim": moved,
    "unsqueeze": lambda input, dim: sliced(input, dim, None),
    "squeeze": lambda input, dim=None: squeezed(input, dim, must_be_one=False),
    "expand": broadcast,
    "reshape": reshaped,
    "flatten": flattened,
    "chunk": chunk,
    "split": split,
    "flip": flip,
    "roll": roll,
    "repeat": lambda input, *repeats: rearrange("repeat", spread(repeats), input),
    "tile": tile,
    "diff": diff,
    "pad": pad,
    "slice_scatter": slice_scatter,
    "cat": cat,
    "stack": stack,
    "contiguous": lambda input: input if is_contiguous(input) else CONTIGUOUS(input),
}
