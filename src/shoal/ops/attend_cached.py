"""Attention from one new token of each sequence to the keys and values that a cache holds.

Shapes: B sequences, L cached positions, N key-value heads, G query heads for each, D head size.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.ops.backends import CPU, Operation, on_numba
from shoal.ops.numba import FusedCachedAttention


@dataclass(frozen=True)
class Cursor:
    """Where a step's tokens go in the cache. All layers share one."""

    rows: Tensor
    """(B,) the numbers from 0."""
    lengths: Tensor
    """(B,) the positions that each sequence has before its new token."""
    seen: int
    """At least the longest's, with that token."""
    _masks: dict[int | None, Tensor] = field(default_factory=dict)

    def visible(self, window: int | None) -> Tensor:
        if window not in self._masks:
            behind = self.lengths[:, None] - torch.arange(self.seen, device=self.lengths.device)
            self._masks[window] = ((behind >= 0) & (behind < (window or self.seen)))[:, None, None]
        return self._masks[window]


class _Scoring(NamedTuple):
    scale: float
    window: int | None
    sinks: Tensor | None
    softcap: float | None


def _plain(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, cursor: Cursor,
    how: _Scoring,
) -> Tensor:  # fmt: skip
    keys[cursor.rows, :, cursor.lengths], values[cursor.rows, :, cursor.lengths] = key, value
    keys, values = (store[: len(query), :, : cursor.seen] for store in (keys, values))
    query, visible = query.to(keys.dtype), cursor.visible(how.window)
    if how.sinks is None and not how.softcap:
        return F.scaled_dot_product_attention(query, keys, values, visible, scale=how.scale)
    scores = (query @ keys.mT).to(torch.promote_types(keys.dtype, torch.float32)) * how.scale
    scores = how.softcap * torch.tanh(scores / how.softcap) if how.softcap else scores
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(3, keepdim=True)
    if how.sinks is not None:
        total = total.logaddexp(how.sinks.to(total.dtype).view(*total.shape[1:]))
    return (scores - total).exp().to(values.dtype) @ values


_CACHED_ATTENTION = Operation(_plain)


@_CACHED_ATTENTION.on(CPU)
def _by_numba(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, cursor: Cursor,
    how: _Scoring,
) -> Tensor | None:  # fmt: skip
    if how.sinks is not None or how.softcap or not on_numba(query, key, value, keys, values):
        return None
    window = how.window or keys.shape[2]
    return FusedCachedAttention.run(
        query, key, value, keys, values, cursor.lengths, window, how.scale
    )


def cached_attention(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, cursor: Cursor,
    window: int | None = None, sinks: Tensor | None = None, softcap: float | None = None,
    scale: float | None = None, dropout: None = None,
) -> Tensor:  # fmt: skip
    """Store a key and a value (B, N, D) in (rows, N, L, D), and attend from (B, heads, D)."""
    how = _Scoring(query.shape[2] ** -0.5 if scale is None else scale, window, sinks, softcap)
    given = query.unflatten(1, (keys.shape[1], -1)), key, value, keys, values, cursor, how
    return _CACHED_ATTENTION(query.device, query.dtype, *given).flatten(1, 2).to(query.dtype)
