"""A training run in the background: its processes, its progress and its result."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from safetensors.numpy import load_file

PATIENCE = 240


class Run:
    def __init__(self, options: str, folder: Path, log: Path, variables: dict[str, str]) -> None:
        self._words = [*options.split(), "--out", str(folder)]
        self.folder, self._log, self._variables = folder, log, variables
        self.start()

    def start(self) -> None:
        with self._log.open("w") as log:
            self.launcher = psutil.Popen(
                [sys.executable, "-m", "shoal", "train", *self._words],
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | self._variables,
                start_new_session=True,
            )

    def close(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self.launcher.kill()

    @property
    def output(self) -> str:
        return self._log.read_text()

    def require(self, holds: object, otherwise: str) -> None:
        if not holds:
            raise SystemExit(f"{self.folder.name}: {otherwise}:\n{self.output}")

    def lines(self) -> list[str]:
        path = self.folder / "metrics.jsonl"
        return path.read_text().split("\n")[:-1] if path.exists() else []

    def last_step(self) -> int:
        return json.loads(self.lines()[-1])["step"]

    def saved_step(self) -> int:
        return int(max(self.folder.glob("checkpoints/step-*")).name.removeprefix("step-"))

    def is_saving(self) -> bool:
        return any(self.folder.glob("checkpoints/.step-*.partial"))

    def until(self, condition: Callable[[], Any]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            on_time = self.launcher.poll() is None and time.monotonic() < deadline
            self.require(on_time, "the run ended too early, or hung")
            time.sleep(0.002)

    def until_a_new_step(self) -> None:
        """A step that is done again has other timings, and so another line."""
        seen = set(self.lines())
        self.until(lambda: set(self.lines()) - seen)

    def processes(self, kind: str) -> list[psutil.Process]:
        found = []
        for child in self.launcher.children(recursive=True):
            with suppress(psutil.Error):
                is_worker = child.name().startswith("shoal-rank") and is_alive(child)
                found += [child] * ("serve" in child.cmdline() if kind == "server" else is_worker)
        return found

    def until_gone(self, family: list[psutil.Process]) -> None:
        deadline = time.monotonic() + 60
        while left := list(filter(is_alive, family)):
            self.require(time.monotonic() < deadline, f"{left} stayed behind")
            time.sleep(0.01)

    def outcome(self) -> tuple[list[dict[str, Any]], dict[str, bytes]]:
        """The metrics less their timings, and every byte of the last checkpoint's values."""
        family = self.launcher.children(recursive=True)
        self.require(self.launcher.wait(PATIENCE) == 0, "the run failed")
        self.until_gone(family)
        self.require(not [*self.folder.rglob(".*.partial")], "a partial file stayed behind")
        lines = [
            {name: value for name, value in line.items() if not name.endswith("_seconds")}
            for line in map(json.loads, self.lines())
        ]
        last, values = max(self.folder.glob("checkpoints/step-*")), {}
        pages = [load_file(path) for path in last.glob("*-table-*")]
        for name in pages[0] if pages else ():
            order = np.concatenate([page["id"] for page in pages]).argsort()
            values[name] = np.concatenate([page[name] for page in pages])[order].tobytes()
        for path in last.glob("rank-?????.safetensors"):
            values[path.name] = path.read_bytes()
        return lines, values


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
