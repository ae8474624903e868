"""`fuselane.pyg`, against PyTorch Geometric's own aggregations."""

import pytest
import torch
from torch.testing import assert_close
from zoo import import_pyg

pyg = import_pyg()


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "softmax"])
def test_a_layer_gives_the_same_with_either_aggregation(backend, name):
    from fuselane.pyg import Aggregation

    x = backend.put(torch.randn(30, 8, dtype=torch.float64)).requires_grad_()
    edges, outcomes = backend.put(torch.randint(25, (2, 200))), []
    for aggr in (Aggregation(name), name):
        torch.manual_seed(0)
        result = pyg.nn.SAGEConv(8, 4, aggr=aggr).to(x)(x, edges)
        outcomes.append([result, *torch.autograd.grad(result.square().sum(), x)])
    assert_close(*outcomes)


def test_offsets_and_a_learned_temperature():
    from fuselane.pyg import Aggregation

    x, ptr = torch.randn(2, 6, 3), torch.tensor([0, 2, 2, 6])
    ours, theirs = Aggregation("softmax", 2.0, learn=True), pyg.nn.aggr.SoftmaxAggregation(2.0, learn=True)
    results = ours(x, ptr=ptr), theirs(x, torch.tensor([0, 0, 2, 2, 2, 2]))
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y.sum(), module.t) for y, module in zip(results, (ours, theirs), strict=True)))
    with pytest.raises(ValueError, match="median"):
        Aggregation("median")
