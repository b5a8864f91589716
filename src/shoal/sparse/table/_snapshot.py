"""Reads a table as it was at one moment, while pushes go on.

Every id starts out owed to the snapshot, by the low bit of its stamp. A scan pays them off a page
at a time. An id that is about to change is paid early, to a spool that overflows to disk.
"""

import os
import secrets
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save

from shoal._writing import writing
from shoal.errors import ShoalError
from shoal.ops.numba import Array
from shoal.parallel import Page
from shoal.sparse.table._memory import Index

_PAGE_BYTES = 16 << 20
_ABANDONED_SECONDS = 3600


class Snapshot:
    def __init__(
        self, index: Index, record_bytes: int, pages_of: Callable[[Array, Array, Array], list[Page]]
    ) -> None:
        self.name = secrets.token_hex(8)
        self._index, self._pages_of = index, pages_of
        self._at_once = max(1, _PAGE_BYTES // (record_bytes + 16))
        self._spool = tempfile.SpooledTemporaryFile(_PAGE_BYTES)  # noqa: SIM115
        self._spooled: list[int] = []
        self._ready: list[Page] = []
        self._cursor, self._rearrangements = 0, index.rearrangements
        self._read_at, self._unread = time.monotonic(), index.count
        self._failure: ShoalError | None = None
        index.slots["stamp"] |= 1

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
        """None after the last, and only if the pages have held every id."""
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
