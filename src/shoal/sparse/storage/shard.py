"""The rows of a table that one process holds.

In the index, a positive row is a record's number, and a negative one counts the occurrences of an
id that waits for admission. A stamp is twice the clock at the id's last step.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from shoal.errors import ShoalError
from shoal.ops.numba import Array, uniforms
from shoal.random import key_of
from shoal.row_parameters import Contents, Page
from shoal.sparse.storage.bags import distinct
from shoal.sparse.storage.forks import watch_forks
from shoal.sparse.storage.initializers import parse_initializer
from shoal.sparse.storage.memory import SLOT_BYTES, Index, Records
from shoal.sparse.storage.optimizers import SGD
from shoal.sparse.storage.snapshot import Removals, Snapshot
from shoal.sparse.storage.spec import Spec
from shoal.sparse.storage.spill import SpillingRecords
from shoal.sparse.storage.store import Absent, Size, Update, summed

_MADE_AT_ONCE = 1 << 17


class Shard:
    """One of a table's `shards` stores. Each call is atomic, and its loops are free of the GIL."""

    _snapshot: Snapshot | None

    def __init__(self, spec: Spec, shards: int = 1) -> None:
        self.spec, self._shards, self.lock = spec, shards, threading.RLock()
        self.reset(0)
        watch_forks(self)

    @contextmanager
    def _forking(self) -> Iterator[None]:
        """Leave each process with a table of its own, which no call is halfway through."""
        with self.lock:
            parent = os.getpid()
            if isinstance(self._records, SpillingRecords):
                self._records.share()
            yield
            if os.getpid() != parent:
                self._snapshot = None  # Its spool is the parent's.

    def reset(self, clock: int) -> None:
        spec = self.spec
        with self.lock:
            self.clock, self._index = clock, Index()
            shape = spec.trained_width + spec.counts_frequency, np.dtype(spec.dtype)
            self._records: Records | SpillingRecords = (
                SpillingRecords(*shape, spec.memory_bytes // self._shards)
                if spec.memory_bytes
                else Records(*shape)
            )
            self._snapshot = None
            self._removals = Removals(clock)

    def size(self) -> Size:
        with self.lock:
            return Size(self._records.count, self._records.nbytes + self._index.nbytes)

    def has(self, ids: Array) -> Array:
        with self.lock:
            return self._index.find(ids)[0] > 0

    def read(self, ids: Array, absent: Absent, columns: int | None = None) -> Array:
        """Return the first `columns` of each record; by default, the weights."""
        absent = "zeros" if self.spec.admission else absent
        with self.lock:
            rows, _ = self._index.find(ids)
            if absent == "create":
                self._complete(ids, rows)
            values = self._records.read(rows, 0, columns or self.spec.dim)
        if absent == "first":
            values[rows == 0] = self.spec.first_rows(ids[rows == 0])
        return values

    def _complete(self, ids: Array, rows: Array) -> None:
        """Make a record for each id that has none, and put its number in `rows`."""
        if len(missing := np.flatnonzero(rows <= 0)):
            new, places, _ = distinct(ids[missing])
            rows[missing] = self._create(new)[places]

    def _create(self, ids: Array) -> Array:
        spec, rows = self.spec, self._records.take(len(ids))
        rest = np.concatenate([spec.first_state, np.zeros(int(spec.counts_frequency), spec.dtype)])
        at_once = max(1, _MADE_AT_ONCE // spec.dim)
        for start in range(0, len(ids), at_once):
            some = slice(start, start + at_once)
            self._records.start(rows[some], spec.first_rows(ids[some]), rest)
        self._index.put(ids, rows, 2 * self.clock)
        return rows

    def push(self, update: Update, lr: float, steps: int) -> Size:
        optimizer = self.spec.optimizer
        with self.lock:
            rows = self._visit(update)
            settings = lr, *optimizer._settings()
            self._records.update(rows, update.values, update.counts, optimizer._RULE, settings)
            return self._advance(steps)

    def merge(self, update: Update, steps: int) -> Size:
        """Add a trainer's changes to whole records. State that does not add up is replaced."""
        spec = self.spec
        with self.lock:
            rows = self._visit(update)
            values = self._records.read(rows, 0, spec.trained_width)
            if not spec.optimizer._ADDITIVE:
                values[update.values[:, -1] > 0, spec.dim :] = 0
            self._records.write(rows, 0, values + update.values)
            return self._advance(steps)

    def _visit(self, update: Update) -> Array:
        """Note that the ids occurred in this step; return their rows as they were read."""
        ids, _, counts = update
        self._preserve(ids)
        rows, stamps = self._index.find(ids, restamp=2 * self.clock)
        if self.spec.admission is None:
            self._complete(ids, rows)
        elif len(waiting := np.flatnonzero((rows <= 0) & (counts > 0))):
            self._admit(ids[waiting], counts[waiting], -rows[waiting])
        if self.spec.counts_frequency:
            frequencies = self._frequencies(rows, stamps) + counts
            self._records.write(rows, self.spec.trained_width, frequencies[:, None])
        return rows

    def _admit(self, ids: Array, counts: Array, earlier: Array) -> None:
        rule, totals = self.spec.admission, counts.astype(np.int64) + earlier
        assert rule is not None
        if rule.probability is None:
            admitted = totals >= (rule.count or 1)
            self._index.put(ids[~admitted], -totals[~admitted], 2 * self.clock)
        else:
            draws = uniforms(ids, key_of(self.spec.key, "admission", self.clock), 1)[:, 0]
            admitted = draws > (1 - rule.probability) ** counts
        rows = self._create(ids[admitted])
        if self.spec.counts_frequency:
            self._records.write(rows, self.spec.trained_width, totals[admitted, None])

    def _frequencies(self, rows: Array, stamps: Array) -> Array:
        """Return each id's decayed count, as of the current step."""
        assert self.spec.eviction is not None
        counts = self._records.read(rows, self.spec.trained_width, 1)[:, 0] - rows.clip(max=0)
        return counts * np.exp2(((stamps >> 1).astype(np.float64) - self.clock) / self._half_life)

    @property
    def _half_life(self) -> float:
        assert self.spec.eviction is not None
        return self.spec.eviction.half_life

    def _advance(self, steps: int) -> Size:
        """End a step, and evict whatever is due."""
        rule = self.spec.eviction
        if rule is not None and steps:
            sweeps = self.clock // rule.every != (self.clock + steps) // rule.every
            if sweeps and (rule.max_age or rule.min_frequency):
                self._evict([self._stale(slots) for slots in self._index.scan()])
        if rule is not None and rule.max_bytes:
            self._fit(rule.max_bytes / self._shards)
        self.clock += steps
        return self.size()

    def _stale(self, slots: Array) -> Array:
        rule, stale = self.spec.eviction, np.zeros(len(slots), bool)
        assert rule is not None
        if rule.max_age:
            stale |= self.clock - (slots["stamp"] >> 1).astype(np.int64) >= rule.max_age
        if rule.min_frequency:
            stale |= self._frequencies(slots["row"].copy(), slots["stamp"]) < rule.min_frequency
        return slots["id"][stale]

    def _fit(self, limit: float) -> None:
        def recency(slots: Array) -> Array:
            """Return the last step, with ties broken by the id and never by its place in memory."""
            return (slots["stamp"] >> 1) + uniforms(slots["id"].copy(), 0, 1)[:, 0]

        while (used := self._index.count * SLOT_BYTES + self._records.nbytes) > limit:
            order = np.concatenate([recency(slots) for slots in self._index.scan()])
            last = min(int(len(order) * (1 - 0.9 * limit / used)), len(order) - 1)
            order.partition(last)
            self._evict([s["id"][recency(s) <= order[last]] for s in self._index.scan()])

    def _evict(self, parts: list[Array]) -> None:
        if len(ids := np.concatenate(parts)):
            self.remove(ids)

    def remove(self, ids: Array) -> None:
        """Forget these distinct ids."""
        with self.lock:
            self._preserve(ids)
            rows, _ = self._index.find(ids)
            self._index.remove(ids[rows != 0])
            self._records.release(rows[rows > 0])
            self._removals.note(ids, self.clock, self._index.count)

    def assign(self, ids: Array, weights: Array) -> None:
        """Set the weights of these distinct ids, which need have no rows yet."""
        with self.lock:
            self._preserve(ids)
            rows, _ = self._index.find(ids, restamp=2 * self.clock)
            self._complete(ids, rows)
            self._records.write(rows, 0, weights)

    def _preserve(self, ids: Array) -> None:
        if self._snapshot is not None and self._snapshot.abandoned:
            self._snapshot = None
        if self._snapshot is not None:
            self._snapshot.preserve(ids)

    def _pages_of(self, ids: Array, rows: Array, stamps: Array) -> list[Page]:
        spec, steps, made = self.spec, (stamps >> 1).astype(np.int32), rows > 0
        trained = {"id": ids[made], "last_step": steps[made]}
        records = self._records.scan(rows[made])
        for name, (first, columns) in spec.columns().items():
            trained[name] = np.ascontiguousarray(records[:, first : first + columns])
        waiting = {"id": ids[~made], "last_step": steps[~made], "count": -rows[~made]}
        return [page for page in (trained, waiting) if len(page["id"])]

    def start_snapshot(self, since: int | None) -> tuple[int, str, int | None]:
        """Return the clock, a name for `next_page` and the rows. An unfinished one is given up."""
        with self.lock:
            removed = None if since is None or since > self.clock else self._removals.since(since)
            if removed is None:
                since, removed = None, np.empty(0, np.int64)
            removed = removed[self._index.find(removed)[0] == 0]
            stride, rows = self._records.stride, None if since is None else self._records.count
            self._snapshot = Snapshot(self._index, stride, self._pages_of, since or 0, removed)
            return self.clock, self._snapshot.name, rows

    def next_page(self, name: str) -> Page | None:
        with self.lock:
            if self._snapshot is None or self._snapshot.name != name:
                raise ShoalError(
                    f"the table {self.spec.name} was saved or loaded by somebody else during this "
                    "save; save it again."
                )
            if (page := self._snapshot.next_page()) is None:
                self._snapshot = None
            return page

    def snapshot(self, since: int | None = None) -> Contents:
        clock, name, rows = self.start_snapshot(since)
        return Contents(clock, iter(lambda: self.next_page(name), None), rows)

    def restore(self, page: Page) -> None:
        ids, stamps = page["id"], 2 * page["last_step"].astype(np.uint32)
        with self.lock:
            if "count" in page:
                if self.spec.admission is not None:
                    self._index.put(ids, -page["count"], stamps)
                return
            rows = self._records.take(len(ids))
            # A table that did not count frequencies knows only that an id occurred once.
            page = {"frequency": np.ones((len(ids), 1)), **page}
            parts = [page[name] for name in self.spec.columns()]
            self._records.write(rows, 0, np.concatenate(parts, 1, dtype=self.spec.dtype))
            self._index.put(ids, rows, stamps)


def compile_kernels(dtype: str = "float32", spills: bool = False) -> None:
    """Compile now what a first request would, which has a deadline to keep."""
    init = "normal(0, 1)"
    shard = Shard(Spec("", 2, dtype, parse_initializer(init), init, SGD(), None, None, 0, spills))
    ids = np.arange(1000)
    shard.push(summed([Update(ids, shard.read(ids, "create"), np.ones(1000, np.int32))]), 0.0, 1)
    list(shard.snapshot().pages)
    shard.remove(ids)
