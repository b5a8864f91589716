"""Collectives that return before they are done, and that torch.compile keeps in its graph."""

from collections.abc import Sequence

from torch import Tensor

from shoal.compat import functional_collectives
from shoal.distributed.group import Group
from shoal.distributed.watchdog import waited


def _name(group: Group) -> str:
    assert group._handle is not None
    return group._handle.group_name


def wait(tensor: Tensor) -> Tensor:
    """Wait for the collective that fills `tensor`, if any. On a GPU, only the GPU waits."""
    return waited(functional_collectives().wait_tensor, tensor)


def start_all_to_all(
    x: Tensor, send: Sequence[int], receive: Sequence[int], group: Group
) -> Tensor:
    return waited(
        functional_collectives().all_to_all_single, x, list(receive), list(send), _name(group)
    )


def all_gather(x: Tensor, group: Group) -> Tensor:
    return wait(functional_collectives().all_gather_into_tensor(x[None], group.size, _name(group)))


def all_reduce(x: Tensor, op: str, group: Group) -> Tensor:
    return wait(functional_collectives().all_reduce(x, "sum" if op == "mean" else op, _name(group)))
