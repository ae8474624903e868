"""What a fused call does, for people to read."""

from typing import Any, NamedTuple

from . import _native
from ._libraries import adapter_of


class Kernel(NamedTuple):
    """One pass over memory. `code` is its x86 assembly or PTX, and `ir` the form that these are made from.

    `reasons` names each value that it stores for a later kernel, and says why the two are not one.
    """

    name: str
    backend: str
    shape: tuple[int, ...]
    bytes_read: int
    bytes_written: int
    schedule: str
    ir: str
    code: str
    reasons: tuple[str, ...] = ()

    def __str__(self) -> str:
        reasons = "".join(f"{reason}\n" for reason in self.reasons)
        return (
            f"kernel {self.name} on {self.backend}, shape {self.shape}: reads {self.bytes_read} bytes, "
            f"writes {self.bytes_written}\n{reasons}schedule: {self.schedule}\n{self.code}"
        )


class Break(NamedTuple):
    """An operation that the caller's library runs, and the user's line that asks for it."""

    operation: str
    reason: str | None
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.operation} ({self.file}:{self.line})" + (f": {self.reason}" if self.reason else "")

    def refusal(self) -> str:
        return (
            f"cannot fuse {self}.\n"
            "Do it outside the fused function, or drop strict=True to let the array library run it."
        )


class Explanation(NamedTuple):
    """`graph` has a section for each stretch between breaks.

    `retraces` says why the function is traced on every call, and is None if guards let later calls skip that.
    """

    graph: str
    kernels: tuple[Kernel, ...]
    breaks: tuple[Break, ...]
    retraces: str | None

    @property
    def bytes_moved(self) -> int:
        """The bytes that the kernels read and write."""
        return sum(kernel.bytes_read + kernel.bytes_written for kernel in self.kernels)

    def __str__(self) -> str:
        lines = [f"kernels: {len(self.kernels)}, breaks: {len(self.breaks)}, bytes moved: {self.bytes_moved}"]
        lines += [f"break: {found}" for found in self.breaks]
        lines += [f"traced on every call, because the function {self.retraces}"] if self.retraces else []
        return "\n".join([*lines, "", self.graph, *map(str, self.kernels)])


def explain(function: _native.Fused, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Explanation:
    events: list[tuple[str, Any]] = []

    def of_kind(wanted: str) -> list[Any]:
        return [event for kind, event in events if kind == wanted]

    try:
        function._explain(events, arguments, keywords)
    finally:
        for array, before in reversed(of_kind("overwritten")):
            adapter_of(array).restore(array, before)
    breaks = tuple(of_kind("break"))
    return Explanation(
        graph="\n".join(of_kind("graph")),
        kernels=tuple(Kernel(*fields) for fields in of_kind("kernel")),
        breaks=breaks,
        retraces="has a break" if breaks else of_kind("retraces")[0],
    )
