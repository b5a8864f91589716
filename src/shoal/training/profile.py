"""--profile: a trace of a few steps, for Perfetto or chrome://tracing."""

import errno
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

import torch

from shoal.training.run_spec import RunSpec
from shoal.writing import replacing, writing

log = logging.getLogger("shoal")

_SKIPPED, _TRACED = 2, 3


class Profile:
    """Traces a few steps, after the first ones if the attempt is long enough."""

    def __init__(self, spec: RunSpec, rank: int) -> None:
        last = min(spec.start + _SKIPPED + _TRACED, spec.last)
        self._steps = (
            range(max(spec.start, last - _TRACED) + 1, last + 1)
            if spec.config.profile
            else range(0)
        )
        self._run, self._path = spec.run, spec.run.path / "profile" / f"rank-{rank:05}.json"
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        if step not in self._steps:
            yield
            return
        if step == self._steps[0]:
            self._stack.enter_context(self._tracing())
        with torch.profiler.record_function(f"step {step}"):
            yield
        if step == self._steps[-1]:
            self._stack.close()

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        with torch.profiler.profile(record_shapes=True) as profile:
            yield
        # The profiler puts the file's path into its JSON without escaping it.
        with tempfile.TemporaryDirectory() as folder:
            with writing("the trace", Path(folder).parent, "set TMPDIR"):
                profile.export_chrome_trace(trace := f"{folder}/trace.json")
                data = Path(trace).read_bytes()
                # It says nothing when the disk is full.
                if not data.rstrip().endswith(b"}"):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            with self._run.writing():
                self._path.parent.mkdir(exist_ok=True)
                with replacing(self._path) as file:
                    file.write(data)
        log.info(f"Wrote a trace for each rank to {self._path.parent}")
