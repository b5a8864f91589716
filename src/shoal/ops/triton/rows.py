"""Sorts routes by expert, and moves rows by them, with no wait and in a fixed order.

Shapes: T tokens, K places for each, N rows, H hidden, E experts.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.ops.triton.launch import launch, power_of_two, tiles
from shoal.ops.triton.tilings import ROWS

_ROUTES = 128
_TILE = _TOKENS, _COLUMNS = 16, 128


class Routes(NamedTuple):
    tiles: Tensor
    """How many tiles of rows the experts have, and then each tile's expert and first row."""
    bounds: Tensor
    """(E + 1,): where each expert's rows begin, and the last one's end."""
    order: Tensor
    """(N,): each row's choice, counted through all tokens' K."""
    places: Tensor
    """(T, K): the row of each choice, or -1."""


def sort_routes(choices: Tensor, experts: int, rows: int) -> Routes:
    """Sort choices (T, K) stably by counting. At most `rows` of them are not -1."""
    choices, blocks = choices.contiguous(), choices.numel() // _ROUTES + 1
    sizes: tuple[int, ...] = choices.numel(), blocks, _ROUTES
    places = choices.new_empty(choices.shape, dtype=torch.int32)
    counts, order = places.new_zeros(1 + experts * blocks), places.new_empty(rows)
    launch("rank_routes", [blocks], [choices], [places, counts], sizes, warps=8)
    starts = counts.cumsum(0, dtype=torch.int32)
    launch("place_routes", [blocks], [choices, starts], [places, order], sizes)
    return _tiled(starts, blocks, experts, order, places)


def _tiled(starts: Tensor, blocks: int, experts: int, order: Tensor, places: Tensor) -> Routes:
    """Return the routes of experts whose rows begin at every `blocks`th of `starts`."""
    # Every expert may leave one tile partly empty.
    bounds = order.new_empty(experts + 1)
    listed = order.new_empty(1 + 2 * (len(order) // ROWS + experts))
    sizes = experts, blocks, power_of_two(experts), ROWS
    launch("list_tiles", [experts], [starts], [bounds, listed], sizes)
    return Routes(listed, bounds, order, places)


def routes_of(routes: Routes, experts: slice) -> Routes:
    """Return the routes of a run of experts, numbered from 0. Rows stay where they are."""
    count = experts.stop - experts.start
    if count == len(routes.bounds) - 1:
        return routes
    return _tiled(routes.bounds[experts.start :], 1, count, routes.order, routes.places)


def sum_rows(rows: Tensor, places: Tensor, dtype: torch.dtype) -> Tensor:
    """Return (T, H) sums, taken in fp32, of the rows (N, H) at places (T, K) other than -1."""
    (count, each), hidden = places.shape, rows.shape[1]
    out = rows.new_empty(count, hidden, dtype=dtype)
    grid = [tiles(count, _TOKENS), tiles(hidden, _COLUMNS)]
    launch("sum_rows", grid, [rows.contiguous(), places], [out], [count, each, hidden, *_TILE])
    return out


class Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, places: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(sources, places)
        ctx.dtype = x.dtype
        return x.to(dtype).index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return Collect.apply(grad, *ctx.saved_tensors, ctx.dtype), None, None, None


class Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, places: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(sources, places)
        ctx.dtype = x.dtype
        return sum_rows(x, places.contiguous(), dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return Spread.apply(grad, *ctx.saved_tensors, ctx.dtype), None, None, None
