"""Causal attention, a block of queries at a time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shoal.ops._work import count_products
from shoal.ops.numba._matmul import Space, multiply, product_type, workspace
from shoal.ops.numba._runtime import Array, array, kernel, run_parts, split
from shoal.ops.numba._softmax import softmax_row

_BLOCK = 64


@kernel
def _probabilities(queries: Array, keys: Array, window: int, scratch: Array, space: Space) -> Array:
    """(block, keys) attention weights of queries that hold the last positions among `keys`."""
    block, seen = len(queries), len(keys)
    weights = scratch[: block * seen].reshape(block, seen)
    multiply(queries, keys.T, weights, False, space)
    for row in range(block):
        # Masking, rather than a shorter row, keeps the loops a whole number of vectors long.
        weights[row, seen - block + row + 1 :] = -np.inf
        weights[row, : max(0, seen - block + row + 1 - window)] = -np.inf
        softmax_row(weights[row], np.float32(queries.shape[1] ** -0.5))
    return weights


@kernel
def _forward(
    inputs: tuple[Array, ...], window: int, out: Array, start: int, stop: int, space: Space
) -> None:
    """Attend for the (sample, key-value head) pairs numbered from `start` to `stop`."""
    query, key, value = inputs
    seq, kv_heads = key.shape[1:3]
    group = query.shape[2] // kv_heads
    scratch = np.empty(_BLOCK * seq, np.float32)
    for pair in range(start, stop):
        sample, kv_head = divmod(pair, kv_heads)
        keys, values = key[sample, :, kv_head], value[sample, :, kv_head]
        for head in range(kv_head * group, (kv_head + 1) * group):
            for first in range(0, seq, _BLOCK):
                begin, end = max(0, first + 1 - window), min(first + _BLOCK, seq)
                queries = query[sample, first:end, head]
                weights = _probabilities(queries, keys[begin:end], window, scratch, space)
                multiply(weights, values[begin:end], out[sample, first:end, head], False, space)


@kernel
def through_softmax(weights: Array, grad: Array, scale: np.float32) -> None:
    """Replace the gradient of the weights by that of the unscaled scores."""
    for row in range(weights.shape[0]):
        mean = np.float32(0)
        for column in range(weights.shape[1]):
            mean += weights[row, column] * grad[row, column]
        for column in range(weights.shape[1]):
            grad[row, column] = weights[row, column] * (grad[row, column] - mean) * scale


@kernel
def _backward(
    grad: Array, inputs: tuple[Array, ...], window: int, grads: tuple[Array, ...], start: int,
    stop: int, space: Space,
) -> None:  # fmt: skip
    (query, key, value), (grad_query, grad_key, grad_value) = inputs, grads
    seq, kv_heads, size = key.shape[1:]
    group = query.shape[2] // kv_heads
    scratch = np.empty((2, _BLOCK * seq), np.float32)
    for pair in range(start, stop):
        sample, kv_head = divmod(pair, kv_heads)
        keys, values = key[sample, :, kv_head], value[sample, :, kv_head]
        for_keys, for_values = grad_key[sample, :, kv_head], grad_value[sample, :, kv_head]
        for head in range(kv_head * group, (kv_head + 1) * group):
            for first in range(0, seq, _BLOCK):
                begin, end = max(0, first + 1 - window), min(first + _BLOCK, seq)
                queries, incoming = query[sample, first:end, head], grad[sample, first:end, head]
                weights = _probabilities(queries, keys[begin:end], window, scratch[0], space)
                multiply(weights.T, incoming, for_values[begin:end], True, space)
                scores = scratch[1, : weights.size].reshape(weights.shape)
                multiply(incoming, values[begin:end].T, scores, False, space)
                through_softmax(weights, scores, np.float32(size**-0.5))
                multiply(scores, keys[begin:end], grad_query[sample, first:end, head], False, space)
                multiply(scores.T, queries, for_keys[begin:end], True, space)


def _pairs(query: Array, key: Array) -> list[int]:
    batch, seq, kv_heads, _ = key.shape
    return split(batch * kv_heads, seq * query[0].size // kv_heads)


def _one_product(query: Array, window: int) -> int:
    seq = query.shape[1]
    return query.size * (seq**2 - (seq - window) ** 2) // (2 * seq)


class FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, window: int, rounds: bool
    ) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.window, ctx.rounds, result = window, rounds, query.new_empty(query.shape)
        inputs, out = tuple(map(array, (query, key, value))), array(result)
        count_products(2 * _one_product(inputs[0], window), product_type(rounds))
        run_parts(
            _pairs(*inputs[:2]),
            lambda _, a, b: _forward(inputs, window, out, a, b, workspace(rounds)),
        )
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, _ = inputs = tuple(map(array, ctx.saved_tensors))
        results = grad.new_empty(query.shape), grad.new_zeros(key.shape), grad.new_zeros(key.shape)
        count_products(5 * _one_product(query, ctx.window), product_type(ctx.rounds))
        incoming, grads = array(grad), tuple(map(array, results))
        run_parts(
            _pairs(query, key),
            lambda _, a, b: _backward(
                incoming, inputs, ctx.window, grads, a, b, workspace(ctx.rounds)
            ),
        )
        return *results, None, None
