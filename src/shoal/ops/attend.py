"""Attention over a packed batch: causal or not, with windows, sinks, capped scores and dropout.

Inside, queries are (Q, heads, size), keys (T, kv_heads, size) and values (T, kv_heads, any size).
"""

import torch
from torch import Tensor

from shoal.devices import matmul_dtype
from shoal.ops.backends import (
    ANY,
    CPU,
    GPU,
    Operation,
    on_numba,
    on_triton,
    report_failure,
    upcast,
    uses_bf16_matmul,
)
from shoal.ops.flash import LARGEST_FLASH_HEAD, flash_attention
from shoal.ops.flex import flex_attention
from shoal.ops.numba import FusedAttention
from shoal.ops.padded_attention import plain_attention, sdpa_attention
from shoal.ops.sequences import Attending, Drop, Sequences
from shoal.ops.triton import LARGEST_HEAD, KeyedAttention

_ATTENTION = Operation(plain_attention)
_uncompiled: set[tuple[int, int]] = set()


@_ATTENTION.on(CPU)
def _by_numba(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, how: Attending
) -> Tensor | None:
    wide, sinks = [*map(upcast, (query, key, value))], None if sinks is None else upcast(sinks)
    # A generated token is quicker to multiply in place than to pack keys for.
    is_decoding = how.causal and how.queries.longest == 1 < how.keys.longest
    if is_decoding or not on_numba(*wide, sinks):
        return None
    how = how.with_keyed_dropout(query)
    return FusedAttention.run(*wide, sinks, how, uses_bf16_matmul(query)).to(query.dtype)


@_ATTENTION.on(GPU)
def _by_cudnn(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, how: Attending
) -> Tensor | None:
    """SDPA has the fastest kernels, but plans for each new shape, and so takes only whole rows."""
    is_usual = how.window is None and (how.dropout is None or how.dropout.keys is None)
    fits = query.shape[2] == value.shape[2] <= LARGEST_FLASH_HEAD
    if how.is_packed or not (is_usual and fits):
        return None
    return sdpa_attention(query, key, value, sinks, how)


@_ATTENTION.on(GPU)
def _by_flash(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, how: Attending
) -> Tensor | None:
    dtype, size = matmul_dtype(query), max(query.shape[2], value.shape[2])
    is_keyed = how.dropout is not None and how.dropout.keys is not None
    if how.softcap or is_keyed or size > LARGEST_FLASH_HEAD:
        return None
    if not on_triton("flash_attention", query.device, dtype, size):
        return None
    return flash_attention(query.to(dtype), key.to(dtype), value.to(dtype), sinks, how)


def keyed_attention(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, how: Attending
) -> Tensor:
    assert how.dropout is not None
    (rate, draws, first_head), sides = how.dropout, (how.queries, how.keys)
    bounds, longest = [side.cu_seqlens for side in sides], [side.longest for side in sides]
    settings = how.scale, rate, first_head
    return KeyedAttention.apply(query, key, value, *bounds, draws, *longest, *settings)


@_ATTENTION.on(GPU)
def _by_triton(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, how: Attending
) -> Tensor | None:
    dtype, size = matmul_dtype(query), query.shape[2]
    is_keyed = how.dropout is not None and how.dropout.keys is not None
    is_simple = not (how.causal or how.softcap) and sinks is None
    fits = query.shape[1:] == value.shape[1:] and size <= LARGEST_HEAD
    if not (is_keyed and is_simple and fits and on_triton("attention", query.device, dtype, size)):
        return None
    return keyed_attention(query.to(dtype), key.to(dtype), value.to(dtype), None, how)


@_ATTENTION.on(GPU)
def _by_flex(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, how: Attending
) -> Tensor | None:
    dtype, sizes = matmul_dtype(query), (query.shape[2], value.shape[2])
    if how.dropout or sizes in _uncompiled:
        return None
    if not on_triton("flex_attention", query.device, dtype, *sizes):
        return None
    try:
        return flex_attention(query.to(dtype), key.to(dtype), value.to(dtype), sinks, how)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Other shapes than the check's are compiled anew.
        _uncompiled.add(sizes)
        report_failure("flex_attention", f"does not compile ({failure!r:.200})")
        return None


_ATTENTION.on(ANY)(sdpa_attention)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sequences: Sequences | None = None,
    *,
    queries: Sequences | None = None,
    causal: bool = True,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    dropout: Drop | None = None,
) -> Tensor:
    """Attend from queries (..., tokens, heads, size) to the keys of their own sequence.

    The tokens are those of `sequences`, end to end; without them, each row of (batch, seq) is one.
    `queries` is for sequences that have fewer queries than keys. If attention is `causal`, those
    stand at the last keys, and with a `window` a query sees only that many keys, its own included.
    `sinks` (heads,) are scores that join each softmax and have no value. With a `softcap`, scores
    become softcap * tanh(scores / softcap). Memory grows linearly with the length.
    """
    if not query.numel():  # A rank without samples must still reach every parameter.
        nothing = sum(x.sum() * 0 for x in (query, key, value, sinks) if x is not None)
        return query.new_zeros(*query.shape[:-1], value.shape[-1]) + nothing
    keys = sequences or Sequences.even(len(key), key.shape[1], key.device)
    if sequences is None and query.shape[1] != key.shape[1]:
        queries = Sequences.even(len(query), query.shape[1], query.device)
    window = window if window and window < keys.longest else None
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    packs = sequences is not None
    how = Attending(queries or keys, keys, packs, causal, window, scale, softcap or None, dropout)
    rows = query.flatten(0, -3), key.flatten(0, -3), value.flatten(0, -3)
    out = _ATTENTION(query.device, matmul_dtype(query), *rows, sinks, how)
    return out.unflatten(0, query.shape[:-2])
