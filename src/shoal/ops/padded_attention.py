"""Attention in plain torch, on packed sequences that are laid out as the rows of a batch.

Shapes of rows: (batch, heads, queries or keys, size).
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from shoal.devices import device_of, matmul_dtype
from shoal.ops.keyed_dropout import dropout
from shoal.ops.rows import places_of
from shoal.ops.sequences import HEAD_COLUMNS, Attending, Sequences

_BLOCK = 256

# Takes rows of queries, keys and values, which keys are real, and the queries' keys for dropout.
OnRows = Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor | None], Tensor]


def _padding(sequences: Sequences) -> tuple[Tensor, Tensor]:
    """Return (sequences, longest) packed places, and which of them are the sequence's own."""
    bounds = sequences.cu_seqlens.long()
    places = bounds[:-1, None] + torch.arange(sequences.longest, device=bounds.device)
    own = places < bounds[1:, None]
    return places * own, own


def _on_rows(attend: OnRows, query: Tensor, key: Tensor, value: Tensor, how: Attending) -> Tensor:
    draws = how.dropout.keys if how.dropout else None

    def even(count: int, query: Tensor, key: Tensor, value: Tensor, own: Tensor | None) -> Tensor:
        query, key, value = (
            x.unflatten(0, (count, -1)).transpose(1, 2) for x in (query, key, value)
        )
        out = attend(query, key, value, None, None if own is None else own.view(count, -1))
        return out.transpose(1, 2).flatten(0, 1)

    if not how.is_packed:
        return even(len(how.keys.cu_seqlens) - 1, query, key, value, draws)
    if how.causal:  # One long sample would pad many short ones.
        asked, seen = list(how.queries.lengths), list(how.keys.lengths)
        each = [None] * len(asked) if draws is None else draws.split(asked)
        parts = zip(query.split(asked), key.split(seen), value.split(seen), each, strict=True)
        return torch.cat([even(1, *part) for part in parts if len(part[0])])
    (asking, asks), (seeing, real) = _padding(how.queries), _padding(how.keys)
    rows = query[asking].transpose(1, 2), key[seeing].transpose(1, 2), value[seeing].transpose(1, 2)
    out = attend(*rows, real[:, None, None], None if draws is None else draws[asking])
    return out.transpose(1, 2).flatten(0, 1).index_select(0, places_of(asks.flatten(), len(query)))


def _causal_mask(query: Tensor, key: Tensor, window: int | None) -> Tensor:
    count, seen = query.shape[2], key.shape[2]
    mask = query.new_ones(count, seen, dtype=torch.bool).tril(seen - count)
    return mask.triu(seen - count - window + 1) if window else mask


def _block(
    how: Attending, first_key: int, query: Tensor, key: Tensor, value: Tensor,
    sinks: Tensor | None, real: Tensor | None, draws: Tensor | None,
) -> Tensor:  # fmt: skip
    heads, seen = query.shape[1], key.shape[2]
    key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32)) * how.scale
    if how.softcap:
        scores = how.softcap * torch.tanh(scores / how.softcap)
    if (mask := _causal_mask(query, key, how.window) if how.causal else real) is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
    weights = scores.softmax(3)[..., :seen]
    if how.dropout and draws is not None:
        each, places = (torch.arange(count, device=key.device) for count in (heads, seen))
        columns = (each[:, None, None] + how.dropout.first_head) * HEAD_COLUMNS + first_key + places
        weights = dropout(weights, draws[:, None], how.dropout.rate, columns)
    return weights.to(value.dtype) @ value


def _by_blocks(
    how: Attending, sinks: Tensor | None, query: Tensor, key: Tensor, value: Tensor,
    real: Tensor | None, draws: Tensor | None,
) -> Tensor:  # fmt: skip
    """Several blocks' weights are computed again in backward, so only one's are ever held."""
    count, results = query.shape[2], []
    again = count > _BLOCK and torch.is_grad_enabled()
    for start in range(0, count, _BLOCK):
        rows, first, end = slice(start, start + _BLOCK), 0, key.shape[2]
        if how.causal:
            first = max(0, end - count + start + 1 - (how.window or end))
            end -= max(0, count - rows.stop)
        run = partial(_block, how, first)
        given = query[:, :, rows], key[:, :, first:end], value[:, :, first:end], sinks, real
        own = None if draws is None else draws[:, rows]
        results.append(
            checkpoint(run, *given, own, use_reentrant=False) if again else run(*given, own)
        )
    return torch.cat(results, 2)


def plain_attention(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, how: Attending
) -> Tensor:
    how = how.with_keyed_dropout(query)
    return _on_rows(partial(_by_blocks, how, sinks), query, key, value, how)


def _sdpa(
    how: Attending, query: Tensor, key: Tensor, value: Tensor, real: Tensor | None, _: Tensor | None
) -> Tensor:
    if how.window and how.window < query.shape[2] == key.shape[2]:
        return _window_by_window(how, how.window, query, key, value)
    is_square = query.shape[2] == key.shape[2]
    mask = _causal_mask(query, key, how.window) if how.causal and not is_square else real
    # A GPU's fused kernels take grouped queries only in half precision, and without a mask.
    if not query.is_cpu and (mask is not None or matmul_dtype(query).itemsize > 2):
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    # Fused kernels want values as large as the keys.
    size, missing = value.shape[3], max(0, key.shape[3] - value.shape[3])
    out = F.scaled_dot_product_attention(
        query,
        key,
        F.pad(value, (0, missing)) if missing else value,
        mask,
        how.dropout.rate if how.dropout else 0.0,
        is_causal=how.causal and is_square,
        scale=how.scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return out[..., :size] if missing else out


def _window_by_window(how: Attending, window: int, *inputs: Tensor) -> Tensor:
    """Attend from each run of `window` queries to its keys and the last run's, in linear work."""
    batch, _, seq, _ = inputs[0].shape
    runs = -(-seq // window)
    query, key, value = (
        F.pad(x, (0, 0, 0, runs * window - seq)).unflatten(2, (runs, window)).transpose(1, 2)
        for x in inputs
    )
    first = _sdpa(how, query[:, 0], key[:, 0], value[:, 0], None, None)
    key, value = (torch.cat([x[:, :-1], x[:, 1:]], 3).flatten(0, 1) for x in (key, value))
    rest = _sdpa(how, query[:, 1:].flatten(0, 1), key, value, None, None)
    rest = rest.unflatten(0, (batch, runs - 1)).transpose(1, 2).flatten(2, 3)
    return torch.cat([first, rest], 2)[:, :, :seq]


def sdpa_attention(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, how: Attending
) -> Tensor | None:
    """Return None for what torch's fused attention lacks, or would hold all the weights for."""
    if how.dropout:
        may_draw = how.dropout.keys is None or query.dtype != torch.float64
        if not (may_draw and device_of(query.device).fused_attention):
            return None
    if sinks is not None or how.softcap or value.shape[2] > key.shape[2]:
        return None
    return _on_rows(partial(_sdpa, how), query, key, value, how)
