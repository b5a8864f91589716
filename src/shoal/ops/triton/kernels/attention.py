"""Attention that never holds a sequence's weights. `totals` are the logs of the softmax's sums.

Queries, keys and values are (rows, HEADS, SIZE). A program owns OWN rows of one sequence and head,
and meets OTHERS rows of the other side at each turn.
"""

import triton
import triton.language as tl

from shoal.ops.sequences import HEAD_COLUMNS
from shoal.ops.triton.kernels.dropout import kept
from shoal.ops.triton.kernels.tiles import dot, within

_HEAD_COLUMNS = tl.constexpr(HEAD_COLUMNS)
_VARYING = ["tiles", "first_head", "least"]


@triton.jit
def _span(bounds: tl.tensor, tiles: int) -> tuple[tl.tensor, tl.tensor]:
    sequence = tl.program_id(0) // tiles
    return tl.load(bounds + sequence), tl.load(bounds + sequence + 1)


@triton.jit
def _cells(
    rows: tl.tensor, end: int, HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return where this head's values of some rows lie, and which of them exist."""
    steps = tl.arange(0, PADDED)[None, :]
    places = (rows.to(tl.int64)[:, None] * HEADS + tl.program_id(1)) * SIZE + steps
    return places, (rows < end)[:, None] & within(steps, SIZE, PADDED)


@triton.jit
def _each_head(values: tl.tensor, rows: tl.tensor, end: int, HEADS: tl.constexpr) -> tl.tensor:
    return tl.load(values + rows * HEADS + tl.program_id(1), rows < end, 0.0)


@triton.jit
def _thinning(
    draws: tl.tensor, rows: tl.tensor, end: int, keys: tl.tensor,
    first_head: int, least: int, boost: float,
) -> tl.tensor:  # fmt: skip
    """Dropout's factors, for queries' rows against keys' places in their sequence."""
    columns = (first_head + tl.program_id(1)) * _HEAD_COLUMNS + keys
    return tl.where(kept(tl.load(draws + rows, rows < end, 0), columns, least), boost, 0.0)


@triton.jit(do_not_specialize=_VARYING)
def attend(
    query_bounds: tl.tensor, key_bounds: tl.tensor, draws: tl.tensor,
    query: tl.tensor, key: tl.tensor, value: tl.tensor, out: tl.tensor, totals: tl.tensor,
    tiles: int, first_head: int, least: int, HEADS: tl.constexpr, SIZE: tl.constexpr,
    PADDED: tl.constexpr, OWN: tl.constexpr, OTHERS: tl.constexpr, scale: float, boost: float,
) -> None:  # fmt: skip
    first, end = _span(query_bounds, tiles)
    first += tl.program_id(0) % tiles * OWN
    if first >= end:
        return
    rows = first + tl.arange(0, OWN)
    own, real = _cells(rows, end, HEADS, SIZE, PADDED)
    asking = tl.load(query + own, real, 0.0)
    first_key, end_key = _span(key_bounds, tiles)
    peak, total = tl.full((OWN,), -3e38, tl.float32), tl.zeros((OWN,), tl.float32)
    result = tl.zeros((OWN, PADDED), tl.float32)
    for start in range(first_key, end_key, OTHERS):
        keys = start + tl.arange(0, OTHERS)
        cells, there = _cells(keys, end_key, HEADS, SIZE, PADDED)
        scores = dot(asking, tl.trans(tl.load(key + cells, there, 0.0))) * scale
        scores = tl.where((keys < end_key)[None, :], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        peak, total = higher, total * fade + tl.sum(weights, 1)
        places = (keys - first_key)[None, :]
        weights *= _thinning(draws, rows[:, None], end, places, first_head, least, boost)
        values = tl.load(value + cells, there, 0.0)
        result = dot(weights.to(values.dtype), values, result * fade[:, None])
    tl.store(out + own, result / total[:, None], real)
    tl.store(totals + rows * HEADS + tl.program_id(1), peak + tl.log(total), rows < end)


@triton.jit(do_not_specialize=_VARYING)
def attend_back_to_queries(
    query_bounds: tl.tensor, key_bounds: tl.tensor, draws: tl.tensor,
    query: tl.tensor, key: tl.tensor, value: tl.tensor,
    totals: tl.tensor, grad: tl.tensor, means: tl.tensor, for_query: tl.tensor,
    tiles: int, first_head: int, least: int, HEADS: tl.constexpr, SIZE: tl.constexpr,
    PADDED: tl.constexpr, OWN: tl.constexpr, OTHERS: tl.constexpr, scale: float, boost: float,
) -> None:  # fmt: skip
    """Write the queries' gradient. `means` are each result's dot product with its gradient."""
    first, end = _span(query_bounds, tiles)
    first += tl.program_id(0) % tiles * OWN
    if first >= end:
        return
    rows = first + tl.arange(0, OWN)
    own, real = _cells(rows, end, HEADS, SIZE, PADDED)
    asking, pull = tl.load(query + own, real, 0.0), tl.load(grad + own, real, 0.0)
    total, mean = _each_head(totals, rows, end, HEADS), _each_head(means, rows, end, HEADS)
    first_key, end_key = _span(key_bounds, tiles)
    result = tl.zeros((OWN, PADDED), tl.float32)
    for start in range(first_key, end_key, OTHERS):
        keys = start + tl.arange(0, OTHERS)
        cells, there = _cells(keys, end_key, HEADS, SIZE, PADDED)
        seen = tl.load(key + cells, there, 0.0)
        weights = tl.exp(dot(asking, tl.trans(seen)) * scale - total[:, None])
        weights = tl.where((keys < end_key)[None, :], weights, 0.0)
        incoming = dot(pull, tl.trans(tl.load(value + cells, there, 0.0)))
        places = (keys - first_key)[None, :]
        incoming *= _thinning(draws, rows[:, None], end, places, first_head, least, boost)
        result = dot((weights * (incoming - mean[:, None])).to(seen.dtype), seen, result)
    tl.store(for_query + own, result * scale, real)


@triton.jit(do_not_specialize=_VARYING)
def attend_back_to_keys(
    query_bounds: tl.tensor, key_bounds: tl.tensor, draws: tl.tensor,
    query: tl.tensor, key: tl.tensor, value: tl.tensor,
    totals: tl.tensor, grad: tl.tensor, means: tl.tensor, for_key: tl.tensor, for_value: tl.tensor,
    tiles: int, first_head: int, least: int, HEADS: tl.constexpr, SIZE: tl.constexpr,
    PADDED: tl.constexpr, OWN: tl.constexpr, OTHERS: tl.constexpr, scale: float, boost: float,
) -> None:  # fmt: skip
    """Write the keys' and values' gradients. A query past the end adds nothing."""
    first_key, end_key = _span(key_bounds, tiles)
    skipped = tl.program_id(0) % tiles * OWN
    if first_key + skipped >= end_key:
        return
    places = skipped + tl.arange(0, OWN)
    own, real = _cells(first_key + places, end_key, HEADS, SIZE, PADDED)
    seen, values = tl.load(key + own, real, 0.0), tl.load(value + own, real, 0.0)
    first, end = _span(query_bounds, tiles)
    to_key, to_value = tl.zeros((OWN, PADDED), tl.float32), tl.zeros((OWN, PADDED), tl.float32)
    for start in range(first, end, OTHERS):
        rows = start + tl.arange(0, OTHERS)
        cells, there = _cells(rows, end, HEADS, SIZE, PADDED)
        asking, pull = tl.load(query + cells, there, 0.0), tl.load(grad + cells, there, 0.0)
        total, mean = _each_head(totals, rows, end, HEADS), _each_head(means, rows, end, HEADS)
        weights = tl.exp(dot(seen, tl.trans(asking)) * scale - total[None, :])
        factors = _thinning(draws, rows[None, :], end, places[:, None], first_head, least, boost)
        thinned, incoming = weights * factors, dot(values, tl.trans(pull)) * factors
        to_value = dot(thinned.to(pull.dtype), pull, to_value)
        to_key = dot((weights * (incoming - mean[None, :])).to(asking.dtype), asking, to_key)
    tl.store(for_key + own, to_key * scale, real)
    tl.store(for_value + own, to_value, real)
