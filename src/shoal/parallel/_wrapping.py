"""Changes how a module runs, and leaves its class, its names and its hooks as they are."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

StandIns = Mapping[tuple[nn.Module, str], Tensor]

_autograd = ModuleTracker()
_standing: ContextVar[StandIns | None] = ContextVar("shoal_stand_ins", default=None)


def recomputing() -> bool:
    """Whether this forward pass repeats an earlier one, for the sake of its backward pass."""
    return _autograd.is_bw


class Forward:
    """Takes the place of a module's `forward`, which it keeps as `inner`."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.inner = module, module.forward
        self.__wrapped__ = self.inner  # For code that inspects the signature.
        module.forward = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


@contextmanager
def swap_parameters(tensors: StandIns) -> Iterator[None]:
    """Within the block, each (module, name) has another tensor for its parameter.

    `_parameters` is private, and the one place that takes a tensor with a history.
    """
    before = {(module, name): module._parameters[name] for module, name in tensors}

    def put(values: Mapping[tuple[nn.Module, str], Any]) -> None:
        for (module, name), tensor in values.items():
            module._parameters[name] = tensor

    put(tensors)
    token = _standing.set({**stand_ins(), **tensors})
    try:
        yield
    finally:
        _standing.reset(token)
        put(before)


def stand_ins() -> StandIns:
    """Those of all the `swap_parameters` blocks that the caller is in."""
    return _standing.get() or {}
