"""Dropout whose draws are a function of each row's key and of the column, on any device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from shoal.kernels._runtime import (
    ELEMENT_WORK,
    Array,
    applies,
    array,
    kernel,
    lean_kernel,
    run_parts,
    split,
)

# Two rounds of multiply and shift scramble 32 bits well, and twice as many fit in a vector.
_STRIDE, _FIRST, _SECOND = 0x1E3779B9, 0x7FEB352D, 0x446CA68B


def kept(keys: Tensor, columns: Tensor, rate: float) -> Tensor:
    """Whether dropout keeps each broadcast pair of an int64 key and a column number."""
    bits = (keys.int() + columns.int() * _STRIDE) ^ (keys >> 32).int()
    for multiplier in (_FIRST, _SECOND):
        bits = (bits ^ ((bits >> 16) & 0xFFFF)) * multiplier
    return (bits >> 8) & 0xFFFFFF >= round(rate * 2**24)


@lean_kernel
def drop_row(row: Array, key: int, first: int, rate: float, out: Array) -> None:
    """out = dropout(row), for columns numbered from `first`."""
    word = np.uint32
    low, high, least = word(key + first * _STRIDE), word(key >> 32), word(round(rate * 2**24))
    scale = np.float32(1 / (1 - rate))
    for column in range(len(row)):
        bits = word(word(low + word(column) * word(_STRIDE)) ^ high)
        bits = word(word(bits ^ (bits >> word(16))) * word(_FIRST))
        bits = word(word(bits ^ (bits >> word(16))) * word(_SECOND))
        out[column] = row[column] * (scale if word(bits >> word(8)) >= least else np.float32(0))


def dropout(x: Tensor, keys: Tensor, rate: float, columns: Tensor | None = None) -> Tensor:
    """Dropout of x (..., columns), with keys (...). `columns` numbers them, by default from 0."""
    if has_torch_function((x,)):  # So that the lists of mixed precision know it by its name.
        return handle_torch_function(dropout, (x,), x, keys, rate, columns)
    if columns is None and x.dim() == 2 and applies(x):
        return _Dropout.apply(x, keys, rate)
    columns = torch.arange(x.shape[-1], device=x.device) if columns is None else columns
    return x * kept(keys[..., None], columns, rate) * (1 / (1 - rate))


@kernel
def _drop_rows(x: Array, keys: Array, rate: float, out: Array) -> None:
    for row in range(len(x)):
        drop_row(x[row], keys[row], 0, rate, out[row])


class _Dropout(torch.autograd.Function):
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
        return _Dropout.apply(grad, *ctx.draws), None, None
