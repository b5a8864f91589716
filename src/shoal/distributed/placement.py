"""Where a tensor lives on the mesh. Reduction, clipping and checkpoints read only this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from shoal.distributed import transport
from shoal.distributed.group import everyone
from shoal.distributed.layout import AXES, DENSE_AXES, EXPERT_AXES, TOKEN_AXES
from shoal.distributed.mesh import Mesh
from shoal.distributed.regions import chunk, joined


@dataclass(frozen=True)
class Placement:
    """A tensor of `shape`, cut along `dims[axis]` for each axis in turn, and copied over the rest.

    With a `stage`, only that place along `pp` holds it, and with an `owner`, only that rank. With
    no mesh, the model was never distributed, and every process holds all of it.
    """

    shape: Sequence[int]
    mesh: Mesh | None = None
    dims: Mapping[str, int] = field(default_factory=dict)
    stage: int | None = None
    owner: int | None = None

    @property
    def here(self) -> bool:
        if self.mesh is None:
            return True
        own_stage = self.stage in (None, self.mesh.group("pp").rank)
        return own_stage and self.owner in (None, self.mesh.rank)

    @property
    def is_split(self) -> bool:
        return bool(self.dims) or self.stage is not None

    def without(self, *axes: str) -> "Placement":
        return replace(self, dims={axis: d for axis, d in self.dims.items() if axis not in axes})

    def index(self, rank: int | None = None) -> tuple[slice, ...]:
        """Return this process's part of the whole if it is `here`, or that of another `rank`."""
        index = [slice(0, size) for size in self.shape]
        for axis, dim in self.dims.items():
            assert self.mesh is not None
            start, stop = index[dim].start, index[dim].stop
            place = None if rank is None else self.mesh._places(rank)[axis]
            part = chunk(stop - start, self.mesh.group(axis), place)
            index[dim] = slice(start + part.start, start + part.stop)
        return tuple(index)

    def local_shape(self) -> list[int]:
        return [part.stop - part.start for part in self.index()]

    def replica_axes(self) -> tuple[str, ...]:
        if self.owner is not None:
            return ()
        split = {*self.dims} if self.stage is None else {*self.dims, "pp"}
        return tuple(axis for axis in AXES if axis not in split)

    def gradient_axes(self) -> tuple[str, ...]:
        """Return the axes whose ranks each have a share of this part's gradient."""
        return tuple(axis for axis in self.replica_axes() if axis in (*TOKEN_AXES, "pp"))

    def fsdp_axes(self) -> tuple[str, ...]:
        """Return the axes over which FSDP2 shards it. For experts, `ep` cuts another dimension."""
        if "fsdp" not in self.dims:
            return ()
        return EXPERT_AXES if self.dims.get("ep") not in (None, self.dims["fsdp"]) else DENSE_AXES

    def replica(self) -> tuple[int, int]:
        """Return this process's place among those that hold the same part, and their number."""
        if self.mesh is None:
            return everyone().rank, everyone().size
        place, count = 0, 1
        for group in map(self.mesh.group, self.replica_axes()):
            place, count = place * group.size + group.rank, count * group.size
        return place, count

    def is_first_replica(self) -> bool:
        return self.here and self.replica()[0] == 0

    def gathered(self, part: Tensor) -> Tensor:
        """Return a new tensor that joins all ranks' parts. It has no gradient."""
        mesh, tensor, rest = self.mesh, part.detach(), self
        if mesh is None or not self.is_split:
            return tensor.clone()
        if not self.here:
            tensor = tensor.new_empty(self.shape)
        for axis, dim in reversed(list(self.dims.items() if self.here else ())):
            rest = rest.without(axis)
            tensor = joined(tensor, dim, rest.local_shape()[dim], mesh.group(axis))
        if self.stage is not None:
            tensor = transport.dense(tensor).clone(memory_format=torch.contiguous_format)
            transport.broadcast(tensor, self.stage, mesh.group("pp"))
        return tensor
