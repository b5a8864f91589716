"""RMS norm in one pass each way, which keeps only its input."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shoal.ops.triton.launch import launch, power_of_two, tiles

WIDEST_NORM = 8192
_ELEMENTS, _PROGRAMS = 2048, 512


def _sizes(x: Tensor) -> tuple[list[int], int]:
    """Return the kernels' integers, and their warps."""
    columns = power_of_two(x.shape[1])
    return [*x.shape, max(1, _ELEMENTS // columns), columns], max(4, columns // 512)


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        reads, out = [x.contiguous(), weight.contiguous()], x.new_empty(x.shape)
        (sizes, warps), ctx.eps = _sizes(x), eps
        launch("rms_norm", [tiles(len(x), sizes[2])], reads, [out], sizes, [eps], warps=warps)
        ctx.save_for_backward(*reads)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        sizes, warps = _sizes(x)
        grid, reads = [torch.sym_min(_PROGRAMS, tiles(len(x), sizes[2]))], [x, weight]
        writes = [x.new_empty(x.shape), x.new_empty(*grid, x.shape[1], dtype=torch.float32)]
        reads.append(grad.contiguous())
        launch("rms_norm_backward", grid, reads, writes, sizes, [ctx.eps], warps=warps)
        return writes[0], writes[1].sum(0) if ctx.needs_input_grad[1] else None, None
