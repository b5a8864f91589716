"""All experts in one pass over their routes, shared out evenly among the threads.

Shapes: T tokens, K choices per token, E experts, H hidden, W expert width, R an adapter's rank.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shoal.ops._work import count_products
from shoal.ops.numba import _expert_loops as loops
from shoal.ops.numba._matmul import product_type, workspace
from shoal.ops.numba._runtime import Array, array, run_parts, split, strided_array


class ExpertWeights(NamedTuple):
    """SwiGLU experts have `gate` and no biases; GELU experts have both biases and no `gate`.

    The last five, which come together, are adapters: `up_b @ in_a` adds to `up`, and so on.
    """

    up: Tensor  # (E, W, H)
    down: Tensor  # (E, H, W)
    gate: Tensor | None = None  # (E, W, H)
    up_bias: Tensor | None = None  # (E, W)
    down_bias: Tensor | None = None  # (E, H)
    in_a: Tensor | None = None  # (E, R, H)
    up_b: Tensor | None = None  # (E, W, R)
    gate_b: Tensor | None = None  # (E, W, R)
    down_a: Tensor | None = None  # (E, R, W)
    down_b: Tensor | None = None  # (E, H, R)


_DIMS = (3, 3, 3, 2, 2, 3, 3, 3, 3, 3)


def sort_by_expert(choices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The sorted choices with -1 moved last as `experts`, their old places, and (E,) counts."""
    # Ascend sorts integers on its slow auxiliary CPU, and floats on its cores.
    keys = torch.where(choices < 0, experts, choices).flatten()
    owners, order = (keys if keys.is_cpu else keys.float()).sort(stable=True)
    each = torch.arange(experts + 1, dtype=owners.dtype, device=owners.device)
    return owners.long(), order, torch.searchsorted(owners, each).diff()


def _arrays(experts: ExpertWeights, count: int) -> loops.Weights:
    """Absent weights become empty arrays, so that one compiled loop serves all kinds.

    Matrices are read where they lie: two of them may be the halves of one stack.
    """
    arrays = []
    for weight, dims in zip(experts, _DIMS, strict=True):
        if weight is None:
            arrays.append(np.empty((count, *[0] * (dims - 1)), np.float32))
        else:
            arrays.append(strided_array(weight) if dims == 3 else array(weight))
    return loops.Weights(*arrays)


def _plan(choices: Tensor, experts: ExpertWeights) -> tuple[loops.Routes, list[int], int]:
    """The routes in expert order, each thread's run of them, and how many sums they write to.

    Runs are equally long, however skewed the routing is. Threads must not add to the same row,
    so each has a (T, H) sum of its own, or each choice has if that takes fewer.
    """
    (count, top_k), (_, width, hidden) = choices.shape, experts.up.shape
    _, sorted_places, counts = sort_by_expert(choices, len(experts.up))
    starts = np.concatenate([[0], np.cumsum(counts.numpy())])
    places = sorted_places.numpy()[: starts[-1]]
    tokens, choice = np.divmod(places, top_k)
    bounds = split(len(places), 2 * width * hidden)
    threads = len(bounds) - 1
    slots = np.repeat(np.arange(threads), np.diff(bounds)) if threads <= top_k else choice
    return loops.Routes(starts, places, tokens, slots * count + tokens), bounds, min(threads, top_k)


def _one_route(experts: ExpertWeights) -> int:
    return sum(stack.shape[1:].numel() for stack in experts if stack is not None)


def _total(sums: Tensor) -> Tensor:
    total = sums[0] if len(sums) == 1 else sums[0] + sums[1]
    for part in sums[2:]:
        total += part
    return total


class FusedExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, choices: Tensor, weights: Tensor, rounds: bool, *stacks: Any
    ) -> Tensor:
        experts, ctx.rounds = ExpertWeights(*stacks), rounds
        routes, bounds, slots = ctx.plan = _plan(choices, experts)
        width, hidden = experts.up.shape[1:]
        before = tokens.new_empty(1 if experts.gate is None else 2, len(routes.places), width)
        sums = tokens.new_zeros(slots, *tokens.shape)
        arrays = _arrays(experts, len(experts.up))
        inputs = array(tokens), array(weights).ravel(), routes, arrays, array(before)
        out = array(sums).reshape(-1, hidden)
        run_parts(bounds, lambda _, a, b: loops.forward(*inputs, out, a, b, workspace(rounds)))
        count_products(len(routes.places) * _one_route(experts), product_type(rounds))
        ctx.save_for_backward(tokens, weights, before, *stacks)
        return _total(sums).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tokens, weights, before, *stacks = ctx.saved_tensors
        routes, bounds, slots = ctx.plan
        experts = ExpertWeights(*stacks)
        count, parts, wanted = len(experts.up), len(bounds) - 1, ctx.needs_input_grad[4:]
        grads = _empty_like(experts, wanted, count)
        # An expert that straddles threads is finished by each later thread in a spare.
        spares = _empty_like(experts, wanted, parts)
        sums, grad_weights = (
            tokens.new_zeros(slots, *tokens.shape),
            weights.new_zeros(weights.shape),
        )
        arrays = _arrays(experts, count)
        inputs = array(tokens), array(weights).ravel(), routes, arrays, array(before)
        incoming, for_tokens = array(grad), array(sums).reshape(-1, tokens.shape[1])
        written = _arrays(grads, count), _arrays(spares, parts)
        outputs = for_tokens, array(grad_weights).ravel(), *written
        given, rounds = (*inputs, incoming, *outputs), ctx.rounds
        run_parts(bounds, lambda part, a, b: loops.backward(*given, part, a, b, workspace(rounds)))
        each = _one_route(experts) + _one_route(grads)
        count_products(len(routes.places) * each, product_type(rounds))
        _complete(grads, spares, routes.starts, bounds)
        return _total(sums), None, grad_weights, None, *grads


def _empty_like(experts: ExpertWeights, wanted: tuple[bool, ...], count: int) -> ExpertWeights:
    """The loops leave out a frozen matrix's gradient, and always sum a bias's."""
    return ExpertWeights._make(
        stack.new_empty(count, *stack.shape[1:], dtype=torch.float32)
        if stack is not None and (needed or stack.dim() == 2)
        else None
        for stack, needed in zip(experts, wanted, strict=True)
    )


def _complete(
    grads: ExpertWeights, spares: ExpertWeights, starts: Array, bounds: list[int]
) -> None:
    """Zero the gradients of experts that nobody chose, and add the spares to their experts."""
    idle = np.flatnonzero(np.diff(starts) == 0)
    first_experts = np.searchsorted(starts, bounds[:-1], side="right") - 1
    for grad, spare in zip(grads, spares, strict=True):
        if grad is not None and spare is not None:
            array(grad)[idle] = 0
            for part, expert in enumerate(first_experts):
                if starts[expert] < bounds[part]:
                    grad[expert] += spare[part]
