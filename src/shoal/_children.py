"""Child processes that take no signal before they are ready, and never outlive their parent."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
# Shoal's own launcher names a file here, so a one-machine run needs no rendezvous port.
STORE_VARIABLE = "SHOAL_STORE"

_VARIABLE = "SHOAL_PARENT"
_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.2


def start_child(
    arguments: Sequence[str], environment: Mapping[str, str], **options: Any
) -> "subprocess.Popen[Any]":
    """Run `python *arguments` with the stop signals blocked.

    Terminals and schedulers signal every process of a job, and a child that died of that would
    take the last checkpoint with it.
    """
    lasting = threading.current_thread() is threading.main_thread()
    environment = {**environment, _VARIABLE: f"{os.getpid()} {int(lasting)}"}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        return subprocess.Popen(
            [sys.executable, *arguments], env=environment, stdin=subprocess.DEVNULL, **options
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def follow_parent() -> None:
    """If `start_child` or torchrun started this process, end it when they end, even by kill -9."""
    if given := os.environ.pop(_VARIABLE, None):
        parent, lasting = map(int, given.split())
    elif "TORCHELASTIC_RUN_ID" in os.environ:
        parent, lasting = os.getppid(), True
    else:
        return
    # The kernel also ends a process that is stopped or stuck, but it follows the parent's thread.
    if lasting and sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
