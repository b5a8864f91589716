"""Turns SIGTERM, SIGUSR1 and Ctrl-C into a request to save and leave."""

import os
import signal
import time
from dataclasses import dataclass

from shoal._children import STOP_SIGNALS

STOPPED = os.EX_TEMPFAIL
"""The exit code of a run that left in order before its end."""

# Wrappers such as timeout pass on a Ctrl-C that has also come directly.
_ECHO_SECONDS = 0.05


@dataclass
class _Requests:
    signal: int = 0
    """The first that came, or 0."""
    deferred: bool = False
    """Whether there is work to save. Until then, a request ends the process at once."""
    interrupted_at: float | None = None


requests = _Requests()


def _note(number: int, _: object) -> None:
    if not requests.deferred:
        os.write(2, f"shoal: stopped by {signal.Signals(number).name} before training.\n".encode())
        os._exit(STOPPED)
    requests.signal = requests.signal or number
    if number != signal.SIGINT:
        return
    if requests.interrupted_at is None:
        requests.interrupted_at = time.monotonic()
        if "RANK" not in os.environ:
            os.write(2, b"\nSaving after this step; Ctrl-C again leaves without saving.\n")
    elif time.monotonic() > requests.interrupted_at + _ECHO_SECONDS:
        raise KeyboardInterrupt


def listen_for_signals(deferred: bool) -> None:
    requests.deferred = deferred
    for number in STOP_SIGNALS:
        signal.signal(number, _note)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def ignore_signals() -> None:
    """Python drops its handlers as it exits, when a repeated signal would change the exit code."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
