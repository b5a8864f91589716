"""Where each tensor of a model lives. Reduction, clipping and checkpoints read only this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from shoal.parallel._collectives import all_gather
from shoal.parallel._group import Group, everyone
from shoal.parallel._layout import AXES
from shoal.parallel._mesh import Mesh

_ATTRIBUTE = "_shoal_placements"


@dataclass(frozen=True)
class Placement:
    """Split evenly along `dims[axis]` over each axis in `dims`, and replicated over the rest.

    With no mesh, the model was never parallelized, and every process holds all of it.
    """

    mesh: Mesh | None = None
    dims: Mapping[str, int] = field(default_factory=dict)

    def splits(self) -> list[tuple[int, Group]]:
        """Each split dimension, with the group whose members hold its parts."""
        mesh = self.mesh
        return [(dim, mesh.group(axis)) for axis, dim in self.dims.items()] if mesh else []

    def whole_shape(self, local: Sequence[int]) -> list[int]:
        shape = list(local)
        for dim, group in self.splits():
            shape[dim] *= group.size
        return shape

    def index(self, whole: Sequence[int]) -> tuple[slice, ...]:
        """This process's part of a tensor of shape `whole`."""
        index = [slice(0, size) for size in whole]
        for dim, group in self.splits():
            part = whole[dim] // group.size
            index[dim] = slice(group.rank * part, (group.rank + 1) * part)
        return tuple(index)

    def replica_axes(self) -> tuple[str, ...]:
        return tuple(axis for axis in AXES if axis not in self.dims)

    def is_first_replica(self) -> bool:
        if self.mesh is None:
            return everyone().rank == 0
        return all(self.mesh.group(axis).rank == 0 for axis in self.replica_axes())


def record(module: nn.Module, placement: Placement) -> None:
    """Note the placement of the module's own parameters. Its buffers are replicated."""
    setattr(module, _ATTRIBUTE, placement)


def is_placed(module: nn.Module) -> bool:
    return _ATTRIBUTE in vars(module)


def placements(model: nn.Module) -> dict[Tensor, Placement]:
    """The placement of every parameter and buffer, in the model's order."""
    found: dict[Tensor, Placement] = {}
    for module in model.modules():
        placement = vars(module).get(_ATTRIBUTE, Placement())
        found.update(dict.fromkeys(module.parameters(recurse=False), placement))
        found.update(dict.fromkeys(module.buffers(recurse=False), Placement(placement.mesh)))
    return found


def whole(local: Tensor, placement: Placement) -> Tensor:
    """A new tensor that joins all ranks' parts of a parameter, or of its gradient."""
    tensor = local.detach()
    for dim, group in placement.splits():
        tensor = all_gather(tensor, dim, group, check=False)
    return tensor if placement.dims else tensor.clone()


@torch.no_grad()
def full_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Copies of the whole tensors under their original names. Every rank calls it and gets all."""
    where = placements(model)
    copies: dict[Tensor, Tensor] = {}
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        if isinstance(tensor, Tensor):
            if tensor not in copies:
                copies[tensor] = whole(tensor, where.get(tensor, Placement()))
            state[name] = copies[tensor]
    return state


def mesh_of(model: nn.Module) -> Mesh | None:
    """The mesh that the model was put on, if any."""
    return next((vars(m)[_ATTRIBUTE].mesh for m in model.modules() if is_placed(m)), None)
