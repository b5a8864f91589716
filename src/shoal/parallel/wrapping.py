"""Changes how a module runs, and leaves its names and its hooks as they are."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from shoal.opaque import opaque

Call = Callable[..., Any]

_autograd = ModuleTracker()


class HandedOver(Exception):
    """Ends a pipeline stage's share of a forward pass."""

    def __init__(self, activation: Tensor) -> None:
        self.activation = activation


def recomputing() -> bool:
    """Whether a backward pass is under way, so that a forward pass repeats an earlier one."""
    return _autograd.is_bw


@opaque(torch.empty_like)
def counted_once(counts: Tensor) -> Tensor:
    """Zeros while recomputing. One compiled graph serves both passes, and asks this each time."""
    return torch.zeros_like(counts) if recomputing() else counts.clone()


def wrap_forward(module: nn.Module, wrapper: Call, method: str = "forward") -> None:
    """From now on `module.forward(...)` is `wrapper(forward, ...)`."""
    inner = getattr(module, method)
    wrapped: Any = partial(wrapper, inner)
    wrapped.__wrapped__ = inner  # For code that inspects the signature.
    setattr(module, method, wrapped)


def compile_forward(module: nn.Module) -> None:
    """Sizes that the host reads from the card, as `ep` does, stay inside the graph."""
    options: dict[str, Any] = {"guard_filter_fn": _for_all_blocks}
    compiled = torch.compile(module.forward, options=options)
    module.forward = torch._dynamo.config.patch(capture_scalar_outputs=True)(compiled)


def _for_all_blocks(guards: Sequence[Any]) -> list[bool]:
    """Torch guards a wrapped forward by its parts, and also by its address, which no two share."""
    return [not (g.guard_type == "CLOSURE_MATCH" and isinstance(g.value, partial)) for g in guards]


def wrap_calls(module: nn.Module, wrapper: Call) -> None:
    """As `wrap_forward`, and once more around a call with its hooks.

    A hook of our own would miss `module.forward(...)`, and `_call_impl` is the private method that
    runs the others.
    """
    wrap_forward(module, wrapper)
    wrap_forward(module, wrapper, "_call_impl")


@contextmanager
def swap_parameters(module: nn.Module, **tensors: Tensor) -> Iterator[None]:
    """`_parameters` is private, and the one place that takes a tensor that is no Parameter."""
    slots: dict[str, Any] = module._parameters
    before = {name: slots[name] for name in tensors}
    slots.update(tensors)
    try:
        yield
    finally:
        slots.update(before)
