"""RMS norm in one pass each way."""

import torch.nn.functional as F
from torch import Tensor

from shoal.ops.backends import CPU, GPU, Operation, on_numba, on_triton
from shoal.ops.numba import FusedRMSNorm
from shoal.ops.triton import WIDEST_NORM, RMSNorm


def plain_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.dtype == weight.dtype:
        return F.rms_norm(x, weight.shape, weight, eps)
    return (F.rms_norm(x, weight.shape, None, eps) * weight).to(x.dtype)


_RMS_NORM = Operation(plain_rms_norm)


@_RMS_NORM.on(CPU)
def _by_numba(x: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    if x.shape[-1:] != weight.shape or not on_numba(x, weight):
        return None
    return FusedRMSNorm.run(x.reshape(-1, len(weight)), weight, eps).view(x.shape)


@_RMS_NORM.on(GPU)
def _by_triton(x: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    fits = x.shape[-1:] == weight.shape and len(weight) <= WIDEST_NORM
    if not (fits and on_triton("rms_norm", x.device, x.dtype)):
        return None
    return RMSNorm.apply(x.reshape(-1, len(weight)), weight, eps).view(x.shape)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalise (..., hidden) over its last dimension and scale it by weight (hidden,)."""
    return _RMS_NORM(x.device, x.dtype, x, weight, eps)
