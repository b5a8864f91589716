"""Collectives that return before they are done, and that torch.compile keeps in its graph.

Torch's wrappers of these private operators return a tensor subclass, which kernels cannot take.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from shoal.distributed.group import Group
from shoal.distributed.watchdog import waited

_operators = torch.ops._c10d_functional


def _name(group: Group) -> str:
    assert group._handle is not None
    return group._handle.group_name


def wait(tensor: Tensor) -> Tensor:
    """For the collective that fills `tensor`, if there is one. On a card, only the card waits."""
    return waited(_operators.wait_tensor, tensor)


def start_all_to_all(
    x: Tensor, send: Sequence[int], receive: Sequence[int], group: Group
) -> Tensor:
    return waited(_operators.all_to_all_single, x, list(receive), list(send), _name(group))


def all_gather(x: Tensor, group: Group) -> Tensor:
    return wait(_operators.all_gather_into_tensor(x[None], group.size, _name(group)))


def all_reduce(x: Tensor, op: str, group: Group) -> Tensor:
    return wait(_operators.all_reduce(x, "sum" if op == "mean" else op, _name(group)))
