"""All experts in two products each way. Tokens are read where they lie, and never copied by route.

A route's weight multiplies its activation, so that the second product gives weighted rows.
Shapes: T tokens, K choices per token, N routes, E experts, H hidden, W expert width.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shoal.ops._work import count_products
from shoal.ops.numba import ExpertWeights
from shoal.ops.triton._launch import launch, power_of_two, tiles
from shoal.ops.triton._rows import Routes, sort_routes, sum_rows

# A tile's rows and columns, and the depth of one turn of its loop.
_TILE = _ROWS, _COLUMNS, _DEPTH = 128, 128, 64


def grouped_experts(
    tokens: Tensor, choices: Tensor, weights: Tensor, experts: ExpertWeights, routes: int
) -> Tensor:
    """The stacks are in half precision, and at most `routes` choices are not -1."""
    out = _Experts.apply(tokens, choices, weights, routes, *experts[:4])
    if experts.down_bias is None:
        return out
    shares = weights.new_zeros(len(tokens), len(experts.up) + 1).scatter_add(
        1, choices + 1, weights
    )
    return out + (shares[:, 1:].to(experts.up.dtype) @ experts.down_bias).to(out.dtype)


def _by_route(
    kernel: str,
    routes: Routes,
    reads: list[Tensor | None],
    writes: list[Tensor],
    depth: int,
    *flags: int,
    sums: int = 1,
) -> None:
    """A product with a row for each route. Every expert may leave one tile partly empty."""
    (rows, width), experts = writes[0].shape, len(routes.bounds) - 1
    grid = [(rows // _ROWS + experts) * tiles(width, _COLUMNS)]
    sizes = [experts, tiles(depth, _DEPTH), power_of_two(experts), routes.places.shape[1]]
    sizes += [depth, width, *_TILE, *flags]
    reads, stage = [routes.bounds, routes.order, *reads], 2 * _DEPTH * (_ROWS + sums * _COLUMNS)
    launch(kernel, grid, reads, writes, sizes, warps=8, stage_bytes=stage)


def _stack_gradient(routes: Routes, rows: Tensor, tokens: Tensor, transposed: bool) -> Tensor:
    """For each expert, its rows (N, W) times their tokens (T, H): (E, W, H), or else (E, H, W)."""
    experts, width, hidden = len(routes.bounds) - 1, rows.shape[1], tokens.shape[1]
    out = rows.new_empty(experts, *((hidden, width) if transposed else (width, hidden)))
    grid = [tiles(width, _ROWS) * tiles(hidden, _COLUMNS), experts]
    sizes = routes.places.shape[1], width, hidden, *_TILE, int(transposed)
    reads = routes.bounds, routes.order, rows, tokens
    stage = 2 * _DEPTH * (_ROWS + _COLUMNS)
    launch("stack_gradient", grid, reads, [out], sizes, warps=8, stage_bytes=stage)
    return out


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, choices: Tensor, weights: Tensor, count: int, *stacks: Any
    ) -> Tensor:
        up, down, gate, bias = (None if stack is None else stack.contiguous() for stack in stacks)
        assert up is not None
        (experts, width, hidden), gated = up.shape, gate is not None
        routes = sort_routes(choices, experts, count)
        x, weights = tokens.to(up.dtype).contiguous(), weights.contiguous()
        inner, before = x.new_empty(count, width), x.new_empty(count, width * (1 + gated))
        reads = [x, weights, up, gate, bias]
        _by_route("widen", routes, reads, [inner, before], hidden, sums=1 + gated)
        rows = x.new_empty(count, hidden)
        _by_route("narrow", routes, [inner, down, None, None], [rows], width, 1)
        count_products((2 + gated) * count * width * hidden, x.dtype)
        ctx.save_for_backward(x, weights, before, up, down, gate, *routes)
        ctx.dtype, ctx.biased = tokens.dtype, bias is not None
        return sum_rows(rows, routes.places, tokens.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, before, up, down, gate, *sorted_routes = ctx.saved_tensors
        routes, grad = Routes(*sorted_routes), grad.to(x.dtype).contiguous()
        count, (_, width, hidden), gated = len(before), up.shape, gate is not None
        inner, for_up = x.new_empty(count, width), x.new_empty(count, width)
        for_gate = x.new_empty(count, width * gated)
        shares = x.new_zeros(*weights.shape, tiles(width, _COLUMNS), dtype=torch.float32)
        writes = [inner, for_up, for_gate, shares]
        _by_route("widen_back", routes, [grad, weights, down, before], writes, hidden, int(gated))
        wanted = ctx.needs_input_grad[4:]
        grad_down = _stack_gradient(routes, inner, grad, True) if wanted[1] else None
        del inner, writes
        grad_up = _stack_gradient(routes, for_up, x, False) if wanted[0] else None
        grad_gate = _stack_gradient(routes, for_gate, x, False) if gated and wanted[2] else None
        grad_bias = None
        if ctx.biased:
            grad_bias = _stack_gradient(routes, for_up, x.new_ones(len(x), 16), False)[..., 0]
        rows = x.new_empty(count, hidden)
        _by_route(
            "narrow", routes, [for_up, up, for_gate if gated else None, gate], [rows], width, 0
        )
        count_products((2 + gated + sum(wanted[:3])) * count * width * hidden, x.dtype)
        grad_x, grad_weights = sum_rows(rows, routes.places, ctx.dtype), shares.sum(2)
        return grad_x, None, grad_weights, None, grad_up, grad_down, grad_gate, grad_bias
