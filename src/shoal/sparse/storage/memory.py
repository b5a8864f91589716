"""A table's two stores: the index of its ids, and its records. Neither is copied whole to grow."""

import mmap
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from shoal.errors import ShoalError
from shoal.ops.numba import MISS_WORK, Array, run_parts, split
from shoal.sparse.storage import records, slots

_FULLEST, _GROWTH = 0.75, 1.5
# What an id costs in the index at most, just after that has grown.
SLOT_BYTES = round(slots.SLOT.itemsize * _GROWTH / _FULLEST)
_SLOTS_AT_ONCE = 1 << 18
_CHUNK_BYTES = 32 << 20
_MOST_ROWS = 2**31 - 1


def _zero_pages(size: int, huge: bool) -> mmap.mmap:
    """Memory that is resident only once written. Huge pages speed up random access."""
    try:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError:
        raise ShoalError("a table has run out of memory; add servers, or set eviction.") from None
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def _slots_for(ids: int) -> int:
    """Sizes come from one series, so a table that was loaded has the size of one that grew."""
    size = 1024
    while ids > _FULLEST * size:
        size = int(_GROWTH * size)
    return size


class Index:
    """Maps an id to a row other than 0, and to a stamp."""

    def __init__(self) -> None:
        # With one hash for all, ids read out of a large index would pile up in a small one.
        self._salt = secrets.randbits(63)
        self.count = self.rearrangements = 0
        self._latest: tuple[int, Array, Array] = -1, np.empty(0), np.empty(0)
        self._allocate(_slots_for(0))

    def _allocate(self, size: int) -> None:
        self._pages = _zero_pages(size * slots.SLOT.itemsize, huge=size > _SLOTS_AT_ONCE)
        self.slots = np.frombuffer(self._pages, slots.SLOT)

    @property
    def nbytes(self) -> int:
        return _slots_for(self.count) * slots.SLOT.itemsize

    def find(self, ids: Array, restamp: int = -1) -> tuple[Array, Array]:
        """Return the rows, 0 for absent ids, and the stamps that they had before any `restamp`."""
        rows, stamps = np.empty(len(ids), np.int32), np.empty(len(ids), np.uint32)
        # A push mostly has the ids of the pull before it, whose searches need not be repeated.
        rearrangements, earlier, places = self._latest
        is_known = rearrangements == self.rearrangements and np.array_equal(ids, earlier)
        if not is_known:
            places = np.empty(len(ids), np.intp)

        def search(_: int, a: int, b: int) -> None:
            if not is_known:
                slots.homes(self.slots, self._salt, ids[a:b], places[a:b])
            slots.find(self.slots, ids[a:b], places[a:b], restamp, rows[a:b], stamps[a:b])

        run_parts(split(len(ids), MISS_WORK), search)
        if not is_known and len(ids) <= _SLOTS_AT_ONCE:
            self._latest = self.rearrangements, ids.copy(), places
        return rows, stamps

    def put(self, ids: Array, rows: Array, stamps: Array | int) -> None:
        if self.count + len(ids) > _FULLEST * len(self.slots):
            self._grow(_slots_for(self.count + len(ids)))
        stamps = np.full(len(ids), stamps, np.uint32)
        self.count += slots.put(self.slots, self._salt, ids, rows.astype(np.int32), stamps)

    def restamp(self, ids: Array, rows: Array, stamps: Array) -> None:
        """Set the stamps of ids that are present, whose slots stay where they are."""
        slots.put(self.slots, self._salt, ids, rows, stamps)

    def _grow(self, size: int) -> None:
        """Slots keep their order, so the new pages fill as the old ones are given back."""
        old, pages = self.slots, self._pages
        self._allocate(size)
        for start in range(0, len(old), _SLOTS_AT_ONCE):
            part = old[start : start + _SLOTS_AT_ONCE]
            slots.move(part, self.slots, self._salt)
            pages.madvise(mmap.MADV_DONTNEED, start * old.itemsize, part.nbytes)
        self.rearrangements += 1

    def remove(self, ids: Array) -> None:
        slots.remove(self.slots, self._salt, ids)
        self.count -= len(ids)
        self.rearrangements += 1

    def scan(self) -> Iterator[Array]:
        """Copies of the occupied slots, a bounded number at a time."""
        for start in range(0, len(self.slots), _SLOTS_AT_ONCE):
            part = self.slots[start : start + _SLOTS_AT_ONCE]
            yield part[part["row"] != 0]


class Numbers(ABC):
    """Hands out the numbers of records that are `width` wide."""

    def __init__(self, width: int, dtype: np.dtype) -> None:
        self.width, self.dtype, self.stride = width, dtype, width * dtype.itemsize
        self._free, self._end = np.empty(0, np.int32), 1

    @property
    def count(self) -> int:
        return self._end - 1 - len(self._free)

    @property
    def nbytes(self) -> int:
        return self.count * self.stride

    @abstractmethod
    def _reserve(self, end: int) -> None:
        """Make room for the records below `end`."""

    def take(self, count: int) -> Array:
        """Return the numbers of `count` unused records, which may still hold old values."""
        kept = max(0, len(self._free) - count)
        reused = self._free[kept:]
        end = self._end + count - len(reused)
        if end > _MOST_ROWS:
            raise ShoalError(f"a process holds at most {_MOST_ROWS:,} rows; add servers.")
        self._reserve(end)
        fresh = np.arange(self._end, end, dtype=np.int32)
        self._free, self._end = self._free[:kept], end
        return np.concatenate([reused, fresh])

    def release(self, rows: Array) -> None:
        self._free = np.concatenate([self._free, rows])


class Records(Numbers):
    """Numbered records, in chunks that never move."""

    def __init__(self, width: int, dtype: np.dtype) -> None:
        super().__init__(width, dtype)
        self._shift = (_CHUNK_BYTES // self.stride).bit_length() - 1
        self._chunks: list[Array] = []
        self._reserve(self._end)

    def _reserve(self, end: int) -> None:
        while len(self._chunks) << self._shift < end:
            pages = _zero_pages(self.stride << self._shift, huge=bool(self._chunks))
            self._chunks.append(np.frombuffer(pages, np.uint8))
            addresses = np.array([chunk.ctypes.data for chunk in self._chunks], np.intp)
            self.places = records.Chunks(addresses, self._shift, self.stride)

    def addresses(self, rows: Array) -> Array:
        chunks, within = np.divmod(rows, 1 << self._shift)
        return self.places.addresses[chunks] + within * self.stride

    def read(self, rows: Array, first: int, columns: int) -> Array:
        out = np.empty((len(rows), columns), self.dtype)
        run_parts(
            split(len(rows), MISS_WORK),
            lambda _, a, b: records.read(self.places, rows[a:b], first, out[a:b]),
        )
        return out

    def scan(self, rows: Array) -> Array:
        """Whole records, which are not about to be used again."""
        return self.read(rows, 0, self.width)

    def write(self, rows: Array, first: int, values: Array) -> None:
        records.write(self.places, rows, first, np.ascontiguousarray(values, self.dtype))

    def start(self, rows: Array, weights: Array, rest: Array) -> None:
        """Write whole records, which differ in their weights alone."""
        run_parts(
            split(len(rows), 8 * MISS_WORK),  # Their pages are mostly new.
            lambda _, a, b: records.start(self.places, rows[a:b], weights[a:b], rest[None]),
        )

    def update(
        self, rows: Array, grads: Array, counts: Array, rule: int, settings: tuple[float, ...]
    ) -> None:
        numbers, grads = np.array(settings, self.dtype), np.ascontiguousarray(grads)
        counts = np.require(counts, np.int32, ["C", "W", "A"])
        run_parts(
            split(len(rows), MISS_WORK),
            lambda _, a, b: records.update(
                self.places, rows[a:b], grads[a:b], counts[a:b], rule, numbers
            ),
        )
