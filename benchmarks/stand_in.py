"""CUDA's code path on the CPU, for a rehearsal."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch

from shoal.devices import CUDA, all_devices
from shoal.planning._stand_ins import StandIn


@contextmanager
def standing_in(card: torch.device | None = None) -> Iterator[None]:
    with mock.patch.dict(all_devices(), cpu=StandIn(card or torch.device("cpu"))):
        yield


def card_or_stand_in(name: str) -> CUDA:
    """For the rest of this process, "cpu" stands in for "cuda"."""
    if name == "cpu":
        all_devices()[name] = StandIn(torch.device(name))
    return all_devices()[name]
