"""Kills a worker, a server or the launcher at random moments, and checks that nothing changes."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from safetensors.numpy import load_file

TEXT = "--seq-len 32 --vocab-size 512 --model.hidden 32 --model.layers 2 --model.heads 2"
RUNS = {
    "gpt": f"gpt {TEXT} --model.experts 4 --model.expert-hidden 32 --layout ep=2",
    "ernie": f"ernie {TEXT} --model.ffn-hidden 64 --layout pp=2",
    "ctr": "ctr --batch 256 --layout dp=2 --servers 2 --mode sync",
    "fno": "fno --preset tiny --grid 32 --layout fsdp=2",
}
MOMENTS = ("mid-save", "mid-step", "mid-save", "mid-step", "start-up")
STEPS_PER_KILL, PATIENCE = 20, 240


class Kill(NamedTuple):
    victim: str
    moment: str
    recovery: float
    """Seconds until the next step was done."""


class Run:
    def __init__(self, recipe: str, steps: int, folder: Path) -> None:
        options = f"--steps {steps} --checkpoint-every 4 --eval-every 15 --val-limit 32"
        self._words = f"{RUNS[recipe]} {options} --device cpu --max-restarts 99".split()
        self.folder, self._log = folder, folder.with_suffix(".log")
        self.start()

    def start(self) -> None:
        command = [sys.executable, "-m", "shoal", "train", *self._words, "--out", str(self.folder)]
        with self._log.open("a") as log:
            self.launcher = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)

    def lines(self) -> list[str]:
        path = self.folder / "metrics.jsonl"
        return path.read_text().split("\n")[:-1] if path.exists() else []

    def is_saving(self) -> bool:
        return any(self.folder.glob("checkpoints/.step-*.partial"))

    def until(self, condition: Callable[[], Any]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if self.launcher.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"the run ended or hung too early:\n{self._log.read_text()}")
            time.sleep(0.002)

    def until_a_new_step(self) -> None:
        """A step that is done again has other timings, and so another line."""
        seen = set(self.lines())
        self.until(lambda: set(self.lines()) - seen)

    def processes(self, kind: str) -> list[psutil.Process]:
        found = []
        for child in self.launcher.children(recursive=True):
            with suppress(psutil.Error):
                found += [child] * (("serve" if kind == "server" else "train") in child.cmdline())
        return found

    def kill(self, victim: str, draw: random.Random) -> None:
        """Returns once every process of this attempt has gone."""
        family = self.launcher.children(recursive=True)
        (self.launcher if victim == "launcher" else draw.choice(self.processes(victim))).kill()
        deadline = time.monotonic() + 60
        while left := list(filter(is_alive, family)):
            if time.monotonic() > deadline:
                raise SystemExit(f"{left} stayed behind")
            time.sleep(0.01)
        if victim == "launcher":
            self.launcher.wait()
            self.start()

    def outcome(self) -> tuple[list[dict[str, Any]], dict[str, bytes]]:
        """The metrics less their timings, and every byte of the last checkpoint's values."""
        if self.launcher.wait(PATIENCE):
            raise SystemExit(f"the run failed:\n{self._log.read_text()}")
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


def disturb(run: Run, plans: list[tuple[str, str]], draw: random.Random) -> list[Kill]:
    kills = []
    for number, (victim, moment) in enumerate(plans):
        if moment == "start-up":
            run.until(lambda: len(run.processes("worker")) == 2)
            run.kill("worker", draw)  # To get to a start-up; it is not counted.
            run.until(lambda victim=victim: victim == "launcher" or run.processes(victim))
            time.sleep(draw.uniform(0, 1.5))
        else:
            due = number * STEPS_PER_KILL + draw.randrange(1, STEPS_PER_KILL)
            run.until(lambda due=due: len(run.lines()) >= due)
            time.sleep(draw.uniform(0, 0.02))
            if moment == "mid-save":
                run.until(run.is_saving)
        began = time.monotonic()
        run.kill(victim, draw)
        moment = "mid-save" if run.is_saving() else moment.replace("save", "step")
        run.until_a_new_step()
        kills.append(Kill(victim, moment, time.monotonic() - began))
    return kills


def trial(recipe: str, count: int, seed: int, folder: Path) -> list[Kill]:
    draw, steps = random.Random(f"{seed} {recipe}"), (count + 3) * STEPS_PER_KILL
    victims = ["worker", "launcher", "server"][: 3 if recipe == "ctr" else 2]
    draw.shuffle(victims)
    plans = [(victims[n % len(victims)], MOMENTS[n % len(MOMENTS)]) for n in range(count)]
    runs = [Run(recipe, steps, folder / f"{recipe}-calm")]
    try:
        expected = runs[0].outcome()
        runs.append(Run(recipe, steps, folder / f"{recipe}-disturbed"))
        kills = disturb(runs[1], plans, draw)
        for kind, ours, theirs in zip(
            ("metrics", "weights"), runs[1].outcome(), expected, strict=True
        ):
            if ours != theirs or not ours:
                raise SystemExit(f"{recipe}: the {kind} differ after {kills}")
    finally:
        for run in runs:
            with suppress(psutil.NoSuchProcess):
                run.launcher.kill()
    return kills


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--recipes", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    columns = ("worker", "server", "launcher", "mid-save", "start-up")
    print(f"| Recipe | {' | '.join(columns)} | Recovery (s) | Result |\n{'|---' * 8}|")
    with tempfile.TemporaryDirectory() as folder:
        for place, recipe in enumerate(options.recipes):
            count = len(range(place, options.kills, len(options.recipes)))
            kills = trial(recipe, count, options.seed, Path(folder))
            counts = " | ".join(str(sum(name in kill for kill in kills)) for name in columns)
            times = [kill.recovery for kill in kills]
            spread = f"{statistics.median(times):.1f} ({min(times):.1f} to {max(times):.1f})"
            print(f"| {recipe} | {counts} | {spread} | identical |", flush=True)


if __name__ == "__main__":
    main()
