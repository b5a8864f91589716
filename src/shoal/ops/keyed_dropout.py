"""Dropout whose draws are a function of each row's key and of the column, on any device."""

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from shoal.opaque import opaque
from shoal.ops.backends import CPU, GPU, Operation, on_numba, on_triton
from shoal.ops.numba import FIRST_ROUND, SECOND_ROUND, STRIDE, FusedDropout
from shoal.ops.triton import KeyedDropout


# The compiler would treat this arithmetic as exact, where it has to wrap around.
@opaque(lambda keys, columns, _: (keys == columns).contiguous())
def kept(keys: Tensor, columns: Tensor, rate: float) -> Tensor:
    """Return whether dropout keeps each broadcast pair of an int64 key and a column number."""
    bits = (keys.int() + columns.int() * STRIDE) ^ (keys >> 32).int()
    for multiplier in (FIRST_ROUND, SECOND_ROUND):
        bits = (bits ^ ((bits >> 16) & 0xFFFF)) * multiplier
    return ((bits >> 8) & 0xFFFFFF >= round(rate * 2**24)).contiguous()


def plain_dropout(x: Tensor, keys: Tensor, rate: float, columns: Tensor | None = None) -> Tensor:
    columns = torch.arange(x.shape[-1], device=x.device) if columns is None else columns
    return x * kept(keys[..., None], columns, rate) * (1 / (1 - rate))


_DROPOUT = Operation(plain_dropout)


@_DROPOUT.on(CPU)
def _by_numba(x: Tensor, keys: Tensor, rate: float, _: Tensor | None = None) -> Tensor | None:
    return FusedDropout.apply(x, keys, rate) if on_numba(x) else None


@_DROPOUT.on(GPU)
def _by_triton(x: Tensor, keys: Tensor, rate: float, _: Tensor | None = None) -> Tensor | None:
    return KeyedDropout.apply(x, keys, rate) if on_triton("dropout", x.device, x.dtype) else None


def dropout(x: Tensor, keys: Tensor, rate: float, columns: Tensor | None = None) -> Tensor:
    """Dropout of x (..., columns), with keys (...). `columns` numbers them, by default from 0."""
    if has_torch_function((x,)):  # So that the lists of mixed precision know it by its name.
        return handle_torch_function(dropout, (x,), x, keys, rate, columns)
    if columns is None and x.dim() == 2:
        return _DROPOUT(x.device, x.dtype, x, keys, rate)
    return plain_dropout(x, keys, rate, columns)
