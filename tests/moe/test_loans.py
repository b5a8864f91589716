"""Ranks that lend each other experts, against one process."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch import nn
from torch.utils.checkpoint import checkpoint

import shoal
from shoal.moe import _experts, _loans
from tests.closeness import assert_tensors_equal
from tests.parallel.test_splits import gradients


def work_after(demand, loans, cost):
    work = demand.sum(0).reshape(len(demand), -1).sum(1)
    for loan in loans:
        work[loan.lender] += cost - loan.routes
        work[loan.borrower] += cost + loan.routes
    return work


@given(arrays(np.int64, (4, 8), elements=st.integers(0, 500)), st.integers(0, 100))
def test_loans_can_be_carried_out_and_never_lengthen_the_step(demand, cost):
    loans = _loans.plan_loans(demand, cost)
    assert len({(loan.borrower, loan.expert) for loan in loans}) == len(loans)
    for loan in loans:
        assert loan.lender == loan.expert // 2 != loan.borrower
        assert cost < loan.routes <= demand[loan.borrower, loan.expert]
    assert work_after(demand, loans, cost).max() <= work_after(demand, [], cost).max()


def test_even_routing_needs_no_loan():
    assert not _loans.plan_loans(np.full((4, 8), 1000), 0)


class Block(nn.Module):
    def __init__(self, activation, recompute):
        super().__init__()
        self.moe = shoal.MoE(6, 10, 8, 2, gate="sigmoid", activation=activation)
        self.recompute = recompute

    def forward(self, x):
        return x + (checkpoint(self.moe, x, use_reentrant=False) if self.recompute else self.moe(x))


def skewed_step(layout, sizes, activation, dtype, recompute=False):
    """Every token wants expert 0 in the first block. Returns the routes that ran here."""
    mesh = shoal.init(layout)
    torch.manual_seed(0)
    alone = nn.Sequential(*(Block(activation, recompute) for _ in range(2))).to(dtype)
    alone[0].moe.router.bias[0] = alone[1].moe.router.bias[6:] = 10
    alone[1].moe.experts.up.requires_grad_(False)
    model = shoal.parallelize(copy.deepcopy(alone), mesh)
    batch = torch.randn(2, sum(sizes), 16, 6, dtype=dtype)
    expected = shoal.forward_backward(alone, tuple(batch), nn.MSELoss())
    routes, apply = [], _experts._apply

    def counted(tokens, choices, *rest):
        routes.append(int((choices >= 0).sum()))
        return apply(tokens, choices, *rest)

    mine = [tensor.split(sizes)[mesh.data_rank] for tensor in batch]
    with (
        mock.patch.object(_loans, "COST_IN_MEMORY", 1),
        mock.patch.object(_loans, "COST_BY_NETWORK", 1),
    ):
        losses = shoal.forward_backward(model, mine, nn.MSELoss())
        with mock.patch.object(_experts, "_apply", counted), torch.no_grad():
            model(mine[0])
    tolerance = 1e-8 if dtype == torch.float64 else 1e-5
    assert float(losses["loss"]) == pytest.approx(float(expected["loss"]), rel=tolerance)
    wanted = {name: parameter.grad for name, parameter in alone.named_parameters()}
    assert_tensors_equal(gradients(model), wanted, tolerance)
    return sum(routes)


@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["plain", "kernels"])
@pytest.mark.parametrize(
    ("layout", "sizes"),
    [
        ("ep=4", [3, 0, 1, 2]),
        ("fsdp=2,ep=2", [2, 1, 2, 2]),
        ("dp=2,ep=2", [2, 2, 2, 2]),
        ("ep=2,tp=2", [2, 3]),
    ],
)
def test_gradients_equal_one_process(on, layout, sizes, activation, dtype):
    on(layout, skewed_step, layout, sizes, activation, dtype)


@pytest.mark.parametrize("recompute", [False, True])
def test_skewed_routing_leaves_the_ranks_equal_work(on, recompute):
    """The second block's 256 routes are all for rank 1, and most of the first's for rank 0."""
    assert on(2, skewed_step, "ep=2", [4, 4], "swiglu", torch.float64, recompute) == pytest.approx(
        [256, 256], abs=3
    )
