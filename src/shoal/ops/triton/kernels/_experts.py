"""Products over routes that are sorted by expert: (routes, DEPTH) by (DEPTH, WIDTH) for each.

A tile has M rows of one expert and N columns, and each turn of its loop takes K of the depth.
The number of turns is no constant, or the compiler would unroll a short loop until it spills.
`before` holds what the activation was taken of: the up projection, and beside it any gate's.
"""

import triton
import triton.language as tl

from shoal.ops.triton.kernels._tiles import dot, within

# Programs that run together share this many tiles of rows, and so find weights in the cache.
_BAND = tl.constexpr(8)
# The tanh form of GELU is x * sigmoid(x * (_LINEAR + _CUBIC * x * x)).
_LINEAR, _CUBIC = tl.constexpr(1.5957691216057308), tl.constexpr(0.07135481627260025)


@triton.jit
def _own_tile(
    bounds: tl.tensor, experts: int,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Its expert, its first row, the end of that expert's rows, and which tile of columns it is."""
    across, program = tl.cdiv(WIDTH, N), tl.program_id(0)
    down = tl.num_programs(0) // across
    tile, column = tl.swizzle2d(program // across, program % across, down, across, _BAND)
    each = tl.arange(0, EXPERTS)
    starts = tl.load(bounds + each, each < experts, 0)
    ends = tl.load(bounds + each + 1, each < experts, 0)
    counts = tl.cdiv(ends - starts, M)
    place = tile - (tl.cumsum(counts, 0) - counts)
    own = ((place >= 0) & (place < counts)).to(tl.int32)
    first = tl.sum(own * (starts + place * M))
    return tl.sum(own * each).to(tl.int64), first, tl.sum(own * ends), column


@triton.jit
def _left(
    x: tl.tensor, rows: tl.tensor, start: int, DEPTH: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    steps = start + tl.arange(0, K)[None, :]
    return tl.load(x + rows.to(tl.int64)[:, None] * DEPTH + steps, within(steps, DEPTH, K), 0.0)


@triton.jit
def _right(
    matrix: tl.tensor, columns: tl.tensor, start: int,
    DEPTH: tl.constexpr, WIDTH: tl.constexpr, K: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    steps = start + tl.arange(0, K)[:, None]
    inside = within(steps, DEPTH, K)
    if TRANSPOSED:  # A column too many is never stored, and needs no mask.
        places = tl.minimum(columns, WIDTH - 1) * DEPTH + steps
    else:
        places, inside = steps * WIDTH + columns, inside & within(columns, WIDTH, columns.shape[1])
    return tl.load(matrix + places, inside, 0.0)


@triton.jit
def _product(
    total: tl.tensor, x: tl.tensor, rows: tl.tensor, matrix: tl.tensor, columns: tl.tensor,
    turns: int, DEPTH: tl.constexpr, WIDTH: tl.constexpr, K: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    for start in range(0, turns * K, K):
        left = _left(x, rows, start, DEPTH, K)
        total = dot(left, _right(matrix, columns, start, DEPTH, WIDTH, K, TRANSPOSED), total)
    return total


@triton.jit
def _halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))


@triton.jit
def _quarters(tile: tl.tensor) -> tuple[tl.tensor, ...]:
    """Of its columns. What follows a product takes one at a time, to save registers."""
    left, right = _halves(tile)
    return _halves(left) + _halves(right)


@triton.jit
def _activate(
    lifted: tl.tensor, opened: tl.tensor, weight: tl.tensor, inner: tl.tensor, before: tl.tensor,
    count: int, first_column: int, WIDTH: tl.constexpr, GATED: tl.constexpr,
) -> None:  # fmt: skip
    """The pointers are to the tile's first row, and `count` rows from there are its expert's."""
    rows = tl.arange(0, lifted.shape[0])[:, None]
    columns = first_column + tl.arange(0, lifted.shape[1])[None, :]
    inside = (rows < count) & (columns < WIDTH)
    tl.store(before + (rows * (1 + GATED) * WIDTH + columns), lifted, inside)
    if GATED:
        tl.store(before + ((2 * rows + 1) * WIDTH + columns), opened, inside)
        active = lifted * opened * tl.sigmoid(opened)
    else:
        active = lifted * tl.sigmoid(lifted * (_LINEAR + _CUBIC * lifted * lifted))
    tl.store(inner + (rows * WIDTH + columns), active * weight, inside)


@triton.jit
def _activate_back(
    pull: tl.tensor, weight: tl.tensor, before: tl.tensor,
    inner: tl.tensor, for_up: tl.tensor, for_gate: tl.tensor,
    count: int, first_column: int, WIDTH: tl.constexpr, GATED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """As `_activate`. Returns these columns' share of each weight's gradient."""
    rows = tl.arange(0, pull.shape[0])[:, None]
    columns = first_column + tl.arange(0, pull.shape[1])[None, :]
    inside, cells = (rows < count) & (columns < WIDTH), rows * WIDTH + columns
    lifted = tl.load(before + (cells + GATED * rows * WIDTH), inside, 0.0).to(tl.float32)
    if GATED:
        opened = tl.load(before + (cells + (rows + 1) * WIDTH), inside, 0.0).to(tl.float32)
        share = tl.sigmoid(opened)
        bend = lifted * share * (1 + opened * (1 - share))
        tl.store(for_gate + cells, pull * weight * bend, inside)
        slope = opened * share
        active = lifted * slope
    else:
        share = tl.sigmoid(lifted * (_LINEAR + _CUBIC * lifted * lifted))
        active = lifted * share
        slope = share + active * (1 - share) * (_LINEAR + 3 * _CUBIC * lifted * lifted)
    tl.store(for_up + cells, pull * weight * slope, inside)
    tl.store(inner + cells, active * weight, inside)
    return tl.sum(pull * active, 1)


@triton.jit(do_not_specialize=["experts", "turns"])
def widen(
    bounds: tl.tensor, order: tl.tensor, tokens: tl.tensor, weights: tl.tensor,
    up: tl.tensor, gate: tl.tensor, bias: tl.tensor, inner: tl.tensor, before: tl.tensor,
    experts: int, turns: int, EXPERTS: tl.constexpr, CHOICES: tl.constexpr,
    DEPTH: tl.constexpr, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    """Each route's activation times its weight, from its token."""
    expert, first, end, column = _own_tile(bounds, experts, EXPERTS, WIDTH, M, N)
    if first >= end:
        return
    rows, columns = first + tl.arange(0, M), column * N + tl.arange(0, N)[None, :]
    routes = tl.load(order + rows, rows < end, 0)
    GATED: tl.constexpr = gate is not None
    if GATED:  # One product takes both matrices, whose columns alternate.
        both = tl.arange(0, 2 * N)[None, :]
        columns, up = column * N + both // 2, tl.where(both % 2 == 0, up, gate)
    matrix, total = up + expert * WIDTH * DEPTH, tl.zeros((M, N * (1 + GATED)), tl.float32)
    total = _product(
        total, tokens, routes // CHOICES, matrix, columns, turns, DEPTH, WIDTH, K, True
    )
    if bias is not None:
        total += tl.load(bias + expert * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    lifted, opened = tl.split(total.reshape(M, N, 2)) if GATED else (total, total)
    inner += first.to(tl.int64) * WIDTH
    before += first.to(tl.int64) * WIDTH * (1 + GATED)
    weight = tl.load(weights + routes).to(tl.float32)[:, None]
    lifts, opens = _quarters(lifted), _quarters(opened)
    for part in tl.static_range(4):
        place = column * N + part * (N // 4)
        _activate(lifts[part], opens[part], weight, inner, before, end - first, place, WIDTH, GATED)


@triton.jit(do_not_specialize=["experts", "turns"])
def narrow(
    bounds: tl.tensor, order: tl.tensor, x: tl.tensor, stack: tl.tensor,
    second_x: tl.tensor, second_stack: tl.tensor, out: tl.tensor,
    experts: int, turns: int, EXPERTS: tl.constexpr, CHOICES: tl.constexpr,
    DEPTH: tl.constexpr, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    """Each route's row of x by its expert's matrix, plus the same of a second pair."""
    expert, first, end, column = _own_tile(bounds, experts, EXPERTS, WIDTH, M, N)
    if first >= end:
        return
    rows, columns = first + tl.arange(0, M), column * N + tl.arange(0, N)[None, :]
    read, offset = tl.minimum(rows, end - 1), expert * WIDTH * DEPTH
    total = tl.zeros((M, N), tl.float32)
    total = _product(total, x, read, stack + offset, columns, turns, DEPTH, WIDTH, K, TRANSPOSED)
    if second_x is not None:
        second = second_stack + offset
        total = _product(total, second_x, read, second, columns, turns, DEPTH, WIDTH, K, TRANSPOSED)
    inside = (rows < end)[:, None] & within(columns, WIDTH, N)
    tl.store(out + rows.to(tl.int64)[:, None] * WIDTH + columns, total, inside)


@triton.jit(do_not_specialize=["experts", "turns"])
def widen_back(
    bounds: tl.tensor, order: tl.tensor, grad: tl.tensor, weights: tl.tensor, down: tl.tensor,
    before: tl.tensor, inner: tl.tensor, for_up: tl.tensor, for_gate: tl.tensor, shares: tl.tensor,
    experts: int, turns: int, EXPERTS: tl.constexpr, CHOICES: tl.constexpr,
    DEPTH: tl.constexpr, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    GATED: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of `before`, each tile's share of the weights', and `inner` once more."""
    expert, first, end, column = _own_tile(bounds, experts, EXPERTS, WIDTH, M, N)
    if first >= end:
        return
    rows, columns = first + tl.arange(0, M), column * N + tl.arange(0, N)[None, :]
    routes, matrix = tl.load(order + rows, rows < end, 0), down + expert * WIDTH * DEPTH
    pull = tl.zeros((M, N), tl.float32)
    pull = _product(pull, grad, routes // CHOICES, matrix, columns, turns, DEPTH, WIDTH, K, False)
    weight, skipped = tl.load(weights + routes).to(tl.float32)[:, None], first.to(tl.int64) * WIDTH
    quarters, total = _quarters(pull), tl.zeros((M,), tl.float32)
    for quarter in tl.static_range(4):
        total += _activate_back(
            quarters[quarter], weight, before + (1 + GATED) * skipped,
            inner + skipped, for_up + skipped, for_gate + skipped,
            end - first, column * N + quarter * (N // 4), WIDTH, GATED,
        )  # fmt: skip
    tl.store(shares + routes.to(tl.int64) * tl.cdiv(WIDTH, N) + column, total, rows < end)


@triton.jit
def stack_gradient(
    bounds: tl.tensor, order: tl.tensor, x: tl.tensor, tokens: tl.tensor, out: tl.tensor,
    CHOICES: tl.constexpr, WIDTH: tl.constexpr, HIDDEN: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    """Here the depth is an expert's routes, so that no two programs add to the same place."""
    program, expert, across = tl.program_id(0), tl.program_id(1), tl.cdiv(HIDDEN, N)
    tile, column = tl.swizzle2d(
        program // across, program % across, tl.cdiv(WIDTH, M), across, _BAND
    )
    units, columns = tile * M + tl.arange(0, M), column * N + tl.arange(0, N)[None, :]
    has_units, has_columns = within(units, WIDTH, M), within(columns, HIDDEN, N)
    end, total = tl.load(bounds + expert + 1), tl.zeros((M, N), tl.float32)
    # A token is loaded after its place, so five stages keep two turns ahead.
    for start in tl.range(tl.load(bounds + expert), end, K, num_stages=5):
        rows = start + tl.arange(0, K)
        real, sources = (rows < end)[:, None], tl.load(order + rows, rows < end, 0) // CHOICES
        left = x + rows.to(tl.int64)[:, None] * WIDTH + units[None, :]
        right = tokens + sources.to(tl.int64)[:, None] * HIDDEN + columns
        left = tl.trans(tl.load(left, real & has_units[None, :], 0.0))
        total = dot(left, tl.load(right, real & has_columns, 0.0), total)
    places = columns * WIDTH + units[:, None] if TRANSPOSED else units[:, None] * HIDDEN + columns
    out += expert.to(tl.int64) * WIDTH * HIDDEN
    tl.store(out + places, total, has_units[:, None] & has_columns)
