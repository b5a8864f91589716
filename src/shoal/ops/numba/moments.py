"""A linear map of pooled rows, with their sums and sums of squares."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.autograd.function import once_differentiable

from shoal.ops.numba.matmul import matmul
from shoal.ops.numba.runtime import ELEMENT_WORK, Array, Fused, array, kernel, run_parts, split

Moments = tuple[Tensor, Tensor, Tensor]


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


class FusedMoments(Fused):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, rounds: bool) -> Moments:
        ctx.rounds = rounds
        ctx.save_for_backward(rows, weight)
        sums, squares = (rows.new_zeros(len(rows), rows.shape[2]) for _ in range(2))
        _by_sample(_forward, rows, sums, squares)
        return matmul(rows.flatten(1), weight.T, rounds=rounds), sums, squares

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, for_sums: Tensor, for_squares: Tensor) -> Any:
        (rows, weight), grad = ctx.saved_tensors, grad.contiguous()
        for_weight = matmul(grad.T, rows.flatten(1), rounds=ctx.rounds)
        for_rows = matmul(grad, weight, rounds=ctx.rounds).view(rows.shape)
        _by_sample(_backward, rows, for_sums, for_squares, for_rows)
        return for_rows, for_weight, None
