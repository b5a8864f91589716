"""A copy of the launcher that has imported torch and done nothing else, to fork workers from.

The launcher itself has threads by then, which a fork would leave behind. Workers are forked twice,
and Linux hands them to the launcher, which so watches them as it does any child.
"""

import atexit
import ctypes
import gc
import importlib
import json
import os
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle

from shoal.children import (
    PIPE_VARIABLE,
    SHOAL,
    STOP_SIGNALS,
    as_child,
    die_with_parent,
    name_process,
    started,
)

_PR_SET_CHILD_SUBREAPER = 36
# Importing these runs nobody's recipe and starts no thread. Optimizers import the compiler.
_LIBRARIES, _ALWAYS = ("shoal", "torch", "transformers"), ("torch._dynamo", "numba.np.arraymath")
_PATIENCE_SECONDS = 120


class Forked:
    """A forked worker, with as much of `subprocess.Popen` as the launcher uses."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        started.add(pid)
        self._code: int | None = None

    def _reap(self, options: int) -> int | None:
        if self._code is None and (ended := os.waitpid(self.pid, options))[0]:
            self._code = os.waitstatus_to_exitcode(ended[1])
        return self._code

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def wait(self) -> int | None:
        return self._reap(0)

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


def _adopt_orphans(adopts: bool) -> bool:
    return ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(adopts), 0, 0, 0) == 0


def _imported() -> list[str]:
    return [*_ALWAYS, *(name for name in [*sys.modules] if name.split(".")[0] in _LIBRARIES)]


class _Warm:
    def __init__(self) -> None:
        self._link: tuple[Forked, Connection] | None = None

    def split_off(self) -> bool:
        """Return False here, and later True in each worker, with its `sys.argv` and variables."""
        if sys.platform != "linux" or not _adopt_orphans(False):
            return False
        ours, theirs = Pipe()
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        with suppress(OSError):
            if (pid := os.fork()) == 0:
                ours.close()
                _serve(theirs)
                return True
            self._link = Forked(pid), ours
            atexit.register(self.end)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        theirs.close()
        return False

    def catch_up(self) -> None:
        """Have it import what this process has, without waiting for that."""
        if self._link:
            with suppress(OSError):
                self._link[1].send_bytes(json.dumps([_imported(), None]).encode())

    def fork(
        self, arguments: Sequence[str], environment: Mapping[str, str], pipe: int
    ) -> Forked | None:
        """Return a worker that does as `python *arguments` would, or None if there can be none."""
        if not self._link or tuple(arguments[: len(SHOAL)]) != SHOAL:
            return None
        (process, link), job = self._link, [arguments[len(SHOAL) :], as_child(environment)]
        worker = None
        _adopt_orphans(True)
        try:
            with suppress(OSError, EOFError):
                link.send_bytes(json.dumps([_imported(), job]).encode())
                send_handle(link, pipe, process.pid)
                if link.poll(_PATIENCE_SECONDS):
                    worker = Forked(int(link.recv_bytes()))
                # Until it is released, the worker would end with the warm process.
                if worker and link.poll(_PATIENCE_SECONDS):
                    link.recv_bytes()
                    return worker
        finally:
            _adopt_orphans(False)
        self.end()
        return worker

    def end(self) -> None:
        if self._link:
            (process, link), self._link = self._link, None
            process.kill()
            process.wait()
            link.close()


warm = _Warm()


def _serve(link: Connection) -> None:
    """Fork workers on request. It returns only in a worker."""
    die_with_parent()
    name_process("shoal-warm")
    if not sys.flags.safe_path:  # The working folder, where a file may shadow a module.
        del sys.path[0]
    try:
        while True:
            modules, job = json.loads(link.recv_bytes())
            for name in (name for name in modules if name not in sys.modules):
                with suppress(Exception):  # A worker that needs it will say why.
                    importlib.import_module(name)
            gc.freeze()  # A collection would copy all the pages that the workers share.
            if job is not None:
                pipe = recv_handle(link)
                if _fork_orphan(link):
                    break
                os.close(pipe)
    except BaseException:  # The launcher has left, or will start its workers afresh.
        os._exit(0)
    link.close()
    arguments, environment = job
    _become_worker(arguments, environment, pipe)


def _fork_orphan(link: Connection) -> bool:
    """Fork, and return True in the new process once the launcher is its parent and knows it."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        if between := os.fork():
            theirs.close()
            os.waitpid(between, 0)
            link.send_bytes(b"%d" % int(ours.recv(32)))
            ours.sendall(b"go")
            link.send_bytes(b"released")
            return False
        ours.close()
        if pid := os.fork():
            theirs.sendall(b"%d" % pid)
            os._exit(0)
        if not theirs.recv(2):
            os._exit(1)
        return True


def _become_worker(arguments: list[str], environment: dict[str, str], pipe: int) -> None:
    import numpy as np
    import torch

    sys.argv[1:] = arguments
    os.environ.clear()
    os.environ.update(environment | {PIPE_VARIABLE: str(pipe)})
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    np.random.seed()  # Ranks would otherwise all draw alike, where a recipe sets no seed.
    torch.default_generator.seed()
