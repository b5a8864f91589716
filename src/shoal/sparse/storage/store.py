"""What a table asks of the place where its rows are, in this process or on servers."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

from shoal.ops.numba import Array
from shoal.row_parameters import Contents, Page
from shoal.sparse.storage.bags import distinct, sum_by_place

# What a lookup gives for an id that has no row: a new row, the value that one would start with,
# or zeros. A table with an admission rule gives zeros in every case.
Absent = Literal["create", "first", "zeros"]


class Update(NamedTuple):
    """Gradients, or changes, for distinct ids."""

    ids: Array
    values: Array
    counts: Array
    """How often each id occurred, as int32. One that was only drawn as a negative has 0."""

    def part(self, chosen: Array | slice) -> "Update":
        return Update(*(column[chosen] for column in self))


def summed(updates: Sequence[Update]) -> Update:
    """Return each id once, with its values added in the order given."""
    ids, values, counts = (np.concatenate(column) for column in zip(*updates, strict=True))
    found, places, _ = distinct(ids)
    totals = np.bincount(places, counts, len(found)).astype(np.int32)
    return Update(found, sum_by_place(values, places, len(found)), totals)


class Size(NamedTuple):
    rows: int
    bytes: int


def total_size(sizes: Sequence[Sequence[int]]) -> Size:
    return Size(sum(size[0] for size in sizes), sum(size[1] for size in sizes))


class Store(Protocol):
    def read(self, ids: Array, absent: Absent) -> Array:
        """Return (len(ids), dim) weights."""

    def push(self, update: Update, lr: float, steps: int) -> Size:
        """Apply gradients, and then move the table's clock on by `steps`."""

    def size(self) -> Size: ...

    def snapshot(self, since: int | None = None) -> Contents:
        """Return the rows as they are now, whatever is pushed while they are read."""

    def reset(self, clock: int) -> None:
        """Forget every id."""

    def restore(self, page: Page) -> None:
        """Take in a page of ids that are absent."""
