"""A linear map, alone or with a low-rank adapter."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from shoal.devices import matmul_dtype, without_autocast
from shoal.ops.backends import CPU, GPU, Operation, on_numba, upcast, uses_bf16_matmul
from shoal.ops.frozen import (
    FrozenMatmul,
    FrozenWeight,
    Weight,
    as_frozen,
    save_weights,
    saved_weights,
)
from shoal.ops.numba import FusedLinear
from shoal.ops.quantize import decode

# With fewer rows than this, packing the weight costs more than the matmul saves.
_MIN_ROWS = 32
# With fewer outputs than this, most lanes of each vector would idle.
_MIN_OUTPUTS = 8


def plain_linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    dtype = matmul_dtype(x)
    if isinstance(weight, Tensor) and (weight.dtype == x.dtype or as_frozen(weight, dtype) is None):
        return F.linear(x, weight, bias)
    out = FrozenMatmul.apply(x, as_frozen(weight, dtype), dtype, decode, F.linear)
    return out if bias is None else out + bias.to(out.dtype)


_LINEAR = Operation(plain_linear)


@_LINEAR.on(CPU)
def _by_numba(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor | None:
    rounds, wide, bias = uses_bf16_matmul(x), upcast(x), bias if bias is None else upcast(bias)
    is_worth_packing = x.numel() >= _MIN_ROWS * x.shape[-1] and len(weight) >= _MIN_OUTPUTS
    is_due = rounds or is_worth_packing or as_frozen(weight, x.dtype) is not None
    if not (is_due and on_numba(wide, bias, matrices=[weight])):
        return None
    out = FusedLinear.run(wide.reshape(-1, x.shape[-1]), weight, bias, rounds)
    return out.view(*x.shape[:-1], -1).to(x.dtype)


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """Map (..., in) to (..., out) by a weight (out, in)."""
    return _LINEAR(x.device, x.dtype, x, weight, bias)


def low_rank(x: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Return what an adapter adds, for factors a (rank, in) and b (out, rank)."""
    return linear(linear(x, a) * scale, b)


def plain_adapted_linear(
    x: Tensor, weight: Weight, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
) -> Tensor:
    return linear(x, weight, bias) + low_rank(x, a, b, scale)


def _values(weight: Weight, dtype: torch.dtype) -> Tensor:
    return decode(weight, dtype) if isinstance(weight, FrozenWeight) else weight


class _AdaptedLinear(torch.autograd.Function):
    """The adapter's matmuls add to the frozen weight's in place, forward and backward."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Weight, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
    ) -> Tensor:
        rows, a, b = x.reshape(-1, x.shape[-1]), a.to(x.dtype), b.to(x.dtype)
        low, bias = rows @ a.T, None if bias is None else bias.to(x.dtype)
        out = F.linear(rows, _values(weight, x.dtype), bias)
        save_weights(ctx, rows, weight, a, b, low)
        ctx.scale = scale
        # Autograd forbids changing a view that a Function returns; the detached alias is not one.
        return out.addmm_(low, b.T, alpha=scale).view(*x.shape[:-1], len(weight)).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, a, b, low = saved_weights(ctx, grad)
        pull, for_x = grad.reshape(-1, len(weight)), None
        for_low = (pull @ b).mul_(ctx.scale)
        if ctx.needs_input_grad[0]:
            for_x = (pull @ _values(weight, pull.dtype)).addmm_(for_low, a)
            for_x = for_x.view(*grad.shape[:-1], rows.shape[1])
        return for_x, None, None, for_low.T @ rows, (pull.T @ low).mul_(ctx.scale), None


_ADAPTED = Operation(plain_adapted_linear)


@_ADAPTED.on(GPU)
def _in_place(
    x: Tensor, weight: Weight, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
) -> Tensor | None:
    dtype = matmul_dtype(x)
    if isinstance(weight, Tensor) and (weight.requires_grad or weight.dtype != dtype):
        return None
    if bias is not None and bias.requires_grad:
        return None
    with without_autocast(x.device):
        return _AdaptedLinear.apply(x.to(dtype), weight, bias, a, b, scale)


def adapted_linear(
    x: Tensor, weight: Weight, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
) -> Tensor:
    """Multiply by weight + scale * b @ a, which is never formed."""
    return _ADAPTED(x.device, matmul_dtype(x), x, weight, bias, a, b, scale)
