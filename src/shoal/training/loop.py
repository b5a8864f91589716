"""The training loop."""

import math
import shutil
import signal
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from shoal.distributed import Mesh, gather_integers, require_agreement, results_of, taking_time
from shoal.errors import ShoalError
from shoal.generation import RewardError
from shoal.launch import report_metrics, requests
from shoal.training.checkpoints import Checkpoints, sound_step
from shoal.training.options import to_table
from shoal.training.profile import Profile
from shoal.training.progress import Progress, announce, compare_with_start, conclude
from shoal.training.recorder import Recorder
from shoal.training.run_folder import RunFolder
from shoal.training.run_spec import RunSpec
from shoal.training.trainer import Trainer

_EVALUATIONS_OF_A_SHORT_RUN, _FEWEST_STEPS_BETWEEN = 4, 5


def train(spec: RunSpec, mesh: Mesh, deadline: float = math.inf) -> str | None:
    """Take the run from `spec.start` to its end, or to --stop-at. Every rank calls it.

    If a signal or the `deadline`, by `time.time`, ends it before that, it says so.
    """
    config, last = spec.config, spec.last
    with ExitStack() as stack:
        spec = _claim(spec, mesh, stack)
        if spec.start >= last:
            if mesh.rank == 0:
                spec.recipe.release_servers()
            conclude(spec, spec.start, trained=False)
            return None
        stack.enter_context(spec.recipe.connect_servers(mesh))
        trainer = Trainer(spec, mesh, verified=spec.start > 0 and not spec.branch)
        recorder = None
        with taking_time(mesh.group()):
            if mesh.rank == 0:
                _open_run(spec)
                recorder = stack.enter_context(Recorder(spec, trainer.model))
        announce(spec, trainer.model)
        progress = stack.enter_context(Progress(spec, shown=mesh.rank == 0))
        profile = stack.enter_context(Profile(spec, mesh.rank))
        resumed = 0 if spec.branch else spec.start
        checkpoints = stack.enter_context(Checkpoints(spec.run, config, mesh, resumed))

        def record(line: dict[str, Any]) -> None:
            if recorder:
                recorder.facts.figures.update(trainer.figures)
                recorder.facts.best_step = trainer.best[1] if trainer.best else None
                recorder.add(line)
                progress.show(line)
                report_metrics(line)

        saved = done = spec.start

        def save(step: int, leaving: bool) -> None:
            nonlocal saved
            if recorder:
                recorder.flush()
            checkpoints.save(step, trainer.model, trainer.optimizer, trainer.state(step), leaving)
            saved = step

        if not spec.start:
            record(trainer.validate(0))
        for step in range(spec.start + 1, last + 1):
            paused, checkpoints.paused = checkpoints.paused, 0.0
            try:
                with profile.step(step):
                    record({**trainer.step(step), "checkpoint_seconds": paused})
                done = step
                if config._scores_first:
                    if step == spec.steps and spec.test is not None:
                        record({"step": step, **trainer.test()})
                elif step == spec.steps or _due(step, _eval_every(spec)):
                    record(trainer.validate(step))
            except RewardError:  # All ranks raise it together, and between updates.
                if done > saved:
                    save(done, leaving=True)
                raise
            reason = _reason_to_stop(mesh, deadline, checkpoints)
            has_ended = step == spec.steps or trainer.is_out_of_patience
            leaving = has_ended or step == last or reason is not None
            is_kept = _due(step, config.keep_every) or (trainer.best and trainer.best[1] == step)
            if leaving or is_kept or _due(step, config.checkpoint_every):
                save(step, leaving)
            if leaving:
                break
        if has_ended and config.keeps_best and spec.test is not None:
            checkpoints.wait()
            record({"step": step, **trainer.test_best()})
    if step < last and not has_ended:
        return f"stopped by {reason}, and saved after step {step} of {spec.steps}"
    if recorder:
        compare_with_start(spec, recorder.history, recorder.facts.best_step)
    conclude(spec, step, trained=True)
    return None


def _eval_every(spec: RunSpec) -> int:
    """Return the steps between evaluations. The default is not stored, as a run may be extended."""
    if (given := spec.config.eval_every) is not None:
        return given
    share = max(-(-spec.steps // _EVALUATIONS_OF_A_SHORT_RUN), _FEWEST_STEPS_BETWEEN)
    return min(share, spec.recipe.usual_eval_every)


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _claim(spec: RunSpec, mesh: Mesh, stack: ExitStack) -> RunSpec:
    """Lock the run folder, and start from the last checkpoint that is sound."""
    run, group = spec.run, mesh.group()
    holdings = [f"a run folder at step {spec.start}", f"the data {spec.fingerprints}"]
    require_agreement("training", group, holdings)

    def lock() -> list[int]:
        stack.enter_context(run.lock())
        if max(steps := run.saved_steps(), default=0) != (0 if spec.branch else spec.start):
            raise ShoalError(f"another run has just trained in {run.path}; give the command again.")
        return steps

    steps = results_of(lock if mesh.rank == 0 else list, group)[0]
    start = spec.start if spec.branch else sound_step(run, steps, group)
    # A copy would work the data's fingerprints out again.
    return spec if start == spec.start else replace(spec, start=start)


def _open_run(spec: RunSpec) -> None:
    run = spec.run
    table = {name: value for name, value in to_table(spec.config).items() if name != "config"}
    with run.writing():
        run.clear_leftovers()
        run.write_config(spec.recipe.recipe_name, table)
        if spec.branch:
            shutil.copyfile(RunFolder.named(spec.branch).metrics, run.metrics)
        spec.recipe.keep_base(run)
        if spec.branch or not spec.start:
            before = {
                path: path.stat().st_mtime_ns for path in run.path.iterdir() if path.is_file()
            }
            spec.recipe.save_assets(run.path)
            files = (path for path in run.path.iterdir() if path.is_file())
            run.flush(run.path, *(p for p in files if before.get(p) != p.stat().st_mtime_ns))
        run.rewind_metrics(spec.start)


def _reason_to_stop(mesh: Mesh, deadline: float, checkpoints: Checkpoints) -> str | None:
    """Return why the run must stop early, if it must.

    It is the same on all ranks, whichever has heard a signal or has a clock that is ahead.
    """
    own = requests.signal, time.time() >= deadline, checkpoints.error is not None
    number, late, failed = map(max, zip(*gather_integers(own, mesh.group()), strict=True))
    if failed:
        checkpoints.wait()
    return signal.Signals(number).name if number else "--time-limit" if late else None
