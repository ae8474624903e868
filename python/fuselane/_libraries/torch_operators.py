"""The operations on segments as `torch.library` operators, for tools that record what torch does."""

from typing import Any

import torch
from torch import Tensor

from .. import _native, _scatter, _segments
from .._forms import CLONE
from .._operations import operation
from .._vocabulary import Adapter, method

# By the name of each operator, how it joins a fused function.
SPELLINGS: dict[str, _native.Spelling] = {}
# By the name of each operation, what takes its arguments and calls the operator.
FORMS: dict[str, Adapter] = {}
LINEAR = ("sum", "mean")


def _define(name: str, parameters: str, form: Adapter, fake: Adapter) -> Any:
    form.__name__ = name
    torch.library.define(f"fuselane::{name}", f"({parameters}) -> Tensor")
    torch.library.impl(f"fuselane::{name}", "default", operation(form))
    torch.library.register_fake(f"fuselane::{name}", fake)
    SPELLINGS[name] = method(form)
    return getattr(torch.ops.fuselane, name).default


def _register(fused: Any, parameters: str, fake: Adapter) -> None:
    """An operator gives one fresh, row-major tensor: it writes no `out`, and gives positions in a call of their own."""
    names = [parameter.split()[1] for parameter in parameters.split(", ")]
    body, out = fused.form, names.index("out") if "out" in names else None

    def form(*arguments: Any) -> Any:
        result = body(*(CLONE(own) if place == out and own is not None else own for place, own in enumerate(arguments)))
        return (result[1] if type(result) is tuple else result).contiguous()

    def backward_form(gradient: Any, wanted: int, *arguments: Any) -> Any:
        source = CLONE(arguments[wanted])
        result = form(*arguments[:wanted], source, *arguments[wanted + 1 :])
        return _native.gradient(source, result, gradient).contiguous()

    def backward_fake(_: Tensor, wanted: int, *arguments: Any) -> Any:
        return arguments[wanted].new_empty(arguments[wanted].shape)

    forward = _define(fused.__name__, parameters, form, fake)
    backward = _define(
        f"{fused.__name__}_backward", f"Tensor gradient, int wanted, {parameters}", backward_form, backward_fake
    )

    def keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        def kept(tensor: Tensor) -> Tensor:
            """A linear operation's gradient needs only the shape."""
            is_linear = names[0] != "name" or inputs[0] in LINEAR
            return tensor.new_zeros(()).expand(tensor.shape) if is_linear and tensor.is_floating_point() else tensor

        ctx.others = [None if isinstance(own, Tensor) else own for own in inputs]
        ctx.save_for_backward(*(kept(own) if isinstance(own, Tensor) else None for own in inputs))

    def gradients(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        given = [own if saved is None else saved for own, saved in zip(ctx.others, ctx.saved_tensors, strict=True)]
        return tuple(
            backward(gradient, place, *given) if needs else None for place, needs in enumerate(ctx.needs_input_grad)
        )

    torch.library.register_autograd(forward, gradients, setup_context=keep)

    def call(*arguments: Any) -> Any:
        has_positions = names[1] == "has_positions" and arguments[1]
        values = forward(arguments[0], False, *arguments[2:]) if has_positions else forward(*arguments)
        positions = forward(*arguments) if has_positions else None
        if out is not None and arguments[out] is not None:
            values = arguments[out].copy_(values)
        return (values, positions) if has_positions else values

    FORMS[fused.__name__] = call


def _resized(x: Tensor, dim: int, size: Any, are_positions: bool = False) -> Tensor:
    shape = list(x.shape)
    shape[dim] = size
    return x.new_empty(shape, dtype=torch.int64 if are_positions else None)


def _scatter_by(
    name: str, has_positions: bool, kind: str, src: Tensor, index: Tensor, dim: int, out: Any, size: Any
) -> Tensor:
    size = len(index) - 1 if kind == "offsets" else size
    return _resized(src, dim, src.shape[dim] if name.endswith("softmax") else size, has_positions)


def _segment_reduce(
    name: str, setting: float, x: Tensor, dim: int, plan: Tensor, kind: str, length: Any, first: Any
) -> Tensor:
    size = x.shape[dim] if name.endswith("softmax") else plan.shape[0] - 2 * length - 1
    return _resized(x, dim, size, name.startswith("arg"))


def _prepare(vector: Tensor, kind: str, size: Any, first: Any, length: Any) -> Tensor:
    size = vector.shape[0] - 1 if kind == "offsets" else size
    # As `counting_type` in the engine.
    is_short = max(size, length) < 2**31 - 1 - 2**16
    return vector.new_empty(2 * length + size + 1, dtype=torch.int32 if is_short else torch.int64)


PREPARED = "int dim, Tensor plan, str kind, SymInt length, SymInt? first"
_register(
    _scatter.scatter_by,
    "str name, bool has_positions, str kind, Tensor src, Tensor index, int dim, Tensor? out, SymInt size",
    _scatter_by,
)
_register(
    _scatter.segment_csr,
    "str name, bool has_positions, Tensor src, Tensor indptr, Tensor? out",
    lambda _, has_positions, src, indptr, out: _resized(
        src, indptr.ndim - 1, max(indptr.shape[-1] - 1, 0), has_positions
    ),
)
_register(
    _scatter.gather_coo,
    "Tensor src, Tensor index, Tensor? out",
    lambda src, index, out: _resized(src, index.ndim - 1, index.shape[-1]),
)
_register(
    _scatter.gather_csr,
    "Tensor src, Tensor indptr, Tensor? out, SymInt length",
    lambda src, indptr, out, length: _resized(src, indptr.ndim - 1, length),
)
_register(_segments._segment_reduce, f"str name, float setting, Tensor x, {PREPARED}", _segment_reduce)
_register(
    _segments._segment_gather,
    f"Tensor x, {PREPARED}",
    lambda x, dim, plan, kind, length, first: _resized(x, dim, length + (first or 0)),
)
_register(_segments._prepare, "Tensor vector, str kind, SymInt size, SymInt first, SymInt length", _prepare)
