"""Bidirectional attention with dropout, over sequences that lie end to end without padding.

Queries are (Q, heads, size), and keys and values (T, heads, size). A sequence may have fewer
queries than keys.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.ops._dropout import dropout
from shoal.ops.numba import HEAD_COLUMNS, Drop, FusedPackedAttention, applies


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Tensor,
    keys: Tensor,
    drop: Drop | None,
    fused: bool = False,
) -> Tensor:
    """Shaped like `query`. `queries` and `keys` count each sequence's, and no count of keys is 0.

    With `fused`, dropout is left to torch's kernel and generator.
    """
    if applies(query, key, value):
        return FusedPackedAttention.apply(query, key, value, queries, keys, drop)
    return plain_packed_attention(query, key, value, queries, keys, drop, fused)


def _padding(counts: Tensor) -> tuple[Tensor, Tensor]:
    """(sequences, longest) packed places, and which of them are the sequence's own."""
    steps = torch.arange(max(counts.tolist(), default=0), device=counts.device)
    own = steps < counts[:, None]
    return ((counts.cumsum(0) - counts)[:, None] + steps) * own, own


def plain_packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Tensor,
    keys: Tensor,
    drop: Drop | None,
    fused: bool = False,
) -> Tensor:
    if not len(query):  # A rank without samples must still reach every parameter.
        return query + (key + value).sum(0) * 0
    (asking, asks), (seen, visible) = _padding(queries), _padding(keys)
    query, key, value = (
        t[at].transpose(1, 2) for t, at in ((query, asking), (key, seen), (value, seen))
    )
    visible = visible[:, None, None]
    if drop is None or fused:
        out = F.scaled_dot_product_attention(query, key, value, visible, drop.rate if drop else 0.0)
    else:
        scores = (query * query.shape[3] ** -0.5 @ key.mT).masked_fill(~visible, -torch.inf)
        heads, places = (torch.arange(n, device=key.device) for n in key.shape[1:3])
        columns = (heads[:, None, None] + drop.first_head) * HEAD_COLUMNS + places
        out = dropout(scores.softmax(3), drop.keys[asking][:, None], drop.rate, columns) @ value
    return out.transpose(1, 2)[asks]
