"""CUDA's code path on the CPU, for a dry run of the GPU checks.

Triton's kernels run in its interpreter. Torch's variable-length flash operators get the CPU's flash
kernel, one sequence at a time, and `flex_attention` runs uncompiled.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import pairwise
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention import flex_attention

from shoal.devices import CUDA, all_devices
from shoal.ops import flex
from shoal.planning.stand_ins import StandIn

aten = torch.ops.aten


def _sequences(
    query_bounds: Tensor, key_bounds: Tensor, causal: bool, reach: int | None
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield each one's queries, its keys and its mask."""
    for asked, seen in zip(
        *(pairwise(x.tolist()) for x in (query_bounds, key_bounds)), strict=True
    ):
        count, keys = asked[1] - asked[0], seen[1] - seen[0]
        mask = torch.ones(count, keys, dtype=torch.bool).tril(keys - count if causal else keys)
        mask = mask if reach is None else mask.triu(keys - count - reach)
        yield slice(*asked), slice(*seen), mask.float().log()


def _rows(x: Tensor, own: slice) -> Tensor:
    return x[None, own].transpose(1, 2).float()


def _flash_forward(
    q: Tensor, k: Tensor, v: Tensor, *given: Any, **named: Any
) -> tuple[Tensor, ...]:
    *bounds, _, _, rate, causal, _ = given
    assert not rate, "the CPU's kernel has no dropout"
    out, totals = torch.empty_like(q), torch.empty(q.shape[1], len(q))
    for asked, seen, mask in _sequences(*bounds, causal, named.get("window_size_left")):
        found, total = aten._scaled_dot_product_flash_attention_for_cpu(
            _rows(q, asked), _rows(k, seen), _rows(v, seen), attn_mask=mask, scale=named["scale"]
        )
        out[asked], totals[:, asked] = found[0].transpose(0, 1), total[0]
    return out, totals, *(torch.empty(0) for _ in range(3))


def _flash_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *given: Any, **named: Any
) -> Any:
    out, totals, *bounds, _, _, _, causal, _, _ = given
    grads = tuple(map(torch.empty_like, (q, k, v)))
    for asked, seen, mask in _sequences(*bounds, causal, named.get("window_size_left")):
        places = asked, asked, seen, seen, asked
        found = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *map(_rows, (grad, q, k, v, out), places), totals[None, :, asked], 0.0, False,
            attn_mask=mask, scale=named["scale"],
        )  # fmt: skip
        for whole, own, part in zip(grads, places[1:4], found, strict=True):
            whole[own] = part[0].transpose(0, 1)
    return grads


@cache
def _flash_on_cpu() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _flash_forward, "CPU")
    library.impl("_flash_attention_backward", _flash_backward, "CPU")
    return library


@contextmanager
def standing_in(gpu: torch.device | None = None) -> Iterator[None]:
    _flash_on_cpu()
    with (
        mock.patch.dict(all_devices(), cpu=StandIn(gpu or torch.device("cpu"))),
        mock.patch.object(flex, "compiled", lambda: flex._attend),
        mock.patch.object(flex_attention, "_validate_device", lambda *_: None),
        mock.patch.object(flex_attention, "_warn_once", lambda *_, **__: None),
    ):
        yield


_for_good = ExitStack()


def gpu_or_stand_in(name: str) -> CUDA:
    """For the rest of this process, "cpu" stands in for "cuda"."""
    if name == "cpu":
        _for_good.enter_context(standing_in())
    return all_devices()[name]
