"""What users compute over `parameters()` is one process's result, or an error that says why."""

import contextlib
import copy
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn, optim

import shoal
from tests.closeness import assert_tensors_equal
from tests.parallel.pairs import AXES, PLAN, UNSTAGED, Net, Pair, backward, descend, train
from tests.tiers import integration, integration_except

EVERY = [*AXES, "fsdp=2,tp=2", "fsdp=2,pp=2"]
ELEMENTWISE = [
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, partial(optim.SGD, momentum=0.9)),
]


class Lamb(optim.Optimizer):
    """Scales each tensor's step by its norm, as a user would write it."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p.sub_(p.grad, alpha=group["lr"] * p.norm().item() / float(p.grad.norm()))


def optimised(make, model, x, y):
    optimizer = make(model.parameters(), lr=0.01)
    for _ in range(3):
        backward(model, x, y)
        optimizer.step()
        optimizer.zero_grad()


def stock_optimizers(layout):
    for make in ELEMENTWISE:
        for foreach in (False, True):
            Pair(layout).both(partial(optimised, partial(make, foreach=foreach)))
    Pair(layout).both(partial(optimised, Lamb))


@pytest.mark.parametrize("layout", integration_except(AXES, "fsdp=2", "tp=2"))
def test_torchs_optimizers_and_a_users_own_follow_one_process(on, layout):
    on(layout, stock_optimizers, layout)


def penalised(model, x, y):
    squares = shoal.whole(sum(p.square().sum() for p in model.parameters()))
    norms = sum(shoal.whole(p).norm() + shoal.whole(p.abs().mean()) for p in model.parameters())
    running = 0
    for parameter in model.parameters():
        running += parameter.norm()
    penalty = squares + norms + shoal.whole(running)
    assert type(penalty) is torch.Tensor
    (0.1 * penalty).backward()
    backward(model, x, y)
    shoal.whole(model.blocks[1].up.weight).sin().sum().backward()
    backward(model, x, y)
    norm = shoal.clip_grad_norm_(model, 1.0)
    descend(model)
    return {"penalty": penalty, "norm": norm}


def clipped(model, x, y):
    norms = {}
    for kind, foreach in ((2.0, False), (2.0, True), (1.0, None), (torch.inf, None)):
        backward(model, x, y)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.05, kind, foreach=foreach)
        norms[kind, foreach] = shoal.whole(norm)
        backward(model, x, y)
        nn.utils.clip_grad_value_(model.parameters(), 0.02)
        descend(model)
    return norms


def averaged(model, x, y):
    utils = optim.swa_utils
    means = [
        utils.AveragedModel(model, multi_avg_fn=each)
        for each in (utils.get_ema_multi_avg_fn(0.5), None)
    ]
    by_hand = [p.detach().clone() for p in model.parameters()]
    for _ in range(3):
        train(model, x, y, steps=1)
        for mean in means:
            mean.update_parameters(model)
        for mean, parameter in zip(by_hand, model.parameters(), strict=True):
            mean.mul_(0.9).add_(parameter.data, alpha=0.1)
    train(means[0].module, x, y)
    with torch.no_grad():
        for mean, parameter in zip(by_hand, model.parameters(), strict=True):
            parameter.data.copy_(mean)
        return {n: mean(torch.ones(2, 6).double()) for n, mean in enumerate([*means, model])}


def hooked(model, x, y):
    model.blocks[0].up.weight.register_hook(lambda grad: 2 * grad)
    train(model, x, y, micro_batch=2)


def converted(model, x, y):
    train(model.to("cpu"), x, y)
    model.float().double()
    train(model, x, y)
    model.float()
    assert backward(model, x.float(), y.float())["loss"].dtype == torch.float32
    model.zero_grad()
    model.double()


def swapped_by_data(model, x, y):
    kept = [p.data for p in model.parameters()]
    for parameter in model.parameters():
        parameter.data = parameter.data * 0.5
    loss = backward(model, x, y)["loss"]
    for parameter, values in zip(model.parameters(), kept, strict=True):
        parameter.data = values
    train(model, x, y)
    return {"loss": loss}


def compare(layout, program, refusal=None):
    with pytest.raises(shoal.ShoalError, match=refusal) if refusal else contextlib.nullcontext():
        Pair(layout).both(program)


@pytest.mark.parametrize(
    "program",
    [
        penalised,
        clipped,
        integration(averaged),
        integration(hooked),
        integration(converted),
        integration(swapped_by_data),
    ],
)
@pytest.mark.parametrize("layout", EVERY)
def test_program_over_parameters_follows_one_process(on, layout, program):
    refusals = {averaged: "deep copy", hooked: "never calls the hook", converted: "was converted"}
    on(layout, compare, layout, program, refusals.get(program) if "fsdp" in layout else None)


def penalty_in_the_loss(model, x, y):
    def loss_fn(output, targets):
        return F.mse_loss(output, targets) + shoal.whole(sum(p.norm() for p in model.parameters()))

    shoal.forward_backward(model, (x, y), loss_fn, micro_batch=3)
    descend(model)


@pytest.mark.parametrize("layout", UNSTAGED)
def test_loss_function_may_hold_a_penalty(on, layout):
    on(layout, compare, layout, penalty_in_the_loss)


def penalty_after_forward(model, x, y):
    for _ in range(2):
        loss = F.mse_loss(model(x), y)
        (loss + shoal.whole(sum(p.square().sum() for p in model.parameters()))).backward()
        descend(model)


def compare_at_stage_2(program):
    Pair("fsdp=2", sharding_stage=2).both(program)


def test_penalty_between_forward_and_backward_sees_the_shards(on):
    on(2, compare_at_stage_2, penalty_after_forward)
    for layout in [*UNSTAGED, "fsdp=2,tp=2"]:
        on(layout, compare, layout, penalty_after_forward)


def zeroes_a_row(model, x, y):
    with torch.no_grad():
        model.last.weight[3].zero_()
        model.blocks[0].up.weight.data[5] = 1
    train(model, x, y)


@pytest.mark.parametrize("layout", ["fsdp=2", "tp=2"])
def test_write_to_a_slice_reaches_the_shard(on, layout):
    on(layout, compare, layout, zeroes_a_row)


def plain_parameters_in_the_loss(model, x, y):
    shoal.forward_backward(
        model, (x, y), lambda out, y: F.mse_loss(out @ model.last.weight, y @ model.last.weight)
    )
    descend(model)


def test_on_dp_alone_a_loss_function_reads_plain_parameters(on):
    on(2, compare, "dp=2", plain_parameters_in_the_loss)


def compiled(model, x, y):
    train(torch.compile(model, backend="aot_eager"), x, y)


@pytest.mark.integration
@pytest.mark.parametrize("layout", UNSTAGED)
def test_split_model_may_be_compiled(on, layout):
    on(layout, compare, layout, compiled)


def mistakes():
    pair = Pair("pp=2")
    with pytest.raises(shoal.ShoalError, match="only the last stage runs the loss function"):
        penalty_in_the_loss(pair.split, pair.x, pair.y)
    with pytest.raises(shoal.ShoalError, match=r"float64 \(6\) cannot become float32"):
        pair.split.first.bias.data = torch.zeros(6)
    pair = Pair("tp=2")
    pair.split.last.bias = nn.Parameter(torch.zeros(5))
    with pytest.raises(shoal.ShoalError, match=r"last\.bias was replaced"):
        pair.split(pair.x)
    for collective in (shoal.all_reduce, shoal.all_gather, shoal.broadcast, shoal.all_to_all):
        with pytest.raises(shoal.ShoalError, match=r"got a DTensor.*shoal\.whole"):
            collective(pair.split.first.bias)
    with pytest.raises(shoal.ShoalError, match="met a plain tensor outside the call"):
        F.linear(pair.x, pair.split.first.weight)
    early = optim.SGD((model := Net()).parameters())
    shoal.distribute(model, pair.mesh, PLAN)
    with pytest.raises(shoal.ShoalError, match="make the optimizer after distribute"):
        early.step()


def test_what_a_dtensor_would_lose_is_refused_by_name(on):
    on(2, mistakes)


def saves(layout, folder):
    pair = Pair(layout)
    state = pair.split.state_dict()
    if layout == "dp=2":
        torch.save(state, file := io.BytesIO())
        assert_tensors_equal(torch.load(io.BytesIO(file.getvalue())), pair.alone.state_dict())
    else:
        for save in (torch.save, save_file):
            with pytest.raises(shoal.ShoalError, match="full_state_dict"):
                save(dict(state), folder / f"{pair.mesh.rank}")
    best, start = copy.deepcopy(state), copy.deepcopy(pair.alone.state_dict())
    for values in (best, start):
        train(pair.split, *pair.own(pair.x, pair.y))
        pair.split.load_state_dict(values)
        assert_tensors_equal(shoal.full_state_dict(pair.split), start)
    pair.both(train)


@pytest.mark.parametrize("layout", AXES)
def test_state_dict_loads_and_is_never_saved_as_if_it_were_whole(on, layout, tmp_path):
    on(layout, saves, layout, tmp_path)


def test_clipping_takes_a_gradient_that_is_a_conjugate_view():
    model = nn.ParameterList([torch.ones(2, dtype=torch.complex128)])
    (model[0].conj() * torch.tensor([3j, 4])).real.sum().backward()
    assert shoal.clip_grad_norm_(model, 1.0) == 5
    assert model[0].grad.tolist() == pytest.approx([0.6j, 0.8], abs=1e-6)
