"""Parameters of which each process of `torch.distributed` holds a part."""

import sys
from collections import defaultdict
from typing import Any

import torch


def is_distributed(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any, param: Any) -> Any:
    """The part that belongs with the parameter's own."""
    if tensor.placements != param.placements:
        tensor = tensor.redistribute(placements=param.placements)
    return tensor._local_tensor


def shardings(params: list[Any]) -> dict[tuple[Any, tuple[int, ...]], list[int]]:
    """For each mesh and its dimensions that parameters are split along, the places of those parameters."""
    found = defaultdict(list)
    if "torch.distributed.tensor" in sys.modules and not set(map(type, params)) <= {torch.Tensor, torch.nn.Parameter}:
        for place, param in enumerate(params):
            placements = param.placements if is_distributed(param) else ()
            if dims := tuple(dim for dim, placement in enumerate(placements) if not placement.is_replicate()):
                found[param.device_mesh, dims].append(place)
    return found


def add_across_processes(sums: torch.Tensor, found: dict[tuple[Any, tuple[int, ...]], list[int]]) -> None:
    """Makes each parameter's row of sums those over all its parts."""
    for (mesh, dims), places in found.items():
        rows = slice(None) if len(places) == len(sums) else places
        own = sums[rows].to(mesh.device_type)
        for dim in dims:
            torch.distributed.all_reduce(own, group=mesh.get_group(dim))
        sums[rows] = own.to(sums.device)
