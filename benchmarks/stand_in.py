"""CUDA's code path on the CPU, for a trace or a rehearsal."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor

from shoal.devices._kinds import CPU, CUDA
from shoal.devices._registry import all_devices


class StandIn(CUDA):
    """Makes every choice that an H100 does, and asks nothing of a driver."""

    name, backend = "cpu", "gloo"
    why_unusable, precisions, memory = CPU.why_unusable, CPU.precisions, CPU.memory

    def __init__(self, card: torch.device) -> None:
        self._card = card

    def bind(self, local_rank: int) -> torch.device:
        return self._card

    def upload(self, tensor: Tensor, card: torch.device) -> Tensor:
        return tensor.to(card, non_blocking=True)

    def shared_memory(self) -> int:
        return 227 << 10


@contextmanager
def standing_in(card: torch.device | None = None) -> Iterator[None]:
    with mock.patch.dict(all_devices(), cpu=StandIn(card or torch.device("cpu"))):
        yield


def card_or_stand_in(name: str) -> CUDA:
    """For the rest of this process, "cpu" stands in for "cuda"."""
    if name == "cpu":
        all_devices()[name] = StandIn(torch.device(name))
    return all_devices()[name]
