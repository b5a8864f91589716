"""Kills, signals, fills the disk and cuts connections at random, and checks that nothing changes.

The disk is a small one in a mount namespace, so that kind needs Linux.
"""

import argparse
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from relay import Relay
from watched_run import PATIENCE, Run

TEXT = "--seq-len 32 --vocab-size 512 --model.hidden 32 --model.layers 2 --model.heads 2"
RUNS = {
    "gpt": f"gpt {TEXT} --model.experts 4 --model.expert-hidden 32 --layout ep=2",
    "ernie": f"ernie {TEXT} --model.ffn-hidden 64 --layout pp=2",
    "ctr": "ctr --batch 256 --layout dp=2 --servers 2 --mode sync",
    "ctr-remote": "ctr --batch 256 --layout dp=2 --mode sync",
    "fno": "fno --preset tiny --grid 32 --layout fsdp=2",
}
COMMON = "--checkpoint-every 4 --eval-every 15 --val-limit 32 --device cpu --max-restarts 999"
KINDS = ("kill", "signal", "disk", "cut")
SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
MOMENTS = ("mid-save", "mid-step", "mid-save", "mid-step", "start-up")
STEPS_PER_FAULT = 20
_INSIDE = "SHOAL_FAULTS_INSIDE"


class Fault(NamedTuple):
    kind: str
    moment: str
    recovery: float
    """Seconds until the next step was done."""


class Faults:
    """Each leaves the run going, or starting again."""

    def __init__(self, run: Run, relays: list[Relay], draw: random.Random) -> None:
        self.run, self._relays, self._draw = run, relays, draw

    def _ends_with(self, code: int, family: list[psutil.Process]) -> None:
        self.run.require(self.run.launcher.wait(PATIENCE) == code, f"the code is not {code}")
        self.run.until_gone(family)
        self.run.require("Traceback" not in self.run.output, "there is a traceback")

    def kill(self, victim: str | None = None) -> None:
        run, family = self.run, self.run.launcher.children(recursive=True)
        victims = ["launcher", "worker", *(["server"] if run.processes("server") else [])]
        if (victim := victim or self._draw.choice(victims)) == "launcher":
            run.launcher.kill()
            self._ends_with(-signal.SIGKILL, family)
            run.start()
        else:
            working = run.processes("worker") + run.processes("server")
            self._draw.choice(run.processes(victim)).kill()
            run.until_gone(working)

    def signal(self) -> None:
        run, family = self.run, self.run.launcher.children(recursive=True)
        number = signal.Signals[self._draw.choice(SIGNALS)]
        pids = (run.launcher.pid, -run.launcher.pid, self._draw.choice(run.processes("worker")).pid)
        os.kill(self._draw.choice(pids), number)
        self._ends_with(os.EX_TEMPFAIL, family)
        run.require(run.saved_step() == run.last_step(), f"{number.name} lost steps")
        run.start()

    def disk(self) -> None:
        """A little room may be left, so that any of the run's writes can be the one to fail."""
        run, family = self.run, self.run.launcher.children(recursive=True)
        filler, spare = run.folder.with_name("filler"), self._draw.choice((0, 0, 4096, 65536))
        with filler.open("wb", buffering=0) as file:
            while run.launcher.poll() is None:  # Checkpoints that are deleted make room.
                room = psutil.disk_usage(str(filler)).free - spare
                with suppress(OSError):
                    os.posix_fallocate(file.fileno(), file.seek(0, os.SEEK_END), room)
                time.sleep(0.01)
        self._ends_with(2, family)
        (message,) = (line for line in run.output.splitlines() if line.startswith("shoal: "))
        run.require(f"make room in {filler.parent}" in message, "the folder is not named")
        filler.unlink()
        run.start()

    def cut(self) -> None:
        relay, workers = self._draw.choice(self._relays), self.run.processes("worker")
        known = len(relay.ends)
        self._draw.choice((relay.cut, relay.silence))()
        self.run.until(lambda: len(relay.ends) > known)
        self.run.until_a_new_step()
        self.run.require(workers == self.run.processes("worker"), "a cut cost a restart")


def disturb(faults: Faults, kinds: list[str], draw: random.Random) -> Iterator[Fault]:
    run = faults.run
    for number, kind in enumerate(kinds):
        due = number * STEPS_PER_FAULT + draw.randrange(1, STEPS_PER_FAULT)
        run.until(lambda due=due: len(run.lines()) >= due)
        moment = draw.choice(MOMENTS[: -1 if kind == "cut" else None])
        if moment == "start-up":
            faults.kill("worker")  # To get to a start-up; it is not counted.
            run.until(lambda: len(run.processes("worker")) == 2)
        time.sleep(draw.uniform(0, 1.5 if moment == "start-up" else 0.02))
        if moment == "mid-save":
            run.until(run.is_saving)
        began = time.monotonic()
        getattr(faults, kind)()
        run.until_a_new_step()
        yield Fault(kind, moment, time.monotonic() - began)


@contextmanager
def remote_servers() -> Iterator[list[Relay]]:
    """Two servers that outlive the run, and must hold nothing after it."""
    from shoal.sparse import Servers
    from shoal.sparse.service.local import local_servers

    with local_servers(2, token="") as addresses, ExitStack() as stack:
        relays = [Relay(int(address.rpartition(":")[2])) for address in addresses]
        for relay in relays:
            stack.callback(relay.close)
        yield relays
        if tables := [table for each in Servers(addresses).stats() for table in each["tables"]]:
            raise SystemExit(f"{tables} stayed behind")


def trial(recipe: str, kinds: list[str], seed: int, disk: Path, log: Path) -> list[Fault]:
    draw, relays, variables = random.Random(f"{seed} {recipe}"), [], {"TMPDIR": str(disk)}
    options = f"{RUNS[recipe]} {COMMON} --steps {(len(kinds) + 3) * STEPS_PER_FAULT}"
    draw.shuffle(kinds)
    with ExitStack() as stack:
        if recipe == "ctr-remote":
            relays, variables["SHOAL_SHARED_MEMORY"] = stack.enter_context(remote_servers()), "0"
            options += f" --timeout 40 --servers {','.join(relay.address for relay in relays)}"

        def started(name: str) -> Run:
            stack.callback((run := Run(options, disk / name, log, variables)).close)
            return run

        expected, run = started(f"{recipe}-calm").outcome(), started(f"{recipe}-disturbed")
        done = list(disturb(Faults(run, relays, draw), kinds, draw))
        for what, ours, theirs in zip(("metrics", "weights"), run.outcome(), expected, strict=True):
            run.require(ours and ours == theirs, f"the {what} differ after {done}")
    return done


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", "--kills", type=int, default=200)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--recipes", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if "disk" in options.kinds and _INSIDE not in os.environ:
        command = ["unshare", "--user", "--map-root-user", "--mount", sys.executable, *sys.argv]
        os.execvpe(command[0], command, {**os.environ, _INSIDE: "1"})
    columns, shared = (*KINDS, "mid-save", "start-up"), set(Path("/dev/shm").glob("*"))
    print(f"| Recipe | {' | '.join(columns)} | Recovery (s) | Result |\n{'|---' * 9}|")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        (disk := Path(folder, "disk")).mkdir()
        if "disk" in options.kinds:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256m", "none", disk], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", disk])
        for place, recipe in enumerate(options.recipes):
            usable = [kind for kind in options.kinds if kind != "cut" or recipe == "ctr-remote"]
            count = len(range(place, options.faults, len(options.recipes)))
            if not (usable and count):
                continue
            kinds = [usable[number % len(usable)] for number in range(count)]
            done = trial(recipe, kinds, options.seed, disk, Path(folder, "log"))
            if left := set(Path("/dev/shm").glob("*")) - shared:
                raise SystemExit(f"{left} stayed behind")
            counts = " | ".join(str(sum(name in fault for fault in done)) for name in columns)
            times = [fault.recovery for fault in done]
            spread = f"{statistics.median(times):.1f} ({min(times):.1f} to {max(times):.1f})"
            print(f"| {recipe} | {counts} | {spread} | identical |", flush=True)


if __name__ == "__main__":
    main()
