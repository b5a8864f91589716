"""The interface between Shoal and a kind of device."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from shoal.devices.matmuls import looped_matmul


class Device:
    """All that differs between kinds of device. The defaults are plain torch.

    To add a kind, subclass this and name the class in the entry-point group `shoal.devices`.
    """

    name: ClassVar[str]
    """What --device and torch call it."""
    backend: ClassVar[str]
    """For `torch.distributed`; best with gloo beside it, as in "cpu:gloo,cuda:nccl"."""
    allowed_ops: ClassVar[frozenset[str]] = frozenset()
    """Operators that run in half precision, besides those that its autocast lowers."""
    denied_ops: ClassVar[frozenset[str]] = frozenset()
    """Operators that run in fp32 under mixed precision."""
    fused_attention: ClassVar[bool] = False
    """Whether attention with dropout takes torch's fused kernel, whose draws follow the layout."""
    _back_end: ClassVar[str] = "numba"  # Which takes only tensors on the host.

    def why_unusable(self, processes: int) -> str | None:
        """Return what keeps `processes` processes on this machine from using it, and the cure."""
        if processes > (devices := self._module().device_count()):
            return (
                f"{processes} process(es) need a device each and this machine has {devices}; use a "
                "smaller layout, or --device cpu."
            )
        return None

    def bind(self, local_rank: int) -> torch.device:
        """Give this process its device."""
        self._module().set_device(local_rank)
        return torch.device(self.name, local_rank)

    def upload(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Copy a tensor from the host to the device, if possible without waiting for it."""
        return tensor.to(device)

    def on_host(self, like: Tensor) -> Tensor:
        """Return room for such a tensor in host memory, of the kind that the device
        copies fastest.
        """
        return torch.empty_like(like, device="cpu")

    def start_copy(self, target: Tensor, source: Tensor) -> Callable[[], None]:
        """Copy to or from the device, after the work and the copies that it has been given so far.

        Work that is given after a call of what comes back sees the copy done. Until that call, both
        tensors must stay alive and unchanged.
        """
        target.copy_(source)
        return lambda: None

    def finish_copies(self) -> None:
        """Wait until the host may read what has been copied to it."""

    def precisions(self) -> tuple[str, ...]:
        """Return which of fp32, bf16, fp16 and fp64 it computes in."""
        return ("fp32",)

    def loss_scaler(self, scale: float) -> torch.amp.GradScaler:
        """Return what scales the loss and notices an overflow on this process, in fp16."""
        return torch.amp.GradScaler(self.name, init_scale=scale)

    def adamw(self, groups: Iterable[dict[str, Any]], **settings: Any) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, **settings)

    def clear_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad(set_to_none=True)

    def grouped_matmul(self, rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        """Map the first counts[0] of rows (N, in) by weight[0] (out, in), and so on."""
        return looped_matmul(rows, weight, counts)

    def memory(self) -> tuple[int, int]:
        """Return the most bytes that this process has used, and how many its device has."""
        return self._module().max_memory_allocated(), self._module().mem_get_info()[1]

    def _has_fast_bf16(self) -> bool:
        """Say whether bf16 is its default precision."""
        return "bf16" in self.precisions()

    def _total_memory(self) -> int:
        """Return its bytes, without opening it as `memory` would; or 0 if they are not known."""
        properties = getattr(getattr(torch, self.name, None), "get_device_properties", None)
        return properties(0).total_memory if properties else 0

    def _module(self) -> Any:
        return torch.get_device_module(self.name)
