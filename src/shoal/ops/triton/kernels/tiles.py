"""What all matmuls share."""

import os

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    # The interpreter would multiply the bits of bf16 as integers, and in fp32 its sums would depend
    # on the tile's shape.
    if _INTERPRETED:
        exact = tl.dot(left.to(tl.float32).to(tl.float64), right.to(tl.float32).to(tl.float64))
        total = (exact if total is None else exact + total).to(tl.float32)
    else:
        total = tl.dot(left, right, total)
    return total


@triton.jit
def within(places: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Return a mask that the compiler drops if the tiles fill the size exactly."""
    return tl.full(places.shape, True, tl.int1) if tl.constexpr(SIZE) % TILE == 0 else places < SIZE
