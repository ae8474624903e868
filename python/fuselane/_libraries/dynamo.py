"""What `torch.compile` traces in the place of fuselane's operations."""

from collections.abc import Callable
from typing import Any

import torch

from .._operations import ALL
from .torch_operators import FORMS
from .torch_spellings import counterpart

COUNTERPARTS = {name: found for name in (*ALL, *FORMS) if (found := counterpart(name))}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _outside_graph(fused: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return fused(*arguments, **keywords)


def compiled_call(name: str, fused: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    values = [
        part
        for value in (*arguments, *keywords.values())
        for part in (value if type(value) in (tuple, list) else [value])
    ]
    if name in COUNTERPARTS and (name == "arange" or any(isinstance(value, torch.Tensor) for value in values)):
        return COUNTERPARTS[name](*arguments, **keywords)
    return _outside_graph(fused, arguments, keywords)
