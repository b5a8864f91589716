"""Tensors between pipeline stages, each after a header, so that any shape and dtype may come."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.distributed import Group, transport, waited

_DTYPES = sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)}, key=str)
_HEADER = 32


def _header(tensor: Tensor, group: Group) -> Tensor:
    fields = [_DTYPES.index(tensor.dtype), tensor.requires_grad, tensor.dim(), *tensor.shape]
    return torch.tensor(fields + [0] * (_HEADER - len(fields)), device=group._device)


class Link:
    """One direction between neighbours. On a shared queue, two sends would wait for each other."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self._group, self._device = group, device
        self._sending: list[tuple[Any, Tensor]] = []

    def send(self, tensor: Tensor, stage: int) -> None:
        """It returns at once."""
        self._sending = [each for each in self._sending if not each[0].is_completed()]
        for message in (_header(tensor, self._group), transport.as_bytes(transport.dense(tensor))):
            if message.numel():
                work = waited(dist.isend, message, self._group.ranks[stage], self._group._handle)
                self._sending.append((work, message))

    def receive(self, stage: int) -> Tensor:
        source, handle = self._group.ranks[stage], self._group._handle
        header = torch.empty(_HEADER, dtype=torch.int64, device=self._group._device)
        waited(dist.recv, header, source, handle)
        dtype, tracked, dims, *shape = header.tolist()
        tensor = torch.empty(shape[:dims], dtype=_DTYPES[dtype], device=self._device)
        if tensor.numel():
            waited(dist.recv, transport.as_bytes(tensor), source, handle)
        return tensor.requires_grad_(bool(tracked))

    def finish(self) -> None:
        for work, _ in self._sending:
            waited(work.wait)
        self._sending = []
