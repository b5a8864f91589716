"""Starts and ends the processes that send a run's metrics to trackers.

Each follows metrics.jsonl by itself. So training never waits for a tracker, and whatever a
tracker's library does to its process (signal handlers, threads, a crash) stays there.
"""

import logging
import socket
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from shoal.children import environment_of_one, start_child, started

log = logging.getLogger("shoal")

FOLDER = "trackers"
_LONGEST_SILENCE, _AFTER_A_FAILURE = 60.0, 10.0


class _Sender:
    """The process of `shoal.report.sending`, whose lines of news go to the log."""

    def __init__(self, run: Path, name: str) -> None:
        self._name, self._output = name, run / FOLDER / f"{name}.log"
        self._output.parent.mkdir(exist_ok=True)
        self._channel, theirs = socket.socketpair()
        arguments = ["-P", "-m", "shoal.report.sending", name, str(run), str(theirs.fileno())]
        self._output.unlink(missing_ok=True)  # It may be a stranger's link.
        with theirs, self._output.open("xb") as file:
            self._process = start_child(
                arguments,
                environment_of_one(),
                pass_fds=[theirs.fileno()],
                stdout=file,
                stderr=file,
            )
        self._heard, self._is_killed = 0, False
        self._listener = threading.Thread(target=self._listen, name="shoal-tracker", daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        with suppress(OSError), self._channel.makefile(errors="replace") as lines:
            for line in lines:
                self._heard += 1
                kind, _, text = line.rstrip().partition(" ")
                if kind == "tracking":
                    log.info(f"Tracking with {self._name}: {text}")
                elif kind == "failed":
                    self._warn(f"has failed ({text})")
        if self._process.wait() and not self._is_killed:
            self._warn("has crashed")

    def _warn(self, problem: str) -> None:
        log.warning(
            f"Warning: --track {self._name} {problem}. That does not affect the run, whose "
            f"metrics.jsonl has every line; see {self._output}"
        )

    def tell_end(self, has_failed: bool) -> None:
        with suppress(OSError):
            self._channel.sendall(b"1" if has_failed else b"0")

    def wait(self, silence: float) -> None:
        """Wait for as long as it makes progress."""
        heard = -1
        while heard < self._heard:
            heard = self._heard
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(silence)
                return
        self._warn(f"has not answered for {silence:g} seconds, and may lack the last lines")

    def kill(self) -> None:
        self._is_killed = self._process.poll() is None
        self._process.kill()
        self._process.wait()
        started.discard(self._process.pid)
        with suppress(OSError):  # A process that it forked may still hold the other end.
            self._channel.shutdown(socket.SHUT_RD)
        self._listener.join()
        self._channel.close()


class Trackers:
    def __init__(self, run: Path, names: Sequence[str], is_new: bool, timeout: float) -> None:
        """Start sending. If the run `is_new`, it does not go on in an earlier tracked run."""
        self._senders: list[_Sender] = []
        self._silence = min(timeout, _LONGEST_SILENCE)
        try:
            for name in ("wandb", "mlflow") if is_new and (run / FOLDER).is_dir() else ():
                (run / FOLDER / f"{name}.json").unlink(missing_ok=True)
            for name in dict.fromkeys(names):
                self._senders.append(_Sender(run, name))
        except OSError as error:
            log.warning(f"Warning: --track cannot start ({error}). That does not affect the run")

    def close(self, has_failed: bool) -> None:
        """Let them send what is left, and end them."""
        try:
            for sender in self._senders:
                sender.tell_end(has_failed)
            for sender in self._senders:
                sender.wait(min(self._silence, _AFTER_A_FAILURE) if has_failed else self._silence)
        finally:
            for sender in self._senders:
                sender.kill()
