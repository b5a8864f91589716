"""Runs a `torch.fft` function on a DTensor's shards."""

from collections.abc import Sequence
from datetime import timedelta
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from shoal.distributed import Group, Region, Sharded, Transform, subgroup, transformed, with_item
from shoal.errors import ShoalError

Sizes = tuple[int, ...] | None
_TIMEOUT = timedelta(minutes=10)


def _sharers(mesh: DeviceMesh, axes: Sequence[int]) -> Group:
    """Return the ranks that differ from this one only along the mesh's `axes`."""
    if not axes:
        return Group((dist.get_rank(),), 0)
    if len(axes) == 1:
        handle = mesh.get_group(axes[0])
    elif mesh.size() == dist.get_world_size():
        grid = np.moveaxis(mesh.mesh.numpy(), axes, range(-len(axes), 0))
        members = np.sort(grid.reshape(-1, np.prod(grid.shape[-len(axes) :]))).tolist()
        handle = subgroup(dist.group.WORLD, tuple(map(tuple, members)), "", _TIMEOUT)
    else:
        raise ShoalError(
            "shoal.fft takes a tensor that is sharded on several axes only on a mesh of all "
            "processes; reshard it to one axis."
        )
    return Group(tuple(dist.get_process_group_ranks(handle)), dist.get_rank(handle), handle)


def _region(
    shape: Sequence[int], mesh: DeviceMesh, placements: Sequence[Placement], rank: int
) -> Region:
    region, place = tuple(map(range, shape)), (mesh.mesh == rank).nonzero()[0].tolist()
    for placement, at, parts in zip(placements, place, mesh.shape, strict=True):
        if isinstance(placement, Shard):
            whole = region[placement.dim]
            each = -(-len(whole) // parts)
            region = with_item(region, placement.dim, whole[at * each : (at + 1) * each])
    return region


@lru_cache(256)
def _plan(
    name: Any, shape: torch.Size, dtype: torch.dtype, s: Sizes, dim: Sizes, norm: str | None
) -> tuple[torch.Size, tuple[Transform, ...]]:
    """Return the result's shape and the transforms, a real one last. Torch checks the arguments."""
    like = torch.empty(shape, dtype=dtype, device="meta")
    # torch 2.11's irfftn fails on some meta tensors, and differs from ifftn in one size.
    result = getattr(torch.fft, f"{name.replace('ir', 'i')}n")(like, s, dim, norm).shape
    dims = [d % len(shape) for d in dim or range(-len(s or shape), 0)]
    if name == "irfft" and (not s or s[-1] == -1):
        size = torch.fft.irfft(like.new_empty(shape[dims[-1]])).shape[0]
        result = torch.Size(with_item(result, dims[-1], size))
    sizes = [result[d] for d in dims]
    if name == "rfft":
        sizes[-1] = s[-1] if s and s[-1] != -1 else shape[dims[-1]]
    names = [*[name.replace("r", "")] * (len(dims) - 1), name]
    return result, tuple(Transform(*each, norm) for each in zip(names, dims, sizes, strict=True))


def transform(name: str, x: Tensor, s: Sizes, dim: Sizes, norm: str | None) -> Tensor:
    """Apply `torch.fft`'s function `name` + "n", with the result sharded as `x` is."""
    if not isinstance(x, DTensor) and (name != "irfft" or x.is_cpu):
        return getattr(torch.fft, f"{name}n")(x, s, dim, norm)
    shape, steps = _plan(name, x.shape, x.dtype, s, dim, norm)
    if not isinstance(x, DTensor):  # One at a time, so that the last sees what cuFFT is given.
        return reduce(lambda values, step: step(values), steps, x)
    mesh = x.device_mesh
    placements = [Shard(p.dim % x.dim()) if type(p) is Shard else Replicate() for p in x.placements]
    group = _sharers(mesh, [axis for axis, p in enumerate(placements) if p.is_shard()])
    before, after = (
        [_region(of, mesh, placements, r) for r in group.ranks] for of in (x.shape, shape)
    )
    sharded = Sharded(x.redistribute(mesh, placements).to_local(), tuple(x.shape), before, group)

    def turn(step: Transform) -> tuple[int, bool]:
        # A real transform is next to the real values. Otherwise, what needs no exchange is first.
        return {"rfft": -1, "irfft": 1}.get(step.name, 0), not sharded.is_whole_along(step.dim)

    local = transformed(sharded, sorted(steps, key=turn)).to(after, tuple(shape)).local
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local.contiguous(), mesh, placements, shape=shape, stride=stride)
