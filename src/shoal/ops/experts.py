"""Stacked expert MLPs applied to the tokens that chose them.

Shapes: T tokens, K choices per token, E experts, H hidden, W expert width.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.devices import device_of, matmul_dtype
from shoal.ops import triton
from shoal.ops.backends import (
    CPU,
    GPU,
    Operation,
    on_numba,
    on_triton,
    upcast,
    uses_bf16_matmul,
)
from shoal.ops.expert_weights import SWIGLU, Activation, ExpertWeights, Formula, Lora
from shoal.ops.frozen import FrozenMatmul, FrozenWeight, as_frozen
from shoal.ops.numba import FusedExperts
from shoal.ops.quantize import decode, decodes_on_triton


class Routed(NamedTuple):
    """Where tokens go, and what their experts' outputs are multiplied by."""

    choices: Tensor  # (T, K); -1 adds nothing.
    weights: Tensor  # (T, K)
    routes: int | None = None
    """How many choices are not -1. If it is known, it saves memory."""


def by_formula(formula: Formula, x: Tensor, up: Tensor | None = None) -> Tensor:
    """Return the activation of x, or of the gate x and `up`."""
    linear, cubic, gate_limit, up_limit, shift, squared = formula
    x = x if gate_limit == torch.inf else x.clamp(max=gate_limit)
    if squared:
        active = F.relu(x).square()
    elif (linear, cubic) == (1, 0):
        active = F.silu(x)
    else:
        active = x * torch.sigmoid(x * (linear + cubic * x * x))
    if up is None:
        return active
    up = up if up_limit == torch.inf else up.clamp(-up_limit, up_limit)
    return active * (up + shift if shift else up)


def _activated(activation: Activation, up: Tensor, gate: Tensor | None, is_gated: bool) -> Tensor:
    if activation.function is not None:
        return activation.function(up)
    assert activation.formula is not None
    if not is_gated:
        return by_formula(activation.formula, up)
    if gate is None:
        gate, up = (up[:, 0::2], up[:, 1::2]) if activation.interleaved else up.chunk(2, 1)
    return by_formula(activation.formula, gate, up)


def _sort_by_expert(choices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return sorted choices with -1 moved last as `experts`, their old places, and (E,) counts."""
    # Ascend sorts integers on its slow auxiliary CPU, and floats on its cores.
    keys = torch.where(choices < 0, experts, choices).flatten()
    owners, order = (keys if keys.is_cpu else keys.float()).sort(stable=True)
    each = torch.arange(experts + 1, dtype=owners.dtype, device=owners.device)
    return owners.long(), order, torch.searchsorted(owners, each).diff()


def plain_experts(
    tokens: Tensor, routed: Routed, experts: ExpertWeights, activation: Activation = SWIGLU,
    lora: Lora | None = None,
) -> Tensor:  # fmt: skip
    (choices, weights, routes), last = routed, len(experts.up) - 1
    owners, order, counts = _sort_by_expert(choices, last + 1)
    places = order.scatter(0, order, torch.arange(choices.numel(), device=order.device))
    if routes is not None:
        owners, order = owners.narrow(0, 0, routes), order.narrow(0, 0, routes)
    # Unchosen rows stay, so no shape depends on the routing and the host never waits for it.
    # They are masked on both sides of each matmul, which leaves them uninitialised.
    chosen, matmul = (owners <= last)[:, None], device_of(tokens.device).grouped_matmul

    def grouped(rows: Tensor, weight: Tensor) -> Tensor:
        return matmul(rows, weight, counts)

    def project(rows: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
        if (frozen := as_frozen(weight, rows.dtype)) is not None:
            out = FrozenMatmul.apply(rows, frozen, rows.dtype, decode, grouped)
        else:
            out = grouped(rows, weight)
        if bias is not None:
            out = out + bias.index_select(0, owners.clamp(max=last)).to(out.dtype)
        return torch.where(chosen, out, 0)

    rows = tokens.index_select(0, order // choices.shape[1]).to(matmul_dtype(tokens))
    rows = torch.where(chosen, rows, 0)
    up = project(rows, experts.up, experts.up_bias)
    gate = None if experts.gate is None else project(rows, experts.gate)
    if lora is not None:
        low = project(rows, lora.in_a) * lora.scale
        up = up + project(low, lora.up_b)
        if gate is not None and lora.gate_b is not None:
            gate = gate + project(low, lora.gate_b)
    inner = torch.where(chosen, _activated(activation, up, gate, experts.is_gated), 0)
    out = project(inner, experts.down, experts.down_bias)
    if lora is not None:
        out = out + project(project(inner, lora.down_a) * lora.scale, lora.down_b)
    if activation.finish is not None:
        out = torch.where(chosen, activation.finish(out, owners.clamp(max=last)), 0)
    if routes is not None:
        out, places = F.pad(out, (0, 0, 0, 1)), places.clamp(max=routes)
    out = out.index_select(0, places).view(*choices.shape, tokens.shape[1])
    return (out * weights[..., None]).sum(1).to(tokens.dtype)


_EXPERTS = Operation(plain_experts)


@_EXPERTS.on(CPU)
def _by_numba(
    tokens: Tensor, routed: Routed, experts: ExpertWeights, activation: Activation,
    lora: Lora | None,
) -> Tensor | None:  # fmt: skip
    rows, weights, rounds = upcast(tokens), upcast(routed.weights), uses_bf16_matmul(tokens)
    small = [*experts[3:], *(lora[:5] if lora else [None] * 5)]
    small = [stack if stack is None else upcast(stack) for stack in small]
    if not on_numba(rows, weights, *small, matrices=experts[:3]):
        return None
    stacks = *experts[:3], *small
    settings = activation, lora.scale if lora else 1.0, rounds
    return FusedExperts.run(rows, routed.choices, weights, *settings, *stacks).to(tokens.dtype)


@_EXPERTS.on(GPU)
def _by_triton(
    tokens: Tensor, routed: Routed, experts: ExpertWeights, activation: Activation,
    lora: Lora | None,
) -> Tensor | None:  # fmt: skip
    (choices, weights, count), dtype = routed, matmul_dtype(tokens)
    assert activation.formula is not None
    layout = 3 if experts.gate is not None else experts.is_gated * (1 + activation.interleaved)
    is_transposed = isinstance(experts.up, Tensor) and not experts.up.is_contiguous()
    flags = is_transposed, experts.down_bias is not None, lora is not None
    variant = layout, *map(int, flags), int(activation.formula.squared)
    if not on_triton("experts", tokens.device, dtype, *variant):
        return None
    if not all(decodes_on_triton(x, dtype) for x in experts[:2] if isinstance(x, FrozenWeight)):
        return None
    routes = choices.numel() if count is None else count
    return triton.grouped_experts(
        tokens, choices, weights, experts, activation, lora, routes, dtype
    )


def grouped_experts(
    tokens: Tensor, routed: Routed, experts: ExpertWeights, activation: Activation = SWIGLU,
    lora: Lora | None = None,
) -> Tensor:  # fmt: skip
    """Return, for tokens (T, H), the weighted sum of the outputs of their chosen experts."""
    arguments = tokens, routed, experts, activation, lora
    if activation.formula is None or activation.finish is not None:
        return plain_experts(*arguments)
    return _EXPERTS(tokens.device, matmul_dtype(tokens), *arguments)
