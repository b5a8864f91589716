"""What FSDP2, DTensor and torch's pipeline schedules are asked to do."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

import shoal
from shoal.distributed import local, transport
from shoal.parallel.pipeline import pipeline_of
from tests.closeness import assert_tensors_equal
from tests.parallel.pairs import AXES, Block, Net, Pair, backward, descend, train
from tests.parallel.test_data_parallel import Model
from tests.parallel.test_splits import PLAN, TIED, Awkward, batch, loss_fn
from tests.tiers import integration

SCHEDULES = ["1f1b", "interleaved"]


def faces(layout):
    pair, inside = Pair(layout), set()
    for block in pair.split.blocks:
        block.up.register_forward_pre_hook(lambda layer, _: inside.add(type(layer.weight)))
    backward(pair.split, *pair.own(pair.x, pair.y))
    for parameter, same in zip(pair.split.parameters(), pair.alone.parameters(), strict=True):
        assert isinstance(parameter, DTensor)
        assert isinstance(parameter.grad, DTensor)
        assert torch.equal(shoal.whole(parameter), same)
    return inside, isinstance(pair.split.blocks[0], FSDPModule)


@pytest.mark.parametrize("layout", [*AXES, "ep=2"])
def test_parameters_are_dtensors_between_passes_and_plain_in_them(on, layout):
    assert on(2, faces, layout) == [({nn.Parameter}, layout == "fsdp=2")] * 2


def hooks_and_methods():
    model = shoal.distribute(Model(), shoal.init("fsdp=2,ep=2"), recompute="experts")
    loss_fn(model(batch()[0]), batch()[1]).backward()
    overwritten = [m for m in model.modules() if {"forward", "_call_impl"} & vars(m).keys()]
    units = {name: m for name, m in model.named_modules() if isinstance(m, FSDPModule)}
    states = [fully_shard.state(unit) for unit in units.values()]
    for unit, state in zip(units.values(), states, strict=True):
        assert state._pre_forward in unit._forward_pre_hooks.values()
        assert state._post_forward in unit._forward_hooks.values()
    theirs = {
        each.sharded_param for state in states for each in state._fsdp_param_group.fsdp_params
    }
    return overwritten, list(units), {model.moe.experts.up} < theirs <= set(model.parameters())


def test_fsdp2_keeps_its_hooks_and_holds_the_models_own_parameters(on):
    assert on(4, hooks_and_methods) == [([], ["", "moe.experts"], True)] * 4


class Routed(nn.Module):
    def __init__(self, note):
        super().__init__()
        self.mix, self.moe, self.note = nn.Linear(6, 6), shoal.MoE(6, 64, 4), note

    def forward(self, x):
        x = self.mix(x)
        self.note("w")
        x.register_hook(lambda _: self.note("w"))
        return self.moe(x)


def gathers_and_work():
    """D for the gather of a block's dense weights, E for its experts', and w for dense work."""
    events, gather = [], transport.all_gather
    model = Net(partial(Routed, events.append), 3)
    shoal.distribute(model, shoal.init("fsdp=2,ep=2"), check=False)

    def noting(tensor, group, out=None):
        events.append("" if out is None else "D" if group.size == 4 else "E")
        return gather(tensor, group, out)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transport.collectives, "all_gather", noting)
        loss = model(torch.ones(2, 6)).sum()
        events.append(" ")
        loss.backward()
    return "".join(events)


def test_experts_are_gathered_a_block_ahead_in_both_directions(on):
    assert on(4, gathers_and_work)[0] == "DEDEwDEww DEDEwDEww"


def summed_dtypes():
    seen, reduce = [], dist.all_reduce
    pair = Pair("tp=2")
    with pytest.MonkeyPatch.context() as patch, torch.autocast("cpu"):
        patch.setattr(transport.collectives, "channel_for", lambda *_: None)
        patch.setattr(dist, "all_reduce", lambda x, *rest: seen.append(x.dtype) or reduce(x, *rest))
        out = pair.split.float()(pair.x.float())
    torch.testing.assert_close(out.double(), pair.alone(pair.x), atol=0.03, rtol=0)
    return seen


def test_tp_hands_a_backend_its_sums_in_bf16(on):
    assert on(2, summed_dtypes)[0] == [torch.bfloat16] * 2


def shares(layout):
    model = shoal.distribute(Model(), shoal.init(layout))
    return [p.numel() // local(p).numel() for p in (model.moe.router.weight, model.moe.experts.up)]


@pytest.mark.parametrize(
    ("layout", "expected"),
    [("fsdp=2,ep=2", [4, 4]), ("dp=2,ep=2", [1, 2]), ("dp=2,fsdp=2", [2, 2])],
)
def test_weights_that_are_not_experts_are_sharded_over_fsdp_and_ep(on, layout, expected):
    assert on(4, shares, layout) == [expected] * 4


def traffic(layout, options, **step):
    """G for each gather, R for each reduction and F for each block's forward, in their order."""
    pair, events = Pair(layout, partial(Net, blocks=3), check=False, **options), []

    def noting(letter, call, tensor, *rest):
        if tensor.is_floating_point():
            events.append(letter)
        return call(tensor, *rest)

    for block in pair.split.blocks:
        block.register_forward_hook(lambda *_: events.append("F"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            transport.collectives, "all_gather", partial(noting, "G", transport.all_gather)
        )
        patch.setattr(
            transport.collectives, "reduce_scatter", partial(noting, "R", transport.reduce_scatter)
        )
        reduce = dist.all_reduce
        patch.setattr(dist, "all_reduce", lambda *a, **k: events.append("A") or reduce(*a, **k))
        pair.both(partial(train, steps=1, **step))
        return "".join(events).strip("G")


def test_stage_3_prefetches_both_ways_and_stage_2_gathers_once(on):
    assert on(2, traffic, "fsdp=2", {})[0] == "FGFFGGRGRRR"
    assert on(2, traffic, "fsdp=2", {"sharding_stage": 2})[0] == "FGFFRRRR"


def test_hybrid_sharding_crosses_replicas_once_in_a_step(on):
    events = on(4, partial(traffic, micro_batch=1), "dp=2,fsdp=2", {})[0]
    assert (events.count("R"), events.count("A")) == (8, 4)


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(6, 8), nn.LayerNorm(6), nn.Linear(8, 6)

    def forward(self, x):
        self.seen = self.up.weight.dtype, self.norm.weight.dtype
        return x + self.down(self.up(self.norm(x.float())).tanh())


def in_half(layout, **options):
    mesh = shoal.init(layout)
    torch.manual_seed(0)
    model, x = shoal.distribute(Net(Wide), mesh, **options), torch.randn(8, 6)
    x = x.chunk(mesh.data_size)[mesh.data_rank]
    backward(model, x, x[:, :5], micro_batch=4, autocast=partial(torch.autocast, "cpu"))
    return model.blocks[0].seen, {n: shoal.whole(p.grad) for n, p in model.named_parameters()}


def test_matrices_are_gathered_in_half_precision_with_the_gradients_of_autocast(on):
    seen, gradients = on(2, partial(in_half, gather_dtype=torch.bfloat16), "fsdp=2")[0]
    assert seen == (torch.bfloat16, torch.float32)
    assert_tensors_equal(gradients, in_half("dp=1")[1], 1e-6)


def scheduled(layout, schedule, options):
    def awkward(model, *_, micro_batch):
        own = pair.own(*batch(ignored=0.2)) if model is pair.split else batch(ignored=0.2)
        for _ in range(2):  # The second adds to the gradient of the first.
            shoal.forward_backward(model, own, loss_fn, micro_batch=micro_batch)
        descend(model)

    pair = Pair(layout, partial(Net, blocks=4), schedule=schedule, **options)
    for micro_batch in (1, 3, 8):
        pair.both(partial(train, micro_batch=micro_batch))
    pair = Pair(layout, Awkward, PLAN | TIED, schedule=schedule, **options)
    pair.both(partial(awkward, micro_batch=8))
    for model in (pair.alone, pair.split):
        model.eval()
    pair.both(partial(awkward, micro_batch=2))
    return {type(each).__name__ for each, _ in pipeline_of(pair.split).schedules.values()}


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("pp=2", {}),
        integration("dp=2,pp=2", {"recompute": "blocks"}),
        integration("tp=2,pp=2", {}),
        ("fsdp=2,pp=2", {}),
        integration("fsdp=2,pp=2", {"sharding_stage": 2, "recompute": "blocks"}),
    ],
)
@pytest.mark.parametrize(
    ("schedule", "name"),
    [
        ("1f1b", "Schedule1F1B"),
        ("interleaved", "ScheduleInterleaved1F1B"),
    ],
)
def test_each_schedule_follows_one_process(on, layout, options, schedule, name):
    assert name in on(layout, scheduled, layout, schedule, options)[0]


def messages_of_a_later_step():
    """h for the wait for a header, and F for a forward pass."""
    pair, events = Pair("pp=2", partial(Net, blocks=4), schedule="interleaved"), []
    pair.both(partial(train, micro_batch=2))
    for block in pair.split.blocks:
        block.register_forward_hook(lambda *_: events.append("F"))
    with pytest.MonkeyPatch.context() as patch:
        receive = dist.recv
        patch.setattr(dist, "recv", lambda *given: events.append("h") or receive(*given))
        pair.both(partial(train, steps=1, micro_batch=2))
    for micro_batch in (1, 4):  # Smaller activations, and then larger ones.
        pair.both(partial(train, micro_batch=micro_batch))
    return "".join(events[:16])


def test_stage_waits_for_a_header_only_when_it_needs_that_activation(on):
    assert on(2, messages_of_a_later_step)[1] == "hF" * 8


class Rounding(Block):
    def forward(self, x):
        return (super().forward(x) * 3).round().to(torch.int16)


class Unrounding(Block):
    def forward(self, x):
        return super().forward(x.double())


def unpickled(schedule):
    kinds = iter([Block, Rounding, Unrounding, Block])
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_object_to_tensor", "_tensor_to_object"):
            patch.setattr(dist.distributed_c10d, name, lambda *_: pytest.fail("it was pickled"))
        pair = Pair("pp=2", partial(Net, lambda: next(kinds)(), 4), schedule=schedule)
        pair.split.last.register_forward_pre_hook(lambda _, x: x[0].double())
        losses = backward(pair.alone, pair.x, pair.y), backward(pair.split, pair.x, pair.y)
    assert float(losses[1]["loss"]) == pytest.approx(float(losses[0]["loss"]), rel=1e-10)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_stages_pickle_nothing_and_pass_on_integers(on, schedule):
    on(2, unpickled, schedule)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"schedule": "interleave"}, "did you mean interleaved"),
        ({"sharding_stage": 1}, "use 2 or 3"),
        ({"gather_dtype": torch.int8}, "not a half precision"),
    ],
)
def test_unknown_option_is_refused(options, phrase):
    with pytest.raises(shoal.ShoalError, match=phrase):
        shoal.distribute(Net(), shoal.init(), **options)
