"""Bidirectional attention with dropout, over sequences that lie end to end without padding.

Queries are (Q, heads, size), and keys and values (T, heads, size). A sequence may have fewer
queries than keys.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from shoal.kernels._attention import through_softmax
from shoal.kernels._dropout import drop_row, dropout
from shoal.kernels._matmul import multiply, workspace
from shoal.kernels._runtime import Array, applies, array, kernel, run_parts
from shoal.kernels._softmax import softmax_row

_BLOCK = 128
# A weight's draw is column head * _HEAD + key of its query's row.
_HEAD = 1 << 16


class Drop(NamedTuple):
    rate: float
    keys: Tensor
    """(Q,) int64."""
    first_head: int = 0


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
        return _Attention.apply(query, key, value, queries, keys, drop)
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
        columns = (heads[:, None, None] + drop.first_head) * _HEAD + places
        out = dropout(scores.softmax(3), drop.keys[asking][:, None], drop.rate, columns) @ value
    return out.transpose(1, 2)[asks]


class _Job(NamedTuple):
    query: Array
    key: Array
    value: Array
    query_bounds: Array
    key_bounds: Array
    draws: Array
    rate: float
    first_head: int


@kernel
def _weights(job: _Job, rows: slice, keys: slice, head: int, scratch: Array, space: Array) -> Any:
    """The (rows, keys) weights before dropout, and after it."""
    queries, draws, size = job.query[rows, head], job.draws[rows], job.query.shape[2]
    shape = len(queries), keys.stop - keys.start
    whole = scratch[0, : shape[0] * shape[1]].reshape(shape)
    thinned = scratch[1 if job.rate else 0, : whole.size].reshape(shape)
    multiply(queries, job.key[keys, head].T, whole, False, space)
    for row in range(len(whole)):
        softmax_row(whole[row], np.float32(size**-0.5))
        if job.rate:
            drop_row(
                whole[row], draws[row], (job.first_head + head) * _HEAD, job.rate, thinned[row]
            )
    return whole, thinned


@kernel
def _forward(job: _Job, out: Array, start: int, stop: int, space: Array) -> None:
    """Attend for the (sequence, head) pairs numbered from `start` to `stop`."""
    scratch = np.empty((2, _BLOCK * np.diff(job.key_bounds).max()), np.float32)
    for pair in range(start, stop):
        sample, head = divmod(pair, job.query.shape[1])
        keys, end = (
            slice(job.key_bounds[sample], job.key_bounds[sample + 1]),
            job.query_bounds[sample + 1],
        )
        for first in range(job.query_bounds[sample], end, _BLOCK):
            rows = slice(first, min(first + _BLOCK, end))
            _, thinned = _weights(job, rows, keys, head, scratch, space)
            multiply(thinned, job.value[keys, head], out[rows, head], False, space)


@kernel
def _backward(
    job: _Job, grad: Array, grads: tuple[Array, ...], start: int, stop: int, space: Array
) -> None:
    for_query, for_key, for_value = grads
    scratch = np.empty((3, _BLOCK * np.diff(job.key_bounds).max()), np.float32)
    for pair in range(start, stop):
        sample, head = divmod(pair, job.query.shape[1])
        keys, end = (
            slice(job.key_bounds[sample], job.key_bounds[sample + 1]),
            job.query_bounds[sample + 1],
        )
        for first in range(job.query_bounds[sample], end, _BLOCK):
            rows = slice(first, min(first + _BLOCK, end))
            whole, thinned = _weights(job, rows, keys, head, scratch, space)
            multiply(thinned.T, grad[rows, head], for_value[keys, head], True, space)
            incoming = scratch[2, : whole.size].reshape(whole.shape)
            multiply(grad[rows, head], job.value[keys, head].T, incoming, False, space)
            scores = thinned if job.rate else incoming
            for row in range(len(whole) if job.rate else 0):
                column = (job.first_head + head) * _HEAD
                drop_row(incoming[row], job.draws[first + row], column, job.rate, scores[row])
            through_softmax(whole, scores, np.float32(job.query.shape[2] ** -0.5))
            multiply(scores, job.key[keys, head], for_query[rows, head], False, space)
            multiply(scores.T, job.query[rows, head], for_key[keys, head], True, space)


def _even_runs(queries: Array, keys: Array, heads: int) -> list[int]:
    """Bounds that give each thread pairs with about the same number of weights."""
    work, threads = (queries * keys).repeat(heads).cumsum(), torch.get_num_threads()
    cuts = work.searchsorted(work[-1] * np.arange(1, threads) / threads)
    return [0, *cuts.tolist(), len(work)]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        query, key, value, queries, keys, drop = inputs
        ctx.save_for_backward(query, key, value)
        drop = drop or Drop(0.0, queries.new_zeros(len(query)))
        bounds = (np.append(0, array(counts).cumsum()) for counts in (queries, keys))
        ctx.rest = *bounds, array(drop.keys), float(drop.rate), drop.first_head
        ctx.runs = _even_runs(array(queries), array(keys), query.shape[1])
        job, result = _Job._make([*map(array, inputs[:3]), *ctx.rest]), query.new_empty(query.shape)
        out = array(result)
        run_parts(ctx.runs, lambda _, a, b: _forward(job, out, a, b, workspace()))
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        job = _Job._make([*map(array, ctx.saved_tensors), *ctx.rest])
        results = grad.new_empty(grad.shape), *grad.new_zeros(2, *job.key.shape)
        incoming, grads = array(grad), tuple(map(array, results))
        run_parts(ctx.runs, lambda _, a, b: _backward(job, incoming, grads, a, b, workspace()))
        return *results, None, None, None
