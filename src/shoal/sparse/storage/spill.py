"""Records of which the most used are in memory, in slots, and the rest in a scratch file."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from shoal.errors import ShoalError
from shoal.ops.numba import AHEAD, Array, lean_kernel, prefetch
from shoal.sparse.storage.memory import Numbers, Records
from shoal.sparse.storage.scratch import ScratchFile

# A slot's marks. Each read adds to its uses, and each pass of the hand takes one away.
_USES, _CHANGED, _PINNED = 3, 4, 8
_FEWEST_SLOTS, _BYTES_FOR_A_SLOT = 16, 9
_BYTES_AT_ONCE = 4 << 20


@lean_kernel
def _look_up(whereabouts: Array, marks: Array, rows: Array, changes: bool, slots: Array) -> None:
    """Fill in the records' slots, or -1 for those that have none, and mark them."""
    for index in range(len(rows)):
        prefetch(np.intp(whereabouts.ctypes.data) + 4 * rows[min(index + AHEAD, len(rows) - 1)])
        slot = whereabouts[max(0, rows[index])]
        slots[index] = slot if slot > 0 else -(rows[index] > 0)
    for slot in slots:
        mark = marks[max(0, slot)]
        marks[max(0, slot)] = mark | _CHANGED if changes else mark + (mark & _USES < _USES)


@lean_kernel
def _choose(marks: Array, hand: int, kept: Array, chosen: Array) -> int:
    """Fill in the next slots without uses, other than those `kept`, and return the last."""
    for slot in kept:
        marks[max(0, slot)] |= _PINNED
    for index in range(len(chosen)):
        while True:
            hand = hand + 1 if hand + 1 < len(marks) else 1
            if not marks[hand] & (_USES | _PINNED):
                break
            marks[hand] -= marks[hand] & _USES > 0
        chosen[index] = hand
        marks[hand] |= _PINNED
    for slot in kept:
        marks[max(0, slot)] &= 0xFF ^ _PINNED
    for slot in chosen:
        marks[slot] &= 0xFF ^ _PINNED
    return hand


class SpillingRecords(Numbers):
    """As `Records`, with at most `memory` bytes of them in memory."""

    def __init__(self, width: int, dtype: np.dtype, memory: int) -> None:
        super().__init__(width, dtype)
        size = max(_FEWEST_SLOTS, min(memory // (self.stride + _BYTES_FOR_A_SLOT), 2**31 - 2))
        self._held, self._file = Records(width, dtype), ScratchFile(self.stride)
        self._held.take(size)
        self._whereabouts = np.zeros(1, np.int32)
        """For each record its slot, or minus its place in the file, or 0 before it is written."""
        # For each slot, its record and the place that this came from, or 0.
        self._owners, self._homes = np.zeros((2, size + 1), np.int32)
        self._marks, self._hand = np.zeros(size + 1, np.uint8), 0

    def _reserve(self, end: int) -> None:
        if end > (size := len(self._whereabouts)):
            self._whereabouts = np.pad(self._whereabouts, (0, max(end - size, size // 4)))

    def _vacate(self, slots: Array) -> None:
        changed = slots[self._marks[slots] & _CHANGED > 0]
        places, stale = self._file.store(self._held.scan(changed)), self._homes[changed]
        self._file.free(stale[stale > 0])
        self._homes[changed] = places
        self._whereabouts[self._owners[slots]] = -self._homes[slots]
        self._owners[slots] = self._homes[slots] = self._marks[slots] = 0

    def share(self) -> None:
        """Before a fork. With every change on disk, processes that only read keep to one file."""
        changed = 1 + np.flatnonzero(self._marks[1:] & _CHANGED)
        with suppress(ShoalError):  # A full disk is reported by the next call that needs room.
            for slots in np.array_split(changed, 1 + len(changed) * self.stride // _BYTES_AT_ONCE):
                self._vacate(slots)
        self._file.is_shared = True

    def _slots_of(self, rows: Array, changes: bool) -> Array:
        """Brings them into memory. They are fewer than the slots."""
        _look_up(self._whereabouts, self._marks, rows, changes, slots := np.empty_like(rows))
        if len(missing := np.flatnonzero(slots < 0)):
            new, repeats = np.unique(rows[missing], return_inverse=True)
            self._hand = _choose(self._marks, self._hand, slots, free := np.empty_like(new))
            self._vacate(free)
            stored = (places := -self._whereabouts[new]) > 0
            self._file.load(places[stored], self._held.addresses(free[stored]))
            self._whereabouts[new], self._owners[free], self._homes[free] = free, new, places
            self._marks[free] = _CHANGED * (changes | ~stored)
            slots[missing] = free[repeats]
        return slots

    def _in_memory(self, rows: Array, changes: bool, work: Callable[[Array, slice], None]) -> None:
        at_once = len(self._owners) // 2
        for some in (slice(start, start + at_once) for start in range(0, len(rows), at_once)):
            work(self._slots_of(np.ascontiguousarray(rows[some], np.int32), changes), some)

    def read(self, rows: Array, first: int, columns: int) -> Array:
        parts = [np.empty((0, columns), self.dtype)]
        self._in_memory(
            rows, False, lambda at, _: parts.append(self._held.read(at, first, columns))
        )
        return parts[-1] if len(parts) == 2 else np.concatenate(parts)

    def scan(self, rows: Array) -> Array:
        whole = self._held.scan(found := self._whereabouts[rows.clip(0)])
        stored = np.flatnonzero(found < 0)
        self._file.load(-found[stored], whole.ctypes.data + self.stride * stored)
        return whole

    def write(self, rows: Array, first: int, values: Array) -> None:
        self._in_memory(rows, True, lambda at, some: self._held.write(at, first, values[some]))

    def start(self, rows: Array, weights: Array, rest: Array) -> None:
        self._in_memory(rows, True, lambda at, some: self._held.start(at, weights[some], rest))

    def update(
        self, rows: Array, grads: Array, counts: Array, rule: int, settings: tuple[float, ...]
    ) -> None:
        self._in_memory(
            rows,
            True,
            lambda at, some: self._held.update(at, grads[some], counts[some], rule, settings),
        )
