"""What a run says: a live display on a terminal, and plain lines in a log."""

import logging
import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from datetime import timedelta
from statistics import median
from typing import Any, Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text
from torch import nn

from shoal.data import Mixture
from shoal.nn import parameter_count, trained_count
from shoal.report import History, describe_sources
from shoal.row_parameters import tables
from shoal.training.recipe import short_name
from shoal.training.run_spec import RunSpec

log = logging.getLogger("shoal")

_REDRAW_SECONDS = 0.25
_LOG_SECONDS = 10.0


def describe_length(spec: RunSpec) -> Iterator[str]:
    config, (unit, per_sample) = spec.config, spec.recipe.throughput_unit()
    samples, data = spec.steps * config.batch, spec.training
    yield "Base: {}; data: {}".format(*describe_sources(config.init_from, config.data))
    yield from spec.recipe.describe_data()
    yield (
        f"{spec.steps:,} steps of {config.batch * per_sample:,} {unit} make "
        f"{samples * per_sample:,} {unit}, or {samples / len(data):,.2f} epochs; "
        f"{len(spec.validation) * per_sample:,} {unit} for validation"
        + ", scored before the first step"
        * config._scores_first
    )
    if isinstance(data, Mixture):
        for path, part, share in zip(config.data, data.parts, data.shares, strict=True):
            yield f"  {share:.1%} from {path}, in {samples * share / len(part):,.2f} epochs"


def announce(spec: RunSpec, model: nn.Module) -> None:
    config, name = spec.config, short_name(spec.recipe.recipe_name)
    total, trained = parameter_count(model), trained_count(model)
    share = "all" if trained == total else f"{trained:,}"
    rows = " and a table's rows" * bool(tables(model))
    log.info(
        f"Training {name} with {total:,} parameters{rows}, {share} trained, on {spec.layout} "
        f"({spec.device.name}, {config.precision}); see {spec.run.path / 'report.html'}"
    )
    log.info("\n".join(describe_length(spec)))
    if spec.branch:
        log.info(f"Branching from {spec.branch}, on a {config.optim.describe(spec.steps)}")
    elif spec.start:
        log.info(f"Resuming after step {spec.start}")
    if spec.extends:
        log.info(f"Extending the run, on a new {config.optim.describe(spec.steps)}")


def conclude(spec: RunSpec, step: int, trained: bool) -> None:
    saved = spec.run.checkpoint(step)
    if step < spec.steps and spec.is_out_of_patience(step):
        log.info(
            f"Ended at step {step}, as {spec.config.patience} evaluation(s) in a row had no better "
            f"{spec.recipe.best_metric}; a higher --patience goes on: {saved}"
        )
    elif step < spec.steps:
        log.info(f"Stopped after step {step} of {spec.steps}; go on without --stop-at: {saved}")
    elif trained:
        log.info(f"Finished, with a peak of {spec.device.memory()[0] / 2**30:.1f} GiB: {saved}")
    else:
        log.info(f"{spec.run.path} has done its {step} steps; more --steps or --epochs extend it")
    if spec.config.keeps_best and (best := spec.run.best_step()) is not None:
        log.info(
            f"Other commands take the one with the best evaluation: {spec.run.checkpoint(best)}"
        )


def compare_with_start(spec: RunSpec, history: History, best_step: int | None) -> None:
    """Say whether training has helped the run's model: the best one, or else the latest."""
    name = spec.recipe.best_metric
    values = {
        line["step"]: line[name] for line in history.evaluations if line.get(name) is not None
    }
    if 0 in values and (step := best_step or max(values)) and step in values:
        gain = (values[0] - values[step]) * (-1 if spec.recipe.higher_is_better else 1)
        log.info(
            f"{name} was {_figure(values[0])} at step 0, and is {_figure(values[step])} at step "
            f"{step}" + ": training has not improved it" * (gain <= 0)
        )


def _figure(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.4f}"


class Progress:
    def __init__(self, spec: RunSpec, shown: bool) -> None:
        self._spec, self._last = spec, spec.last
        self._seconds: deque[float] = deque(maxlen=50)
        self._shown_at = -math.inf
        console = Console(highlight=False)
        animated = shown and console.is_interactive
        self._live = Live(console=console, auto_refresh=False) if animated else None

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def show(self, line: Mapping[str, Any]) -> None:
        """Take a line of metrics, of a step or of an evaluation."""
        step = line["step"]
        if "step_seconds" not in line:
            scores = (f"{name} {_figure(value)}" for name, value in line.items() if name != "step")
            log.info("  ".join([f"step {step}", *scores]))
            return
        self._seconds.append(line["step_seconds"])
        pause = _REDRAW_SECONDS if self._live else _LOG_SECONDS
        if step < self._last and time.monotonic() < self._shown_at + pause:
            return
        self._shown_at = time.monotonic()
        spec, config = self._spec, self._spec.config
        unit, per_sample = spec.recipe.throughput_unit()
        seconds, summary = median(self._seconds), spec.recipe.progress_lines(line)
        figures = [f"step {step}/{spec.steps}", f"loss {_figure(line['loss'])}"]
        # The first step also compiles the kernels, and says nothing about speed.
        if len(self._seconds) > 2:
            figures.append(f"{config.batch * per_sample / seconds:,.0f} {unit}/s")
            figures.append(f"{timedelta(seconds=round((self._last - step) * seconds))} left")
        if self._live is None:
            log.info("  ".join([*figures, *summary[:1]]))
            return
        top = Table.grid(padding=(0, 2))
        top.add_row(ProgressBar(spec.steps, step, width=16), Text("  ".join(figures)))
        self._live.update(Group(top, *(Text(row, no_wrap=True) for row in summary)), refresh=True)
