"""Links a weight's half-precision copy to its master, whose gradient kernels add to directly."""

from typing import Any

import torch
from torch import Tensor

from shoal.compat import base_of


class GradientSum:
    """The gradient that one backward pass gives a master, in the master's dtype."""

    def __init__(self, master: Tensor, accumulates: bool) -> None:
        self._master, self._accumulates = master, accumulates and master.is_leaf
        self._total: Tensor | None = None

    def _so_far(self) -> Tensor | None:
        """Return the sum so far, which takes over the master's gradient, so that its hooks run."""
        master = self._master
        if self._total is None and self._accumulates and master.grad is not None:
            self._total, master.grad = master.grad, None
        return self._total

    def claim(self, view: Tensor) -> tuple[Tensor, bool]:
        """Return memory shaped like a view of the copy, and whether it already holds a sum."""
        adds = (total := self._so_far()) is not None
        self._total = torch.empty_like(self._master) if total is None else total
        return self._total.as_strided(view.shape, view.stride()), adds

    def take(self, grad: Tensor | None) -> Tensor | None:
        """Return the sum, with what came through autograd."""
        total, self._total = self._total if grad is None else self._so_far(), None
        if grad is None:
            return total
        return grad.to(self._master.dtype) if total is None else total.add_(grad)


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, master: Tensor, copy: Tensor, accumulates: bool) -> Tensor:
        ctx.gradient_sum = GradientSum(master, accumulates)
        ctx.set_materialize_grads(False)
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        return ctx.gradient_sum.take(grad), None, None


class _RoundedInGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, master: Tensor, copy: Tensor) -> Tensor:
        ctx.dtype = master.dtype
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.to(ctx.dtype), None


def rounded(master: Tensor, copy: Tensor, accumulates: bool = False) -> Tensor:
    """Return `copy`, with its gradient going to `master`.

    With `accumulates`, that is added to `master.grad` in place. It is for `backward()` alone, as
    `autograd.grad` would find the earlier gradient in its result.
    """
    if not (master.requires_grad and torch.is_grad_enabled()):
        return copy.detach()
    if torch.compiler.is_compiling():
        return _RoundedInGraph.apply(master, copy.detach())
    return _Rounded.apply(master, copy.detach(), accumulates)


def gradient_sum_of(weight: Tensor | None) -> GradientSum | None:
    """Return the sum behind a result of `rounded`, or behind a transposed view of one."""
    if weight is None or torch.compiler.is_compiling():
        return None
    base = base_of(weight)
    is_whole = base.is_contiguous() and base.numel() == weight.numel()
    return getattr(base.grad_fn, "gradient_sum", None) if is_whole else None
