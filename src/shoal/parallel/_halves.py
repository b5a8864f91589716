"""Weights in half precision, whose masters in fp32 remain the model's parameters.

Norms and embeddings give half precision too, so the stream between the layers stays in it.
"""

from collections.abc import Collection
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal.devices import without_autocast
from shoal.distributed import linked
from shoal.parallel._dtensors import local
from shoal.parallel._placement import Placement
from shoal.parallel._units import IN_HALF
from shoal.parallel._wrapping import Call, swap_parameters, wrap_forward

_ATTRIBUTE = "_shoal_halves"
_NORMS = {nn.LayerNorm: "layer_norm", nn.RMSNorm: "rms_norm", nn.GroupNorm: "group_norm"}


class HalfWeights:
    """`denied` names the operators that stay in fp32."""

    def __init__(self, dtype: torch.dtype, denied: Collection[str] = ()) -> None:
        self.dtype = dtype
        self._norms = tuple(kind for kind, name in _NORMS.items() if name not in denied)

    def __repr__(self) -> str:
        return f"{self.dtype} weights"

    def install(self, model: nn.Module, where: dict[Tensor, Placement]) -> None:
        for layer in model.modules():
            if isinstance(layer, nn.Embedding):  # So that its rows' gradients add up in fp32.
                wrap_forward(layer, self._rounded)
            elif isinstance(layer, (IN_HALF, *self._norms)):
                # FSDP2 rounds its shards itself, as it gathers them.
                copies: dict[str, Tensor | None] = {
                    name: None
                    for name, p in layer.named_parameters(recurse=False)
                    if p.dtype == torch.float32 and where[p].here and "fsdp" not in where[p].dims
                }
                setattr(layer, _ATTRIBUTE, (self.dtype, copies))
                wrap_forward(layer, partial(self._run, layer))

    def _rounded(self, forward: Call, /, *args: Any, **kwargs: Any) -> Tensor:
        out = forward(*args, **kwargs)
        return out.to(self.dtype) if torch.is_autocast_enabled(out.device.type) else out

    def _run(self, layer: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Outside autocast the masters serve."""
        if not args or not torch.is_autocast_enabled(args[0].device.type):
            return forward(*args, **kwargs)
        halves = {
            name: self._half_of(master, getattr(layer, _ATTRIBUTE)[1].get(name))
            for name, master in layer._parameters.items()
            if master is not None and master.dtype == torch.float32
        }
        x, is_norm = args[0], isinstance(layer, self._norms)
        setting = without_autocast(x.device) if is_norm else nullcontext()
        with swap_parameters(layer, **halves), setting:
            return forward(x.to(self.dtype) if is_norm else x, *args[1:], **kwargs)

    def _half_of(self, master: Tensor, copy: Tensor | None) -> Tensor:
        if copy is None:
            return master.to(self.dtype)
        return linked(master, lambda _: copy, lambda grad: grad.float())


def renew_halves(model: nn.Module) -> None:
    """Round the masters, once for all the passes until they change and this is called again."""
    for layer in model.modules():
        dtype, copies = vars(layer).get(_ATTRIBUTE, (None, {}))
        for name in copies:
            copies[name] = local(getattr(layer, name)).detach().to(dtype)
