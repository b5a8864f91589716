"""Reads, writes and trains records that lie in chunks of memory. torch.optim is the specification.

A record is a row's weights followed by its optimizer state. Record 0 is all zeros: a row number
of 0 or less reads as that, and is never written.
"""

from typing import Any, NamedTuple

import numpy as np

from shoal.ops.numba import AHEAD, Array, lean_kernel, pointer_like, prefetch
from shoal.sparse.storage.rows import adagrad_row, add_row, copy_row, row_of

SGD, ADAGRAD, ROWWISE_ADAGRAD, ADAM, WIDE_ADAGRAD = range(5)


class Chunks(NamedTuple):
    addresses: Array
    shift: int  # A chunk has 2**shift records.
    stride: int  # Bytes in a record.


@lean_kernel
def _address(chunks: Chunks, row: int) -> int:
    row = max(row, 0)
    return chunks.addresses[row >> chunks.shift] + (row & (1 << chunks.shift) - 1) * chunks.stride


@lean_kernel
def _look_ahead(chunks: Chunks, rows: Array, index: int, start: int, size: int) -> None:
    if index + AHEAD < len(rows):
        address = _address(chunks, rows[index + AHEAD]) + start
        for line in range(address & -64, address + min(size, 256), 64):
            prefetch(line)


@lean_kernel
def read(chunks: Chunks, rows: Array, first: int, out: Array) -> None:
    """Fill out (len(rows), columns) from the columns that start at `first`."""
    start = first * out.itemsize
    for index in range(len(rows)):
        _look_ahead(chunks, rows, index, start, out.strides[0])
        record = pointer_like(_address(chunks, rows[index]) + start, out)
        copy_row(row_of(out, index), record, out.shape[1])


@lean_kernel
def write(chunks: Chunks, rows: Array, first: int, values: Array) -> None:
    start = first * values.itemsize
    for index in range(len(rows)):
        _look_ahead(chunks, rows, index, start, values.strides[0])
        if rows[index] > 0:
            record = pointer_like(_address(chunks, rows[index]) + start, values)
            copy_row(record, row_of(values, index), values.shape[1])


@lean_kernel
def start(chunks: Chunks, rows: Array, weights: Array, rest: Array) -> None:
    """Write each record as its row of `weights`, and then the one row of `rest`."""
    for index in range(len(rows)):
        address, dim = _address(chunks, rows[index]), weights.shape[1]
        copy_row(pointer_like(address, weights), row_of(weights, index), dim)
        copy_row(pointer_like(address + dim * rest.itemsize, rest), row_of(rest, 0), rest.shape[1])


@lean_kernel
def update(
    chunks: Chunks, rows: Array, grads: Array, counts: Array, rule: int, settings: Array
) -> None:
    """Take a step of `rule`. `settings` has lr, eps and two of the rule's, in the rows' dtype."""
    dim = grads.shape[1]
    lr, eps, rate1, rate2 = settings[0], settings[1], settings[2], settings[3]
    for index in range(len(rows)):
        _look_ahead(chunks, rows, index, 0, chunks.stride)
        if rows[index] <= 0:
            continue
        address = _address(chunks, rows[index])
        weights = pointer_like(address, grads)
        state = pointer_like(address + dim * grads.itemsize, grads)
        grad = row_of(grads, index)
        if rule == ADAGRAD:
            adagrad_row(weights, state, grad, lr, eps, dim)
        elif rule == ROWWISE_ADAGRAD:
            add_row(weights, grad, -lr / (np.sqrt(_add_mean_square(state, grad, dim)) + eps), dim)
        elif rule == WIDE_ADAGRAD:
            adagrad_row(weights, state, grad, lr, eps, dim - 1)
            if lr:
                _newton(
                    weights,
                    state,
                    dim - 1,
                    settings[2] * grad[dim - 1],
                    settings[3] + counts[index],
                )
        elif rule == ADAM:
            _adam(weights, state, grad, dim, lr, eps, rate1, rate2)
        else:
            add_row(weights, grad, -lr, dim)


@lean_kernel
def _newton(weights: Any, squares: Any, column: int, grad: float, damping: float) -> None:
    squares[column] += grad * grad
    weights[column] -= grad / (squares[column] + damping)


@lean_kernel
def _add_mean_square(state: Any, grad: Any, dim: int) -> float:
    total = grad[0] * grad[0]
    for column in range(1, dim):
        total += grad[column] * grad[column]
    state[0] += total / dim
    return state[0]


@lean_kernel
def _adam(
    weights: Any, state: Any, grad: Any, dim: int, lr: float, eps: float, rate1: float, rate2: float
) -> None:
    """Update a row. The state is the two moments, and then the number of the row's own updates."""
    state[2 * dim] += 1
    steps = np.float64(state[2 * dim])
    size, spread = lr / (1 - (1 - rate1) ** steps), 1 / np.sqrt(1 - (1 - rate2) ** steps)
    for column in range(dim):
        value = grad[column]
        state[column] += rate1 * (value - state[column])
        state[dim + column] += rate2 * (value * value - state[dim + column])
        weights[column] -= size * state[column] / (np.sqrt(state[dim + column]) * spread + eps)
