"""Models and loops that do more than call their layers once, in order."""

import contextlib
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shoal
from tests.closeness import assert_tensors_equal
from tests.parallel.pairs import AXES, PLAN, UNSTAGED, Block, Net, Pair, backward, descend, train
from tests.tiers import integration, integration_except


def compare(layout, build, program=train, refusal=None, **options):
    with pytest.raises(shoal.ShoalError, match=refusal) if refusal else contextlib.nullcontext():
        Pair(layout, build, **options).both(program)


class Checkpointed(Block):
    def __init__(self, reentrant, outside):
        super().__init__()
        self.scale, self.reentrant, self.outside = nn.Parameter(torch.ones(6)), reentrant, outside

    def __call__(self, x):
        run = super().__call__
        return checkpoint(run, x, use_reentrant=self.reentrant) if self.outside else run(x)

    def forward(self, x):
        def inner(x):
            return Block.forward(self, x * self.scale)

        return inner(x) if self.outside else checkpoint(inner, x, use_reentrant=self.reentrant)


def own_checkpoints(layout):
    for reentrant in (False, True):
        for outside in (False, True):
            compare(layout, partial(Net, partial(Checkpointed, reentrant, outside), 4))


@pytest.mark.parametrize("layout", integration_except([*AXES, "fsdp=2,pp=2"], "fsdp=2", "tp=2"))
def test_block_may_checkpoint_its_own_activations(on, layout):
    on(layout, own_checkpoints, layout)


class NoisyExperts(nn.Module):
    def __init__(self, checkpoints):
        super().__init__()
        self.moe, self.checkpoints = shoal.MoE(6, 4, 4, gate="switch"), checkpoints

    def forward(self, x):
        return checkpoint(self.moe, x, use_reentrant=False) if self.checkpoints else self.moe(x)


def noisy_weights(layout, checkpoints):
    pair = Pair(
        layout, partial(Net, partial(NoisyExperts, checkpoints)), {"blocks.*": shoal.Stage()}
    )
    train(pair.split, *pair.own(pair.x, pair.y), seed=1)
    return shoal.full_state_dict(pair.split)


@pytest.mark.parametrize("layout", ["ep=2", "fsdp=2,ep=2", "pp=2"])
def test_users_checkpoint_repeats_the_keyed_draws(on, layout):
    assert_tensors_equal(on(layout, noisy_weights, layout, True)[0], noisy_weights("dp=1", False))


def freeze_first(model):
    for layer in (model.first, model.blocks[0]):
        layer.requires_grad_(False)


def thawed(model, x, y, calls=None):
    for call in calls or [model]:
        for trains in (False, True):
            model.requires_grad_(True)
            model.first.requires_grad_(trains)
            model.blocks[0].up.requires_grad_(trains)
            F.mse_loss(call(x), y).backward()
            descend(model)


def by_forward(model, x, y):
    thawed(
        model, x, y, [model.forward, lambda x: model.last(model.blocks[0].forward(model.first(x)))]
    )


def by_layers(model, x, y):
    hidden = model.first(x)
    F.mse_loss(model.last(model.blocks[1](hidden) + model.blocks[0](hidden)), y).backward()
    descend(model)
    with torch.inference_mode():
        return {"out": model.blocks[1](torch.ones(2, 6).double())}


def two_forwards(model, x, y):
    for _ in range(2):
        unused, first, second = model(x), model(x), model(2 * x)
        F.mse_loss(first, y).backward(retain_graph=True)
        F.mse_loss(first + second, y).backward()
        descend(model)
    del unused


def slope_penalty(model, x, y):
    for _ in range(2):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (slope.square().mean() + F.mse_loss(model(2 * x), y)).backward()
        descend(model)


def after_a_failure(model, x, y):
    def fail(_):
        raise OverflowError

    x = x.clone().requires_grad_()
    with pytest.raises((RuntimeError, shoal.ShoalError)):
        model(x[:, :3])
    x.register_hook(fail)
    with contextlib.suppress(OverflowError):
        model(x).sum().backward()
    model.zero_grad()
    train(model, x.detach(), y)


@pytest.mark.parametrize(
    "program", [thawed, by_forward, by_layers, two_forwards, slope_penalty, after_a_failure]
)
@pytest.mark.parametrize("layout", integration_except([*UNSTAGED, "dp=2,fsdp=2"], "fsdp=2"))
def test_hand_written_loop_follows_one_process(on, layout, program):
    refusals = dict.fromkeys((by_forward, by_layers), "first was called alone")
    refusals[slope_penalty] = "takes no second derivative"
    if torch.__version__ < "2.13":
        refusals[after_a_failure] = "an earlier pass failed"
    refusal = refusals.get(program) if "fsdp" in layout else None
    on(layout, partial(compare, prepare=freeze_first), layout, Net, program, refusal)


class Forces(Net):
    def forward(self, x):
        x = x.detach().requires_grad_()
        (force,) = torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)
        return force[:, :5]


@dataclass
class Boxed:
    values: torch.Tensor


class Unruly(Block):
    """Changes its input and its output in place, and returns a view of a weight, in an object."""

    def forward(self, x):
        return Boxed(super().forward(x.relu_()).view(-1, 6)), self.down.bias[:6]


class UnrulyNet(Net):
    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            box, shift = block(x)
            x = box.values.add_(shift)
        return self.last(x)


@pytest.mark.parametrize("build", [Forces, partial(UnrulyNet, Unruly)], ids=["forces", "unruly"])
@pytest.mark.parametrize("layout", UNSTAGED)
def test_unusual_forward_follows_one_process(on, layout, build):
    refusal = "none inside forward" if (build, layout) == (Forces, "fsdp=2") else None
    on(layout, compare, layout, build, train, refusal)


class OnHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.temperature = nn.LayerNorm(2), nn.Parameter(torch.tensor(0.3))

    def forward(self, x):
        return (self.norm(x.unflatten(1, (-1, 2))) * self.temperature.exp()).flatten(1) + x


class Gated(Block):
    """A whole activation enters from the side, and is used outside as well."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(6, 1)

    def forward(self, x):
        gate = self.gate(x).sigmoid()
        return x * gate + self.down(self.up(x).relu_() * gate)


def between(make):
    return Block(make())


def freeze_up(model):
    model.first.requires_grad_(False)
    for block in model.blocks:
        block.up.requires_grad_(False)


def parameters_between(layout):
    layers = [
        OnHeads,
        nn.PReLU,
        partial(nn.PReLU, 8),
        partial(nn.LayerNorm, 8),
        partial(nn.BatchNorm1d, 8),
    ]
    for block in (Gated, *(partial(between, layer) for layer in layers)):
        for prepare in (None, freeze_up):
            compare(layout, partial(Net, block), prepare=prepare)


@pytest.mark.parametrize("layout", ["tp=2", integration("fsdp=2,tp=2")])
def test_parameters_between_columns_and_rows_get_whole_gradients(on, layout):
    on(layout, parameters_between, layout)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1, 8))

    def forward(self, x):
        return x * self.scale


def refused_between():
    with pytest.raises(shoal.ShoalError, match=r"after blocks\.0\.up .*gather=True"):
        compare("tp=2", partial(Net, partial(between, Scaled)))
    with pytest.raises(shoal.ShoalError, match="second derivative cannot pass a parameter"):
        compare("tp=2", partial(Net, partial(between, OnHeads)), slope_penalty)
    with pytest.raises(shoal.ShoalError, match=r"blocks\.0\.down, whose weight is computed"):
        Pair("tp=2", prepare=lambda m: nn.utils.parametrizations.weight_norm(m.blocks[0].down))


def test_what_tp_cannot_split_is_refused_by_name(on):
    on(2, refused_between)


def draws(layout):
    mesh, model = shoal.init(layout), Net()
    torch.manual_seed(7)
    shoal.distribute(model, mesh, PLAN)
    found = [torch.rand(3)]
    for seed in (None, 3):
        backward(model, torch.ones(4, 6), torch.ones(4, 5), seed=seed, micro_batch=mesh.size)
        found.append(torch.rand(3))
    return torch.stack(found)


@pytest.mark.parametrize("layout", AXES)
def test_draws_after_the_split_are_those_of_one_process(on, layout):
    expected = draws("dp=1")
    assert torch.equal(expected[0], torch.rand(3, generator=torch.Generator().manual_seed(7)))
    assert all(torch.equal(each, expected) for each in on(layout, draws, layout))


class Clamped(Block):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def forward(self, x):
        weight = self.up.weight
        if self.how == "assigned":
            weight.data = weight.data.clamp(-0.2, 0.2)
        elif self.how == "through data":
            weight.data.clamp_(-0.2, 0.2)
        else:
            with torch.no_grad():
                weight.clamp_(-0.2, 0.2)
        return super().forward(x)


def changed_weights(layout):
    for how in ("assigned", "through data", "in place"):
        refused = pytest.raises(shoal.ShoalError, match=r"changes blocks\.0\.up\.weight")
        with refused if layout in ("fsdp=2", "tp=2") else contextlib.nullcontext():
            compare(layout, partial(Net, partial(Clamped, how)), partial(train, micro_batch=8))


@pytest.mark.parametrize("layout", AXES)
def test_weight_that_forward_changes_is_right_or_refused(on, layout):
    on(layout, changed_weights, layout)


class Tracking(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        self.mean.lerp_(x.mean(), 0.1)
        return super().forward(x)


def changed_by_own_samples():
    mesh = shoal.init("dp=2")
    model = shoal.distribute(nn.Embedding(4, 8, max_norm=0.1), mesh)
    with pytest.raises(shoal.ShoalError, match="changes weight by each rank's own samples"):
        model(torch.tensor([mesh.rank])).sum().backward()
    with pytest.warns(UserWarning, match="changes mean by each rank's own samples"):
        shoal.distribute(Tracking(), mesh)(torch.full((1,), 1.0 + mesh.rank)).backward()


def test_replicas_that_drift_apart_in_forward_are_named(on):
    on(2, changed_by_own_samples)


class Tasks(Net):
    def forward(self, x, task):
        return self.blocks[task](self.first(x))


def other_blocks(layout, stage):
    pair = Pair(layout, Tasks, sharding_stage=stage)
    own = pair.mesh.group("dp" if "dp" in layout.split("=") else "fsdp").rank
    with pytest.raises(shoal.ShoalError, match=r"same blocks .* the block blocks\.[01]"):
        pair.split(pair.x, own).sum().backward()
    pair = Pair(layout, Tasks, sharding_stage=stage)
    outputs = [pair.split(pair.x, task) for task in range(2)]
    with pytest.raises(shoal.ShoalError, match="same blocks"):
        outputs[own].sum().backward()


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("layout", ["fsdp=2", "dp=2,fsdp=2"])
def test_ranks_that_run_different_blocks_all_get_an_error(on, layout, stage):
    on(layout, other_blocks, layout, stage)


def other_blocks_later():
    pair = Pair("fsdp=2", Tasks, check=False)
    with pytest.raises(shoal.ShoalError, match=r"same blocks .* in this step they did not"):
        pair.split(pair.x, pair.mesh.rank).sum().backward()


def test_different_blocks_are_refused_after_the_checked_steps_too(on):
    on(2, other_blocks_later)


def skips_a_block(model, x, y):
    """The second block is prefetched, left out, and then changed."""
    with torch.no_grad():
        model(x, 0)
        for parameter in model.parameters():
            parameter.mul_(2)
    for task in (1, 0, 1):
        F.mse_loss(model(x, task)[:, :5], y).backward()
        descend(model)


def test_block_that_all_ranks_skip_is_gathered_anew(on):
    on(2, compare, "fsdp=2", Tasks, skips_a_block)


def drifting_generator():
    mesh, plan = shoal.init("tp=2"), {"0": shoal.Columns(), "1": shoal.Rows()}
    model = shoal.distribute(
        nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 64), nn.Dropout()), mesh, plan
    )
    torch.rand(mesh.rank)
    return model(torch.ones(8)).detach()


def test_a_draw_on_one_rank_does_not_part_the_tp_ranks(on):
    assert torch.equal(*on(2, drifting_generator))


def balance_loss_alone(model, x, y):
    model(x)
    shoal.aux_loss(model).backward()
    descend(model)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.moe = shoal.MoE(6, 4, 4)

    def forward(self, x):
        return self.moe(x)


def test_backward_may_begin_at_a_balance_loss(on):
    on(2, partial(compare, plan={}), "fsdp=2", partial(Net, Routed), balance_loss_alone)


def class_losses(layout):
    weight, labels = torch.arange(1.0, 6).double(), torch.tensor([0, 0, 0, 1, 2, 3, 4, 4])
    for loss_fn in (
        nn.CrossEntropyLoss(ignore_index=0),
        nn.CrossEntropyLoss(weight, label_smoothing=0.1),
        nn.NLLLoss(weight, ignore_index=4),
        partial(F.cross_entropy, ignore_index=0),
    ):
        pair = Pair(layout)
        loss_fn(pair.alone(pair.x), labels).backward()
        shoal.forward_backward(pair.split, pair.own(pair.x, labels), loss_fn, micro_batch=2)
        pair.both(lambda model, *_: descend(model))
    with pytest.raises(shoal.ShoalError, match="ignore_index or class weights of its own"):
        shoal.forward_backward(
            pair.split, pair.own(pair.x, labels), lambda *both: loss_fn(*both), micro_batch=2
        )


@pytest.mark.parametrize("layout", ["dp=1", "dp=2", "pp=2"])
def test_loss_with_its_own_denominator_is_right_or_an_error_on_every_rank(on, layout):
    on(layout, class_losses, layout)


def test_buffer_that_a_meta_build_leaves_without_values_is_refused():
    with torch.device("meta"):
        model = Net()
        model.first.register_buffer("rates", torch.arange(3.0), persistent=False)
    with pytest.raises(shoal.ShoalError, match=r"first\.rates is on the meta device"):
        shoal.distribute(model, shoal.init(), init=lambda *_: 0.0)


def saved_by_transformers(layout, folder):
    import transformers

    config = transformers.Qwen3Config(
        vocab_size=20, hidden_size=8, intermediate_size=8, num_hidden_layers=2, head_dim=4,
        num_attention_heads=2, num_key_value_heads=2, use_cache=False, initializer_range=0.3,
    )  # fmt: skip
    plan = {f"**.{name}_proj": shoal.Columns() for name in ("q", "k", "v", "gate", "up")}
    plan |= {"**.o_proj": shoal.Rows(), "**.down_proj": shoal.Rows()}
    pair = Pair(layout, partial(transformers.Qwen3ForCausalLM, config), plan)
    pair.x = torch.randint(20, (4, 6))
    pair.both(lambda model, x, _: (model(x).logits.square().mean().backward(), descend(model))[1])
    with pytest.raises(shoal.ShoalError, match="full_state_dict"):
        pair.split.save_pretrained(folder)
    pair.split.save_pretrained(folder, state_dict=shoal.full_state_dict(pair.split))
    shoal.all_reduce(torch.zeros(1))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_tensors_equal(loaded.state_dict(), pair.alone.state_dict())


@pytest.mark.parametrize("layout", ["fsdp=2", "tp=2"])
def test_transformers_model_with_norms_on_heads_trains_and_saves_whole(on, layout, tmp_path):
    on(layout, saved_by_transformers, layout, tmp_path)


def hooked_before_the_split():
    model = Net()
    model.last.bias.register_hook(torch.neg)
    with pytest.raises(shoal.ShoalError, match=r"last\.bias has a hook.*after distribute"):
        shoal.distribute(model, shoal.init("dp=2"))


def test_hook_from_before_the_split_is_refused_and_is_kept_on_one_process(on):
    on(2, hooked_before_the_split)
    model = nn.Linear(1, 1, device="meta")
    model.bias.register_hook(torch.neg)
    shoal.distribute(model, shoal.init(), init=lambda *_: 0.0)(torch.ones(1)).backward()
    assert model.bias.grad == -1


class KeepsAReference(Net):
    def __init__(self):
        super().__init__()
        self.kept = [self.first.bias]

    def forward(self, x):
        return super().forward(x * self.kept[0].sum())


def through_a_reference(layout):
    if layout == "dp=2":
        return compare(layout, KeepsAReference)
    with pytest.raises(shoal.ShoalError, match=r"first\.bias through a reference"):
        compare(layout, KeepsAReference)


@pytest.mark.parametrize("layout", ["dp=2", "fsdp=2"])
def test_parameter_kept_in_a_list_learns_or_is_refused(on, layout):
    on(layout, through_a_reference, layout)
