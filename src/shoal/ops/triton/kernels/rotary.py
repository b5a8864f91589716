"""Rotary positions, for M heads at a time."""

import triton
import triton.language as tl

from shoal.ops.triton.kernels.tiles import within


@triton.jit(do_not_specialize=["count", "positions"])
def rotate(
    x: tl.tensor, cos: tl.tensor, sin: tl.tensor, out: tl.tensor, count: int, positions: int,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr, HALVES: tl.constexpr,
    BACKWARD: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """Turn `count` heads by angles (positions, HALVES, PAIRS), and copy the rest of each head."""
    rows = (tl.program_id(0) * M + tl.arange(0, M))[:, None]
    pairs = tl.arange(0, N)[None, :]
    cells, inside = rows.to(tl.int64) * SIZE + pairs, (rows < count) & within(pairs, PAIRS, N)
    near = (rows // HEADS % positions).to(tl.int64) * (HALVES * PAIRS) + pairs
    far = near + (HALVES - 1) * PAIRS
    first = tl.load(x + cells, inside).to(tl.float32)
    second = tl.load(x + cells + PAIRS, inside).to(tl.float32)
    back = tl.load(sin + (far if BACKWARD else near), inside).to(tl.float32)
    forth = tl.load(sin + (near if BACKWARD else far), inside).to(tl.float32)
    if BACKWARD:
        back, forth = -back, -forth
    first, second = (
        first * tl.load(cos + near, inside).to(tl.float32) - second * back,
        second * tl.load(cos + far, inside).to(tl.float32) + first * forth,
    )
    tl.store(out + cells, first, inside)
    tl.store(out + cells + PAIRS, second, inside)
    for start in tl.static_range(2 * PAIRS, SIZE, N):
        rest = (rows < count) & (start + pairs < SIZE)
        tl.store(out + cells + start, tl.load(x + cells + start, rest), rest)
