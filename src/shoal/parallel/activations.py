"""Drops activations after the forward pass, and computes them again for the backward one."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from shoal.parallel.protocols import AuxiliaryLoss
from shoal.parallel.wrapping import recomputing

Setting = Callable[[], AbstractContextManager[Any]]

_setting: ContextVar[Setting] = ContextVar("shoal_forward_setting", default=nullcontext)


@contextmanager
def replayable(setting: Setting) -> Iterator[None]:
    """Enter `setting()` now, and again for whatever of this block is recomputed."""
    token = _setting.set(setting)
    try:
        with setting():
            yield
    finally:
        _setting.reset(token)


class _Again(ExitStack):
    """A setting that can be entered anew for each backward pass through one graph."""

    def __init__(self, setting: Setting) -> None:
        super().__init__()
        self._setting = setting

    def __enter__(self) -> Any:
        return self.enter_context(self._setting())


def recomputed_block(
    block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kw: Any
) -> Any:
    """A compiled layer cannot tell a repeat, whose loss would keep all its activations alive."""

    def run(*args: Any, **kw: Any) -> Any:
        layers = block.modules() if not torch.compiler.is_compiling() and recomputing() else ()
        losses = {layer: layer._loss for layer in layers if isinstance(layer, AuxiliaryLoss)}
        out = forward(*args, **kw)
        for layer, loss in losses.items():
            layer._loss = loss
        return out

    return recomputed(run, *args, **kw)


def recomputed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    if torch.compiler.is_compiling():
        return checkpoint(function, *args, use_reentrant=False, **kwargs)
    contexts = nullcontext(), _Again(_setting.get())
    # Stopping early could leave one rank out of a collective that the others repeat.
    with set_checkpoint_early_stop(False):
        function = partial(function, **kwargs)
        return checkpoint(function, *args, use_reentrant=False, context_fn=lambda: contexts)
