"""Rotary position embedding, pairing element i of a head with element i + size / 2."""

import torch
from torch import Tensor

from shoal.ops._back_ends import on_numba
from shoal.ops.numba import FusedRotation


def plain_rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn x (batch, seq, heads, size) by the fixed angles of cos and sin (seq, size / 2)."""
    if on_numba(x, cos, sin) and cos.shape == sin.shape == (x.shape[1], x.shape[3] / 2):
        return FusedRotation.apply(x, cos, sin)
    return plain_rotate(x, cos, sin)
