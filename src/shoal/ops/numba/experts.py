"""All experts in one pass over their routes, shared out evenly among the threads.

Shapes: T tokens, K choices per token, E experts, H hidden, W expert width.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shoal.ops.expert_weights import Activation
from shoal.ops.frozen import Weight, save_weights, saved_weights
from shoal.ops.graph import is_recording, launch
from shoal.ops.numba import expert_loops as loops
from shoal.ops.numba.matmul import Stack, operand_dtype, stack_of, workspace
from shoal.ops.numba.runtime import (
    Array,
    Fused,
    array,
    await_compiling,
    run_parts,
    split,
    strided_array,
)
from shoal.ops.work import count_matmul

# In the order of `loops.Weights`.
Stacks = Sequence[Any]

_DIMS = (3, 3, 3, 2, 2, 3, 3, 3, 3, 3)


def _arrays(experts: Stacks, count: int) -> loops.Weights:
    """Return arrays, empty for absent weights, so that one compiled loop serves all kinds."""
    absent = {2: np.empty((count, 0), np.float32), 3: np.empty((count, 0, 0), np.float32)}
    pairs = zip(experts, _DIMS, strict=True)
    return loops.Weights(
        *[absent[n] if x is None else strided_array(x.contiguous()) for x, n in pairs]
    )


def _stack(weight: Weight) -> Stack:
    if isinstance(weight, Tensor):
        strided_array(weight)  # A trace counts the memory that loops read by this call.
    return stack_of(weight)


def _settings(stacks: Stacks, activation: Activation, scale: float) -> loops.Settings:
    """Describe each matrix as it is stored, so that one compiled loop serves all kinds."""
    (up, down, gate), width = stacks[:3], stacks[1].shape[2]
    flipped: Any = tuple(isinstance(x, Tensor) and not x.is_contiguous() for x in (up, down))
    matrices = _stack(up), _stack(down), stack_of(up) if gate is None else _stack(gate)
    curve = np.array(activation.formula, np.float32), activation.interleaved, np.float32(scale)
    return loops.Settings(*curve, flipped, matrices, 0 if gate is None else width)


def _plan(choices: Tensor, down: Weight) -> tuple[loops.Routes, list[int], int]:
    """Return the routes in expert order, each thread's run of them, and how many sums they fill.

    Runs are equally long, however skewed the routing is. Threads must not add to the same row,
    so each has a (T, H) sum of its own, or each choice has if that takes fewer.
    """
    top_k, (experts, hidden, width) = choices.shape[1], down.shape
    chosen = choices.contiguous().numpy().ravel()
    # A replay may have other choices, so it has room for all.
    size = len(chosen) if is_recording() else int(((chosen >= 0) & (chosen < experts)).sum())
    bounds = split(size, 2 * width * hidden)
    routes = loops.Routes(np.empty(experts + 1, np.int64), *np.empty((3, size), np.int64))
    launch(partial(loops.sort_routes, chosen, top_k, np.array(bounds), *routes))
    return routes, bounds, min(len(bounds) - 1, top_k)


def _kept(before: Tensor) -> loops.Kept:
    exact, rounded = np.empty((0, 0), np.float32), np.empty((0, 0), np.int16)
    values = strided_array(before.contiguous())
    return loops.Kept(exact, values) if before.itemsize == 2 else loops.Kept(values, rounded)


def _one_route(experts: Stacks) -> int:
    return sum(stack.shape[1:].numel() for stack in experts if stack is not None)


def _total(sums: Tensor) -> Tensor:
    total = sums[0] if len(sums) == 1 else sums[0] + sums[1]
    for part in sums[2:]:
        total += part
    return total


class FusedExperts(Fused):
    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, choices: Tensor, weights: Tensor, activation: Activation,
        scale: float, rounds: bool, *stacks: Any,
    ) -> Tensor:  # fmt: skip
        up, down, gate = stacks[:3]
        routes, bounds, slots = ctx.plan = _plan(choices, down)
        settings = _settings(stacks, activation, scale)
        count = len(routes.places) if any(ctx.needs_input_grad) else 0
        width = up.shape[1] * (1 if gate is None else 2)
        before = tokens.new_empty(count, width, dtype=operand_dtype(rounds))
        sums = tokens.new_zeros(slots, *tokens.shape)
        arrays = _arrays([None] * 3 + [*stacks[3:]], len(up))
        inputs = array(tokens), array(weights).ravel(), routes, arrays, settings, _kept(before)
        out = array(sums).reshape(-1, tokens.shape[1])
        ctx.sizes = (*down.shape[1:], arrays.in_a.shape[1], before.shape[1])

        def job(_: int, a: int, b: int) -> None:
            loops.forward(*inputs, out, a, b, loops.room_for(b - a, *ctx.sizes), workspace(rounds))

        run_parts(bounds, job)
        count_matmul(len(routes.places) * _one_route(stacks), operand_dtype(rounds))
        save_weights(ctx, tokens, weights, before, *stacks)
        ctx.activation, ctx.scale, ctx.rounds = activation, scale, rounds
        return _total(sums).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tokens, weights, before, *stacks = saved_weights(ctx, grad)
        # FSDP2 may have gathered the stacks at another address since the forward pass.
        settings = _settings(stacks, ctx.activation, ctx.scale)
        stacks = _turned(stacks, settings.flipped)
        routes, bounds, slots = ctx.plan
        count, parts, wanted = len(stacks[0]), len(bounds) - 1, ctx.needs_input_grad[6:]
        grads = _empty_like(stacks, wanted, count)
        # An expert that straddles threads is finished by each later thread in a spare.
        spares = _empty_like(stacks, wanted, parts)
        sums = tokens.new_zeros(slots, *tokens.shape)
        grad_weights, arrays = (
            weights.new_zeros(weights.shape),
            _arrays([None] * 3 + stacks[3:], count),
        )
        inputs = array(tokens), array(weights).ravel(), routes, arrays, settings, _kept(before)
        incoming, for_tokens = array(grad), array(sums).reshape(-1, tokens.shape[1])
        written = _arrays(grads, count), _arrays(spares, parts)
        outputs = for_tokens, array(grad_weights).ravel(), *written
        rounds, sizes = ctx.rounds, ctx.sizes

        def job(part: int, a: int, b: int) -> None:
            room = loops.room_for(b - a, *sizes)
            loops.backward(*inputs, incoming, *outputs, part, a, b, room, workspace(rounds))

        await_compiling(loops.backward)
        run_parts(bounds, job)
        each = _one_route(stacks) + _one_route(grads)
        count_matmul(len(routes.places) * each, operand_dtype(rounds))
        _complete(grads, spares, routes.starts, bounds)
        return (
            _total(sums),
            None,
            grad_weights,
            None,
            None,
            None,
            *_turned(grads, settings.flipped),
        )


def _turned(stacks: Stacks, flipped: tuple[bool, bool]) -> list[Any]:
    """Return the stacks as they are stored, or the other way round."""
    pairs = zip(stacks[:2], flipped, strict=True)
    return [*(x.mT if flips and x is not None else x for x, flips in pairs), *stacks[2:]]


def _empty_like(stacks: Stacks, wanted: tuple[bool, ...], count: int) -> Stacks:
    """Return room for `count` experts' gradients. The loops leave out a frozen stack's."""
    return [
        stack.new_empty(count, *stack.shape[1:], dtype=torch.float32)
        if stack is not None and needed
        else None
        for stack, needed in zip(stacks, wanted, strict=True)
    ]


def _complete(grads: Stacks, spares: Stacks, starts: Array, bounds: list[int]) -> None:
    """Zero the gradients of experts that nobody chose, and add the spares to their experts."""
    idle = np.flatnonzero(np.diff(starts) == 0)
    first_experts = np.searchsorted(starts, bounds[:-1], side="right") - 1
    for grad, spare in zip(grads, spares, strict=True):
        if grad is not None and spare is not None:
            array(grad)[idle] = 0
            for part, expert in enumerate(first_experts):
                if starts[expert] < bounds[part]:
                    grad[expert] += spare[part]
