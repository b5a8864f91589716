"""How the row gradients of several trainers reach a table."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch

from shoal.distributed import Group, all_to_all, results_of
from shoal.ops.numba import Array
from shoal.sparse.service import RemoteRows
from shoal.sparse.storage import (
    Absent,
    Admission,
    Shard,
    Size,
    Store,
    Update,
    shards_of,
    summed,
    total_size,
)


def _exchange(parts: list[Update], group: Group) -> Update:
    """Send parts[r] to rank r, and sum what arrives in rank order."""
    values = parts[0].values
    row = np.dtype([("id", "i8"), ("values", values.dtype, values.shape[1:]), ("count", "i4")])
    send = [len(part.ids) for part in parts]
    packed = np.empty(sum(send), row)
    for name, column in zip(row.names or (), zip(*parts, strict=True), strict=True):
        np.concatenate(column, out=packed[name])
    message = torch.from_numpy(packed.view(np.uint8).reshape(-1, row.itemsize)).to(group._device)
    arrived = (
        all_to_all(message, send, group=group, check=False).cpu().numpy().reshape(-1).view(row)
    )
    return summed([Update(arrived["id"], arrived["values"], arrived["count"])])


class Replicated:
    """Sync mode in memory: every rank holds the whole table, and applies every rank's gradient."""

    # Whether `reduce` leaves every rank with the whole gradient, and not with a part.
    whole = True

    def __init__(self, store: Store) -> None:
        self.store, self.group, self.size = store, Group((0,), 0), Size(0, 0)

    def read(self, ids: Array, absent: Absent) -> Array:
        return self.store.read(ids, absent)

    def reduce(self, mine: Update) -> Update:
        """Return the gradient that this rank is to apply."""
        return mine if self.group.size == 1 else _exchange([mine] * self.group.size, self.group)

    def apply(self, update: Update, lr: float) -> None:
        self.size = self.store.push(update, lr, 1)

    def flush(self) -> None:
        """Let all of this rank's steps reach the store."""


class Sync(Replicated):
    """Each server has one trainer, which sums the step's gradients for it and pushes them once."""

    whole = False
    store: RemoteRows

    def reduce(self, mine: Update) -> Update:
        if self.group.size == 1:
            return mine
        owners = shards_of(mine.ids, len(self.store.shards)) % self.group.size
        return _exchange([mine.part(owners == r) for r in range(self.group.size)], self.group)

    def apply(self, update: Update, lr: float) -> None:
        own = self.store.shards[self.group.rank :: self.group.size]
        # Nobody pulls for the next step until every server has this one.
        self.size = total_size(results_of(lambda: self.store.push(update, lr, 1, own), self.group))


class Async(Replicated):
    """Each trainer pushes its own gradient in the background, at most one step behind."""

    whole = False

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._thread = ThreadPoolExecutor(1, "shoal-push")
        self._pending: Future[Size] | None = None

    def reduce(self, mine: Update) -> Update:
        return mine

    def apply(self, update: Update, lr: float) -> None:
        self.flush()
        self._pending = self._thread.submit(self.store.push, update, lr, int(self.group.rank == 0))

    def flush(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            self.size = pending.result()


class Geo(Replicated):
    """Each trainer trains copies of the rows that it meets, and sends its changes every k steps."""

    whole = False
    store: RemoteRows

    def __init__(self, store: RemoteRows, every: int) -> None:
        super().__init__(store)
        self._every = every
        # The servers decide on admission, so the copies admit nobody themselves.
        nobody = Admission(probability=0)
        self._copies = Shard(
            replace(store.spec, admission=nobody, eviction=None, memory_bytes=None)
        )
        self._forget()

    def _forget(self) -> None:
        self._copies.reset(0)
        self._originals: list[Update] = []
        self._occurred: list[Update] = []

    def read(self, ids: Array, absent: Absent) -> Array:
        missing = ~self._copies.has(ids)
        if absent == "create" and missing.any():
            self._fetch(ids[missing])
        values = self._copies.read(ids, "zeros")
        if absent != "create":
            values[missing] = self.store.read(ids[missing], absent)
        return values

    def _fetch(self, ids: Array) -> None:
        records, admitted = self.store.records(ids)
        ids, records, dim = ids[admitted], records[admitted], self.store.spec.dim
        zeros = np.zeros(len(ids), np.int32)
        page = {"weight": records[:, :dim], "state": records[:, dim:]}
        self._copies.restore({"id": ids, "last_step": zeros, **page})
        if not self.store.spec.optimizer._ADDITIVE:
            records[:, dim:] = 0
        self._originals.append(Update(ids, -records, zeros))

    def reduce(self, mine: Update) -> Update:
        return mine

    def apply(self, update: Update, lr: float) -> None:
        self._copies.push(update, lr, 1)
        self._occurred.append(update._replace(values=update.values[:, :0].copy()))
        if len(self._occurred) >= self._every:
            self.flush()

    def flush(self) -> None:
        if self._occurred:
            ids, _, counts = summed(self._occurred)
            now = self._copies.read(ids, "zeros", self.store.spec.trained_width)
            changes = summed([Update(ids, now, counts), *self._originals]).part(slice(len(ids)))
            self.size = self.store.merge(changes, len(self._occurred) * (self.group.rank == 0))
        self._forget()


class Patched(Replicated):
    """For scoring: reads see new rows at once, while those are on their way into the store."""

    store: Shard
    _AT_ONCE = 1 << 12

    def __init__(self, store: Shard, ids: Array, rows: Array, removed: Array) -> None:
        super().__init__(store)
        order = ids.argsort()
        self._patch: tuple[Array, ...] | None = ids[order], rows[order], np.sort(removed)

    def read(self, ids: Array, absent: Absent) -> Array:
        patch, values = self._patch, self.store.read(ids, absent)
        for known, rows in ((patch[2], None), patch[:2]) if patch else ():
            if len(known):
                places = known.searchsorted(ids).clip(max=len(known) - 1)
                found = known[places] == ids
                values[found] = 0 if rows is None else rows[places[found]]
        return values

    def flush(self) -> None:
        """Write the patch to the store, in short turns. Nobody may be reading without the patch."""
        if self._patch is not None:
            ids, rows, removed = self._patch
            for start in range(0, max(len(ids), len(removed)), self._AT_ONCE):
                some = slice(start, start + self._AT_ONCE)
                self.store.remove(removed[some])
                self.store.assign(ids[some], rows[some])
        self._patch = None
