"""The experts' matmuls, with what follows each. A program takes every `num_programs`th tile.

`before` holds what the activation was taken of: any gate's projection, and beside it up's.
`curve` is the numbers of a `Formula`. JOINED is 0 without a gate, 1 for a gate and up as two
halves, and 2 for alternating ones.
"""

import triton
import triton.language as tl

from shoal.ops.triton.kernels.matmul import (
    BAND,
    ROWS,
    K,
    adapt,
    columns_of,
    describe_stack,
    halves,
    multiply,
    multiply_described,
    own_tile,
    pieces,
)
from shoal.ops.triton.kernels.tiles import dot, within

_PIECE = tl.constexpr(32)
_VARYING = ["routes", "experts", "turns", "low_turns"]


@triton.jit
def _curve(x: tl.tensor, curve: tl.tuple, SQUARED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return f(x) and its slope. `minimum` would hide a NaN, so `where` cuts off."""
    linear, cubic, limit = curve[0], curve[1], curve[2]
    cut = tl.where(x > limit, limit, x)
    if SQUARED:
        positive = tl.where(cut < 0, 0.0, cut)
        value, slope = positive * positive, 2 * positive
    else:
        share = tl.sigmoid(cut * (linear + cubic * cut * cut))
        value = cut * share
        slope = share + value * (1 - share) * (linear + 3 * cubic * cut * cut)
    return value, tl.where(x > limit, 0.0, slope)


@triton.jit
def _lifted(up: tl.tensor, curve: tl.tuple) -> tl.tensor:
    limit, shift = curve[3], curve[4]
    return tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + shift


@triton.jit
def _activate(
    x: tl.tensor, up: tl.tensor, weight: tl.tensor, inner: tl.tensor, before: tl.tensor,
    count: int, first_column: int, curve: tl.tuple,
    WIDTH: tl.constexpr, JOINED: tl.constexpr, SQUARED: tl.constexpr,
) -> None:  # fmt: skip
    """Store the activation of `count` rows, which begin where the pointers are."""
    rows, columns = tl.arange(0, ROWS)[:, None], first_column + tl.arange(0, _PIECE)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    cells = rows * (2 * WIDTH if JOINED else WIDTH) + columns
    tl.store(before + cells, x, inside)
    active = _curve(x, curve, SQUARED)[0]
    if JOINED:
        tl.store(before + (cells + WIDTH), up, inside)
        active *= _lifted(up, curve)
    tl.store(inner + (rows * WIDTH + columns), active * weight, inside)


@triton.jit
def _activate_backward(
    pull: tl.tensor, weight: tl.tensor, before: tl.tensor, inner: tl.tensor, for_before: tl.tensor,
    count: int, first_column: int, curve: tl.tuple,
    WIDTH: tl.constexpr, JOINED: tl.constexpr, SQUARED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Store the gradients of `_activate`, and return these columns' share of the weights'."""
    rows, columns = tl.arange(0, ROWS)[:, None], first_column + tl.arange(0, _PIECE)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    cells = rows * (2 * WIDTH if JOINED else WIDTH) + columns
    active, slope = _curve(tl.load(before + cells, inside, 0.0).to(tl.float32), curve, SQUARED)
    if JOINED:
        up = tl.load(before + (cells + WIDTH), inside, 0.0).to(tl.float32)
        for_up = tl.where(tl.abs(up) > curve[3], 0.0, pull * weight * active)
        active, slope = active * _lifted(up, curve), slope * _lifted(up, curve)
    if JOINED == 2:  # This gradient meets the stack, and so has its order.
        both = 2 * first_column + tl.arange(0, 2 * _PIECE)[None, :]
        half: tl.constexpr = for_before.dtype.element_ty
        grads = tl.interleave((pull * weight * slope).to(half), for_up.to(half))
        tl.store(for_before + (rows * 2 * WIDTH + both), grads, (rows < count) & (both < 2 * WIDTH))
    else:
        tl.store(for_before + cells, pull * weight * slope, inside)
        if JOINED:
            tl.store(for_before + (cells + WIDTH), for_up, inside)
    tl.store(inner + (rows * WIDTH + columns), active * weight, inside)
    return tl.sum(pull * active, 1)


@triton.jit(do_not_specialize=_VARYING)
def up_projection(
    tiles: tl.tensor, bounds: tl.tensor, order: tl.tensor, tokens: tl.tensor, weights: tl.tensor,
    up: tl.tensor, gate: tl.tensor, bias: tl.tensor, low: tl.tensor, up_b: tl.tensor,
    gate_b: tl.tensor, inner: tl.tensor, before: tl.tensor,
    routes: int, experts: int, turns: int, low_turns: int, CHOICES: tl.constexpr,
    DEPTH: tl.constexpr, WIDTH: tl.constexpr, DEPTH_MAJOR: tl.constexpr, RANK: tl.constexpr,
    JOINED: tl.constexpr, SQUARED: tl.constexpr,
    linear: float, cubic: float, gate_limit: float, up_limit: float, shift: float,
    N: tl.constexpr, DESCRIBED: tl.constexpr,
) -> None:  # fmt: skip
    """Write each route's activation times its weight, from its token. WIDTH is that of `before`."""
    HALVES: tl.constexpr = JOINED == 1
    INNER: tl.constexpr = WIDTH // 2 if JOINED else WIDTH
    SPAN: tl.constexpr = N // 2 if JOINED else N
    ACROSS: tl.constexpr = (WIDTH + N - 1) // N
    curve = linear, cubic, gate_limit, up_limit, shift
    if DESCRIBED:
        blocks = describe_stack(up, experts, DEPTH, WIDTH, N, DEPTH_MAJOR, HALVES)
    for tile in range(tl.program_id(0), tl.load(tiles) * ACROSS, tl.num_programs(0)):
        expert, first, end, column = own_tile(tiles, bounds, tile, ACROSS)
        rows = tl.minimum(first + tl.arange(0, ROWS), end - 1)
        total = tl.zeros((ROWS, N), tl.float32)
        if bias is not None:
            columns, real = columns_of(column, WIDTH, N, HALVES)
            total += tl.load(bias + expert * WIDTH + columns, real, 0.0).to(tl.float32)
        total = adapt(
            total, low, rows, up_b, gate_b, expert, column, low_turns, RANK, WIDTH, True, HALVES
        )
        sources = tl.load(order + rows) // CHOICES
        if DESCRIBED:
            total = multiply_described(
                total, tokens, sources, blocks, expert, column, turns,
                DEPTH, DEPTH_MAJOR, HALVES, True,
            )  # fmt: skip
        else:
            total = multiply(
                total, tokens, sources, up, gate, expert, column, turns,
                DEPTH, DEPTH, WIDTH, DEPTH_MAJOR, HALVES, K,
            )  # fmt: skip
        if JOINED == 2:
            gates, ups = tl.split(total.reshape(ROWS, SPAN, 2))
        else:
            gates, ups = halves(total) if JOINED else (total, total)
        weight = tl.load(weights + tl.load(order + rows)).to(tl.float32)[:, None]
        xs, lifts, skipped = pieces(gates, _PIECE), pieces(ups, _PIECE), first.to(tl.int64)
        for part in tl.static_range(SPAN // _PIECE):
            _activate(
                xs[part], lifts[part], weight, inner + skipped * INNER, before + skipped * WIDTH,
                end - first, column * SPAN + part * _PIECE, curve, INNER, JOINED, SQUARED,
            )  # fmt: skip


@triton.jit(do_not_specialize=_VARYING)
def down_projection_backward(
    tiles: tl.tensor, bounds: tl.tensor, order: tl.tensor, grad: tl.tensor, weights: tl.tensor,
    down: tl.tensor, before: tl.tensor, for_low: tl.tensor, down_a: tl.tensor,
    through_bias: tl.tensor, inner: tl.tensor, for_before: tl.tensor, shares: tl.tensor,
    routes: int, experts: int, turns: int, low_turns: int, CHOICES: tl.constexpr,
    DEPTH: tl.constexpr, WIDTH: tl.constexpr, DEPTH_MAJOR: tl.constexpr, RANK: tl.constexpr,
    JOINED: tl.constexpr, SQUARED: tl.constexpr,
    linear: float, cubic: float, gate_limit: float, up_limit: float, shift: float,
    N: tl.constexpr, DESCRIBED: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gradient of `before`, each tile's share of the weights', and `inner` once more."""
    ACROSS: tl.constexpr = (WIDTH + N - 1) // N
    curve = linear, cubic, gate_limit, up_limit, shift
    if DESCRIBED:
        blocks = describe_stack(down, experts, DEPTH, WIDTH, N, DEPTH_MAJOR, False)
    for tile in range(tl.program_id(0), tl.load(tiles) * ACROSS, tl.num_programs(0)):
        expert, first, end, column = own_tile(tiles, bounds, tile, ACROSS)
        rows = tl.minimum(first + tl.arange(0, ROWS), end - 1)
        pull = adapt(
            tl.zeros((ROWS, N), tl.float32), for_low, rows, down_a, None, expert, column,
            low_turns, RANK, WIDTH, False, False,
        )  # fmt: skip
        own = tl.load(order + rows)
        if DESCRIBED:
            pull = multiply_described(
                pull, grad, own // CHOICES, blocks, expert, column, turns,
                DEPTH, DEPTH_MAJOR, False, True,
            )  # fmt: skip
        else:
            pull = multiply(
                pull, grad, own // CHOICES, down, None, expert, column, turns,
                DEPTH, DEPTH, WIDTH, DEPTH_MAJOR, False, K,
            )  # fmt: skip
        weight, skipped = tl.load(weights + own).to(tl.float32)[:, None], first.to(tl.int64) * WIDTH
        parts, total = pieces(pull, _PIECE), tl.zeros((ROWS,), tl.float32)
        wide = 2 * skipped if JOINED else skipped
        for part in tl.static_range(N // _PIECE):
            total += _activate_backward(
                parts[part], weight, before + wide, inner + skipped, for_before + wide,
                end - first, column * N + part * _PIECE, curve, WIDTH, JOINED, SQUARED,
            )  # fmt: skip
        if through_bias is not None:
            total += tl.where(column == 0, tl.load(through_bias + rows).to(tl.float32), 0.0)
        is_own = first + tl.arange(0, ROWS) < end
        tl.store(shares + own.to(tl.int64) * ACROSS + column, total, is_own)


@triton.jit(do_not_specialize=_VARYING)
def grouped_matmul(
    tiles: tl.tensor, bounds: tl.tensor, order: tl.tensor, x: tl.tensor, stack: tl.tensor,
    second: tl.tensor, low: tl.tensor, factor: tl.tensor, weights: tl.tensor, bias: tl.tensor,
    out: tl.tensor, routes: int, experts: int, turns: int, low_turns: int, CHOICES: tl.constexpr,
    DEPTH: tl.constexpr, WIDTH: tl.constexpr, DEPTH_MAJOR: tl.constexpr, RANK: tl.constexpr,
    LOW_MAJOR: tl.constexpr, scale: float, N: tl.constexpr, DESCRIBED: tl.constexpr,
) -> None:  # fmt: skip
    """Write each route's row of x times its expert's matrix, or with CHOICES its token's row.

    With a `second` stack a row is twice as deep, and its second half meets that one. The bias is
    multiplied by the route's weight.
    """
    ACROSS: tl.constexpr = (WIDTH + N - 1) // N
    STRIDE: tl.constexpr = DEPTH if second is None else 2 * DEPTH
    if DESCRIBED:
        left = tl.make_tensor_descriptor(x, [routes, DEPTH], [STRIDE, 1], [ROWS, K])
        blocks = describe_stack(stack, experts, DEPTH, WIDTH, N, DEPTH_MAJOR, False)
    for tile in range(tl.program_id(0), tl.load(tiles) * ACROSS, tl.num_programs(0)):
        expert, first, end, column = own_tile(tiles, bounds, tile, ACROSS)
        rows = tl.minimum(first + tl.arange(0, ROWS), end - 1)
        total = adapt(
            tl.zeros((ROWS, N), tl.float32), low, rows, factor, None, expert, column, low_turns,
            RANK, WIDTH, LOW_MAJOR, False,
        )  # fmt: skip
        if DESCRIBED:
            total = multiply_described(
                total, left, first, blocks, expert, column, turns, DEPTH, DEPTH_MAJOR, False, False
            )
        else:
            sources = tl.load(order + rows) // CHOICES if CHOICES else rows
            total = multiply(
                total, x, sources, stack, None, expert, column, turns,
                STRIDE, DEPTH, WIDTH, DEPTH_MAJOR, False, K,
            )  # fmt: skip
        if second is not None:
            total = multiply(
                total, x + DEPTH, rows, second, None, expert, column, turns,
                STRIDE, DEPTH, WIDTH, DEPTH_MAJOR, False, K,
            )  # fmt: skip
        PART: tl.constexpr = min(N, 64)
        parts, places = pieces(total, PART), tl.arange(0, ROWS)[:, None]
        for part in tl.static_range(N // PART):
            columns = column * N + part * PART + tl.arange(0, PART)[None, :]
            real, piece = within(columns, WIDTH, N), parts[part] * scale
            if bias is not None:
                weight = tl.load(weights + tl.load(order + rows)).to(tl.float32)[:, None]
                piece += weight * tl.load(bias + expert * WIDTH + columns, real, 0.0).to(tl.float32)
            cells = out + first.to(tl.int64) * WIDTH + (places * WIDTH + columns)
            tl.store(cells, piece, (places < end - first) & real)


@triton.jit
def _rows_of(order: tl.tensor, rows: tl.tensor, end: int, BY: tl.constexpr) -> tl.tensor:
    return (tl.load(order + rows, rows < end, 0) // BY if BY else rows).to(tl.int64)[:, None]


@triton.jit(do_not_specialize=["experts", "adds"])
def weight_gradient(
    bounds: tl.tensor, order: tl.tensor, left: tl.tensor, right: tl.tensor,
    out: tl.tensor, second_out: tl.tensor, experts: int, adds: int,
    LEFT_BY: tl.constexpr, RIGHT_BY: tl.constexpr, PARTS: tl.constexpr, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr, TRANSPOSED: tl.constexpr, N: tl.constexpr, DESCRIBED: tl.constexpr,
) -> None:  # fmt: skip
    """Write or add, for each expert, its rows of `left` transposed times those of `right`.

    A side with BY has a row for every so many choices, and one without has the sorted routes'.
    With two PARTS, the second half of `left` goes to `second_out`; `adds` has a bit for each.
    The depth is an expert's routes, so that no two programs add to the same place.
    """
    DOWN: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS
    ACROSS: tl.constexpr = (WIDTH + N - 1) // N
    EACH: tl.constexpr = PARTS * DOWN * ACROSS
    bands = tl.cast(PARTS * DOWN, tl.int32)
    for tile in range(tl.program_id(0), experts * EACH, tl.num_programs(0)):
        expert = tl.cast(tile, tl.int32) // EACH
        own = tile - expert * EACH
        band, column = tl.swizzle2d(own // ACROSS, own % ACROSS, bands, ACROSS, BAND)
        side, units = band // DOWN, band % DOWN * ROWS + tl.arange(0, ROWS)
        columns, has_columns = columns_of(column, WIDTH, N, False)
        has_units, total = within(units, HEIGHT, ROWS), tl.zeros((ROWS, N), tl.float32)
        end = tl.load(bounds + expert + 1)
        for start in range(tl.load(bounds + expert), end, K):
            rows = start + tl.arange(0, K)
            real = (rows < end)[:, None]
            these = left + _rows_of(order, rows, end, LEFT_BY) * (PARTS * HEIGHT) + side * HEIGHT
            these = tl.load(these + units[None, :], real & has_units[None, :], 0.0)
            those = right + _rows_of(order, rows, end, RIGHT_BY) * WIDTH + columns
            total = dot(these.T, tl.load(those, real & has_columns, 0.0).to(these.dtype), total)
        target = out if PARTS == 1 else tl.where(side == 0, out, second_out)
        target += expert.to(tl.int64) * (HEIGHT * WIDTH)
        is_begun = tl.where(side == 0, adds % 2, adds // 2) == 1
        PART: tl.constexpr = min(N, _PIECE)
        parts = pieces(total, PART)
        for part in tl.static_range(N // PART):
            some = column * N + part * PART + tl.arange(0, PART)[None, :]
            places = some * HEIGHT + units[:, None] if TRANSPOSED else units[:, None] * WIDTH + some
            inside = has_units[:, None] & within(some, WIDTH, N)
            earlier = tl.load(target + places, inside & is_begun, 0.0)
            tl.store(target + places, earlier.to(tl.float32) + parts[part], inside)
