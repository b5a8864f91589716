"""Traces rank 0 with all its blocks, for the waits and the graphs that a plan does not count."""

import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from stand_in import standing_in

import shoal
from shoal.cli.train import parse_recipe
from shoal.distributed.rendezvous import Place
from shoal.planning.fake_gpu import FAKE_DEVICE, FakeGPU
from shoal.planning.fakes import tensors_of
from shoal.planning.trace import one_rank_of
from shoal.training.run_spec import specify_run
from shoal.training.trainer import Trainer

_MOST_PASSES = 2


@dataclass(frozen=True)
class Trace:
    """Of a step after the first. Passes beyond the second add nothing new, and are left out."""

    passes: int
    peak: int
    sent: int
    moved: Counter[str]
    waits: Counter[str]
    routed: list[torch.Tensor]
    operators: Counter[str]
    """How often each was started, and each of Shoal's kernels. Views start nothing."""
    shapes: list[list[torch.Size]]
    """Of the tensors that each of those got and gave, in order."""
    graphs: int
    breaks: int
    """How often a compiled block's graph had to end before the block did."""


class _Counting(FakeGPU):
    def reset(self) -> None:
        super().reset()
        self.operators: Counter[str] = Counter()
        self.shapes: list[list[torch.Size]] = []

    def ran(self, func: Any, args: Any, kwargs: Any, out: Any) -> None:
        if not func.is_view:
            self.operators[args[0] if func.name() == "shoal::launch" else func.name()] += 1
            self.shapes.append([tensor.shape for tensor in tensors_of([args, kwargs, out])])


class _LaterSteps(Trainer):
    checked_steps = 0


def _second_step(trainer: Trainer, start: Callable[[], None]) -> None:
    trainer.step(1)
    start()
    trainer.step(2)


def trace(
    arguments: list[str], work: Callable[[Trainer, Callable[[], None]], None] = _second_step
) -> Trace:
    """For the arguments of `shoal train`. Other `work` is given what starts the count."""
    graphs, gpu = [], _Counting()

    def counting(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    # A kernel that computes nothing cannot be checked.
    trusted = mock.patch("shoal.ops.backends._is_sound", return_value=True)
    with tempfile.TemporaryDirectory() as folder, standing_in(FAKE_DEVICE), trusted:
        arguments = [*arguments, "--device", "cpu", "--out", folder]
        config = parse_recipe(arguments, "train")[1]
        layout = config.arrangement(None)
        at_once = (config.micro_batch or config.batch) * layout.size("dp", "fsdp", "ep")
        batch = min(config.batch, _MOST_PASSES * at_once)
        options = parse_recipe([*arguments, "--batch", str(batch)], "train")
        spec = specify_run(*options, Place(0, layout.size(), 0, 1), planned=True)
        spec.recipe.initial_value = lambda *_: 0.0
        torch.compiler.reset()
        counted = mock.patch("torch.compile", partial(torch.compile, backend=counting))
        with one_rank_of(layout.size()), counted:
            mesh = shoal.init(str(layout), device="cpu", dtensor_rules=False)
            with gpu.installed():
                work(_LaterSteps(spec, mesh), gpu.reset)
    passes = -(-batch // at_once)
    breaks = sum(graph.compile_subgraph_reason.graph_break for graph in graphs)
    counts = gpu.peak, gpu.sent, gpu.moved, gpu.waits, gpu.routed, gpu.operators, gpu.shapes
    return Trace(passes, *counts, len(graphs), breaks)
