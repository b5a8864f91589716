"""Tells a layer when its optimizer has stepped, so that a hand-written loop needs no extra call."""

import itertools
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

# Ordered by creation, which is the same on every rank, so listeners may run collectives.
_listeners: dict[int, "weakref.WeakMethod[Callable[[], None]]"] = {}
_serials = itertools.count()


def call_after_step(method: Callable[[], None]) -> None:
    """Call a module's bound method after each step of an optimizer that trains that module."""
    _watch_optimizers()
    serial = next(_serials)
    _listeners[serial] = weakref.WeakMethod(method, lambda _: _listeners.pop(serial))


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_stepped)


def _stepped(optimizer: Optimizer, *_: Any) -> None:
    trained = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    for reference in list(_listeners.values()):
        method = reference()
        module = getattr(method, "__self__", None)
        if method and isinstance(module, nn.Module) and not trained.isdisjoint(module.parameters()):
            method()
