"""`pp`: stages of a model that is left as single-device code.

Every stage runs the model's own `forward`. It skips earlier stages' blocks, takes the input of its
first block from the stage before, and leaves at the first block of the stage after. So masks and
other side inputs are computed where they are needed, and nothing has to be traced.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal.compat import is_saved
from shoal.distributed import Mesh, broadcast_coalesced, gather_json, transport
from shoal.errors import ShoalError
from shoal.parallel.plan import Schedule
from shoal.parallel.protocols import recomputing
from shoal.subclass import extend

Call = Callable[..., Any]

_ATTRIBUTE = "_shoal_pipeline"


class StageBoundary(Exception):
    """Ends a stage's share of the model's forward, which returns it in the place of an output."""

    def __init__(self, activation: Tensor) -> None:
        self.activation = activation


class _StagedModel(nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().forward(*args, **kwargs)
        except StageBoundary as boundary:
            return boundary.with_traceback(None)


class _StagedBlock(nn.Module):
    """On another stage it is not called at all, so none of its hooks run."""

    _stage_of: tuple["Pipeline", str]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        pipeline, name = self._stage_of
        return pipeline.run_block(name, self, super().__call__, *args, **kwargs)


@dataclass
class StagePass:
    """One micro-batch on one stage."""

    stage: int
    received: Callable[[], Tensor] | None
    first_block: nn.Module | None = None
    sent: Tensor | None = None
    real_buffers: list[Tensor] = field(default_factory=list)


class Pipeline:
    def __init__(
        self, model: nn.Module, stages: dict[nn.Module, int], mesh: Mesh, schedule: Schedule
    ) -> None:
        self.mesh, self.group, self.schedule = mesh, mesh.group("pp"), schedule
        self.stages, self.count = stages, max(stages.values()) + 1
        self.schedules: dict[int, Any] = {}
        self.problem: str | None = None  # Raised after the schedule, so that no stage waits.
        self._current: StagePass | None = None
        self._in_block = False
        inside = {module for block in stages for module in block.modules()}
        self._buffers = [
            (module, name)
            for module in model.modules()
            for name, _ in module.named_buffers(recurse=False)
            if module not in inside and is_saved(module, name)
        ]
        for name, module in model.named_modules():
            if module in stages:
                extend(module, _StagedBlock)
                vars(module)["_stage_of"] = self, name
        extend(model, _StagedModel)
        setattr(model, _ATTRIBUTE, self)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "schedules": {}}

    def own_blocks(self) -> nn.Module:
        """Return the blocks of the stage that is running."""
        assert self._current is not None
        return nn.ModuleList(m for m, stage in self.stages.items() if stage == self._current.stage)

    @contextmanager
    def running(self, this: StagePass) -> Iterator[None]:
        """Enclose a forward pass, or its backward pass, which may repeat some of it."""
        self._current = this
        if this.received and not this.first_block:
            # Until its first block, a later stage repeats what an earlier one has done.
            this.real_buffers = self._swap_buffers(
                [getattr(*slot).clone() for slot in self._buffers]
            )
        try:
            yield
        finally:
            self._current = None
            self._restore_buffers(this)
        skipped = not this.first_block or (this.sent is None and this.stage < self.count - 1)
        if skipped and (this.received or this.sent is None):
            raise ShoalError("the model skipped a stage's blocks; call each, in the plan's order.")

    def run_block(
        self, name: str, block: nn.Module, call: Call, /, *args: Any, **kwargs: Any
    ) -> Any:
        stage, this = self.stages[block], self._current
        if self._in_block:
            return call(*args, **kwargs)
        if this is None:
            return self._everywhere(stage % self.group.size, partial(self._own, call, args, kwargs))
        if not args or not isinstance(args[0], Tensor):
            raise ShoalError(f"{name} is a Stage; give it a tensor as its first argument.")
        if stage < this.stage:
            return self._absent(name, block, args[0])
        if stage > this.stage:
            this.sent = args[0]
            raise StageBoundary(args[0])
        if this.first_block is None or (this.first_block is block and recomputing()):
            this.first_block = block
            self._restore_buffers(this)
            args = (this.received(), *args[1:]) if this.received else args
        return self._own(call, args, kwargs)

    def _own(self, call: Call, args: Any, kwargs: Any) -> Any:
        self._in_block = True
        try:
            return call(*args, **kwargs)
        finally:
            self._in_block = False

    def _absent(self, name: str, block: nn.Module, x: Tensor) -> Tensor:
        """Return a stand-in for the block's output. If it reaches the loss, backward says so."""

        def note(grad: Tensor | None) -> None:
            if grad is not None and grad.any():
                self.problem = (
                    f"the output of {name} is used on a later stage, other than as the next "
                    "block's first argument; move that use, such as a residual sum, into the block."
                )

        shape, dtype = x.shape, x.dtype if x.is_floating_point() or x.is_complex() else None
        if isinstance(block, nn.Embedding):
            shape = torch.Size([*shape, block.embedding_dim])
            dtype = vars(block).get("output_dtype", block.weight.dtype)
        nothing = torch.full((), torch.nan, dtype=dtype, device=x.device, requires_grad=True)
        nothing.register_hook(note)
        return nothing.expand(shape).clone()

    def _everywhere(self, owner: int, run: Callable[[], Any]) -> Any:
        """Run a block on its owner outside a training step, and give all stages its output."""
        if torch.is_grad_enabled():
            raise ShoalError(
                "a model on pp trains through shoal.forward_backward; call it directly only under "
                "torch.no_grad()."
            )
        group, device = self.group, self.mesh.device
        out = run() if group.rank == owner else None
        parts = [
            part if isinstance(part, Tensor) else None
            for part in (out if isinstance(out, tuple) else [out])
        ]
        shapes = [
            None if p is None else [str(p.dtype).removeprefix("torch."), p.shape] for p in parts
        ]
        several, shapes = gather_json([isinstance(out, tuple), shapes], group)[owner]
        if group.rank != owner:
            parts = [
                s and torch.empty(s[1], dtype=getattr(torch, s[0]), device=device) for s in shapes
            ]
        for part in parts:
            if part is not None:
                transport.broadcast(transport.dense(part), owner, group)
        return out if group.rank == owner else tuple(parts) if several else parts[0]

    def _swap_buffers(self, buffers: list[Tensor]) -> list[Tensor]:
        before = [getattr(*slot) for slot in self._buffers]
        for (module, name), buffer in zip(self._buffers, buffers, strict=True):
            setattr(module, name, buffer)
        return before

    def _restore_buffers(self, this: StagePass) -> None:
        if this.real_buffers:
            self._swap_buffers(this.real_buffers)
            this.real_buffers = []

    @contextmanager
    def sharing_buffers(self) -> Iterator[None]:
        """Share each buffer outside the stages, from the stage that has changed it."""
        before = [getattr(*slot).clone() for slot in self._buffers]
        yield
        after = [getattr(*slot) for slot in self._buffers]
        changed = [n for n, buffer in enumerate(after) if not torch.equal(buffer, before[n])]
        for rank, numbers in enumerate(gather_json(changed, self.group) if after else ()):
            broadcast_coalesced((after[n] for n in numbers), rank, self.group)


def pipeline_of(model: nn.Module) -> Pipeline | None:
    return next((vars(m)[_ATTRIBUTE] for m in model.modules() if _ATTRIBUTE in vars(m)), None)
