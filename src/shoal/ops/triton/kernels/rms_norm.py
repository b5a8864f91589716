"""RMS norm, M whole rows at a time, in fp32 whatever its tensors are in."""

import triton
import triton.language as tl

from shoal.ops.triton.kernels.tiles import within


@triton.jit
def _cells(
    tile: int, count: int, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    rows, columns = (tile * M + tl.arange(0, M)).to(tl.int64)[:, None], tl.arange(0, N)[None, :]
    return rows * WIDTH + columns, (rows < count) & within(columns, WIDTH, N)


@triton.jit
def _gains(weight: tl.tensor, WIDTH: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, N)[None, :]
    return tl.load(weight + columns, within(columns, WIDTH, N), 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def rms_norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor,
    count: int, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr, eps: float,
) -> None:  # fmt: skip
    cells, inside = _cells(tl.program_id(0), count, WIDTH, M, N)
    rows = tl.load(x + cells, inside, 0.0).to(tl.float32)
    scales = tl.rsqrt(tl.sum(rows * rows, 1) / WIDTH + eps)[:, None]
    tl.store(out + cells, rows * scales * _gains(weight, WIDTH, N), inside)


@triton.jit(do_not_specialize=["count"])
def rms_norm_backward(
    x: tl.tensor, weight: tl.tensor, grad: tl.tensor, for_x: tl.tensor, for_weight: tl.tensor,
    count: int, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr, eps: float,
) -> None:  # fmt: skip
    """Write the gradients.

    Each program has a row of `for_weight`, so their sum's order is fixed.
    """
    gains, total = _gains(weight, WIDTH, N), tl.zeros((M, N), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(count, M), tl.num_programs(0)):
        cells, inside = _cells(tile, count, WIDTH, M, N)
        rows = tl.load(x + cells, inside, 0.0).to(tl.float32)
        pull = tl.load(grad + cells, inside, 0.0).to(tl.float32)
        scales = tl.rsqrt(tl.sum(rows * rows, 1) / WIDTH + eps)[:, None]
        normed = tl.where(inside, rows * scales, 0.0)
        total += pull * normed
        along = tl.sum(pull * gains * normed, 1)[:, None] / WIDTH
        tl.store(for_x + cells, (pull * gains - normed * along) * scales, inside)
    columns = tl.arange(0, N)
    tl.store(for_weight + tl.program_id(0) * WIDTH + columns, tl.sum(total, 0), columns < WIDTH)
