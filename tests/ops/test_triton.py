"""The Triton kernels in Triton's interpreter, and on a GPU, against plain torch in fp64."""

import logging

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import shoal
from shoal.ops import ExpertWeights, Routed, adapted_linear, backends, dropout, grouped_experts
from shoal.ops.cases import CASES, Draws, outcome
from shoal.ops.experts import plain_experts
from shoal.ops.keyed_dropout import kept
from shoal.ops.triton import dropout as dropout_module
from shoal.ops.triton.rows import sort_routes
from tests.closeness import assert_tensors_equal

CPU = torch.device("cpu")
VARIANTS = [
    ("experts", 3, 0, 0, 0, 0, 72, 136, 100),
    ("experts", 0, 1, 1, 1, 0, 19, 27, 100),
    ("rms_norm",),
    ("rms_norm", 4100),
    ("rotary",),
    ("rotary", 64, 32, 1),
    ("rows",),
    ("dropout",),
    ("attention", 64),
    ("attention", 10),
    ("cross_entropy",),
]


def assert_near(kernel, reference, inputs, dtype):
    inputs = [x.to(dtype) for x in inputs]
    expected = outcome(reference, [x.double() for x in inputs])
    actual = outcome(kernel, inputs)
    # The interpreter cuts bf16 off where a GPU rounds it, which doubles the error.
    tolerance = 3 * torch.finfo(dtype).eps
    assert_tensors_equal(dict(enumerate(actual)), dict(enumerate(expected)), tolerance)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_kernel_and_its_gradients_in_the_interpreter(interpreter, variant, dtype):
    assert_near(*CASES[variant[0]](Draws(CPU), *variant[1:]), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_kernel_on_a_gpu_is_right_and_repeats_itself_exactly(gpu, variant):
    case = CASES[variant[0]](Draws(torch.device(gpu)), *variant[1:])
    assert_near(*case, torch.float16)
    inputs = [x.bfloat16() for x in case.inputs]
    torch.testing.assert_close(*(outcome(case.kernel, inputs) for _ in "ab"), rtol=0, atol=0)


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 150), st.integers(1, 4), st.integers(1, 40))
def test_routes_are_sorted_stably(interpreter, tokens, top_k, experts):
    choices = torch.randint(-1, experts, (tokens, top_k))
    flat = choices.flatten().numpy()
    order = np.argsort(flat, stable=True)[(flat < 0).sum() :]
    routes = sort_routes(choices, experts, len(order))
    assert routes.order.tolist() == order.tolist()
    assert routes.bounds.diff().tolist() == np.bincount(flat[order], minlength=experts).tolist()
    assert routes.places.flatten()[order].tolist() == list(range(len(order)))
    assert torch.equal(routes.places < 0, choices < 0)
    bounds, listed = routes.bounds.tolist(), routes.tiles[1:].view(-1, 2)[: routes.tiles[0]]
    tiles = [[e, row] for e in range(experts) for row in range(bounds[e], bounds[e + 1], 128)]
    assert listed.tolist() == tiles


@pytest.fixture
def trusted(interpreter, monkeypatch):
    monkeypatch.setattr(backends, "_is_sound", lambda *_: True)


@pytest.mark.parametrize(
    "choices",
    [[[1, -1]] * 300, [[-1, -1]] * 3, [], [[0, 1]]],
    ids=["all to one", "all dropped", "no tokens", "one token"],
)
def test_experts_take_any_routing_in_as_many_rows_as_are_chosen(trusted, choices):
    choices = torch.tensor(choices, dtype=torch.int64).view(-1, 2)
    inputs = [torch.randn(len(choices), 16), torch.rand(len(choices), 2)]
    inputs += [torch.randn(2, 16, 16) / 4 for _ in range(3)]

    def kernel(tokens, weights, *stacks):
        routes = int((choices >= 0).sum())
        out = grouped_experts(tokens, Routed(choices, weights, routes), ExpertWeights(*stacks))
        assert type(out.grad_fn).__name__ == "_ExpertsBackward"
        return out

    def reference(tokens, weights, *stacks):
        return plain_experts(tokens, Routed(choices, weights), ExpertWeights(*stacks))

    assert_near(kernel, reference, inputs, torch.float16)


def test_layer_under_autocast_follows_fp64_with_frozen_experts_too(trusted):
    layer = shoal.MoE(16, 24, 3, activation="gelu", shared_experts=1)
    layer.experts.down.requires_grad_(False)
    x = torch.randn(2, 9, 16)

    def gradients(dtype):
        layer.to(dtype).zero_grad()
        with torch.autocast("cpu", torch.float16):
            out = layer(x.to(dtype))
        out.square().sum().backward()
        return {
            name: None if p.grad is None else p.grad.clone() for name, p in layer.named_parameters()
        }

    assert_tensors_equal(gradients(torch.float32), gradients(torch.float64), 5e-3)


def test_an_adapter_adds_to_a_frozen_matmul_in_place(trusted):
    weight, bias = torch.randn(24, 16).half(), torch.randn(24).half()

    def kernel(x, a, b):
        out = adapted_linear(x, weight, bias, a.float(), b.float(), 0.5)
        assert "Adapted" in type(out.grad_fn).__name__
        return out

    def reference(x, a, b):
        return F.linear(x, weight + 0.5 * b @ a, bias.double())

    inputs = [torch.randn(2, 9, 16), torch.randn(3, 16), torch.randn(24, 3)]
    assert_near(kernel, reference, inputs, torch.float16)


def test_dropout_drops_the_very_elements_that_other_devices_do(trusted):
    keys = torch.randint(-(2**63), 2**63 - 1, (9,))
    out = dropout(torch.ones(9, 1500, dtype=torch.float16, requires_grad=True), keys, 0.25)
    assert "Keyed" in type(out.grad_fn).__name__
    assert torch.equal(out != 0, kept(keys[:, None], torch.arange(1500), 0.25))


@pytest.fixture
def unchecked(interpreter, monkeypatch):
    monkeypatch.setattr(logging.getLogger("shoal"), "propagate", True)
    backends._is_sound.cache_clear()
    yield
    backends._is_sound.cache_clear()


def missing(*_):
    raise ImportError("no triton")


@pytest.mark.parametrize(
    ("launch", "words"),
    [
        (
            lambda _, __, reads, writes, *___: writes[0].copy_(reads[0]),
            "differs from its reference",
        ),
        (
            lambda _, __, reads, writes, *___: writes[0].fill_(torch.nan),
            "differs from its reference",
        ),
        (missing, "does not run on cpu (ImportError('no triton'))"),
    ],
    ids=["wrong", "nan", "broken"],
)
def test_faulty_kernel_is_named_once_and_replaced(unchecked, monkeypatch, caplog, launch, words):
    monkeypatch.setattr(dropout_module, "launch", launch)
    x, keys = torch.ones(4, 64, dtype=torch.float16), torch.arange(4) << 40
    for _ in range(2):
        assert torch.equal(
            dropout(x, keys, 0.5), 2 * x * kept(keys[:, None], torch.arange(64), 0.5)
        )
    (message,) = caplog.messages
    assert f"kernel for dropout {words}" in message


def test_check_passes_inside_any_setting_and_leaves_the_generator_alone(unchecked, caplog):
    x, state = torch.ones(4, 64, dtype=torch.float16), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        dropout(x, torch.arange(4), 0.5)
    assert "Keyed" in type(dropout(x.requires_grad_(), torch.arange(4), 0.5).grad_fn).__name__
    assert not caplog.messages
    assert torch.equal(torch.get_rng_state(), state)


def test_kernels_can_be_turned_off(trusted, monkeypatch):
    monkeypatch.setenv("SHOAL_KERNELS", "0")
    x = torch.ones(4, 64, dtype=torch.float16, requires_grad=True)
    assert "Keyed" not in type(dropout(x, torch.arange(4), 0.5).grad_fn).__name__


def test_compiled_layer_is_one_graph_with_the_same_gradients(unchecked):
    def run(call):
        x = torch.randn(3, 5, 16, generator=torch.Generator().manual_seed(1)).requires_grad_()
        with torch.autocast("cpu", torch.float16):
            loss = F.mse_loss(call(x), x.detach()) + shoal.aux_loss(layer)
        return torch.autograd.grad(loss, [x, *layer.parameters()])

    layer = shoal.MoE(16, 16, 2, gate="sigmoid")
    torch.compiler.reset()
    compiled = run(torch.compile(layer, backend="aot_eager", fullgraph=True))
    torch.testing.assert_close(compiled, run(layer))
