"""Events of users with items, sorted on disk into each user's history, in bounded memory."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from shoal.data.tabular.blocks import Block
from shoal.data.tabular.cells import Cells
from shoal.data.tabular.schema import Column
from shoal.errors import ShoalError, _require_version
from shoal.ops.numba import Array

EVENT = np.dtype([("user", "<i8"), ("part", "<i8"), ("time", "<f8"), ("item", "<i8")])
"""Within a user's history, all events of one part come before those of the next."""

_EVENTS_AT_ONCE, _SAMPLES_OF_A_RUN = 1 << 19, 512
_WHOLE_FLOAT = r"^(0|-?[1-9][0-9]*)\.0+$"
_STORED, _VERSION = ("user", "time", "item"), 1


def key_column(name: str) -> Column:
    """Return a column that has one id in a cell, of any spelling."""
    return Column(name, "id", "", spelling="text", uniform=True)


def single_ids(block: Block, column: Column) -> tuple[Array, Array]:
    """Return each row's one id in the column, or 0, and which rows have one."""
    ids, counts = column.ids(block)
    if (counts > 1).any():
        where = block.where(int(counts.argmax()))
        raise ShoalError(f"{where} has several ids in {column.name}; give each a row of its own.")
    each = np.zeros(block.rows, np.int64)
    each[counts > 0] = ids
    return each, counts > 0


def places_in(known: Array, ids: Array) -> Array:
    """Return where each id is among the sorted `known` ones, or -1."""
    if not len(known):
        return np.full(ids.shape, -1)
    places = known.searchsorted(ids).clip(max=len(known) - 1)
    return np.where(known[places] == ids, places, -1)


def spans(starts: Array, lengths: Array) -> Array:
    """Return the numbers of the ranges with these starts and lengths, one range after another."""
    return np.arange(lengths.sum()) + (starts - (lengths.cumsum() - lengths)).repeat(lengths)


class Names:
    """The text that each id of a column first had, so that answers can carry the file's own."""

    def __init__(self) -> None:
        self._ids, self._texts = [np.empty(0, np.int64)], [pa.array([], pa.large_string())]

    def add(self, ids: Array, texts: pa.Array) -> None:
        self._ids.append(ids)
        self._texts.append(texts.cast(pa.large_string()))
        if sum(map(len, self._ids[1:])) > len(self._ids[0]):
            self.sorted()

    def add_column(self, block: Block, column: Column, ids: Array, given: Array) -> None:
        """Take the ids that `single_ids` has found."""
        found, firsts = np.unique(ids[given], return_index=True)
        cells, rows = Cells(block, column.name, column.uniform), np.flatnonzero(given)[firsts]
        texts = cells.text().take(rows if cells.bounds is None else cells.bounds[rows])
        # A column of integers with gaps is often saved as floats, and 7.0 is the id 7.
        texts = pc.replace_substring_regex(pc.utf8_trim_whitespace(texts), _WHOLE_FLOAT, r"\1")
        self.add(found, texts)

    def sorted(self) -> tuple[Array, pa.Array]:
        """Return the distinct ids in rising order, and their texts."""
        ids, firsts = np.unique(np.concatenate(self._ids), return_index=True)
        self._ids, self._texts = [ids], [pa.concat_arrays(self._texts).take(firsts)]
        return ids, self._texts[0]


def as_typed(texts: pa.Array) -> pa.Array:
    """Return ids as integers if all are plain ones that any JSON reader keeps, or else as text."""
    is_plain = pc.match_substring_regex(texts, "^(0|-?[1-9][0-9]{0,14})$")
    return texts.cast(pa.int64() if pc.all(is_plain).as_py() else pa.string())


def _mapped(path: Path, dtype: np.dtype | str) -> Array:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)


@dataclass(frozen=True)
class Events:
    """Histories, one user's after another's, each from its oldest event."""

    users: Array  # (users,) rising
    bounds: Array  # (users, parts + 1) where each part of a history starts, and the last one ends
    items: Array
    times: Array

    @classmethod
    def mapped(cls, folder: Path, parts: int) -> "Events":
        """Map what `sort_events` has written."""
        users, bounds, items = (_mapped(folder / n, "<i8") for n in ("users", "bounds", "items"))
        return cls(users, bounds.reshape(-1, parts + 1), items, _mapped(folder / "times", "<f8"))

    def save_latest(self, path: Path, count: int, known: Array | None = None) -> None:
        """Write each user's last `count` events, or those of them whose items are `known`."""
        fields = [(name, pa.from_numpy_dtype(EVENT[name])) for name in _STORED]
        schema, at_once = pa.schema(fields, {"version": str(_VERSION)}), _EVENTS_AT_ONCE // count
        with parquet.ParquetWriter(path, schema) as writer:
            for start in range(0, len(self.users), at_once + 1):
                some = slice(start, start + at_once + 1)
                ends = self.bounds[some, -1]
                lengths = np.minimum(ends - self.bounds[some, 0], count)
                kept = spans(ends - lengths, lengths)
                columns = [self.users[some].repeat(lengths), self.times[kept], self.items[kept]]
                if known is not None:
                    columns = [x[places_in(known, columns[2]) >= 0] for x in columns]
                writer.write_batch(pa.record_batch(columns, schema=schema))


def stored_events(path: Path) -> Iterator[Array]:
    """Yield what `Events.save_latest` has written, as events of part 0."""
    try:
        with parquet.ParquetFile(path) as file:
            _require_version(path, int(file.schema_arrow.metadata[b"version"]), _VERSION)
            for batch in file.iter_batches(use_threads=False):
                events = np.zeros(len(batch), EVENT)
                for name in _STORED:
                    events[name] = batch[name].to_numpy()
                yield events
    except (OSError, KeyError, TypeError, ValueError, pa.ArrowException):
        raise ShoalError(f"{path} is missing or damaged; restore it.") from None


def in_order(events: Array, parts: int) -> Events:
    """Sort events that fit in memory. Those of one time keep their order.

    An event that repeats the user, time and item of one before it is left out.
    """
    order = np.lexsort([events[name] for name in ("item", "time", "user")])
    is_repeat = np.ones(max(0, len(events) - 1), bool)
    for values in (events[name][order] for name in _STORED):
        is_repeat &= values[1:] == values[:-1]
    events = np.delete(events, order[1:][is_repeat])
    events = events[np.lexsort([events[name] for name in ("time", "part", "user")])]
    users, owners = np.unique(events["user"], return_inverse=True)
    slots = np.arange(len(users))[:, None] * parts + np.arange(parts + 1)
    bounds = (owners * parts + events["part"]).searchsorted(slots)
    return Events(users, bounds, events["item"].copy(), events["time"].copy())


def _runs(chunks: Iterable[Array]) -> Iterator[Array]:
    """Join chunks into runs that fit in memory, each sorted by user."""
    chunks = iter(chunks)
    for first in chunks:
        held, size = [first], len(first)
        while size < _EVENTS_AT_ONCE and (more := next(chunks, None)) is not None:
            held.append(more)
            size += len(more)
        run = np.concatenate(held)
        yield run[run["user"].argsort(kind="stable")]


def sort_events(chunks: Iterable[Array], parts: int, folder: Path) -> int:
    """Write the events as `in_order` sorts them, and return how many it has left out.

    Sorted runs go to a spool, and are then merged one range of users at a time.
    """
    spool, ends, samples = folder / "spool", [0], [np.empty(0, np.int64)]
    stride = -(-_EVENTS_AT_ONCE // _SAMPLES_OF_A_RUN)
    with spool.open("wb") as file:
        for run in _runs(chunks):
            file.write(run.data)
            ends.append(ends[-1] + len(run))
            samples.append(run["user"][::stride].copy())
    step = _EVENTS_AT_ONCE // stride
    splitters = np.unique(np.sort(np.concatenate(samples))[step::step])

    def read(start: int, stop: int) -> Array:
        return np.fromfile(spool, EVENT, stop - start, offset=start * EVENT.itemsize)

    cuts = [[a, *(a + read(a, b)["user"].searchsorted(splitters)), b] for a, b in pairwise(ends)]
    written = 0
    with ExitStack() as stack:
        names = ("users", "bounds", "items", "times")
        out = {name: stack.enter_context((folder / name).open("wb")) for name in names}
        for number in range(len(splitters) + 1) if cuts else ():
            some = in_order(np.concatenate([read(*at[number : number + 2]) for at in cuts]), parts)
            for name, values in (vars(some) | {"bounds": some.bounds + written}).items():
                out[name].write(values.reshape(-1).data)
            written += len(some.items)
    spool.unlink()
    return ends[-1] - written
