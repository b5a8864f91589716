"""Torch's views of a mesh. They use its groups, and so its timeout and its shared memory."""

from collections.abc import Sequence

import numpy as np
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shoal.compat import mesh_of_others
from shoal.devices import device_of
from shoal.distributed.layout import AXES
from shoal.distributed.mesh import Mesh, leave_at_exit, subgroup

# DTensor hands back any mesh that equals the one that it was given, so they are found by value.
_origins: dict[DeviceMesh, tuple[Mesh, int | None]] = {}


def device_mesh(mesh: Mesh, order: Sequence[str] = AXES, stage: int | None = None) -> DeviceMesh:
    """Return a DeviceMesh of the axes above 1, for all ranks or for one stage's.

    Where two dimensions shard one of a tensor, the earlier in `order` cuts first.
    """
    axes = [a for a in order if mesh._layout.size(a) > 1 and (a != "pp" or stage is None)]
    if not dist.is_initialized():  # Even one process needs a group, for DTensor's sake.
        backend = device_of(mesh.device).backend
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        leave_at_exit()
    if (key := (*axes, stage)) not in mesh._grids:
        mesh._grids[key] = _joined_mesh(mesh, [(axis,) for axis in axes or ["dp"]], stage)
    _origins[mesh._grids[key]] = mesh, stage
    return mesh._grids[key]


def fsdp_mesh(
    mesh: Mesh, sharding: tuple[str, ...], splitting: Sequence[str], stage: int | None
) -> DeviceMesh:
    """Return the mesh of a parameter that FSDP2 shards over the joined axes `sharding`.

    Its dimensions are `dp`, if there are replicas, then those axes, then each of `splitting`.
    """
    first = [("dp",), sharding] if mesh._layout.dp > 1 else [sharding]
    dims = [*first, *((axis,) for axis in splitting)]
    if (key := (*dims, stage)) not in mesh._grids:
        if stage in (None, mesh.group("pp").rank):
            # FSDP2 joins its mesh to a parameter's own only if both are slices of one.
            rest = [(a,) for a in ("ep", "tp") if a not in sharding and mesh._layout.size(a) > 1]
            root = _joined_mesh(mesh, [*first, *rest], stage)
            mesh._grids[key] = root[tuple(_name_of(dim, stage) for dim in dims)]
        else:
            mesh._grids[key] = _joined_mesh(mesh, dims, stage)
    _origins[mesh._grids[key]] = mesh, stage
    return mesh._grids[key]


def _name_of(dim: Sequence[str], stage: int | None) -> str:
    """Name a dimension. FSDP2's says its stage, or the mesh would equal that of shared weights."""
    return "_".join([*dim, f"stage{stage}"] if len(dim) > 1 and stage is not None else dim)


def axes_of(name: str) -> list[str]:
    """Return the axes that a dimension of one of these meshes joins."""
    return [axis for axis in name.split("_") if axis in AXES]


def _joined_mesh(mesh: Mesh, dims: Sequence[Sequence[str]], stage: int | None) -> DeviceMesh:
    """Return a mesh whose dimensions each join some axes, at this rank's place or at `stage`."""
    own, kind = mesh._places(mesh.rank), mesh.device.type
    places, axes = own | ({} if stage is None else {"pp": stage}), [a for dim in dims for a in dim]
    ranks = np.arange(mesh.size).reshape([mesh._layout.size(axis) for axis in AXES])
    ranks = np.moveaxis(ranks, [AXES.index(axis) for axis in axes], range(-len(axes), 0))
    ranks = ranks[tuple(places[axis] for axis in AXES if axis not in axes)]
    grid = ranks.reshape([mesh._layout.size(*dim) for dim in dims]).tolist()
    names = tuple(_name_of(dim, stage) for dim in dims)
    singles = tuple((rank,) for rank in range(mesh.size))
    groups = [
        mesh.group(*dim)._handle or subgroup(dist.group.WORLD, singles, "", mesh._timeout)
        for dim in dims
    ]
    if places != own:
        return mesh_of_others(kind, grid, names)
    return DeviceMesh.from_group(groups, kind, grid, mesh_dim_names=names)


def origin_of(grid: DeviceMesh) -> tuple[Mesh, int | None] | None:
    """Return the mesh and the stage that `device_mesh` made it from, if it did."""
    return _origins.get(grid)
