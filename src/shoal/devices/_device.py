"""The interface between Shoal and a kind of device, and the kinds that are built in."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.errors import ShoalError, _one_of, _suggest
from shoal.kernels._experts import looped_product


class Device:
    """A kind of device. The defaults are plain torch, and hold for any device."""

    name: ClassVar[str]
    backend: ClassVar[str]
    fused_optimizer: ClassVar[bool] = False

    def why_unusable(self, processes: int) -> str | None:
        """What keeps `processes` processes on this machine from using it, and the cure."""
        return None

    def bind(self, local_rank: int) -> torch.device:
        """Give this process its card."""
        return torch.device(self.name)

    def precisions(self) -> tuple[str, ...]:
        return ("fp32", "bf16", "fp64")

    def check_precision(self, precision: str) -> None:
        if precision not in self.precisions():
            raise ShoalError(
                f"--precision {precision} is not available on this {self.name} device; "
                f"use {_one_of(self.precisions())}."
            )

    def autocast(self, precision: str) -> AbstractContextManager[Any]:
        return torch.autocast(self.name, torch.bfloat16) if precision == "bf16" else nullcontext()

    def grouped_product(self, rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        """As `looped_product`."""
        return looped_product(rows, weight, counts)


class CPU(Device):
    name = "cpu"
    backend = "gloo"
    fused_optimizer = True


class CUDA(Device):
    name = "cuda"
    backend = "cpu:gloo,cuda:nccl"
    fused_optimizer = True

    def why_unusable(self, processes: int) -> str | None:
        if not torch.cuda.is_available():
            return "torch finds no CUDA device; install a CUDA build of torch, or use --device cpu."
        if processes > (cards := torch.cuda.device_count()):
            return (
                f"{processes} processes need a GPU each and this machine has {cards}; "
                "use a smaller layout, or --device cpu."
            )
        return None

    def bind(self, local_rank: int) -> torch.device:
        torch.cuda.set_device(local_rank)
        return torch.device("cuda", local_rank)

    def precisions(self) -> tuple[str, ...]:
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return super().precisions() if native else ("fp32", "fp64")

    def grouped_product(self, rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        kind = rows.device.type
        casts = torch.is_autocast_enabled(kind) and rows.dtype != torch.float64
        dtype = torch.get_autocast_dtype(kind) if casts else rows.dtype
        # The grouped kernel takes bf16 whose rows are a multiple of 16 bytes long.
        if dtype != torch.bfloat16 or len(rows) == 0 or any(n % 8 for n in weight.shape[1:]):
            return looped_product(rows, weight, counts)
        ends = counts.cumsum(0, dtype=torch.int32)
        return F.grouped_mm(rows.to(dtype), weight.to(dtype).mT, offs=ends)


# In the order that "auto" prefers.
_DEVICES: dict[str, Device] = {device.name: device for device in (CUDA(), CPU())}


def select_device(name: str, processes: int = 1) -> Device:
    """The device called `name`, or the best one here for "auto", checked for `processes`."""
    if name == "auto":
        name = next(kind for kind, device in _DEVICES.items() if not device.why_unusable(1))
    if name not in _DEVICES:
        raise ShoalError(f"--device {name} is unknown; {_suggest(name, ['auto', *_DEVICES])}")
    if reason := _DEVICES[name].why_unusable(processes):
        raise ShoalError(f"--device {name} cannot be used: {reason}")
    return _DEVICES[name]


def device_of(device: torch.device) -> Device:
    """The kind of a torch device; one that Shoal does not know gets the plain defaults."""
    return _DEVICES.get(device.type) or Device()
