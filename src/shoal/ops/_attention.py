"""Causal attention with grouped queries, a block of queries at a time.

Queries are (batch, seq, heads, size); keys and values are (batch, past + seq, kv_heads, size).
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.ops._back_ends import on_numba
from shoal.ops.numba import FusedAttention


def plain_causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    seq, past = query.shape[1], key.shape[1] - query.shape[1]
    mask = query.new_ones(seq, past + seq, dtype=torch.bool).tril(past) if past else None
    return F.scaled_dot_product_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        attn_mask=mask,
        is_causal=mask is None,
        enable_gqa=query.shape[2] != key.shape[2],
    ).transpose(1, 2)


def causal_attention(
    query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int] = ()
) -> Tensor:
    """Attend from each query to the keys up to its own position; shaped like the queries.

    With `lengths`, each row holds sequences end to end, and none sees another.
    """
    if len(lengths) > 1:
        parts = zip(*(x.split(list(lengths), 1) for x in (query, key, value)), strict=True)
        return torch.cat([causal_attention(*part) for part in parts], 1)
    batch, seq, heads, size = query.shape
    fits = key.shape == value.shape == (batch, seq, key.shape[2], size)
    if on_numba(query, key, value) and fits and heads % key.shape[2] == 0:
        return FusedAttention.apply(query, key, value)
    return plain_causal_attention(query, key, value)
