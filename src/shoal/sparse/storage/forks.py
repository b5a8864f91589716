"""Lets objects that have locks or files get ready for os.fork, and carry on after it."""

import os
import threading
from contextlib import AbstractContextManager, ExitStack
from typing import Protocol
from weakref import WeakKeyDictionary


class ForkAware(Protocol):
    def _forking(self) -> AbstractContextManager[object]:
        """Entered before a fork, and left after it in both processes."""


_watched = WeakKeyDictionary[ForkAware, None]()
_lock, _entered = threading.RLock(), ExitStack()


def watch_forks(owner: ForkAware) -> None:
    """Have `_forking` called around forks, first for the latest owner, which awaits its parts."""
    with _lock:
        _watched[owner] = None


def _before() -> None:
    _lock.acquire()
    for owner in reversed(list(_watched)):
        _entered.enter_context(owner._forking())


def _after() -> None:
    try:
        _entered.close()
    finally:
        _lock.release()


os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after)
