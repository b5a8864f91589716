"""Names the rank that the others were waiting for, which a backend's timeout never does.

Each rank has a thread that answers the others through the store. A rank that is dead, stopped or
cut off gives no answer, and one that is stuck in its own code says where.
"""

import json
import logging
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shoal.distributed.device_clock import DeviceClock
from shoal.errors import _RESUME, PeerError

Result = TypeVar("Result")

_NETWORK_FAULT = re.compile("timed out|timeout|connection|socket|closure|broken pipe", re.I)
_FRESH_SECONDS = 30


def _pause(timeout: float) -> float:
    return min(0.5, timeout / 40)


def patience(timeout: float) -> float:
    """Return how long a collective may take, to leave time for the watchdog within `timeout`."""
    return timeout - 6 * _pause(timeout)


class _Watchdog:
    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: float, clock: DeviceClock | None
    ) -> None:
        self.clock = clock
        self._store: dist.Store = store.clone()  # type: ignore[attr-defined]
        self._rank, self._size, self._timeout = rank, size, timeout
        self.entered = self.inside = 0
        self.verdict: str | None = None
        self._wanted, self._judged, self._ending = (threading.Event() for _ in range(3))
        self._calls, self._answered_at = 0, -float("inf")
        self._hosts = f"on {socket.gethostname()}, pid {os.getpid()}"
        self._store.set(f"host/{rank}", self._hosts)
        self._thread = threading.Thread(target=self._serve, name="shoal-watchdog", daemon=True)
        self._thread.start()

    def explain(self) -> str:
        """Return whom to blame. Only the thread uses the store, which may be unreachable too."""
        self._wanted.set()
        self._judged.wait(5 * _pause(self._timeout) + 0.002 * self._size)
        host = os.environ.get("MASTER_ADDR", "this machine")
        return self.verdict or f"rank {self._rank} has lost its peers and the store on {host}"

    def close(self) -> None:
        self._ending.set()
        self._thread.join(1)

    def _serve(self) -> None:
        seen, due = 0, float("inf")
        try:
            while not self._ending.wait(_pause(self._timeout)):
                self._answer()
                if self._wanted.is_set() and not self._judged.is_set():
                    self.verdict = self._call()
                    self._judged.set()
                if seen != self.entered:
                    seen, due = self.entered, time.monotonic() + 0.8 * self._timeout
                elif time.monotonic() > due and torch.accelerator.is_available():
                    # An accelerator's backend ends the process at its timeout, and raises nothing.
                    logging.getLogger("shoal").warning(f"No progress: {self._call()}")
                    due = float("inf")
        except RuntimeError:
            return  # The store has gone.

    def _answer(self) -> None:
        while self._store.check([f"call/{self._calls}"]):
            frame = sys._current_frames()[threading.main_thread().ident or 0]
            answer = self.inside > 0, self.entered, f"{frame.f_code.co_filename}:{frame.f_lineno}"
            if self.clock and (lag := self.clock.lag()):
                answer = *lag, f"its device's work, with the host at {answer[2]}"
            self._store.set(f"answer/{self._calls}/{self._rank}", json.dumps(answer))
            self._calls, self._answered_at = self._calls + 1, time.monotonic()

    def _call(self) -> str:
        # A recent call is reused, since its caller may have left by now.
        if time.monotonic() > self._answered_at + _FRESH_SECONDS:
            self._store.set(f"call/{self._calls}", "")
            self._answer()
        time.sleep(2.5 * _pause(self._timeout))
        keys = {rank: f"answer/{self._calls - 1}/{rank}" for rank in range(self._size)}
        answers = {r: json.loads(text) for r, key in keys.items() if (text := self._read(key))}
        if absent := [rank for rank in keys if rank not in answers]:
            others = f", nor do {len(absent) - 1} more" if len(absent) > 1 else ""
            return f"{self._name(absent[0])} does not answer{others}: dead, stalled or cut off"
        rank = min(answers, key=lambda rank: answers[rank][:2])
        if answers[rank][0]:
            return "every rank waits for another: a link is down, or their collectives differ"
        return f"{self._name(rank)} has stalled at {answers[rank][2]}"

    def _read(self, key: str) -> str:
        return self._store.get(key).decode() if self._store.check([key]) else ""

    def _name(self, rank: int) -> str:
        return f"rank {rank} ({self._read(f'host/{rank}') or 'never seen'})"


_current: _Watchdog | None = None
_spent = threading.local()


def start(store: dist.Store, rank: int, size: int, timeout: float, device: torch.device) -> None:
    global _current
    stop()
    clock = None if device.type == "cpu" else DeviceClock(torch.get_device_module(device.type))
    _current = _Watchdog(dist.PrefixStore("watchdog", store), rank, size, timeout, clock)


def stop() -> None:
    global _current
    if _current is not None:
        _current.close()
    _current = None


def seconds_waited() -> float:
    """Return how long this thread has waited for peers and servers, or its device for peers."""
    on_device = _current.clock.seconds() if _current and _current.clock else 0.0
    return getattr(_spent, "seconds", 0.0) + on_device


def count_waiting(began: float, sign: int = 1) -> None:
    """Add the time since `began` to this thread's waiting."""
    _spent.seconds = getattr(_spent, "seconds", 0.0) + sign * (time.perf_counter() - began)


def mark_waiting(waits: bool) -> None:
    """Say that an accelerator's next work is, or is no longer, to wait for its peers."""
    if _current and _current.clock:
        _current.clock.mark(waits)


@contextmanager
def working() -> Iterator[None]:
    """Mark this rank's own work inside a `waited` call, such as a stage's in a schedule."""
    dog, began = _current, time.perf_counter()
    if dog is not None:
        dog.inside -= 1
    mark_waiting(False)
    try:
        yield
    finally:
        mark_waiting(True)
        if dog is not None:
            dog.inside += 1
            if not dog.clock:  # The call around it will count all of this time as waiting.
                count_waiting(began, -1)


def naming_peers(work: Callable[[], Result]) -> Result:
    """Do this rank's own work, inside which torch may call a collective that fails."""
    return waited(working()(work))


def waited(call: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
    """Make a call that waits for peers. If one of them fails it, a PeerError says which."""
    if torch.compiler.is_compiling() or (dog := _current) is None:
        return call(*arguments, **options)
    if dog.verdict:
        raise PeerError(f"{dog.verdict}; {_RESUME}")
    dog.entered, dog.inside, began = dog.entered + 1, dog.inside + 1, time.perf_counter()
    mark_waiting(True)
    try:
        return call(*arguments, **options)
    except RuntimeError as error:
        if not _NETWORK_FAULT.search(str(error)):
            raise
        dog.verdict = dog.explain()
        raise PeerError(f"{dog.verdict}; {_RESUME}") from error
    finally:
        dog.inside -= not dog.verdict  # A rank that has given up is still not the one to blame.
        mark_waiting(dog.inside > 0)
        if not dog.clock:
            count_waiting(began)
