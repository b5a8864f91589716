"""Frozen weights may be stored in bfloat16 while the products are taken in a wider dtype."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Product = Callable[[Tensor, Tensor], Tensor]


def is_narrow(weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether it is such a weight, for products in `dtype`."""
    return weight.dtype == torch.bfloat16 and not weight.requires_grad and dtype.itemsize > 2


class Widened(torch.autograd.Function):
    """`product(x, weight)` for a weight (..., out, in), whose wide copy is not kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, product: Product) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.multiplications = product
        return product(x, weight.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (weight,) = ctx.saved_tensors
        return ctx.multiplications(grad, weight.to(grad.dtype).mT), None, None
