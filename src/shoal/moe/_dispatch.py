"""Takes tokens to the ranks that own their experts, and brings the results back.

A token travels to a rank once, however many of that rank's experts it chose.
Shapes: T tokens, K choices per token, H hidden.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from shoal.kernels._experts import ExpertWeights
from shoal.moe import _loans
from shoal.moe._gates import count_choices
from shoal.parallel._collectives import all_gather, all_to_all
from shoal.parallel._group import Group
from shoal.parallel._transport import shared_channel


def dispatch_and_combine(
    tokens: Tensor,
    choices: Tensor,
    weights: Tensor,
    experts: ExpertWeights,
    run: Callable[[Tensor, Tensor, Tensor, ExpertWeights], Tensor],
    group: Group,
) -> Tensor:
    """Sum, for tokens (T, H), what `run` gives on each rank for its share of choices (T, K).

    A rank with no tokens must still get here, and run backward, or its peers wait forever.
    """
    held, borrowed, staying = len(experts.up), None, choices
    loans, counts = _survey(choices, held, group)
    if loans:
        choices, staying = _loans.split_choices(choices, loans, group.rank)
        counts = all_gather(_wanted(choices, held, group).sum(1)[None], group=group, check=False)
        experts, borrowed = _loans.lend(experts, loans, group)
    send, receive = torch.stack([counts[group.rank], counts[:, group.rank]]).tolist()

    destinations, rows = _wanted(choices, held, group).nonzero(as_tuple=True)
    local_choices = choices.index_select(0, rows) - held * destinations[:, None]
    local_choices = torch.where((local_choices >= 0) & (local_choices < held), local_choices, -1)
    # Expert numbers are exact in the weights' dtype, which is fp32 or wider.
    routes = torch.cat([weights.index_select(0, rows), local_choices.to(weights.dtype)], dim=1)
    arrived, routes = _exchange([tokens.index_select(0, rows), routes], send, receive, group)
    their_weights, their_choices = routes.chunk(2, dim=1)
    results = run(arrived, their_choices.detach().long(), their_weights, experts)
    total = torch.zeros_like(tokens)
    # Between the two exchanges, so that it takes the place of waiting, in backward too.
    if borrowed is not None and len(borrowed.up):
        total += run(tokens, staying, weights, borrowed)
    (returned,) = _exchange([results], receive, send, group)
    return total.index_add_(0, rows, returned)


def _wanted(choices: Tensor, held: int, group: Group) -> Tensor:
    """(ranks, T) mask of the tokens that go to each rank."""
    ranks = torch.arange(group.size, device=choices.device)
    return (choices.div(held, rounding_mode="floor") == ranks[:, None, None]).any(2)


def _survey(choices: Tensor, held: int, group: Group) -> tuple[list[_loans.Loan], Tensor]:
    """The loans, and without them, how many tokens (ranks, ranks) each rank has for each."""
    # Loans differ from step to step, which a compiled graph cannot.
    compiled = choices.new_full((1,), torch.compiler.is_compiling())
    demand = count_choices(choices[None], held * group.size)[0]
    mine = torch.cat([_wanted(choices, held, group).sum(1), demand, compiled])
    everyones = all_gather(mine[None], group=group, check=False).cpu()
    counts, demand, compiled = everyones.split([group.size, len(demand), 1], dim=1)
    if torch.compiler.is_compiling() or compiled.any():
        return [], counts
    cost = _loans.COST_IN_MEMORY if shared_channel(mine, group) else _loans.COST_BY_NETWORK
    return _loans.plan_loans(demand.numpy(), cost), counts


def _exchange(
    parts: list[Tensor], send: list[int], receive: list[int], group: Group
) -> list[Tensor]:
    """Send the rows of several matrices, in one message if they share a dtype."""
    if len(parts) == 1 or len({part.dtype for part in parts}) > 1:
        return [all_to_all(part, send, receive, group, check=False) for part in parts]
    joined = all_to_all(torch.cat(parts, dim=1), send, receive, group, check=False)
    return list(joined.split([part.shape[1] for part in parts], dim=1))
