"""`Whole`, against the optimizer that it runs, on one process."""

import json

import pytest
import torch
from torch import optim

import shoal
from tests.closeness import assert_tensors_equal
from tests.parallel.pairs import AXES, Pair, adafactor_on_shards, backward
from tests.tiers import integration_except

KINDS = [optim.Adafactor, optim.Adagrad, optim.Muon]


def optimizer_for(model, kind, whole):
    matrices = [p for p in model.parameters() if p.dim() == 2 or kind is not optim.Muon]
    groups = [{"params": matrices[:2], "lr": 0.02}, {"params": matrices[2:]}]
    return shoal.optim.Whole(kind, groups, lr=0.01) if whole else kind(groups, lr=0.01)


def steps(model, optimizer, x, y):
    for _ in range(2):
        backward(model, x, y)
        optimizer.step()
        model.zero_grad()
        for group in optimizer.param_groups:
            group["lr"] *= 0.5


def across_layouts(layouts, kind, folder):
    """It starts from one process's checkpoint, and goes on through each layout in turn."""
    first = Pair(layouts[0])
    alone, x, y = first.alone, first.x, first.y
    reference = optimizer_for(alone, kind, False)
    steps(alone, reference, x, y)
    shoal.save(folder, model=alone, optimizer=reference)
    for layout in layouts:
        pair = Pair(layout)
        optimizer = optimizer_for(pair.split, kind, True)
        shoal.load(folder, model=pair.split, optimizer=optimizer)
        steps(pair.split, optimizer, *pair.own(x, y))
        steps(alone, reference, x, y)
        assert_tensors_equal(shoal.full_state_dict(pair.split), alone.state_dict())
        shoal.save(folder, model=pair.split, optimizer=optimizer)


@pytest.mark.parametrize("kind", integration_except(KINDS, optim.Adafactor))
def test_it_follows_one_process_and_resumes_on_any_layout(on, tmp_path, kind):
    on(2, across_layouts, [*AXES, "fsdp=2"], kind, tmp_path / "two")
    on(
        4,
        across_layouts,
        ["fsdp=2,tp=2", "tp=2,pp=2", "dp=2,fsdp=2"],
        kind,
        tmp_path / "four",
    )


def tensors_with_state():
    pair = Pair("fsdp=2")
    optimizer = shoal.optim.Whole(optim.Adam, pair.split.parameters())
    steps(pair.split, optimizer, pair.x, pair.y)
    named = pair.split.named_parameters()
    return {n: optimizer.state[p]["exp_avg"].shape for n, p in named if p in optimizer.state}


def test_each_tensors_state_is_whole_on_one_rank(on):
    first, second = on(2, tensors_with_state)
    assert first
    assert second
    assert not first.keys() & second.keys()
    assert first | second == {n: p.shape for n, p in Pair("dp=1").alone.named_parameters()}


def test_optimizer_that_joins_all_tensors_is_refused():
    with pytest.raises(shoal.ShoalError, match="each tensor by itself"):
        shoal.optim.Whole(optim.LBFGS, [torch.zeros(1)])


def state_of_parts(folder):
    unbroken, resumed, other = Pair("fsdp=2"), Pair("fsdp=2"), Pair("tp=2")
    optimizers = [adafactor_on_shards(pair.split) for pair in (unbroken, resumed, other)]
    data = unbroken.own(unbroken.x, unbroken.y)
    steps(unbroken.split, optimizers[0], *data)
    shoal.save(folder, model=unbroken.split, optimizer=optimizers[0])
    shoal.load(folder, model=resumed.split, optimizer=optimizers[1])
    steps(unbroken.split, optimizers[0], *data)
    steps(resumed.split, optimizers[1], *data)
    assert_tensors_equal(*(shoal.full_state_dict(pair.split) for pair in (resumed, unbroken)), 0)
    with pytest.raises(shoal.ShoalError, match="state for each rank's part"):
        shoal.load(folder, model=other.split, optimizer=optimizers[2])
    shoal.load(folder, model=other.split)


def test_without_it_state_of_parts_resumes_exactly_and_only_as_it_was_split(on, tmp_path):
    on(2, state_of_parts, tmp_path / "saved")
    assert json.loads((tmp_path / "saved" / "manifest.json").read_text())["version"] == 2
