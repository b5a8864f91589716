import itertools

import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard

import shoal

PLACEMENTS = [
    {},
    {"tp": Shard(1)},
    {"dp": Shard(0), "tp": Shard(-1)},
    {"dp": Partial(), "tp": Shard(0)},
]


def every_move():
    square, line = shoal.init("dp=2,tp=2"), shoal.init("tp=4")
    value = torch.arange(15.0, dtype=torch.float64).view(3, 5)
    for before, after, target in itertools.product(PLACEMENTS, PLACEMENTS, (square, line)):
        first = shoal.shard((value + square.rank).requires_grad_(), square, **before)
        moved = shoal.reshard(first, target, **after)
        assert moved.device_mesh.shape == ((2, 2) if target is square else (4,))
        assert moved.placements[-1] == {Shard(-1): Shard(1)}.get(
            p := after.get("tp", Replicate()), p
        )
        assert torch.equal(moved.full_tensor(), value)
        moved.full_tensor().square().sum().backward()
        assert torch.equal(first.grad.full_tensor(), 2 * value), (before, after)
    with pytest.raises(shoal.ShoalError, match="2 dimension"):
        shoal.shard(value, line, tp=Shard(2))
    return shoal.shard(value, line, tp=Shard(1)).to_local().shape


def test_values_and_gradients_survive_any_change_of_placement_or_mesh(on):
    assert on(4, every_move) == [(3, 2), (3, 2), (3, 1), (3, 0)]
