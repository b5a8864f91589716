"""A linear map on the compiled product. `torch.nn.functional.linear` is its specification."""

import torch.nn.functional as F
from torch import Tensor

from shoal.devices import product_dtype
from shoal.ops._back_ends import on_numba, rounds_products, widened
from shoal.ops._frozen import Widened, is_narrow
from shoal.ops.numba import FusedLinear

# With fewer rows than this, packing the weight costs more than the product saves.
_MIN_ROWS = 32
# With fewer outputs than this, most lanes of each vector would idle.
_MIN_OUTPUTS = 8


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """(..., in) to (..., out) by a weight (out, in)."""
    if rounds_products(x):
        wide, shift = widened(x), bias if bias is None else widened(bias)
        if on_numba(wide, weight, shift, matrices=[weight]):
            return _fused(wide, weight, shift, True).to(x.dtype)
    narrow = weight.dtype != x.dtype and is_narrow(weight, product_dtype(x))
    is_worth_packing = x.numel() >= _MIN_ROWS * x.shape[-1] and len(weight) >= _MIN_OUTPUTS
    if not ((narrow or is_worth_packing) and on_numba(x, weight, bias, matrices=[weight])):
        if not narrow:
            return F.linear(x, weight, bias)
        out = Widened.apply(x, weight, F.linear)
        return out if bias is None else out + bias
    return _fused(x, weight, bias, False)


def _fused(x: Tensor, weight: Tensor, bias: Tensor | None, rounds: bool) -> Tensor:
    out = FusedLinear.apply(x.reshape(-1, x.shape[-1]), weight, bias, rounds)
    return out.view(*x.shape[:-1], -1)
