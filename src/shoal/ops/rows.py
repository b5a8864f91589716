"""Copies tokens into rows, and sums rows back into their tokens.

Shapes: T tokens, N rows, H hidden. `sources` (N,) is each row's token, and `places` (T, any) each
token's rows, filled up with -1.
"""

import torch
from torch import Tensor

from shoal.ops.backends import GPU, Operation, on_triton
from shoal.ops.triton import Collect, Spread


def places_of(mask: Tensor, count: int) -> Tensor:
    """Return where the `count` true elements of a vector are.

    `nonzero` would wait to count them.
    """
    return torch.searchsorted(mask.cumsum(0), torch.arange(count, device=mask.device), right=True)


def plain_spread(tokens: Tensor, sources: Tensor, places: Tensor, dtype: torch.dtype) -> Tensor:
    wide = torch.promote_types(tokens.dtype, torch.float32)  # For the sum of its gradients.
    return tokens.to(wide).index_select(0, sources).to(dtype)


def plain_collect(rows: Tensor, sources: Tensor, places: Tensor, dtype: torch.dtype) -> Tensor:
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    return rows.new_zeros(len(places), rows.shape[1]).index_add_(0, sources, rows).to(dtype)


_SPREAD, _COLLECT = Operation(plain_spread), Operation(plain_collect)


@_SPREAD.on(GPU)
def _spread(x: Tensor, sources: Tensor, places: Tensor, dtype: torch.dtype) -> Tensor | None:
    return Spread.apply(x, sources, places, dtype) if on_triton("rows", x.device, dtype) else None


@_COLLECT.on(GPU)
def _collect(x: Tensor, sources: Tensor, places: Tensor, dtype: torch.dtype) -> Tensor | None:
    is_sound = on_triton("rows", x.device, x.dtype)
    return Collect.apply(x, sources, places, dtype) if is_sound else None


def spread(tokens: Tensor, sources: Tensor, places: Tensor, dtype: torch.dtype) -> Tensor:
    """Return (N, H) in `dtype`."""
    return _SPREAD(tokens.device, dtype, tokens, sources, places, dtype)


def collect(rows: Tensor, sources: Tensor, places: Tensor, dtype: torch.dtype) -> Tensor:
    """Return (T, H) in `dtype`, summed in fp32 or wider."""
    return _COLLECT(rows.device, rows.dtype, rows, sources, places, dtype)
