"""Everything that rank 0 writes about a run as it goes: metrics, events, the report, trackers."""

import time
from contextlib import suppress
from typing import Any, Self

from torch import nn

from shoal.errors import ShoalError
from shoal.nn import parameter_count, trained_count
from shoal.report import FACTS, Events, Run, Trackers, page
from shoal.training.run_spec import RunSpec
from shoal.writing import write_text

_REFRESH_SECONDS = 15


class Recorder:
    def __init__(self, spec: RunSpec, model: nn.Module) -> None:
        self._folder, self._run = spec.run, Run.read(spec.run.path)
        facts, (unit, per_sample) = self._run.facts, spec.recipe.throughput_unit()
        facts.parameters, facts.trained = parameter_count(model), trained_count(model)
        facts.unit, facts.per_step = unit, per_sample * spec.config.batch
        self.facts, self.history = facts, self._run.history
        with spec.run.writing():
            self._events = Events(spec.run.path / "tensorboard", spec.start)
        self._publish(_REFRESH_SECONDS)
        is_new = bool(spec.branch or not spec.start)
        self._trackers = Trackers(spec.run.path, spec.config.track, is_new, spec.config.timeout)
        self._due = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            # On a full disk, the error that ended the run is the one to show.
            with suppress(*[ShoalError] * (kind is not None)):
                self._publish(None)
        finally:
            self._trackers.close(has_failed=kind is not None)

    def add(self, line: dict[str, Any]) -> None:
        self._folder.append_metrics(line)
        self._run.history.add(line)
        self._events.add(line)
        if time.monotonic() > self._due:
            self._publish(_REFRESH_SECONDS)

    def flush(self) -> None:
        """Write the events out, since a checkpoint's steps are never recorded again."""
        with self._folder.writing():
            self._events.flush()

    def _publish(self, refresh: int | None) -> None:
        self.flush()
        with self._folder.writing():
            write_text(self._folder.path / FACTS, self._run.facts.to_json())
            write_text(self._folder.path / "report.html", page([self._run], refresh))
        self._due = time.monotonic() + _REFRESH_SECONDS
