"""A linear map on the compiled product. `torch.nn.functional.linear` is its specification."""

import torch.nn.functional as F
from torch import Tensor

from shoal.ops._back_ends import on_numba
from shoal.ops.numba import FusedLinear

# With fewer rows than this, packing the weight costs more than the product saves.
_MIN_ROWS = 32


# With fewer outputs than this, most lanes of each vector would idle.
_MIN_OUTPUTS = 8


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """(..., in) to (..., out) by a weight (out, in)."""
    if (
        not on_numba(x, weight, bias)
        or x.numel() < _MIN_ROWS * x.shape[-1]
        or len(weight) < _MIN_OUTPUTS
    ):
        return F.linear(x, weight, bias)
    return FusedLinear.apply(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], -1)
