"""Puts a model on a mesh."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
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
from shoal.parallel.activations import recomputed_block
from shoal.parallel.batch_norm import share_statistics
from shoal.parallel.between import Between
from shoal.parallel.checks import Changes
from shoal.parallel.offload import ActivationOffload
from shoal.parallel.optimizers import watch_optimizers
from shoal.parallel.passes import Passes
from shoal.parallel.pipeline import Pipeline
from shoal.parallel.placement import Placement, is_placed, record
from shoal.parallel.plan import Schedule, Split, SplitPlan, resolve
from shoal.parallel.precision import Precision
from shoal.parallel.protocols import MeshAware, RecomputesAlone
from shoal.parallel.sharding import Sharding
from shoal.parallel.state_dicts import guard_state_dicts
from shoal.parallel.tensor_parallel import SplitLayers
from shoal.parallel.weights import Slot, Weight, dtensor_for, keep_hooks
from shoal.parallel.wrapping import compile_forward, wrap_forward

Model = TypeVar("Model", bound=nn.Module)
Init = Callable[[str, torch.Size, tuple[slice, ...]], Tensor | float]
Recompute = Literal["blocks", "experts"]


@dataclass(frozen=True)
class Options:
    """`distribute` documents the first few. `dtensors` is how `parallelize` differs."""

    recompute: Recompute | None = None
    sharding_stage: int = 3
    schedule: Schedule = "1f1b"
    precision: Precision = field(default_factory=Precision)
    check: bool = True
    dtensors: bool = True
    compile: bool = False
    runs_every_block: bool = False
    """Whether all ranks are known to, so that they need not compare notes before each gather."""
    offloads_activations: bool = False


def place(
    model: Model, mesh: Mesh, plan: SplitPlan | None, init: Init | None, options: Options
) -> Model:
    _require_ready(model, mesh, init, f"{plan} {options}")
    split = resolve(model, mesh._layout, plan, options.schedule, options.precision)
    repeated = recomputed_modules(model, split, options.recompute)
    where = {
        tensor: Placement(tensor.shape, mesh, split.dims[tensor], split.tensor_stages.get(tensor))
        for _, tensor in named_tensors(model)
    }
    record(model, mesh, where)

    # Each of these wraps the forward that the one before it left.
    compiled = (split.blocks or [model]) if options.compile else []
    for block in compiled:
        compile_forward(block)
    if mesh.data_size > 1 or options.recompute:
        share_statistics(model, mesh._data)
    SplitLayers(split.styles, mesh.group("tp"), options.check)
    if split.styles and options.check:
        Between(model, split.styles, mesh.group("tp"))
    for module in repeated:
        if isinstance(module, RecomputesAlone) and options.recompute == "experts":
            module.recomputes = True
        else:
            wrap_forward(module, partial(recomputed_block, module))
    if options.offloads_activations:
        ActivationOffload(model, split.blocks or [model])

    _keep_own_parts(model, where, mesh, init)
    unsharded = {p for p, place in where.items() if place.here and "fsdp" not in place.dims}
    options.precision.install(model, unsharded)
    if mesh.size > 1:
        weights = _weights(model, where, options.dtensors)
        stage, half = options.sharding_stage, options.precision.half
        compares = options.check and not options.runs_every_block
        sharding = Sharding(model, mesh, split, weights, stage, half, compares, compiled)
        changes = Changes(model, mesh, options.check, allows_parts=not options.dtensors)
        Passes(model, mesh, list(weights.values()), sharding, changes)
        guard_state_dicts(model)
        watch_optimizers()
    if split.stages:
        Pipeline(model, split.stages, mesh, options.schedule)
    for module in model.modules():
        if isinstance(module, MeshAware):
            module._join(mesh)
    _share_generators(mesh)
    return model


def unsaved_outlines(model: nn.Module) -> list[str]:
    outlines = [name for name, buffer in model.named_buffers() if buffer.is_meta]
    saved = model.state_dict(keep_vars=True) if outlines else {}
    return [name for name in outlines if name not in saved]


def _require_ready(model: nn.Module, mesh: Mesh, init: Init | None, arguments: str) -> None:
    if any(map(is_placed, model.modules())):
        raise ShoalError("this model is already parallelized; split it once, as a whole.")
    named = named_tensors(model)
    holdings = [
        f"{name} {describe(tensor)}{' on meta' if tensor.is_meta else ''}"
        f"{' frozen' if isinstance(tensor, nn.Parameter) and not tensor.requires_grad else ''}"
        for name, tensor in named
    ]
    require_agreement("splitting a model", mesh.group(), [*holdings, arguments])
    if init is None and (empty := [name for name, tensor in named if tensor.is_meta]):
        raise ShoalError(f"{empty[0]} is on the meta device and has no values; pass init=.")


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
def _keep_own_parts(
    model: nn.Module, where: dict[Tensor, Placement], mesh: Mesh, init: Init | None
) -> None:
    by_replicas: dict[tuple[str, ...], list[Tensor]] = {}
    for name, tensor in named_tensors(model):
        placement = where[tensor]
        if tensor.is_meta or not placement.is_split:
            alike = by_replicas.setdefault(placement.replica_axes(), [])
            if placement.here:
                alike.append(tensor)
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
    keep_hooks(tensor)


def _weights(
    model: nn.Module, where: dict[Tensor, Placement], dtensors: bool
) -> dict[Tensor, Weight]:
    """By the parameters that the model had."""
    slots: dict[Tensor, list[Slot]] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            slots.setdefault(parameter, []).append((module, name))
    weights: dict[Tensor, Weight] = {}
    for name, parameter in list(model.named_parameters()):
        outer = dtensor_for(name, parameter, where[parameter]) if dtensors else parameter
        weight = Weight(name, outer, where[parameter], slots[parameter], parameter)
        weights[parameter] = weight
        weight.put(outer)
    return weights


def _share_generators(mesh: Mesh) -> None:
    """Ranks along `tp` repeat what lies between the split layers, and must draw alike there."""
    if (group := mesh.group("tp")).size > 1:
        card = [] if mesh.device.type == "cpu" else [torch.get_device_module(mesh.device.type)]
        for source in (torch, *card):
            state = broadcast(source.get_rng_state().to(group._device), 0, group, check=False)
            source.set_rng_state(state.cpu())
