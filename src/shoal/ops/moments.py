"""What a click model takes from its pooled rows, with one gradient written for all of it.

Shapes: B samples, F columns, W numbers in a row, H outputs.
"""

import torch.nn.functional as F
from torch import Tensor

from shoal.ops.backends import CPU, Operation, on_numba, uses_bf16_matmul
from shoal.ops.numba import FusedMoments, Moments


def plain_linear_and_moments(rows: Tensor, weight: Tensor) -> Moments:
    return F.linear(rows.flatten(1), weight), rows.sum(1), rows.square().sum(1)


_MOMENTS = Operation(plain_linear_and_moments)


@_MOMENTS.on(CPU)
def _by_numba(rows: Tensor, weight: Tensor) -> Moments | None:
    if not on_numba(rows, weight):
        return None
    return FusedMoments.run(rows.contiguous(), weight, uses_bf16_matmul(rows))


def linear_and_moments(rows: Tensor, weight: Tensor) -> Moments:
    """Rows (B, F, W) mapped by weight (H, F W), and their (B, W) sums and sums of squares."""
    return _MOMENTS(rows.device, rows.dtype, rows, weight)
