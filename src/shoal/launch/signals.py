"""Turns the stop signals into a request to save and leave."""

import os
import select
import signal
import time
from contextlib import suppress
from dataclasses import dataclass

from shoal.children import STOP_SIGNALS, leave_at_once, under_torchrun

STOPPED = os.EX_TEMPFAIL
"""The exit code of a run that left in order before its end."""

# Wrappers such as timeout pass on a Ctrl-C that has also come directly.
_ECHO_SECONDS = 0.05
# What torchrun itself gives its workers to leave in.
_ORPHAN_SECONDS = 30


@dataclass
class _Requests:
    signal: int = 0
    """The first that came, or 0."""
    deferred: bool = False
    """Whether there is work to save. Until then, a request ends the process at once."""
    interrupted_at: float | None = None
    timeout: float = _ORPHAN_SECONDS
    """The run's."""


requests = _Requests()


def _say(text: str) -> None:
    """Write to standard error, past sys.stderr, which the signal may have interrupted."""
    with suppress(OSError):
        if select.select([], [2], [], 0)[1]:
            os.write(2, text.encode())


def _note(number: int, _: object) -> None:
    if not requests.deferred:
        _say(f"shoal: stopped by {signal.Signals(number).name} before training.\n")
        leave_at_once(STOPPED)
    requests.signal = requests.signal or number
    if number != signal.SIGINT or under_torchrun():  # It repeats a signal that was sent to all.
        return
    if requests.interrupted_at is None:
        requests.interrupted_at = time.monotonic()
        if "RANK" not in os.environ:
            _say("\nSaving after this step; Ctrl-C again leaves without saving.\n")
    elif time.monotonic() > requests.interrupted_at + _ECHO_SECONDS:
        raise KeyboardInterrupt


def _heeded() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if number != signal.SIGHUP or not under_nohup]


def listen_for_signals(deferred: bool) -> None:
    requests.deferred = deferred
    for number in _heeded():
        signal.signal(number, _note)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def interrupt_on_signals() -> None:
    """Make signals interrupt a command with nothing to save, so that it cleans up."""
    for number in _heeded():
        signal.signal(number, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def save_as_an_orphan() -> None:
    """Ask for a last checkpoint, and wait for as long as it may take."""
    if requests.deferred:
        time.sleep(1)  # A signal for all may come here later than to the parent.
        warned, requests.signal = requests.signal, requests.signal or signal.SIGHUP
        time.sleep(max(_ORPHAN_SECONDS, requests.timeout if warned else 0))


def ignore_signals() -> None:
    """Ignore signals, since one that came as Python exits would change the exit code."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
