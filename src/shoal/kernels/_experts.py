"""Stacked expert MLPs applied to the tokens that chose them.

Shapes: T tokens, K choices per token, E experts, H hidden, W expert width.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from shoal.kernels import _expert_loops as loops
from shoal.kernels._matmul import workspace
from shoal.kernels._runtime import Array, applies, array, run_parts, split

GroupedProduct = Callable[[Tensor, Tensor, Tensor], Tensor]


class ExpertWeights(NamedTuple):
    """SwiGLU experts have `gate` and no biases; GELU experts have both biases and no `gate`."""

    up: Tensor  # (E, W, H)
    down: Tensor  # (E, H, W)
    gate: Tensor | None = None  # (E, W, H)
    up_bias: Tensor | None = None  # (E, W)
    down_bias: Tensor | None = None  # (E, H)


def looped_product(rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """Map the first counts[0] of rows (N, in) by weight[0] (out, in), and so on.

    Rows past the last group give unspecified values, here and in every `GroupedProduct`.
    """
    sizes = counts.tolist()
    *groups, rest = rows.split([*sizes, len(rows) - sum(sizes)])
    parts = [F.linear(group, matrix) for group, matrix in zip(groups, weight, strict=True)]
    return torch.cat([*parts, parts[0].new_zeros(len(rest), weight.shape[1])])


def _sort_by_expert(choices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The sorted choices with -1 moved last as `experts`, their old places, and (E,) counts."""
    owners, order = torch.where(choices < 0, experts, choices).flatten().sort(stable=True)
    starts = torch.searchsorted(owners, torch.arange(experts + 1, device=owners.device))
    return owners, order, starts.diff()


def plain_experts(
    tokens: Tensor,
    choices: Tensor,
    weights: Tensor,
    experts: ExpertWeights,
    product: GroupedProduct = looped_product,
) -> Tensor:
    (count, top_k), last = choices.shape, len(experts.up) - 1
    owners, order, counts = _sort_by_expert(choices, last + 1)
    # Unchosen rows stay, so no shape depends on the routing and the host never waits for it.
    # They are masked on both sides of each product, which leaves them uninitialised.
    chosen = (owners <= last)[:, None]

    def project(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out = product(rows, weight, counts)
        if bias is not None:
            out = out + bias.index_select(0, owners.clamp(max=last)).to(out.dtype)
        return torch.where(chosen, out, 0)

    rows = torch.where(chosen, tokens.index_select(0, order // top_k), 0)
    up = project(rows, experts.up, experts.up_bias)
    if experts.gate is None:
        inner = F.gelu(up, approximate="tanh")
    else:
        inner = F.silu(project(rows, experts.gate, None)) * up
    out = project(inner, experts.down, experts.down_bias).index_select(0, order.argsort())
    return (out.view(count, top_k, tokens.shape[1]) * weights[..., None]).sum(1).to(tokens.dtype)


def apply_experts(
    tokens: Tensor,
    choices: Tensor,
    weights: Tensor,
    experts: ExpertWeights,
    product: GroupedProduct = looped_product,
) -> Tensor:
    """For tokens (T, H), the sum of weights (T, K) times the outputs of the experts choices (T, K).

    A choice of -1 adds nothing.
    """
    # A generated token or two are quicker to multiply in place than to pack weights for.
    if applies(tokens, weights, *experts) and choices.numel() >= 2 * len(experts.up):
        return _FusedExperts.apply(tokens, choices, weights, *experts)
    return plain_experts(tokens, choices, weights, experts, product)


def _arrays(experts: ExpertWeights) -> loops.Weights:
    """Absent weights become empty arrays, so that one compiled loop serves both kinds."""
    count, ranks = len(experts.up), (3, 3, 3, 2, 2)
    return loops.Weights(
        *(
            np.empty((count, *[0] * (rank - 1)), np.float32) if weight is None else array(weight)
            for weight, rank in zip(experts, ranks, strict=True)
        )
    )


def _plan(choices: Tensor, experts: ExpertWeights) -> tuple[loops.Routes, list[int], int]:
    """The routes in expert order, each thread's run of them, and how many sums they write to.

    Runs are equally long, however skewed the routing is. Threads must not add to the same row,
    so each has a (T, H) sum of its own, or each choice has if that takes fewer.
    """
    (count, top_k), (_, width, hidden) = choices.shape, experts.up.shape
    _, sorted_places, counts = _sort_by_expert(choices, len(experts.up))
    starts = np.concatenate([[0], np.cumsum(counts.numpy())])
    places = sorted_places.numpy()[: starts[-1]]
    tokens, choice = np.divmod(places, top_k)
    bounds = split(len(places), 2 * width * hidden)
    threads = len(bounds) - 1
    slots = np.repeat(np.arange(threads), np.diff(bounds)) if threads <= top_k else choice
    return loops.Routes(starts, places, tokens, slots * count + tokens), bounds, min(threads, top_k)


def _total(sums: Tensor) -> Tensor:
    total = sums[0] if len(sums) == 1 else sums[0] + sums[1]
    for part in sums[2:]:
        total += part
    return total


class _FusedExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, choices: Tensor, weights: Tensor, *stacks: Any) -> Tensor:
        experts = ExpertWeights(*stacks)
        routes, bounds, slots = ctx.plan = _plan(choices, experts)
        width, hidden = experts.up.shape[1:]
        before = tokens.new_empty(1 if experts.gate is None else 2, len(routes.places), width)
        sums = tokens.new_zeros(slots, *tokens.shape)
        inputs = array(tokens), array(weights).ravel(), routes, _arrays(experts), array(before)
        out = array(sums).reshape(-1, hidden)
        run_parts(bounds, lambda _, a, b: loops.forward(*inputs, out, a, b, workspace()))
        ctx.save_for_backward(tokens, weights, before, *stacks)
        return _total(sums).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tokens, weights, before, *stacks = ctx.saved_tensors
        routes, bounds, slots = ctx.plan
        experts = ExpertWeights(*stacks)
        grads = _empty_like(experts, len(experts.up))
        # An expert that straddles threads is finished by each later thread in a spare.
        spares = _empty_like(experts, len(bounds) - 1)
        sums, grad_weights = (
            tokens.new_zeros(slots, *tokens.shape),
            weights.new_zeros(weights.shape),
        )
        inputs = array(tokens), array(weights).ravel(), routes, _arrays(experts), array(before)
        incoming, for_tokens = array(grad), array(sums).reshape(-1, tokens.shape[1])
        outputs = for_tokens, array(grad_weights).ravel(), _arrays(grads), _arrays(spares)
        run_parts(
            bounds,
            lambda part, a, b: loops.backward(*inputs, incoming, *outputs, part, a, b, workspace()),
        )
        _complete(grads, spares, routes.starts, bounds)
        return _total(sums), None, grad_weights, *grads


def _empty_like(experts: ExpertWeights, count: int) -> ExpertWeights:
    return ExpertWeights._make(
        None if stack is None else stack.new_empty(count, *stack.shape[1:]) for stack in experts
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
