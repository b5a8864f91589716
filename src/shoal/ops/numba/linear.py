"""A linear map on the compiled matmul."""

from typing import Any

from torch import Tensor
from torch.autograd.function import once_differentiable

from shoal.ops.frozen import Weight, save_weights, saved_weights
from shoal.ops.numba.matmul import matmul
from shoal.ops.numba.runtime import Fused


class FusedLinear(Fused):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, bias: Tensor | None, rounds: bool) -> Tensor:
        ctx.rounds = rounds
        save_weights(ctx, x if ctx.needs_input_grad[1] else None, weight)
        out = matmul(x, weight.mT, rounds=rounds)
        return out if bias is None else out.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = saved_weights(ctx, grad)
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        grad = grad.contiguous()
        return (
            matmul(grad, weight, rounds=ctx.rounds) if for_x else None,
            matmul(grad.T, x, rounds=ctx.rounds) if for_weight else None,
            grad.sum(0) if for_bias else None,
            None,
        )
