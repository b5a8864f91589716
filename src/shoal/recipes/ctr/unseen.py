"""Each column's share of ids that have no row, which is how a broken feed shows."""

import logging
from collections.abc import Iterator, Mapping

import numpy as np

from shoal.data import Samples
from shoal.data.tabular import DATES, OF_DAYS, Schema, unpadded
from shoal.ops.numba import Array
from shoal.sparse import Table

log = logging.getLogger("shoal")

_ROWS_AT_ONCE = 4096
_FEWEST_IDS, _LEAST_RISE = 10, 0.1


class Unseen:
    def __init__(self, schema: Schema, table: Table) -> None:
        self._columns, self._table = schema.id_columns, table
        self._empty = np.array([each.empty for each in schema.embedded], np.int64)
        self._ids, self._unseen = np.zeros((2, len(self._columns)))

    def add(self, ids: Array, counts: Array) -> None:
        """For the ids of one cell after another, and their counts (B, F)."""
        self._ids += counts.sum(0)
        if len(new := np.flatnonzero(~self._table._has(ids))):
            cells = counts.cumsum(dtype=np.int64).searchsorted(new, "right")
            self._unseen += np.bincount(cells % counts.shape[1], minlength=counts.shape[1])

    def add_samples(self, samples: Samples, most: int | None = None) -> "Unseen":
        every = np.arange(0, len(samples), 1 + len(samples) // most if most else 1)
        for start in range(0, len(every), _ROWS_AT_ONCE):
            ids, counts = samples.batch(every[start : start + _ROWS_AT_ONCE])[0][:2]
            self.add(*self._as_in_files(unpadded(ids, counts.sum(1)).numpy(), counts.numpy()))
        return self

    def _as_in_files(self, ids: Array, counts: Array) -> tuple[Array, Array]:
        """Take out of a batch the ids of buckets, periods and empty cells."""
        cells = np.arange(counts.size).repeat(counts.ravel())
        places = cells % counts.shape[1]
        is_given = (places < len(self._columns)) & (ids != self._empty[places])
        given = np.bincount(cells[is_given], minlength=counts.size).reshape(counts.shape)
        return ids[is_given], given[:, : len(self._columns)]

    def counts(self) -> Iterator[tuple[str, float, float]]:
        """Each column's name, and its numbers of unseen ids and of all ids."""
        return zip((c.name for c in self._columns), self._unseen, self._ids, strict=True)

    def shares(self) -> dict[str, float]:
        return {name: float(unseen / ids) for name, unseen, ids in self.counts() if ids}

    def report(self, usual: Mapping[str, float]) -> None:
        """`usual` has the shares among training's held-out rows."""
        if shares := self.shares():
            log.info(f"Unseen ids: {', '.join(f'{n} {share:.1%}' for n, share in shares.items())}")
        for column, ids in zip(self._columns, self._ids, strict=True):
            name = column.name
            # Each day is new, and that is no fault.
            if name not in usual or column.spelling in DATES or OF_DAYS.fullmatch(name):
                continue
            if ids < _FEWEST_IDS or (share := shares[name]) < usual[name] + _LEAST_RISE:
                continue
            if share > 2 * usual[name] or 1 - share < (1 - usual[name]) / 2:
                log.warning(
                    f"Warning: {share:.1%} of the ids in {name} are unseen, against "
                    f"{usual[name]:.1%} in training; check its feed for a change of format"
                )
