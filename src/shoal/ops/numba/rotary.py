"""Rotary position embedding in one pass."""

from typing import Any

import numpy as np
from torch import Tensor

from shoal.ops.numba.runtime import ELEMENT_WORK, Array, Fused, array, lean_kernel, run_parts, split


@lean_kernel
def _rotate(
    x: Array, cos: Array, sin: Array, backward: bool, out: Array, start: int, stop: int
) -> None:
    """Turn tokens (T, heads, size) by angles (positions, halves, pairs), and copy the rest."""
    pairs, sign = cos.shape[2], np.float32(-1 if backward else 1)
    for token in range(start, stop):
        near, far = cos[token % len(cos), 0], cos[token % len(cos), -1]
        back = sin[token % len(cos), -1 if backward else 0]
        forth = sin[token % len(cos), 0 if backward else -1]
        for head in range(x.shape[1]):
            firsts, seconds = x[token, head, :pairs], x[token, head, pairs:]
            new_firsts, new_seconds = out[token, head, :pairs], out[token, head, pairs:]
            for pair in range(pairs):
                first, second = firsts[pair], seconds[pair]
                new_firsts[pair] = first * near[pair] - second * sign * back[pair]
                new_seconds[pair] = second * far[pair] + first * sign * forth[pair]
            for rest in range(pairs, len(seconds)):
                new_seconds[rest] = seconds[rest]


class FusedRotation(Fused):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.is_backward, result = backward, x.new_empty(x.shape)
        tokens, out = (array(t).reshape(-1, *x.shape[2:]) for t in (x, result))
        along, across = array(cos), array(sin)
        run_parts(
            split(len(tokens), ELEMENT_WORK * tokens[0].size),
            lambda _, a, b: _rotate(tokens, along, across, backward, out, a, b),
        )
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return FusedRotation.apply(grad, *ctx.saved_tensors, not ctx.is_backward), None, None, None
