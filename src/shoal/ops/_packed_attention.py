"""Bidirectional attention with dropout, over sequences that lie end to end without padding.

Queries are (Q, heads, size), and keys and values (T, heads, size). A sequence may have fewer
queries than keys.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.ops._back_ends import on_numba, on_triton, rounds_products, widened
from shoal.ops._dropout import dropout
from shoal.ops._rows import places_of
from shoal.ops.numba import HEAD_COLUMNS, Drop, FusedPackedAttention
from shoal.ops.triton import LARGEST_HEAD, FlashPackedAttention


class Lengths(NamedTuple):
    counts: Tensor
    """Of each sequence's queries, or of its keys, of which it has at least one."""
    longest: int
    """The host knows it, and so never waits for the counts."""


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Lengths,
    keys: Lengths,
    drop: Drop | None,
    fused: bool = False,
) -> Tensor:
    """Shaped like `query`. With `fused`, the reference leaves dropout to torch's generator."""
    if on_numba(*(wide := [*map(widened, (query, key, value))])):
        settings = queries.counts, keys.counts, drop, rounds_products(query)
        return FusedPackedAttention.apply(*wide, *settings).to(query.dtype)
    size, drops = query.shape[2], int(drop is not None)
    if size <= LARGEST_HEAD and on_triton("attention", query.device, query.dtype, size, drops):
        return flash_packed_attention(query, key, value, queries, keys, drop)
    return plain_packed_attention(query, key, value, queries, keys, drop, fused)


def flash_packed_attention(
    query: Tensor, key: Tensor, value: Tensor, queries: Lengths, keys: Lengths, drop: Drop | None
) -> Tensor:
    rate, draws, first_head = drop or (0.0, None, 0)
    counts, sizes = torch.stack([queries.counts, keys.counts]), (queries.longest, keys.longest)
    return FlashPackedAttention.apply(query, key, value, counts, draws, *sizes, rate, first_head)


def _padding(lengths: Lengths) -> tuple[Tensor, Tensor]:
    """(sequences, longest) packed places, and which of them are the sequence's own."""
    counts = lengths.counts
    steps = torch.arange(lengths.longest, device=counts.device)
    own = steps < counts[:, None]
    return ((counts.cumsum(0) - counts)[:, None] + steps) * own, own


def plain_packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Lengths,
    keys: Lengths,
    drop: Drop | None,
    fused: bool = False,
) -> Tensor:
    if not (count := len(query)):  # A rank without samples must still reach every parameter.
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
    return out.transpose(1, 2).flatten(0, 1).index_select(0, places_of(asks.flatten(), count))
