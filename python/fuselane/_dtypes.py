"""The engine's element types, and their codes."""

import sys
from typing import Any

from ._errors import Unfusable

# In the engine's order.
DTYPE_NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"),
)
CODES = {name: code for code, name in enumerate(DTYPE_NAMES)}
FIRST_FLOAT, FIRST_COMPLEX = CODES["float16"], CODES["complex32"]


def code_of(dtype: Any) -> int:
    """The code of a torch or NumPy type, or of its name."""
    name = str(dtype).removeprefix("torch.")
    if name not in CODES and (numpy := sys.modules.get("numpy")) and name == str(dtype):
        name = str(numpy.dtype(dtype))
    if name not in CODES:
        raise Unfusable(f"{name} is not a type that fuselane has")
    return CODES[name]
