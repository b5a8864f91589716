"""The process that follows a run's metrics.jsonl, and sends each line once to a tracker."""

import json
import os
import re
import select
import socket
import sys
import time
import traceback
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from shoal.children import follow_parent, name_process
from shoal.report.history import scalars
from shoal.report.run import Run
from shoal.report.trackers import FOLDER
from shoal.writing import write_text

_POLL_SECONDS, _RETRY_SECONDS = 1, 60
_LINES_AT_ONCE = 100

Lines = list[dict[str, Any]]


@dataclass
class _Tracked:
    """What a resumed run needs to go on in the same tracked run.

    It has no server or account, as a run folder may be a stranger's.
    """

    version: int = 1
    id: str | None = None
    project: str | None = None
    sent: list[int] = field(default_factory=list)
    """The `_place` of the last line that the tracker has."""

    @classmethod
    def read(cls, path: Path) -> "_Tracked":
        try:
            return cls(**json.loads(path.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return cls()


def _place(line: dict[str, Any]) -> list[int]:
    """Order the lines: a step's own, then its evaluation, then that on the test data."""
    is_validation = any(name.startswith("val_") for name in line)
    return [line["step"], 0 if "step_seconds" in line else 1 if is_validation else 2]


class _Wandb:
    def __init__(self, folder: Path, options: dict[str, Any], tracked: _Tracked) -> None:
        import wandb

        tracked.id = tracked.id or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        tracked.project = tracked.project or os.environ.get("WANDB_PROJECT") or "shoal"
        self._run = wandb.init(
            id=tracked.id,
            project=tracked.project,
            name=os.environ.get("WANDB_NAME") or folder.name,
            dir=os.environ.get("WANDB_DIR") or folder,
            resume="allow",
            reinit="finish_previous",
            # They would be this process's, and not the training's.
            settings=wandb.Settings(console="off", save_code=False),
        )
        self._run.config.update(options, allow_val_change=True)
        self.address = str(Path(self._run.dir).parent if self._run.offline else self._run.url)

    def send(self, lines: Lines) -> None:
        for line in lines:
            self._run.log(scalars(line), step=line["step"])

    def finish(self, has_failed: bool) -> None:
        self._run.finish(int(has_failed))


class _MLflow:
    def __init__(self, folder: Path, options: dict[str, Any], tracked: _Tracked) -> None:
        import mlflow
        from mlflow.entities import Param, RunTag

        client = self._client = mlflow.MlflowClient()
        if (run := self._earlier(tracked.id)) is None:
            number = os.environ.get("MLFLOW_EXPERIMENT_ID")
            name = None if number else os.environ.get("MLFLOW_EXPERIMENT_NAME") or "shoal"
            experiment = mlflow.set_experiment(name, number).experiment_id
            run = client.create_run(experiment, run_name=folder.name)
            tracked.id, tracked.sent = run.info.run_id, []
        self._id, known = run.info.run_id, run.data.params
        client.update_run(self._id, "RUNNING")
        # A parameter cannot change there, as --steps does in a run that is extended.
        texts = {name: str(value) for name, value in options.items()}
        client.log_batch(
            self._id,
            params=[Param(k, text) for k, text in texts.items() if k not in known],
            tags=[RunTag(k, text) for k, text in texts.items() if known.get(k, text) != text],
        )
        store = re.sub(r"//[^/]*@", "//", mlflow.get_tracking_uri())  # Less any password.
        self.address = f"run {self._id} in {store.partition('?')[0]}"

    def _earlier(self, run_id: str | None) -> Any:
        """Return that run, unless it is in another store or has been deleted."""
        from mlflow.exceptions import MlflowException

        try:
            run = run_id and self._client.get_run(run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def send(self, lines: Lines) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        metrics = [
            Metric(re.sub(r"[^\w .-]", "_", name), value, now, line["step"])
            for line in lines
            for name, value in scalars(line).items()
        ]
        self._client.log_batch(self._id, metrics)

    def finish(self, has_failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if has_failed else "FINISHED")


class _Training:
    """The process that trains, which sends one byte as it ends: 1 if it has failed."""

    def __init__(self, descriptor: int) -> None:
        self._channel, self._last_word = socket.socket(fileno=descriptor), b""

    def tell(self, kind: str, text: str = "") -> None:
        self._channel.sendall(f"{kind} {' '.join(text.split()):.400}\n".encode(errors="replace"))

    def has_ended(self, within: float = 0) -> bool:
        if not self._last_word and select.select([self._channel], [], [], within)[0]:
            self._last_word = self._channel.recv(1) or b"1"
        return bool(self._last_word)

    @property
    def has_failed(self) -> bool:
        return self._last_word == b"1"


def _follow(path: Path, training: _Training) -> Iterator[Lines]:
    """Give the file's whole lines as they come, until training has ended."""
    with path.open("rb") as file:
        while True:
            has_ended, lines = training.has_ended(), Lines()
            while len(lines) < _LINES_AT_ONCE and (text := file.readline()):
                if not text.endswith(b"\n"):
                    file.seek(-len(text), os.SEEK_CUR)
                    break
                lines.append(json.loads(text))
            yield lines
            if len(lines) < _LINES_AT_ONCE:
                if has_ended:
                    return
                training.has_ended(within=_POLL_SECONDS)


def _send(name: str, folder: Path, training: _Training) -> None:
    run, path = Run.read(folder), folder / FOLDER / f"{name}.json"
    counts = {"parameters": run.facts.parameters, "trained-parameters": run.facts.trained}
    tracked, kind = _Tracked.read(path), _Wandb if name == "wandb" else _MLflow
    tracker = kind(folder, run.values | counts, tracked)
    write_text(path, json.dumps(asdict(tracked)))
    training.tell("tracking", tracker.address)
    for lines in _follow(folder / "metrics.jsonl", training):
        # After a crash, the steps since the checkpoint are done again, with the same results.
        if new := [line for line in lines if _place(line) > tracked.sent]:
            tracker.send(new)
            tracked.sent = _place(new[-1])
            write_text(path, json.dumps(asdict(tracked)))
            training.tell("sent")
    tracker.finish(training.has_failed)


def main(name: str, folder: str, descriptor: str) -> None:
    follow_parent()
    name_process(f"shoal-{name}")
    training, has_told = _Training(int(descriptor)), False
    while True:
        is_last_try = training.has_ended()
        try:
            return _send(name, Path(folder).resolve(), training)
        except ImportError as error:
            traceback.print_exc()
            return training.tell("failed", f"{error}; pip install 'shoal[{name}]'")
        except Exception as error:
            traceback.print_exc()
            if not has_told:
                training.tell("failed", str(error).rstrip(". \n") or type(error).__name__)
            if is_last_try:
                return None
            has_told = True
            training.has_ended(within=_RETRY_SECONDS)


if __name__ == "__main__":
    main(*sys.argv[1:])
