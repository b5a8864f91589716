"""Pipeline stages, for a model that is left as single-device code.

Every stage runs the model's own `forward`. It skips earlier stages' blocks, takes the input of its
first block from the stage before, and leaves at the first block of the stage after. So masks and
other side inputs are computed where they are needed, and nothing has to be traced.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shoal.distributed import Mesh, broadcast_coalesced, gather_json, transport
from shoal.errors import ShoalError
from shoal.parallel._messages import Link
from shoal.parallel._wrapping import Forward

_ATTRIBUTE = "_shoal_pipeline"


class HandedOver(Exception):
    """Ends this stage's share of a forward pass."""


@dataclass
class _Pass:
    received: Tensor | None = None
    sent: Tensor | None = None
    loss: Tensor | None = None


class Pipeline:
    def __init__(self, model: nn.Module, stages: dict[nn.Module, int], mesh: Mesh) -> None:
        self.group, self.device = mesh.group("pp"), mesh.device
        self._onward, self._back = (Link(mesh._group(("pp",), way), mesh.device) for way in "><")
        self.current: _Pass | None = None
        inside = {module for block in stages for module in block.modules()}
        self._keepers = [m for m in model.modules() if m not in inside and _own_buffers(m)]
        self._ran: set[int] = set()
        for number, module in enumerate(self._keepers):
            _Noted(module, self._ran, number)
        for name, module in model.named_modules():
            if module in stages:
                _Staged(module, name, stages[module], self)
        setattr(model, _ATTRIBUTE, self)

    def one_forward_one_backward(self, passes: int, forward: Callable[[int], Tensor]) -> None:
        """Run `forward(n)`, which returns this stage's part of the loss, and its backward pass.

        After a warm-up each stage alternates, so it holds at most `pp` micro-batches' activations.
        """
        waiting: deque[_Pass] = deque()
        self._ran.clear()
        for number in range(passes):
            self.current = this = _Pass()
            try:
                this.loss = forward(number)
            finally:
                self.current = None
            self._require_reached(this)
            waiting.append(this)
            if len(waiting) >= self.group.size - self.group.rank:
                self._backward(waiting.popleft())
        while waiting:
            self._backward(waiting.popleft())
        self._onward.finish()
        self._back.finish()
        self._share_buffers()

    def _require_reached(self, this: _Pass) -> None:
        first, last = self.group.rank == 0, self.group.rank == self.group.size - 1
        if (this.received is None and not first) or (this.sent is None and not last):
            raise ShoalError("the model skipped a stage's blocks; call each, in the plan's order.")

    def _backward(self, this: _Pass) -> None:
        assert this.loss is not None
        roots: dict[Tensor, Tensor | None] = {this.loss: None} if this.loss.requires_grad else {}
        if this.sent is not None and this.sent.requires_grad:
            roots[this.sent] = self._back.receive(self.group.rank + 1)
        if roots:
            torch.autograd.backward(list(roots), list(roots.values()))
        if this.received is not None and this.received.requires_grad:
            grad = this.received.grad
            self._back.send(
                torch.zeros_like(this.received) if grad is None else grad, self.group.rank - 1
            )

    def take(self, x: Tensor) -> Tensor:
        """The input of one of this stage's blocks."""
        assert self.current is not None
        if self.group.rank == 0 or self.current.received is not None:
            return x
        self.current.received = self._onward.receive(self.group.rank - 1)
        return self.current.received.clone()  # A leaf could not be changed in place.

    def hand_over(self, x: Tensor) -> HandedOver:
        assert self.current is not None
        self.current.sent = x
        self._onward.send(x, self.group.rank + 1)
        return HandedOver()

    def _share_buffers(self) -> None:
        """A module outside the stages saw real data on the first stage that reached it."""
        ran = gather_json(sorted(self._ran), self.group) if self._keepers else []
        for stage, numbers in enumerate(ran):
            own = [self._keepers[n] for n in numbers if not any(n in each for each in ran[:stage])]
            broadcast_coalesced(
                (b for module in own for b in _own_buffers(module)), stage, self.group
            )


def _own_buffers(module: nn.Module) -> list[Tensor]:
    saved = (
        module.state_dict(keep_vars=True)
        if next(module.buffers(recurse=False), None) is not None
        else {}
    )
    return [buffer for name, buffer in module.named_buffers(recurse=False) if name in saved]


class _Noted(Forward):
    def __init__(self, module: nn.Module, ran: set[int], number: int) -> None:
        super().__init__(module)
        self._ran, self._number = ran, number

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._ran.add(self._number)
        return self.inner(*args, **kwargs)


class _Staged(Forward):
    def __init__(self, module: nn.Module, name: str, stage: int, pipeline: Pipeline) -> None:
        super().__init__(module)
        self._name, self._stage, self._pipeline = name, stage, pipeline

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        pipeline = self._pipeline
        if pipeline.current is None:
            return self._everywhere(args, kwargs)
        if not args or not isinstance(args[0], Tensor):
            raise ShoalError(f"{self._name} is a Stage; give it a tensor as its first argument.")
        if self._stage < pipeline.group.rank:
            return self._absent(args[0])
        if self._stage > pipeline.group.rank:
            raise pipeline.hand_over(args[0])
        return self.inner(pipeline.take(args[0]), *args[1:], **kwargs)

    def _absent(self, x: Tensor) -> Tensor:
        """Something for the model to pass along. If it reaches the loss, backward says so."""

        def refuse(_: object) -> None:
            raise ShoalError(
                f"the output of {self._name} is used on a later stage, other than as the next "
                "block's first argument; move that use, such as a residual sum, inside the block."
            )

        shape, dtype = x.shape, x.dtype if x.is_floating_point() or x.is_complex() else None
        if isinstance(self.module, nn.Embedding):
            shape, dtype = shape + (self.module.embedding_dim,), self.module.weight.dtype  # noqa: RUF005
        nothing = torch.full((), torch.nan, dtype=dtype, device=x.device, requires_grad=True)
        nothing.register_hook(refuse)
        return nothing.expand(shape).clone()

    def _everywhere(self, args: Any, kwargs: Any) -> Any:
        """Outside a training step, the owner runs the block and all stages get its output."""
        group, device = self._pipeline.group, self._pipeline.device
        if torch.is_grad_enabled():
            raise ShoalError(
                "a model on pp trains through shoal.forward_backward; call it directly only under "
                "torch.no_grad()."
            )
        out = self.inner(*args, **kwargs) if group.rank == self._stage else None
        parts = [
            part if isinstance(part, Tensor) else None
            for part in (out if isinstance(out, tuple) else [out])
        ]
        shapes = [
            None if p is None else [str(p.dtype).removeprefix("torch."), p.shape] for p in parts
        ]
        several, shapes = gather_json([isinstance(out, tuple), shapes], group)[self._stage]
        if group.rank != self._stage:
            parts = [
                s and torch.empty(s[1], dtype=getattr(torch, s[0]), device=device) for s in shapes
            ]
        for part in parts:
            if part is not None:
                transport.broadcast(transport.dense(part), self._stage, group)
        return out if group.rank == self._stage else tuple(parts) if several else parts[0]


def pipeline_of(model: nn.Module) -> Pipeline | None:
    return next((vars(m)[_ATTRIBUTE] for m in model.modules() if _ATTRIBUTE in vars(m)), None)
