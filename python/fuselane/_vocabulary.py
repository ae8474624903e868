"""The one table of elementwise operations, keyed by ATen's names, with their torch, NumPy and SciPy spellings."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ._native import Spelling

Adapter = Callable[..., Any]


class Entry(NamedTuple):
    """Lists of names. torch and `fuselane` also know the operation by its key, unless `torch` is None.

    `parameters` follow `input`, with torch's names and defaults. `symbol` is in `operator`.
    """

    parameters: str = ""
    numpy: str = ""
    torch: str | None = ""
    symbol: str = ""
    scipy: str = ""


OPERATIONS = {
    "add": Entry("other", "add", "", "add"),
    "sub": Entry("other", "subtract", "subtract", "sub"),
    "mul": Entry("other", "multiply", "multiply", "mul"),
    "div": Entry("other", "divide", "divide true_divide", "truediv"),
    "addcmul": Entry("tensor1 tensor2 value=1"),
    "addcdiv": Entry("tensor1 tensor2 value=1"),
    "fma": Entry("factor addend"),
    "floor_divide": Entry("other", "floor_divide", "", "floordiv"),
    "ceil_div": Entry("other"),
    "align_up": Entry("other"),
    "remainder": Entry("other", "remainder", "", "mod"),
    "fmod": Entry("other", "fmod"),
    "neg": Entry("", "negative", "negative", "neg"),
    "abs": Entry("", "absolute", "absolute", "abs"),
    "fabs": Entry("", "fabs", None),
    "pow": Entry("exponent", "power", "", "pow"),
    "square": Entry("", "square"),
    "reciprocal": Entry("", "reciprocal"),
    "clone": Entry("", "positive"),
    "eq": Entry("other", "equal", "", "eq"),
    "ne": Entry("other", "not_equal", "not_equal", "ne"),
    "lt": Entry("other", "less", "less", "lt"),
    "le": Entry("other", "less_equal", "less_equal", "le"),
    "gt": Entry("other", "greater", "greater", "gt"),
    "ge": Entry("other", "greater_equal", "greater_equal", "ge"),
    "isnan": Entry("", "isnan"),
    "isinf": Entry("", "isinf"),
    "isfinite": Entry("", "isfinite"),
    "isposinf": Entry("", "isposinf"),
    "isneginf": Entry("", "isneginf"),
    "isreal": Entry("", "isreal"),
    "signbit": Entry("", "signbit"),
    "logical_and": Entry("other", "logical_and"),
    "logical_or": Entry("other", "logical_or"),
    "logical_xor": Entry("other", "logical_xor"),
    "logical_not": Entry("", "logical_not"),
    "bitwise_and": Entry("other", "bitwise_and", "", "and_"),
    "bitwise_or": Entry("other", "bitwise_or", "", "or_"),
    "bitwise_xor": Entry("other", "bitwise_xor", "", "xor"),
    "bitwise_not": Entry("", "invert", "", "invert"),
    "bitwise_left_shift": Entry("other", "left_shift", "", "lshift"),
    "bitwise_right_shift": Entry("other", "right_shift", "", "rshift"),
    "where": Entry("input other", "where"),
    "maximum": Entry("other", "maximum"),
    "minimum": Entry("other", "minimum"),
    "fmax": Entry("other", "fmax"),
    "fmin": Entry("other", "fmin"),
    "clamp": Entry("min=None max=None", "", "clip"),
    "clamp_min": Entry("min"),
    "clamp_max": Entry("max"),
    "lerp": Entry("end weight"),
    "nan_to_num": Entry("nan=None posinf=None neginf=None"),
    "sign": Entry(),
    "sgn": Entry(),
    "sign_or_nan": Entry("", "sign", None),
    "copysign": Entry("other", "copysign"),
    "floor": Entry("", "floor"),
    "ceil": Entry("", "ceil"),
    "trunc": Entry("", "trunc fix", "fix"),
    "round": Entry(),
    "rint": Entry("", "rint", None),
    "frac": Entry(),
    "ldexp": Entry("other", "ldexp"),
    "hypot": Entry("other", "hypot"),
    "exp": Entry("", "exp"),
    "exp2": Entry("", "exp2", scipy="exp2"),
    "expm1": Entry("", "expm1", scipy="expm1"),
    "sqrt": Entry("", "sqrt"),
    "rsqrt": Entry(),
    "log": Entry("", "log"),
    "log2": Entry("", "log2"),
    "log10": Entry("", "log10"),
    "log1p": Entry("", "log1p", scipy="log1p"),
    "logaddexp": Entry("other", "logaddexp"),
    "xlogy": Entry("other", scipy="xlogy"),
    "logit": Entry(scipy="logit"),
    "sin": Entry("", "sin"),
    "cos": Entry("", "cos"),
    "tan": Entry("", "tan"),
    "asin": Entry("", "arcsin", "arcsin"),
    "acos": Entry("", "arccos", "arccos"),
    "atan": Entry("", "arctan", "arctan"),
    "atan2": Entry("other", "arctan2", "arctan2"),
    "sinh": Entry("", "sinh"),
    "cosh": Entry("", "cosh"),
    "tanh": Entry("", "tanh"),
    "deg2rad": Entry("", "deg2rad radians"),
    "rad2deg": Entry("", "rad2deg degrees"),
    "erf": Entry(scipy="erf"),
    "erfc": Entry(scipy="erfc"),
    "ndtr": Entry(scipy="ndtr"),
    "lgamma": Entry("", "", "gammaln", scipy="gammaln"),
    "relu": Entry(),
    "threshold": Entry("threshold value"),
    "sigmoid": Entry("", "", "expit", scipy="expit"),
    "silu": Entry(),
    "gelu": Entry(),
    "softplus": Entry("beta=1 threshold=20"),
    "mish": Entry(),
    "elu": Entry("alpha=1"),
    "leaky_relu": Entry("negative_slope=0.01"),
    "hardtanh": Entry("min_val=-1 max_val=1"),
    "hardswish": Entry(),
    "hardsigmoid": Entry(),
    "logsigmoid": Entry(scipy="log_expit"),
    "conj_physical": Entry("", "conjugate"),
    "angle": Entry("", "angle"),
    "complex": Entry("imag"),
    "polar": Entry("angle"),
}
FIRST_PARAMETERS = {"where": "condition", "complex": "real", "polar": "abs"}


def parameters_of(name: str) -> list[str]:
    return [FIRST_PARAMETERS.get(name, "input"), *OPERATIONS[name].parameters.split()]


def torch_style(name: str, adapter: Adapter | None = None, in_place: bool = False) -> Spelling:
    """An operation that takes its operands by torch's names too."""
    parts = [parameter.partition("=") for parameter in parameters_of(name)]
    texts = [text for _, _, text in parts if text]
    defaults = [None if text == "None" else float(text) if "." in text else int(text) for text in texts]
    return Spelling(name, adapter, parameters=[part[0] for part in parts], defaults=defaults, in_place=in_place)


def method(adapter: Adapter) -> Spelling:
    return Spelling(adapter=adapter)


def attribute(adapter: Adapter) -> Spelling:
    return Spelling(adapter=adapter, is_property=True)
