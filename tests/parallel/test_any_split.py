"""Drawn models, plans, optimizers and layouts, each against one process."""

import copy
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import shoal
from shoal.distributed import Layout
from tests.closeness import assert_tensors_equal

LAYOUTS = [
    *(f"{axis}=2" for axis in ("dp", "fsdp", "ep", "tp", "pp")),
    *("fsdp=4", "dp=2,fsdp=2", "fsdp=2,ep=2", "fsdp=2,tp=2", "fsdp=2,pp=2"),
    *("dp=2,tp=2", "dp=2,pp=2", "ep=2,tp=2", "ep=2,pp=2", "tp=2,pp=2"),
]
OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "adamw": partial(optim.AdamW, lr=0.01, eps=1e-4, foreach=True),
    "rmsprop": partial(optim.RMSprop, lr=0.01, eps=1e-4),
    "whole": partial(shoal.optim.Whole, optim.Adagrad, lr=0.01, eps=1e-4),
}
TRAITS = ["norm", "scalar", "complex", "unused", "frozen", "experts", "checkpoint", "between"]


@dataclass(frozen=True)
class Case:
    layout: str
    hidden: int
    width: int
    blocks: list[set[str]]
    tied: bool
    splits_ends: bool
    optimizer: str
    samples: int
    micro_batch: int | None
    options: dict


CASES = st.builds(
    Case,
    layout=st.sampled_from(LAYOUTS),
    hidden=st.integers(3, 8),
    width=st.integers(2, 9),
    blocks=st.lists(st.sets(st.sampled_from(TRAITS)), min_size=4, max_size=5),
    tied=st.booleans(),
    splits_ends=st.booleans(),
    optimizer=st.sampled_from(list(OPTIMIZERS)),
    samples=st.integers(1, 7),
    micro_batch=st.sampled_from([None, 1, 2]),
    options=st.fixed_dictionaries(
        {
            "recompute": st.sampled_from([None, "blocks"]),
            "sharding_stage": st.sampled_from([2, 3]),
            "schedule": st.sampled_from(["1f1b", "interleaved"]),
        }
    ),
)


class Block(nn.Module):
    def __init__(self, hidden, width, traits):
        super().__init__()
        self.traits = traits
        self.norm = nn.LayerNorm(hidden) if "norm" in traits else nn.Identity()
        self.up, self.down = nn.Linear(hidden, width), nn.Linear(width, hidden)
        self.up.requires_grad_("frozen" not in traits)
        self.between = nn.PReLU() if "between" in traits else nn.Tanh()
        self.scale = nn.Parameter(torch.tensor(0.7)) if "scalar" in traits else 1
        self.unused = nn.Linear(2, 3) if "unused" in traits else None
        self.moe = shoal.MoE(hidden, 4, 4, gate="gshard") if "experts" in traits else None
        self.double()
        if "complex" in traits:
            self.phase = nn.Parameter(torch.randn(hidden, hidden, dtype=torch.complex128) / hidden)

    def _branch(self, x):
        return self.scale * self.down(self.between(self.up(self.norm(x))))

    def forward(self, x):
        again = partial(checkpoint, self._branch, use_reentrant=False)
        x = x + (again if "checkpoint" in self.traits else self._branch)(x)
        if "complex" in self.traits:
            x = (x.to(self.phase.dtype) @ self.phase.conj()).real + x
        return x if self.moe is None else x + self.moe(x)


class Drawn(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.embedding = nn.Embedding(7, case.hidden).double()
        self.blocks = nn.ModuleList(Block(case.hidden, case.width, each) for each in case.blocks)
        self.head = nn.Linear(case.hidden, 7).double()
        if case.tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def trained(model, case, batch, micro_batch):
    optimizer, found = OPTIMIZERS[case.optimizer](model.parameters()), {}
    for step in range(2):
        losses = shoal.forward_backward(
            model,
            batch,
            lambda logits, targets: F.cross_entropy(logits.flatten(0, 1), targets.flatten()),
            micro_batch=micro_batch,
            seed=0,
            step=step,
        )
        found |= {f"loss {step}": losses["loss"], f"norm {step}": shoal.clip_grad_norm_(model, 1)}
        optimizer.step()
        optimizer.zero_grad()
    return found | shoal.full_state_dict(model)


def compare(case):
    mesh = shoal.init(case.layout, timeout=60)
    torch.manual_seed(0)
    alone, batch = Drawn(case), list(torch.randint(7, (2, case.samples, 5)))
    plan = {
        "blocks.*.up": shoal.Columns(),
        "blocks.*.down": shoal.Rows(),
        "blocks.*": shoal.Stage(),
    }
    if case.splits_ends:
        plan["embedding"] = shoal.Rows(), shoal.Stage(0)
        plan["head"] = shoal.Columns(gather=True), shoal.Stage(-1)
    split = shoal.distribute(copy.deepcopy(alone), mesh, plan, **case.options)
    own = [tensor.tensor_split(mesh.data_size)[mesh.data_rank] for tensor in batch]
    expected = trained(alone, case, batch, None)
    assert_tensors_equal(trained(split, case, own, case.micro_batch), expected)


@pytest.mark.integration
@settings(max_examples=20)
@given(CASES)
def test_drawn_model_trains_as_on_one_process(on, case):
    on(Layout.parse(case.layout).size(), compare, case)
