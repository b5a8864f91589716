"""Torch's variable-length flash attention, with sinks.

Its public `varlen_attn` takes no dropout, and has no way to the backward pass that sinks need. So
this calls the two operators behind it, which a GPU checks before their first use.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from shoal.compat import flash_operators
from shoal.ops.sequences import Attending

LARGEST_FLASH_HEAD = 256


class _Flash(torch.autograd.Function):
    """A sink scales its head's output by sigmoid(logsumexp - sink).

    Given that output, and a logsumexp that includes the sink, the kernel's backward is right.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None,
        query_bounds: Tensor, key_bounds: Tensor, most_queries: int, most_keys: int, rate: float,
        causal: bool, scale: float, window: int | None,
    ) -> Tensor:  # fmt: skip
        ctx.settings = most_queries, most_keys, rate, causal
        reach = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
        ctx.named = {"scale": scale, **reach}
        out, totals, *state, _ = flash_operators()[0](
            query, key, value, query_bounds, key_bounds, *ctx.settings, False, **ctx.named
        )
        if sinks is not None:
            out = out.mul_(torch.sigmoid(totals - sinks[:, None]).T[..., None])
            totals = torch.logaddexp(totals, sinks[:, None].float())
        ctx.save_for_backward(
            query, key, value, out, totals, query_bounds, key_bounds, *state, sinks
        )
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *saved, seed, offset, sinks = ctx.saved_tensors
        grads = flash_operators()[1](
            grad.contiguous(), *saved, *ctx.settings, seed, offset, **ctx.named
        )
        for_sinks, (out, totals) = None, saved[3:5]
        if ctx.needs_input_grad[3]:
            means = (grad * out).sum(2, dtype=torch.float32).T
            for_sinks = -(torch.exp(sinks[:, None] - totals) * means).sum(1)
        return *grads, for_sinks, *[None] * 8


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, how: Attending
) -> Tensor:
    """Run torch's flash kernel, with zeros that make the head sizes one multiple of 8."""
    size = -(-max(query.shape[2], value.shape[2]) // 8) * 8
    inputs = [
        x if x.shape[2] == size else F.pad(x, (0, size - x.shape[2])) for x in (query, key, value)
    ]
    bounds, longest = zip(*((side.cu_seqlens, side.longest) for side in how[:2]), strict=True)
    settings = how.dropout.rate if how.dropout else 0.0, how.causal, how.scale, how.window
    out = _Flash.apply(*(x.contiguous() for x in inputs), sinks, *bounds, *longest, *settings)
    return out if value.shape[2] == size else out[..., : value.shape[2]]
