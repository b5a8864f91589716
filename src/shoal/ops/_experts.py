"""Stacked expert MLPs applied to the tokens that chose them.

Shapes: T tokens, K choices per token, E experts, H hidden, W expert width.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.devices import looped_product, product_dtype
from shoal.ops._back_ends import on_numba, on_triton, rounds_products, widened
from shoal.ops._frozen import Widened, is_narrow
from shoal.ops.numba import ExpertWeights, FusedExperts, sort_by_expert
from shoal.ops.triton import grouped_experts

GroupedProduct = Callable[[Tensor, Tensor, Tensor], Tensor]


class Unusual(NamedTuple):
    """For experts that are neither SwiGLU nor GELU, and have no `gate`."""

    activation: Callable[[Tensor], Tensor]
    finish: Callable[[Tensor, Tensor], Tensor] | None = None
    """Takes the output rows (N, H), and the expert of each."""


def plain_experts(
    tokens: Tensor,
    choices: Tensor,
    weights: Tensor,
    experts: ExpertWeights,
    product: GroupedProduct = looped_product,
    routes: int | None = None,
    unusual: Unusual | None = None,
) -> Tensor:
    (count, top_k), last = choices.shape, len(experts.up) - 1
    owners, order, counts = sort_by_expert(choices, last + 1)
    places = order.scatter(0, order, torch.arange(choices.numel(), device=order.device))
    if routes is not None:
        owners, order = owners.narrow(0, 0, routes), order.narrow(0, 0, routes)
    # Unchosen rows stay, so no shape depends on the routing and the host never waits for it.
    # They are masked on both sides of each product, which leaves them uninitialised.
    chosen = (owners <= last)[:, None]

    def grouped(rows: Tensor, weight: Tensor) -> Tensor:
        return product(rows, weight, counts)

    def project(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        narrow = is_narrow(weight, rows.dtype)
        out = Widened.apply(rows, weight, grouped) if narrow else grouped(rows, weight)
        if bias is not None:
            out = out + bias.index_select(0, owners.clamp(max=last)).to(out.dtype)
        return torch.where(chosen, out, 0)

    def adapted(out: Tensor, low: Tensor | None, widening: Tensor | None) -> Tensor:
        return out if low is None or widening is None else out + project(low, widening)

    rows = tokens.index_select(0, order // top_k).to(product_dtype(tokens))
    rows = torch.where(chosen, rows, 0)
    low = None if experts.in_a is None else project(rows, experts.in_a)
    up = adapted(project(rows, experts.up, experts.up_bias), low, experts.up_b)
    if unusual:
        inner = torch.where(chosen, unusual.activation(up), 0)
    elif experts.gate is None:
        inner = F.gelu(up, approximate="tanh")
    else:
        inner = F.silu(adapted(project(rows, experts.gate), low, experts.gate_b)) * up
    low = None if experts.down_a is None else project(inner, experts.down_a)
    out = adapted(project(inner, experts.down, experts.down_bias), low, experts.down_b)
    if unusual and unusual.finish:
        out = torch.where(chosen, unusual.finish(out, owners.clamp(max=last)), 0)
    if routes is not None:
        out, places = F.pad(out, (0, 0, 0, 1)), places.clamp(max=routes)
    out = out.index_select(0, places).view(count, top_k, tokens.shape[1])
    return (out * weights[..., None]).sum(1).to(tokens.dtype)


def apply_experts(
    tokens: Tensor,
    choices: Tensor,
    weights: Tensor,
    experts: ExpertWeights,
    product: GroupedProduct = looped_product,
    routes: int | None = None,
    unusual: Unusual | None = None,
) -> Tensor:
    """For tokens (T, H), the sum of weights (T, K) times the outputs of the experts choices (T, K).

    A choice of -1 adds nothing. `routes`, if it is known, counts the others, and saves memory.
    """
    if unusual:
        return plain_experts(tokens, choices, weights, experts, product, routes, unusual)
    matrices = [stack for stack in experts[:3] if stack is not None]
    rows, shares, rounds = widened(tokens), widened(weights), rounds_products(tokens)
    stacks = [*experts[:3], *(small if small is None else widened(small) for small in experts[3:])]
    # A generated token or two are quicker to multiply in place than to pack weights for.
    if on_numba(rows, shares, *stacks, matrices=matrices) and (
        choices.numel() >= 2 * len(experts.up) or experts.up.dtype != tokens.dtype or rounds
    ):
        return FusedExperts.apply(rows, choices, shares, rounds, *stacks).to(tokens.dtype)
    dtype, gated = product_dtype(tokens), int(experts.gate is not None)
    if experts.in_a is None and on_triton("experts", tokens.device, dtype, gated):
        routes = choices.numel() if routes is None else routes
        return grouped_experts(tokens, choices, weights, in_dtype(experts, dtype), routes)
    return plain_experts(tokens, choices, weights, experts, product, routes)


def in_dtype(experts: ExpertWeights, dtype: torch.dtype) -> ExpertWeights:
    """But for frozen stacks that are narrower, which each product widens for itself."""
    stacks: list[Any] = [
        stack if stack is None or is_narrow(stack, dtype) else stack.to(dtype) for stack in experts
    ]
    return ExpertWeights(*stacks)
