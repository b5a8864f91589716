"""Attention over packed sequences, a block of queries at a time."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.autograd.function import once_differentiable

from shoal.ops.numba.dropout import drop_row
from shoal.ops.numba.matmul import Space, multiply, operand_dtype, workspace
from shoal.ops.numba.runtime import (
    Array,
    Fused,
    array,
    await_compiling,
    helper,
    inlined,
    lean_kernel,
    run_parts,
    split,
)
from shoal.ops.numba.softmax import softmax_row
from shoal.ops.numba.vectors import exp
from shoal.ops.sequences import HEAD_COLUMNS, Attending, pairs_seen
from shoal.ops.work import count_matmul

# A causal block also computes the half of its own square that is masked, and so is smaller.
_CAUSAL_BLOCK, _BLOCK = 64, 128
_ONE, _TWO = np.float32(1), np.float32(2)


class _Job(NamedTuple):
    query: Array
    key: Array
    value: Array
    sinks: Array  # Empty if there are none.
    query_bounds: Array
    key_bounds: Array
    block: int
    window: int  # 0 if a query sees later keys too.
    scale: np.float32
    softcap: np.float32  # 0 for none.
    draws: Array
    rate: float
    first_head: int


class _Block(NamedTuple):
    """Some queries of one sequence and head, and the keys that they see."""

    first: int
    end: int
    first_key: int
    end_key: int
    head: int
    column: int  # That of the first key's draw.


@helper
def _block_at(job: _Job, sample: int, head: int, first: int) -> _Block:
    end = min(first + job.block, job.query_bounds[sample + 1])
    first_key, end_key = job.key_bounds[sample], job.key_bounds[sample + 1]
    if job.window:  # The last query stands at the last key.
        shift = end_key - job.query_bounds[sample + 1]
        first_key, end_key = max(first_key, first + shift + 1 - job.window), end + shift
    column = (job.first_head + head) * HEAD_COLUMNS + first_key - job.key_bounds[sample]
    return _Block(first, end, first_key, end_key, head, column)


@helper
def _cap(row: Array, scale: np.float32, cap: np.float32, slopes: Array) -> None:
    """Replace x by cap * tanh(scale * x / cap) / scale, and note the slopes of that."""
    for index in range(len(row)):
        x = row[index] * scale / cap
        square = x * x
        # Near 0 the exponential would cancel, so the series serves there.
        near = x - x * square * (np.float32(1 / 3) - square * np.float32(2 / 15))
        tanh = near if square < np.float32(0.004) else _ONE - _TWO / (_ONE + exp(_TWO * x))
        row[index], slopes[index] = tanh * cap / scale, _ONE - tanh * tanh


@helper
def _weights(job: _Job, block: _Block, scratch: Array, space: Space) -> Any:
    """Return (queries, keys) weights before dropout and after it, and the cap's slopes."""
    count, seen = shape = block.end - block.first, block.end_key - block.first_key
    whole = scratch[0, : count * seen].reshape(shape)
    thinned = scratch[1 if job.rate else 0, : whole.size].reshape(shape)
    slopes = scratch[2, : whole.size].reshape(shape)
    kv_head = block.head // (job.query.shape[1] // job.key.shape[1])
    keys = job.key[block.first_key : block.end_key, kv_head]
    multiply(job.query[block.first : block.end, block.head], keys.T, whole, False, space)
    for row in range(count):
        weights = whole[row]
        if job.softcap:
            _cap(weights, job.scale, job.softcap, slopes[row])
        if job.window:
            # Masking, rather than a shorter row, keeps the loops a whole number of vectors long.
            weights[seen - count + row + 1 :] = -np.inf
            weights[: max(0, seen - count + row + 1 - job.window)] = -np.inf
        total = softmax_row(weights, job.scale)
        if len(job.sinks):
            share = _ONE / (_ONE + exp(job.sinks[block.head] - total))
            for index in range(seen):
                weights[index] *= share
        if job.rate:
            drop_row(weights, job.draws[block.first + row], block.column, job.rate, thinned[row])
    return whole, thinned, slopes


def _scratch(job: _Job) -> Array:
    most = int(np.diff(job.key_bounds).max())
    return np.empty((4, job.block * min(most, (job.window or most) + job.block)), np.float32)


@lean_kernel
def _forward(job: _Job, out: Array, start: int, stop: int, scratch: Array, space: Space) -> None:
    """Attend for the (sequence, key-value head) pairs numbered from `start` to `stop`."""
    group = job.query.shape[1] // job.key.shape[1]
    for pair in range(start, stop):
        sample, kv_head = divmod(pair, job.key.shape[1])
        for head in range(kv_head * group, (kv_head + 1) * group):
            for first in range(job.query_bounds[sample], job.query_bounds[sample + 1], job.block):
                block = _block_at(job, sample, head, first)
                values = job.value[block.first_key : block.end_key, kv_head]
                thinned = _weights(job, block, scratch, space)[1]
                multiply(thinned, values, out[first : block.end, head], False, space)


@helper
def _through_softmax(weights: Array, grad: Array, scale: np.float32) -> np.float32:
    """Replace a row of the weights' gradient by the unscaled scores'; return its weighted mean."""
    mean = np.float32(0)
    for index in range(len(weights)):
        mean += weights[index] * grad[index]
    for index in range(len(weights)):
        grad[index] = weights[index] * (grad[index] - mean) * scale
    return mean


@inlined
def _block_backward(
    job: _Job, block: _Block, grad: Array, grads: tuple[Array, ...], for_sinks: Array,
    scratch: Array, space: Space,
) -> None:  # fmt: skip
    for_query, for_key, for_value = grads
    rows, keys = slice(block.first, block.end), slice(block.first_key, block.end_key)
    head, kv_head = block.head, block.head // (job.query.shape[1] // job.key.shape[1])
    whole, thinned, slopes = _weights(job, block, scratch, space)
    multiply(thinned.T, grad[rows, head], for_value[keys, kv_head], True, space)
    incoming = scratch[3, : whole.size].reshape(whole.shape)
    multiply(grad[rows, head], job.value[keys, kv_head].T, incoming, False, space)
    scores = thinned if job.rate else incoming
    for row in range(len(whole)):
        own = scores[row]
        if job.rate:
            drop_row(incoming[row], job.draws[block.first + row], block.column, job.rate, own)
        mean = _through_softmax(whole[row], own, job.scale)
        if len(job.sinks):
            for_sinks[head] -= (_ONE - whole[row].sum()) * mean
        for index in range(len(own) if job.softcap else 0):
            own[index] *= slopes[row, index]
    multiply(scores, job.key[keys, kv_head], for_query[rows, head], False, space)
    multiply(scores.T, job.query[rows, head], for_key[keys, kv_head], True, space)


@lean_kernel
def _backward(
    job: _Job, grad: Array, grads: tuple[Array, ...], for_sinks: Array, start: int, stop: int,
    scratch: Array, space: Space,
) -> None:  # fmt: skip
    group = job.query.shape[1] // job.key.shape[1]
    for pair in range(start, stop):
        sample, kv_head = divmod(pair, job.key.shape[1])
        for head in range(kv_head * group, (kv_head + 1) * group):
            for first in range(job.query_bounds[sample], job.query_bounds[sample + 1], job.block):
                block = _block_at(job, sample, head, first)
                _block_backward(job, block, grad, grads, for_sinks[sample], scratch, space)


def _even_runs(pairs: list[int], kv_heads: int, work_each: int) -> list[int]:
    """Return bounds that give each thread about the same number of weights."""
    work = np.repeat(pairs, kv_heads).cumsum()
    threads = len(split(len(work), int(work[-1]) * work_each // len(work))) - 1
    cuts = work.searchsorted(work[-1] * np.arange(1, threads) / threads, side="right")
    return [0, *cuts.tolist(), len(work)]


def _job(tensors: tuple[Tensor | None, ...], how: Attending) -> _Job:
    rate, draws, first_head = how.dropout or (0.0, None, 0)
    return _Job._make(
        [
            *(np.empty(0, np.float32) if x is None else array(x) for x in tensors),
            *(np.cumsum([0, *side.lengths]) for side in (how.queries, how.keys)),
            _CAUSAL_BLOCK if how.causal else _BLOCK,
            (how.window or how.keys.longest) if how.causal else 0,
            np.float32(how.scale),
            np.float32(how.softcap or 0),
            np.empty(0, np.int64) if draws is None else array(draws),
            float(rate),
            first_head,
        ]
    )


class FusedAttention(Fused):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, how: Attending,
        rounds: bool,
    ) -> Tensor:  # fmt: skip
        ctx.save_for_backward(query, key, value, sinks)
        lengths = zip(how.queries.lengths, how.keys.lengths, strict=True)
        pairs = [pairs_seen(*each, how.causal, how.window) for each in lengths]
        (_, heads, size), kv_heads = query.shape, key.shape[1]
        ctx.how, ctx.rounds, ctx.multiplications = how, rounds, sum(pairs) * heads * size
        ctx.runs = _even_runs(pairs, kv_heads, 2 * size * heads // kv_heads)
        result = query.new_empty(len(query), heads, value.shape[2])
        job, out = _job((query, key, value, sinks), how), array(result)
        count_matmul(2 * ctx.multiplications, operand_dtype(rounds))
        run_parts(
            ctx.runs, lambda _, a, b: _forward(job, out, a, b, _scratch(job), workspace(rounds))
        )
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks = tensors = ctx.saved_tensors
        job, rounds = _job(tensors, ctx.how), ctx.rounds
        results = query.new_empty(query.shape), *(x.new_zeros(x.shape) for x in (key, value))
        for_sinks = query.new_zeros(len(ctx.how.keys.lengths), len(job.sinks))
        count_matmul(5 * ctx.multiplications, operand_dtype(ctx.rounds))
        given = job, array(grad), tuple(map(array, results)), array(for_sinks)
        await_compiling(_backward)
        run_parts(
            ctx.runs, lambda _, a, b: _backward(*given, a, b, _scratch(job), workspace(rounds))
        )
        return *results, None if sinks is None else for_sinks.sum(0), None, None
