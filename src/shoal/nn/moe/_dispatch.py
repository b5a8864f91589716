"""Takes tokens to the ranks that own their experts, and brings the results back.

A token travels to a rank once, however many of that rank's experts it chose.
Shapes: T tokens, K choices per token, H hidden.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from shoal.distributed import Group, all_gather, all_to_all


def dispatch_and_combine(
    tokens: Tensor,
    choices: Tensor,
    weights: Tensor,
    held: int,
    run: Callable[[Tensor, Tensor, Tensor], Tensor],
    group: Group,
) -> Tensor:
    """Sum, for tokens (T, H), what `run` gives on each rank for its share of choices (T, K).

    Each rank has `held` experts. One with no tokens must still get here, and run backward, or its
    peers wait forever.
    """
    ranks = torch.arange(group.size, device=choices.device)
    wanted = (choices.div(held, rounding_mode="floor") == ranks[:, None, None]).any(2)  # (ranks, T)
    counts = all_gather(wanted.sum(1)[None], group=group, check=False)
    send, receive = torch.stack([counts[group.rank], counts[:, group.rank]]).tolist()

    destinations, rows = wanted.nonzero(as_tuple=True)
    local_choices = choices.index_select(0, rows) - held * destinations[:, None]
    local_choices = torch.where((local_choices >= 0) & (local_choices < held), local_choices, -1)
    # Expert numbers are exact in the weights' dtype, which is fp32 or wider.
    routes = torch.cat([weights.index_select(0, rows), local_choices.to(weights.dtype)], dim=1)
    arrived, routes = _exchange([tokens.index_select(0, rows), routes], send, receive, group)
    their_weights, their_choices = routes.chunk(2, dim=1)
    results = run(arrived, their_choices.detach().long(), their_weights)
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
