"""Stacked expert MLPs applied to the tokens that chose them.

Shapes: T tokens, K choices per token, E experts, H hidden, W expert width.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.devices import looped_product
from shoal.ops.numba import ExpertWeights, FusedExperts, applies, sort_by_expert

GroupedProduct = Callable[[Tensor, Tensor, Tensor], Tensor]


def plain_experts(
    tokens: Tensor,
    choices: Tensor,
    weights: Tensor,
    experts: ExpertWeights,
    product: GroupedProduct = looped_product,
) -> Tensor:
    (count, top_k), last = choices.shape, len(experts.up) - 1
    owners, order, counts = sort_by_expert(choices, last + 1)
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
        return FusedExperts.apply(tokens, choices, weights, *experts)
    return plain_experts(tokens, choices, weights, experts, product)
