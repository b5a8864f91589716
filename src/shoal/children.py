"""Child processes that take no signal before they are ready, and never outlive their parent."""

import atexit
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

# -P keeps a file such as random.py in the working directory from shadowing a module.
SHOAL = ("-P", "-m", "shoal")
# Ctrl-C, kill, a terminal that closes, and schedulers' warnings.
STOP_SIGNALS = (
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU),
)
# Shoal's own launcher names a file here, so a one-machine run needs no rendezvous port.
STORE_VARIABLE = "SHOAL_STORE"
# It also gives each worker a pipe for its error.
PIPE_VARIABLE = "SHOAL_FAILURE_PIPE"
# A job that a Python program has called gets a socket to it.
CALLER_VARIABLE = "SHOAL_CALLER"

_VARIABLE = "SHOAL_PARENT"
_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
_POLL_SECONDS = 0.2

started: set[int] = set()
"""The ids of the children that `leave_at_once` ends, if they still run."""


def environment_of_one() -> dict[str, str]:
    """Return this process's environment, for a child that belongs to no group."""
    ranks = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", STORE_VARIABLE, PIPE_VARIABLE)
    return {
        name: value for name, value in os.environ.items() if name not in (*ranks, CALLER_VARIABLE)
    }


def as_child(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment with what `follow_parent` needs in a child of this thread."""
    lasting = threading.current_thread() is threading.main_thread()
    return {**environment, _VARIABLE: f"{os.getpid()} {int(lasting)}"}


def start_child(
    arguments: Sequence[str], environment: Mapping[str, str], **options: Any
) -> "subprocess.Popen[Any]":
    """Run `python *arguments` with the stop signals blocked.

    Terminals and schedulers signal every process of a job, and a child that died of that would
    take the last checkpoint with it.
    """
    environment = as_child(environment)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        child = subprocess.Popen(
            [sys.executable, *arguments], env=environment, stdin=subprocess.DEVNULL, **options
        )
        started.add(child.pid)
        return child
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def fork_helper(name: str, work: Callable[[], object]) -> int | None:
    """Do work that this process could also do in a copy of it, and return its id if it started.

    The copy ends with this process, on a stop signal, or silently on an error.
    """
    if sys.platform != "linux":
        return None
    try:
        pid = os.fork()
    except OSError:
        return None
    if pid == 0:
        try:
            die_with_parent()
            name_process(name)
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_DFL)
            work()
        finally:
            os._exit(0)
    started.add(pid)
    atexit.register(end_child, pid)
    return pid


def end_child(pid: int, patience: float = 0) -> None:
    """Kill a child, unless it ends within so many seconds."""
    deadline = time.monotonic() + patience
    with suppress(ChildProcessError):  # It has been reaped, and its id may be another's.
        while not os.waitpid(pid, os.WNOHANG)[0]:
            if time.monotonic() >= deadline:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
                return
            time.sleep(_POLL_SECONDS / 10)


def leave_at_once(code: int) -> NoReturn:
    """Call `os._exit` once the children are gone, which would otherwise end a moment later.

    A signal's handler may call this, so it avoids `Popen.wait`, which takes a lock.
    """
    for pid in [*started]:
        end_child(pid)
    os._exit(code)


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def die_with_parent(number: int = signal.SIGKILL) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number, 0, 0, 0)


def name_process(name: str) -> None:
    """Name this process for `top` and `pgrep`, which show 15 characters."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)


def follow_parent(grace: Callable[[], None] | None = None) -> None:
    """End this process when `start_child`'s caller or torchrun ends, even by kill -9.

    Some stop signals end torchrun at once, so its workers first wait for `grace`.
    """
    if given := os.environ.pop(_VARIABLE, None):
        (parent, lasting), grace = map(int, given.split()), None
    elif under_torchrun():
        parent, lasting = os.getppid(), True
    else:
        return
    # The kernel also reaches a stopped or stuck process, but it follows the parent's thread.
    if lasting:
        die_with_parent(signal.SIGCONT if grace else signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        if grace:
            grace()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
