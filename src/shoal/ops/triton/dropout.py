"""Keyed dropout in one pass, which keeps no mask."""

from typing import Any

import torch
from torch import Tensor

from shoal.ops.triton.launch import launch, tiles

_TILE = _ROWS, _COLUMNS = 16, 128


class KeyedDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, keys: Tensor, rate: float) -> Tensor:
        ctx.save_for_backward(keys)
        ctx.rate, (rows, width), out = rate, x.shape, x.new_empty(x.shape)
        grid = [tiles(rows, _ROWS), tiles(width, _COLUMNS)]
        sizes = [rows, round(rate * 2**24), width, *_TILE]
        launch("drop", grid, [x.contiguous(), keys.contiguous()], [out], sizes, [1 / (1 - rate)])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return KeyedDropout.apply(grad, *ctx.saved_tensors, ctx.rate), None, None
