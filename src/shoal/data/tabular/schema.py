"""How each column is read. It is settled when a run starts."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from shoal.data.tabular.batches import Coding, batch_of, signed_logarithms
from shoal.data.tabular.blocks import Block, column_name, lacking
from shoal.data.tabular.cells import Cells
from shoal.data.tabular.scanning import deal
from shoal.data.tabular.spellings import Spelling
from shoal.data.tabular.times import place_in
from shoal.errors import ShoalError, _require_version
from shoal.ops.numba import Array
from shoal.random import key_of
from shoal.writing import write_text

COLUMNS = "columns.json"
_VERSION = 5
_MOST_IDS = 2**16 - 1
_MOST_ROWS_STACKED = 512
_FURTHEST = 8.0
_COMPLETE = 0.99
_EMPTY = key_of("empty")


@dataclass(frozen=True)
class Column:
    name: str
    kind: Literal["id", "number", "time", "skip"]
    separator: str | None = None
    """The characters between the ids of one cell. A uniform column has | unless this is empty."""
    width: int = 1
    """The numbers in one cell."""
    note: str = ""
    """What the first rows showed."""
    spelling: Spelling = "exact"
    """Which texts are one value, and which a spreadsheet has spoilt."""
    uniform: bool = False
    """Whether a value is the same in any type. Columns from before version 3 are not."""
    shares: str | None = None
    """For a history, the column whose ids it lists."""
    optional: bool = False
    """Whether some training file did not have it."""
    filled: float | None = None
    """The share of the training rows that have it. Before version 4 that was not noted."""
    edges: tuple[tuple[float, ...], ...] = ()
    """For each of its numbers, where the buckets after the first begin, as `Rows` has numbers."""
    periods: tuple[str, ...] = ()
    """What the model takes of a time: its hour, its weekday, or neither."""

    @property
    def is_complete(self) -> bool:
        """Whether it was missing too seldom for the model to learn what that means."""
        return (self.filled or 0) >= _COMPLETE

    def as_read(self) -> "Column":
        """Return it without what was learned from the parsed rows."""
        return replace(self, note="", optional=False, filled=None, edges=(), periods=())

    def times(self, block: Block) -> Array:
        return Cells(block, self.name, self.uniform).times(self.spelling)

    def ids(self, block: Block) -> tuple[Array, Array]:
        separator = "|" if self.uniform and self.separator is None else self.separator
        return Cells(block, self.name, self.uniform).ids(separator, self.spelling)

    def numbers(self, block: Block) -> Array:
        return Cells(block, self.name, self.uniform).numbers(self.width, self.spelling)

    @property
    def key(self) -> int:
        """A table's id is a value XOR its column's key, so that columns share no rows."""
        return key_of("column", self.shares or self.name)


class Embedded(NamedTuple):
    """A column as the table has it: one of ids, a number's bucket, or a period of the time."""

    name: str
    key: int
    empty: int = 0
    """The id of an empty cell, or 0 if that reads as zeros, as an unknown id does."""

    @classmethod
    def of(cls, name: str, is_complete: bool) -> "Embedded":
        key = key_of("column", name)
        return cls(name, key, 0 if is_complete else key ^ _EMPTY)


class Rows(NamedTuple):
    """Rows in the form that the cache keeps."""

    ids: Array  # Row after row, and in each, column after column.
    bounds: Array  # (rows + 1,) where each row's ids start.
    counts: Array  # (rows, id columns)
    numbers: Array  # (rows, numbers), each sign(x) log(1 + |x|), or NaN.
    times: Array  # (rows, time columns), each seconds since 1970, or NaN.

    def compressed(self) -> "Rows":
        """Take the signed logarithms of numbers that are still as they were read."""
        return self._replace(numbers=signed_logarithms(self.numbers))


@dataclass(frozen=True)
class Schema:
    label: str
    columns: tuple[Column, ...]
    means: tuple[float, ...] = ()
    deviations: tuple[float, ...] = ()
    labels: tuple[str, ...] = ()
    """If there are several, all of them as the user wrote them."""
    weight: str | None = None
    group_by: str | None = None
    order: tuple[str, ...] = ()
    """The time column by which the latest rows are held out; or a year's, month's and day's."""
    comparisons: tuple[tuple[str, ...], ...] = ()
    """If any label is a comparison, each one's column, and then any operator and value."""
    joins: tuple[str, ...] = ()
    """The column by which each side table is joined."""
    history: tuple[str, ...] = ()
    """The user's, the item's and the time's columns, if histories are built from earlier rows."""

    @property
    def label_columns(self) -> list[str]:
        compared = [each[0] for each in self.comparisons]
        return compared or [*map(column_name, self.labels)] or [self.label]

    def column(self, name: str) -> Column:
        return next(column for column in self.columns if column.name == name)

    @property
    def suffixes(self) -> list[str]:
        """What sets each label's metrics and scores apart."""
        return [f"_{label}" for label in self.labels] or [""]

    @cached_property
    def features(self) -> list[Column]:
        return [c for c in self.columns if c.kind in ("id", "number") or c.periods]

    @cached_property
    def time_columns(self) -> list[Column]:
        return [column for column in self.columns if column.kind == "time"]

    @cached_property
    def embedded(self) -> list[Embedded]:
        """The columns of the model's ids. A new name has a space, which no file's has."""
        found = [
            Embedded(c.name, c.key)
            if c.filled is None or c.shares
            else Embedded.of(c.name, c.is_complete)
            for c in self.id_columns
        ]
        for c in self.number_columns:
            names = (f"{c.name} bucket {n}" for n, edges in enumerate(c.edges) if edges)
            found += [Embedded.of(name, c.is_complete) for name in names]
        names = (f"{c.name} {period}" for c in self.time_columns for period in c.periods)
        return found + [Embedded.of(name, True) for name in names]

    @cached_property
    def id_columns(self) -> list[Column]:
        return [column for column in self.columns if column.kind == "id"]

    @cached_property
    def number_columns(self) -> list[Column]:
        return [column for column in self.columns if column.kind == "number"]

    @cached_property
    def numbers(self) -> int:
        return sum(column.width for column in self.number_columns)

    def absent_from(self, block: Block, allowed: bool) -> list[str]:
        """Return the columns that the block lacks.

        Unless that is `allowed`, only optional ones may be.
        """
        absent = [] if block.sparse else [c for c in self.features if c.name not in block.columns]
        for column in absent:
            if len(absent) == len(self.features) or not (allowed or column.optional):
                raise lacking(block.where(0), column.name, block.columns, "add it, even if empty.")
        return [column.name for column in absent]

    def raw_rows(self, block: Block, every_time: bool = False, shared: Block | None = None) -> Rows:
        """Parse the block, and the one `shared` row whose columns count for each of its rows.

        Unless `every_time` is wanted, times that the model has no use for are not read.
        """
        if block.rows <= _MOST_ROWS_STACKED:
            # Reading the columns one by one then says which has the mistake.
            with suppress(ShoalError, pa.ArrowException):
                return self._raw_rows(block, every_time, shared, stack=True)
        return self._raw_rows(block, every_time, shared, stack=False)

    def _raw_rows(self, block: Block, every_time: bool, shared: Block | None, stack: bool) -> Rows:
        counts, found = np.empty((block.rows, len(self.id_columns)), np.int32), []
        for column, places, source in _readings(self.id_columns, block, shared, stack):
            values, sizes = column.ids(source)
            found.append((values, sizes := sizes.reshape(len(places), -1), np.array(places)))
            counts[:, places] = sizes.T
        if counts.max(initial=0) > _MOST_IDS:
            place, row = np.unravel_index(counts.T.argmax(), counts.T.shape)
            raise ShoalError(
                f"{block.where(int(row))}: {self.id_columns[place].name} has {counts.max():,} ids; "
                f"keep at most {_MOST_IDS:,} in a cell."
            )
        ends, bounds = counts.cumsum().reshape(counts.shape), np.zeros(block.rows + 1, np.int64)
        bounds[1:] = ends[:, -1] if ends.size else 0
        ids = np.empty(bounds[-1], np.int64)
        for part in found:
            deal(*part, self._keys, ends, ids)
        numbers = np.empty((block.rows, self.numbers))
        for column, places, source in _readings(self.number_columns, block, shared, stack):
            slots = self.first_numbers[places][:, None] + np.arange(column.width)
            values = column.numbers(source).reshape(len(places), -1, column.width)
            numbers[:, slots] = values.swapaxes(0, 1)
        times = np.full((block.rows, len(self.time_columns)), np.nan)
        for column, places, source in _readings(self.time_columns, block, shared, stack=False):
            if column.periods or every_time:
                times[:, places] = column.times(source)[:, None]
        return Rows(ids, bounds, counts.astype(np.uint16), numbers, times)

    @cached_property
    def _keys(self) -> Array:
        return np.array([column.key for column in self.id_columns], np.int64)

    @cached_property
    def first_numbers(self) -> Array:
        """Where each column of numbers begins among a row's numbers."""
        return np.cumsum([0, *(column.width for column in self.number_columns)])[:-1]

    def scaled_to(self, rows: Rows) -> "Schema":
        """Return it with each number's mean and deviation over an even sample of the rows."""
        sample = rows.numbers[:: 1 + len(rows.numbers) // 2**16].astype(float)
        present = np.maximum(1, (~np.isnan(sample)).sum(0))
        means = np.nansum(sample, 0) / present
        deviations = np.sqrt(np.nansum((sample - means) ** 2, 0) / present)
        deviations[deviations < 1e-6] = 1
        return replace(self, means=tuple(means.tolist()), deviations=tuple(deviations.tolist()))

    def inputs(
        self, rows: Rows, chosen: Array, dropout: tuple[float, Array] | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return what the model takes: padded ids, their counts, and numbers with flags."""
        wanted = [(n, period) for n, c in enumerate(self.time_columns) for period in c.periods]
        periods = np.empty((len(chosen), len(wanted)))
        for place, (column, period) in enumerate(wanted):
            periods[:, place] = place_in(period, rows.times[chosen, column])
        ids, counts, numbers = batch_of(rows, chosen, self._coding, periods, _FURTHEST, dropout)
        return torch.from_numpy(ids), torch.from_numpy(counts), torch.from_numpy(numbers)

    @cached_property
    def _coding(self) -> Coding:
        every = [edges for c in self.number_columns for edges in c.edges or [()] * c.width]
        edges = np.full((len(every), max([1, *map(len, every)])), np.inf)
        for row, own in zip(edges, every, strict=True):
            row[: len(own)] = own
        ids = np.array([each[1:] for each in self.embedded], np.int64).reshape(-1, 2)
        scales = np.array([self.means, self.deviations], np.float32)
        return Coding(scales, edges, ids[:, 0].copy(), ids[:, 1].copy())

    def to_json(self) -> dict[str, Any]:
        return {"version": _VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Schema":
        columns = tuple(Column(**_with_tuples(column)) for column in fields["columns"])
        names = ("labels", "order", "comparisons", "joins", "history")
        return cls(
            fields["label"], columns, tuple(fields["means"]), tuple(fields["deviations"]),
            weight=fields.get("weight"), group_by=fields.get("group_by"),
            **{name: _with_tuples(fields.get(name, [])) for name in names},
        )  # fmt: skip

    def save(self, folder: Path) -> None:
        write_text(folder / COLUMNS, json.dumps(self.to_json(), indent=1))

    @classmethod
    def load(cls, folder: Path) -> "Schema":
        try:
            fields = json.loads((folder / COLUMNS).read_bytes())
            _require_version(folder / COLUMNS, fields["version"], _VERSION)
            return cls.from_json(fields)
        except (OSError, ValueError, KeyError, TypeError):
            raise ShoalError(f"{folder / COLUMNS} is missing or damaged; restore it.") from None


def _readings(
    columns: Sequence[Column], block: Block, shared: Block | None, stack: bool
) -> Iterator[tuple[Column, list[int], Block]]:
    """Yield a column to read, the places of the `columns` that it stands for, and its block.

    With `stack`, columns that are read alike become one, each below the last. That spares a few
    rows the fixed cost of every column.
    """
    groups: dict[object, tuple[Block, list[int], list[pa.Array]]] = {}
    for place, c in enumerate(columns):
        source = shared if shared and c.name in shared.columns else block
        if (values := source.columns.get(c.name)) is None:
            values = pa.nulls(source.rows)
        how = source is block, values.type.id, c.separator, c.spelling, c.uniform, c.width
        _, places, arrays = groups.setdefault(how if stack else place, (source, [], []))
        places.append(place)
        arrays.append(values)
    for source, places, arrays in groups.values():
        column = columns[places[0]]
        if places[1:]:
            stacked = {column.name: pa.concat_arrays(arrays)}
            rows = source.rows * len(places)
            source = Block(rows, stacked, str, decimal_comma=source.decimal_comma)
        yield column, places, source


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_tuples(each) for name, each in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
