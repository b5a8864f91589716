"""Rotary positions in one pass each way."""

from typing import Any

import torch
from torch import Tensor

from shoal.ops.triton.launch import launch, power_of_two, tiles

_ELEMENTS = 1024


class Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.is_backward, out = backward, x.new_empty(x.shape)
        (positions, halves, pairs), (heads, size) = cos.shape, x.shape[2:]
        count, columns = x.numel() // size, power_of_two(pairs)
        rows = max(1, _ELEMENTS // columns)
        sizes = count, positions, heads, size, pairs, halves, int(backward), rows, columns
        launch(
            "rotate", [tiles(count, rows)], [t.contiguous() for t in (x, cos, sin)], [out], sizes
        )
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return Rotation.apply(grad, *ctx.saved_tensors, not ctx.is_backward), None, None, None
