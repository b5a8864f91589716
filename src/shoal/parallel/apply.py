"""Puts a model on a mesh."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from shoal.compat import (
    allow_foreach,
    capturing_sizes,
    dtensor_like,
    hook_counts,
    keep_hooks,
    parameter_slots,
)
from shoal.distributed import (
    TOKEN_AXES,
    Mesh,
    ModelTensor,
    Placement,
    as_dtensor,
    broadcast,
    broadcast_coalesced,
    describe,
    named_tensors,
    require_agreement,
)
from shoal.errors import ShoalError
from shoal.parallel.activations import ActivationOffload, Recomputed
from shoal.parallel.checks import FIRST_STEPS, Checks, retire
from shoal.parallel.data_parallel import Replicas, share_statistics
from shoal.parallel.fsdp import Sharding, Unit
from shoal.parallel.hooks import Hooks
from shoal.parallel.pipeline import Pipeline
from shoal.parallel.placement import guard_state_dicts, is_placed, record, saved_buffers, slots_of
from shoal.parallel.plan import Schedule, Split, SplitPlan, resolve
from shoal.parallel.precision import Precision
from shoal.parallel.protocols import MeshAware, RecomputesAlone
from shoal.parallel.tensor_parallel import TensorParallel, share_generators
from shoal.subclass import extend

Model = TypeVar("Model", bound=nn.Module)
Init = Callable[[str, torch.Size, tuple[slice, ...]], Tensor | float]
Recompute = Literal["blocks", "experts"]
Where = dict[Tensor, Placement]
Fill = Callable[[Where], None]


@dataclass(frozen=True)
class Options:
    """`distribute` documents the first three."""

    recompute: Recompute | None = None
    sharding_stage: int = 3
    schedule: Schedule = "1f1b"
    precision: Precision = field(default_factory=Precision)
    checked_steps: float = FIRST_STEPS
    compile: bool = False
    offloads_activations: bool = False


def place(
    model: Model, mesh: Mesh, plan: SplitPlan | None, init: Init | None, options: Options
) -> Model:
    """Split the model over the mesh, in place. Each subclass wraps the one before it."""
    _require_ready(model, mesh, init, f"{plan} {options}")
    split = resolve(model, mesh._layout, plan, options.schedule, options.precision)
    repeated = recomputed_modules(model, split, options.recompute)
    where = {
        tensor: Placement(tensor.shape, mesh, split.dims[tensor], split.tensor_stages.get(tensor))
        for _, tensor in named_tensors(model)
    }
    record(model, mesh, where)

    if compiled := (split.blocks or [model]) if options.compile else []:
        _compile(compiled)
    if mesh.data_size > 1 or options.recompute:
        share_statistics(model, mesh._data)
    if split.styles:
        TensorParallel(model, split.styles, mesh.group("tp"))
    for module in repeated:
        if isinstance(module, RecomputesAlone) and options.recompute == "experts":
            module.recomputes = True
        else:
            extend(module, Recomputed)
    if options.offloads_activations:
        ActivationOffload(model, split.blocks or [model])
    unsharded = {tensor: place for tensor, place in where.items() if "fsdp" not in place.dims}
    options.precision.install(model, {tensor for tensor, p in unsharded.items() if p.here})
    if split.stages:
        Pipeline(model, split.stages, mesh, options.schedule)

    names = {tensor: name for name, tensor in named_tensors(model)}
    fill = partial(_keep_own_parts, names, mesh, init)
    fill(unsharded)
    if mesh.size > 1:
        checks = Checks(model, mesh, options.checked_steps)
        sharding = Sharding(model, mesh, options.sharding_stage, checks)
        leaves = _make_dtensors(sharding, split, where, fill, options.precision.half)
        Hooks(Replicas(model, mesh, leaves, split.blocks), sharding, compiled)
        guard_state_dicts(model)
    for module in model.modules():
        if isinstance(module, MeshAware):
            module._join(mesh)
    share_generators(mesh)
    return model


class _Compiled(nn.Module):
    _compiled: Callable[..., Any]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(self, *args, **kwargs)


def _compile(blocks: list[nn.Module]) -> None:
    """Compile one function for all blocks, so that those of a kind share a graph."""

    def forward(block: Any, *args: Any, **kwargs: Any) -> Any:
        return super(_Compiled, block).forward(*args, **kwargs)

    compiled = capturing_sizes(torch.compile(forward))
    for block in blocks:
        extend(block, _Compiled)
        vars(block)["_compiled"] = compiled


def unsaved_meta_buffers(model: nn.Module) -> list[str]:
    """Return the names of the buffers that have no values, and that no checkpoint holds."""
    saved = saved_buffers(model)
    return [name for name, buffer in model.named_buffers() if buffer.is_meta and name not in saved]


def _require_ready(model: nn.Module, mesh: Mesh, init: Init | None, arguments: str) -> None:
    if any(map(is_placed, model.modules())):
        raise ShoalError("this model is already split; distribute it once, as a whole.")
    named = named_tensors(model)
    holdings = [
        f"{name} {describe(tensor)}{' on meta' if tensor.is_meta else ''}"
        f"{' frozen' if isinstance(tensor, nn.Parameter) and not tensor.requires_grad else ''}"
        for name, tensor in named
    ]
    require_agreement("splitting a model", mesh.group(), [*holdings, arguments])
    for name, parameter in model.named_parameters() if mesh.size > 1 else ():
        if any(hook_counts(parameter)):
            raise ShoalError(
                f"{name} has a hook, which would see only one rank's gradient; register it after "
                "distribute."
            )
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


def _make_dtensors(
    sharding: Sharding, split: Split, where: Where, fill: Fill, half: torch.dtype | None
) -> dict[Tensor, Tensor]:
    """Replace each parameter by a DTensor. Return those outside FSDP2, with their local tensors."""
    model, mesh, dtensors = sharding.model, sharding.mesh, dict[Tensor, Tensor]()
    slots, named = slots_of(model), list(model.named_parameters())
    allow_foreach(ModelTensor)
    if any(tensor.is_complex() for tensor in where):
        mesh._use_dtensor_rules()
    for place in where.values() if split.units else ():  # Starting a group takes all ranks.
        for axes in (TOKEN_AXES, place.fsdp_axes(), place.replica_axes()):
            mesh._group(axes)
    # One unit at a time and the inner ones first, so that the device never holds the whole model.
    for name, module in reversed(list(model.named_modules())):
        if module in split.units:
            own = {parameter: where[parameter] for parameter in split.units[module]}
            dtype = half if own.keys() & split.halved else None
            dtensors |= _shard(name, module, own, sharding, fill, dtype)
    others = [parameter for parameter in slots if parameter not in dtensors]
    for old in others:
        dtensors[old] = nn.Parameter(as_dtensor(old, where[old]), old.requires_grad)
        for module, name in slots[old]:
            parameter_slots(module)[name] = dtensors[old]
    sharding.connect(split)
    for name, old in named:
        vars(dtensors[old]).update(vars(old))
        retire(old, name, is_sharded="fsdp" in where[old].dims)
    return {dtensors[old]: old for old in others if where[old].here}


def _shard(
    name: str, module: nn.Module, where: Where, sharding: Sharding, fill: Fill,
    half: torch.dtype | None,
) -> dict[Tensor, Tensor]:  # fmt: skip
    """Give FSDP2 a unit, and return its shards. Those on the meta device get values afterwards."""
    own = {parameter: place for parameter, place in where.items() if place.here}
    later = {parameter: place for parameter, place in own.items() if parameter.is_meta}
    unsharded = {parameter: place.without(*place.fsdp_axes()) for parameter, place in own.items()}
    fill({p: unsharded.get(p, place) for p, place in where.items() if p not in later})
    if not own and module is not sharding.model:
        return {}
    unit = Unit(f"the block {name}" if name else "the model", module, own, sharding, half)
    sharding.units.append(unit)
    fill(later)
    for parameter, shard in zip(own, unit.shards, strict=True):
        if parameter in later:
            values = dtensor_like(parameter.detach(), shard)
            torch.utils.swap_tensors(shard, nn.Parameter(values, shard.requires_grad))
        shard.__class__ = ModelTensor
        # Whatever still refers to the old one must not keep its memory, or take it for the weight.
        lost = torch.nan if parameter.is_floating_point() or parameter.is_complex() else 0
        parameter.data = parameter.new_full((), lost).expand(own[parameter].shape)
    return dict(zip(own, unit.shards, strict=True))


@torch.no_grad()
def _keep_own_parts(names: dict[Tensor, str], mesh: Mesh, init: Init | None, where: Where) -> None:
    """Leave in each tensor this rank's part, with the values of rank 0 or of `init`."""
    by_replicas: dict[tuple[str, ...], list[Tensor]] = {}
    for tensor, placement in where.items():
        if tensor.is_meta or not placement.is_split:
            alike = by_replicas.setdefault(placement.replica_axes(), [])
            if placement.here:
                alike.append(tensor)
        _become(tensor, _own_part(names[tensor], tensor, placement, mesh, init))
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
    """Give a tensor other memory. It stays the same object, so tied weights stay tied."""
    tensor.grad = None
    if part.device == tensor.device:
        tensor.data = part
        return
    if isinstance(tensor, nn.Parameter):
        part = nn.Parameter(part, tensor.requires_grad)
    vars(part).update(vars(tensor))
    torch.utils.swap_tensors(tensor, part)
    keep_hooks(tensor)
