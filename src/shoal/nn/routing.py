"""Notes which experts each token chose as it was generated, and makes training choose the same.

Rounding differs between a step on one token and a pass over a whole answer. Where two experts
score almost alike, the two would then run different networks. A router is known by what it does:
it takes the top few of a score for each expert. The weights still come from the scores at hand.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shoal.nn.packed_batch import PackedBatch
from shoal.subclass import extend


class Routing:
    """Each block's choices, by its number. They are noted, unless they are given.

    Given ones are (..., positions, top_k) for the samples that `packed` was made of.
    """

    def __init__(
        self, choices: Mapping[int, Tensor] | None = None, packed: PackedBatch | None = None
    ) -> None:
        self.choices, self._packed = dict(choices or {}), packed

    def top_k(self, block: int, scores: Tensor, found: Any) -> Any:
        """Return what `topk` has `found` in scores (..., experts), or what it found before."""
        if self._packed is None:
            self.choices[block] = found.indices.flatten(0, -2)
            return found
        if (given := self.choices.get(block)) is None or not given.numel():
            return found
        if given.shape[-1] != found.indices.shape[-1]:  # It ranks a group of experts.
            return found
        given = given.flatten(0, -3)[:, : self._packed.slots.shape[1]].long()
        if given.shape != found.indices.shape:
            given = self._packed.pack(given).view(found.indices.shape)
        return torch.return_types.topk((scores.gather(-1, given), given))


class _InRouter(TorchFunctionMode):
    def __init__(self, routing: Routing, block: int, experts: int) -> None:
        super().__init__()
        self._routing, self._block, self._experts = routing, block, experts

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        out = func(*args, **kwargs or {})
        if func not in (torch.topk, Tensor.topk) or not args:
            return out
        scores, picked = args[0], out.indices
        if scores.shape[-1] != self._experts or picked.shape[:-1] != scores.shape[:-1]:
            return out
        return self._routing.top_k(self._block, scores, out)


class _RoutedBlock(nn.Module):
    """Takes `routing` as an argument, so that a recomputed block gets its own micro-batch's."""

    def forward(self, *args: Any, routing: Routing | None = None, **kwargs: Any) -> Any:
        number, layer, experts = vars(self)["_routed"]
        if routing is None or layer is None:
            return super().forward(*args, **kwargs)
        vars(layer)["_router_mode"] = _InRouter(routing, number, experts)
        try:
            return super().forward(*args, **kwargs)
        finally:
            del vars(layer)["_router_mode"]


class _RoutingLayer(nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (mode := vars(self).get("_router_mode")) is None:
            return super().forward(*args, **kwargs)
        with mode:
            return super().forward(*args, **kwargs)


def replay_routing(
    blocks: Iterable[nn.Module], router_of: Callable[[nn.Module], tuple[nn.Module, int] | None]
) -> None:
    """Let each block take the argument `routing`.

    `router_of` gives the layer in a block within which its experts are chosen, and their number.
    """
    for number, block in enumerate(blocks):
        layer, experts = router_of(block) or (None, 0)
        vars(block)["_routed"] = number, layer, experts
        if layer is not None:
            extend(layer, _RoutingLayer)
        extend(block, _RoutedBlock)
