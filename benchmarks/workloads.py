"""The MoE workloads, and Shoal's side of them.

Shoal is imported late, so that it adds nothing to the memory of a peer's process.
"""

from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import torch

COMMON = (
    "gpt --device cpu --batch 8 --seq-len 256 --vocab-size 4096 "
    "--model.hidden 256 --model.layers 4 --model.heads 4"
)
WORKLOADS = {
    "A": "--model.experts 8 --model.top-k 2 --model.expert-hidden 512",
    "B": "--model.experts 64 --model.top-k 8 --model.expert-hidden 128",
}


def arguments_of(options: str, data: str | None, folder: str | Path) -> list[str]:
    return [
        *f"{COMMON} {options}".split(),
        "--out",
        f"{folder}/run",
        *["--data", data] * bool(data),
    ]


def trainer_of(arguments: list[str]) -> Any:
    import shoal
    from shoal.cli.train import specify_command
    from shoal.distributed.rendezvous import Place
    from shoal.training.trainer import Trainer

    spec = specify_command(arguments, Place.from_environment())
    return Trainer(spec, shoal.init(str(spec.layout), device=spec.device.name, dtensor_rules=False))


def shoal_step(arguments: list[str]) -> Callable[[], object]:
    from shoal.devices.host import keep_freed_memory

    keep_freed_memory()
    trainer, steps = trainer_of(arguments), count(1)
    return lambda: trainer.step(next(steps))


def publish(arguments: list[str], folder: Path, steps: int) -> Any:
    """Write the initial model, and each step's batch and learning rate. Returns the trainer."""
    from shoal.data import Stored

    trainer = trainer_of(arguments)
    spec, named = trainer.spec, trainer.model.named_parameters()
    weights = {name: Stored.of(p.detach()) for name, p in named}
    folder.mkdir(exist_ok=True)
    spec.recipe.write_merged_model(weights, None, folder, folder)
    batches = [
        (*trainer._batch(step)[0].values(), spec.config.optim.learning_rate(step, spec.steps))
        for step in range(1, steps + 1)
    ]
    torch.save(batches, folder / "batches.pt")
    return trainer
