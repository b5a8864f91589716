"""What happens around each forward and backward pass of a distributed model.

A call of the model, or of any layer in it, goes through `Passes.run`. A backward pass begins at
the first tensor that such a call returned, and ends in `Passes.reduce`.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal.distributed import Mesh
from shoal.parallel.checks import Changes
from shoal.parallel.data_parallel import Replicas
from shoal.parallel.dtensors import local
from shoal.parallel.fsdp import Unit
from shoal.parallel.placement import Placement
from shoal.parallel.protocols import results_of_call
from shoal.parallel.sharding import Sharding
from shoal.parallel.weights import Weight, hook
from shoal.parallel.wrapping import Call, HandedOver, wrap_calls

_ATTRIBUTE = "_shoal_passes"


class Passes:
    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        weights: list[Weight],
        sharding: Sharding,
        changes: Changes,
    ) -> None:
        self.model, self.mesh, self.weights = model, mesh, weights
        self.sharding, self._changes, self._replicas = sharding, changes, Replicas(mesh)
        self.reduces = True
        self._open = self._collecting = self._started = False
        self._in_forward = self._in_backward = False
        self._pairs: list[Weight] = []
        for module in model.modules():
            if next(module.parameters(), None) is not None:
                wrap_calls(module, partial(self.run, module, sharding.needed_by(module)))
        setattr(model, _ATTRIBUTE, self)
        with self.opened():
            pass

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_replicas": Replicas(self.mesh), "_started": False, "_pairs": []}

    def run(
        self, module: nn.Module, units: Sequence[Unit], call: Call, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Call a module while its parameters are plain tensors, whole as far as fsdp goes."""
        if torch.compiler.is_compiling() and self.sharding.compiles:
            return call(*args, **kwargs)
        inside = self._in_forward or self._in_backward
        waiting = [unit for unit in units if not unit.is_gathered]
        if inside and not waiting:
            return call(*args, **kwargs)
        call = partial(_until_handed_over, call)
        for unit in waiting:
            call = partial(unit.run, call, self._changes)
        out = call(*args, **kwargs) if inside else self._forward(module, call, args, kwargs)
        if isinstance(out, HandedOver):
            raise HandedOver(out.activation)
        return out

    def _forward(self, module: nn.Module, call: Call, args: Any, kwargs: Any) -> Any:
        with self.opened(), self._changes.watching(self.weights):
            self._in_forward = True
            try:
                out = call(*args, **kwargs)
            finally:
                self._in_forward = False
        self._end_forward(module, out)
        return out

    @torch._disable_dynamo
    def _end_forward(self, module: nn.Module, out: Any) -> None:
        self.sharding.agree("the end of a forward pass")
        self._changes.check_own()
        for result in results_of_call(module, out):
            result.register_hook(self._begin_backward)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Within the block, modules hold the inner faces of their parameters."""
        if self._open:
            yield
            return
        self._enter()
        try:
            yield
        finally:
            self._leave()

    @torch._disable_dynamo
    def _enter(self) -> None:
        if not self._collecting:
            self._prepare()
        for weight in self._pairs:
            weight.enter()
        self._open = True

    @torch._disable_dynamo
    def _leave(self) -> None:
        self._open = False
        if not (torch.is_grad_enabled() or self._in_backward):
            self.sharding.refresh()
        for weight in self._pairs:
            weight.leave()

    def _prepare(self) -> None:
        """Catch up with what the user has done since the last pass."""
        if not self._in_backward:
            self.sharding.refresh()
            self._follow_memory()
        self._replicas.watch(self.model, self._pairs, self._begin_backward)

    def _follow_memory(self) -> None:
        """Start, and again after a copy, a conversion or a backward pass that failed."""
        for weight in filter(Weight.has_moved, self._pairs):
            if not self.sharding.holds(weight):
                weight.inner.data = local(weight.outer)
            elif not self.sharding.adopt(weight):
                self._started = False
        if not self._started or self.sharding.is_broken:
            with torch.inference_mode(False), torch.enable_grad():
                hook(self.sharding.start(self._begin_backward), self._begin_backward)
            self._pairs = [weight for weight in self.weights if weight.inner is not weight.outer]
            self._started = True

    def every_weight(self) -> list[Weight]:
        """With any parameter that was added after the split."""
        known = {weight.outer: weight for weight in self.weights}
        named = self.model.named_parameters()
        return [known.get(p) or Weight(name, p, Placement(p.shape), []) for name, p in named]

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Within the block gradients add up in the inner faces, and then go to the outer ones."""
        if self._collecting:
            yield
            return
        if not self._open:
            self._prepare()
        for weight in self._pairs:
            weight.take_gradient()
        self._collecting = True
        try:
            yield
        finally:
            self._collecting = False
            for weight in self._pairs:
                weight.give_gradient(self.reduces)

    def _begin_backward(self, _: Tensor) -> None:
        if self._in_backward:
            return
        # If the pass fails, autograd drops the callback, and so closes the generator.
        stack = ExitStack()
        stack.enter_context(self._backward())
        # Torch has no public hook for the end of a backward pass; its own DDP and FSDP use this.
        torch.autograd.Variable._execution_engine.queue_callback(stack.close)

    @contextmanager
    def _backward(self) -> Iterator[None]:
        # What differentiates inside a forward pass, or for a second time, needs the weights again.
        again = self._in_forward or torch.is_grad_enabled()
        self._in_backward, self._replicas.enabled = True, self.reduces
        try:
            with self.collecting(), self.opened():
                self.sharding.begin_backward(self.reduces, again)
                yield
                if not again:
                    self.sharding.end_backward()
                if self.reduces and (self._replicas.has_begun or self.sharding.has_gradients):
                    self.reduce()
        except BaseException:
            self._replicas.reset()
            self.sharding.is_broken = True
            raise
        finally:
            self._in_backward = False

    def reduce(self) -> None:
        """Finish averaging the gradients over the ranks that share the batch."""
        self.sharding.finish()
        self._replicas.finish()
        self._changes.check_replicas()


def _until_handed_over(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return call(*args, **kwargs)
    except HandedOver as end:
        return end.with_traceback(None)


def passes_of(model: nn.Module) -> list[Passes]:
    return [vars(module)[_ATTRIBUTE] for module in model.modules() if _ATTRIBUTE in vars(module)]


@contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Accumulate gradients locally. The first backward pass after the block reduces them all."""
    before = {passes: passes.reduces for passes in passes_of(model)}
    for passes in before:
        passes.reduces = False
    try:
        yield
    finally:
        for passes, reduces in before.items():
            passes.reduces = reduces
