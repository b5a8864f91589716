"""One step of training."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from shoal.batches import inputs_for
from shoal.checkpoint import Manifest, load_in, read_tables
from shoal.data import Samples, training_order
from shoal.distributed import Mesh, seconds_waited
from shoal.errors import ShoalError
from shoal.optim import Offloaded
from shoal.parallel import FIRST_STEPS, MeshAware, clip_grad_norm_, forward_backward, round_weights
from shoal.row_parameters import tables
from shoal.training.evaluation import evaluate, own_share
from shoal.training.loss_scale import LossScale
from shoal.training.mfu import MFU
from shoal.training.model import placed_model
from shoal.training.run_spec import RunSpec
from shoal.training.splits import corpora_in


class Trainer:
    """The model and optimizer of a planned run, as they were at `spec.start`."""

    checked_steps: float = FIRST_STEPS
    """For how many steps the engine looks for what a split would change."""

    def __init__(self, spec: RunSpec, mesh: Mesh, verified: bool = False) -> None:
        self.spec, self.mesh, config = spec, mesh, spec.config
        checkpoint, extra = spec.first_checkpoint(), {}
        self.model = placed_model(
            spec.recipe, mesh, initialise=checkpoint is None, checked_steps=self.checked_steps
        )
        self.optimizer = spec.recipe.build_optimizer(self.model)
        for group in self.optimizer.param_groups:
            if config.optim.lr and group["lr"] != config.optim.lr:
                group.setdefault("ratio", group["lr"] / config.optim.lr)
        if "optimizer" in config.offload:
            self.optimizer = Offloaded(self.optimizer)
        self._mfu = MFU(spec, self.model, mesh)
        self.figures: dict[str, Any] = {}
        self._ahead: dict[int, tuple[Any, Any]] = {}
        self._tables = tables(self.model).values()
        if checkpoint is not None:
            optimizer = self.optimizer if spec.start else None
            extra = load_in(mesh.group(), checkpoint, self.model, optimizer, verified)
        elif self._tables and (
            source := spec.recipe.init_checkpoint
        ):  # The recipe has converted the rest.
            read_tables(source, Manifest.read(source), tables(self.model), mesh.group())
        scaling = (spec.start and extra.get("loss_scale")) or {"scale": config.loss_scale}
        self.best: list[Any] | None = None
        """The best evaluation's metric, negated if higher is better, and its step."""
        self._since_best = 0
        if spec.start and not spec.branch and config.keeps_best:
            self.best, self._since_best = extra.get("best"), extra.get("since_best", 0)
        self._scale = LossScale(spec.device, **scaling) if config.precision == "fp16" else None

    def step(self, step: int, inspect: Callable[[], None] = lambda: None) -> dict[str, Any]:
        """Train on the batch of `step`, counted from 1, and return its line of metrics.

        `inspect` is called while the gradients are as backward left them.
        """
        spec, recipe = self.spec, self.spec.recipe
        began, lr = time.perf_counter(), recipe.scheduled_rate(step, spec.steps)
        batch = self._ahead.pop(step, None) or self._batch(step)
        recipe.begin_step(self.model, step, spec.steps)
        data_seconds, waited = time.perf_counter() - began, seconds_waited()
        for update in range(recipe.updates_per_step):
            round_weights(self.model)
            batch = recipe.complete_batch(self.model, batch)
            values = self._learn(batch, step, lr, (lambda: None) if update else inspect)
        own = recipe.step_metrics(self.model, step)
        return {
            "step": step,
            **values,
            "lr": lr,
            "step_seconds": time.perf_counter() - began,
            "data_seconds": data_seconds,
            "communication_seconds": seconds_waited() - waited,
            "peak_seconds": self._mfu.seconds,
            **own,
        }

    def _learn(
        self, batch: tuple[Any, Any], step: int, lr: float, inspect: Callable[[], None]
    ) -> dict[str, Any]:
        """Update the weights once, and return the losses and the gradient's norm."""
        spec, config, recipe, scale = self.spec, self.spec.config, self.spec.recipe, self._scale
        with self._mfu.counting():
            losses = forward_backward(
                self.model,
                batch,
                recipe.loss,
                count=recipe.counts,
                micro_batch=config.micro_batch,
                seed=config.seed,
                step=step,
                autocast=partial(config.autocast, spec.device),
                scale_loss=scale.scaled if scale else lambda loss: loss,
            )
        if self.mesh.device != torch.device("cpu") and step < spec.last and not self._ahead:
            self._fetch_ahead(step + 1)
        sound = scale is None or scale.unscale(self.model)
        inspect()
        grad_norm = clip_grad_norm_(self.model, config.optim.clip or math.inf)
        figures = torch.stack([*losses.values(), grad_norm]).tolist()
        values: dict[str, Any] = dict(zip([*losses, "grad_norm"], figures, strict=True))
        if scale is None:
            _require_finite(values, step)
        else:
            values["loss_scale"] = scale.scale
            sound = scale.settle(
                sound and all(map(math.isfinite, values.values())), self.mesh.group()
            )
        if sound:
            self._update(lr)
        else:
            values = self._skip(values)
        spec.device.clear_gradients(self.optimizer)
        return values

    def _batch(self, step: int) -> tuple[Any, Any]:
        config, samples = self.spec.config, self.spec.training
        start, stop = (step - 1) * config.batch, step * config.batch
        indices, epochs = training_order(samples, start, stop, config.seed)
        return samples.batch(own_share(indices, self.mesh), own_share(epochs, self.mesh))

    def _fetch_ahead(self, step: int) -> None:
        """Load a step's batch while the device works. The host keeps the targets to count."""
        with suppress(ShoalError):  # Its own step meets the mistake again, after a checkpoint.
            inputs, targets = self._batch(step)
            self._ahead = {step: (inputs_for(self.model, inputs, self.mesh.device), targets)}

    def _update(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group.get("ratio", 1)
        self.optimizer.step()
        for table in self._tables:
            table._step()

    def _skip(self, values: dict[str, float]) -> dict[str, Any]:
        for module in self.model.modules():
            if isinstance(module, MeshAware):
                module._skip_step()
        return {**_finite(values), "skipped": True}

    def _evaluate(self, samples: Samples) -> tuple[dict[str, Any], torch.Tensor | None]:
        for table in self._tables:
            table._flush()
        return evaluate(self.spec.recipe, self.model, samples, self.mesh)

    def test(self) -> dict[str, Any]:
        if (samples := self.spec.test) is None:
            return {}
        scores = self._evaluate(samples)[0]
        scores |= self.spec.recipe.task_scores(self.model, samples, self.spec.config.test_data)
        return {name.replace("val_", "test_", 1): score for name, score in scores.items()}

    def validate(self, step: int) -> dict[str, Any]:
        """Return an evaluation's line of metrics.

        That of step 0 is only the yardstick for later ones. No checkpoint has its model, so it is
        never the best, and it does not stop a run whose untrained model overflows.
        """
        recipe, samples = self.spec.recipe, self.spec.validation
        is_yardstick = not step and not recipe.config._scores_first
        scores, observations = self._evaluate(samples)
        _require_finite({} if is_yardstick else scores, step)
        scores |= recipe.task_scores(self.model, samples, recipe.config.val_data)
        for name, part in corpora_in(samples, recipe.config).items():
            scores[f"val_loss_{name}"] = self._evaluate(part)[0]["val_loss"]
        if is_yardstick:
            return {"step": step, **_finite(scores)}
        self.figures = recipe.report_figures(self.model, samples, observations)
        if step == self.spec.steps and not recipe.config.keeps_best:
            scores |= self.test()
        if recipe.config.keeps_best:
            figure = scores[recipe.best_metric] * (-1 if recipe.higher_is_better else 1)
            self.best = min(self.best or [math.inf], [figure, step])
            self._since_best = 0 if self.best[1] == step else self._since_best + 1
        return {"step": step, **scores}

    @property
    def is_out_of_patience(self) -> bool:
        return self._since_best >= (self.spec.config.patience or math.inf)

    def test_best(self) -> dict[str, Any]:
        """Load the best checkpoint, which must have been written, and score it on the test data."""
        assert self.best is not None
        load_in(self.mesh.group(), self.spec.run.checkpoint(self.best[1]), self.model)
        return self.test()

    def state(self, step: int) -> dict[str, Any]:
        """Return what a checkpoint holds besides the model and the optimizer."""
        scale = {"loss_scale": self._scale.state()} if self._scale else {}
        best = {"best": self.best, "since_best": self._since_best} if self.best else {}
        return {"step": step, "fingerprints": self.spec.fingerprints, **scale, **best}


def _finite(values: dict[str, Any]) -> dict[str, Any]:
    """Put None in place of each number that JSON does not have."""
    return {k: v if v is None or math.isfinite(v) else None for k, v in values.items()}


def _require_finite(values: dict[str, Any], step: int) -> None:
    for name, value in values.items():
        if value is not None and not math.isfinite(value):
            raise ShoalError(
                f"{name} is {value} at step {step}, so the run stopped without saving it; try a "
                "lower --optim.lr, in a new run or with --init-from this one."
            )
