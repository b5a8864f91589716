"""Reads a table as it was at one moment, while pushes go on.

Each of its ids starts out owed to the snapshot, by the low bit of its stamp. A scan pays them off a
page at a time. An id that is about to change is paid early, to a spool that overflows to disk.
"""

import os
import secrets
import tempfile
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save

from shoal.errors import ShoalError
from shoal.ops.numba import Array
from shoal.row_parameters import Page
from shoal.sparse.storage.memory import Index
from shoal.writing import writing

_PAGE_BYTES = 4 << 20
_ABANDONED_SECONDS = 3600


class Removals:
    """The ids that have gone, as far back as that is cheaper than to save the whole table."""

    def __init__(self, clock: int) -> None:
        self._first, self._count, self._noted = clock, 0, deque[tuple[int, Array]]()

    def note(self, ids: Array, clock: int, most: int) -> None:
        self._noted.append((clock, ids))
        self._count += len(ids)
        while self._count > most:
            self._forget_oldest()

    def _forget_oldest(self) -> None:
        clock, ids = self._noted.popleft()
        self._first, self._count = clock + 1, self._count - len(ids)

    def since(self, clock: int) -> Array | None:
        """Return the ids removed since, or None if that is too long ago.

        Earlier ones are forgotten.
        """
        while self._noted and self._noted[0][0] < clock:
            self._forget_oldest()
        parts = [np.empty(0, np.int64), *(ids for _, ids in self._noted)]
        return None if clock < self._first else np.unique(np.concatenate(parts))


class Snapshot:
    def __init__(
        self, index: Index, record_bytes: int,
        pages_of: Callable[[Array, Array, Array], list[Page]], since: int, removed: Array,
    ) -> None:  # fmt: skip
        """Cover the ids that occurred at the clock `since` or later, and those `removed`."""
        self.name = secrets.token_hex(8)
        self._index, self._pages_of = index, pages_of
        self._at_once = max(1, _PAGE_BYTES // (record_bytes + 16))
        self._spool = tempfile.SpooledTemporaryFile(_PAGE_BYTES)  # noqa: SIM115
        self._spooled: list[int] = []
        parts = (removed[at : at + self._at_once] for at in range(0, len(removed), self._at_once))
        self._ready: list[Page] = [{"id": p, "removed": np.ones(len(p), np.int8)} for p in parts]
        self._cursor, self._rearrangements = 0, index.rearrangements
        self._read_at, self._unread = time.monotonic(), len(removed)
        self._failure: ShoalError | None = None
        for start in range(0, len(index.slots), self._at_once):
            slots = index.slots[start : start + self._at_once]
            owed = (slots["stamp"] >= 2 * since) & (slots["row"] != 0)
            slots["stamp"] = slots["stamp"] >> 1 << 1 | owed
            self._unread += int(np.count_nonzero(owed))

    @property
    def abandoned(self) -> bool:
        return time.monotonic() > self._read_at + _ABANDONED_SECONDS

    def _pay(self, ids: Array, rows: Array, stamps: Array) -> list[Page]:
        owed = (rows != 0) & (stamps & 1 == 1)
        ids, rows, stamps = ids[owed], rows[owed], stamps[owed] - 1
        self._index.restamp(ids, rows, stamps)
        return self._pages_of(ids, rows, stamps)

    def preserve(self, ids: Array) -> None:
        """Call before these distinct ids change or go. A failure goes to the reader."""
        if self._failure is not None:
            return
        folder = Path(tempfile.tempdir or os.environ.get("TMPDIR", "/tmp"))
        try:
            with writing("the rows that change during a save", folder, "set TMPDIR"):
                for start in range(0, len(ids), self._at_once):
                    some = ids[start : start + self._at_once]
                    for page in self._pay(some, *self._index.find(some)):
                        self._spooled.append(self._spool.write(save(page)))
                self._spool.flush()
        except ShoalError as error:
            self._failure = error
            with suppress(OSError):
                self._spool.close()

    def next_page(self) -> Page | None:
        """Return the next page, or None once the pages have held every id."""
        if self._failure is not None:
            raise self._failure
        if (page := self._next_page()) is not None:
            self._unread -= len(page["id"])
        elif self._unread:
            raise ShoalError(f"a table's save has missed {self._unread:,} row(s); save it again.")
        return page

    def _next_page(self) -> Page | None:
        self._read_at = time.monotonic()
        if self._rearrangements != self._index.rearrangements:
            self._cursor, self._rearrangements = 0, self._index.rearrangements
        while not self._ready and self._cursor < len(self._index.slots):
            slots = self._index.slots[self._cursor : self._cursor + self._at_once]
            self._cursor += len(slots)
            self._ready = self._pay(slots["id"], slots["row"], slots["stamp"])
        return self._ready.pop() if self._ready else self._unspool()

    def _unspool(self) -> Page | None:
        if not self._spooled:
            return None
        start = self._spool.seek(-self._spooled.pop(), 2)
        page = {name: np.array(column) for name, column in load(self._spool.read()).items()}
        self._spool.truncate(self._spool.seek(start))
        return page
