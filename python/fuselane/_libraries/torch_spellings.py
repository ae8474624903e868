"""What torch's functions, methods and attributes mean."""

import functools
import math
import operator
from typing import Any

import torch
from torch import Tensor

from .. import _forms, _native, _rearranging
from .._dtypes import DTYPE_NAMES, code_of
from .._errors import Unfusable
from .._forms import ADAPTERS, CLONE, FORMS, WHERE, assigned, full_like, is_complex
from .._indexing import INDEXING, SCATTERS, embedding, get_item, in_place
from .._native import Spelling, describe, reinterpret
from .._rearranging import CONTIGUOUS, REARRANGEMENTS, broadcast, permuted, reshaped, shape_of, size_of, sliced, spread
from .._vocabulary import OPERATIONS, Adapter, attribute, method, torch_style
from . import torch_reductions
from .torch_factories import FACTORIES, location_of

DTYPES = [getattr(torch, name) for name in DTYPE_NAMES]
ARRAYS = (Tensor, torch.nn.Parameter, _native.Traced)
NAMESPACES = (vars(torch), vars(torch.special), vars(torch.nn.functional))
CASTS = {
    **{"bool": "bool", "char": "int8", "short": "int16", "int": "int32", "long": "int64", "byte": "uint8"},
    **{"half": "float16", "bfloat16": "bfloat16", "float": "float32", "double": "float64"},
    **{"chalf": "complex32", "cfloat": "complex64", "cdouble": "complex128"},
}
SUB, HARDTANH = Spelling("sub"), Spelling("hardtanh")


@functools.cache
def device_of(gpu: int | None) -> torch.device:
    return torch.device("cpu") if gpu is None else torch.device("cuda", gpu)


def check_stays(array: Any, device: Any) -> None:
    if device is not None and location_of(device) != describe(array)[2]:
        raise Unfusable("it names another device")


def _to(
    array: Any, *targets: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False, copy: bool = False
) -> Any:
    for target in targets:
        if type(target) is torch.dtype:
            dtype = target
        elif type(target) in (torch.device, str):
            device = target
        elif type(target) in ARRAYS:
            dtype, device = target.dtype, target.device
        else:
            raise Unfusable("these arguments are not fused")
    check_stays(array, device)
    code = describe(array)[0]
    wanted = code if dtype is None else code_of(dtype)
    return _native.cast(array, wanted) if copy or wanted != code else array


def _type(array: Any, dtype: Any) -> Any:
    if type(dtype) is not torch.dtype:
        raise Unfusable("it takes a tensor class")
    return _to(array, dtype=dtype)


def _memory_order(array: Any, memory_format: torch.memory_format) -> list[int]:
    """The dimensions of a channels-last format, from the outermost in memory to the innermost."""
    rank = len(shape_of(array))
    if {torch.channels_last: 4, torch.channels_last_3d: 5}.get(memory_format) != rank:
        raise Unfusable("the memory format does not suit it")
    return [0, *range(2, rank), 1]


def in_format(array: Any, memory_format: torch.memory_format) -> Any:
    """A copy."""
    if memory_format in (torch.preserve_format, torch.contiguous_format):
        return (CLONE if memory_format is torch.preserve_format else CONTIGUOUS)(array)
    order, (code, shape, location, _) = _memory_order(array, memory_format), describe(array)
    model = CONTIGUOUS(_native.full(location, [shape[dim] for dim in order], 0, code))
    return full_like(permuted(model, *map(order.index, range(len(order)))), array)


def _clone(input: Any, *, memory_format: torch.memory_format = torch.preserve_format) -> Any:
    return in_format(input, memory_format)


def _contiguous(array: Any, *, memory_format: torch.memory_format = torch.contiguous_format) -> Any:
    if memory_format is torch.contiguous_format:
        return REARRANGEMENTS["contiguous"](array)
    is_so = _native.is_contiguous(permuted(array, _memory_order(array, memory_format)))
    return array if is_so else in_format(array, memory_format)


def _like(form: Adapter) -> Adapter:
    def adapter(
        input: Any, *arguments: Any, device: Any = None, memory_format: Any = torch.preserve_format, **keywords: Any
    ) -> Any:
        check_stays(input, device)
        result = form(input, *arguments, **keywords)
        return result if memory_format is torch.preserve_format else in_format(result, memory_format)

    return adapter


def _row_major(form: Adapter) -> Adapter:
    return lambda *arguments, **keywords: CONTIGUOUS(form(*arguments, **keywords))


def _like_self(factory: Adapter) -> Adapter:
    def adapter(array: Any, *arguments: Any, dtype: Any = None, device: Any = None) -> Any:
        return factory(*arguments, dtype=dtype or array.dtype, device=array.device if device is None else device)

    return adapter


def _size(array: Any, dim: int | None = None) -> Any:
    return torch.Size(shape_of(array)) if dim is None else size_of(array, dim)


def _t(array: Any) -> Any:
    if len(shape_of(array)) > 2:
        raise Unfusable("it has more than two dimensions")
    return _rearranging.reversed_dimensions(array)


def _view(array: Any, *shape: Any, dtype: Any = None) -> Any:
    dtype = shape[0] if shape and type(shape[0]) is torch.dtype else dtype
    view = (
        _native.reshape(array, spread(shape))
        if dtype is None
        else reinterpret(array, code_of(dtype), Tensor.view, dtype)
    )
    if view is None:
        raise Unfusable("the strides allow no such view")
    return view


def _unflatten(input: Any, dim: int, sizes: Any) -> Any:
    shape = shape_of(input)
    dim = _rearranging.dimension(dim, len(shape))
    return reshaped(input, (*shape[:dim], *sizes, *shape[dim + 1 :]))


def _narrow(input: Any, dim: int, start: int, length: int) -> Any:
    size = size_of(input, dim)
    if not 0 <= length <= size - (start + size if start < 0 else start) <= size:
        raise Unfusable("the range leaves the dimension")
    return sliced(sliced(input, dim, slice(start, None)), dim, slice(length))


def _cat(tensors: Any, dim: int = 0, *, axis: int | None = None) -> Any:
    # A tensor of shape (0,) may join any others.
    filled = [part for part in tensors if part.shape != (0,) or part.dtype != tensors[-1].dtype]
    return _rearranging.cat(filled or tensors, dim if axis is None else axis)


def _embedding(
    weight: Any, indices: Any, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Any:
    return embedding(indices, weight, None if padding_idx < 0 else padding_idx, None, 2.0, scale_grad_by_freq, sparse)


def _call(array: Any, function: Any) -> Any:
    return function(array)


def _real(input: Any) -> Any:
    return reinterpret(input, "real", _call, torch.real) if is_complex(input) else input


def _imag(input: Any) -> Any:
    return reinterpret(input, "imag", _call, torch.imag)


def _conj(input: Any) -> Any:
    return reinterpret(input, "conj_physical", _call, torch.conj) if is_complex(input) else input


def _detach(input: Any) -> Any:
    return reinterpret(input, "detach", _call, torch.detach)


def _adapters() -> dict[str, Adapter]:
    """Each of these is a method, a function of one of torch's namespaces, or both."""
    like = {name: _like(form) for name, form in FORMS.items() if name.endswith("_like")}
    return {
        **FORMS,
        **REARRANGEMENTS,
        **INDEXING,
        **{f"{name}_": in_place(form) for name, form in SCATTERS.items()},
        **{name: _row_major(INDEXING[name]) for name in ("index_add", "index_reduce", "take_along_dim")},
        "stack": _row_major(_rearranging.stack),
        "masked_fill": _row_major(_forms.masked_fill),
        **like,
        **{f"new_{name}": _like_self(FACTORIES[name]) for name in ("full", "empty", "zeros", "ones")},
        **{name: functools.partial(_type, dtype=getattr(torch, dtype)) for name, dtype in CASTS.items()},
        **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
        "empty_like": like["zeros_like"],
        "contiguous": _contiguous,
        "to": _to,
        "type": _type,
        "type_as": lambda array, other: _to(array, other),
        "frexp": lambda input: torch.return_types.frexp(FORMS["frexp"](input)),
        "rsub": lambda input, other, *, alpha=1: ADAPTERS["sub"](other, input, alpha=alpha),
        "relu6": lambda input, inplace=False: (
            assigned(input, HARDTANH(input, 0, 6)) if inplace else HARDTANH(input, 0, 6)
        ),
        "masked_fill_": lambda array, mask, value: assigned(array, _forms.masked_fill(array, mask, value)),
        "copy_": assigned,
        "fill_": assigned,
        "zero_": lambda array: assigned(array, False),
        "real": _real,
        "imag": _imag,
        "conj": _conj,
        "detach": _detach,
        "t": _t,
        "swapaxes": _rearranging.swapped,
        "moveaxis": _rearranging.moved,
        "select": lambda input, dim, index: sliced(input, dim, operator.index(index)),
        "narrow": _narrow,
        "unbind": lambda input, dim=0: tuple(sliced(input, dim, row) for row in range(size_of(input, dim))),
        "tensor_split": _rearranging.sections,
        "broadcast_to": broadcast,
        "expand_as": lambda array, other: broadcast(array, other.shape),
        "view": _view,
        "view_as": lambda array, other: _view(array, other.shape),
        "reshape_as": lambda array, other: reshaped(array, other.shape),
        "unflatten": _unflatten,
        "repeat_interleave": _rearranging.repeat_each,
        "is_contiguous": _native.is_contiguous,
        "size": _size,
        "dim": lambda array: len(shape_of(array)),
        "numel": lambda array: math.prod(shape_of(array)),
        "element_size": lambda array: array.dtype.itemsize,
        "is_floating_point": lambda array: array.dtype.is_floating_point,
        "is_complex": is_complex,
    }


def vocabulary() -> dict[Any, Spelling]:
    named = {name: method(adapter) for name, adapter in _adapters().items()}
    adapters = {**ADAPTERS, "clone": _clone}
    for name, entry in OPERATIONS.items():
        for suffix in ("", "_") * (entry.torch is not None):
            spelling = torch_style(name, adapters.get(name), in_place=bool(suffix))
            named.update({alias + suffix: spelling for alias in (name, *(entry.torch or "").split())})

    spellings: dict[Any, Spelling] = {}
    for name, spelling in named.items():
        for namespace in NAMESPACES:
            if callable(function := namespace.get(name)) and not isinstance(function, type):
                spellings[function] = spelling
        if callable(function := getattr(Tensor, name, None)):
            spellings[name] = spellings[function] = spelling
    for name, spelling in _forms.operators(get_item):
        # The second is what torch passes when an untraced tensor is on the left.
        spellings[getattr(operator, name)] = spellings[getattr(Tensor, f"__{name.rstrip('_')}__")] = spelling
    where_method = method(lambda array, condition, other: WHERE(condition, array, other))
    return {
        **spellings,
        **torch_reductions.vocabulary(),
        "where": where_method,
        Tensor.where: where_method,
        torch.embedding: method(_embedding),
        torch.dropout: method(lambda input, p, train: _forms.dropout(input, p, train)),
        operator.pos: method(lambda array: array),
        "T": attribute(_rearranging.reversed_dimensions),
        "mT": attribute(lambda array: _rearranging.swapped(array, -1, -2)),
        "real": attribute(_real),
        "imag": attribute(_imag),
        "shape": attribute(_size),
        "ndim": attribute(lambda array: len(shape_of(array))),
        "dtype": attribute(lambda array: DTYPES[describe(array)[0]]),
        "device": attribute(lambda array: device_of(describe(array)[2][1])),
        "is_cuda": attribute(lambda array: describe(array)[2][1] is not None),
        "is_cpu": attribute(lambda array: describe(array)[2][1] is None),
        "requires_grad": attribute(lambda array: describe(array)[3]),
        "layout": attribute(lambda array: torch.strided),
    }


def _ceil_div(input: Any, other: Any) -> Any:
    return torch.floor_divide(input, other) + (torch.remainder(input, other) != 0)


def _debug_print(name: str, x: Any) -> Any:
    print(name, x)
    return x


# fuselane's own operations, for tensors that only torch can compute on.
_COUNTERPARTS: dict[str, Adapter] = {
    "fma": lambda input, factor, addend: input * factor + addend,
    "ceil_div": _ceil_div,
    "align_up": lambda input, other: _ceil_div(input, other) * other,
    "bitcast": lambda input, dtype: input.view(DTYPES[code_of(dtype)]),
    "polyval": lambda p, x: functools.reduce(lambda sum, term: sum * x + term, p, torch.zeros_like(x)),
    "debug_print": _debug_print,
    "conj": torch.conj_physical,
    "vector_norm": torch.linalg.vector_norm,
}


def counterpart(name: str) -> Any:
    """torch's way to do the operation `fuselane.name`."""
    from .torch_operators import FORMS

    tables = (FORMS, _COUNTERPARTS, *NAMESPACES[::-1])
    return next(filter(None, (names.get(name) for names in tables)), getattr(Tensor, name, None))
