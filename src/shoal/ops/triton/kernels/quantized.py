"""Decodes a quantized weight into half precision."""

import triton
import triton.language as tl

from shoal.ops import frozen
from shoal.ops.triton.kernels.tiles import within

_FP32, _E8M0 = tl.constexpr(frozen.FP32), tl.constexpr(frozen.E8M0)
_STEP_BITS = tl.constexpr(frozen.STEP_BITS)


@triton.jit
def _word(place: tl.tensor, real: tl.tensor) -> tl.tensor:
    """Load four bytes that need not be aligned."""
    word = tl.load(place, real, 0).to(tl.int32)
    for byte in tl.static_range(1, 4):
        word |= tl.load(place + byte, real, 0).to(tl.int32) << (8 * byte)
    return word


@triton.jit
def decode(
    codes: tl.tensor, scales: tl.tensor, table: tl.tensor, bounds: tl.tensor, out: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, SCALE_BYTES: tl.constexpr, FIRST: tl.constexpr,
    PER_BYTE: tl.constexpr, BLOCK: tl.constexpr, SCALES: tl.constexpr, RUN: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write RUNS runs of one expert's values, unless `bounds` gives it no rows.

    A run is RUN neighbours that share a row and a scale.
    """
    ACROSS: tl.constexpr = INPUTS // RUN
    BYTES: tl.constexpr = RUN // PER_BYTE
    expert = tl.program_id(1).to(tl.int64)
    if bounds is not None and tl.load(bounds + expert) == tl.load(bounds + expert + 1):
        return
    runs = tl.program_id(0) * RUNS + tl.arange(0, RUNS)[:, None]
    real, blocks = within(runs, OUTPUTS * ACROSS, RUNS), (FIRST + runs % ACROSS * RUN) // BLOCK
    own = scales + expert * (OUTPUTS * SCALE_BYTES) + runs // ACROSS * SCALE_BYTES
    if SCALES == _FP32:
        scale = _word(own + 4 * blocks, real)
    elif SCALES == _E8M0:
        scale = tl.load(own + blocks, real, 0).to(tl.int32) << 23
    else:
        steps = tl.load(own + 4 + blocks, real, 0).to(tl.int32)
        scale = _word(own, real) - (steps >> 1 << _STEP_BITS) | steps << 31
    codes += expert * (OUTPUTS * ACROSS * BYTES)
    byte = tl.load(codes + runs * BYTES + tl.arange(0, BYTES)[None, :], real, 0).to(tl.int32)
    values = tl.load(table + PER_BYTE * byte)
    if PER_BYTE == 2:
        values = tl.interleave(values, tl.load(table + 2 * byte + 1))
    out += expert * (OUTPUTS * INPUTS)
    values *= scale.to(tl.float32, bitcast=True)
    tl.store(out + runs * RUN + tl.arange(0, RUN)[None, :], values, real)
