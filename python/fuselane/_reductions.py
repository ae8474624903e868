"""Reductions and what is built on them, with torch's names and meaning, for arrays of any library."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from . import _native
from ._dtypes import DTYPE_NAMES, FIRST_FLOAT, code_of
from ._errors import ShapeError, TraceError, Unfusable
from ._forms import CLONE, WHERE, assigned
from ._native import Spelling, describe
from ._rearranging import shape_of, spread
from ._vocabulary import Adapter

DETACH, IS_NAN, MAXIMUM, MINIMUM = map(Spelling, ("detach", "isnan", "maximum", "minimum"))


class Extreme(NamedTuple):
    values: Any
    indices: Any


class Extremes(NamedTuple):
    min: Any
    max: Any


def _dims(dim: Any, keepdim: bool) -> tuple[list[int] | None, bool]:
    return None if dim is None else [operator.index(one) for one in spread((dim,))], bool(keepdim)


def reduced(name: str, x: Any, dim: Any, keepdim: bool = False, setting: float = 0, *operands: Any) -> Any:
    """An empty `dim` reduces nothing."""
    if type(setting) not in (int, float):
        raise Unfusable(f"{setting!r} is not a plain number")
    return _native.aggregate(name, setting, _dims(dim, keepdim), x, *operands)


def or_all(dim: Any) -> Any:
    """To most of torch's reductions, no dimensions mean all."""
    return None if isinstance(dim, tuple | list) and not dim else dim


def as_type(x: Any, dtype: Any) -> Any:
    return x if dtype is None else _native.cast(x, code_of(dtype))


def _in_type_of(result: Any, code: int) -> Any:
    """As a reduction of nothing, a NumPy result of no dimensions stays a scalar."""
    return result if describe(result)[0] == code else reduced("amax", _native.cast(result, code), ())


def accumulated(name: str, x: Any, dim: Any, keepdim: bool, dtype: Any) -> Any:
    result = reduced(name, as_type(x, dtype), dim, keepdim)
    return result if dtype is None else _in_type_of(result, code_of(dtype))


def without_nans(name: str, x: Any, dim: Any, keepdim: bool, dtype: Any) -> Any:
    """A `sum` or a `mean` that skips NaN."""
    if describe(x)[0] < FIRST_FLOAT:
        return accumulated(name, x, dim, keepdim, dtype)
    cleaned = as_type(WHERE(IS_NAN(x), 0, x), dtype)
    if name == "sum":
        return reduced(name, cleaned, dim, keepdim)
    # Neither the total nor the count may be rounded to a half float.
    total = reduced("sum", widened(cleaned), dim, keepdim)
    mean = total / _native.cast(reduced("count_nonzero", ~IS_NAN(x), dim, keepdim), describe(total)[0])
    return _in_type_of(mean, describe(cleaned)[0])


def _accumulating(name: str, compute: Adapter = accumulated) -> Adapter:
    return lambda input, dim=None, keepdim=False, *, dtype=None: compute(name, input, or_all(dim), keepdim, dtype)


def _plain(name: str, read_dim: Adapter = or_all) -> Adapter:
    return lambda input, dim=None, keepdim=False: reduced(name, input, read_dim(dim), keepdim)


def _extreme(name: str, elementwise: Spelling) -> Adapter:
    def extreme(input: Any, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
        if other is not None or hasattr(dim, "shape"):
            return elementwise(input, dim if other is None else other)
        if dim is None:
            return reduced(f"a{name}", input, None)
        return Extreme(*(reduced(part, input, operator.index(dim), keepdim) for part in (name, f"arg{name}")))

    return extreme


def _spread(name: str, with_mean: bool) -> Adapter:
    def spread(
        input: Any, dim: Any = None, unbiased: Any = True, keepdim: bool = False, *, correction: Any = None
    ) -> Any:
        dim, unbiased = (None, dim) if type(dim) is bool else (or_all(dim), unbiased)
        result = reduced(name, input, dim, keepdim, int(unbiased) if correction is None else correction)
        return (result, reduced("mean", input, dim, keepdim)) if with_mean else result

    return spread


def vector_norm(x: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return reduced("vector_norm", as_type(x, dtype), or_all(dim), keepdim, ord)


def linalg_order(x: Any, ord: Any, dim: Any) -> Any:
    """The order of the vector norm that a `linalg.norm` asks for."""
    if ord is not None and type(dim) is not int and len(shape_of(x)) != 1:
        raise Unfusable("it is a matrix norm")
    return 2 if ord is None else ord


def _softmax(name: str) -> Adapter:
    return lambda input, dim, dtype=None: reduced(name, as_type(input, dtype), operator.index(dim))


def _last_dims(input: Any, sizes: Any, *parameters: Any) -> list[int]:
    sizes = tuple(spread((sizes,)))
    if shape_of(input)[-len(sizes) :] != sizes or any(x is not None and x.shape != sizes for x in parameters):
        raise ShapeError(f"{list(sizes)} must end the input's shape, {list(shape_of(input))}, and be the parameters'")
    return list(range(-len(sizes), 0))


def layer_norm(input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    return reduced("layer_norm", input, _last_dims(input, normalized_shape, weight, bias), False, 0, eps, weight, bias)


def rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    if eps is None:
        eps = 2.0 ** (-52 if DTYPE_NAMES[describe(input)[0]] == "float64" else -23)
    return reduced("rms_norm", input, _last_dims(input, normalized_shape, weight), False, 0, eps, weight)


def group_norm(input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    return reduced("group_norm", input, None, False, operator.index(num_groups), eps, weight, bias)


def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    shape, running = shape_of(input), [running_mean, running_var]
    missing = sum(x is None for x in running)
    if missing == 1 or (missing and not training):
        raise ValueError("batch_norm needs a running mean and a running variance, or in training neither")
    if training and math.prod(shape[:1] + shape[2:]) == 1:
        raise ShapeError(f"batch_norm needs more than one value for each channel in training, not shape {list(shape)}")
    result = reduced("batch_norm", input, None, False, 0, eps, weight, bias, *running * (not training))
    if training and not missing and 0 not in shape:
        if any(x.shape != shape[1:2] for x in running):
            raise ShapeError(f"batch_norm needs running statistics of shape {list(shape[1:2])}")
        wide, dims = widened(DETACH(input)), [0, *range(2, len(shape))]
        for old, name in zip(running, ("mean", "var"), strict=True):
            assigned(old, old * (1 - momentum) + reduced(name, wide, dims, False, 1) * momentum)
    return result


def widened(x: Any) -> Any:
    return as_type(x, "float32") if DTYPE_NAMES[describe(x)[0]] in ("float16", "bfloat16") else x


def _of_losses(losses: Any, reduction: str) -> Any:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"{reduction!r} is not a valid value for reduction")
    return losses if reduction == "none" else reduced(reduction, losses, None)


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    name = "mean_cross_entropy" if reduction == "mean" else "cross_entropy"
    losses = reduced(name, input, None, False, label_smoothing, target, ignore_index, weight)
    return losses if reduction == "mean" else _of_losses(losses, reduction)


def mse_loss(input: Any, target: Any, *, reduction: str = "mean") -> Any:
    return _of_losses((input - target) ** 2, reduction)


def reduce(
    x: Any, combine: Callable[[Any, Any], Any], identity: Any = None, dim: Any = None, keepdim: bool = False
) -> Any:
    return combined(x, combine, identity, lambda part, operands: _native.reduce_by(part, _dims(dim, keepdim), operands))


def combined(
    x: Any, combine: Callable[[Any, Any], Any], identity: Any, reduce_part: Callable[[int, list[Any]], Any]
) -> Any:
    """Traces a user's combiner, and gives its operands to `reduce_part` for each of the arrays."""
    is_tuple = isinstance(x, tuple | list)
    # Whatever reading the arrays sets off must not come between the combiner's operations.
    arrays = [CLONE(array) for array in (x if is_tuple else [x])]
    identities = identity if isinstance(identity, tuple | list) else [identity] * len(arrays)

    def attempt() -> Any:
        a, b = (tuple(map(_native.stand_in, arrays)) for _ in range(2))
        results = combine(a, b) if is_tuple else [combine(a[0], b[0])]
        if not (isinstance(results, tuple | list) and 0 < len(arrays) == len(results) == len(identities) <= 64):
            raise ValueError("reduce needs from 1 to 64 arrays, and for each a result of the combiner and an identity")
        listed = [*arrays, *a, *b, *results]
        parts = [reduce_part(part, [*listed, own]) for part, own in enumerate(identities)]
        return tuple(parts) if is_tuple else parts[0]

    try:
        return attempt()
    except TraceError:
        # A long function's kernel may have ended inside the combiner. The next one has room for it.
        return attempt()


REDUCTIONS: dict[str, Adapter] = {
    **{name: _accumulating(name) for name in ("sum", "prod", "mean")},
    **{f"nan{name}": _accumulating(name, without_nans) for name in ("sum", "mean")},
    **{name: _plain(name) for name in ("amax", "amin", "argmax", "argmin", "count_nonzero", "logsumexp")},
    **{name: _plain(name, lambda dim: dim) for name in ("any", "all")},
    **{name + suffix: _spread(name, bool(suffix)) for name in ("var", "std") for suffix in ("", "_mean")},
    **{name: _softmax(name) for name in ("softmax", "log_softmax")},
    **{form.__name__: form for form in (vector_norm, layer_norm, rms_norm, group_norm, batch_norm)},
    **{form.__name__: form for form in (cross_entropy, mse_loss, reduce)},
    "max": _extreme("max", MAXIMUM),
    "min": _extreme("min", MINIMUM),
    "aminmax": lambda input, *, dim=None, keepdim=False: Extremes(
        *(reduced(name, input, dim, keepdim) for name in ("amin", "amax"))
    ),
    "normalize": lambda input, p=2.0, dim=1, eps=1e-12: reduced("normalize", input, dim, False, p, eps),
}
