"""Attention over packed sequences, a block of queries at a time."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shoal.ops._work import count_products
from shoal.ops.numba._attention import through_softmax
from shoal.ops.numba._dropout import drop_row
from shoal.ops.numba._matmul import Space, multiply, product_type, workspace
from shoal.ops.numba._runtime import Array, array, kernel, run_parts
from shoal.ops.numba._softmax import softmax_row

_BLOCK = 128
# A weight's draw is column head * HEAD_COLUMNS + key of its query's row.
HEAD_COLUMNS = 1 << 16


class Drop(NamedTuple):
    rate: float
    keys: Tensor
    """(Q,) int64."""
    first_head: int = 0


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
def _weights(job: _Job, rows: slice, keys: slice, head: int, scratch: Array, space: Space) -> Any:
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
                whole[row],
                draws[row],
                (job.first_head + head) * HEAD_COLUMNS,
                job.rate,
                thinned[row],
            )
    return whole, thinned


@kernel
def _forward(job: _Job, out: Array, start: int, stop: int, space: Space) -> None:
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
    job: _Job, grad: Array, grads: tuple[Array, ...], start: int, stop: int, space: Space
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
                column = (job.first_head + head) * HEAD_COLUMNS
                drop_row(incoming[row], job.draws[first + row], column, job.rate, scores[row])
            through_softmax(whole, scores, np.float32(job.query.shape[2] ** -0.5))
            multiply(scores, job.key[keys, head], for_query[rows, head], False, space)
            multiply(scores.T, job.query[rows, head], for_key[keys, head], True, space)


def _even_runs(queries: Array, keys: Array, heads: int) -> list[int]:
    """Bounds that give each thread pairs with about the same number of weights."""
    work, threads = (queries * keys).repeat(heads).cumsum(), torch.get_num_threads()
    cuts = work.searchsorted(work[-1] * np.arange(1, threads) / threads)
    return [0, *cuts.tolist(), len(work)]


class FusedPackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        query, key, value, queries, keys, drop, ctx.rounds = inputs
        ctx.save_for_backward(query, key, value)
        drop = drop or Drop(0.0, queries.new_zeros(len(query)))
        bounds = (np.append(0, array(counts).cumsum()) for counts in (queries, keys))
        ctx.rest = *bounds, array(drop.keys), float(drop.rate), drop.first_head
        ctx.runs = _even_runs(array(queries), array(keys), query.shape[1])
        job, result = _Job._make([*map(array, inputs[:3]), *ctx.rest]), query.new_empty(query.shape)
        out, ctx.product = array(result), query.numel() * len(key) // len(keys)
        count_products(2 * ctx.product, product_type(ctx.rounds))
        run_parts(ctx.runs, lambda _, a, b: _forward(job, out, a, b, workspace(ctx.rounds)))
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        job = _Job._make([*map(array, ctx.saved_tensors), *ctx.rest])
        results = grad.new_empty(grad.shape), *grad.new_zeros(2, *job.key.shape)
        count_products(5 * ctx.product, product_type(ctx.rounds))
        incoming, grads = array(grad), tuple(map(array, results))
        run_parts(
            ctx.runs, lambda _, a, b: _backward(job, incoming, grads, a, b, workspace(ctx.rounds))
        )
        return *results, *[None] * 4
