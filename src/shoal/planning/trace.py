"""Runs one step of the real trainer as the first rank of a layout, on a fake GPU."""

import copy
import logging
import os
import warnings
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial, partialmethod
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from shoal.compat.tracing import FakeStore, FakeTensor, without_modes
from shoal.data import Indices
from shoal.devices import all_devices
from shoal.distributed import Group, init, subgroup, tensors_in, transport
from shoal.nn.moe import GroupedExperts
from shoal.ops import idle_kernels
from shoal.parallel import matches, recomputing
from shoal.planning.blocks import Blocks
from shoal.planning.hardware import Hardware
from shoal.planning.meter import Counts, Meter
from shoal.planning.stand_ins import MeteredCPU, MeteredGPU
from shoal.training import Recipe, RunSpec, Trainer, constructed

# On ep, half of the tokens travel while the others are computed.
_EXPOSED = {"tp": 1.0, "cp": 1.0, "ep": 0.5}


@contextmanager
def one_rank_of(size: int) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, SHOAL_SHARED_MEMORY="0"))
        stack.enter_context(patch.object(Group, "_device", torch.device("cpu")))
        dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
        stack.callback(subgroup.cache_clear)
        stack.callback(dist.destroy_process_group)
        yield


class _Phases:
    """Tells the meter where the step is. A peak grows evenly with the depth within each phase."""

    def __init__(self, meter: Meter) -> None:
        self._meter, self._passes = meter, 0

    def watch(self, blocks: list[nn.Module]) -> None:
        for block in blocks[:1]:
            block.register_forward_hook(partial(self._after_block, "bottom"))
        for block in blocks[1:][-1:]:
            block.register_forward_hook(partial(self._after_block, "top"))

    def before_model(self, *_: Any) -> None:
        if torch.is_grad_enabled() and not recomputing():
            self._passes += 1
            self._meter.counts["bytes", "resident"] = self._meter.held
            self._meter.period = f"pass {self._passes}"
            self._meter.enter("forward")

    def _after_block(self, phase: str, _: nn.Module, __: Any, out: Any) -> None:
        if torch.is_grad_enabled() and not recomputing():
            if phase == "top":
                counts = self._meter.counts
                counts["bytes", "kept"] = self._meter.held - counts["bytes", "resident"]
                counts["bytes", "handed"] = sum(x.nbytes for x in list(tensors_in(out))[:1])
                self._meter.enter("head")
            for result in [x for x in tensors_in(out) if x.requires_grad][:1]:
                result.register_hook(lambda _: self._meter.enter(phase))

    def update(self) -> None:
        self._meter.period = "update"
        self._meter.counts["bytes", "after"] = self._meter.held
        self._meter.enter("update")


def _thinned(recipe: Recipe[Any], blocks: Blocks, kept: Collection[str], phases: _Phases) -> Any:
    """Return the recipe, for a model with only the `kept` blocks and no values."""
    probe: Any = copy.copy(recipe)
    probe.init_checkpoint, plan = None, dict[str, Any]()

    def build_model() -> nn.Module:
        with without_modes():
            model = constructed(recipe, on_meta=True)
        styled = matches(model, recipe.plan())
        blocks.leave_out(model, kept)
        left = {name for name, _ in model.named_modules()} - (set(blocks.names) - set(kept))
        plan.clear()
        for name, _, style in styled:
            plan[name] = (*plan.get(name, ()), style)
        for name in plan.keys() - left:
            del plan[name]
        phases.watch([model.get_submodule(name) for name in blocks.names if name in kept])
        return model

    probe.build_model, probe.plan, probe.initial_value = build_model, plan.copy, lambda *_: 0
    return probe


class _OneStep(Trainer):
    samples: Indices
    checked_steps = 0

    def _batch(self, step: int) -> tuple[Any, Any]:
        return self.spec.training.batch(self.samples, np.zeros_like(self.samples))

    def make_state(self) -> None:
        """Give the optimizer the state that an earlier step would have left."""
        self._mfu.seconds = 0.0
        for parameter in self.model.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        self.optimizer.step()
        self.optimizer.zero_grad()


def _evenly(
    experts: GroupedExperts, meter: Meter, stacks: Any, lora: Any, tokens: Tensor, choices: Tensor,
    weights: Tensor, routes: int | None = None, *, run: Any = GroupedExperts._run,
) -> Tensor:  # fmt: skip
    """Run the experts on even choices: peers' have no values, and size the CPU's loops."""
    if routes is not None:
        with without_modes():
            places = torch.arange(choices.numel()).view(choices.shape)
            even = torch.where(places < routes, places % len(stacks.up), -1)
            meter.values.write(choices, lambda: even)
    return run(experts, stacks, lora, tokens, choices, weights, routes)


@contextmanager
def _pretending(hardware: Hardware, meter: Meter, size: int) -> Iterator[Any]:
    device = (MeteredCPU if hardware.threads else MeteredGPU)(meter)
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(patch.object(logging.getLogger("shoal"), "disabled", True))
        stack.enter_context(torch.random.fork_rng([]))
        stack.enter_context(patch.dict(all_devices(), cpu=device))
        stack.enter_context(idle_kernels(FakeTensor, meter.looped_over, meter.multiplied))
        stack.enter_context(one_rank_of(size))
        if hardware.threads:
            stack.enter_context(patch.object(GroupedExperts, "_run", partialmethod(_evenly, meter)))
            # Layers ask, to learn whether their traffic could overlap anything.
            stack.enter_context(patch.object(transport, "shared_channel", lambda *_: True))
            stack.enter_context(patch("torch.get_num_threads", lambda: hardware.threads))
        yield device


def trace(
    spec: RunSpec, hardware: Hardware, blocks: Blocks, kept: Collection[str], samples: Indices
) -> tuple[Counts, int]:
    """Trace a step on this rank's `samples`. Return its counts, and how many operators ran."""
    meter = Meter(hardware)
    phases = _Phases(meter)
    recipe = _thinned(spec.recipe, blocks, kept, phases)
    with _pretending(hardware, meter, spec.layout.size()) as device:
        mesh = init(str(spec.layout), device="cpu")
        for axis, share in _EXPOSED.items():
            if handle := mesh.group(axis)._handle:
                meter.exposed[handle.group_name] = share
        with meter.installed(is_host=bool(hardware.threads)):
            trainer = _OneStep(
                replace(spec, recipe=recipe, device=device, start=0, branch=None), mesh
            )
            trainer.samples = samples
            trainer.make_state()
            trainer.model.register_forward_pre_hook(phases.before_model, prepend=True)
            meter.period = "before"
            meter.enter("before")
            trainer.step(1, phases.update)
            meter.enter("done")
    return {key: n for key, n in meter.counts.items() if "setting up" not in key}, meter.operators
