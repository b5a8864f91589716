"""Evens out a step's work: a busy rank lends copies of experts to ranks that would wait for it.

A borrower runs some of its own tokens through the copy, and sends the copy's gradient back. The
sums are the same, in another order. A route is one token's visit to one expert.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shoal.kernels._experts import ExpertWeights
from shoal.kernels._runtime import Array
from shoal.parallel import _transport as transport
from shoal.parallel._group import Group

# Moving an expert there and its gradient back takes as long as about this many routes through it.
# The first is measured; the second is reckoned for a GPU of 400 TFLOP/s with 300 GB/s.
COST_IN_MEMORY, COST_BY_NETWORK = 160, 2048


class Loan(NamedTuple):
    lender: int
    borrower: int
    expert: int
    """Counted over all ranks."""
    routes: int


def plan_loans(demand: Array, cost: int) -> list[Loan]:
    """For the routes (ranks, experts) that start on each rank. Each loan costs both sides `cost`.

    The busiest rank takes the loan that shortens its work the most, for as long as one does.
    """
    ranks, held = len(demand), demand.shape[1] // len(demand)
    demand, loans = demand.copy(), list[Loan]()
    work = demand.sum(0).reshape(ranks, held).sum(1)
    while True:
        lender = int(work.argmax())
        offers = demand[:, lender * held : (lender + 1) * held]
        routes = np.minimum(offers, (work[lender] - work[:, None]) // 2)
        borrower, place = divmod(int(routes.argmax()), held)
        if (moved := int(routes[borrower, place])) <= cost:
            return sorted(loans)
        loans.append(Loan(lender, borrower, lender * held + place, moved))
        offers[borrower, place] = 0
        work[lender] += cost - moved
        work[borrower] += cost + moved


def split_choices(choices: Tensor, loans: Sequence[Loan], rank: int) -> tuple[Tensor, Tensor]:
    """The choices that go to their experts' owners, and those that stay, numbered by their loan."""
    staying = torch.full_like(choices, -1)
    for number, loan in enumerate(loan for loan in loans if loan.borrower == rank):
        chosen = choices == loan.expert
        early = chosen.flatten().cumsum(0).view_as(choices) <= loan.routes
        staying.masked_fill_(chosen & early, number)
    return choices.masked_fill(staying >= 0, -1), staying


def lend(
    experts: ExpertWeights, loans: Sequence[Loan], group: Group
) -> tuple[ExpertWeights, ExpertWeights]:
    """This rank's own experts, which it must use in place of `experts`, and the borrowed ones."""
    lent = [loan for loan in loans if loan.lender == group.rank]
    lenders = [loan.lender for loan in loans if loan.borrower == group.rank]
    send = [sum(loan.borrower == rank for loan in lent) for rank in range(group.size)]
    receive = [lenders.count(rank) for rank in range(group.size)]
    places = [loan.expert % len(experts.up) for loan in lent]
    both = [
        (None, None) if stack is None else _Lend.apply(stack, places, send, receive, group)
        for stack in experts
    ]
    own, borrowed = zip(*both, strict=True)
    return ExpertWeights(*own), ExpertWeights(*borrowed)


class _Lend(torch.autograd.Function):
    """The stack passes through, so that its gradient comes here and is added to in place."""

    @staticmethod
    def forward(
        ctx: Any, stack: Tensor, places: list[int], send: list[int], receive: list[int],
        group: Group,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        ctx.plan = places, send, receive, group
        copies = stack.index_select(0, torch.tensor(places, dtype=torch.int64, device=stack.device))
        return stack.detach(), transport.all_to_all(copies, send, receive, group)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, for_borrowed: Tensor) -> tuple[Tensor | None, ...]:
        places, send, receive, group = ctx.plan
        returned = transport.all_to_all(for_borrowed.contiguous(), receive, send, group)
        for place, part in zip(places, returned, strict=True):
            grad[place] += part
        return grad, None, None, None, None
