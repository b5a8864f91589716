"""A family's own initial values, keyed by the seed and by each tensor's name."""

from typing import Any

import torch
from torch import Tensor, nn

from shoal.compat import buffer_slots, parameter_slots
from shoal.compat.dispatch import TorchDispatchMode, changes_input
from shoal.data import Index
from shoal.errors import ShoalError
from shoal.random import key_of, normal


class _LastWrite(TorchDispatchMode):
    """Notes the mean and deviation if a tensor ends up wholly normal."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self._tensor, self.normal = tensor, list[float]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        written = args[0] if changes_input(func) and isinstance(args[0], Tensor) else None
        if written is not None and written.untyped_storage() is self._tensor.untyped_storage():
            is_normal = (
                func is torch.ops.aten.normal_.default and written.shape == self._tensor.shape
            )
            self.normal = [*args[1:3], *[0.0, 1.0][len(args) - 1 :]] if is_normal else []
        return func(*args, **kwargs or {})


@torch.no_grad()
def _initialise(model: Any, name: str) -> None:
    """Initialise a tensor from its own layer outwards, as a parent may overrule that."""
    path, modules = name.split(".")[:-1], [(model, model)]
    for part in path:
        module = modules[-1][0].get_submodule(part)
        modules.append((module, module if hasattr(module, "_init_weights") else modules[-1][1]))
    for module, owner in reversed(modules):
        owner._init_weights(module)


def whole_value(model: Any, name: str, seed: int) -> Tensor:
    """Return a tensor's full initial value. The model stays on the meta device."""
    home, _, slot = name.rpartition(".")
    module = model.get_submodule(home)
    meta = getattr(module, slot)
    with torch.random.fork_rng([]), torch.device("cpu"):
        value = torch.zeros(meta.shape, dtype=meta.dtype)
        value = value.fill_(torch.nan) if value.is_floating_point() else value
        slots = (parameter_slots if isinstance(meta, nn.Parameter) else buffer_slots)(module)
        slots[slot] = nn.Parameter(value, False) if isinstance(meta, nn.Parameter) else value
        torch.default_generator.manual_seed(key_of(seed, name))
        try:
            _initialise(model, name)
            value = slots[slot].detach()
        finally:
            slots[slot] = meta
    if value.isnan().any():
        raise ShoalError(f"{type(model).__name__} gives {name} no initial value; use --init-from.")
    return value


def initial_part(model: Any, name: str, index: Index, seed: int, dtype: torch.dtype) -> Tensor:
    """Return a part of an initial value. Only one that is not simply normal is made in full."""
    tensor = model.get_parameter_or_buffer(name)
    with _LastWrite(tensor) as seen:
        _initialise(model, name)
    if not seen.normal:
        return whole_value(model, name, seed)[index]
    return normal(seed, name, tensor.shape, index, std=seen.normal[1], dtype=dtype) + seen.normal[0]
