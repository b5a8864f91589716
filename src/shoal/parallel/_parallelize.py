"""Puts a model on a mesh."""

from collections.abc import Callable
from typing import Literal, TypeVar

import torch
from torch import Tensor, nn

from shoal.distributed import (
    Mesh,
    broadcast,
    broadcast_coalesced,
    describe,
    named_tensors,
    require_agreement,
)
from shoal.errors import ShoalError
from shoal.parallel._batch_norm import share_statistics
from shoal.parallel._gradients import GradientSync
from shoal.parallel._modules import MeshAware, RecomputesAlone
from shoal.parallel._pipeline import Pipeline
from shoal.parallel._placement import Placement, is_placed, record
from shoal.parallel._plan import Split, SplitPlan, resolve
from shoal.parallel._recompute import Recomputed
from shoal.parallel._sharded_state import shard_state
from shoal.parallel._tensor_parallel import split_layers
from shoal.random import key_from_torch

Model = TypeVar("Model", bound=nn.Module)
Init = Callable[[str, torch.Size, tuple[slice, ...]], Tensor | float]
Recompute = Literal["blocks", "experts"]


def parallelize(
    model: Model,
    mesh: Mesh,
    plan: SplitPlan | None = None,
    *,
    init: Init | None = None,
    recompute: Recompute | None = None,
) -> Model:
    """Move `model` to `mesh.device`, split it over the mesh, and keep its gradients in step.

    The model is changed in place, keeps its names, and starts from rank 0's values. `plan` maps
    patterns of module names to `Columns`, `Rows` and `Stage`, for the `tp` and `pp` axes. A tensor
    on the meta device is never made whole: `init(name, shape, index)` returns its part `[index]`,
    or a number to fill it with. Make the optimizer afterwards.
    """
    if any(map(is_placed, model.modules())):
        raise ShoalError("this model is already parallelized; call parallelize once, on the whole.")
    named = named_tensors(model)
    holdings = [
        f"{name} {describe(tensor)}{' on meta' * tensor.is_meta}"
        f"{' frozen' * (isinstance(tensor, nn.Parameter) and not tensor.requires_grad)}"
        for name, tensor in named
    ]
    require_agreement("parallelize", mesh.group(), [*holdings, f"{plan} {recompute}"])
    if init is None and (empty := [name for name, tensor in named if tensor.is_meta]):
        raise ShoalError(f"{empty[0]} is on the meta device and has no values; pass init=.")
    split = resolve(model, mesh._layout, plan)
    repeated = recomputed_modules(model, split, recompute)
    where = {
        t: Placement(t.shape, mesh, split.dims[t], split.tensor_stages.get(t)) for _, t in named
    }

    # Each of these wraps the forward that the one before it left.
    if mesh.data_size > 1 or recompute:
        share_statistics(model, mesh._data)
    split_layers(split.styles, mesh.group("tp"))
    record(model, mesh, where)
    _distribute(named, where, mesh, init)
    shard_state(model, split.blocks, where, mesh.group("fsdp"))
    for module in repeated:
        if isinstance(module, RecomputesAlone) and recompute == "experts":
            module.recomputes = True
        else:
            Recomputed(module)
    if split.stages:
        Pipeline(model, split.stages, mesh)

    for module in model.modules():
        if isinstance(module, MeshAware):
            module._join(mesh)
    if mesh.data_size > 1 or split.stages:
        GradientSync(mesh).attach(model)
    if (together := mesh.group("tp")).size > 1:
        # They repeat one computation between the split layers, and must draw the same dropout.
        key = torch.tensor(key_from_torch(), device=together._device)
        torch.manual_seed(int(broadcast(key, 0, together, check=False)))
    return model


def recomputed_modules(model: nn.Module, split: Split, recompute: str | None) -> list[nn.Module]:
    if recompute is None:
        return []
    experts: list[nn.Module] = [
        module for module in model.modules() if isinstance(module, RecomputesAlone)
    ]
    found = {"blocks": split.blocks, "experts": experts}.get(recompute)
    if not found:
        raise ShoalError(
            f"recompute {recompute} finds nothing to recompute; use blocks, for a model with a "
            "list of them or a plan with Stage(), or experts, for one with MoE layers."
        )
    return found


@torch.no_grad()
def _distribute(
    named: list[tuple[str, Tensor]], where: dict[Tensor, Placement], mesh: Mesh, init: Init | None
) -> None:
    by_replicas: dict[tuple[str, ...], list[Tensor]] = {}
    for name, tensor in named:
        placement = where[tensor]
        if tensor.is_meta or not placement.is_split:
            alike = by_replicas.setdefault(placement.replica_axes(), [])
            alike += [tensor] * placement.here
        _become(tensor, _own_part(name, tensor, placement, mesh, init))
    for axes, tensors in by_replicas.items():
        broadcast_coalesced(tensors, 0, mesh._group(axes))


def _own_part(
    name: str, tensor: Tensor, placement: Placement, mesh: Mesh, init: Init | None
) -> Tensor:
    index = placement.index()
    if not placement.here and index:
        index = (slice(0, 0), *index[1:])  # It keeps its name, so all ranks' optimizers look alike.
    if tensor.is_meta:
        assert init is not None
        part = torch.zeros(tensor[index].shape, dtype=tensor.dtype, device=mesh.device)
        if placement.here and part.numel():
            part[...] = init(name, tensor.shape, index)
        return part
    if placement.is_split:
        first = broadcast(tensor.to(mesh.device), 0, mesh.group(), check=False)
        return first[index].clone(memory_format=torch.contiguous_format)
    return tensor.to(mesh.device)


def _become(tensor: Tensor, part: Tensor) -> None:
    """The tensor stays the same object, so tied weights stay tied."""
    tensor.grad = None
    if part.device == tensor.device:
        tensor.data = part
        return
    if isinstance(tensor, nn.Parameter):
        part = nn.Parameter(part, tensor.requires_grad)
    vars(part).update(vars(tensor))
    torch.utils.swap_tensors(tensor, part)
