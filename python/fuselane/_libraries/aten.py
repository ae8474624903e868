"""ATen's operators, as graphs name them. Most are torch's functions of the same name, and have their spelling."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from .. import _native
from .._dtypes import CODES, code_of
from .._errors import Unfusable
from .._forms import CLONE, assigned, full_like
from .._indexing import index_by_arrays, index_put
from .._native import Spelling, describe
from .._rearranging import dimension, pad, reshaped, shape_of, sliced, split
from .._reductions import REDUCTIONS, as_type, vector_norm
from .._vocabulary import Adapter, method
from .torch import VOCABULARY
from .torch_factories import FACTORIES
from .torch_spellings import NAMESPACES, check_stays, in_format

# The values of keywords that change nothing.
IDLE = {
    "layout": torch.strided,
    "memory_format": torch.preserve_format,
    **dict.fromkeys(("pin_memory", "non_blocking", "implicit"), False),
}


def _to_copy(input: Any, dtype: Any = None, *, device: Any = None) -> Any:
    check_stays(input, device)
    return _native.cast(input, code_of(dtype or input.dtype))


def _view(input: Any, shape: Any) -> Any:
    """A graph has no writes to views, so a copy will do where the strides allow no view."""
    if type(shape) is torch.dtype:
        raise Unfusable("it changes the type")
    return reshaped(input, shape)


def _sum(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """As in a backward pass of our own, so that the gradient of a norm layer's weight joins that of its input."""
    shape = shape_of(input)
    if not (dim and shape and (dtype or input.dtype).is_floating_point):
        return REDUCTIONS["sum"](input, dim, keepdim, dtype=dtype)
    dims = {dimension(one, len(shape)) for one in dim}
    kept = [1 if one in dims else size for one, size in enumerate(shape)]
    return _native.sum_to(
        as_type(input, dtype), kept, kept if keepdim else [size for one, size in enumerate(shape) if one not in dims]
    )


def _softmax(name: str) -> Adapter:
    return lambda input, dim, widens: REDUCTIONS[name](as_type(input, "float32" if widens else None), dim)


def _dropout(input: Any, p: float, train: bool | None) -> Any:
    _, shape, location, _ = describe(input)
    rate = 0.0 if train is False else p
    uniform = _native.random(location, shape, CODES["float32"], False)
    return _native.dropout(input, rate, uniform), full_like(input, uniform >= rate, dtype="bool")


# Those with another name, other parameters or another meaning than torch's function.
ADAPTERS: dict[str, Adapter] = {
    **{name: factory for name, factory in FACTORIES.items() if name != "empty"},
    **dict.fromkeys(("_to_copy", "convert_element_type"), _to_copy),
    **dict.fromkeys(("view", "_unsafe_view"), _view),
    **dict.fromkeys(("alias", "detach"), lambda input: input),
    **dict.fromkeys(("index", "_unsafe_index"), index_by_arrays),
    **dict.fromkeys(("fill", "copy"), full_like),
    **{f"_{name}": _softmax(name) for name in ("softmax", "log_softmax")},
    "_unsafe_index_put": index_put,
    "constant_pad_nd": lambda input, counts, value=0: pad(input, counts, value=value),
    "copy_": assigned,
    "lift_fresh_copy": CLONE,
    "linalg_vector_norm": vector_norm,
    "native_dropout": _dropout,
    "scalar_tensor": lambda value, *, dtype=None, device=None: FACTORIES["full"](
        (), value, dtype=dtype or torch.get_default_dtype(), device=device
    ),
    "slice": lambda input, dim=0, start=None, end=None, step=1: sliced(input, dim, slice(start, end, step)),
    "split_with_sizes": split,
    "sum": _sum,
}


def _spelling(op: Any) -> Spelling | None:
    name = op.overloadpacket.__name__
    if op.namespace == "fuselane":
        from .torch_operators import SPELLINGS

        return SPELLINGS[name]
    if name in ADAPTERS and op.namespace in ("aten", "prims"):
        return method(ADAPTERS[name])
    is_special = op._schema.is_mutable or torch.Tag.dynamic_output_shape in op.tags or name.endswith("empty")
    keys = (*(namespace.get(name) for namespace in NAMESPACES), name)
    return None if is_special or op.namespace != "aten" else next(filter(None, map(VOCABULARY.get, keys)), None)


@functools.cache
def traced_form(op: Any) -> Callable[..., Any] | None:
    """What does the operator on proxies, or breaks to torch. None if it is not in the vocabulary."""
    if op is operator.getitem:
        return lambda parts, place: parts[place]
    if not isinstance(op, torch._ops.OpOverload) or (spelling := _spelling(op)) is None:
        return None

    def form(*arguments: Any, **keywords: Any) -> Any:
        keywords = {key: value for key, value in keywords.items() if value is not None and value is not IDLE.get(key)}
        memory_format = keywords.pop("memory_format", None)
        result = _native.call(spelling, op, *arguments, **keywords)
        if memory_format is not None and type(result) is not _native.Traced:
            return result.contiguous(memory_format=memory_format)
        return result if memory_format is None else in_format(result, memory_format)

    return form
