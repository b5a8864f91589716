"""The draws of `ops.dropout`."""

import triton
import triton.language as tl

from shoal.ops import numba
from shoal.ops.triton.kernels._tiles import within

_STRIDE = tl.constexpr(numba.STRIDE)
_FIRST_ROUND, _SECOND_ROUND = tl.constexpr(numba.FIRST_ROUND), tl.constexpr(numba.SECOND_ROUND)


@triton.jit
def kept(keys: tl.tensor, columns: tl.tensor, least: int) -> tl.tensor:
    bits = (keys.to(tl.uint32) + columns.to(tl.uint32) * _STRIDE) ^ (keys >> 32).to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * _FIRST_ROUND
    bits = (bits ^ (bits >> 16)) * _SECOND_ROUND
    return (bits >> 8).to(tl.int32) >= least


@triton.jit(do_not_specialize=["least"])
def drop(
    x: tl.tensor, keys: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, least: int, scale: float,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = within(columns, WIDTH, COLUMNS)
    values = tl.load(x + row * WIDTH + columns, inside).to(tl.float32)
    factors = tl.where(kept(tl.load(keys + row), columns, least), scale, 0.0)
    tl.store(out + row * WIDTH + columns, values * factors, inside)
