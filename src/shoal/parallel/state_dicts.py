"""State dicts of a split model, so that no other library saves a part as if it were the whole."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shoal.errors import ShoalError
from shoal.parallel.dtensors import (
    SAVING_CURE,
    ModelTensor,
    local,
    own_part,
    placed_like,
    placement_of,
)
from shoal.parallel.placement import Placement, placements
from shoal.parallel.wrapping import Call, wrap_forward


class _Part(ModelTensor):
    """A state dict's entry. It refuses the ways in which safetensors and others read memory."""

    def _refuse(self, *_: Any, **__: Any) -> Any:
        return self.__reduce_ex__(None)

    data_ptr = untyped_storage = storage = numpy = _refuse


def guard_state_dicts(model: nn.Module) -> None:
    for module in model.modules():
        if next(module.parameters(recurse=False), None) is not None:
            wrap_forward(module, partial(_save, module), "_save_to_state_dict")
            wrap_forward(module, partial(_load, module), "_load_from_state_dict")
        if hasattr(module, "save_pretrained") and any(
            p.is_split for p in placements(module).values()
        ):
            wrap_forward(module, _save_pretrained, "save_pretrained")


def _save(
    module: nn.Module, save: Call, state: dict[str, Any], prefix: str, keep_vars: bool
) -> None:
    save(state, prefix, keep_vars)
    for name, parameter in () if keep_vars else module._parameters.items():
        if parameter is None or (key := prefix + name) not in state:
            continue
        is_split = placement_of(parameter).is_split
        if not is_split:
            state[key] = local(state[key])
        elif isinstance(state[key], DTensor):
            state[key].__class__ = _Part
        else:
            warnings.warn(f"state_dict() has only this rank's parts; {SAVING_CURE}.", stacklevel=1)


def _load(module: nn.Module, load: Call, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Whole tensors, such as `full_state_dict` gives, load into DTensors."""
    for name, parameter in module._parameters.items():
        values: Any = state.get(prefix + name)
        plain = type(values) in (Tensor, nn.Parameter)
        if isinstance(parameter, DTensor) and plain and values.shape == parameter.shape:
            state[prefix + name] = placed_like(own_part(values, parameter), parameter)
    load(state, prefix, *rest)


def _save_pretrained(save: Call, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("state_dict") is None:
        raise ShoalError(
            "save_pretrained would write only one rank's part of each split weight; call "
            "shoal.full_state_dict(model) on every rank, and pass that as state_dict=."
        )
    return save(*args, **kwargs)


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
