"""A run's checkpoints: written in the background, and checked before the run resumes from one."""

import logging
import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.checkpoint import Base, Damaged, Draft, Manifest
from shoal.distributed import (
    AXES,
    Group,
    Mesh,
    failing_together,
    gather_integers,
    keeping_in_touch,
    results_of,
    taking_time,
)
from shoal.errors import PeerError, ShoalError
from shoal.exhaustion import memory_ran_out
from shoal.row_parameters import tables
from shoal.training.config import TrainConfig
from shoal.training.run_folder import RunFolder

log = logging.getLogger("shoal")


def damage_in(run: RunFolder, step: int, group: Group) -> str | None:
    def check() -> str | None:
        try:
            with keeping_in_touch(group):
                Manifest.read(run.checkpoint(step)).verify(run.checkpoint(step), group)
        except Damaged as damage:
            return damage.problem
        return None

    return next(filter(None, results_of(check, group)), None)


def sound_step(run: RunFolder, steps: list[int], group: Group) -> int:
    """Return the last of `steps` whose checkpoint is sound. The later ones are set aside."""
    problems: dict[int, str] = {}
    for step in reversed(steps):
        if (problem := damage_in(run, step, group)) is None:
            break
        problems[step] = problem
    else:
        if steps:
            raise run.without_sound_checkpoint(problems[steps[-1]])
        return 0
    with failing_together(group):
        for damaged, problem in problems.items() if group.rank == 0 else ():
            log.warning(f"{problem}; that checkpoint is now in {run.set_aside(damaged)}")
    return step


def _is_finite(values: Tensor) -> bool:
    """Say whether it is finite, by NumPy, as torch would start a second team of threads."""
    single = values.dtype in (torch.float32, torch.float64)
    return bool(np.isfinite((values if single else values.float()).numpy()).all())


class Checkpoints:
    """Saves a run's checkpoints in the background, one at a time.

    Leaving the context waits for it, unless a peer is lost.
    """

    def __init__(self, run: RunFolder, config: TrainConfig, mesh: Mesh, resumed: int) -> None:
        """Start keeping checkpoints.

        `resumed` is the step of the run's own checkpoint that it began from, or 0.
        """
        # A table's files are shared with the checkpoint before last, and never with the last, so
        # that a damaged file spares one of any two in a row.
        self._bases = deque[tuple[int, Base]](maxlen=1 if config.keep_checkpoints == 1 else 2)
        if resumed:
            self._bases.append((resumed, Base.at(run.checkpoint(resumed))))
        self._run, self._config, self._group = run, config, mesh._group(AXES, "checkpoints")
        # NCCL connects at first use, through a store that goes with a torchrun that is stopped.
        gather_integers([0], self._group)
        self._thread: threading.Thread | None = None
        self.error: Exception | None = None
        self.paused = 0.0
        """The seconds for which they have held training up."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        mistake = isinstance(error, ShoalError) and not isinstance(error, PeerError)
        if error is None or mistake or memory_ran_out(error):
            self.wait()

    def save(
        self,
        step: int,
        model: nn.Module,
        optimizer: Optimizer,
        extra: Mapping[str, Any],
        last: bool,
    ) -> None:
        began = time.perf_counter()
        self.wait()

        def is_kept(other: int) -> bool:
            every = self._config.keep_every
            return bool(every and other % every == 0) or other in extra.get("best", [])[1:]

        folder, bases = self._run.checkpoint(step), self._bases
        # One that is kept for good lends no files, and so in the end shares none.
        base = bases[0][1] if len(bases) == bases.maxlen and not is_kept(bases[0][0]) else None
        draft = Draft(folder, model, optimizer, extra, not last, base)
        buffers = {f"model/{name}" for name, _ in model.named_buffers(remove_duplicate=False)}

        def require_finite(key: str, values: Tensor) -> None:
            # A buffer, such as an attention mask, may be infinite on purpose.
            if key not in buffers and not _is_finite(values):
                raise ShoalError(
                    f"{key} is not finite after step {step}, so the run stopped without saving it; "
                    "try a lower learning rate, in a new run or with --init-from this one."
                )

        def write() -> None:
            try:
                with taking_time(self._group):
                    if self._group.rank == 0:
                        self._run.flush()
                draft.write(self._group, require_finite)
                with taking_time(self._group):
                    if tables(model):
                        bases.append((step, Base.at(folder)))
                    if self._group.rank == 0:
                        self._run.prune(self._config.keep_checkpoints, is_kept)
            except Exception as error:
                self.error = error

        self._thread = threading.Thread(target=write, name="shoal-checkpoint", daemon=True)
        self._thread.start()
        self.paused += time.perf_counter() - began

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        error, self._thread, self.error = self.error, None, None
        if error is not None:
            raise error
