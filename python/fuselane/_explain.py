"""What a fused call does, for people to read."""

from collections import Counter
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


class ModelExplanation(NamedTuple):
    """`breaks` are the operations that are left to torch.

    `bytes_saved` is how much more the fused operations would read and write if each ran alone.
    """

    kernels: tuple[Kernel, ...]
    breaks: tuple[Break, ...]
    bytes_moved: int
    bytes_saved: int

    def __str__(self) -> str:
        lines = [f"kernels: {len(self.kernels)}, bytes moved: {self.bytes_moved}, bytes saved: {self.bytes_saved}"]
        kernels = Counter(f"kernel {kernel.name}, shape {kernel.shape}" for kernel in self.kernels)
        left = Counter(f"left to torch: {found}" for found in self.breaks)
        return "\n".join([*lines, *(f"{count:4} x {line}" for line, count in (*kernels.items(), *left.items()))])


class Events(list[tuple[str, Any]]):
    """What happens in explained calls. At the end of a `with` block, what their kernels overwrote is put back."""

    def of_kind(self, wanted: str) -> list[Any]:
        return [event for kind, event in self if kind == wanted]

    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(Kernel(*fields) for fields in self.of_kind("kernel"))

    def __enter__(self) -> "Events":
        return self

    def __exit__(self, *_: object) -> None:
        for array, before in reversed(self.of_kind("overwritten")):
            adapter_of(array).restore(array, before)


def explain(function: _native.Fused, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Explanation:
    with Events() as events:
        function._explain(events, arguments, keywords)
    breaks = tuple(events.of_kind("break"))
    retraces = "has a break" if breaks else events.of_kind("retraces")[0]
    return Explanation("\n".join(events.of_kind("graph")), events.kernels(), breaks, retraces)


def explain_model(model: Any, /, *inputs: Any, **keywords: Any) -> ModelExplanation:
    """Runs a model as `torch.compile(model, backend="fuselane")` would, and describes what happens.

    Results that require a gradient also get a backward pass, which changes no `grad`. What the kernels overwrite is
    put back.
    """
    from ._compile import explained

    return explained(model, inputs, keywords)
