"""Each back end of `grouped_experts` against merged weights, applied to one expert at a time."""

import json

import pytest
import torch
import torch.nn.functional as F

from shoal.ops import (
    GELU,
    Activation,
    ExpertWeights,
    Formula,
    Lora,
    Routed,
    backends,
    grouped_experts,
    rounded,
)
from shoal.ops.cases import CASES, Draws, outcome
from shoal.ops.triton import launch
from shoal.ops.triton import tilings as tilings_module
from tests.closeness import assert_tensors_equal
from tests.ops.test_kernels import assert_matches
from tests.tiers import integration


def clamped(x):
    gate, up = x[:, ::2].clamp(max=1.25), x[:, 1::2].clamp(-1.5, 1.5)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


# The activation, the same written out, and how the stacks are stored.
KINDS = {
    "gate apart": (Activation(), lambda x: F.silu(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1], "apart"),
    "joined": (Activation(), lambda x: F.silu(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1], "gated"),
    "gpt-oss": (Activation(Formula(1.702, 0, 1.25, 1.5, 1), True), clamped, "gated flipped biased"),
    "squared": (Activation(Formula(squared=True)), lambda x: F.relu(x) ** 2, ""),
    "gelu": (GELU, lambda x: F.gelu(x, approximate="tanh"), "flipped biased"),
}


def layer(kind, rank, count=500, hidden=24, width=40):
    """Return the operation, the same by hand, and their inputs."""
    activation, function, storage = KINDS[kind]
    choices, outputs = torch.randint(-1, 3, (count, 2)), width * (1 + ("gated" in storage))
    shapes = {"up": (outputs, hidden), "down": (hidden, width)}
    shapes |= {"gate": (width, hidden)} if "apart" in storage else {}
    shapes |= {"up_bias": (outputs,), "down_bias": (hidden,)} if "biased" in storage else {}
    if rank:
        shapes |= {"in_a": (rank, hidden), "up_b": (outputs, rank), "down_a": (rank, width)}
        shapes |= {"down_b": (hidden, rank)} | (
            {"gate_b": (width, rank)} if "gate" in shapes else {}
        )
    # Sums of these are exact in half precision too, so no rounding moves one across a limit.
    stacks = [torch.randint(-1, 2, (4, *shape)) / 4 for shape in shapes.values()]
    stacks[:2] = [x.mT.contiguous().mT if "flipped" in storage else x for x in stacks[:2]]

    def ours(tokens, weights, *stacks):
        named = dict(zip(shapes, stacks, strict=True))
        lora = Lora(*map(named.get, Lora._fields[:5]), 0.5) if rank else None
        experts = ExpertWeights(*map(named.get, ExpertWeights._fields))
        routed = Routed(choices.to(tokens.device), weights)
        return grouped_experts(tokens, routed, experts, activation, lora)

    def by_hand(tokens, weights, *stacks):
        out = 0
        for expert in range(4):
            own = {name: stack[expert] for name, stack in zip(shapes, stacks, strict=True)}
            for name, a in (("up", "in_a"), ("gate", "in_a"), ("down", "down_a")):
                if f"{name}_b" in own:
                    own[name] = own[name] + 0.5 * own[f"{name}_b"] @ own[a]
            up = torch.cat([own[name] for name in ("gate", "up") if name in own])
            inner = function(F.linear(tokens, up, own.get("up_bias")))
            share = (weights * (choices == expert)).sum(1, keepdim=True)
            out = out + share * F.linear(inner, own["down"], own.get("down_bias"))
        return out

    return ours, by_hand, [torch.randint(-1, 2, (count, hidden)) / 1, torch.rand(count, 2), *stacks]


@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_the_cpu_kernel_and_plain_torch(threads, kind, rank):
    ours, by_hand, inputs = layer(kind, rank)
    assert "Fused" in type(ours(inputs[0].requires_grad_(), *inputs[1:]).grad_fn).__name__
    assert_matches(ours, by_hand, *inputs)
    assert_matches(ours, by_hand, *(x.double() for x in inputs), tolerance=1e-12)


@pytest.fixture
def trusted(interpreter, monkeypatch):
    monkeypatch.setattr(backends, "_is_sound", lambda *_: True)


@pytest.mark.parametrize(("kind", "rank"), [*zip(KINDS, [17, 1, 3, 0, 70], strict=True)])
def test_triton_in_the_interpreter(trusted, kind, rank):
    ours, by_hand, inputs = layer(kind, rank, count=60)
    assert_matches(ours, by_hand, *(x.half() for x in inputs), tolerance=3e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_triton_on_a_gpu(gpu, kind):
    ours, by_hand, inputs = layer(kind, 3, count=60)
    assert_matches(ours, by_hand, *(x.to(gpu).half() for x in inputs), tolerance=3e-3)


def test_stacks_are_read_as_they_are_stored_and_nothing_of_their_size_is_kept(trusted):
    ours, _, inputs = layer("gpt-oss", 2, count=4)
    inputs, kept = [x.half().requires_grad_() for x in inputs], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        ours(*inputs)
    large = {x.data_ptr() for x in kept if x.numel() >= inputs[3].numel()}
    assert large == {x.data_ptr() for x in inputs[2:4]}


@pytest.mark.parametrize("kind", ["gate apart", "gpt-oss"])
def test_weight_gradients_are_added_straight_into_the_masters(trusted, kind):
    ours, by_hand, (tokens, weights, *stacks) = layer(kind, 0, count=20)
    flipped = [not stack.is_contiguous() for stack in stacks]
    masters = [
        (x.mT if f else x).clone().requires_grad_() for x, f in zip(stacks, flipped, strict=True)
    ]
    earlier, calls = [torch.full_like(master, 4096.0) for master in masters], []
    for master, grad in zip(masters, earlier, strict=True):
        master.grad = grad.clone()
        master.register_post_accumulate_grad_hook(calls.append)
    places = [master.grad.data_ptr() for master in masters]

    def as_stacks(tensors):
        return [x.mT if f else x for x, f in zip(tensors, flipped, strict=True)]

    copies = as_stacks([rounded(master, master.detach().half(), True) for master in masters])
    sum(ours(tokens.half(), weights, *copies).sum() for _ in range(2)).backward()
    loss = 2 * by_hand(tokens, weights, *as_stacks(masters)).sum()
    added = {n: master.grad - 4096 for n, master in enumerate(masters)}  # fp16 would lose these.
    assert_tensors_equal(added, dict(enumerate(torch.autograd.grad(loss, masters))), 3e-3)
    assert [master.grad.data_ptr() for master in masters] == places
    assert len(calls) == len(masters)


@pytest.mark.parametrize(
    "variant", [(1, 0, 0, 1), integration((2, 1, 1, 0)), integration((3, 0, 0, 0))], ids=str
)
def test_all_tilings_give_the_same_bits(device, request, monkeypatch, variant):
    if device == "cpu":
        request.getfixturevalue("interpreter")
    case = CASES["experts"](Draws(torch.device(device)), *variant, 0, 72, 136, 12)
    inputs, every, tried = [x.half() for x in case.inputs], tilings_module.candidates, set()

    def with_tiling(number):
        def only(kernel, *arguments):
            found = every(kernel, *arguments)
            tried.add(found[number % len(found)])
            return [found[number % len(found)]]

        monkeypatch.setattr(tilings_module, "candidates", only)
        return outcome(case.kernel, inputs)

    first = with_tiling(0)
    for number in range(1, max(map(len, tilings_module.TILINGS.values()))):
        torch.testing.assert_close(with_tiling(number), first, rtol=0, atol=0)
    if launch.device_of(torch.device(device)).is_recent():
        assert tried >= {tiling for some in tilings_module.TILINGS.values() for tiling in some}


def test_a_gpu_keeps_the_fastest_tiling_that_runs_and_gives_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_CACHE", str(tmp_path))
    slow, wrong, broken, fast = tilings = [tilings_module.Tiling(stages=n) for n in range(4)]
    clock, result = [0], torch.zeros(4)
    monkeypatch.setattr(tilings_module.time, "perf_counter", lambda: clock[0])

    def run(tiling, writes):
        clock[0] += {slow: 9, wrong: 1, fast: 5}[tiling]
        writes[0].fill_(1.5 if tiling == wrong else 1)

    def chosen():
        monkeypatch.setattr(tilings_module, "_chosen", {})
        return tilings_module.choose(("a GPU", "a shape"), tilings, run, [result])

    assert chosen() == fast != broken and not result.any()
    timed, (cached,) = clock[0], tmp_path.glob("tilings/*")
    assert chosen() == fast and clock[0] == timed
    cached.write_text("{")
    assert chosen() == fast and json.loads(cached.read_text())["version"] == 1


@pytest.mark.integration
def test_timing_at_first_use_leaves_the_result_as_it_was(interpreter, tmp_path, monkeypatch):
    case = CASES["experts"](Draws(torch.device("cpu")), 1, 0, 0, 0, 0, 72, 72, 4)
    inputs = [x.half() for x in case.inputs]
    untimed = outcome(case.kernel, inputs)
    monkeypatch.setenv("SHOAL_CACHE", str(tmp_path))
    for name, value in {"WORTH_TIMING": 0, "_ROUNDS": 1, "_chosen": {}}.items():
        monkeypatch.setattr(tilings_module, name, value)
    torch.testing.assert_close(outcome(case.kernel, inputs), untimed, rtol=0, atol=0)
    assert len(list(tmp_path.glob("tilings/*"))) == 6
