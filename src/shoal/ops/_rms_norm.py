"""RMS norm in one pass each way. `torch.nn.functional.rms_norm` is its specification."""

import torch.nn.functional as F
from torch import Tensor

from shoal.ops._back_ends import on_numba
from shoal.ops.numba import FusedRMSNorm


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalise (..., hidden) over its last dimension and scale it by weight (hidden,)."""
    if not on_numba(x, weight) or x.shape[-1:] != weight.shape:
        return F.rms_norm(x, weight.shape, weight, eps)
    return FusedRMSNorm.apply(x.reshape(-1, len(weight)), weight, eps).view(x.shape)
