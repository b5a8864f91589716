"""Stacked expert MLPs applied to the tokens that chose them.

Shapes: T tokens, K choices per token, E experts, H hidden, W expert width.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.devices import looped_product, product_dtype
from shoal.ops._back_ends import on_numba, on_triton
from shoal.ops.numba import ExpertWeights, FusedExperts, sort_by_expert
from shoal.ops.triton import grouped_experts

GroupedProduct = Callable[[Tensor, Tensor, Tensor], Tensor]


def plain_experts(
    tokens: Tensor,
    choices: Tensor,
    weights: Tensor,
    experts: ExpertWeights,
    product: GroupedProduct = looped_product,
    routes: int | None = None,
) -> Tensor:
    (count, top_k), last = choices.shape, len(experts.up) - 1
    owners, order, counts = sort_by_expert(choices, last + 1)
    places = order.scatter(0, order, torch.arange(choices.numel(), device=order.device))
    if routes is not None:
        owners, order = owners.narrow(0, 0, routes), order.narrow(0, 0, routes)
    # Unchosen rows stay, so no shape depends on the routing and the host never waits for it.
    # They are masked on both sides of each product, which leaves them uninitialised.
    chosen = (owners <= last)[:, None]

    def project(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out = product(rows, weight, counts)
        if bias is not None:
            out = out + bias.index_select(0, owners.clamp(max=last)).to(out.dtype)
        return torch.where(chosen, out, 0)

    rows = tokens.index_select(0, order // top_k).to(product_dtype(tokens))
    rows = torch.where(chosen, rows, 0)
    up = project(rows, experts.up, experts.up_bias)
    if experts.gate is None:
        inner = F.gelu(up, approximate="tanh")
    else:
        inner = F.silu(project(rows, experts.gate, None)) * up
    out = project(inner, experts.down, experts.down_bias)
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
) -> Tensor:
    """For tokens (T, H), the sum of weights (T, K) times the outputs of the experts choices (T, K).

    A choice of -1 adds nothing. `routes`, if it is known, counts the others, and saves memory.
    """
    # A generated token or two are quicker to multiply in place than to pack weights for.
    if on_numba(tokens, weights, *experts) and choices.numel() >= 2 * len(experts.up):
        return FusedExperts.apply(tokens, choices, weights, *experts)
    dtype = product_dtype(tokens)
    if on_triton("experts", tokens.device, dtype, int(experts.gate is not None)):
        routes = choices.numel() if routes is None else routes
        return grouped_experts(tokens, choices, weights, in_dtype(experts, dtype), routes)
    return plain_experts(tokens, choices, weights, experts, product, routes)


def in_dtype(experts: ExpertWeights, dtype: torch.dtype) -> ExpertWeights:
    stacks: list[Any] = [None if stack is None else stack.to(dtype) for stack in experts]
    return ExpertWeights(*stacks)
