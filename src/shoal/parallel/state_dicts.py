"""State dicts of a split model, so that no other library saves a part as if it were the whole."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shoal.compat import parameter_slots
from shoal.errors import ShoalError
from shoal.parallel.dtensors import (
    ModelTensor,
    local,
    own_part,
    placed_like,
    placement_of,
)
from shoal.parallel.placement import Placement, placements
from shoal.subclass import extend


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
    """Copies of the whole tensors under their original names. Every rank calls it and gets all."""
    where, copies = placements(model), dict[Tensor, Tensor]()
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        if isinstance(tensor, Tensor):
            if tensor not in copies:
                copies[tensor] = where.get(tensor, Placement(tensor.shape)).gathered(local(tensor))
            state[name] = copies[tensor]
    return state
