"""A model on a mesh against the same model in one process, with plain autograd."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import shoal
from shoal.distributed import agreement, collectives, local
from shoal.distributed.transport import collectives as _transport
from shoal.distributed.transport import functional
from shoal.parallel import data_parallel, placements
from tests.closeness import assert_tensors_equal

LAYOUTS = ["dp=2", "ep=2", "dp=2,ep=2", "ep=4", "fsdp=2,ep=2"]


class Model(nn.Module):
    def __init__(self, seed=0, **options):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(11, 6)
        self.moe = shoal.MoE(6, 10, 4, z_loss=0.01, shared_experts=1, **options)
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.unused = nn.Linear(6, 6)
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.double()

    def forward(self, tokens):
        return self.head(self.frozen(self.moe(self.embedding(tokens))))


def batch(samples=8, ignored=0.0):
    generator = torch.Generator().manual_seed(1)
    tokens, targets = torch.randint(11, (2, samples, 9), generator=generator)
    return tokens, targets.masked_fill(torch.rand(samples, 9, generator=generator) < ignored, -100)


def loss_fn(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def backward(model, tokens, targets, scale=1.0):
    loss = loss_fn(model(tokens), targets)
    ((loss + shoal.aux_loss(model)) * scale).backward()
    return loss


def gradients(model):
    where = placements(model)
    named = model.named_parameters()
    return {name: None if p.grad is None else where[p].gathered(local(p.grad)) for name, p in named}


def own(tensors, mesh):
    return [tensor.chunk(mesh.data_size)[mesh.data_rank] for tensor in tensors]


def hand_written_step(layout, passes):
    mesh, alone = shoal.init(layout), Model()
    model = shoal.distribute(Model(seed=mesh.rank), mesh)
    backward(alone, *batch())
    for done, part in enumerate(zip(*(t.chunk(passes) for t in own(batch(), mesh)), strict=True)):
        with shoal.no_sync(model) if done + 1 < passes else contextlib.nullcontext():
            backward(model, *part, scale=1 / passes)
    assert_tensors_equal(gradients(model), gradients(alone))
    expected = nn.utils.clip_grad_norm_(alone.parameters(), 0.1)
    assert expected > 0.1
    assert shoal.clip_grad_norm_(model, 0.1) == pytest.approx(float(expected), rel=1e-10)
    assert_tensors_equal(gradients(model), gradients(alone))
    for each in (model, alone):
        torch.optim.AdamW(each.parameters(), foreach=True).step()
    assert_tensors_equal(shoal.full_state_dict(model), alone.state_dict())
    assert model.head.weight is model.embedding.weight


@pytest.mark.parametrize("passes", [1, 2], ids=["at once", "accumulated"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_raw_gradients_norm_and_update_equal_one_process(on, layout, passes):
    on(layout, hand_written_step, layout, passes)


def uneven_step(layout, sizes, favourite):
    mesh, alone = shoal.init(layout), Model(gate="sigmoid", top_k=1)
    if favourite is not None:
        alone.moe.router.bias[favourite] = 10
    model = shoal.distribute(copy.deepcopy(alone), mesh)
    tokens, targets = batch(sum(sizes), ignored=0.5)
    expected = backward(alone, tokens, targets)
    mine = [tensor.split(sizes)[mesh.data_rank] for tensor in (tokens, targets)]
    losses = shoal.forward_backward(model, mine, loss_fn, micro_batch=2)
    assert float(losses["loss"]) == pytest.approx(expected.item(), rel=1e-10)
    assert_tensors_equal(gradients(model), gradients(alone))
    return shoal.expert_load(model)["moe"].tokens_per_expert


@pytest.mark.parametrize("layout", ["dp=2,ep=2", "ep=4", "fsdp=2,ep=2", "dp=2,fsdp=2"])
def test_rank_without_samples_finishes_and_every_token_weighs_the_same(on, layout):
    on(layout, uneven_step, layout, [5, 0, 1, 3], None)


def test_rank_whose_experts_get_no_tokens_finishes_backward(on):
    assert on(4, uneven_step, "ep=4", [2, 2, 2, 2], 1) == [[0, 72, 0, 0]] * 4


def noisy_gradients(layout, gate, micro_batch):
    mesh = shoal.init(layout)
    model = shoal.distribute(Model(gate=gate), mesh)
    mine = own(batch(ignored=0.3), mesh)
    shoal.forward_backward(model, mine, loss_fn, micro_batch=micro_batch, seed=3, step=7)
    return gradients(model), shoal.expert_load(model)


@pytest.mark.parametrize("gate", ["naive", "switch", "gshard", "sigmoid"])
@pytest.mark.parametrize("layout", ["dp=1", *LAYOUTS])
def test_every_gate_gives_the_one_process_gradients_and_load(on, layout, gate):
    expected, load = noisy_gradients("dp=1", gate, None)
    for actual, their_load in on(layout, noisy_gradients, layout, gate, 3):
        assert_tensors_equal(actual, expected)
        assert their_load == load


def used_on_one_rank():
    mesh = shoal.init("dp=2")
    model = shoal.distribute(nn.ModuleList([nn.Linear(1, 1), nn.Linear(1, 1)]), mesh)
    model[mesh.rank](torch.full((1,), 4.0 + 2 * mesh.rank)).backward()
    return [float(layer.weight.grad) for layer in model]


def test_parameter_that_one_rank_uses_gets_the_mean_gradient_on_all(on):
    assert on(2, used_on_one_rank) == [[2.0, 3.0]] * 2


def order_of_events():
    events = []

    def note(_):
        events.append("first layer")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(data_parallel, "_BUCKET_BYTES", 1)
        patch.setattr(_transport, "channel_for", lambda *_: None)
        layers = (nn.Linear(2, 2, bias=False) for _ in range(3))
        model = shoal.distribute(nn.Sequential(*layers), shoal.init("dp=2"))
        reduce = dist.all_reduce
        patch.setattr(dist, "all_reduce", lambda *a, **k: events.append("sum") or reduce(*a, **k))
        model[0].register_forward_hook(lambda _, __, out: out.register_hook(note) and None)
        with shoal.no_sync(model):
            model(torch.ones(2)).sum().backward()
        model(torch.ones(2)).sum().backward()
    return events


def test_reduction_by_sockets_overlaps_backward_and_is_skipped_while_accumulating(on):
    assert on(2, order_of_events)[0] == ["first layer", "sum", "sum", "first layer", "sum"]


class Rare(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(4, 4), shoal.MoE(4, 4, 2)) for _ in range(3))
        )
        self.blocks[2].rare = nn.Identity()
        self.blocks[2].rare.scale = nn.Parameter(torch.ones(()))

    def forward(self, x, rare):
        return self.blocks(x).sum() * (self.blocks[2].rare.scale if rare else 1)


def order_of_launches():
    events, mesh = [], shoal.init("ep=2")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(data_parallel, "_BUCKET_BYTES", 1)
        patch.setattr(_transport, "channel_for", lambda *_: None)
        loss = shoal.distribute(Rare(), mesh, check=False)(torch.ones(2, 4), rare=mesh.rank == 0)
        reduce, exchange = dist.all_reduce, functional.start_all_to_all
        patch.setattr(dist, "all_reduce", lambda *a, **k: events.append("g") or reduce(*a, **k))
        patch.setattr(functional, "start_all_to_all", lambda *a: events.append("e") or exchange(*a))
        loss.backward()
    return "".join(events)


def test_ranks_that_use_different_parameters_launch_collectives_in_one_order(on):
    first, second = on(2, order_of_launches)
    assert first == second
    assert "ge" in first  # The all-reduce still overlaps the backward pass.


def step_without_checks():
    mesh = shoal.init("dp=2,ep=2")
    model = shoal.distribute(Model(gate="sigmoid"), mesh)
    with pytest.MonkeyPatch.context() as patch:
        for module in (agreement, collectives):
            patch.setattr(module, "require_agreement", lambda *_: pytest.fail("it was checked"))
        shoal.forward_backward(model, own(batch(), mesh), loss_fn)
        shoal.clip_grad_norm_(model, 1.0)
        torch.optim.AdamW(model.parameters()).step()


def test_training_step_does_not_pay_for_the_agreement_check(on):
    on(4, step_without_checks)


def expert_elements():
    made = {}

    def init(name, shape, index):
        made[name] = shoal.random.normal(0, name, shape, index)
        return made[name]

    with torch.device("meta"):
        layer = shoal.MoE(6, 10, 4)
    shoal.distribute(layer, shoal.init("ep=2"), init=init)
    layer(torch.randn(2, 3, 6)).sum().backward()
    optimizer = torch.optim.AdamW(layer.parameters(), lr=0, fused=True)
    optimizer.step()
    up = layer.experts.up
    held = made["experts.up"], up, up.grad, optimizer.state[up]["exp_avg"]
    return [local(t).untyped_storage().nbytes() // 4 for t in held], shoal.full_state_dict(layer)


def test_ep_2_halves_expert_weights_and_state_from_the_start(on):
    for sizes, state in on(2, expert_elements):
        assert sizes == [4 * 10 * 6 // 2] * 4
        assert torch.equal(state["experts.up"], shoal.random.normal(0, "experts.up", (4, 10, 6)))


def refusals():
    mesh = shoal.init("ep=2")
    with pytest.raises(shoal.ShoalError, match="cannot split 3 experts; use ep=3"):
        shoal.distribute(shoal.MoE(4, 4, 3), mesh)
    with pytest.raises(shoal.ShoalError, match=r"rank 1 has weight float32 \(3, 2\)"):
        shoal.distribute(nn.Linear(2, 2 + mesh.rank), mesh)
    with pytest.raises(shoal.ShoalError, match="pass init="):
        shoal.distribute(nn.Linear(2, 2, device="meta"), mesh)
    with pytest.raises(shoal.ShoalError, match="already split"):
        shoal.distribute(shoal.distribute(nn.Linear(2, 2), mesh), mesh)
    with pytest.raises(shoal.ShoalError, match="needs 4 processes, and there are 2"):
        shoal.init("dp=4")


def test_models_and_layouts_that_do_not_fit_are_refused(on):
    on(2, refusals)
