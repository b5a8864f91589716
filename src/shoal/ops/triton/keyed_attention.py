"""Bidirectional flash attention with keyed dropout. Torch's draws dropout by the layout."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shoal.ops.triton.launch import launch, power_of_two, tiles

LARGEST_HEAD = 128
# The rows that a program owns, and the others' that it takes at each turn.
_OWN, _OTHERS = 64, 32


def _over_tiles(
    kernel: str, longest: int, reads: list[Any], writes: list[Tensor], multiplications: int,
    scale: float, rate: float, first_head: int,
) -> None:  # fmt: skip
    (_, heads, size), sequences, each = writes[0].shape, len(reads[0]) - 1, tiles(longest, _OWN)
    padded = power_of_two(size)
    sizes = each, first_head, round(rate * 2**24), heads, size, padded, _OWN, _OTHERS
    launch(
        kernel,
        [sequences * each, heads],
        reads,
        writes,
        sizes,
        [scale, 1 / (1 - rate)],
        warps=4 if padded <= 64 else 8,
        stage_bytes=4 * padded * (_OWN + _OTHERS),
        multiplications=multiplications,
    )


class KeyedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, query_bounds: Tensor,
        key_bounds: Tensor, draws: Tensor, most_queries: int, most_keys: int, scale: float,
        rate: float, first_head: int,
    ) -> Tensor:  # fmt: skip
        reads = [query_bounds, key_bounds, draws, *(x.contiguous() for x in (query, key, value))]
        out = query.new_empty(query.shape)
        totals = query.new_empty(query.shape[:2], dtype=torch.float32)
        work, settings = 2 * query.numel() * most_keys, (scale, rate, first_head)
        _over_tiles("attend", most_queries, reads, [out, totals], work, *settings)
        ctx.save_for_backward(*reads, totals, out)
        ctx.settings = most_queries, most_keys, *settings
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *reads, out = ctx.saved_tensors
        most_queries, most_keys, *settings = ctx.settings
        grads, work = [x.new_empty(x.shape) for x in reads[3:6]], out.numel() * most_keys
        reads = [*reads, grad.contiguous(), (grad.float() * out).sum(2)]
        _over_tiles("attend_back_to_queries", most_queries, reads, grads[:1], 3 * work, *settings)
        _over_tiles("attend_back_to_keys", most_keys, reads, grads[1:], 4 * work, *settings)
        return *grads, *[None] * 8
