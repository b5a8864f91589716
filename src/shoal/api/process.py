"""Does a job in a child process, and serves it until it ends.

A job sets signal handlers, threads, the allocator and a process group, and may fill a device's
memory. All of that ends with the child. The child is Shoal's own program, so the caller's script is
not run again, and needs no main guard.
"""

import codecs
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import IO, Any, TextIO

from shoal.api.values import plain
from shoal.children import CALLER_VARIABLE, STOP_SIGNALS, environment_of_one, start_child, started
from shoal.errors import PeerError, ShoalError
from shoal.launch import KEEP, STOPPED, Failure, Job, encoded, has_caller

Handlers = Mapping[str, Callable[[Any], Any]]
"""What answers each kind of question that a job may ask."""

_POLL_SECONDS = 0.05
_BYTES_AT_ONCE = 1 << 16
_MISTAKE = 2


def perform(job: Job, handlers: Handlers) -> Any:
    """Return the job's result. After an exception here, a run saves a checkpoint and stops."""
    _require_alone()
    with ExitStack() as stack:
        signals = stack.enter_context(_putting_off_signals())
        child = _Child(job, handlers, stack)
        try:
            child.serve(until=lambda: bool(signals))
        except KeyboardInterrupt:
            if job.command == "train":
                print("Saving after this step; interrupt again to leave at once.", file=sys.stderr)
            raise
        finally:
            child.stop()
    return child.outcome()


class KeptProcess:
    """Does one job after another in the same child, which keeps its model. A failure ends it."""

    def __init__(self) -> None:
        self._stack, self._lock = ExitStack(), threading.RLock()
        self._child: _Child | None = None

    def perform(self, job: Job, handlers: Handlers) -> Any:
        _require_alone()
        with self._lock, _putting_off_signals() as signals:
            child = self._child = self._child or _Child(Job(KEEP, "", {}), {}, self._stack)
            try:
                child.hand(job, handlers, until=lambda: bool(signals))
            finally:
                if not child.idle_question:
                    self.close()
            return child.outcome()

    def close(self) -> None:
        with self._lock, self._stack:
            if child := self._child:
                self._child = None
                child.stop()


def _require_alone() -> None:
    if has_caller():
        raise ShoalError(
            "a file with a recipe or a reward calls Shoal as it is imported; move that call under "
            'if __name__ == "__main__":, or into another file.'
        )
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise ShoalError(
            "shoal.train and shoal.open_run start their own processes, and this program is one of "
            "several ranks; start it with plain python, or use torchrun -m shoal train."
        )


@contextmanager
def _putting_off_signals() -> Iterator[list[int]]:
    """Collect the signals that would kill this process, and let them do so after the block."""
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    fatal = [n for n in STOP_SIGNALS if is_main and signal.getsignal(n) == signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, lambda caught, _: received.append(caught))
        yield received
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def _environment(line: int) -> dict[str, str]:
    # Jupyter sets FORCE_COLOR, for which a pipe would get a terminal's live display.
    environment = {k: v for k, v in environment_of_one().items() if k != "FORCE_COLOR"}
    if not (home := Path(__file__).parents[2]).name.endswith("-packages"):  # It is a checkout.
        paths = [str(home), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return environment | {CALLER_VARIABLE: str(line), "PYTHONIOENCODING": "utf-8"}


def _destination(stream: TextIO | None) -> int:
    """Return a terminal's descriptor, for the live display, or else ask for a pipe."""
    with suppress(AttributeError, OSError, ValueError):
        if stream and stream.isatty():
            return stream.fileno()
    return subprocess.PIPE


class _Child:
    def __init__(self, job: Job, handlers: Handlers, stack: ExitStack) -> None:
        self._handlers, self._unread = handlers, bytearray()
        self._told: dict[str, Any] = {}
        self.idle_question = ""
        """The question with which a kept child is waiting for its next job, if it is."""
        self._events = stack.enter_context(selectors.DefaultSelector())
        self._line, theirs = socket.socketpair()
        stack.enter_context(self._line)
        self._line.setblocking(True)  # Whatever default timeout the program has set.
        # A live display would draw over whatever on_metrics prints.
        out, err = (None, None) if "metrics" in handlers else (sys.stdout, sys.stderr)
        with theirs:
            theirs.setblocking(True)
            self._process = start_child(
                job.arguments(),
                _environment(theirs.fileno()),
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # So that Ctrl-C comes only here, from any front end.
                stdout=_destination(out),
                stderr=_destination(err),
            )
        stack.enter_context(self._process)
        stack.callback(self._kill)
        self._relay(self._process.stdout, sys.stdout)
        self._relay(self._process.stderr, sys.stderr)
        self._events.register(self._line, selectors.EVENT_READ, self._hear)

    def _relay(self, pipe: IO[bytes] | None, stream: TextIO | None) -> None:
        """Copy the child's output to a stream of Python's, which is what a notebook shows."""
        if pipe:
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            self._events.register(pipe, selectors.EVENT_READ, partial(_show, stream, decoder))

    def serve(self, until: Callable[[], bool] = bool) -> None:
        """Take its output and answer its questions, until it has ended and nothing is unread."""
        while not until():
            has_ended = self._process.poll() is not None
            ready = self._events.select(0 if has_ended else _POLL_SECONDS)
            if has_ended and not ready:
                return
            for key, _ in sorted(ready, key=lambda event: event[0].fileobj is self._line):
                data = b""
                with suppress(ConnectionError):
                    data = os.read(key.fd, _BYTES_AT_ONCE)
                if data:
                    key.data(data)
                else:
                    self._events.unregister(key.fileobj)

    def hand(self, job: Job, handlers: Handlers, until: Callable[[], bool]) -> None:
        """Give a kept child a job, and serve it until it asks for the next."""

        def is_over() -> bool:
            return bool(self.idle_question) or until()

        self.serve(is_over)
        if question := self.idle_question:
            self._handlers, self._told, self.idle_question = handlers, {}, ""
            with suppress(OSError):
                self._line.sendall(encoded(question, [str(Path.cwd()), asdict(job)]))
            self.serve(is_over)

    def _hear(self, data: bytes) -> None:
        self._unread += data
        if b"\n" not in data:
            return
        *lines, self._unread = self._unread.split(b"\n")
        for line in lines:
            try:
                kind, content, question = json.loads(line)
            except ValueError:  # It is empty, or a worker was killed while writing it.
                continue
            if not question:
                self._told[kind] = content
                continue
            if kind == KEEP:
                self.idle_question = question
                continue
            answer = self._handlers[kind](content) if kind in self._handlers else None
            with suppress(OSError):
                self._line.sendall(encoded(question, answer, default=_plain_or_shown))

    def stop(self) -> None:
        """Have it leave in order, if it has not ended. A further Ctrl-C cuts that short."""
        if self._process.poll() is None:
            self._handlers = {}
            self._line.shutdown(socket.SHUT_WR)
            self._process.terminate()
            self.serve()

    def _kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS says the second of zombies.
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        started.discard(self._process.pid)

    def outcome(self) -> Any:
        if not (code := self._process.returncode) and "failure" not in self._told:
            return self._told.get("result")
        if "failure" not in self._told:
            how = f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
            raise PeerError(
                f"Shoal's process {how}; if the system lacked memory, lower micro_batch or batch. "
                "A run resumes from its last checkpoint."
            )
        failure = Failure(*self._told["failure"])
        if failure.code == STOPPED and "--time-limit" in failure.message:  # As it was asked to.
            print(failure.message)
            return None
        raise (ShoalError if failure.code == _MISTAKE else PeerError)(failure.message)


def _show(stream: TextIO | None, decoder: codecs.IncrementalDecoder, data: bytes) -> None:
    with suppress(OSError, ValueError):  # It is only a log.
        if stream:
            stream.write(decoder.decode(data))
            stream.flush()


def _plain_or_shown(value: Any) -> Any:
    try:
        return plain(value)
    except TypeError:
        return repr(value)
