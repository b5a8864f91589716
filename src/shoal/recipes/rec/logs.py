"""Reads a log of events into the cache, and finds where each user's held-out events begin."""

import csv
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from shoal.data import cached, checksum, file_digest
from shoal.data.tabular import (
    EVENT,
    Block,
    Column,
    Corrections,
    Events,
    Names,
    TabularFile,
    lacking,
    single_ids,
    sort_events,
    spans,
    stored_events,
    survey_files,
)
from shoal.errors import ShoalError
from shoal.ops.numba import Array
from shoal.random import key_of
from shoal.sparse.storage import shards_of

EARLIER, TRAINING, VALIDATION, TEST, END = range(5)
"""The parts of a history. The first is what an earlier run has kept of it."""
CURE = "name the log's columns with --user, --item and --time."

_EVENTS_AT_ONCE, _TIMES_LOOKED_AT = 1 << 20, 1 << 18
_DAY, _EARLIEST_DATE = 86_400, 1e8


class EventColumns(NamedTuple):
    user: Column
    item: Column
    time: Column | None

    @classmethod
    def guess(
        cls, files: Sequence[TabularFile], names: Sequence[str], corrections: Corrections,
        usual_time: Column | None,
    ) -> "EventColumns":  # fmt: skip
        """Judge the `names` from the first rows. Dates in an unclear order are as `usual_time`."""
        surveys, path = survey_files(files, corrections, names), files[0].path
        for name in (name for name in names if name not in surveys):
            has_no_time = name in names[2:]
            cure = "name it with --time, or give --time none if the rows are in order."
            raise lacking(str(path), name, surveys, cure if has_no_time else CURE)
        user, item = (surveys[name].single_id(name, path) for name in names[:2])
        for name in names[2:]:
            choice = corrections.of(name) or ""
            time = surveys[name].column(name, choice if choice.startswith("date") else "time", path)
            if time.spelling == "date" and usual_time and usual_time.spelling in ("dmy", "mdy"):
                time = replace(time, spelling=usual_time.spelling)
            return cls(user, item, time)
        return cls(user, item, None)


class Source(NamedTuple):
    """The files of one part of the histories."""

    part: int
    files: Sequence[TabularFile]
    key: object
    columns: EventColumns


class _Reader:
    """Turns blocks into events, and keeps count of what it meets."""

    def __init__(self, names_users: bool) -> None:
        self.items, self.users = Names(), Names() if names_users else None
        self.counts = Counter(rows=0, incomplete=0)

    def events(self, block: Block, source: Source) -> Array:
        columns, events = source.columns, np.empty(block.rows, EVENT)
        for column in filter(None, columns):
            if column.name not in block.columns and not block.sparse:
                raise lacking(block.where(0), column.name, block.columns, CURE)
        (users, has_user), (items, has_item) = (single_ids(block, c) for c in columns[:2])
        kept, numbers = has_user & has_item, self.counts["rows"] + np.arange(block.rows)
        events["user"], events["item"], events["part"] = users, items, source.part
        events["time"] = columns.time.times(block) if columns.time else numbers
        if columns.time and (is_timeless := kept & ~np.isfinite(events["time"])).any():
            where = block.where(int(is_timeless.argmax()))
            raise ShoalError(f"{where} has no {columns.time.name}; fill it in, or delete the row.")
        self.counts.update(rows=block.rows, incomplete=int((~kept).sum()))
        self.items.add_column(block, columns.item, items, kept)
        if self.users:
            self.users.add_column(block, columns.user, users, kept)
        return events[kept]


@dataclass(frozen=True)
class Log:
    folder: Path
    path: Path
    """Its first file, for messages."""

    @classmethod
    def of(
        cls, sources: Sequence[Source], earlier: Path | None = None, names_users: bool = False
    ) -> "Log":
        """Read and sort the events, unless the cache has them. `earlier` has stored ones."""

        def write(folder: Path) -> None:
            reader = _Reader(names_users)

            def chunks() -> Iterator[Array]:
                for source in sources:
                    for block in (block for file in source.files for block in file.blocks()):
                        yield reader.events(block, source)
                yield from stored_events(earlier) if earlier else ()

            repeated = sort_events(chunks(), END, folder)
            for name, names in (("items", reader.items), ("users", reader.users or Names())):
                table = pa.table(names.sorted(), names=["id", "name"])
                parquet.write_table(table, folder / f"{name}.parquet")
            events = Events.mapped(folder, END)
            summary = {"repeated": repeated, "checksum": checksum([events.items, events.bounds])}
            (folder / "summary.json").write_text(json.dumps({**reader.counts, **summary}))

        key = [[s.part, s.key, [c and asdict(c) for c in s.columns]] for s in sources]
        stored = earlier and earlier.is_file() and file_digest(earlier)
        log = cls(cached("events", [key, stored, names_users], write), sources[0].files[0].path)
        if log.summary["rows"] == log.summary["incomplete"]:
            raise ShoalError(f"{log.path} has no row with both a user and an item; {CURE}")
        return log

    @cached_property
    def summary(self) -> dict[str, Any]:
        return json.loads((self.folder / "summary.json").read_text())

    @cached_property
    def events(self) -> Events:
        return Events.mapped(self.folder, END)

    def names(self, of: str) -> tuple[Array, pa.Array]:
        """Return the sorted ids of the files' "items" or "users", and their texts."""
        with parquet.ParquetFile(self.folder / f"{of}.parquet") as file:
            ids, texts = (x.combine_chunks() for x in file.read(use_threads=False).columns)
        return ids.to_numpy(), texts

    def report(self) -> str:
        summary, bounds = self.summary, self.events.bounds
        lengths = bounds[:, END] - bounds[:, TRAINING]
        parts = [f"{lengths.sum():,} events of {np.count_nonzero(lengths):,} users"]
        if summary["incomplete"]:
            parts.append(f"passed over {summary['incomplete']:,} row(s) without a user or an item")
        if summary["repeated"]:
            parts.append(f"took {summary['repeated']:,} once that repeat a user, item and time")
        return f"{self.path.name}: {'; '.join(parts)}"

    def count_items(self, starts: Array, stops: Array, ids: Array) -> Array:
        """Return how often each of the sorted `ids` occurs in these ranges, which have no other."""
        counts = np.zeros(len(ids), np.int64)
        for places in _in_chunks(starts, stops):
            np.add.at(counts, ids.searchsorted(self.events.items[places]), 1)
        return counts


def _in_chunks(starts: Array, stops: Array) -> Iterator[Array]:
    """Yield the numbers in the ranges, a bounded number of ranges' at a time."""
    lengths = stops - starts
    cuts = lengths.cumsum().searchsorted(np.arange(0, lengths.sum(), _EVENTS_AT_ONCE)[1:])
    return map(spans, np.split(starts, cuts), np.split(lengths, cuts))


def some_users(events: Events, eligible: Array, limit: int) -> Array:
    """Return up to `limit` of the users for whom `eligible` holds. Their ids alone decide which."""
    users = np.flatnonzero(eligible)
    draws = shards_of(events.users[users] ^ key_of("held out"), 2**31 - 1)
    return np.sort(users[draws.argsort(kind="stable")[:limit]])


def holding_out_last(events: Events, for_val: int, for_test: int) -> Array:
    """Return bounds that give the test so many users' last event, and validation the one before."""
    bounds = np.array(events.bounds)
    eligible = bounds[:, VALIDATION] - bounds[:, TRAINING] > 1 + bool(for_test)
    # The fewer users are among the more, so no test's event is in a validated history.
    bounds[some_users(events, eligible, for_test), VALIDATION:END] -= 1
    bounds[some_users(events, eligible, for_val), VALIDATION] -= 1
    return bounds


def holding_out_latest(log: Log, for_val: float, for_test: float) -> Array:
    """Return bounds that hold out about these shares of the events, from the latest.

    They are whole days in UTC, if the times are dates and there are enough days.
    """
    events, bounds = log.events, np.array(log.events.bounds)
    starts, stops = bounds[:, TRAINING].copy(), bounds[:, VALIDATION].copy()
    stride = 1 + len(events.times) // _TIMES_LOOKED_AT
    times = np.sort(np.concatenate([events.times[p[::stride]] for p in _in_chunks(starts, stops)]))
    days, needed = times // _DAY * _DAY, 2 + bool(for_test)
    if np.median(times) > _EARLIEST_DATE and len(np.unique(days)) >= needed:
        times = days
    if len(distinct := np.unique(times)) < needed:
        raise ShoalError(
            f"{log.path} has only {len(distinct)} different time(s), so no last days can be held "
            "out; give --split last."
        )
    end = len(distinct)
    for part, share in [(TEST, for_test)] * bool(for_test) + [(VALIDATION, for_val + for_test)]:
        wanted = distinct.searchsorted(times[int(max(0, 1 - share) * (len(times) - 1))])
        end = min(max(wanted, part - TRAINING), end - 1)
        is_before = np.zeros(len(starts), np.int64)
        for places in _in_chunks(starts, stops):
            owners = stops.searchsorted(places[events.times[places] < distinct[end]], "right")
            np.add.at(is_before, owners, 1)
        bounds[:, part] = starts + is_before
    return bounds


def generated_events() -> Path:
    """Return a generated log, in which users wander among the items of a few tastes."""

    def write(folder: Path) -> None:
        draws = np.random.RandomState(0)  # Unlike a Generator's, its stream never changes.
        users, tastes, each = 2000, 25, 40
        with (folder / "events.csv").open("w", newline="") as file:
            out = csv.writer(file)
            out.writerow(["user", "item", "time"])
            for user in range(users):
                taste, place, items = draws.randint(tastes), draws.zipf(1.3), []
                for _ in range(3 + draws.geometric(0.1)):
                    items.append(taste * each + place % each)
                    taste = draws.randint(tastes) if draws.uniform() < 0.1 else taste
                    place = (place + draws.zipf(1.7)) % each
                out.writerows((f"u{user}", item, n) for n, item in enumerate(dict.fromkeys(items)))

    return cached("builtin", "events", write) / "events.csv"
