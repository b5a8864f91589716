"""Torch's views of a mesh. They use its groups, and so its timeout and its shared memory."""

from collections.abc import Sequence

import numpy as np
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shoal.devices import device_of
from shoal.distributed.layout import AXES
from shoal.distributed.mesh import Mesh, leave_at_exit, subgroup

# DTensor hands back any mesh that equals the one that it was given, so they are found by value.
_origins: dict[DeviceMesh, tuple[Mesh, int | None]] = {}


def device_mesh(mesh: Mesh, order: Sequence[str] = AXES, stage: int | None = None) -> DeviceMesh:
    """A dimension for each axis that splits something; or the same for one stage's ranks alone.

    Where two dimensions shard one of a tensor, the earlier in `order` cuts first.
    """
    axes = [a for a in order if mesh._layout.size(a) > 1 and (a != "pp" or stage is None)]
    if not dist.is_initialized():  # Even one process needs a group, for DTensor's sake.
        backend = device_of(mesh.device).backend
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        leave_at_exit()
    if (key := (*axes, stage)) not in mesh._grids:
        mesh._grids[key] = joined_mesh(mesh, [(axis,) for axis in axes or ["dp"]], stage)
    _origins[mesh._grids[key]] = mesh, stage
    return mesh._grids[key]


def joined_mesh(mesh: Mesh, dims: Sequence[Sequence[str]], stage: int | None = None) -> DeviceMesh:
    """Each dimension joins some axes. Along the rest it has this rank's place, or `stage`."""
    own, kind = mesh._places(mesh.rank), mesh.device.type
    places, axes = own | ({} if stage is None else {"pp": stage}), [a for dim in dims for a in dim]
    ranks = np.arange(mesh.size).reshape([mesh._layout.size(axis) for axis in AXES])
    ranks = np.moveaxis(ranks, [AXES.index(axis) for axis in axes], range(-len(axes), 0))
    ranks = ranks[tuple(places[axis] for axis in AXES if axis not in axes)]
    grid = ranks.reshape([mesh._layout.size(*dim) for dim in dims]).tolist()
    names, singles = tuple(map("_".join, dims)), tuple((rank,) for rank in range(mesh.size))
    groups = [
        mesh.group(*dim)._handle or subgroup(dist.group.WORLD, singles, "", mesh._timeout)
        for dim in dims
    ]
    if places != own:  # `from_group` is for members, and this private argument is all that it adds.
        return DeviceMesh(kind, grid, mesh_dim_names=names, _init_backend=False)
    return DeviceMesh.from_group(groups, kind, grid, mesh_dim_names=names)


def origin_of(grid: DeviceMesh) -> tuple[Mesh, int | None] | None:
    """The mesh and the stage that `device_mesh` made it from, if it did."""
    return _origins.get(grid)
