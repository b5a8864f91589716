"""Causal attention with grouped queries, a block of queries at a time.

Queries are (batch, seq, heads, size); keys and values are (batch, past + seq, kv_heads, size).
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.devices import product_dtype
from shoal.ops._back_ends import on_numba, rounds_products, widened
from shoal.ops.numba import FusedAttention


def plain_causal_attention(
    query: Tensor, key: Tensor, value: Tensor, window: int | None = None
) -> Tensor:
    seq, past, mask = query.shape[1], key.shape[1] - query.shape[1], None
    if past or window:
        mask = query.new_ones(seq, past + seq, dtype=torch.bool).tril(past)
        mask = mask.triu(past - window + 1) if window else mask
    # A GPU's fused kernels take grouped queries only in half precision, and without a mask.
    if not query.is_cpu and (mask is not None or product_dtype(query).itemsize > 2):
        key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], 2) for x in (key, value))
    return F.scaled_dot_product_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        attn_mask=mask,
        is_causal=mask is None,
        enable_gqa=query.shape[2] != key.shape[2],
    ).transpose(1, 2)


def _window_by_window(query: Tensor, key: Tensor, value: Tensor, window: int) -> Tensor:
    """Each run of `window` queries sees its own keys and the last run's, so the work is linear."""
    batch, seq = query.shape[:2]
    runs = -(-seq // window)
    query, key, value = (
        F.pad(x, (0, 0, 0, 0, 0, runs * window - seq)).unflatten(1, (runs, window))
        for x in (query, key, value)
    )
    first = plain_causal_attention(query[:, 0], key[:, 0], value[:, 0])
    key, value = (torch.cat([x[:, :-1], x[:, 1:]], 2).flatten(0, 1) for x in (key, value))
    rest = plain_causal_attention(query[:, 1:].flatten(0, 1), key, value, window)
    return torch.cat([first, rest.unflatten(0, (batch, runs - 1)).flatten(1, 2)], 1)[:, :seq]


def causal_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: Sequence[int] = (),
    window: int | None = None,
) -> Tensor:
    """Attend from each query to the keys up to its own position; shaped like the queries.

    With `lengths`, each row holds sequences end to end, and none sees another. With a `window`, a
    query sees only that many keys, its own included.
    """
    if len(lengths) > 1:
        parts = zip(*(x.split(list(lengths), 1) for x in (query, key, value)), strict=True)
        return torch.cat([causal_attention(q, k, v, (), window) for q, k, v in parts], 1)
    batch, seq, heads, size = query.shape
    window = window if window and window < key.shape[1] else None
    fits = key.shape == value.shape == (batch, seq, key.shape[2], size)
    if (
        fits
        and heads % key.shape[2] == 0
        and on_numba(*(wide := [*map(widened, (query, key, value))]))
    ):
        return FusedAttention.apply(*wide, window or seq, rounds_products(query)).to(query.dtype)
    if window and seq == key.shape[1]:
        return _window_by_window(query, key, value, window)
    return plain_causal_attention(query, key, value, window)
