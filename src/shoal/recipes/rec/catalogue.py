"""The items that a model knows: their own ids, their popularity and their features."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from shoal.data.tabular import (
    NEVER_REPEATS,
    Block,
    Column,
    Names,
    Schema,
    SideTable,
    as_typed,
    key_column,
    measured_columns,
    places_in,
    spans,
)
from shoal.errors import ShoalError, _require_version
from shoal.ops.numba import Array

log = logging.getLogger("shoal")

_FILE, _VERSION = "items.parquet", 1
_ROWS_AT_ONCE = 1 << 14
# An earlier run's popularity counts for this much in the next.
_FADING = 0.5


@dataclass(frozen=True)
class Catalogue:
    """Elsewhere an item is known by its place here, and one that is not here by -1."""

    ids: Array  # (V,) rising; they are the items' ids in the table too
    names: pa.Array
    popularity: Array  # (V,)
    feature_ids: Array  # one item's after another's
    feature_bounds: Array  # (V + 1,)

    @classmethod
    def of(
        cls, ids: Array, names: pa.Array, events: Array, earlier: "Catalogue | None",
        sides: Sequence[SideTable], features: Schema,
    ) -> "Catalogue":  # fmt: skip
        """Join the log's items, with their counts of `events`, and those of the other sources."""
        every = Names()
        for known in (earlier,) if earlier else ():
            every.add(known.ids, known.names)
        every.add(ids, names)
        for side in sides:
            every.add_column(
                side.block, key_column(side.key), side.ids, np.ones_like(side.ids, bool)
            )
        all_ids, all_names = every.sorted()
        popularity = np.zeros(len(all_ids))
        popularity[all_ids.searchsorted(ids)] = events
        if earlier:
            popularity[all_ids.searchsorted(earlier.ids)] += _FADING * earlier.popularity
        return cls(all_ids, all_names, popularity, *_features(all_names, sides, features))

    @classmethod
    def load(cls, folder: Path) -> "Catalogue":
        try:
            with parquet.ParquetFile(folder / _FILE) as file:
                table = file.read(use_threads=False)
            _require_version(folder / _FILE, int(table.schema.metadata[b"version"]), _VERSION)
            ids, names, popularity, lists = (
                table[name].combine_chunks() for name in ("id", "item", "popularity", "features")
            )
            features = lists.values.to_numpy(), lists.offsets.to_numpy()
            return cls(ids.to_numpy(), names, popularity.to_numpy(), *features)
        except (OSError, KeyError, TypeError, ValueError, pa.ArrowException):
            raise ShoalError(f"{folder / _FILE} is missing or damaged; restore it.") from None

    def save(self, folder: Path) -> None:
        features = pa.LargeListArray.from_arrays(self.feature_bounds, self.feature_ids)
        columns = {"id": self.ids, "item": self.names, "popularity": self.popularity}
        table = pa.table(columns | {"features": features}, metadata={"version": str(_VERSION)})
        parquet.write_table(table, folder / _FILE)

    def __len__(self) -> int:
        return len(self.ids)

    def places(self, ids: Array) -> Array:
        return places_in(self.ids, ids)

    @cached_property
    def own_ids(self) -> pa.Array:
        """The items as answers have them."""
        return as_typed(self.names)

    @cached_property
    def by_popularity(self) -> Array:
        """The items that have events, from the most popular."""
        return (-self.popularity).argsort(kind="stable")[: np.count_nonzero(self.popularity)]

    @cached_property
    def popularity_ranks(self) -> Array:
        """(V + 1,) each item's place in that order. It is V for the others, and for item -1."""
        ranks = np.full(len(self) + 1, len(self))
        ranks[self.by_popularity] = np.arange(len(self.by_popularity))
        return ranks

    def bags(self, places: Array) -> tuple[Array, Array, Array]:
        """Return the table's ids for these items, each one's own first; their bounds; and weights.

        However many features an item has, together they weigh about as much as its own row.
        """
        if not len(self.feature_ids):
            return self.ids[places], np.arange(len(places) + 1), np.ones(len(places))
        starts = self.feature_bounds[places]
        sizes = self.feature_bounds[places + 1] - starts
        bounds = np.append(0, (sizes + 1).cumsum())
        ids = self.feature_ids[spans(starts - 1, sizes + 1)]
        weights = (sizes.clip(1) ** -0.5).repeat(sizes + 1)
        ids[bounds[:-1]], weights[bounds[:-1]] = self.ids[places], 1
        return ids, bounds, weights


def feature_schema(sides: Sequence[SideTable], earlier: Schema) -> Schema:
    """Return how side tables are read. A column that an earlier run has read stays as it was."""
    known, columns = {c.name: c for c in earlier.columns if c.kind != "skip"}, list[Column]()
    for side in sides:
        guessed = Schema("", tuple(map(_if_of_use, side.guesses)))
        rows = guessed.raw_rows(side.block).compressed()
        measured = measured_columns(guessed, rows.counts, rows.numbers)
        for column in guessed.columns:
            column = measured.get(column.name, column)
            if column.kind == "number" and not any(column.edges):
                column = Column(column.name, "skip", note="too few values for buckets")
            # An empty cell has no row, since an item may be missing from a table altogether.
            column = column if column.kind == "skip" else replace(column, filled=1.0)
            columns.append(column if column.kind == "skip" else known.get(column.name, column))
    return Schema("", tuple(columns))


def _if_of_use(column: Column) -> Column:
    if column.kind == "time" or column.note == NEVER_REPEATS:
        return Column(column.name, "skip", note=column.note or "a time")
    return column


def _features(names: pa.Array, sides: Sequence[SideTable], schema: Schema) -> tuple[Array, Array]:
    """Return the ids of the items' features, a number's being its bucket's, and their bounds."""
    if not schema.features:
        return np.empty(0, np.int64), np.zeros(len(names) + 1, np.int64)
    schema = replace(schema, means=(0.0,) * schema.numbers, deviations=(1.0,) * schema.numbers)
    parts, sizes = [], [np.zeros(1, np.int64)]
    for start in range(0, len(names), _ROWS_AT_ONCE):
        some = names[start : start + _ROWS_AT_ONCE]
        block = Block(len(some), {sides[0].key: some}, lambda _: sides[0].source)
        rows = schema.raw_rows(reduce(lambda rows, side: side.joined(rows), sides, block))
        ids, counts, _ = (x.numpy() for x in schema.inputs(rows.compressed(), np.arange(len(some))))
        sizes.append(counts.sum(1))
        parts.append(ids[np.arange(ids.shape[1]) < sizes[-1][:, None]])
    return np.concatenate(parts), np.concatenate(sizes).cumsum()
