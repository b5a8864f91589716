import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shoal
from shoal.nn.moe.router import LayerRouter
from tests.closeness import assert_tensors_equal

EXPERTS = 5


def layer_of(gate="naive", **options):
    layer = shoal.MoE(6, 10, EXPERTS, gate=gate, **options).double()
    for tensor in layer.state_dict().values():
        tensor.normal_(std=0.5)
    return layer


def expert(stack, number, token):
    if stack.gate is not None:
        inner = F.silu(stack.gate[number] @ token) * (stack.up[number] @ token)
        return stack.down[number] @ inner
    inner = F.gelu(stack.up[number] @ token + stack.up_bias[number], approximate="tanh")
    return stack.down[number] @ inner + stack.down_bias[number]


def per_token(layer, gate, x, noise):
    """The papers' arithmetic, a token at a time: output, auxiliary loss, load and drops."""
    top_k, seq = (1 if gate == "switch" else 2), x.shape[1]
    capacity = math.ceil(seq * top_k / EXPERTS) if gate in ("switch", "gshard") else math.inf
    out, auxiliary, load, dropped = torch.zeros_like(x), 0, [0] * EXPERTS, 0
    for sample, sequence in enumerate(x):
        taken, fractions, shares = [0] * EXPERTS, torch.zeros(EXPERTS, dtype=x.dtype), 0
        for position, token in enumerate(sequence):
            draws = noise[sample, position].double()
            seen = token * (0.99 + 0.02 * draws) if gate == "switch" else token
            logits = layer.router.weight @ seen
            scores = logits.sigmoid() if gate == "sigmoid" else logits.softmax(0)
            ranking = scores + layer.router.bias if gate == "sigmoid" else scores
            chosen = ranking.argsort(descending=True)[:top_k].tolist()
            weights = scores[chosen] / (1 if gate == "switch" else scores[chosen].sum())
            counted = chosen[:1] if gate == "gshard" else chosen
            fractions[counted] += 1 / (len(counted) * seq)
            shares = shares + scores / scores.sum() / seq
            auxiliary = auxiliary + 0.02 * logits.logsumexp(0) ** 2 / seq
            for place, (number, weight) in enumerate(zip(chosen, weights, strict=True)):
                if gate == "gshard" and place == 1 and draws[1] >= 2 * weight:
                    continue
                load[number] += 1
                taken[number] += 1
                if taken[number] > capacity:
                    dropped += 1
                else:
                    out[sample, position] += weight * expert(layer.experts, number, token)
            out[sample, position] += expert(layer.shared, 0, token)
        auxiliary = auxiliary + 0.3 * EXPERTS * (fractions * shares).sum()
    return out, auxiliary / len(x), shoal.ExpertLoad(load, dropped)


@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
@pytest.mark.parametrize("gate", ["naive", "switch", "gshard", "sigmoid"])
def test_gate_matches_a_per_token_reference(gate, activation, monkeypatch):
    limit = {"capacity_factor": 1.0} if gate in ("switch", "gshard") else {}
    layer = layer_of(
        gate, activation=activation, shared_experts=1, balance_loss=0.3, z_loss=0.02, **limit
    )
    x, noise = torch.randn(3, 12, 6, dtype=torch.float64, requires_grad=True), torch.rand(3, 12, 6)
    monkeypatch.setattr(
        LayerRouter, "_draw", lambda _, like, segments=None: noise[..., : like.shape[2]]
    )
    leaves = {"x": x, **dict(layer.named_parameters())}

    def outcome(out, auxiliary):
        grads = torch.autograd.grad(out.sin().sum() + auxiliary, list(leaves.values()))
        return {"out": out, "auxiliary": auxiliary, **dict(zip(leaves, grads, strict=True))}

    *expected, load = per_token(layer, gate, x, noise)
    assert_tensors_equal(outcome(layer(x), shoal.aux_loss(layer)), outcome(*expected), 1e-10)
    assert shoal.expert_load(layer) == {"": load}
    assert (load.dropped > 0) == bool(limit)


def test_gshard_keeps_the_second_choice_with_twice_its_weight():
    layer = shoal.MoE(1, 2, 2, gate="gshard", capacity_factor=0)
    layer.router.weight.data = torch.tensor([[0.8], [0.2]]).log()
    layer(torch.ones(100, 100, 1))
    first, second = shoal.expert_load(layer)[""].tokens_per_expert
    assert (first, second) == (10_000, pytest.approx(4000, abs=150))


@pytest.mark.parametrize("gate", ["switch", "gshard"])
def test_later_tokens_never_change_an_earlier_output(gate):
    layer, x = layer_of(gate, capacity_factor=0.5), torch.randn(2, 20, 6).double()
    outputs = []
    for tail in (x[:, 10:], x[:, :1].expand(-1, 10, -1) * 3):
        torch.manual_seed(0)
        outputs.append(layer(torch.cat([x[:, :10], tail], dim=1))[:, :10])
    assert shoal.expert_load(layer)[""].dropped > 0
    torch.testing.assert_close(*outputs, rtol=0, atol=1e-12)


@pytest.mark.parametrize("gate", ["switch", "gshard"])
def test_evaluation_neither_drops_nor_adds_noise(gate):
    layer, x = layer_of(gate, capacity_factor=0.1).eval(), torch.randn(2, 20, 6).double()
    dropless = layer_of("naive", top_k=layer.router.routing.top_k)
    dropless.load_state_dict(layer.state_dict())
    torch.testing.assert_close(layer(x), dropless(x))


def test_balance_gradient_reaches_the_router_and_scales_with_its_coefficient():
    x, grads = torch.randn(2, 9, 6).double(), []
    for coefficient in (0.01, 0.03):
        torch.manual_seed(0)
        layer = layer_of(balance_loss=coefficient)
        layer(x)
        grads += torch.autograd.grad(shoal.aux_loss(layer), layer.router.weight)
    assert grads[0].norm() > 1e-4
    torch.testing.assert_close(grads[1], 3 * grads[0])


def test_layers_skewed_in_opposite_ways_do_not_cancel():
    layers = nn.ModuleList(shoal.MoE(1, 2, 2, 1, balance_loss=1.0) for _ in range(2))
    for layer, sign in zip(layers, (1, -1), strict=True):
        layer.router.weight.data = sign * torch.tensor([[30.0], [-30.0]])
        layer(torch.ones(1, 8, 1))
    # Each layer sends everything to one of 2 experts, which costs 2; pooled, they would cost 1.
    assert shoal.aux_loss(layers).item() == pytest.approx(4.0)


def test_recomputation_counts_the_loss_and_the_load_once():
    plain, x = layer_of("gshard"), torch.randn(2, 9, 6).double()
    recomputed = copy.deepcopy(plain)
    for layer, call in (
        (plain, plain),
        (recomputed, lambda x: checkpoint(recomputed, x, use_reentrant=False)),
    ):
        torch.manual_seed(1)
        (call(x).sum() + shoal.aux_loss(layer)).backward()
    assert shoal.expert_load(recomputed) == shoal.expert_load(plain)
    torch.testing.assert_close(recomputed.router.weight.grad, plain.router.weight.grad)


def test_sigmoid_bias_moves_once_a_step_towards_idle_experts():
    layer = shoal.MoE(1, 2, 2, 1, gate="sigmoid", bias_rate=0.25)
    layer.router.weight.data = torch.tensor([[1.0], [-1.0]])
    optimizer = torch.optim.SGD(layer.parameters(), lr=0)
    for _ in range(3):
        layer(torch.ones(1, 4, 1)).sum().backward()
    assert layer.router.bias.tolist() == [0, 0]
    optimizer.step()
    assert layer.router.bias.tolist() == [-0.25, 0.25]


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"gate": "swich"}, "did you mean switch"),
        ({"top_k": 9}, "more than the 4 experts"),
        ({"capacity_factor": -1}, "at least 0"),
    ],
)
def test_bad_options_are_refused(options, phrase):
    with pytest.raises(shoal.ShoalError, match=phrase):
        shoal.MoE(4, 4, 4, **options)


def test_kernels_leave_parameters_resizable_for_torchs_fsdp():
    layer = shoal.MoE(8, 16, 4)
    layer(torch.randn(2, 32, 8)).sum().backward()
    assert all(parameter.untyped_storage().resizable() for parameter in layer.parameters())
