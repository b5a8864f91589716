"""Torch's `flex_attention`, for the capped scores and the head sizes that flash attention lacks."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.ops.sequences import Attending

_BLOCK = 128


@cache
def compiled() -> Callable[..., tuple[Tensor, Tensor]]:
    """Return `_attend` as a kernel. The compiler leaves a size open once it has changed."""
    return torch.compile(_attend)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, first: Tensor, end: Tensor, scale: Tensor,
    softcap: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return outputs and logsumexps, for whole blocks of queries that see keys `first` to `end`."""
    from torch.nn.attention import flex_attention as flex

    def sees(_: Tensor, __: Tensor, asking: Tensor, seen: Tensor) -> Tensor:
        return (seen >= first[asking]) & (seen < end[asking])

    def capped(score: Tensor, batch: Tensor, head: Tensor, asking: Tensor, seen: Tensor) -> Tensor:
        return score * scale if softcap is None else softcap * torch.tanh(score * scale / softcap)

    lowest = first.view(-1, _BLOCK).amin(1) // _BLOCK
    counts = (end.view(-1, _BLOCK).amax(1) + _BLOCK - 1) // _BLOCK - lowest
    blocks = torch.arange(key.shape[0] // _BLOCK, dtype=torch.int32, device=key.device)
    places = (lowest[:, None] + blocks) % len(blocks)
    mask = flex.BlockMask.from_kv_blocks(counts[None, None], places[None, None], mask_mod=sees)
    rows = (x.transpose(0, 1)[None] for x in (query, key, value))
    options: Any = {"block_mask": mask, "scale": 1.0, "return_aux": flex.AuxRequest(lse=True)}
    out, found = flex.flex_attention(*rows, capped, enable_gqa=True, **options)  # type: ignore[call-overload]
    return out[0].transpose(0, 1), found.lse[0].T


def flex_attention(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, how: Attending
) -> Tensor:
    count, owners = len(query), how.queries.owners(len(query))
    first, end = how.keys.cu_seqlens[owners], how.keys.cu_seqlens[owners + 1]
    if how.causal:
        places = torch.arange(1, count + 1, dtype=torch.int32, device=query.device)
        end = end + places - how.queries.cu_seqlens[owners + 1]
        first = first.maximum(end - how.window) if how.window else first
    # The queries that fill up the last block repeat the last real one's range.
    first, end = (torch.cat([x, x[-1:].expand(-count % _BLOCK)]) for x in (first, end))
    query, key, value = (F.pad(x, (0, 0, 0, 0, 0, -len(x) % _BLOCK)) for x in (query, key, value))
    # A number that changes would become a symbol, which the kernel's template cannot take.
    scale = query.new_full((), how.scale, dtype=torch.float32)
    softcap = torch.full_like(scale, how.softcap) if how.softcap else None
    attend = _attend if torch.compiler.is_compiling() else compiled()
    out, totals = (x[:count] for x in attend(query, key, value, first, end, scale, softcap))
    return out if sinks is None else (out * torch.sigmoid(totals - sinks)[..., None]).to(out.dtype)
