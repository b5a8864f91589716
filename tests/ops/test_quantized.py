"""Packing and decoding, and each back end's matmuls by quantized weights."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from shoal.ops import (
    E8M0,
    FP32,
    NF4,
    PACKINGS,
    Activation,
    ExpertWeights,
    Format,
    FrozenWeight,
    Lora,
    Routed,
    adapted_linear,
    backends,
    decode,
    grouped_experts,
    linear,
    pack_codes,
    pack_scales,
)
from shoal.ops.cases import Draws, outcome, quantized
from shoal.ops.frozen import plain_decode
from shoal.ops.triton import experts as triton_experts
from shoal.ops.triton import launch
from tests.ops.test_kernels import assert_matches
from tests.tiers import integration_except

FORMATS = {
    **PACKINGS,
    "mxfp4": Format("mxfp4", 32, E8M0),
    "block fp8": Format("fp8", 20, FP32, torch.float32),
    "bitsandbytes": Format("nf4", 4, FP32, torch.float16),
}
drawn = partial(quantized, Draws(torch.device("cpu")))


def round_trip(rows, name):
    form = PACKINGS[name]
    weight = FrozenWeight(pack_codes(rows, form), form, pack_scales(rows, form), form.table())
    return decode(weight, torch.float64)


@pytest.mark.parametrize(("outlier", "share"), [(1, 0.93), (30, 1.0)])
def test_nf4_loses_less_than_bitsandbytes_does(outlier, share):
    bnb = pytest.importorskip("bitsandbytes.functional")
    rows = (torch.randn(64, 512) * torch.randn(64, 1).exp()).bfloat16()
    rows[:, 7] *= outlier
    theirs = bnb.dequantize_4bit(*bnb.quantize_4bit(rows, quant_type="nf4"))
    assert bnb.get_4bit_type("nf4", device="cpu").tolist() == list(NF4)
    # Theirs has each scale in fp32, and ours in a byte.
    assert (round_trip(rows, "nf4") - rows).norm() <= share * (theirs.double() - rows).norm()


def test_nf4_takes_the_nearest_of_its_values():
    rows, form = torch.randn(5, 150), PACKINGS["nf4"]
    scales = form.decoded_scales(pack_scales(rows, form)).repeat_interleave(64, 1)[:, :150]
    choices = scales[..., None] * torch.tensor(NF4)
    nearest = choices.gather(2, (choices - rows[..., None]).abs().argmin(2, keepdim=True))
    assert round_trip(rows, "nf4").equal(nearest[..., 0].bfloat16().double())


def test_fp8_keeps_four_bits_of_each_value_and_the_largest_too():
    rows = (torch.rand(9, 300) + 0.1) * 2.0 ** torch.arange(-20, 25, 5)[:, None]
    rows[0, :3] = torch.tensor([448, 448.01, -447.99]) * 2.0**-20
    assert ((round_trip(rows, "fp8") - rows).abs() <= rows.abs() / 16).all()


@pytest.mark.parametrize("name", PACKINGS)
def test_zeros_stay_zeros(name):
    rows = torch.zeros(3, 256)
    rows[1, 200], rows[2, 0] = 2.0, 1e-38
    assert round_trip(rows, name)[:2].equal(rows[:2].double())
    assert round_trip(rows, name)[2].abs().max() < 1e-37


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("outputs", "inputs", "first"), [(300, 700, 0), (9, 142, 38), (70, 4, 2)])
def test_the_cpu_kernel_decodes_as_it_packs(name, outputs, inputs, first):
    weight, bias = drawn(FORMATS[name], outputs, inputs, first=first), torch.randn(outputs)
    x, values = torch.randn(50, inputs - first), plain_decode(weight, torch.float64)
    assert "FusedLinear" in str(linear(x.requires_grad_(), weight).grad_fn.next_functions)
    for given, tolerance in ((x, 2e-6), (x.double(), 1e-12)):
        assert_matches(
            lambda x, bias: linear(x, weight, bias), lambda x, bias: F.linear(x, values, bias),
            given, bias.to(given), tolerance=tolerance,
        )  # fmt: skip


@pytest.mark.parametrize(("outputs", "inputs"), [(700, 40), (8, 700)])
def test_threads_share_out_the_outputs_or_the_inputs(threads, outputs, inputs):
    weight = drawn(FORMATS["nf4"], outputs, inputs)
    values = plain_decode(weight, torch.float64)
    assert_matches(lambda x: linear(x, weight), lambda x: x @ values.T, torch.randn(3, inputs))


def test_the_cpu_kernel_rounds_under_autocast():
    weight, x = drawn(FORMATS["block fp8"], 100, 700), torch.randn(40, 700)
    with torch.autocast("cpu"):
        ours = outcome(lambda x: linear(x, weight), [x])
        expected = outcome(lambda x: linear(x, plain_decode(weight, torch.float32)), [x])
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def experts_layer(name, device, count):
    """Return the experts on quantized stacks, the same on their values, and their inputs."""
    draw, choices = Draws(torch.device(device)), torch.randint(-1, 4, (count, 2))
    choices = choices.masked_fill(choices == 2, 4)  # An idle expert, in a run that has rows.
    stacks = [quantized(draw, FORMATS[name], 5, *shape) for shape in ((80, 32), (32, 40))]
    shapes = (80,), (32,), (3, 32), (80, 3), (3, 40), (32, 3)

    def run(stacks, tokens, weights, up_bias, down_bias, *factors):
        experts = ExpertWeights(*stacks, None, up_bias, down_bias)
        routed = Routed(choices.to(tokens.device), weights)
        return grouped_experts(tokens, routed, experts, Activation(), Lora(*factors, scale=0.5))

    inputs = [draw.normal(count, 32), draw.normal(count, 2)]
    inputs += [draw.normal(5, *shape) / 4 for shape in shapes]
    values = [plain_decode(stack, torch.float64).cpu() for stack in stacks]
    return partial(run, stacks), partial(run, values), inputs


@pytest.mark.parametrize("name", FORMATS)
def test_experts_on_the_cpu(name):
    ours, on_values, inputs = experts_layer(name, "cpu", 500)
    assert "Fused" in type(ours(inputs[0].requires_grad_(), *inputs[1:]).grad_fn).__name__
    assert_matches(ours, on_values, *inputs)
    assert_matches(ours, on_values, *(x.double() for x in inputs), tolerance=1e-12)


@pytest.fixture
def launched(device, request, monkeypatch):
    """The names of the Triton kernels that are started, on a GPU or in the interpreter."""
    if device == "cpu":
        request.getfixturevalue("interpreter")
    names, find = [], launch.find
    monkeypatch.setattr(backends, "_is_sound", lambda *_: True)
    monkeypatch.setattr(launch, "find", lambda name: names.append(name) or find(name))
    return names


@pytest.mark.parametrize("name", FORMATS)
def test_a_gpu_decodes_a_linear_layer_again_for_backward(device, launched, name):
    weight = quantized(Draws(torch.device(device)), FORMATS[name], 24, 208, first=48)
    values = plain_decode(weight, torch.float64).cpu()
    inputs = [torch.randn(shape).half().to(device) for shape in ((7, 160), (3, 160), (24, 3))]
    assert_matches(
        lambda x, a, b: adapted_linear(x, weight, None, a / 64, b, 0.5),
        lambda x, a, b: F.linear(x, values + 0.5 * b @ a / 64),
        *inputs, tolerance=5e-3,
    )  # fmt: skip
    assert launched == ["decode"] * 2


@pytest.mark.parametrize("name", integration_except(["nf4", "mxfp4", "block fp8"], "nf4"))
def test_a_gpu_decodes_a_few_experts_at_a_time(device, launched, monkeypatch, name):
    ours, on_values, inputs = experts_layer(name, device, 12)
    monkeypatch.setattr(triton_experts, "SCRATCH_BYTES", 3 * 2 * 80 * 32)
    assert_matches(ours, on_values, *(x.half() for x in inputs), tolerance=5e-3)
    assert launched.count("up_projection") >= 2 and launched.count("decode") == 6


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_backward_keeps_no_decoded_copy(dtype):
    (ours, _, inputs), weight = experts_layer("nf4", "cpu", 4), drawn(FORMATS["nf4"], 400, 32)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        linear(ours(*(x.to(dtype).requires_grad_() for x in inputs)), weight)
    assert kept and max(x.numel() for x in kept) < 5 * 32 * 40
