"""Takes tokens to the ranks that own their experts, and brings the results back.

A token travels to a rank once, however many of that rank's experts it chose, and in the precision
of the matmuls. The host waits once, to learn how many rows go where.
Shapes: T tokens, K choices per token, H hidden.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from shoal.devices import matmul_dtype
from shoal.distributed import Exchange, Group, transport
from shoal.ops import collect, places_of, spread

# Takes tokens, choices, weights, and how many of the choices are not -1.
Run = Callable[[Tensor, Tensor, Tensor, int], Tensor]


def dispatch_and_combine(
    tokens: Tensor,
    choices: Tensor,
    weights: Tensor,
    held: int,
    run: Run,
    group: Group,
    shared: Callable[[], Tensor] | None,
) -> Tensor:
    """Sum, for tokens (T, H), what `run` gives on each rank for its share of choices (T, K).

    What `shared` adds is computed while the tokens travel. Without it they go in two halves, and
    one travels while the other is computed. Each rank has `held` experts. One with no tokens must
    still get here, and run backward, or its peers wait forever.
    """
    at_once = shared is not None or transport.shared_channel(tokens, group) is not None
    sizes = [len(tokens) // 2, len(tokens) - len(tokens) // 2]
    inputs = [[x] if at_once else x.split(sizes) for x in (tokens, choices, weights)]
    pieces = [_Dispatch(held, group, *part) for part in zip(*inputs, strict=True)]
    counts = transport.all_gather(torch.stack([piece.counts for piece in pieces]), group)
    coming = counts[..., group.rank].permute(1, 2, 0)
    plans = torch.cat([counts[group.rank, :, :1], coming], 1).cpu().tolist()
    for piece, (send, receive, routes) in zip(pieces, plans, strict=True):
        piece.dispatch(Exchange(send, receive, group), sum(routes))
    common = None if shared is None else shared()
    for piece in pieces:
        piece.compute(run)
    results = [piece.combine() for piece in pieces]
    out = results[0] if at_once else torch.cat(results)
    return out if common is None else out + common


class _Dispatch:
    """Some tokens' way to their experts and back. Each step starts what the next one waits for."""

    def __init__(
        self, held: int, group: Group, tokens: Tensor, choices: Tensor, weights: Tensor
    ) -> None:
        self.tokens, self.choices, self.weights, self.held = tokens, choices, weights, held
        places = choices.div(held, rounding_mode="floor") + 1  # A choice of -1 goes to place 0.
        routes = places.new_zeros(len(choices), group.size + 1)
        routes = routes.scatter_add_(1, places, torch.ones_like(places))[:, 1:]
        self.wanted = (routes > 0).T.contiguous()  # (ranks, T)
        self.counts = torch.stack([self.wanted.sum(1), routes.sum(0)])

    def dispatch(self, exchange: Exchange, routes: int) -> None:
        self.exchange, self.routes, wanted = exchange, routes, self.wanted
        found, count = places_of(wanted.flatten(), sum(exchange.send)), max(1, len(self.tokens))
        places = wanted.flatten().cumsum(0).view(wanted.shape) - 1
        self.rows = found % count, places.masked_fill(~wanted, -1).T
        local = self.choices.index_select(0, self.rows[0]) - self.held * (found // count)[:, None]
        local = torch.where((local >= 0) & (local < self.held), local, -1)
        # Expert numbers are exact in the weights' dtype, which is fp32 or wider.
        parts = [
            spread(self.tokens, *self.rows, matmul_dtype(self.tokens)),
            self.weights.index_select(0, self.rows[0]),
            local.to(self.weights.dtype),
        ]
        alike = parts[0].dtype == parts[1].dtype
        messages = [torch.cat(parts, 1)] if alike else [parts[0], torch.cat(parts[1:], 1)]
        self.travelling = [exchange.start(message) for message in messages]

    def compute(self, run: Run) -> None:
        arrived = [arrival() for arrival in self.travelling]
        hidden, top_k = self.tokens.shape[1], self.choices.shape[1]
        tokens, routes = arrived if len(arrived) > 1 else arrived[0].split([hidden, 2 * top_k], 1)
        weights, choices = routes.chunk(2, dim=1)
        results = run(tokens, choices.detach().long(), weights, self.routes)
        self.travelling = [self.exchange.back().start(results)]

    def combine(self) -> Tensor:
        return collect(self.travelling.pop()(), *self.rows, self.tokens.dtype)
