"""A linear map on the compiled product. `torch.nn.functional.linear` is its specification."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from shoal.kernels._matmul import matmul
from shoal.kernels._runtime import applies

# With fewer rows than this, packing the weight costs more than the product saves.
_MIN_ROWS = 32
# With fewer outputs than this, most lanes of each vector would idle.
_MIN_OUTPUTS = 8


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """(..., in) to (..., out) by a weight (out, in)."""
    if (
        not applies(x, weight, bias)
        or x.numel() < _MIN_ROWS * x.shape[-1]
        or len(weight) < _MIN_OUTPUTS
    ):
        return F.linear(x, weight, bias)
    return _Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], -1)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        out = matmul(x, weight.T)
        return out if bias is None else out.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        grad = grad.contiguous()
        return (
            matmul(grad, weight) if for_x else None,
            matmul(grad.T, x) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )
