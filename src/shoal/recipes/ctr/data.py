"""Labelled rows, memory-mapped from the cache, and what a new run learns from them."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.data import Indices, cached, from_each_stride
from shoal.data.tabular import (
    DTYPES,
    NEVER_REPEATS,
    SHARE_OF_NEW,
    Column,
    Rows,
    Schema,
    TabularFile,
    covered,
    joined,
    latest,
    measured_columns,
    ordering,
    shape_of_targets,
    write_rows,
)
from shoal.ops.numba import Array
from shoal.random import key_of
from shoal.sparse.storage import shards_of

_CACHE_VERSION = 2
_ROWS_IN_A_SAMPLE = 1 << 16
_ROWS_READ_AT_ONCE, _MOST_IDS_COMPARED = 1 << 16, 1 << 21


def describe_absent(absent: Mapping[str, int]) -> str:
    counted = ", ".join(f"{name} ({count:,} rows)" for name, count in absent.items())
    return f"some files lack columns, which count as empty there: {counted}"


@dataclass(frozen=True)
class Clicks:
    schema: Schema
    folder: Path
    dropout: float = 0.0
    """The share of the cells that are unknown in training."""
    seed: int = 0
    stored: Collection[str] = ()
    """The fingerprints in the checkpoint of a run that resumes."""

    @classmethod
    def of(cls, files: Sequence[TabularFile], schema: Schema, key: object) -> "Clicks":
        """Parse the files, unless the cache has them.

        `key` stands for their contents and format.
        """
        columns = tuple(column.as_read() for column in schema.columns)
        reading = replace(schema, columns=columns, means=(), deviations=(), order=()).to_json()
        key = [_CACHE_VERSION, key, reading]
        return cls(schema, cached("clicks", key, lambda out: write_rows(files, schema, out)))

    @cached_property
    def summary(self) -> dict[str, Any]:
        return json.loads((self.folder / "summary.json").read_text())

    def _mapped(self, name: str, *shape: int) -> Array:
        if 0 in shape:
            return np.empty(shape, DTYPES[name])
        return np.asarray(np.memmap(self.folder / name, DTYPES[name], "r", shape=shape))

    @cached_property
    def rows(self) -> Rows:
        bounds = self._mapped("bounds", len(self) + 1)
        return Rows(
            self._mapped("ids", int(bounds[-1])),
            bounds,
            self._mapped("counts", len(self), len(self.schema.id_columns)),
            self._mapped("numbers", len(self), self.schema.numbers),
            self._mapped("times", len(self), len(self.schema.time_columns)),
        )

    @cached_property
    def _labels(self) -> Array:
        return self._mapped("labels", len(self), *shape_of_targets(self.schema))

    def __len__(self) -> int:
        return self.summary["rows"]

    def batch(
        self, indices: Indices, epochs: Indices | None = None
    ) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor]:
        dropout = None
        if epochs is not None and self.dropout:
            dropout = self.dropout, key_of(self.seed, "unknown") + epochs * len(self) + indices
        inputs = self.schema.inputs(self.rows, indices, dropout)
        return inputs, torch.from_numpy(self._labels[indices])

    def sample(self) -> Indices:
        return from_each_stride(len(self), min(len(self), _ROWS_IN_A_SAMPLE))

    def labels(self, rows: Indices) -> Array:
        """Return (rows, labels), with NaN for a missing one."""
        return self._labels[rows].reshape(len(rows), -1)[:, : len(self.schema.suffixes)]

    def cells(self, rows: Indices, names: Sequence[str]) -> dict[str, tuple[Array, Array]]:
        """Return the ids that these rows have in each of the columns, and how many each has."""
        counts, found = self.rows.counts[rows].astype(np.int64), {}
        ends = counts.cumsum(1) + self.rows.bounds[rows][:, None]
        for place, column in enumerate(self.schema.id_columns):
            if column.name in names:
                own = counts[:, place]
                places = (ends[:, place] - own.cumsum()).repeat(own) + np.arange(own.sum())
                found[column.name] = self.rows.ids[places], own
        return found

    @property
    def class_weights(self) -> Array:
        """For each label, the weight of the rows without it and of those with it."""
        return np.array(self.summary["weights"])

    def filled_columns(self) -> set[str]:
        """Return the columns of ids or numbers in which some row has a value."""
        names = [c.name for c in self.schema.id_columns]
        names += [c.name for c in self.schema.number_columns for _ in range(c.width)]
        return {name for name, rows in zip(names, self.summary["filled"], strict=True) if rows}

    def latest(self, count: int) -> Indices | None:
        """Return the latest rows, the oldest first, unless the times say nothing of them."""
        names = [column.name for column in self.schema.time_columns]
        places = [names.index(name) for name in self.schema.order]

        def times_of(rows: slice) -> Array:
            return joined([self.rows.times[rows, place] for place in places])

        if not places or (rows := latest(times_of, len(self), count)) is None:
            return None
        # Where many rows share a time, a file that has its clicks apart would leave one class.
        is_tied = len(np.unique(joined(list(self.rows.times[rows][:, places].T)))) == 1
        return None if is_tied and len(np.unique(self.labels(rows))) == 1 < count else rows

    def fingerprint(self) -> str:
        """Return a digest of the rows, in its earlier form if the run has stored that."""
        earlier = f"{len(self)}:{self.summary['checksum_by_block']}"
        return earlier if earlier in self.stored else f"{len(self)}:{self.summary['checksum']}"

    def report(self) -> str:
        summary = self.summary
        names = self.schema.labels or ["clicks"]
        rates = (f"{rate:.1%} of them {n}" for rate, n in zip(summary["rates"], names, strict=True))
        parts = [f"{len(self):,} rows, {', '.join(rates)}"]
        if summary["blank"]:
            parts.append(f"passed over {summary['blank']:,} with every cell empty")
        if summary["lines"]:
            parts.append(f"passed over {summary['lines']:,} line(s) that are blank or a title")
        if unknown := summary["unknown"]:
            counted = ", ".join(f"{name} ({count:,} values)" for name, count in unknown.items())
            parts.append(f"left out columns that --columns has not added: {counted}")
        times = {column.name for column in self.schema.time_columns}
        if absent := {name: n for name, n in summary["absent"].items() if name not in times}:
            parts.append(describe_absent(absent))
        return "; ".join(parts)


def unrepeated(clicks: Clicks, names: list[str]) -> list[str]:
    """Return those of the columns whose ids do not repeat in the whole log.

    A long log is judged by the ids that have some hashes, with all their occurrences.
    """
    found = {name: [np.empty(0, np.int64)] for name in names}
    one_in = 1 + len(clicks) // _MOST_IDS_COMPARED
    for start in range(0, len(clicks) * bool(names), _ROWS_READ_AT_ONCE):
        cells = clicks.cells(np.arange(start, min(start + _ROWS_READ_AT_ONCE, len(clicks))), names)
        for name, (ids, _) in cells.items():
            found[name].append(ids[shards_of(ids, one_in) == 0])
    every = {name: np.concatenate(parts) for name, parts in found.items()}
    return [name for name, ids in every.items() if len(np.unique(ids)) >= SHARE_OF_NEW * len(ids)]


def without_unrepeated(clicks: Clicks) -> Schema:
    """Skip columns such as a request's id, whose rows no later request could use."""
    schema = clicks.schema
    shared = {column.shares for column in schema.columns}
    names = [c.name for c in schema.id_columns if c.note == NEVER_REPEATS and c.name not in shared]
    skipped = unrepeated(clicks, names)
    if len(skipped) == len(schema.features):
        return schema
    changed = {c.name: replace(c, note="") for c in schema.id_columns}
    changed |= {name: Column(name, "skip", note=NEVER_REPEATS) for name in skipped}
    return replace(schema, columns=tuple(changed.get(c.name, c) for c in schema.columns))


def fitted(clicks: Clicks, kept: set[str], time: str | None, held_out: float) -> Schema:
    """Return the schema with all that depends on the rows. The columns in `kept` stay as they are.

    `time` is the column that orders the rows, and `held_out` the share that will not be trained on.
    """
    schema, sample = clicks.schema.scaled_to(clicks.rows), clicks.sample()
    counts, numbers, times = (part[sample] for part in clicks.rows[2:])
    by_name = dict(zip((c.name for c in schema.time_columns), times.T, strict=True))
    order = (time,) if time else ordering(by_name) if time is None else ()
    trained = np.arange(len(sample))
    if order:
        trained = joined([by_name[name] for name in order]).argsort(kind="stable")
        trained = trained[: round(len(sample) * (1 - held_out))]
    learned = measured_columns(schema, counts, numbers)
    for column in schema.time_columns:
        periods = covered(by_name[column.name][trained]) if (column.name,) == order else ()
        learned[column.name] = replace(column, periods=periods, optional=True)
    columns = (c if c.name in kept else learned.get(c.name, c) for c in schema.columns)
    return replace(schema, columns=tuple(columns), order=order)
