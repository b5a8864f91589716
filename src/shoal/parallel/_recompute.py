"""Drops activations after the forward pass, and computes them again for the backward one."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from shoal.parallel._wrapping import Forward, stand_ins, swap_parameters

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


def recomputed(function: Callable[..., Any], *args: Any) -> Any:
    if not torch.is_grad_enabled():
        return function(*args)
    setting, standing = _setting.get(), stand_ins()

    @contextmanager
    def again() -> Iterator[None]:
        with setting(), swap_parameters(standing):
            yield

    # Stopping early could leave one rank out of a collective that the others repeat.
    with set_checkpoint_early_stop(False):
        return checkpoint(
            function, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), again())
        )


class Recomputed(Forward):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return recomputed(lambda *inputs: self.inner(*inputs, **kwargs), *args)
