"""The hooks that begin and end a split model's forward and backward passes.

A forward pass begins at the outermost call of any of its modules. A backward pass begins at the
first tensor that such a call returned, and ends in `Hooks.reduce`.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shoal.compat import after_backward, never_compiled
from shoal.distributed import mark_waiting
from shoal.errors import ShoalError
from shoal.parallel.data_parallel import Replicas
from shoal.parallel.fsdp import Sharding
from shoal.parallel.placement import placements
from shoal.parallel.protocols import recomputing, results_of_call
from shoal.parallel.tensor_parallel import share_generators

_ATTRIBUTE = "_shoal_hooks"


class Hooks:
    def __init__(self, replicas: Replicas, sharding: Sharding, compiled: list[nn.Module]) -> None:
        """Register the hooks, but none inside `compiled` blocks, whose graphs would then differ."""
        self.model, self.mesh, self.checks = sharding.model, sharding.mesh, sharding.checks
        self.replicas, self.sharding = replicas, sharding
        self.reduces, self.shares_generators = True, True
        self._outermost: nn.Module | None = None
        self._in_step = self._in_backward = self._has_failed = False
        sharding.is_running = self.is_running
        sharding.begin_backward = replicas.begin_backward = self._begin_backward
        inside = {layer for block in compiled for layer in block.modules() if layer is not block}
        for module in self.model.modules():
            if module not in inside and next(module.parameters(), None) is not None:
                module.register_forward_pre_hook(self._before_call, prepend=True)
                module.register_forward_hook(self._after_call, always_call=True)
        self.checks.names = {p: name for name, p in self.model.named_parameters()}
        setattr(self.model, _ATTRIBUTE, self)
        self._prepare()

    def is_running(self) -> bool:
        return self._outermost is not None or self._in_backward

    def _before_call(self, module: nn.Module, _: Any) -> None:
        if not self.is_running():
            self._begin_forward(module)

    def _after_call(self, module: nn.Module, _: Any, out: Any) -> None:
        if self._outermost is module:
            self._end_forward(module, out)

    @never_compiled
    def _begin_forward(self, module: nn.Module) -> None:
        if self.sharding.units and module is not self.model:
            name = next(name for name, each in self.model.named_modules() if each is module)
            raise ShoalError(
                f"{name} was called alone, and FSDP2 gathers weights only inside the model's own "
                "call; call model(...), with an argument that makes its forward run that layer."
            )
        if not self._in_step:
            self._prepare()
        if self.shares_generators and (module is self.model or self._has_tp(module)):
            share_generators(self.mesh)
        self._outermost = module
        self.replicas.open()
        self.checks.begin_forward(self.replicas.locals)

    @never_compiled
    def _end_forward(self, module: nn.Module, out: Any) -> None:
        self._outermost = None
        self.replicas.close()
        if out is None and sys.exception():
            self._has_failed = not recomputing()  # A recomputation stops early by an exception.
            return
        self.sharding.end_forward()
        for result in results_of_call(module.modules(), out):
            result.register_hook(self._begin_backward)
        self.checks.end_forward(self.replicas.locals)

    def _has_tp(self, module: nn.Module) -> bool:
        """Say whether `tp` splits any of a layer. If not, one rank may call it alone."""
        return any("tp" in placement.dims for placement in placements(module).values())

    def _prepare(self) -> None:
        """Catch up with what the program has done since the last pass."""
        if self._has_failed:
            self.sharding.recover()
            self.checks.forget()
            self._has_failed = False
        self.sharding.reshard()
        self.replicas.prepare()
        self.sharding.prepare()

    @contextmanager
    def step(self) -> Iterator[None]:
        """Let gradients add up in the local tensors, for a block in which no parameter changes."""
        if self._in_step:
            yield
            return
        if not self.is_running():
            self._prepare()
        self.replicas.take_gradients()
        self._in_step = True
        try:
            yield
        finally:
            self._in_step = False
            self.replicas.give_gradients(reduced=False)

    def _begin_backward(self, _: Tensor) -> None:
        if self._in_backward:
            return
        if self.sharding.units and (torch.is_grad_enabled() or self._outermost is not None):
            self._has_failed = True
            raise ShoalError(
                "FSDP2 frees the weights after one backward pass, so fsdp takes no second "
                "derivative, and none inside forward; use dp, tp or ep."
            )
        # If the pass fails, autograd drops the callback, and so closes the generator.
        stack = ExitStack()
        stack.enter_context(self._backward())

        def end() -> None:
            self.sharding.end_backward()
            mark_waiting(True)
            after_backward(stack.close)  # FSDP2's own callback comes between these two.

        after_backward(end)

    @contextmanager
    def _backward(self) -> Iterator[None]:
        self._in_backward, self.replicas.reduces = True, self.reduces
        if not self.mesh._in_schedule:
            self.sharding.set_sync(True, self.reduces)
        self.replicas.open()
        try:
            with self.step():
                yield
                mark_waiting(False)
                self.checks.reach("the end of a backward pass")
                if self.reduces and (self.replicas.has_begun or self.sharding.unused):
                    self.reduce()
        except BaseException:
            self._has_failed = True
            raise
        finally:
            self._in_backward = False
            self.replicas.close()
            self.replicas.reset()

    def reduce(self) -> None:
        """Finish averaging the gradients over the ranks that share the batch."""
        self.sharding.finish()
        self.replicas.finish()
        self.checks.end_step()


def hooks_of(model: nn.Module) -> list[Hooks]:
    """Return those of each split model that is in this module."""
    return [vars(module)[_ATTRIBUTE] for module in model.modules() if _ATTRIBUTE in vars(module)]


@contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Accumulate gradients locally. The first backward pass after the block reduces them all."""
    before = {hooks: hooks.reduces for hooks in hooks_of(model)}
    for hooks in before:
        hooks.reduces = False
    try:
        yield
    finally:
        for hooks, reduces in before.items():
            hooks.reduces = reduces
