"""Each compiled kernel against its plain torch version, run in fp64."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from shoal.devices.kinds import CPU, CUDA
from shoal.ops import GELU, SWIGLU, ExpertWeights, Routed, grouped_experts
from shoal.ops.cross_entropy import linear_cross_entropy, plain_linear_cross_entropy
from shoal.ops.keyed_dropout import dropout
from shoal.ops.matmuls import linear
from shoal.ops.moments import linear_and_moments, plain_linear_and_moments
from shoal.ops.norms import rms_norm
from shoal.ops.numba import runtime
from shoal.ops.numba.cross_entropy import IGNORED
from shoal.ops.numba.matmul import matmul
from shoal.ops.rotary import rotate
from shoal.random.draws import random_words
from tests.closeness import assert_tensors_equal


def outcome(function, inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*leaves)
    pull = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    grads = torch.autograd.grad(out, leaves, pull.to(out))
    return {"out": out.cpu(), **{f"grad {place}": g.cpu() for place, g in enumerate(grads)}}


def assert_matches(compiled, plain, *inputs, tolerance=2e-6):
    expected = outcome(plain, [tensor.cpu().double() for tensor in inputs])
    assert_tensors_equal(outcome(compiled, inputs), expected, tolerance)


@given(st.integers(1, 110), st.integers(1, 700), st.integers(1, 300), st.booleans(), st.booleans())
def test_matmul_takes_any_shape_and_transposition(height, depth, width, flip_left, flip_right):
    left = torch.randn(depth, height).T if flip_left else torch.randn(height, depth)
    right = torch.randn(width, depth).T if flip_right else torch.randn(depth, width)
    start = torch.randn(height, width)
    expected = start.double() + left.double() @ right.double()
    actual = matmul(left, right, start, add=True)
    torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=1e-4)


@given(
    st.integers(1, 66), st.sampled_from([32, 96, 1568, 3104]), st.integers(1, 21), st.booleans(),
    st.sampled_from([torch.float32, torch.bfloat16]),
)  # fmt: skip
def test_matmul_of_few_rows_by_a_weight_as_it_lies(height, depth, width, add, dtype):
    left, right = torch.randn(height, depth), torch.randn(width, depth).to(dtype).T
    start = torch.randn(height, width) if add else torch.full((height, width), torch.nan)
    expected = left.double() @ right.double() + (start if add else 0)
    actual = matmul(left, right, start, add=add)
    torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=2e-4)


def test_linear(threads):
    inputs = torch.randn(3, 23, 37), torch.randn(75, 37), torch.randn(75)
    assert_matches(linear, F.linear, *inputs)


@pytest.mark.parametrize(
    "shape", [(900, 9, 7), (9, 900, 7), (9, 7, 900)], ids=["rows", "depth", "columns"]
)
def test_matmul_adds_whichever_side_its_threads_split(threads, shape):
    left, right, start = torch.randn(shape[:2]), torch.randn(shape[1:]), torch.randn(shape[::2])
    expected = start.double() + left.double() @ right.double()
    torch.testing.assert_close(
        matmul(left, right, start, add=True).double(), expected, rtol=0, atol=1e-4
    )


def test_linear_and_moments(threads):
    def joined(function):
        return lambda *inputs: torch.cat(function(*inputs), 1)

    inputs = torch.randn(37, 5, 17), torch.randn(9, 85)
    assert_matches(joined(linear_and_moments), joined(plain_linear_and_moments), *inputs)


def test_rms_norm(threads):
    inputs = torch.randn(3, 11, 37), torch.randn(37)
    assert_matches(
        lambda x, w: rms_norm(x, w, 1e-5), lambda x, w: F.rms_norm(x, (37,), w, 1e-5), *inputs
    )


@pytest.mark.parametrize(("positions", "halves", "pairs"), [(7, 1, 5), (21, 2, 3)])
def test_rotary(threads, positions, halves, pairs):
    cos, sin = torch.randn(2, positions, halves, pairs)

    def by_hand(x):
        along, across = (a.expand(-1, 2, -1).reshape(-1, 7, 1, 2 * pairs) for a in (cos, sin))
        turning, partners = x[..., : 2 * pairs], [-x[..., pairs : 2 * pairs], x[..., :pairs]]
        return torch.cat(
            [turning * along + torch.cat(partners, 3) * across, x[..., 2 * pairs :]], 3
        )

    for dtype in (torch.float32, torch.float64):
        x = torch.randn(3, 7, 2, 10, dtype=dtype)
        assert_matches(lambda x: rotate(x, cos.to(x), sin.to(x)), by_hand, x)


def test_cross_entropy_with_ignored_targets(threads):
    targets = torch.randint(301, (700,)).masked_fill(torch.rand(700) < 0.2, IGNORED)
    assert_matches(
        lambda x, w: linear_cross_entropy(x, w, targets),
        lambda x, w: plain_linear_cross_entropy(x, w, targets),
        torch.randn(700, 19),
        torch.randn(301, 19),
    )


def test_cross_entropy_refuses_a_target_outside_the_classes():
    with pytest.raises(IndexError):
        linear_cross_entropy(torch.randn(2, 3), torch.randn(5, 3), torch.tensor([1, 5]))


def test_cross_entropy_lets_nan_through():
    x = torch.randn(4, 3)
    x[2, 1] = torch.nan
    assert linear_cross_entropy(x, torch.randn(50, 3), torch.arange(4)).isnan()


def expert_case(gated, routing, hidden=19, width=27, count=900):
    choices = torch.rand(count, 5).argsort()[:, :2]
    if routing == "all to one":
        choices = torch.tensor([3, -1]).expand(count, 2)
    elif routing == "some dropped":
        choices = choices.masked_fill((torch.rand(count, 2) < 0.3) | (choices == 0), -1)
    stacks = {"up": (width, hidden), "down": (hidden, width)}
    stacks |= {"gate": (width, hidden)} if gated else {"up_bias": (width,), "down_bias": (hidden,)}
    tensors = [torch.randn(5, *shape) / 4 for shape in stacks.values()]

    def run(tokens, weights, *values):
        experts = ExpertWeights(**dict(zip(stacks, values, strict=True)))
        routed = Routed(choices.to(tokens.device), weights)
        return grouped_experts(tokens, routed, experts, SWIGLU if gated else GELU)

    return run, (torch.randn(count, hidden), torch.rand(count, 2), *tensors)


@pytest.mark.parametrize("routing", ["even", "all to one", "some dropped"])
@pytest.mark.parametrize("gated", [True, False], ids=["swiglu", "gelu"])
def test_experts(threads, gated, routing):
    run, inputs = expert_case(gated, routing)
    assert "Fused" in type(run(inputs[0].requires_grad_(), *inputs[1:]).grad_fn).__name__
    assert_matches(run, run, *inputs)


def test_experts_without_openmp(threads, monkeypatch):
    monkeypatch.setattr(runtime, "_torch_openmp", lambda: None)
    run, inputs = expert_case(True, "even")
    assert_matches(run, run, *inputs)


@pytest.mark.parametrize("gated", [True, False], ids=["swiglu", "gelu"])
def test_grouped_product_of_cuda_in_bf16(gated, device, monkeypatch):
    monkeypatch.setenv("SHOAL_KERNELS", "0")
    monkeypatch.setattr(CPU, "grouped_matmul", staticmethod(CUDA().grouped_matmul))
    run, inputs = expert_case(gated, "some dropped", hidden=16, width=32)

    def grouped(*tensors):
        with torch.autocast(device, torch.bfloat16):
            return run(*tensors)

    assert_matches(grouped, run, *(tensor.to(device) for tensor in inputs), tolerance=2e-2)


SOFTMAXES = """
import sys, torch
from shoal.ops import attention, linear_cross_entropy, softmax_
torch.manual_seed(0)
x, weight, query = torch.randn(500, 16), torch.randn(300, 16), torch.randn(2, 150, 2, 8)
targets, scores = torch.randint(300, (500,)), torch.randn(50, 333)
uses = {
    "a": lambda: attention(query, query, query),
    "c": lambda: torch.autograd.grad(linear_cross_entropy(x, weight, targets), x)[0],
    "s": lambda: (softmax_(scores), scores)[1],
}
x.requires_grad_()
print(sorted((name, uses[name]().tolist()) for name in sys.argv[1]))
"""


@pytest.mark.integration
def test_results_do_not_depend_on_the_order_in_which_kernels_were_compiled(tmp_path):
    def results(order, cache):
        variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / cache)}
        words = [sys.executable, "-c", SOFTMAXES, order]
        return hash(subprocess.check_output(words, env=variables, timeout=200))

    assert results("acs", "one") == results("cas", "other") == results("sac", "other")


def test_failure_on_a_thread_reaches_the_caller(threads):
    def job(part, start, stop):
        if part == 2:
            raise ValueError("from part 2")

    with pytest.raises(ValueError, match="from part 2"):
        runtime.run_parts([0, 1, 2, 3], job)


@pytest.mark.skipif("OpenMP" not in torch.__config__.parallel_info(), reason="no OpenMP in torch")
def test_torch_still_exposes_its_openmp():
    assert runtime._torch_openmp().omp_get_max_threads() == torch.get_num_threads()


def test_cross_entropy_with_a_bias(threads):
    targets = torch.randint(31, (600,))
    assert_matches(
        lambda x, w, b: linear_cross_entropy(x, w, targets, b),
        lambda x, w, b: F.cross_entropy(F.linear(x, w, b), targets, reduction="sum"),
        *(torch.randn(600, 19), torch.randn(31, 19), torch.randn(31)),
    )


def test_dropout(threads):
    def drop(x):
        return dropout(x, torch.arange(-20, 20) * 0x1234567890ABCDEF, 0.3)

    assert_matches(drop, drop, torch.randn(40, 77))


def test_dropout_keeps_its_share_independently_and_preserves_the_mean():
    out = dropout(torch.ones(2000, 512), random_words(0, torch.arange(2000)), 0.1)
    assert (out == 0).float().mean() == pytest.approx(0.1, abs=1e-3)
    assert out.mean() == pytest.approx(1, abs=2e-3)
    for shifted in (out.roll(1, 0), out.roll(1, 1), out.roll(256, 1)):
        assert ((out - 1) * (shifted - 1)).mean().abs() < 5e-4
