"""Causal attention with grouped queries, a block of queries at a time.

Queries are (batch, seq, heads, size); keys and values are (batch, past + seq, kv_heads, size).
"""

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


def causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attend from each query to the keys up to its own position; shaped like the queries."""
    batch, seq, heads, size = query.shape
    fits = key.shape == value.shape == (batch, seq, key.shape[2], size)
    if on_numba(query, key, value) and fits and heads % key.shape[2] == 0:
        return FusedAttention.apply(query, key, value)
    return plain_causal_attention(query, key, value)
