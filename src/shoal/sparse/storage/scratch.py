"""A nameless file of records, each at a place that it is given when it is stored.

A call to the system costs more than copying dozens of records. So records are stored together, in
the gaps of the emptiest block. Each is read by a call of its own, which takes a quarter of the time
of a mapped file whose pages are given back, and less than a third of SQLite's.
"""

import os
import tempfile
from typing import IO

import numpy as np
from numba import types

from shoal.errors import ShoalError
from shoal.ops.numba import MISS_WORK, Array, lean_kernel, run_parts, split

_pread = types.ExternalFunction(
    "pread", types.intp(types.intc, types.intp, types.intp, types.int64)
)
_BLOCK_BYTES = 256 << 10
# The file grows when no block is this empty, and so has at most 1.5 times its records' size.
_LEAST_GAPS = 1 / 3
_MOST_PLACES = 2**31
_COPIED_AT_ONCE = 4 << 20


@lean_kernel
def _read(file: int, places: Array, addresses: Array, size: int) -> bool:
    for index in range(len(places)):
        if _pread(file, addresses[index], size, np.int64(places[index]) * size) != size:
            return False
    return True


class ScratchFile:
    """No record has the place 0."""

    def __init__(self, stride: int) -> None:
        self._stride, self._in_a_block = stride, max(2, _BLOCK_BYTES // stride)
        # /tmp is often in memory itself.
        self._folder = os.environ.get("TMPDIR") or "/var/tmp"
        try:
            self._file = self._new_file()
        except OSError:
            raise self._failure() from None
        self.is_shared = False
        """Whether a fork has given the file to another process, so that nobody may write to it."""
        self._is_gap = np.arange(self._in_a_block) > 0
        self._gaps = np.array([self._in_a_block - 1])
        """How many each block has."""

    def _new_file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        return file

    def _take_a_copy(self) -> None:
        """By offsets, because the processes share the file's position too."""
        own, done = self._new_file(), 0
        while data := os.pread(self._file.fileno(), _COPIED_AT_ONCE, done):
            done += os.pwrite(own.fileno(), data, done)
        self._file.close()
        self._file, self.is_shared = own, False

    def _failure(self) -> ShoalError:
        return ShoalError(
            f"a table cannot keep its cold rows in {self._folder}, which is full or not writable; "
            "make room there, or set TMPDIR to a folder on another disk."
        )

    def _emptiest_block(self) -> int:
        block, size = int(self._gaps.argmax()), self._in_a_block
        if self._gaps[block] >= _LEAST_GAPS * size:
            return block
        if (end := (len(self._gaps) + 1) * size) > _MOST_PLACES:
            raise ShoalError("a table's file of cold rows is at its largest; add servers.")
        if end > len(self._is_gap):
            more = np.ones(max(size, len(self._is_gap) // 4), bool)
            self._is_gap = np.concatenate([self._is_gap, more])
        self._gaps = np.append(self._gaps, size)
        return len(self._gaps) - 1

    def store(self, records: Array) -> Array:
        """Returns their places. If it fails, it has taken none."""
        items = records.view(f"V{self._stride}").reshape(-1)
        places, done = np.empty(len(items), np.int32), 0
        while done < len(items):
            first = (block := self._emptiest_block()) * self._in_a_block
            gaps = np.flatnonzero(self._is_gap[first : first + self._in_a_block])
            gaps = first + gaps[: len(items) - done]
            try:
                self._fill(gaps, items[done : done + len(gaps)])
            except OSError:
                self.free(places[:done])
                raise self._failure() from None
            self._is_gap[gaps], places[done : done + len(gaps)] = False, gaps
            self._gaps[block] -= len(gaps)
            done += len(gaps)
        return places

    def _fill(self, gaps: Array, items: Array) -> None:
        if self.is_shared:
            self._take_a_copy()
        span, start = items, int(gaps[0]) * self._stride
        if (length := gaps[-1] + 1 - gaps[0]) > len(gaps):
            span = np.empty(length, items.dtype)
            os.preadv(self._file.fileno(), [span.data], start)
            span[gaps - gaps[0]] = items
        if os.pwrite(self._file.fileno(), span.data, start) != span.nbytes:
            raise OSError

    def free(self, places: Array) -> None:
        self._is_gap[places] = True
        np.add.at(self._gaps, places // self._in_a_block, 1)

    def load(self, places: Array, addresses: Array) -> None:
        """Copy records to these addresses in memory."""

        def read(_: int, start: int, stop: int) -> None:
            some = slice(start, stop)
            if not _read(self._file.fileno(), places[some], addresses[some], self._stride):
                raise self._failure()

        run_parts(split(len(places), 16 * MISS_WORK), read)
