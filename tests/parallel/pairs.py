"""A small model twice: alone, and split. A test runs one program on both, and compares."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import shoal
from tests.closeness import assert_tensors_equal

PLAN = {"blocks.*.up": shoal.Columns(), "blocks.*.down": shoal.Rows(), "blocks.*": shoal.Stage()}
AXES = ["dp=2", "fsdp=2", "tp=2", "pp=2"]
UNSTAGED = AXES[:3]


class Block(nn.Module):
    def __init__(self, between=None):
        super().__init__()
        self.up, self.between, self.down = nn.Linear(6, 8), between or nn.Tanh(), nn.Linear(8, 6)

    def forward(self, x):
        return x + self.down(self.between(self.up(x)))


class Net(nn.Module):
    def __init__(self, block=Block, blocks=2):
        super().__init__()
        self.first, self.last = nn.Linear(6, 6), nn.Linear(6, 5)
        self.blocks = nn.ModuleList(block() for _ in range(blocks))

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.last(x)


class Pair:
    def __init__(self, layout, build=Net, plan=PLAN, prepare=None, **options):
        self.mesh = shoal.init(layout, timeout=60)
        torch.manual_seed(0)
        self.alone = build().double()
        if prepare:
            prepare(self.alone)
        self.split = shoal.distribute(copy.deepcopy(self.alone), self.mesh, plan, **options)
        self.x, self.y = torch.randn(8, 6).double(), torch.randn(8, 5).double()

    def own(self, *tensors):
        return [t.chunk(self.mesh.data_size)[self.mesh.data_rank] for t in tensors]

    def both(self, program):
        """`program(model, x, y)` may return a dict of tensors, which then has to agree too."""
        expected = program(self.alone, self.x, self.y)
        actual = program(self.split, *self.own(self.x, self.y))
        if expected is not None:
            assert_tensors_equal(actual, expected)
        assert_tensors_equal(shoal.full_state_dict(self.split), self.alone.state_dict())


def backward(model, x, y, **options):
    return shoal.forward_backward(model, (x, y), F.mse_loss, **options)


def descend(model):
    torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1).step()
    model.zero_grad()


def train(model, x, y, steps=2, **options):
    for _ in range(steps):
        backward(model, x, y, **options)
        descend(model)


def adafactor_on_shards(model):
    """It keeps statistics of each rank's own shards, as checkpoints of version 2 have them."""
    shards = {nn.Parameter(p.detach().to_local()): p for p in model.parameters()}

    def take_gradients(*_):
        for shard, parameter in shards.items():
            shard.grad, parameter.grad = parameter.grad.to_local(), None

    optimizer = torch.optim.Adafactor(list(shards))
    optimizer.register_step_pre_hook(take_gradients)
    return optimizer
