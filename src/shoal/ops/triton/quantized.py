"""Decodes a quantized weight in one pass, for the usual matmuls to take."""

import torch
from torch import Tensor

from shoal.opaque import opaque
from shoal.ops.frozen import FrozenWeight
from shoal.ops.triton.launch import launch, tiles

_LONGEST_RUN, _VALUES, _MOST_RUNS = 64, 4096, 512


def _room(codes: Tensor, _: Tensor, table: Tensor, dtype: torch.dtype, *__: object) -> Tensor:
    return codes.new_empty(*codes.shape[:-1], codes.shape[-1] * table.shape[1], dtype=dtype)


@opaque(_room)  # A compiler that saw the result's allocation would move it to the forward pass.
def _decode(
    codes: Tensor, scales: Tensor, table: Tensor, dtype: torch.dtype, bounds: Tensor | None,
    first: int, block: int, kind: int,
) -> Tensor:  # fmt: skip
    out, run = _room(codes, scales, table, dtype), _LONGEST_RUN
    outputs, inputs = out.shape[-2:]
    while inputs % run or block % run or first % run:
        run //= 2
    runs = min(_VALUES // run, _MOST_RUNS)
    launch(
        "decode",
        [tiles(outputs * inputs // run, runs), len(out) if out.dim() == 3 else 1],
        [codes.contiguous(), scales.contiguous(), table, bounds],
        [out],
        [outputs, inputs, scales.shape[-1], first, table.shape[1], block, kind, run, runs],
    )
    return out


def decode(weight: FrozenWeight, dtype: torch.dtype, bounds: Tensor | None = None) -> Tensor:
    """Return its values. Experts to which `Routes.bounds` gives no rows stay uninitialised."""
    assert weight.format is not None
    sizes = weight.first, weight.format.block, weight.format.scales
    out = _decode(weight.data, weight.scales, weight.table, dtype, bounds, *sizes)
    return out.mT if weight.is_transposed else out
