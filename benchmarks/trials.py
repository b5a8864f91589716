"""Whole training runs of Shoal or of transformers, one on each core, for their final losses."""

import json
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from moe_peers import loss_of, mixtral
from workloads import publish, trainer_of

from shoal.devices.host import keep_freed_memory

OURS, PEER = "Shoal", "transformers"
_SPLITS = "--val-share 0.05 --test-share 0.05 --val-limit 192"


class Trial(NamedTuple):
    side: str
    options: str
    """Of shoal train, which the peer follows too."""
    data: str | None
    steps: int
    seed: int

    def arguments(self, folder: Path) -> list[str]:
        words = f"{self.options} {_SPLITS} --steps {self.steps} --seed {self.seed}".split()
        return [*words, "--out", str(folder / "run"), *(["--data", self.data] if self.data else [])]


class Peer:
    """transformers' Mixtral and torch's fused AdamW, behind the two calls of Shoal's trainer."""

    def __init__(self, arguments: list[str], folder: Path) -> None:
        self.ours = publish(arguments, folder, 0)
        self.model, self.optim = mixtral(folder), self.ours.spec.config.optim
        embedding = self.model.get_input_embeddings().weight
        rest = [p for p in self.model.parameters() if p is not embedding]
        groups = [
            {"params": [p for p in rest if p.dim() > 1], "weight_decay": self.optim.weight_decay},
            {"params": [p for p in rest if p.dim() == 1]},
            {"params": [embedding], "ratio": self.optim.embedding_ratio},
        ]
        betas = self.optim.beta1, self.optim.beta2
        self.optimizer = torch.optim.AdamW(groups, betas=betas, weight_decay=0, fused=True)

    def step(self, step: int) -> None:
        rate = self.optim.learning_rate(step, self.ours.spec.steps)
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group.get("ratio", 1)
        self.optimizer.zero_grad()
        loss_of(self.model, *self.ours._batch(step)[0].values()).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.optim.clip)
        self.optimizer.step()

    def validate(self, step: int) -> dict[str, float]:
        spec = self.ours.spec
        return {"val_loss": self._loss(spec.validation), "test_loss": self._loss(spec.test)}

    @torch.no_grad()
    def _loss(self, samples: Any) -> float:
        total, tokens = 0.0, 0
        for indices in np.array_split(np.arange(len(samples)), -(-len(samples) // 8)):
            batch, targets = samples.batch(indices)
            total += float(loss_of(self.model.eval(), *batch.values())) * int((targets >= 0).sum())
            tokens += int((targets >= 0).sum())
        return total / tokens


def _trainer(trial: Trial, folder: Path) -> Any:
    keep_freed_memory()
    arguments = trial.arguments(folder)
    return trainer_of(arguments) if trial.side == OURS else Peer(arguments, folder)


def step_of(trial: Trial, folder: Path) -> Callable[[], object]:
    trainer, steps = _trainer(trial, folder), count(1)
    return lambda: trainer.step(next(steps))


def _finish(trial: Trial) -> dict[str, float]:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        trainer = _trainer(trial, Path(folder))
        for step in range(1, trial.steps + 1):
            trainer.step(step)
        return trainer.validate(trial.steps)


class Trials:
    """Runs each trial once. `record` keeps their scores, one on each line, for a later start."""

    def __init__(self, record: Path | None) -> None:
        lines = record.read_text().splitlines() if record and record.exists() else []
        self._record = record
        self._scores = {Trial(*trial): scores for trial, scores in map(json.loads, lines)}

    def run(self, trials: list[Trial]) -> list[dict[str, float]]:
        new = [trial for trial in trials if trial not in self._scores]
        # All at once if they are few, so that no core waits for the last.
        workers, context = 1 + (os.cpu_count() or 1), multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(workers, context, max_tasks_per_child=1) as pool:
            for trial, scores in zip(new, pool.map(_finish, new), strict=True):
                self._scores[trial] = scores
                if self._record:
                    with self._record.open("a") as file:
                        print(json.dumps([trial, scores]), file=file)
        return [self._scores[trial] for trial in trials]
