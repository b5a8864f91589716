"""What a click model takes from its pooled rows, with one gradient written for all of it.

Shapes: B samples, F columns, W numbers in a row, H outputs.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from shoal.kernels._matmul import matmul
from shoal.kernels._runtime import ELEMENT_WORK, Array, applies, array, kernel, run_parts, split

Moments = tuple[Tensor, Tensor, Tensor]


def plain_linear_and_moments(rows: Tensor, weight: Tensor) -> Moments:
    return F.linear(rows.flatten(1), weight), rows.sum(1), rows.square().sum(1)


def linear_and_moments(rows: Tensor, weight: Tensor) -> Moments:
    """Rows (B, F, W) mapped by weight (H, F W), and their (B, W) sums and sums of squares."""
    if applies(rows, weight):
        return _LinearAndMoments.apply(rows.contiguous(), weight)
    return plain_linear_and_moments(rows, weight)


@kernel
def _forward(rows: Array, sums: Array, squares: Array) -> None:
    for sample in range(len(rows)):
        total, squared = sums[sample], squares[sample]
        for column in range(rows.shape[1]):
            for place in range(rows.shape[2]):
                value = rows[sample, column, place]
                total[place] += value
                squared[place] += value * value


@kernel
def _backward(rows: Array, for_sums: Array, for_squares: Array, grad: Array) -> None:
    for sample in range(len(rows)):
        constant, slope = for_sums[sample], for_squares[sample]
        for column in range(rows.shape[1]):
            for place in range(rows.shape[2]):
                linear = np.float32(2) * slope[place] * rows[sample, column, place]
                grad[sample, column, place] += constant[place] + linear


def _by_sample(loop: Any, *tensors: Tensor) -> None:
    arrays = list(map(array, tensors))
    bounds = split(len(arrays[0]), ELEMENT_WORK * arrays[0][0].size)
    run_parts(bounds, lambda _, a, b: loop(*(each[a:b] for each in arrays)))


class _LinearAndMoments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Moments:
        ctx.save_for_backward(rows, weight)
        sums, squares = (rows.new_zeros(len(rows), rows.shape[2]) for _ in range(2))
        _by_sample(_forward, rows, sums, squares)
        return matmul(rows.flatten(1), weight.T), sums, squares

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, for_sums: Tensor, for_squares: Tensor) -> Any:
        (rows, weight), grad = ctx.saved_tensors, grad.contiguous()
        for_weight = matmul(grad.T, rows.flatten(1))
        for_rows = matmul(grad, weight).view(rows.shape)
        _by_sample(_backward, rows, for_sums, for_squares, for_rows)
        return for_rows, for_weight
