"""Times gathers and scatters beside their peers, in one shot and with prebuilt `Segments`. Times are in microseconds.

python benchmarks/scatter.py cpu
python benchmarks/scatter.py cuda
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from run import Bench, bound, check, header, options, parts, with_backward

# isort: split
import fuselane as fl
import jax
import torch
from timing import compare, to_numpy

Function = Callable[..., Any]


@dataclass
class Scatter:
    """Each form takes the arrays and then the index. `prebuilt` takes `Segments` in its place."""

    plain: Function
    prebuilt: Function
    in_jax: Function
    # Gives the matrix's columns and values, and the array that it multiplies.
    as_product: Function | None = None
    # What fuselane runs in one shot, if not `plain`.
    one_shot: Function | None = None


def forms(rows: int) -> dict[str, Scatter]:
    def add_rows(src: Any, i: Any) -> Any:
        return src.new_zeros(rows, *src.shape[1:]).index_add_(0, i, src)

    def max_rows(src: Any, i: Any) -> Any:
        wide = i[:, None].expand_as(src)
        return src.new_zeros(rows, src.shape[1]).scatter_reduce_(0, wide, src, "amax", include_self=False)

    def max_arg(src: Any, i: Any) -> Any:
        out, count = max_rows(src, i), len(src)
        at = torch.where(src == out[i], torch.arange(count, device=src.device)[:, None], count)
        return out, torch.full_like(out, count, dtype=torch.long).scatter_reduce_(
            0, i[:, None].expand_as(src), at, "amin"
        )

    def softmax_rows(src: Any, i: Any) -> Any:
        e = (src - max_rows(src, i)[i]).exp()
        return e / add_rows(e, i)[i]

    def jax_max_arg(src: Any, i: Any) -> Any:
        out = jax.ops.segment_max(src, i, rows)
        return out, jax.ops.segment_min(
            jax.numpy.where(src == out[i], jax.numpy.arange(len(src))[:, None], len(src)), i, rows
        )

    def jax_softmax(src: Any, i: Any) -> Any:
        e = jax.numpy.exp(src - jax.ops.segment_max(src, i, rows)[i])
        return e / jax.ops.segment_sum(e, i, rows)[i]

    return {
        "sum": Scatter(
            add_rows,
            lambda src, edges: edges.sum(src),
            lambda src, i: jax.ops.segment_sum(src, i, rows),
            lambda src: (torch.arange(len(src), device=src.device), src.new_ones(len(src)), src),
        ),
        "max": Scatter(max_rows, lambda src, edges: edges.max(src), lambda src, i: jax.ops.segment_max(src, i, rows)),
        "max+arg": Scatter(
            max_arg,
            lambda src, edges: (edges.max(src), edges.argmax(src)),
            jax_max_arg,
            one_shot=lambda src, i: fl.torch_scatter.scatter_max(src, i, 0, dim_size=rows),
        ),
        "softmax": Scatter(softmax_rows, lambda src, edges: edges.softmax(src), jax_softmax),
        "message": Scatter(
            lambda x, w, j, i: add_rows(x[j] * w[:, None], i),
            lambda x, w, j, edges: edges.sum(x[j] * w[:, None]),
            lambda x, w, j, i: jax.ops.segment_sum(x[j] * w[:, None], i, rows),
            lambda x, w, j: (j, w, x),
        ),
    }


@dataclass
class Workload:
    name: str
    form: str
    edges: int
    rows: int
    width: int
    spread: str = "uniform"
    dtype: torch.dtype = torch.float32
    is_trained: bool = False

    def make(self, device: str) -> tuple[torch.Tensor, ...]:
        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, device=device, dtype=self.dtype).squeeze(-1).requires_grad_(self.is_trained)

        index = torch.randint(self.rows, (self.edges,), device=device)
        if self.spread == "skewed":
            index = (torch.rand(self.edges, device=device) ** 4 * self.rows).long().clamp_(max=self.rows - 1)
        index = index.sort().values if self.spread == "sorted" else index
        if self.form == "message":
            return normal(self.rows, self.width), normal(self.edges), torch.randint_like(index, self.rows), index
        return normal(self.edges, self.width), index


def workloads(device: str) -> list[Workload]:
    edges = 1 << (21 if device == "cuda" else 19)
    sizes = edges, edges // 16
    return [
        *(Workload(f"sum 64 {spread}", "sum", *sizes, 64, spread) for spread in ("uniform", "sorted", "skewed")),
        Workload("sum 64 bf16", "sum", *sizes, 64, dtype=torch.bfloat16),
        Workload("sum 1 skewed", "sum", edges * 8, edges // 16, 1, "skewed"),
        *(
            Workload(f"{form} {width}", form, *sizes, width)
            for form, width in (("max", 64), ("max+arg", 64), ("softmax", 8), ("message", 64))
        ),
        *(Workload(f"sum {width}", "sum", *sizes, width) for width in (1, 3, 16, 100)),
        Workload("sum 1024", "sum", edges // 16, edges // 256, 1024),
        *(
            Workload(f"{form} {width}, 1k edges", form, 1000, 100, width)
            for form, width in (("sum", 64), ("softmax", 8), ("message", 64))
        ),
        *(
            Workload(f"train {form} {width}", form, *sizes, width, is_trained=True)
            for form, width in (("sum", 64), ("softmax", 8), ("message", 64))
        ),
    ]


def sparse_product(form: Scatter, arrays: list[torch.Tensor], index: torch.Tensor, rows: int) -> Callable[[], Any]:
    assert form.as_product
    columns, values, dense = form.as_product(*arrays)
    index, order = index.sort(stable=True)
    offsets = torch.searchsorted(index, torch.arange(rows + 1, device=index.device))
    matrix = torch.sparse_csr_tensor(offsets.int(), columns[order].int(), values[order], (rows, len(dense)))
    return lambda: matrix @ dense


def measure(workload: Workload, bench: Bench) -> None:
    device, has_compilers = bench.device, bench.has_compilers
    form, tensors = forms(workload.rows)[workload.form], workload.make(device)
    *arrays, index = tensors
    seeds = [torch.randn_like(form.plain(*tensors))] if workload.is_trained else []
    plain = with_backward(form.plain, seeds)
    exact = plain(*(x.double() if x.is_floating_point() else x for x in tensors))
    ours = {
        "one shot": bound(with_backward(fl.fuse(form.one_shot or form.plain, strict=True), seeds), tensors),
        "prebuilt": bound(
            with_backward(fl.fuse(form.prebuilt, strict=True), seeds), (*arrays, fl.Segments(index, workload.rows))
        ),
    }
    for call in ours.values():
        check(call(), exact, workload.dtype, typical=torch.max)
    peers = {"torch": bound(plain, tensors)}
    if has_compilers:
        torch.compiler.reset()
        peers["torch.compile"] = bound(with_backward(torch.compile(form.plain, dynamic=False), seeds), tensors)
    if has_compilers and not seeds:
        peers["jax"] = bound(
            jax.jit(form.in_jax), [jax.device_put(to_numpy(x), jax.devices(device)[0]) for x in tensors]
        )
    # On the CPU, torch has no sparse product of half floats.
    has_product = form.as_product and not seeds and (device == "cuda" or workload.dtype == torch.float32)
    prebuilt_peers = {"sparse CSR": sparse_product(form, arrays, index, workload.rows)} if has_product else {}
    times = compare({**ours, **peers, **prebuilt_peers}, rounds=5, drops_slow=True)
    written = sum(part.nbytes for part in parts(plain(*tensors)))
    floor = bench.floor(sum(x.nbytes for x in [*tensors, *seeds]), written)
    for kind, rivals, gain in (("prebuilt", [*peers, *prebuilt_peers], 2), ("one shot", peers, 1)):
        bench.report(
            workload.name, kind, {"ours": times[kind], **{peer: times[peer] for peer in rivals}}, floor, gain=gain
        )


def main() -> None:
    device, is_wanted, has_compilers = options(__doc__)
    warnings.filterwarnings("ignore", "Sparse")
    bench = Bench(device, has_compilers)
    header("index")
    for workload in workloads(device):
        if is_wanted(workload.name):
            measure(workload, bench)


if __name__ == "__main__":
    main()
