"""Tensors inside tuples, lists and dicts."""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor, nn


def map_tensors(value: Any, function: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {name: map_tensors(item, function) for name, item in value.items()}
    if isinstance(value, tuple | list):
        items = [map_tensors(item, function) for item in value]
        return getattr(value, "_make", type(value))(items)
    return value


def tensors_in(value: Any, depth: int = 8) -> list[Tensor]:
    """Return the tensors in containers and in objects' attributes, but not in modules."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        items: Any = value.values()
    elif isinstance(value, tuple | list | set):
        items = value
    elif isinstance(value, nn.Module | type | ModuleType):
        items = ()
    else:
        slots = (getattr(value, name, None) for name in getattr(value, "__slots__", ()))
        items = [*getattr(value, "__dict__", {}).values(), *slots]
    return [tensor for item in (items if depth else ()) for tensor in tensors_in(item, depth - 1)]
