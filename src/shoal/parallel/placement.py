"""Where each tensor of a model lives. Reduction, clipping and checkpoints read only this."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from shoal.compat import is_saved, parameter_slots
from shoal.distributed import AXES, TOKEN_AXES, Mesh, chunk, everyone, joined, transport

Slot = tuple[nn.Module, str]

DENSE_AXES, EXPERT_AXES = ("fsdp", "ep", "cp"), ("fsdp", "cp")
_ATTRIBUTE = "_shoal_placements"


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
        """This process's part of the whole if it is `here`, or that of another `rank`."""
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
        """A new tensor that joins all ranks' parts. It has no gradient."""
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


def own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    """The module's own parameters and buffers, under every name that it has for them."""
    return [
        *module.named_parameters(recurse=False, remove_duplicate=False),
        *module.named_buffers(recurse=False, remove_duplicate=False),
    ]


def slots_of(model: nn.Module) -> dict[Tensor, list[Slot]]:
    """Return each parameter, with every module and name under which the model holds it."""
    slots: dict[Tensor, list[Slot]] = {}
    for module in model.modules():
        for name, parameter in parameter_slots(module).items():
            if parameter is not None:
                slots.setdefault(parameter, []).append((module, name))
    return slots


def nearest(model: nn.Module, among: Collection[nn.Module]) -> dict[Tensor, set[nn.Module]]:
    """Return for each parameter the innermost of those modules, or the model, around each use."""
    found: dict[Tensor, set[nn.Module]] = {}

    def visit(module: nn.Module, around: nn.Module) -> None:
        around = module if module in among else around
        for parameter in module.parameters(recurse=False):
            found.setdefault(parameter, set()).add(around)
        for child in module.children():
            visit(child, around)

    visit(model, model)
    return found


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that a checkpoint keeps. The others are caches."""
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if is_saved(module, name)
    }


def record(model: nn.Module, mesh: Mesh, where: Mapping[Tensor, Placement]) -> None:
    for module in model.modules():
        setattr(module, _ATTRIBUTE, (mesh, {name: where[t] for name, t in own_tensors(module)}))


def is_placed(module: nn.Module) -> bool:
    return _ATTRIBUTE in vars(module)


def placements(model: nn.Module) -> dict[Tensor, Placement]:
    """The placement of every parameter and buffer, in the model's order."""
    found: dict[Tensor, Placement] = {}
    for module in model.modules():
        mesh, known = vars(module).get(_ATTRIBUTE, (None, {}))
        for name, tensor in own_tensors(module):
            placement = known.get(name)
            found[tensor] = (
                placement if placement and placement.is_split else Placement(tensor.shape, mesh)
            )
    return found


def mesh_of(model: nn.Module) -> Mesh | None:
    """The mesh that the model was put on, if any."""
    return next((vars(m)[_ATTRIBUTE][0] for m in model.modules() if is_placed(m)), None)
