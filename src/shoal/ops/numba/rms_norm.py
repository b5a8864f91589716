"""RMS norm in one pass each way."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.autograd.function import once_differentiable

from shoal.ops.numba.runtime import ELEMENT_WORK, Array, Fused, array, lean_kernel, run_parts, split


@lean_kernel
def _forward(x: Array, weight: Array, eps: float, out: Array, scales: Array) -> None:
    rows, hidden = x.shape
    for row in range(rows):
        squares = np.float32(0)
        for column in range(hidden):
            squares += x[row, column] * x[row, column]
        scale = scales[row] = np.float32(1 / np.sqrt(squares / hidden + eps))
        for column in range(hidden):
            out[row, column] = x[row, column] * scale * weight[column]


@lean_kernel
def _backward(
    grad: Array, x: Array, weight: Array, scales: Array, grad_x: Array, grad_weight: Array
) -> None:
    rows, hidden = x.shape
    for row in range(rows):
        scale, along = scales[row], np.float32(0)
        for column in range(hidden):
            product = grad[row, column] * x[row, column]
            along += product * weight[column]
            grad_weight[column] += product * scale
        along *= scale * scale / np.float32(hidden)
        for column in range(hidden):
            across = grad[row, column] * weight[column] - x[row, column] * along
            grad_x[row, column] = across * scale


class FusedRMSNorm(Fused):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        result, kept = x.new_empty(x.shape), x.new_empty(len(x))
        rows, gain, out, scales = map(array, (x, weight, result, kept))
        run_parts(
            split(len(x), ELEMENT_WORK * len(weight)),
            lambda _, a, b: _forward(rows[a:b], gain, eps, out[a:b], scales[a:b]),
        )
        ctx.save_for_backward(x, weight, kept)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scales = map(array, ctx.saved_tensors)
        bounds = split(len(x), ELEMENT_WORK * len(weight))
        grad_x, grad_weights = grad.new_empty(x.shape), grad.new_zeros(len(bounds) - 1, len(weight))
        grads, out, sums = map(array, (grad, grad_x, grad_weights))
        run_parts(
            bounds,
            lambda part, a, b: _backward(
                grads[a:b], x[a:b], weight, scales[a:b], out[a:b], sums[part]
            ),
        )
        return grad_x, grad_weights.sum(0), None
