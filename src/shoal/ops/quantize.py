"""Packs matrices into a quantized format, and decodes them.

Each row is packed by itself, and by arithmetic that is exact on any machine. Stored runs pack their
base anew when they are opened, so what these functions give may never change.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.ops import triton
from shoal.ops.backends import GPU, Operation, on_triton
from shoal.ops.frozen import E8M0, NF4, RELATIVE, STEP_BITS, Format, FrozenWeight, plain_decode
from shoal.ops.numba import nearest_nf4

PACKINGS = {"nf4": Format("nf4", 64, RELATIVE), "fp8": Format("fp8", 128, E8M0)}
"""The formats that Shoal packs into. Both decode to numbers that bf16 holds exactly."""
_LARGEST_FP8_BITS = 0x43E00000  # Of 448 in fp32.
_ONE_BITS, _LEAST_EXPONENT, _GREATEST_EXPONENT = 0x3F800000, 16, 252
# The search for NF4's scales sees a block in units of its largest value's power of two. It rounds
# values to `_LEVELS` in a unit, and tries the scales from 0.75 to 2.875 with either sign.
_LEVELS, _FIRST_TRIED, _TRIED = 128, _ONE_BITS - (8 << STEP_BITS), 32


def _in_blocks(rows: Tensor, block: int) -> Tensor:
    missing = -rows.shape[1] % block
    return (F.pad(rows, (0, missing)) if missing else rows).unflatten(1, (-1, block))


@cache
def _squared_errors() -> Tensor:
    """Return (levels, 2 * _TRIED) errors: of each value from -2 to 2, under each scale and sign.

    They are whole numbers so small that fp32 sums a block's exactly, in any order.
    """
    with torch.device("cpu"):
        steps = torch.arange(_TRIED, dtype=torch.int32) << STEP_BITS
        scales = (_FIRST_TRIED + steps).view(torch.float32).double()
        signed = torch.stack([scales, -scales], 1).flatten()
        values = torch.arange(-2 * _LEVELS, 2 * _LEVELS + 1, dtype=torch.float64) / _LEVELS
        points = signed[:, None] * torch.tensor(NF4, dtype=torch.float64)
    distances = (values[:, None, None] - points).abs().amin(2)
    return (distances * distances * 2**17).ceil().float()


def _best_nf4_scales(blocks: Tensor, largest_bits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scales that round blocks (O, blocks, size) best: sizes as bits, and signs.

    A block's largest value is seldom its best scale, and NF4 has more values above 0 than below.
    """
    exponents = (largest_bits >> 23).clamp(_LEAST_EXPONENT, _GREATEST_EXPONENT) << 23
    units = (2 * _ONE_BITS - exponents).view(torch.float32) * _LEVELS
    levels = (blocks * units[..., None]).round_().clamp_(-2 * _LEVELS, 2 * _LEVELS).int()
    errors = F.embedding_bag(levels.flatten(0, 1).add_(2 * _LEVELS), _squared_errors(), mode="sum")
    best = errors.min(1).indices.int().view_as(exponents)
    return exponents + (_FIRST_TRIED - _ONE_BITS) + (best >> 1 << STEP_BITS), best & 1


def pack_scales(rows: Tensor, form: Format) -> Tensor:
    """Return the (O, bytes) scales of finite rows (O, I) on the CPU, for one of `PACKINGS`."""
    blocks = _in_blocks(rows, form.block)
    bits = blocks.abs().amax(2).float().view(torch.int32)
    if form.scales == E8M0:  # The least power of two under which the block's largest value fits.
        return (((bits - _LARGEST_FP8_BITS - 1) >> 23) + 128).clamp(1, 254).to(torch.uint8)
    bits, signs = _best_nf4_scales(blocks.float(), bits)
    largest = bits.amax(1, keepdim=True)
    steps = ((largest - bits) >> STEP_BITS).clamp(max=127)
    return torch.cat([largest.view(torch.uint8), (steps << 1 | signs).to(torch.uint8)], 1)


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
