"""A seeded slice of the fuzzer, and the programs with which it has found faults."""

import fuselane as fl
import fuzz
import pytest
import torch


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_random_programs(device, first):
    for seed in range(first, first + (100 if device == "cpu" else 25)):
        fuzz.check(seed, device)


def test_a_sum_by_index_of_a_strided_vector(backend):
    def function(x, index):
        return x.new_zeros(2).index_add(0, index, x)

    assert backend.run(function, torch.arange(8.0)[::2], torch.tensor([0, 1, 1, 0])).tolist() == [6, 6]


def test_a_scatter_into_an_argument_beside_a_kernel_of_lower_rank(backend):
    @fl.fuse(strict=True)
    def function(total, x, index, gain):
        total.index_add_(1, index, x)
        return total.sum() * gain

    given = torch.zeros(2, 2, 2), torch.ones(2, 3, 2), torch.tensor([0, 1, 1]), torch.ones(3)
    assert function(*map(backend.put, given)).tolist() == [12] * 3
