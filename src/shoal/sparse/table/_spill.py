"""Records of which only the most recently used are in memory, and the rest in a scratch file.

A record moves with one call to the system. That takes a half to a quarter of the time of a mapped
file whose pages are given back, and less still of SQLite's.
"""

import os
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import types

from shoal.errors import ShoalError
from shoal.ops.numba import AHEAD, Array, lean_kernel, prefetch
from shoal.sparse.table._memory import Numbers, Records

_CALL = types.intp(types.intc, types.intp, types.intp, types.int64)
_pread, _pwrite = (types.ExternalFunction(name, _CALL) for name in ("pread", "pwrite"))
# In place of a record's slot.
_ON_DISK, _UNWRITTEN = 0, -1
_USED, _CHANGED, _PINNED = 1, 2, 4
_FEWEST_SLOTS = 16


class _Cache(NamedTuple):
    file: int
    addresses: Array  # Of the slots' chunks, as in `Chunks`.
    shift: int
    stride: int
    slots: Array  # For each record.
    owners: Array  # For each slot, its record or 0.
    marks: Array
    hand: Array


@lean_kernel
def _vacate(cache: _Cache) -> int:
    """The next slot that has not been used since the hand last passed it, or 0 on a failure."""
    slot = cache.hand[0]
    while True:
        slot = slot + 1 if slot + 1 < len(cache.owners) else 1
        if not cache.marks[slot] & (_USED | _PINNED):
            break
        cache.marks[slot] &= 0xFF ^ _USED
    cache.hand[0], owner = slot, np.int64(cache.owners[slot])
    if cache.marks[slot] & _CHANGED:
        at = owner * cache.stride
        if _pwrite(cache.file, _address(cache, slot), cache.stride, at) != cache.stride:
            return 0
    cache.slots[owner], cache.owners[slot], cache.marks[slot] = _ON_DISK, 0, 0
    return slot


@lean_kernel
def _address(cache: _Cache, slot: int) -> int:
    return cache.addresses[slot >> cache.shift] + (slot & (1 << cache.shift) - 1) * cache.stride


@lean_kernel
def _bring(cache: _Cache, rows: Array, mark: int, found: Array) -> bool:
    """Fill in the slots of records, fewer than there are slots, and fetch those on disk."""
    for index in range(len(rows)):
        prefetch(np.intp(cache.slots.ctypes.data) + 4 * rows[min(index + AHEAD, len(rows) - 1)])
        found[index] = max(0, cache.slots[max(0, rows[index])])
        cache.marks[found[index]] |= _USED | _PINNED
    is_sound = True
    for index in range(len(rows)):
        row = np.int64(rows[index])
        if row > 0 and not found[index]:
            slot = cache.slots[row]
            if slot <= 0:
                is_stored, slot = slot == _ON_DISK, _vacate(cache)
                is_sound = slot > 0
                if is_sound and is_stored:
                    address, at = _address(cache, slot), row * cache.stride
                    is_sound = _pread(cache.file, address, cache.stride, at) == cache.stride
                if not is_sound:
                    break
                cache.slots[row], cache.owners[slot] = slot, row
                cache.marks[slot] = _PINNED | _CHANGED * (not is_stored)
            found[index] = slot
    for slot in found:
        cache.marks[slot] = cache.marks[slot] & (0xFF ^ _PINNED) | mark
    return is_sound


@lean_kernel
def _fetch(file: int, rows: Array, is_stored: Array, out: Array) -> bool:
    for index in range(len(rows)):
        if is_stored[index]:
            size = out.strides[0]
            address = np.intp(out.ctypes.data) + index * size
            if _pread(file, address, size, np.int64(rows[index]) * size) != size:
                return False
    return True


class SpillingRecords(Numbers):
    """As `Records`, with at most `memory` bytes of them in memory."""

    def __init__(self, width: int, dtype: np.dtype, memory: int) -> None:
        super().__init__(width, dtype)
        self._held = Records(width, dtype)
        self._held.take(size := max(_FEWEST_SLOTS, min(memory // (self.stride + 5), 2**31 - 2)))
        # /tmp is often in memory itself.
        self._folder = os.environ.get("TMPDIR") or "/var/tmp"
        try:
            self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        except OSError:
            raise self._failure() from None
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        per_slot = np.zeros(size + 1, np.int32), np.zeros(size + 1, np.uint8)
        self._cache = _Cache(
            self._file.fileno(), *self._held.places, np.zeros(1, np.int32), *per_slot,
            np.zeros(1, np.int64),
        )  # fmt: skip

    def _failure(self) -> ShoalError:
        return ShoalError(
            f"a table cannot keep its cold rows in {self._folder}, which is full or not writable; "
            "make room there, or set TMPDIR to a folder on another disk."
        )

    def _reserve(self, end: int) -> None:
        if end > len(slots := self._cache.slots):
            more = np.full(max(end - len(slots), len(slots) // 4), _UNWRITTEN, np.int32)
            self._cache = self._cache._replace(slots=np.concatenate([slots, more]))

    def _in_memory(self, rows: Array, mark: int, work: Callable[[Array, slice], object]) -> None:
        at_once = len(self._cache.owners) // 2
        for start in range(0, len(rows), at_once):
            some = np.ascontiguousarray(rows[start : start + at_once], np.int32)
            if not _bring(self._cache, some, mark, slots := np.empty_like(some)):
                raise self._failure()
            work(slots, slice(start, start + at_once))

    def read(self, rows: Array, first: int, columns: int) -> Array:
        parts = [np.empty((0, columns), self.dtype)]
        self._in_memory(rows, 0, lambda at, _: parts.append(self._held.read(at, first, columns)))
        return parts[-1] if len(parts) == 2 else np.concatenate(parts)

    def scan(self, rows: Array) -> Array:
        slots = self._cache.slots[rows.clip(0)]
        whole, is_stored = self._held.scan(slots), (slots == _ON_DISK) & (rows > 0)
        if not _fetch(self._cache.file, rows.astype(np.int32), is_stored, whole):
            raise self._failure()
        return whole

    def write(self, rows: Array, first: int, values: Array) -> None:
        self._in_memory(rows, _CHANGED, lambda at, some: self._held.write(at, first, values[some]))

    def start(self, rows: Array, weights: Array, rest: Array) -> None:
        self._in_memory(rows, _CHANGED, lambda at, some: self._held.start(at, weights[some], rest))

    def update(self, rows: Array, grads: Array, rule: int, settings: tuple[float, ...]) -> None:
        self._in_memory(
            rows, _CHANGED, lambda at, some: self._held.update(at, grads[some], rule, settings)
        )
