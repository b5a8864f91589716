"""Keyed dropout, a row at a time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.ops.numba.runtime import (
    ELEMENT_WORK,
    Array,
    array,
    kernel,
    lean_kernel,
    run_parts,
    split,
)

# Two rounds of multiply and shift scramble 32 bits well, and twice as many fit in a vector.
STRIDE, FIRST_ROUND, SECOND_ROUND = 0x1E3779B9, 0x7FEB352D, 0x446CA68B


@lean_kernel
def drop_row(row: Array, key: int, first: int, rate: float, out: Array) -> None:
    """out = dropout(row), for columns numbered from `first`."""
    word = np.uint32
    low, high, least = word(key + first * STRIDE), word(key >> 32), word(round(rate * 2**24))
    scale = np.float32(1 / (1 - rate))
    for column in range(len(row)):
        bits = word(word(low + word(column) * word(STRIDE)) ^ high)
        bits = word(word(bits ^ (bits >> word(16))) * word(FIRST_ROUND))
        bits = word(word(bits ^ (bits >> word(16))) * word(SECOND_ROUND))
        out[column] = row[column] * (scale if word(bits >> word(8)) >= least else np.float32(0))


@kernel
def _drop_rows(x: Array, keys: Array, rate: float, out: Array) -> None:
    for row in range(len(x)):
        drop_row(x[row], keys[row], 0, rate, out[row])


class FusedDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, keys: Tensor, rate: float) -> Tensor:
        ctx.draws = keys, rate
        result = x.new_empty(x.shape)
        rows, numbers, out = map(array, (x, keys, result))
        run_parts(
            split(len(x), ELEMENT_WORK * x.shape[1]),
            lambda _, a, b: _drop_rows(rows[a:b], numbers[a:b], rate, out[a:b]),
        )
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return FusedDropout.apply(grad, *ctx.draws), None, None
