"""The precision policy: in which dtype each weight is gathered and multiplied.

Whatever it says, parameters that learn are stored in fp32 or wider, and so are their gradients.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal.compat import parameter_slots, swap_parameters
from shoal.devices import Device, mixed_precision, without_autocast
from shoal.distributed import local
from shoal.errors import ShoalError
from shoal.ops import rounded
from shoal.parallel.protocols import RunsInHalf
from shoal.subclass import extend

_COPIES, _IN_FP32 = "_shoal_copies", "_shoal_in_fp32"
_MATMULS = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d | RunsInHalf
_NORMS = {nn.LayerNorm: "layer_norm", nn.RMSNorm: "rms_norm", nn.GroupNorm: "group_norm"}


@dataclass(frozen=True)
class Precision:
    half: torch.dtype | None = None
    """That of the matmuls, under `autocast`. Without one, all runs in the parameters' dtype."""
    gathers_half: bool = False
    """Whether FSDP2 rounds the matmuls' weights before it gathers them."""
    half_weights: bool = False
    """Whether passes run on copies that are rounded once a step, with the stream in `half` too."""
    allowed: tuple[str, ...] = ()
    """Further operators to run in `half`."""
    denied: tuple[str, ...] = ()
    """Operators to keep in fp32."""

    def __post_init__(self) -> None:
        if self.half not in (None, torch.bfloat16, torch.float16):
            raise ShoalError(f"gather_dtype={self.half} is not a half precision; leave it out.")

    def autocast(self, device: Device, caches: bool = True) -> AbstractContextManager[None]:
        return mixed_precision(device, self.half, self.allowed, self.denied, caches)

    def gather_dtype(self, layer: nn.Module) -> torch.dtype | None:
        """Return that of a layer's fp32 parameters, or None if they are gathered as they are."""
        return self.half if self.gathers_half and _multiplies_in_half(layer) else None

    def install(self, model: nn.Module, unsharded: set[Tensor]) -> None:
        """Give copies to the `unsharded` parameters. FSDP2 rounds the others as it gathers them."""
        norms = tuple(kind for kind, name in _NORMS.items() if name not in self.denied)
        for layer in model.modules() if self.half and self.half_weights else ():
            if isinstance(layer, nn.Embedding):  # So that its rows' gradients add up in fp32.
                layer.register_forward_hook(self._into_half)
            elif _multiplies_in_half(layer) or isinstance(layer, norms):
                own = layer.named_parameters(recurse=False)
                names = [name for name, p in own if p.dtype == torch.float32 and p in unsharded]
                setattr(layer, _COPIES, (self.half, dict.fromkeys(names), isinstance(layer, norms)))
                extend(layer, _OnHalfCopies)

    def _into_half(self, _: nn.Module, __: Any, out: Tensor) -> Tensor:
        return out.to(self.half) if torch.is_autocast_enabled(out.device.type) else out


class _OnHalfCopies(nn.Module):
    """Under autocast, runs a layer on half-precision copies of its fp32 master weights."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not args or not torch.is_autocast_enabled(args[0].device.type):
            return super().forward(*args, **kwargs)
        (half, copies, is_norm), weights = getattr(self, _COPIES), {}
        for name in parameter_slots(self):
            if (master := getattr(self, name)) is not None and master.dtype == torch.float32:
                copy = master.detach().to(half) if copies.get(name) is None else copies[name]
                weights[name] = rounded(master, copy, accumulates=name in copies)
        forward = partial(_without_autocast, super().forward, half) if is_norm else super().forward
        with swap_parameters(self, **weights):
            return forward(*args, **kwargs)


def _without_autocast(forward: Any, half: torch.dtype, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    with without_autocast(x.device):
        return forward(x.to(half), *args, **kwargs)


def _multiplies_in_half(layer: nn.Module) -> bool:
    return isinstance(layer, _MATMULS) and _IN_FP32 not in vars(layer)


def keep_in_fp32(module: nn.Module) -> None:
    """Have no policy round the parameters in it, as its own code may want them whole."""
    for layer in module.modules():
        vars(layer)[_IN_FP32] = True


def round_weights(model: nn.Module) -> None:
    """Round the masters, once for all the passes until they change and this is called again."""
    for layer in model.modules():
        dtype, copies, _ = vars(layer).get(_COPIES, (None, {}, False))
        for name, copy in copies.items():
            master = local(getattr(layer, name)).detach()
            copies[name] = master.to(dtype) if copy is None else copy.copy_(master)
