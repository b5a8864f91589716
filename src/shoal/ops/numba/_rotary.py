"""Rotary position embedding in one pass."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.ops.numba._runtime import ELEMENT_WORK, Array, array, kernel, run_parts, split


@kernel
def _rotate(x: Array, cos: Array, sin: Array, out: Array) -> None:
    batch, seq, heads, _, half = x.shape
    for sample, position, head in np.ndindex(batch, seq, heads):
        for pair in range(half):
            first, second = x[sample, position, head, 0, pair], x[sample, position, head, 1, pair]
            along, across = cos[position, pair], sin[position, pair]
            out[sample, position, head, 0, pair] = first * along - second * across
            out[sample, position, head, 1, pair] = second * along + first * across


class FusedRotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        result = x.new_empty(x.shape)
        halves, out = (array(t).reshape(*x.shape[:3], 2, -1) for t in (x, result))
        along, across = array(cos), array(sin)
        run_parts(
            split(len(x), ELEMENT_WORK * halves[0].size),
            lambda _, a, b: _rotate(halves[a:b], along, across, out[a:b]),
        )
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return FusedRotation.apply(grad, cos, -sin), None, None
