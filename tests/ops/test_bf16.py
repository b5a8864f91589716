"""The CPU's kernels under autocast to bf16, which round their operands and sum in fp32."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from shoal.devices import CPU, mixed_precision
from shoal.ops import Sequences, attention, backends, linear, work
from shoal.ops.cross_entropy import linear_cross_entropy
from shoal.ops.moments import linear_and_moments
from shoal.ops.numba.matmul import matmul
from shoal.ops.numba.vectors import FEATURES
from tests.closeness import assert_tensors_equal
from tests.ops.test_kernels import expert_case, outcome


@pytest.fixture(autouse=True)
def no_matrix_unit(monkeypatch):
    monkeypatch.setattr(backends, "HAS_MATRIX_UNIT", False)
    monkeypatch.setenv("SHOAL_KERNELS", "1")


def matrix(rows, columns, order):
    if order == "columns":
        return torch.randn(columns, rows).T
    return torch.randn(rows, columns) if order == "rows" else torch.randn(rows, 2 * columns)[:, ::2]


ORDERS = st.sampled_from(["rows", "columns", "neither"])
WIDTHS = st.integers(1, 300) | st.sampled_from([8, 72, 128, 264])


@given(st.integers(1, 110), st.integers(1, 1400), WIDTHS, ORDERS, ORDERS, st.booleans())
def test_product_is_that_of_the_rounded_operands(height, depth, width, first, second, narrow):
    left, right = matrix(height, depth, first), matrix(depth, width, second)
    start = torch.randn(height, width)
    expected = start.double() + left.bfloat16().double() @ right.bfloat16().double()
    actual = matmul(left, right.bfloat16() if narrow else right, start, add=True, rounds=True)
    torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=2e-4)


def test_product_rounds_ties_to_even_and_keeps_nan_and_infinity():
    all_ones = torch.tensor([-1, 0x7FFFFFFF], dtype=torch.int32).view(torch.float32)
    values = torch.cat([torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, torch.inf, 3.4e38]), all_ones])
    expected = torch.tensor([1, 1 + 2**-6, torch.inf, torch.inf, torch.nan, torch.nan])
    one = torch.ones(1, 1)
    for operands in ((values[:, None], one), (one, values[None])):
        actual = matmul(*operands, rounds=True).flatten()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@pytest.mark.skipif("+avx512bf16" not in FEATURES, reason="the other tests ran without them")
@pytest.mark.parametrize("absent", ["+avx512bf16", "+avx512"])
def test_product_on_a_processor_without_bf16_instructions(absent, tmp_path):
    features = FEATURES.replace(absent, f"-{absent[1:]}")
    settings = {"NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    tests = [sys.executable, "-m", "pytest", __file__, "-k", "test_product"]
    subprocess.run(tests, env=os.environ | settings, check=True, timeout=280)


def operation(name):
    targets = torch.randint(301, (600,))
    queries, keys = (Sequences.of(each, targets.device) for each in ([3, 150], [40, 170]))
    head = torch.randn(600, 19), torch.randn(301, 19) / 4, torch.randn(301)
    return {
        "linear": (linear, (torch.randn(3, 5, 37), torch.randn(7, 37), torch.randn(7))),
        "swiglu": expert_case(True, "some dropped"),
        "gelu": expert_case(False, "even"),
        "loss": (lambda x, w, b: linear_cross_entropy(x, w, targets, b), head),
        "losses": (lambda x, w, b: linear_cross_entropy(x, w, targets, b, summed=False), head),
        "causal": (attention, (torch.randn(3, 67, 4, 10), *torch.randn(2, 3, 67, 2, 10))),
        "packed": (
            lambda *inputs: attention(*inputs, keys, queries=queries, causal=False),
            (torch.randn(153, 2, 10), *torch.randn(2, 210, 2, 10)),
        ),
    }[name]


def under_autocast(function):
    return torch.autocast("cpu", torch.bfloat16)(function)


@pytest.mark.parametrize("name", ["linear", "swiglu", "gelu", "loss", "losses", "causal", "packed"])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_every_product_of_both_passes_is_rounded(name, stored, monkeypatch):
    function, inputs = operation(name)
    inputs, kinds = [tensor.to(stored) for tensor in inputs], []
    expected = outcome(function, [tensor.double() for tensor in inputs])
    monkeypatch.setattr(work, "listeners", [lambda _, dtype: kinds.append(dtype)])
    assert_tensors_equal(outcome(under_autocast(function), inputs), expected, 1e-2)
    assert len(kinds) >= 2 and set(kinds) == {torch.bfloat16}


def test_experts_keep_their_activations_in_bf16_and_a_nan_in_them_shows():
    function, (tokens, *rest) = expert_case(True, "even")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        under_autocast(function)(tokens.requires_grad_(), *rest)
    assert sum(x.dtype == torch.bfloat16 for x in saved) == 1
    tokens.detach()[3, 0] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    grad = outcome(under_autocast(function), (tokens, *rest))["grad 0"]
    assert grad.isnan().any(1).nonzero().tolist() == [[3]]


def test_layers_with_one_input_keep_one_rounded_copy_and_notice_a_change():
    x, saved = torch.randn(2, 20, 24), []
    weights = [torch.randn(16, 24, requires_grad=True) for _ in range(3)]
    first = x.clone()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        outs = [under_autocast(linear)(x, weight) for weight in weights[:2]]
        outs.append(under_autocast(linear)(x.mul_(3), weights[2]))
    assert len({each.data_ptr() for each in saved if each.dtype == torch.bfloat16}) == 2
    sum(outs).sum().backward()
    for weight, seen in zip(weights, (first, first, x), strict=True):
        torch.testing.assert_close(weight.grad[0], seen.bfloat16().float().sum((0, 1)))


def test_moments_round_only_their_product():
    rows, weight = torch.randn(37, 5, 17), torch.randn(9, 85)
    mapped, sums, _ = under_autocast(linear_and_moments)(rows, weight)
    rounded = (tensor.bfloat16().float() for tensor in (rows.flatten(1), weight))
    torch.testing.assert_close((mapped, sums), (F.linear(*rounded), rows.sum(1)))


def test_lists_of_operators_rule_and_other_function_modes_do_not():
    x, weight = torch.randn(2, 40, 40)
    with mixed_precision(CPU(), torch.bfloat16, denied=["linear"]), torch.device("cpu"):
        denied = linear(x, weight)
    with mixed_precision(CPU(), torch.bfloat16), torch.device("cpu"):
        usual = linear(x, weight)
    torch.testing.assert_close(denied, x @ weight.T)
    torch.testing.assert_close(usual, x.bfloat16().float() @ weight.bfloat16().float().T)
