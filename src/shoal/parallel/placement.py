"""What each rank holds of a model, and state dicts that never pass a shard off as the weight."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shoal.compat import is_saved, parameter_slots
from shoal.distributed import (
    Mesh,
    ModelTensor,
    Placement,
    local,
    own_part,
    placed_like,
    placement_of,
)
from shoal.errors import ShoalError
from shoal.subclass import extend

Slot = tuple[nn.Module, str]

_ATTRIBUTE = "_shoal_placements"


def own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Return the module's own parameters and buffers, under each of their names."""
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
    """Return the placement of every parameter and buffer, in the model's order."""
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
    """Return the mesh that the model was put on, if any."""
    return next((vars(m)[_ATTRIBUTE][0] for m in model.modules() if is_placed(m)), None)


class _Part(ModelTensor):
    """A state dict's entry. It refuses the ways in which safetensors and others read memory."""

    def _refuse(self, *_: Any, **__: Any) -> Any:
        return self.__reduce_ex__(None)

    data_ptr = untyped_storage = storage = numpy = _refuse


class _SavesOnlyWhole(nn.Module):
    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("state_dict") is None:
            raise ShoalError(
                "save_pretrained would write only one rank's part of each split weight; call "
                "shoal.full_state_dict(model) on every rank, and pass that as state_dict=."
            )
        return super().save_pretrained(*args, **kwargs)  # type: ignore[misc]


def guard_state_dicts(model: nn.Module) -> None:
    for module in model.modules():
        if parameter_slots(module):
            module.register_state_dict_post_hook(_after_saving)
            module.register_load_state_dict_pre_hook(_before_loading)
        if hasattr(module, "save_pretrained") and any(
            p.is_split for p in placements(module).values()
        ):
            extend(module, _SavesOnlyWhole)


def _after_saving(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, parameter in parameter_slots(module).items():
        if isinstance(entry := state.get(prefix + name), DTensor) and entry is not parameter:
            if placement_of(parameter).is_split:
                entry.__class__ = _Part
            else:
                state[prefix + name] = local(entry)


def _before_loading(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Let whole tensors, such as `full_state_dict` gives, load into DTensors."""
    for name, parameter in parameter_slots(module).items():
        values: Any = state.get(prefix + name)
        plain = type(values) in (Tensor, nn.Parameter)
        if isinstance(parameter, DTensor) and plain and values.shape == parameter.shape:
            state[prefix + name] = placed_like(own_part(values, parameter), parameter)


@torch.no_grad()
def full_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Return copies of the full tensors under their own names. Every rank calls it."""
    where, copies = placements(model), dict[Tensor, Tensor]()
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        if isinstance(tensor, Tensor):
            if tensor not in copies:
                copies[tensor] = where.get(tensor, Placement(tensor.shape)).gathered(local(tensor))
            state[name] = copies[tensor]
    return state
