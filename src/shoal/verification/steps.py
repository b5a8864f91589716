"""Runs the steps, on one process to record them and on the layout to measure against that."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from shoal.distributed import Mesh, broadcast, gather_json, local, named_tensors
from shoal.parallel import BatchNorm, placements
from shoal.training import RunSpec, Trainer
from shoal.verification.verdict import Measure, Report
from shoal.writing import writing

# Called with a step, a quantity, and this rank's part of that for each parameter.
Visitor = Callable[[int, str, Mapping[str, Tensor]], None]

_NOTES = "notes.json"


class _CheckedTrainer(Trainer):
    checked_steps = math.inf


def _run(trainer: Trainer, visit: Visitor) -> Iterator[dict[str, Any]]:
    parameters, buffers = dict(trainer.model.named_parameters()), _saved_buffers(trainer.model)
    visit(0, "initial value", {**parameters, **buffers})
    for step in range(1, trainer.spec.last + 1):
        before = {name: local(parameter).detach().clone() for name, parameter in parameters.items()}

        def gradients(step: int = step) -> None:
            named = parameters.items()
            visit(
                step,
                "gradient",
                {n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in named},
            )

        line = trainer.step(step, gradients)
        visit(step, "update", {n: local(p).detach() - before[n] for n, p in parameters.items()})
        visit(step, "buffer", _saved_buffers(trainer.model))
        yield line


def _saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    saved = model.state_dict(keep_vars=True)
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}


def _real(tensor: Tensor) -> Tensor:
    tensor = local(tensor).detach().cpu().resolve_conj()
    return (
        (torch.view_as_real(tensor) if tensor.is_complex() else tensor)
        .to(torch.float64, copy=True)
        .contiguous()
    )


def record(spec: RunSpec, mesh: Mesh, folder: Path) -> None:
    """Write what one process computes, and notes on what cannot be expected to agree."""

    def keep(step: int, quantity: str, tensors: Mapping[str, Tensor]) -> None:
        with writing("the run to compare with", folder.parent, "set TMPDIR"):
            values = {name: _real(t) for name, t in tensors.items()}
            save_file(values, folder / f"{step} {quantity}")

    with spec.recipe.connect_servers(mesh):
        trainer, states, notes = Trainer(spec, mesh), list[Tensor](), []
        trainer.model.register_forward_pre_hook(lambda *_: states.append(torch.get_rng_state()))
        trainer.model.register_forward_hook(lambda *_: states.append(torch.get_rng_state()))
        lines = list(_run(trainer, keep))
    modules = list(trainer.model.modules())
    stock_dropout = any(type(m).__module__ == nn.Dropout.__module__ and m.p for m in modules)
    if stock_dropout or not torch.equal(states[0], states[1]):
        notes.append(
            "The model draws from torch's generator, as nn.Dropout does. Such draws resume exactly "
            "but depend on the layout; turn them off to verify the rest."
        )
    if spec.config.micro_batch and any(isinstance(module, BatchNorm) for module in modules):
        notes.append("Batch norm under --micro-batch depends on the layout; leave that option out.")
    if getattr(spec.config, "mode", "sync") != "sync":
        notes.append("Only --mode sync follows one process.")
    (folder / _NOTES).write_text(json.dumps({"lines": lines, "notes": notes}))


def compare(spec: RunSpec, mesh: Mesh, folder: Path) -> Report:
    """Compare the steps with those recorded in `folder`, which only rank 0 reads.

    Every rank calls it and gets the report.
    """
    recorded = gather_json(
        mesh.rank == 0 and json.loads((folder / _NOTES).read_text()), mesh.group()
    )[0]
    report = Report(str(spec.layout), spec.config.precision, recorded["notes"])
    with spec.recipe.connect_servers(mesh):
        trainer = _CheckedTrainer(spec, mesh)
        every = placements(trainer.model)
        where = {name: every[tensor] for name, tensor in named_tensors(trainer.model)}

        def measure(step: int, quantity: str, tensors: Mapping[str, Tensor]) -> None:
            file = safe_open(folder / f"{step} {quantity}", "pt") if mesh.rank == 0 else None
            mine = {}
            for name, tensor in tensors.items():
                shape = [*where[name].shape, *[2] * tensor.is_complex()]
                expected = (
                    file.get_tensor(name) if file else torch.empty(shape, dtype=torch.float64)
                )
                expected = broadcast(expected.to(mesh.group()._device), 0, mesh.group()).cpu()
                if where[name].here:
                    mine[name] = Measure.of(
                        _real(tensor), expected[(index := where[name].index())], index
                    )
            everyones = gather_json(mine, mesh.group())
            parts = {n: [Measure(*each[n]) for each in everyones if n in each] for n in tensors}
            report.add_tensors(step, quantity, parts)

        for line, expected in zip(_run(trainer, measure), recorded["lines"], strict=True):
            report.add_step(line, expected)
    return report
