"""The draws of `ops.dropout`."""

import triton
import triton.language as tl

from shoal.ops import numba
from shoal.ops.triton.kernels.tiles import within

_STRIDE = tl.constexpr(numba.STRIDE)
_FIRST_ROUND, _SECOND_ROUND = tl.constexpr(numba.FIRST_ROUND), tl.constexpr(numba.SECOND_ROUND)


@triton.jit
def kept(keys: tl.tensor, columns: tl.tensor, least: int) -> tl.tensor:
    bits = (keys.to(tl.uint32) + columns.to(tl.uint32) * _STRIDE) ^ (keys >> 32).to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * _FIRST_ROUND
    bits = (bits ^ (bits >> 16)) * _SECOND_ROUND
    return (bits >> 8).to(tl.int32) >= least


@triton.jit(do_not_specialize=["count", "least"])
def drop(
    x: tl.tensor, keys: tl.tensor, out: tl.tensor,
    count: int, least: int, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr, scale: float,
) -> None:  # fmt: skip
    rows = (tl.program_id(0) * M + tl.arange(0, M)).to(tl.int64)[:, None]
    columns = tl.program_id(1) * N + tl.arange(0, N)[None, :]
    cells, inside = rows * WIDTH + columns, (rows < count) & within(columns, WIDTH, N)
    factors = tl.where(kept(tl.load(keys + rows, rows < count, 0), columns, least), scale, 0.0)
    tl.store(out + cells, tl.load(x + cells, inside).to(tl.float32) * factors, inside)
