"""Puts a model on a mesh."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from shoal.errors import ShoalError
from shoal.parallel._agreement import describe, require_agreement
from shoal.parallel._collectives import broadcast, broadcast_coalesced, named_tensors
from shoal.parallel._gradients import GradientSync
from shoal.parallel._layout import Layout
from shoal.parallel._mesh import Mesh
from shoal.parallel._modules import MeshAware
from shoal.parallel._placement import Placement, is_placed, placements, record

Model = TypeVar("Model", bound=nn.Module)
Init = Callable[[str, torch.Size, tuple[slice, ...]], Tensor | float]


def require_supported(layout: Layout) -> None:
    for axis in ("fsdp", "tp", "pp"):
        if layout.size(axis) > 1:
            raise ShoalError(
                f"--layout {layout}: this version cannot split a model along {axis}; use dp and ep."
            )


def shard_dims(model: nn.Module, layout: Layout) -> dict[nn.Module, dict[str, int]]:
    """How `layout` splits each module's own parameters; raises if the model cannot take it."""
    require_supported(layout)
    found: dict[nn.Module, dict[str, int]] = {}
    for module in model.modules():
        dims = module._shard_dims(layout) if isinstance(module, MeshAware) else {}
        found[module] = {axis: dim for axis, dim in dims.items() if layout.size(axis) > 1}
    return found


def parallelize(model: Model, mesh: Mesh, *, init: Init | None = None) -> Model:
    """Move `model` to `mesh.device`, split it over the mesh, and keep its gradients in step.

    The model is changed in place, keeps its names, and starts from rank 0's values. A tensor on
    the meta device is never made whole: `init(name, shape, index)` returns its part `[index]`, or
    a number to fill it with. Make the optimizer afterwards.
    """
    if any(map(is_placed, model.modules())):
        raise ShoalError("this model is already parallelized; call parallelize once, on the whole.")
    named = named_tensors(model)
    holdings = [
        f"{name} {describe(tensor)}{' on meta' * tensor.is_meta}"
        f"{' frozen' * (isinstance(tensor, nn.Parameter) and not tensor.requires_grad)}"
        for name, tensor in named
    ]
    require_agreement("parallelize", mesh.group(), holdings)
    if init is None and (empty := [name for name, tensor in named if tensor.is_meta]):
        raise ShoalError(f"{empty[0]} is on the meta device and has no values; pass init=.")
    for module, dims in shard_dims(model, mesh._layout).items():
        record(module, Placement(mesh, dims))

    where = placements(model)
    by_replicas: dict[tuple[str, ...], list[Tensor]] = {}
    with torch.no_grad():
        for name, tensor in named:
            placement = where[tensor]
            if tensor.is_meta or not placement.dims:
                by_replicas.setdefault(placement.replica_axes(), []).append(tensor)
            _place(name, tensor, placement, mesh, init)
    for axes, tensors in by_replicas.items():
        broadcast_coalesced(tensors, 0, mesh.group(*axes))

    for module in model.modules():
        if isinstance(module, MeshAware):
            module._join(mesh)
    if mesh.data_size > 1:
        GradientSync(mesh).attach(model)
    return model


def _place(name: str, tensor: Tensor, placement: Placement, mesh: Mesh, init: Init | None) -> None:
    """Give `tensor` this rank's part. It stays the same object, so tied weights stay tied."""
    index = placement.index(tensor.shape)
    tensor.grad = None
    if tensor.is_meta:
        assert init is not None
        part = torch.empty(tensor[index].shape, dtype=tensor.dtype, device=mesh.device)
        part[...] = init(name, tensor.shape, index)
    elif placement.dims:
        first = broadcast(tensor.to(mesh.device), 0, mesh.group(), check=False)
        part = first[index].clone()
    else:
        part = tensor.to(mesh.device)
    if part.device == tensor.device:
        tensor.data = part
        return
    if isinstance(tensor, nn.Parameter):
        part = nn.Parameter(part, tensor.requires_grad)
    vars(part).update(vars(tensor))
    torch.utils.swap_tensors(tensor, part)
