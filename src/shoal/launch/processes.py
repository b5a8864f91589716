"""Starts one process for each rank on this machine, and ends them all when one fails."""

import logging
import math
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from shoal.children import PIPE_VARIABLE, STORE_VARIABLE, start_child
from shoal.errors import _RESUME
from shoal.launch.caller import caller_descriptors
from shoal.launch.signals import STOPPED, requests
from shoal.launch.warm_start import Forked, warm
from shoal.launch.worker import Failure, first_failure

log = logging.getLogger("shoal")

Worker = subprocess.Popen[bytes] | Forked

_POLL_SECONDS = 0.05
_KILLED = "(if the system lacked memory, lower --micro-batch or add --recompute)"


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
        failure = _attempt(arguments, processes, variables or {}, timeout, attempt > restarts)
        if failure is None or failure.code != 1 or requests.signal or attempt > restarts:
            break
        cause = failure.message.removesuffix(f"; {_RESUME}")
        log.warning(f"Restart {attempt} of {restarts}, from the last checkpoint: {cause}")
    return failure


def _attempt(
    arguments: Sequence[str], processes: int, variables: Mapping[str, str], timeout: float,
    is_last: bool,
) -> Failure | None:  # fmt: skip
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="shoal-"))
        environment = {
            **os.environ,
            **variables,
            "WORLD_SIZE": str(processes),
            "LOCAL_WORLD_SIZE": str(processes),
            STORE_VARIABLE: str(Path(folder, "store")),
        }
        workers: list[Worker] = []
        pipes = []
        try:
            for rank in range(processes):
                ours, theirs = os.pipe()
                stack.callback(os.close, ours)
                os.set_blocking(ours, False)
                pipes.append(ours)
                own = {"RANK": str(rank), "LOCAL_RANK": str(rank), PIPE_VARIABLE: str(theirs)}
                workers.append(_start(arguments, environment | own, theirs))
                os.close(theirs)
            if is_last:
                warm.end()
            return _watch(workers, pipes, timeout)
        finally:
            for worker in workers:
                worker.kill()
            for worker in workers:
                worker.wait()


def _start(arguments: Sequence[str], environment: Mapping[str, str], pipe: int) -> Worker:
    forked = warm.fork(arguments, environment, pipe)
    return forked or start_child(arguments, environment, pass_fds=[pipe, *caller_descriptors()])


def _watch(workers: list[Worker], pipes: list[int], timeout: float) -> Failure | None:
    told, idle = False, [0.0] * len(workers)
    while True:
        codes = [worker.poll() for worker in workers]
        if any(code not in (None, 0, STOPPED) for code in codes):
            return _cause(codes, pipes)
        if None not in codes:
            return first_failure(pipes)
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


def _is_stopped(worker: Worker) -> bool:
    try:
        return bool(os.waitid(os.P_PID, worker.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT))
    except (AttributeError, ChildProcessError):  # macOS before Python 3.13; a child that has ended.
        return False


def _cause(codes: list[int | None], pipes: list[int]) -> Failure:
    """Find the first cause. A failed rank's peers fail too, with errors that help nobody."""
    for rank, code in enumerate(codes):
        if code is not None and code < 0:
            how = _KILLED if -code == signal.SIGKILL else f"({signal.strsignal(-code)})"
            return Failure(1, f"rank {rank} was killed {how}; {_RESUME}")
    rank, code = next((r, code) for r, code in enumerate(codes) if code not in (None, 0, STOPPED))
    return first_failure(pipes) or Failure(1, f"rank {rank} exited with code {code}; {_RESUME}")
