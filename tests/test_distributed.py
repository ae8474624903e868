"""The optimizers and the compile back end in two processes over gloo on loopback, against one process."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from fuselane import optim
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close


def train(model, kind, rows):
    optimizer = kind(model.parameters(), lr=0.1, max_grad_norm=0.1)
    for step in range(4):
        x = torch.randn(8, 5, generator=torch.Generator().manual_seed(step), dtype=torch.float64)
        optimizer.zero_grad()
        model(x[rows]).square().mean().backward()
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    return [param.full_tensor() if hasattr(param, "full_tensor") else param for param in model.parameters()]


def compiled(model):
    return torch.compile(DistributedDataParallel(model), backend="fuselane")


def work(rank, store):
    from torch.distributed.fsdp import fully_shard

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    # The second process holds nothing of the last layer.
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1)).double()
    for kind in (optim.Adagrad, optim.AdamW, optim.Lamb):
        expected = train(copy.deepcopy(model), kind, slice(None))
        for parallel in (DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh), compiled):
            assert_close(train(parallel(copy.deepcopy(model)), kind, slice(rank, None, 2)), expected)
    dist.barrier()
    # A compiled model keeps gloo's threads alive, which can abort the process while the interpreter shuts down.
    os._exit(0)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch cannot shard on a CPU")
def test_replicated_and_sharded_parameters(tmp_path):
    torch.multiprocessing.spawn(work, (tmp_path / "store",), nprocs=2)
