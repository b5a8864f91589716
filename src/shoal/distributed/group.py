"""A set of processes that run collectives together."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Group:
    """The processes along some axes of a mesh. `Mesh.group` makes one."""

    ranks: tuple[int, ...]
    """The members' global ranks."""
    rank: int
    """This process's place among them."""
    _handle: dist.ProcessGroup | None = field(default=None, repr=False)

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def _device(self) -> torch.device:
        """Where Shoal's own small messages live: on the CPU wherever the backend allows."""
        if self._handle is None or "gloo" in dist.get_backend(self._handle):
            return torch.device("cpu")
        kind = torch.accelerator.current_accelerator()
        assert kind is not None
        return torch.device(kind.type, torch.accelerator.current_device_index())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self


def everyone() -> Group:
    """Return all processes, which is this one alone if no process group has been started."""
    if not dist.is_initialized():
        return Group((0,), 0)
    return Group(tuple(range(dist.get_world_size())), dist.get_rank(), dist.group.WORLD)
