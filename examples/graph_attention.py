"""Trains a graph attention network on a graph with skewed degrees, in PyTorch Geometric and with fused messages.

python examples/graph_attention.py [cpu|cuda]
"""

import sys
import time
from typing import Any

import fuselane as fl
import torch
import torch.nn.functional as F
from torch_geometric.nn import GATConv

FEATURES, HEADS, CHANNELS, CLASSES, EPOCHS = 64, 4, 16, 16, 10


@fl.fuse(strict=True)
def attend(x: Any, sent: Any, received: Any, sources: fl.Segments, targets: fl.Segments) -> Any:
    weights = targets.softmax(F.leaky_relu(sources.gather(sent) + targets.gather(received), 0.2))
    return targets.sum(sources.gather(x) * weights[:, :, None])


class FusedAttention(GATConv):
    """The same parameters and result, with the messages in fused kernels."""

    def forward(self, x: Any, edges: tuple[fl.Segments, fl.Segments]) -> Any:
        x = self.lin(x).view(len(x), self.heads, -1)
        return attend(x, (x * self.att_src).sum(-1), (x * self.att_dst).sum(-1), *edges).flatten(1) + self.bias


def peak_bytes(step: Any, device: str) -> int:
    """The most that one step holds at once."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = sorted(
        (event.start_ns(), event.nbytes()) for event in events if event.device_type().name.lower() == device
    )
    return int(torch.tensor([size for _, size in changes]).cumsum(0).max())


def train(layer: type, x: Any, edges: Any, labels: Any) -> tuple[float, int, float, list[Any]]:
    """The seconds of an epoch, the peak memory, the last loss and the weights."""
    torch.manual_seed(1)
    sizes = (FEATURES, CHANNELS, HEADS), (HEADS * CHANNELS, CLASSES, 1)
    first, second = layers = torch.nn.ModuleList(layer(*own, add_self_loops=False) for own in sizes).to(x.device)
    optimizer = torch.optim.Adam(layers.parameters(), lr=0.01)

    def epoch() -> float:
        optimizer.zero_grad()
        loss = F.cross_entropy(second(F.elu(first(x, edges)), edges), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    epoch()
    start = time.perf_counter()
    losses = [epoch() for _ in range(EPOCHS)]
    seconds = (time.perf_counter() - start) / EPOCHS
    return seconds, peak_bytes(epoch, x.device.type), losses[-1], list(layers.parameters())


def main(device: str = "cpu") -> None:
    torch.manual_seed(0)
    nodes = 200_000 if device == "cuda" else 20_000
    edges = (torch.rand(2, 16 * nodes, device=device) ** torch.tensor([[2], [4]], device=device) * nodes).long()
    x = torch.randn(nodes, FEATURES, device=device)
    labels = x.new_zeros(nodes, CLASSES).index_add_(0, edges[1], x[edges[0], :CLASSES]).argmax(1)
    grouped = tuple(fl.Segments(ends, nodes) for ends in edges)
    print(f"{nodes} nodes and {edges.shape[1]} edges, of which {edges[1].bincount().max()} lead to one node")
    for name, layer, graph in (("PyTorch Geometric", GATConv, edges), ("fuselane", FusedAttention, grouped)):
        (*_, weights), (seconds, peak, loss, again) = (train(layer, x, graph, labels) for _ in range(2))
        repeats = "identical" if all(map(torch.equal, weights, again)) else "different"
        print(f"{name}: {seconds * 1e3:.1f} ms an epoch, {peak / 2**20:.0f} MiB at most, loss {loss:.4f}")
        print(f"  two runs gave {repeats} weights")


if __name__ == "__main__":
    main(*sys.argv[1:])
