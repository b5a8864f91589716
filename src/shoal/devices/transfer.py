"""A copy between the device and the host, under way beside the arithmetic."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from shoal.devices.registry import device_of


class Transfer:
    """An asynchronous copy, which keeps both ends alive until the device waits for it."""

    def __init__(self, target: Tensor, source: Tensor, device: torch.device) -> None:
        wait = device_of(device).start_copy(target, source)
        self._target, self._finish = target, weakref.finalize(self, _finish, wait, target, source)
        self._finish.atexit = False

    @classmethod
    def to_host(cls, tensor: Tensor, room: Tensor | None = None) -> "Transfer":
        room = device_of(tensor.device).on_host(tensor) if room is None else room
        return cls(room, tensor.detach(), tensor.device)

    @classmethod
    def to_device(cls, tensor: Tensor, device: torch.device) -> "Transfer":
        return cls(torch.empty_like(tensor, device=device), tensor, device)

    def result(self) -> Tensor:
        """Return the copy, for the device's later work.

        The host may read it after `finish_copies`.
        """
        self._finish()
        return self._target


def _finish(wait: Callable[[], None], *_: Tensor) -> None:
    wait()
