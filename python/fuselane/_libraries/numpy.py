"""NumPy: what the engine needs from it."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _native
from .._vocabulary import attribute, method
from .numpy_spellings import FACTORIES, counterpart_in, dtype_of, scipy_vocabulary, vocabulary_of

__all__ = ["dtype_of"]

ARRAY_TYPES = (np.ndarray,)
CONSTANT_TYPES = (np.dtype, np.number, np.bool_)
VOCABULARY = {**vocabulary_of(np), "device": attribute(lambda array: "cpu")}
REDIRECTED: dict[int, Any] = {}
TRACED_FACTORIES = {
    id(getattr(np, name)): functools.partial(_native.call, method(adapter), getattr(np, name))
    for name, adapter in FACTORIES.items()
}
PURE_IDS = {
    *map(id, [*VOCABULARY, *np.sctypeDict.values(), np.ndarray, np.dtype, np.finfo, np.iinfo]),
    *TRACED_FACTORIES,
}
permute, expand, reshape = np.transpose, np.broadcast_to, np.ndarray.reshape
counterpart = functools.partial(counterpart_in, np)


def refresh() -> None:
    """Learns SciPy's names once the user has imported them."""
    special = sys.modules.get("scipy.special")
    if hasattr(special, "log_expit") and special and special.erf not in VOCABULARY:
        VOCABULARY.update(scipy_vocabulary(special))
        PURE_IDS.update(map(id, VOCABULARY))


def seed_source(gpu: None) -> Callable[[], Any]:
    return lambda: (np.array(np.random.randint(2**63 - 1, dtype=np.int64)), 0, 0)


def allocator(code: int, shape: tuple[int, ...], strides: tuple[int, ...], gpu: None) -> tuple[Any, tuple[()]]:
    """The engine allocates through NumPy's C interface, and needs only the dtype."""
    return dtype_of(code), ()


def copy(array: Any) -> Any:
    return array.copy("K")


def restore(array: Any, saved: Any) -> None:
    array[...] = saved
