"""The main loop of the experts' matmuls: rows that are sorted by expert, times that one's matrix.

A tile has ROWS rows of one expert and N columns, and each turn of its loop takes K of the depth.
The number of turns is no constant, or the compiler would unroll a short loop until it spills.
A matrix is (DEPTH, WIDTH), and with DEPTH_MAJOR it is stored as (WIDTH, DEPTH). With HALVES its
columns are a gate's and then up's, and a tile takes the same N / 2 columns of both.
"""

import triton
import triton.language as tl

from shoal.ops.triton import tilings
from shoal.ops.triton.kernels.tiles import dot, within

ROWS, K = tl.constexpr(tilings.ROWS), tl.constexpr(tilings.DEPTH)
# Programs that run together share this many tiles of rows, and so find weights in the cache.
BAND = tl.constexpr(8)
_RANKS = tl.constexpr(tilings.RANKS)


@triton.jit
def own_tile(
    tiles: tl.tensor, bounds: tl.tensor, tile: int, ACROSS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return its expert, its first row, the end of that expert's rows, and its tile of columns."""
    band, column = tl.swizzle2d(tile // ACROSS, tile % ACROSS, tl.load(tiles), ACROSS, BAND)
    expert = tl.load(tiles + 1 + 2 * band)
    return expert, tl.load(tiles + 2 + 2 * band), tl.load(bounds + expert + 1), column


@triton.jit
def columns_of(
    column: int, WIDTH: tl.constexpr, N: tl.constexpr, HALVES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the (1, N) columns of a tile, and which of them exist."""
    steps = tl.arange(0, N)[None, :]
    if HALVES:
        own = column * (N // 2) + steps % (N // 2)
        columns, real = own + steps // (N // 2) * (WIDTH // 2), within(own, WIDTH // 2, N // 2)
    else:
        columns = column * N + steps
        real = within(columns, WIDTH, N)
    return columns, real


@triton.jit
def multiply(
    total: tl.tensor, x: tl.tensor, rows: tl.tensor, stack: tl.tensor, gate: tl.tensor,
    expert: tl.tensor, column: int, turns: int, STRIDE: tl.constexpr, DEPTH: tl.constexpr,
    WIDTH: tl.constexpr, DEPTH_MAJOR: tl.constexpr, HALVES: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add the `rows` of x, which are STRIDE apart, times a matrix that may have its gate apart."""
    N: tl.constexpr = total.shape[1]
    columns, real = columns_of(column, WIDTH, N, HALVES)
    if gate is None:
        matrix = stack + expert.to(tl.int64) * (WIDTH * DEPTH)
    else:
        is_gate = tl.arange(0, N)[None, :] < N // 2
        matrix = tl.where(is_gate, gate, stack) + expert.to(tl.int64) * (WIDTH // 2 * DEPTH)
        columns = tl.where(is_gate, columns, columns - WIDTH // 2)
    x += rows.to(tl.int64)[:, None] * STRIDE
    # An adapter's loop is too short for loads to run ahead.
    for start in tl.range(0, turns * STEP, STEP, num_stages=None if STEP == K else 1):
        across, down = start + tl.arange(0, STEP)[None, :], start + tl.arange(0, STEP)[:, None]
        left = tl.load(x + across, within(across, DEPTH, STEP), 0.0)
        places = columns * DEPTH + down if DEPTH_MAJOR else down * WIDTH + columns
        right = tl.load(matrix + places, real & within(down, DEPTH, STEP), 0.0)
        total = dot(left, right.to(left.dtype), total)
    return total


@triton.jit
def adapt(
    total: tl.tensor, low: tl.tensor, rows: tl.tensor, factor: tl.tensor, gate: tl.tensor,
    expert: int, column: int, turns: int, RANK: tl.constexpr, WIDTH: tl.constexpr,
    DEPTH_MAJOR: tl.constexpr, HALVES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add an adapter's second matmul, if there is an adapter. `low` holds its first."""
    if low is not None:
        total = multiply(
            total, low, rows, factor, gate, expert, column, turns,
            RANK, RANK, WIDTH, DEPTH_MAJOR, HALVES, _RANKS,
        )  # fmt: skip
    return total


@triton.jit
def describe_stack(
    stack: tl.tensor, experts: int, DEPTH: tl.constexpr, WIDTH: tl.constexpr, N: tl.constexpr,
    DEPTH_MAJOR: tl.constexpr, HALVES: tl.constexpr,
) -> tl.tensor_descriptor:  # fmt: skip
    if HALVES:
        blocks = tl.make_tensor_descriptor(
            stack, [2 * experts, WIDTH // 2, DEPTH], [WIDTH // 2 * DEPTH, DEPTH, 1], [2, N // 2, K]
        )
    elif DEPTH_MAJOR:
        blocks = tl.make_tensor_descriptor(
            stack, [experts, WIDTH, DEPTH], [WIDTH * DEPTH, DEPTH, 1], [1, N, K]
        )
    else:
        blocks = tl.make_tensor_descriptor(
            stack, [experts, DEPTH, WIDTH], [WIDTH * DEPTH, WIDTH, 1], [1, K, N]
        )
    return blocks


@triton.jit
def multiply_described(
    total: tl.tensor, x: tl.tensor, rows: tl.tensor, blocks: tl.tensor_descriptor, expert: int,
    column: int, turns: int, DEPTH: tl.constexpr, DEPTH_MAJOR: tl.constexpr, HALVES: tl.constexpr,
    GATHERS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Multiply through descriptors. Unless it GATHERS, x is one too and `rows` the first row."""
    N: tl.constexpr = total.shape[1]
    if GATHERS:
        x += rows.to(tl.int64)[:, None] * DEPTH
    for start in range(0, turns * K, K):
        if GATHERS:
            across = start + tl.arange(0, K)[None, :]
            left = tl.load(x + across, within(across, DEPTH, K), 0.0)
        else:
            left = x.load([rows, start])
        if HALVES:
            right = blocks.load([2 * expert, column * (N // 2), start]).reshape(N, K).T
        elif DEPTH_MAJOR:
            right = blocks.load([expert, column * N, start]).reshape(N, K).T
        else:
            right = blocks.load([expert, start, column * N]).reshape(K, N)
        total = dot(left, right, total)
    return total


@triton.jit
def halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))


@triton.jit
def pieces(tile: tl.tensor, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Cut a tile into runs of columns, which an epilogue takes in turn to save registers."""
    if tile.shape[1] <= COLUMNS:
        parts = (tile,)
    else:
        left, right = halves(tile)
        parts = pieces(left, COLUMNS) + pieces(right, COLUMNS)
    return parts
