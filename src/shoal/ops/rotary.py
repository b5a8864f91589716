"""Rotary position embedding, pairing element i of a head with element i + pairs."""

import torch
from torch import Tensor

from shoal.ops.backends import CPU, GPU, Operation, on_numba, on_triton
from shoal.ops.numba import FusedRotation
from shoal.ops.triton import Rotation


def plain_rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    pairs = cos.shape[2]
    first, second, rest = x.split([pairs, pairs, x.shape[3] - 2 * pairs], dim=3)
    rows = len(cos) // x.shape[1] if x.shape[1] else 1
    cos, sin = (angles.unflatten(0, (rows, x.shape[1]))[:, :, None] for angles in (cos, sin))
    turned = (
        first * cos[..., 0, :] - second * sin[..., 0, :],
        second * cos[..., -1, :] + first * sin[..., -1, :],
    )
    return torch.cat([*turned, rest], dim=3).to(x.dtype)


_ROTATE = Operation(plain_rotate)


@_ROTATE.on(CPU)
def _by_numba(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
    return FusedRotation.run(x, cos, sin, False) if on_numba(x, cos, sin) else None


@_ROTATE.on(GPU)
def _by_triton(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
    return Rotation.apply(x, cos, sin, False) if on_triton("rotary", x.device, x.dtype) else None


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn x (batch, seq, heads, size) by the fixed angles of cos and sin (positions, 1, pairs).

    There are seq positions, or batch * seq. A 2 in place of the 1 gives the pairs' second elements
    angles of their own. What a head has beyond its pairs stays as it is.
    """
    return _ROTATE(x.device, x.dtype, x, cos, sin)
