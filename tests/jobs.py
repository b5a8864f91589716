"""A shoal command that runs in the background, for a test to disturb."""

import ctypes
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

import psutil
import pytest

from tests.runs import words

APART = ["unshare", "--user", "--map-root-user", "--mount"]


def require_namespaces():
    mounting = [*APART, "mount", "-t", "tmpfs", "none", tempfile.gettempdir()]
    if not shutil.which(APART[0]) or subprocess.run(mounting, timeout=20).returncode:
        pytest.skip("mount namespaces cannot be made here")


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def adopting_orphans():
    """A process whose parent did not wait for it then stays listed, however soon it dies."""
    if sys.platform != "linux":
        pytest.skip("only Linux lets a process adopt orphans")
    prctl, set_child_subreaper = ctypes.CDLL(None).prctl, 36
    assert prctl(set_child_subreaper, 1, 0, 0, 0) == 0
    try:
        yield
    finally:
        prctl(set_child_subreaper, 0, 0, 0, 0)


class Job:
    def __init__(self, log, *parts, prefix=(), **options):
        self._log = log
        with log.open("w") as file:
            self.process = psutil.Popen(
                [*prefix, sys.executable, "-m", *words(*parts)],
                stdout=file, stderr=subprocess.STDOUT, start_new_session=True, **options,
            )  # fmt: skip

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            for process in filter(is_alive, [*self.family(), self.process]):
                process.kill()
            self.process.wait()

    @property
    def output(self):
        return self._log.read_text()

    def family(self):
        return self.process.children(recursive=True)

    def rank(self, rank):
        return next(
            p
            for p in filter(is_alive, self.family())
            if p.name() == f"shoal-rank-{rank}" or p.environ().get("RANK") == str(rank)
        )

    def reach(self, out, steps):
        """Wait for that many more lines of metrics."""

        def lines():
            assert self.process.poll() is None, self.output
            path = out / "metrics.jsonl"
            return path.read_text().count("\n") if path.exists() else 0

        wanted = lines() + steps
        until(lambda: lines() >= wanted)

    def wait(self):
        return self.process.wait(120)
