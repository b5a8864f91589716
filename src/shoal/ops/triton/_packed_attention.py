"""Flash attention over packed sequences. Torch's takes no dropout, or draws it by the layout."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from shoal.ops._work import count_products
from shoal.ops.triton._launch import launch, power_of_two, tiles

LARGEST_HEAD = 128
# The rows that a program owns, and the others' that it takes at each turn.
_OWN, _OTHERS = 64, 32


def _over_tiles(
    kernel: str, longest: int, reads: list[Any], writes: list[Tensor], rate: float, first_head: int
) -> None:
    (_, heads, size), sequences, each = writes[0].shape, len(reads[0]) - 1, tiles(longest, _OWN)
    padded = power_of_two(size)
    sizes = each, first_head, round(rate * 2**24), heads, size, padded, _OWN, _OTHERS
    launch(
        kernel,
        [sequences * each, heads],
        reads,
        writes,
        sizes,
        [size**-0.5, 1 / (1 - rate)],
        warps=4 if padded <= 64 else 8,
        stage_bytes=4 * padded * (_OWN + _OTHERS),
    )


class FlashPackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, counts: Tensor,
        draws: Tensor | None, most_queries: int, most_keys: int, rate: float, first_head: int,
    ) -> Tensor:  # fmt: skip
        """`counts` (2, sequences) are of the queries and of the keys."""
        bounds = [F.pad(counts[side].cumsum(0, dtype=torch.int32), (1, 0)) for side in (0, 1)]
        reads = [*bounds, draws, query.contiguous(), key.contiguous(), value.contiguous()]
        out = query.new_empty(query.shape)
        totals = query.new_empty(query.shape[:2], dtype=torch.float32)
        _over_tiles("attend", most_queries, reads, [out, totals], rate, first_head)
        count_products(2 * query.numel() * most_keys, query.dtype)
        ctx.save_for_backward(*reads, totals, out)
        ctx.settings = most_queries, most_keys, rate, first_head
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *reads, out = ctx.saved_tensors
        most_queries, most_keys, *dropout = ctx.settings
        grads = [x.new_empty(x.shape) for x in reads[3:6]]
        reads = [*reads, grad.contiguous(), (grad.float() * out).sum(2)]
        _over_tiles("attend_back_to_queries", most_queries, reads, grads[:1], *dropout)
        _over_tiles("attend_back_to_keys", most_keys, reads, grads[1:], *dropout)
        count_products(7 * out.numel() * most_keys, out.dtype)
        return *grads, *[None] * 6
