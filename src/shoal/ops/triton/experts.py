"""All experts in two matmuls each way. Tokens are read where they lie, and never copied by route.

A route's weight multiplies its activation, so that the second matmul gives weighted rows. An
adapter's first matmul is a thin launch of its own, and its second is part of the main one. A
quantized stack is decoded a few experts at a time, and each such run has a launch of its own.
Shapes: T tokens, K choices per token, N routes, E experts, H hidden, W expert width, R rank.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shoal.ops.expert_weights import Activation, ExpertWeights, Formula, Lora
from shoal.ops.frozen import FrozenWeight, Weight, save_weights, saved_weights
from shoal.ops.masters import GradientSum, gradient_sum_of
from shoal.ops.triton.launch import launch, tiles
from shoal.ops.triton.quantized import decode
from shoal.ops.triton.rows import Routes, routes_of, sort_routes, sum_rows
from shoal.ops.triton.tilings import DEPTH, RANKS, ROWS, TILINGS

_UP, _DOWN, _GATE, _UP_BIAS, _DOWN_BIAS, _IN_A, _UP_B, _DOWN_A, _DOWN_B, _GATE_B = range(10)
SCRATCH_BYTES = 1 << 28
"""The most that decoded experts take at once. Less would mean more and emptier launches."""


class _Settings(NamedTuple):
    dtype: torch.dtype
    routes: int
    formula: Formula
    joined: int
    scale: float
    sums: Sequence[GradientSum | None]


def grouped_experts(
    tokens: Tensor, choices: Tensor, weights: Tensor, experts: ExpertWeights,
    activation: Activation, lora: Lora | None, routes: int, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """Multiply in `dtype`, a half precision. At most `routes` choices are not -1."""
    assert activation.formula is not None
    stacks = [*experts, *(lora[:5] if lora else [None] * 5)]
    joined = experts.is_gated * (1 + activation.interleaved)
    scale = lora.scale if lora else 1.0
    sums = [gradient_sum_of(stack) if isinstance(stack, Tensor) else None for stack in stacks]
    settings = _Settings(dtype, routes, activation.formula, joined, scale, sums)
    return _Experts.apply(tokens, choices, weights, settings, *stacks)


def _readable(stacks: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    """Return them as kernels take them, which as they are stored needs no copy.

    Kernels round biases and adapters themselves. Only a gate that lies apart cannot be transposed.
    """
    found = []
    for place, stack in enumerate(stacks):
        if isinstance(stack, Tensor):
            may_flip = place == _DOWN or (place == _UP and stacks[_GATE] is None)
            stack = stack if may_flip and stack.mT.is_contiguous() else stack.contiguous()
            stack = stack.to(dtype) if place <= _GATE else stack
        found.append(stack)
    return found


class _Stacked(NamedTuple):
    """Marks what a kernel reads by expert."""

    stack: Weight | None


def _by_route(
    kernel: str, routes: Routes, reads: list[Any], writes: list[Tensor], stack: Weight,
    width: int, low: Tensor | None, flags: Sequence[int], floats: Sequence[float], *,
    gathers: bool = True, parts: int = 1, describable: bool = True,
) -> None:  # fmt: skip
    """Launch a matmul by a stack (E, outputs, depth), with `width` results for each route."""
    (total, outputs, depth), count = stack.shape, len(routes.order)
    rank, choices = 0 if low is None else low.shape[1], routes.places.shape[1] * gathers
    is_quantized, dtype = isinstance(stack, FrozenWeight), writes[0].dtype
    launches = tiles(total, max(1, SCRATCH_BYTES // (2 * outputs * depth))) if is_quantized else 1
    for start in range(0, total, each := tiles(total, launches)):
        run = slice(start, min(total, start + each))
        own, experts = routes_of(routes, run), run.stop - start
        share = tiles(count * experts, total)  # Programs take further tiles if a run has more.
        sizes = [count, experts, tiles(depth, DEPTH), tiles(rank, RANKS), choices, depth, width]
        launch(
            kernel,
            [torch.sym_min(share // ROWS + experts, count), width],
            [*own[:3], *(_for_run(x, run, own, dtype) for x in reads)],
            writes,
            [*sizes, int(_is_depth_major(stack)), rank, *flags],
            floats,
            multiplications=share * width * (parts * depth + rank),
            describable=describable and depth % 8 == 0 and width % 8 == 0,
        )


def _for_run(given: Any, run: slice, routes: Routes, dtype: torch.dtype) -> Tensor | None:
    """Return what a launch for a run of experts reads in place of `given`."""
    if not isinstance(given, _Stacked):
        return given
    if isinstance(stack := given.stack, FrozenWeight):
        return decode(stack[run], dtype, routes.bounds)
    return stack if stack is None or run.stop - run.start == len(stack) else stack[run]


def _is_depth_major(stack: Weight) -> bool:
    return not stack.is_transposed if isinstance(stack, FrozenWeight) else stack.is_contiguous()


def _matmul(
    routes: Routes, x: Tensor, stack: Weight, second: Tensor | None = None, *,
    gathers: bool = False, scale: float = 1.0, low: Tensor | None = None,
    factor: Tensor | None = None, weights: Tensor | None = None, bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Return (N, outputs), for a stack (E, outputs, depth) and an adapter's `factor` like it."""
    out = x.new_empty(len(routes.order), stack.shape[1])
    reads = [x, _Stacked(stack), _Stacked(second), low, _Stacked(factor)]
    reads += [None if bias is None else weights, _Stacked(bias)]
    flags = [int(factor is None or factor.is_contiguous())]
    _by_route(
        "grouped_matmul", routes, reads, [out], stack, stack.shape[1], low, flags, [scale],
        gathers=gathers, parts=1 if second is None else 2,
        describable=not gathers and (isinstance(stack, FrozenWeight) or stack.dtype == x.dtype),
    )  # fmt: skip
    return out


def _up_projection(
    routes: Routes, x: Tensor, weights: Tensor, stacks: list[Any], low: Tensor | None,
    settings: _Settings,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return the weighted activation (N, W), and what it was taken of."""
    (up, down, gate), (*curve, squared), joined = stacks[:3], settings.formula, settings.joined
    inner = x.new_empty(settings.routes, down.shape[2])
    before = x.new_empty(settings.routes, down.shape[2] * (2 if joined else 1))
    reads = [x, weights, *map(_Stacked, (up, gate, stacks[_UP_BIAS])), low]
    reads += [_Stacked(stacks[_UP_B]), _Stacked(stacks[_GATE_B])]
    _by_route(
        "up_projection", routes, reads, [inner, before], up, before.shape[1], low,
        [joined, int(squared)], curve,
        describable=gate is None and (joined != 1 or _is_depth_major(up)),
    )  # fmt: skip
    return inner, before


class _Gradients:
    """The stacks' gradients. One that has a sum goes straight there, and the others to autograd."""

    def __init__(self, ctx: Any, routes: Routes, stacks: list[Any]) -> None:
        self._routes, self._stacks, self._settings = routes, stacks, ctx.settings
        self._wanted, self._dtypes = ctx.needs_input_grad[4:], ctx.dtypes
        self.found: list[Tensor | None] = [None] * len(stacks)

    def wants(self, *places: int) -> bool:
        return any(self._wanted[place] for place in places)

    def _room(self, place: int) -> tuple[Tensor, bool]:
        if (total := self._settings.sums[place]) is not None:
            return total.claim(self._stacks[place])
        room = self.found[place] = torch.empty_like(self._stacks[place], dtype=self._dtypes[place])
        return room, False

    def add(
        self, places: Sequence[int], left: Tensor, right: Tensor | None, by: tuple[int, int],
        flipped: bool = False,
    ) -> None:  # fmt: skip
        """Take `left` transposed times `right`, for stacks that share the columns of `left`."""
        places = [place for place in places if self._stacks[place] is not None]
        if right is None or not self.wants(*places):
            return
        own = {place: self._room(place) for place in places if self._wanted[place]}
        like = next(iter(own.values()))[0]
        rooms = [own.get(place) or (torch.empty_like(like), False) for place in places]
        outs = [x[..., None] if x.dim() == 2 else x.mT if flipped else x for x, _ in rooms]
        (experts, height, width), routes = outs[0].shape, self._routes
        sizes = [experts, sum(int(adds) << n for n, (_, adds) in enumerate(rooms)), *by, len(outs)]
        launch(
            "weight_gradient",
            [experts * len(outs) * tiles(height, ROWS), width],
            [routes.bounds, routes.order, left, right],
            [outs[0], outs[1] if len(outs) > 1 else left.new_empty(0)],
            [*sizes, height, width, int(not outs[0].is_contiguous())],
            multiplications=len(routes.order) * left.shape[1] * width,
        )


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, choices: Tensor, weights: Tensor, settings: _Settings, *given: Any
    ) -> Tensor:
        stacks, scale = _readable(given, settings.dtype), settings.scale
        routes = sort_routes(choices, len(stacks[_UP]), settings.routes)
        x, weights = tokens.to(settings.dtype).contiguous(), weights.contiguous()
        adapts = stacks[_IN_A] is not None
        low_in = _matmul(routes, x, stacks[_IN_A], gathers=True, scale=scale) if adapts else None
        inner, before = _up_projection(routes, x, weights, stacks, low_in, settings)
        low_down = _matmul(routes, inner, stacks[_DOWN_A], scale=scale) if adapts else None
        rows = _matmul(
            routes, inner, stacks[_DOWN], low=low_down, factor=stacks[_DOWN_B], weights=weights,
            bias=stacks[_DOWN_BIAS],
        )  # fmt: skip
        del inner
        save_weights(ctx, x, weights, before, low_in, low_down, *routes, *stacks)
        ctx.dtype, ctx.dtypes = (
            tokens.dtype,
            [s.dtype if isinstance(s, Tensor) else None for s in given],
        )
        # A stack that had to be copied no longer lies in memory as its sum does.
        sums = [t if a is b else None for t, a, b in zip(settings.sums, stacks, given, strict=True)]
        ctx.settings = settings._replace(sums=sums)
        return sum_rows(rows, routes.places, tokens.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, before, low_in, low_down, *rest = saved_weights(ctx, grad)
        routes, stacks, settings = Routes(*rest[:4]), rest[4:], ctx.settings
        grads, grad = _Gradients(ctx, routes, stacks), grad.to(x.dtype).contiguous()
        up, down, gate, _, down_bias, in_a, up_b, down_a, down_b, gate_b = stacks
        top_k, scale, (*curve, squared) = weights.shape[1], settings.scale, settings.formula

        for_low = through_bias = None
        if down_b is not None:
            for_low = _matmul(routes, grad, down_b.mT, gathers=True, scale=scale)
        if down_bias is not None:
            through_bias = _matmul(routes, grad, down_bias[:, None], gathers=True)
        inner, for_before = x.new_empty(len(before), down.shape[2]), torch.empty_like(before)
        across = tiles(down.shape[2], TILINGS["down_projection_backward"][0].columns)
        shares = x.new_zeros(*weights.shape, across, dtype=torch.float32)
        _by_route(
            "down_projection_backward", routes,
            [grad, weights, _Stacked(down), before, for_low, _Stacked(down_a), through_bias],
            [inner, for_before, shares], down.mT, down.shape[2], for_low,
            [settings.joined, int(squared)], curve,
        )  # fmt: skip
        grads.add([_DOWN], grad, inner, (top_k, 0))
        grads.add([_DOWN_BIAS], grad, weights, (top_k, 1))
        grads.add([_DOWN_B], grad, low_down, (top_k, 0))
        grads.add([_DOWN_A], inner, for_low, (0, 0), flipped=True)
        del inner

        grads.add([_GATE, _UP], for_before, x, (0, top_k))
        if grads.wants(_UP_BIAS):
            grads.add([_UP_BIAS], for_before, x.new_ones(len(before), 1), (0, 0))
        if up_b is not None:
            grads.add([_GATE_B, _UP_B], for_before, low_in, (0, 0))
            for_low = _matmul(routes, for_before, *_transposed(gate_b, up_b), scale=scale)
            grads.add([_IN_A], x, for_low, (top_k, 0), flipped=True)
        factor = None if in_a is None else in_a.mT
        rows = _matmul(routes, for_before, *_transposed(gate, up), low=for_low, factor=factor)
        del for_before
        return sum_rows(rows, routes.places, ctx.dtype), None, shares.sum(2), None, *grads.found


def _transposed(*stacks: Any) -> list[Any]:
    return [stack.mT for stack in stacks if stack is not None]
