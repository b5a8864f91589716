"""Packs matrices into a quantized format, and decodes them.

Each row is packed by itself, and by arithmetic that is exact on any machine. Stored runs pack their
base anew when they are opened, so what these functions give may never change.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.ops import triton
from shoal.ops.backends import GPU, Operation, on_triton
from shoal.ops.frozen import E8M0, RELATIVE, STEP_BITS, Format, FrozenWeight, plain_decode
from shoal.ops.numba import nearest_nf4

PACKINGS = {"nf4": Format("nf4", 64, RELATIVE), "fp8": Format("fp8", 128, E8M0)}
"""The formats that Shoal packs into. Both decode to numbers that bf16 holds exactly."""
_LARGEST_FP8_BITS = 0x43E00000  # Of 448 in fp32.


def _in_blocks(rows: Tensor, block: int) -> Tensor:
    missing = -rows.shape[1] % block
    return (F.pad(rows, (0, missing)) if missing else rows).unflatten(1, (-1, block))


def pack_scales(rows: Tensor, form: Format) -> Tensor:
    """Return the (O, bytes) scales of finite rows (O, I) on the CPU, for one of `PACKINGS`."""
    bits = _in_blocks(rows, form.block).abs().amax(2).float().view(torch.int32)
    if form.scales == E8M0:  # The least power of two under which the block's largest value fits.
        return (((bits - _LARGEST_FP8_BITS - 1) >> 23) + 128).clamp(1, 254).to(torch.uint8)
    largest = bits.amax(1, keepdim=True)
    steps = (largest - bits + (1 << STEP_BITS - 1)) >> STEP_BITS
    steps = steps.minimum(largest >> STEP_BITS).clamp(max=255)
    return torch.cat([largest.view(torch.uint8), steps.to(torch.uint8)], 1)


def pack_codes(rows: Tensor, form: Format) -> Tensor:
    """Return the (O, I / per_byte) codes that are nearest to the rows, under `pack_scales`."""
    scales, blocks = form.decoded_scales(pack_scales(rows, form)), _in_blocks(rows, form.block)
    if form.name == "fp8":
        codes = (blocks / scales[..., None]).to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        codes = nearest_nf4(blocks.float(), scales)
    return codes.flatten(1)[:, : rows.shape[1] // form.per_byte]


_DECODE = Operation(plain_decode)


@_DECODE.on(GPU)
def _by_triton(weight: FrozenWeight, dtype: torch.dtype) -> Tensor | None:
    return triton.decode(weight, dtype) if decodes_on_triton(weight, dtype) else None


def decodes_on_triton(weight: FrozenWeight, dtype: torch.dtype) -> bool:
    if (form := weight.format) is None:
        return False
    return on_triton("decode", weight.data.device, dtype, form.per_byte, form.scales)


def decode(weight: FrozenWeight, dtype: torch.dtype) -> Tensor:
    """Return a frozen weight's values in `dtype`."""
    return _DECODE(weight.data.device, dtype, weight, dtype)
