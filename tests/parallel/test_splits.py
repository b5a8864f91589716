"""Users' own models on fsdp, tp and pp, against the same model in one process."""

import contextlib
import io
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shoal
from shoal.distributed import local
from shoal.distributed.layout import Layout
from shoal.parallel import placements, resolve
from tests.closeness import assert_tensors_equal
from tests.parallel.test_data_parallel import batch, loss_fn, own
from tests.tiers import integration, integration_except

PLAN = {"blocks.*.up": shoal.Columns(), "blocks.*.down": shoal.Rows(), "blocks.*": shoal.Stage()}
TIED = {"embedding": shoal.Rows(), "head": shoal.Columns(gather=True), "frozen": shoal.Rows()}
OPTIMIZERS = {
    "default": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1),
    "foreach": lambda p: torch.optim.AdamW(p, 0.01, eps=1e-4, foreach=True),
    "fused": lambda p: torch.optim.AdamW(p, 0.01, eps=1e-4, fused=True),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.unused = nn.Linear(7, 9), nn.Linear(9, 7), nn.Linear(3, 3)
        self.norm = nn.BatchNorm1d(7, momentum=None)
        self.register_buffer("shift", torch.randn(7))

    def forward(self, x, side):
        return x + self.down(self.up(self.norm(x.mT).mT + self.shift * side).tanh())


class Awkward(nn.Module):
    """Odd sizes, and unused, frozen, scalar and shared parameters, with batch norm throughout."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.first_norm = nn.Embedding(11, 7, padding_idx=9), nn.BatchNorm1d(9)
        self.side = nn.Parameter(torch.randn(()))
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.blocks[3].up.weight = self.blocks[0].up.weight
        self.blocks[1].down.requires_grad_(False)
        self.frozen, self.last_norm = nn.Linear(7, 7).requires_grad_(False), nn.BatchNorm1d(9)
        self.head = nn.Linear(7, 11)
        self.head.weight = self.embedding.weight
        self.double()

    def forward(self, tokens):
        x = self.first_norm(self.embedding(tokens))
        for block in self.blocks:
            x = block(x, self.side.exp())
        return self.head(self.last_norm(self.frozen(x)))


def gradients(model):
    """Whole gradients; None for a parameter that has none on any rank."""
    where, found = placements(model), {}
    for name, p in model.named_parameters():
        present = shoal.all_reduce(torch.tensor(p.grad is not None), "max")
        grad = where[p].gathered(torch.zeros_like(local(p)) if p.grad is None else local(p.grad))
        found[name] = grad if present else None
    return found


def compare_and_update(model, alone, losses, expected, optimizers, rel):
    assert float(losses["loss"]) == pytest.approx(expected.item(), rel=rel)
    assert_tensors_equal(gradients(model), {n: p.grad for n, p in alone.named_parameters()})
    norm = float(nn.utils.clip_grad_norm_(alone.parameters(), 0.5))
    assert float(shoal.clip_grad_norm_(model, 0.5)) == pytest.approx(norm, rel=rel)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def follows_one_process(layout, flavour, recompute, folder):
    mesh, alone = shoal.init(layout), Awkward()
    model = shoal.distribute(Awkward(mesh.rank), mesh, PLAN | TIED, recompute=recompute)
    optimizers = [OPTIMIZERS[flavour](each.parameters()) for each in (alone, model)]
    tokens, targets = batch(ignored=0.2)
    for step in range(3):
        (expected := loss_fn(alone(tokens), targets)).backward()
        losses = shoal.forward_backward(model, own((tokens, targets), mesh), loss_fn)
        compare_and_update(model, alone, losses, expected, optimizers, rel=1e-9)
        if step == 1:  # It goes on from a checkpoint, on another layout.
            shoal.save(folder, model=model, optimizer=optimizers[1])
            mesh = shoal.init(f"{'tp' if 'fsdp' in layout else 'fsdp'}=2,pp={mesh.size // 2}")
            model = shoal.distribute(Awkward(7), mesh, PLAN | TIED)
            optimizers[1] = OPTIMIZERS[flavour](model.parameters())
            shoal.load(folder, model=model, optimizer=optimizers[1])
    assert_tensors_equal(shoal.full_state_dict(model), alone.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(tokens), alone.eval()(tokens))


@pytest.mark.parametrize(
    ("layout", "flavour", "recompute"),
    integration_except(
        [
            *(
                (layout, flavour, None)
                for layout in ("dp=2", "fsdp=2", "tp=2", "pp=2")
                for flavour in OPTIMIZERS
            ),
            *(
                (layout, "foreach", None)
                for layout in ("fsdp=4", "pp=4", "dp=2,fsdp=2", "dp=2,pp=2")
            ),
            *(
                (layout, "fused", "blocks")
                for layout in ("fsdp=2,tp=2", "fsdp=2,pp=2", "tp=2,pp=2")
            ),
        ],
        ("dp=2", "default", None),
        ("fsdp=2", "foreach", None),
        ("tp=2", "fused", None),
        ("pp=2", "default", None),
        ("dp=2,fsdp=2", "foreach", None),
        ("fsdp=2,tp=2", "fused", "blocks"),
    ),
)
def test_awkward_model_behaves_as_in_one_process(on, tmp_path, layout, flavour, recompute):
    on(layout, follows_one_process, layout, flavour, recompute, tmp_path / "saved")


def plain_backward(layout):
    mesh, alone = shoal.init(layout), Awkward()
    model = shoal.distribute(Awkward(), mesh, PLAN)
    for each, (tokens, targets) in ((alone, batch()), (model, own(batch(), mesh))):
        with shoal.no_sync(each):
            loss_fn(each(tokens), targets).backward()
        loss_fn(each(tokens.flip(1)), targets).backward()
    assert_tensors_equal(gradients(model), {n: p.grad for n, p in alone.named_parameters()})


@pytest.mark.parametrize("layout", ["dp=2,fsdp=2", "fsdp=2,tp=2"])
def test_hand_written_backward_accumulates(on, layout):
    on(layout, plain_backward, layout)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.paths = nn.ParameterList([torch.ones(2), torch.ones(2)])

    def forward(self, path):
        return (self.paths[path] * (4.0 + 2 * path)).sum()


def used_on_one_rank():
    mesh = shoal.init("fsdp=2")
    model = shoal.distribute(Branches(), mesh)
    model(mesh.rank).backward()
    return [local(p.grad).tolist() for p in model.parameters()]


def test_sharded_parameter_that_one_rank_uses_gets_the_mean_gradient(on):
    assert on(2, used_on_one_rank) == [[[2.0], [3.0]]] * 2


class Watched(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls, self.seen = self.calls + 1, self.weight.untyped_storage()
        return super().forward(x).tanh()


def whole_weights_alive():
    layers = (Watched(4, 4) for _ in range(3))
    model = shoal.distribute(nn.Sequential(*layers), shoal.init("fsdp=2"))
    out = model(torch.ones(2, 4))
    alive = [layer.seen.size() > 0 for layer in model]
    out.sum().backward()
    checkpoint(model, torch.ones(2, 4), use_reentrant=False).sum().backward()
    return alive, [local(p).shape for p in model[0].parameters()], model[0].calls


def test_fsdp_frees_whole_weights_after_forward_and_leaves_a_users_checkpoint_working(on):
    assert on(2, whole_weights_alive) == [([False] * 3, [(2, 4), (2,)], 3)] * 2


def schedule():
    mesh, events = shoal.init("pp=4"), []
    model = shoal.distribute(
        nn.Sequential(*(nn.Linear(2, 2) for _ in range(4))), mesh, {"*": shoal.Stage()}
    )

    def note(_, __, out):
        events.append("F")
        out.register_hook(lambda _: events.append("B"))

    model[mesh.rank].register_forward_hook(note)
    shoal.forward_backward(model, (torch.ones(6, 2), torch.ones(6, 2)), F.mse_loss, micro_batch=1)
    # Shapes may change between steps, and there may be fewer micro-batches than stages.
    shoal.forward_backward(model, (torch.ones(1, 3, 2), torch.ones(1, 3, 2)), F.mse_loss)
    return "".join(events[:12]), sum(local(p).numel() for p in model.parameters())


def test_pipeline_runs_one_forward_one_backward_and_holds_only_its_stage(on):
    orders = ["FFFFBFBFBBBB", "FFFBFBFBFBBB", "FFBFBFBFBFBB", "FBFBFBFBFBFB"]
    assert on(4, schedule) == [(order, 6) for order in orders]


class Leaky(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = x + layer(x)
        return x


def misuse_of_a_pipeline():
    mesh, plan = shoal.init("pp=2"), {"*": shoal.Stage()}
    model = shoal.distribute(Leaky(nn.Linear(2, 2), nn.Linear(2, 2)), mesh, plan)
    with pytest.raises(shoal.ShoalError, match=r"through shoal\.forward_backward"):
        model(torch.ones(2))
    with pytest.raises(shoal.ShoalError, match="output of 0 is used on a later stage"):
        shoal.forward_backward(model, (torch.ones(1, 2), torch.ones(1, 2)), F.mse_loss)


def test_value_that_bypasses_the_stages_is_an_error_and_not_a_wrong_answer(on):
    on(2, misuse_of_a_pipeline)


@pytest.mark.parametrize(
    ("layout", "plan", "phrase"),
    [
        (
            "dp=2",
            {"blocks.*.upp": shoal.Columns()},
            r"matches no module; did you mean blocks\.\*\.up",
        ),
        ("tp=2", {}, "nothing to split"),
        ("tp=2", {"head": shoal.Columns()}, "head.weight is tied to embedding.weight"),
        ("tp=2", {"blocks.*": shoal.Columns()}, "a Block"),
        ("tp=2", {"**.up": shoal.Columns}, r"use shoal\.Columns\(\)"),
        ("tp=4", PLAN, "leaves a process no part of blocks.0.up.weight"),
        ("pp=2", {}, "give a plan with shoal.Stage"),
        ("pp=5", PLAN, "there are 4"),
    ],
)
def test_plan_that_does_not_fit_is_refused(layout, plan, phrase):
    with pytest.raises(shoal.ShoalError, match=phrase):
        resolve(Awkward(), Layout.parse(layout), plan)


def run_example(name, layout):
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as out:
        patch.setattr(sys, "argv", [name, layout])
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / name))
    return [float(line.split()[-1]) for line in out.getvalue().splitlines()]


@pytest.mark.parametrize("layout", ["tp=2", integration("pp=2"), integration("fsdp=2")])
def test_unmodified_transformers_model_learns_the_same(on, layout):
    expected = run_example("transformers_plan.py", "dp=1")
    assert expected[-1] < expected[0] / 2
    assert on(2, run_example, "transformers_plan.py", layout)[0] == pytest.approx(
        expected, abs=2e-3
    )
