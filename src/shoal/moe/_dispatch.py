"""Takes tokens to the ranks that own their experts, and brings the results back.

A token travels to a rank once, however many of that rank's experts it chose.
Shapes: T tokens, K choices per token, H hidden.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from shoal.parallel._collectives import all_to_all
from shoal.parallel._group import Group


def dispatch_and_combine(
    tokens: Tensor,
    choices: Tensor,
    weights: Tensor,
    run_local: Callable[[Tensor, Tensor, Tensor], Tensor],
    experts_per_rank: int,
    group: Group,
) -> Tensor:
    """Sum, for tokens (T, H), what `run_local` gives on each rank for its share of choices (T, K).

    A rank with no tokens must still get here, and run backward, or its peers wait forever.
    """
    owners = choices.div(experts_per_rank, rounding_mode="floor")
    ranks = torch.arange(group.size, device=tokens.device)
    wanted = (owners == ranks[:, None, None]).any(2)
    destinations, rows = wanted.nonzero(as_tuple=True)
    counts = wanted.sum(1)
    due = all_to_all(counts, receive=[1] * group.size, group=group, check=False)
    send, receive = torch.stack([counts, due]).tolist()

    theirs = owners[rows] == destinations[:, None]
    local_choices = torch.where(theirs, choices[rows] % experts_per_rank, -1)
    # Expert numbers are exact in the weights' dtype, which is fp32 or wider.
    routes = torch.cat([weights.index_select(0, rows), local_choices.to(weights.dtype)], dim=1)
    arrived, routes = _exchange([tokens.index_select(0, rows), routes], send, receive, group)
    their_weights, their_choices = routes.chunk(2, dim=1)
    results = run_local(arrived, their_choices.detach().long(), their_weights)
    (returned,) = _exchange([results], receive, send, group)
    return torch.zeros_like(tokens).index_add_(0, rows, returned)


def _exchange(
    parts: list[Tensor], send: list[int], receive: list[int], group: Group
) -> list[Tensor]:
    """Send the rows of several matrices, in one message if they share a dtype."""
    if len(parts) == 1 or len({part.dtype for part in parts}) > 1:
        return [all_to_all(part, send, receive, group, check=False) for part in parts]
    joined = all_to_all(torch.cat(parts, dim=1), send, receive, group, check=False)
    return list(joined.split([part.shape[1] for part in parts], dim=1))
