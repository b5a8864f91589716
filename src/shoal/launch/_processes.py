"""Starts one process for each rank on this machine, and ends them all when one fails."""

import logging
import math
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from shoal._children import STORE_VARIABLE, start_child
from shoal.errors import _RESUME
from shoal.launch._signals import STOPPED, requests
from shoal.launch._worker import FOLDER_VARIABLE, Failure, first_failure

log = logging.getLogger("shoal")

_POLL_SECONDS = 0.05


def environment_of_one() -> dict[str, str]:
    """This process's environment, for a child that belongs to no group."""
    ranks = (
        "RANK",
        "WORLD_SIZE",
        "LOCAL_RANK",
        "LOCAL_WORLD_SIZE",
        STORE_VARIABLE,
        FOLDER_VARIABLE,
    )
    return {name: value for name, value in os.environ.items() if name not in ranks}


def launch(
    arguments: Sequence[str],
    processes: int,
    variables: Mapping[str, str] | None = None,
    *,
    restarts: int = 0,
    timeout: float = math.inf,
) -> Failure | None:
    """Run `python *arguments` once for each rank. Returns the failure that came first, if any.

    After a failure that is not the user's mistake, all of them start again, up to `restarts` times.
    """
    for attempt in range(1, restarts + 2):
        failure = _attempt(arguments, processes, variables or {}, timeout)
        if failure is None or failure.code != 1 or requests.signal or attempt > restarts:
            break
        cause = failure.message.removesuffix(f"; {_RESUME}")
        log.warning(f"Restart {attempt} of {restarts}, from the last checkpoint: {cause}")
    return failure


def _attempt(
    arguments: Sequence[str], processes: int, variables: Mapping[str, str], timeout: float
) -> Failure | None:
    with tempfile.TemporaryDirectory(prefix="shoal-") as folder:
        environment = {
            **os.environ,
            **variables,
            "WORLD_SIZE": str(processes),
            "LOCAL_WORLD_SIZE": str(processes),
            STORE_VARIABLE: str(Path(folder, "store")),
            FOLDER_VARIABLE: folder,
        }
        workers: list[subprocess.Popen[bytes]] = []
        try:
            for rank in range(processes):
                ranks = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                workers.append(start_child(arguments, environment | ranks))
            return _watch(workers, Path(folder), timeout)
        finally:
            for worker in workers:
                worker.kill()
            for worker in workers:
                worker.wait()


def _watch(workers: list[subprocess.Popen[bytes]], folder: Path, timeout: float) -> Failure | None:
    told, idle = False, [0.0] * len(workers)
    while True:
        codes = [worker.poll() for worker in workers]
        if any(code not in (None, 0, STOPPED) for code in codes):
            return _cause(codes, folder)
        if None not in codes:
            return first_failure(folder)
        if requests.signal and not told:
            told = True
            # A worker would take a Ctrl-C from us for the user's second.
            passed_on = signal.SIGTERM if requests.signal == signal.SIGINT else requests.signal
            for worker in workers:
                worker.send_signal(passed_on)
        # Peers name a stalled rank. This is for one that no peer is waiting for.
        ended = any(code is not None for code in codes)
        for rank, worker in enumerate(workers):
            late = codes[rank] is None and (ended or _is_stopped(worker))
            idle[rank] = idle[rank] + _POLL_SECONDS if late else 0.0
            if idle[rank] > 0.95 * timeout:
                return Failure(1, f"rank {rank} (pid {worker.pid}) has stalled; {_RESUME}")
        time.sleep(_POLL_SECONDS)


def _is_stopped(worker: subprocess.Popen[bytes]) -> bool:
    try:
        return bool(os.waitid(os.P_PID, worker.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT))
    except (AttributeError, ChildProcessError):  # macOS before Python 3.13; a child that has ended.
        return False


def _cause(codes: list[int | None], folder: Path) -> Failure:
    """Peers of a failed rank fail too, with errors about their connection that help nobody."""
    for rank, code in enumerate(codes):
        if code is not None and code < 0:
            return Failure(1, f"rank {rank} was killed ({signal.strsignal(-code)}); {_RESUME}")
    rank, code = next((r, code) for r, code in enumerate(codes) if code not in (None, 0, STOPPED))
    return first_failure(folder) or Failure(1, f"rank {rank} exited with code {code}; {_RESUME}")
