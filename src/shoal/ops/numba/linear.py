"""A linear map on the compiled matmul."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.function import once_differentiable

from shoal.compat import base_of, version_of
from shoal.ops.frozen import Weight, save_weights, saved_weights
from shoal.ops.numba.matmul import matmul
from shoal.ops.numba.runtime import Fused


class _Latest(threading.local):
    """The last input that was rounded, and its copy, for as long as others hold them."""

    form: object = None
    base: Callable[[], Tensor | None] = type(None)
    copy: Callable[[], Tensor | None] = type(None)


_latest = _Latest()


def _rounded(x: Tensor) -> Tensor:
    """Return x as its weight's gradient reads it. Layers in a row with one input share that."""
    base, form = base_of(x), (version_of(x), x.shape, x.stride(), x.storage_offset())
    if (copy := _latest.copy()) is None or _latest.base() is not base or _latest.form != form:
        copy = x.bfloat16()
        _latest.form, _latest.base, _latest.copy = form, weakref.ref(base), weakref.ref(copy)
    return copy


class FusedLinear(Fused):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, bias: Tensor | None, rounds: bool) -> Tensor:
        ctx.rounds = rounds
        kept = (_rounded(x) if rounds else x) if ctx.needs_input_grad[1] else None
        save_weights(ctx, kept, weight)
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
