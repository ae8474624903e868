"""Reports on the process: its back ends, and the work done so far."""

from typing import NamedTuple

from . import _native


class Stats(NamedTuple):
    """Counts since the process started."""

    traces: int
    compiles: int
    launches: int


class Backend(NamedTuple):
    """A back end. `detail` is a GPU's product name, or the reason that the back end is missing."""

    name: str
    available: bool
    detail: str


class Info(NamedTuple):
    """`cpu` names the back end that runs on host arrays, with `threads` threads."""

    version: str
    cpu: str
    threads: int
    backends: tuple[Backend, ...]

    def __str__(self) -> str:
        lines = [f"fuselane {self.version}"]
        for name, available, detail in self.backends:
            state = f"in use, {self.threads} threads" if name == self.cpu else "available" if available else "missing"
            lines.append(f"  {name:9} {state}{': ' if detail else ''}{detail}")
        return "\n".join(lines)


def stats() -> Stats:
    """How often user functions have been traced, and kernels compiled and launched."""
    return Stats(*_native.stats())


def info() -> Info:
    """The back ends found, and why any other is missing."""
    cpu, threads, backends = _native.backends()
    return Info(_native.VERSION, cpu, threads, tuple(Backend(*backend) for backend in backends))
