"""PyTorch: its spellings, and what the engine needs from it."""

import functools
import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _native, _rearranging
from .._errors import Unfusable
from .._native import Spelling
from .._rearranging import dimension, shape_of, sliced, spread
from .._vocabulary import DTYPE_NAMES, OPERATIONS, WHERE, attribute, method, operators

ARRAY_TYPES = (Tensor, torch.nn.Parameter)
CONSTANT_TYPES = (torch.dtype, torch.device, torch.layout, torch.memory_format)
DTYPES = [getattr(torch, name) for name in DTYPE_NAMES]
DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
CASTS = dict(zip(["bool", "int", "long", "half", "bfloat16", "float", "double"], DTYPES, strict=True))
MAXIMUM, MINIMUM, SUB = Spelling("maximum"), Spelling("minimum"), Spelling("sub")

EXCHANGE = getattr(Tensor, "__dlpack_c_exchange_api__", None)
# The engine finds their native methods on these.
SAMPLES = Tensor(), Tensor().untyped_storage()
FORWARD_MODE = vars(forward_ad)
OBSERVERS = [torch._C._len_torch_dispatch_stack, torch._C._dynamo.eval_frame.get_eval_frame_callback]
OBSERVERS += [torch._C._is_tracing] if hasattr(torch.jit, "trace") else []
NATIVE_LIBRARY = torch._C.__file__
default_dtype, is_grad_enabled, thread_count = (torch.get_default_dtype, torch.is_grad_enabled, torch.get_num_threads)
is_autocasting = functools.partial(torch.is_autocast_enabled, "cuda")
mark_written = torch.autograd.graph.increment_version
permute, expand = Tensor.permute, Tensor.expand


def is_in_custom_forward() -> bool:
    """Of the things that turn gradients off, only `autograd.Function` and inference mode turn tangents off too."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


@functools.cache
def _device(gpu: int | None) -> torch.device:
    return torch.device("cpu") if gpu is None else torch.device("cuda", gpu)


def _to(
    array: Any, *targets: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False, copy: bool = False
) -> Any:
    for target in targets:
        if type(target) is torch.dtype:
            dtype = target
        elif type(target) in (torch.device, str):
            device = target
        elif type(target) in (*ARRAY_TYPES, _native.Traced):
            dtype, device = target.dtype, target.device
        else:
            raise Unfusable("these arguments are not fused")
    code, _, gpu, _ = _native.describe(array)
    if (
        device is not None
        and torch.device(device) != _device(gpu)
        and not (str(device) == "cuda" and gpu == 0 and torch.cuda.device_count() == 1)
    ):
        raise Unfusable("it may move the tensor to another device")
    if dtype is not None and dtype not in DTYPE_CODES:
        raise Unfusable(f"{dtype} is not a type that fuselane has")
    wanted = DTYPE_CODES.get(dtype, code)
    return _native.cast(array, wanted) if copy or wanted != code else array


def _type(array: Any, dtype: Any) -> Any:
    return _to(array, dtype=dtype)


def _of_two_arrays(spelling: Spelling) -> Spelling:
    """`max` and `min` are elementwise only when their second argument is a tensor."""

    def adapter(input: Any, other: Any) -> Any:
        if type(other) not in (*ARRAY_TYPES, _native.Traced):
            raise Unfusable("it is a reduction")
        return spelling(input, other)

    return method(adapter)


def _size(array: Any, dim: int | None = None) -> Any:
    shape = shape_of(array)
    return torch.Size(shape) if dim is None else shape[dimension(dim, len(shape))]


def _expand(array: Any, *sizes: Any) -> Any:
    shape, wanted = shape_of(array), spread(sizes)
    added = len(wanted) - len(shape)
    return _native.expand(
        array, [shape[dim - added] if size == -1 and dim >= added else size for dim, size in enumerate(wanted)]
    )


def _t(array: Any) -> Any:
    if len(shape_of(array)) > 2:
        raise Unfusable("it has more than two dimensions")
    return _rearranging.reversed_dimensions(array)


def _chunk(array: Any, chunks: int, dim: int = 0) -> tuple[Any, ...]:
    size = _size(array, dim)
    if size == 0 or type(chunks) is not int or chunks < 1:
        raise Unfusable("there is nothing to divide")
    step = -(-size // chunks)
    return tuple(sliced(array, dim, slice(start, start + step)) for start in range(0, size, step))


def _assigning(array: Any, source: Any) -> Any:
    _native.assign(array, source)
    return array


def _vocabulary() -> dict[Any, Spelling]:
    # Each of these is a method, a function of `torch`, or both.
    named = {
        "to": method(_to),
        "type": method(_type),
        "type_as": method(lambda array, other: _to(array, other)),
        **{name: method(functools.partial(_type, dtype=dtype)) for name, dtype in CASTS.items()},
        "max": _of_two_arrays(MAXIMUM),
        "min": _of_two_arrays(MINIMUM),
        "rsub": method(lambda input, other: SUB(other, input)),
        "copy_": method(_assigning),
        "fill_": method(_assigning),
        "zero_": method(lambda array: _assigning(array, False)),
        "t": method(_t),
        "transpose": method(_rearranging.swapped),
        "swapaxes": method(_rearranging.swapped),
        "permute": method(_rearranging.permuted),
        "unsqueeze": method(lambda array, dim: sliced(array, dim, None)),
        "squeeze": method(lambda array, dim=None: _rearranging.squeezed(array, dim, must_be_one=False)),
        "select": method(lambda array, dim, index: sliced(array, dim, operator.index(index))),
        "unbind": method(lambda array, dim=0: tuple(sliced(array, dim, row) for row in range(_size(array, dim)))),
        "chunk": method(_chunk),
        "expand": method(_expand),
        "broadcast_to": method(_expand),
        "expand_as": method(lambda array, other: _expand(array, other.shape)),
        "size": method(_size),
        "dim": method(lambda array: len(shape_of(array))),
        "numel": method(lambda array: math.prod(shape_of(array))),
        "element_size": method(lambda array: array.dtype.itemsize),
        "is_floating_point": method(lambda array: array.dtype.is_floating_point),
        "is_complex": method(lambda array: array.dtype.is_complex),
    }
    for suffix, in_place in (("", False), ("_", True)):
        for name, entry in OPERATIONS.items():
            spelling = Spelling(name, entry.torch_adapter, in_place=in_place)
            named.update({alias + suffix: spelling for alias in (name, *entry.torch.split())})
        named["clamp_min" + suffix] = Spelling("maximum", lambda input, min: MAXIMUM(input, min), in_place=in_place)
        named["clamp_max" + suffix] = Spelling("minimum", lambda input, max: MINIMUM(input, max), in_place=in_place)

    vocabulary: dict[Any, Spelling] = {}
    for name, spelling in named.items():
        for namespace in (vars(torch), vars(torch.special), vars(torch.nn.functional)):
            if callable(function := namespace.get(name)) and not isinstance(function, type):
                vocabulary[function] = spelling
        if function := getattr(Tensor, name, None):
            vocabulary[name] = vocabulary[function] = spelling
    for name, spelling in operators():
        # The second is what torch passes when an untraced tensor is on the left.
        vocabulary[getattr(operator, name)] = vocabulary[getattr(Tensor, f"__{name.rstrip('_')}__")] = spelling
    where_method = method(lambda array, condition, other: WHERE(condition, array, other))
    return {
        **vocabulary,
        "where": where_method,
        Tensor.where: where_method,
        operator.pos: method(lambda array: array),
        "T": attribute(_rearranging.reversed_dimensions),
        "mT": attribute(lambda array: _rearranging.swapped(array, -1, -2)),
        "shape": attribute(_size),
        "ndim": attribute(lambda array: len(shape_of(array))),
        "dtype": attribute(lambda array: DTYPES[_native.describe(array)[0]]),
        "device": attribute(lambda array: _device(_native.describe(array)[2])),
        "is_cuda": attribute(lambda array: _native.describe(array)[2] is not None),
        "is_cpu": attribute(lambda array: _native.describe(array)[2] is None),
        "requires_grad": attribute(lambda array: _native.describe(array)[3]),
        "layout": attribute(lambda array: torch.strided),
    }


VOCABULARY = _vocabulary()
PURE_IDS = set(map(id, [*VOCABULARY, *ARRAY_TYPES, torch.is_tensor, torch.finfo, torch.iinfo, torch.Size]))


REDIRECTED: dict[int, Any] = {}


def describe(tensor: Tensor) -> tuple[Any, ...] | None:
    """For a torch without DLPack's exchange table: what the engine would read through that."""
    is_plain = tensor.layout is torch.strided and not tensor.is_nested and (tensor.is_cpu or tensor.is_cuda)
    if not is_plain or tensor.dtype not in DTYPE_CODES or tensor.is_neg() or forward_ad._current_level >= 0:
        return None
    strides = [stride * tensor.element_size() for stride in tensor.stride()]
    try:
        address, storage = tensor.data_ptr(), tensor.untyped_storage()
        start = storage.data_ptr()
    except RuntimeError:
        return None
    last = address + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    if tensor.numel() and not (start and last + tensor.element_size() <= start + storage.nbytes()):
        return None
    gpu = tensor.get_device() if tensor.is_cuda else None
    return address, DTYPE_CODES[tensor.dtype], tensor.shape, strides, gpu, tensor.requires_grad


def stream(gpu: int) -> int:
    return torch.cuda.current_stream(gpu).cuda_stream


def allocator(
    code: int, shape: tuple[int, ...], strides: tuple[int, ...], gpu: int | None
) -> tuple[Any, tuple[Any, ...]]:
    """The allocators that torch.compile's own code calls take half the time of `torch.empty`."""
    dtype = DTYPES[code]
    strides = tuple(stride // dtype.itemsize for stride in strides)
    guards: Any = torch._C._dynamo.guards
    if gpu is None:
        return guards._empty_strided_cpu, (shape, strides, dtype)
    # That one allocates on the current device, whichever it is.
    if torch.cuda.device_count() == 1:
        return guards._empty_strided_cuda, (shape, strides, dtype)
    return functools.partial(torch.empty_strided, dtype=dtype, device=_device(gpu)), (shape, strides)


def copy(tensor: Tensor) -> Tensor:
    return (tensor.detach() if tensor.requires_grad else tensor).clone()


def restore(tensor: Tensor, saved: Tensor) -> None:
    tensor.detach().copy_(saved)
