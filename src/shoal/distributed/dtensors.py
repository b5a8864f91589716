"""Single tensors on a mesh, as torch's DTensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from shoal.compat.dtensor import settled
from shoal.distributed.collectives import broadcast
from shoal.distributed.device_meshes import device_mesh
from shoal.distributed.layout import check_axis
from shoal.distributed.mesh import Mesh
from shoal.errors import ShoalError


def _in_order(grid: DeviceMesh, dims: int, by_axis: Mapping[str, Placement]) -> list[Placement]:
    for axis, placement in by_axis.items():
        check_axis(axis, "the placement")
        if not isinstance(placement, Placement):
            raise ShoalError(
                f"{axis}={placement!r} is not a placement; use Shard(dim) or Replicate()."
            )
        if isinstance(placement, Shard) and not -dims <= placement.dim < dims:
            raise ShoalError(f"{axis}={placement!r} does not fit a tensor of {dims} dimension(s).")
    ordered = [by_axis.get(axis, Replicate()) for axis in grid.mesh_dim_names or ()]
    return [Shard(each.dim % dims) if isinstance(each, Shard) else each for each in ordered]


def _arranged(tensor: DTensor, placements: list[Placement]) -> DTensor:
    """Redistribute a DTensor, also into partial sums, which torch does not."""
    grid = tensor.device_mesh
    new = [
        p.is_partial() and p != was for p, was in zip(placements, tensor.placements, strict=True)
    ]
    result = tensor.redistribute(
        grid, [Replicate() if n else p for n, p in zip(new, placements, strict=True)]
    )
    if not any(new):
        return result
    if any(isinstance(p, Partial) and p.reduce_op != "sum" for p in placements):
        raise ShoalError("a tensor can be made partial only as a sum; use Partial().")
    first = all(grid.get_local_rank(dim) == 0 for dim, is_new in enumerate(new) if is_new)
    # The first rank holds the value and the others zero, and each gets the whole gradient.
    local = result.to_local(grad_placements=settled(placements))
    local = local if first else local - local.detach()
    return DTensor.from_local(local, grid, placements, shape=result.shape, stride=result.stride())


def _spread(whole: Tensor, grid: DeviceMesh, by_axis: Mapping[str, Placement]) -> DTensor:
    copies = DTensor.from_local(whole.resolve_conj().contiguous(), grid, [Replicate()] * grid.ndim)
    return _arranged(copies, _in_order(grid, whole.dim(), by_axis))


def _leaf(tensor: Any, requires_grad: bool) -> DTensor:
    """Return a leaf whose gradient is placed as it is, and not as the last operator left it."""
    tensor, own = tensor.detach(), settled(tensor.placements)

    def placed(grad: DTensor) -> Tensor:
        # Autograd would copy a strided one itself, which under torch 2.11 joins uneven shards.
        return grad.redistribute(placements=own).clone(memory_format=torch.contiguous_format)

    if tensor.is_floating_point() or tensor.is_complex():
        tensor.requires_grad_().register_hook(placed)
    return tensor.requires_grad_(requires_grad)


def shard(tensor: Tensor, mesh: Mesh, **placements: Placement) -> DTensor:
    """Return rank 0's `tensor` as a DTensor, such as with `tp=Shard(1)`; other axes replicate it.

    A leaf gives a new leaf, whose gradient is placed as it is. Any other tensor keeps its history.
    """
    if isinstance(tensor, DTensor):
        raise ShoalError("this tensor is already a DTensor; use shoal.reshard.")
    mesh._use_dtensor_rules()
    grid, here = device_mesh(mesh), tensor.to(mesh.device)
    first = broadcast(here.detach().clone(memory_format=torch.contiguous_format), 0, mesh.group())
    if tensor.is_leaf:
        return _leaf(_spread(first, grid, placements), tensor.requires_grad)
    return _spread(first + (here - here.detach()), grid, placements)


def reshard(tensor: DTensor, mesh: Mesh | None = None, **placements: Placement) -> DTensor:
    """Return the same values under other placements, and on `mesh` if that is given.

    Gradients flow. Between two different meshes, the tensor is whole on every rank for a moment.
    """
    if not isinstance(tensor, DTensor):
        raise ShoalError("this tensor is not a DTensor; use shoal.shard.")
    grid = tensor.device_mesh if mesh is None else device_mesh(mesh)
    if grid == tensor.device_mesh:
        return _arranged(tensor, _in_order(grid, tensor.dim(), placements))
    return _spread(tensor.full_tensor().to(grid.device_type), grid, placements)
