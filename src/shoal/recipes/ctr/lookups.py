"""The columns that a raw log lacks: those of side tables, and each user's earlier clicks."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from shoal.data import cached, file_digest
from shoal.data.tabular import (
    EVENT,
    Block,
    Column,
    Events,
    Schema,
    SideTable,
    TabularFile,
    key_column,
    labels_of,
    lacking,
    places_in,
    single_ids,
    sort_events,
    spans,
    stored_events,
)
from shoal.ops.numba import Array, kernel

SEEN = "seen"


@kernel
def _first_not_before(times: Array, starts: Array, stops: Array, moments: Array) -> Array:
    """Return where each moment belongs in its range of rising times."""
    places = np.empty(len(starts), np.int64)
    for row in range(len(starts)):
        places[row] = starts[row] + np.searchsorted(times[starts[row] : stops[row]], moments[row])
    return places


def _history_columns(schema: Schema) -> tuple[Column, Column, Column]:
    user, item, time = schema.history
    return key_column(user), key_column(item), schema.column(time)


def clicks_in(
    files: Sequence[TabularFile], key: object, schema: Schema, earlier: Path | None
) -> Events:
    """Return the `earlier` clicks and those in the files, by the first label, in time order."""
    user, item, time = _history_columns(schema)

    def chunks() -> Iterator[Array]:
        yield from stored_events(earlier) if earlier else ()
        for block in (block for file in files for block in file.blocks()):
            events = np.zeros(block.rows, EVENT)
            (events["user"], has_user), (events["item"], has_item) = (
                single_ids(block, column) for column in (user, item)
            )
            events["time"], is_click = time.times(block), labels_of(block, schema)[:, 0] == 1
            yield events[has_user & has_item & is_click & ~np.isnan(events["time"])]

    def write(folder: Path) -> None:
        sort_events(chunks(), 1, folder)

    reading = [schema.history, asdict(time.as_read()), schema.label, schema.comparisons]
    folder = cached("histories", [key, reading, earlier and file_digest(earlier)], write)
    return Events.mapped(folder, 1)


@dataclass(frozen=True)
class Lookups:
    sides: tuple[SideTable, ...] = ()
    clicks: Events | None = None
    length: int = 0
    """How many of a user's earlier clicks count."""

    @property
    def added(self) -> list[str]:
        names = [name for side in self.sides for name in side.names]
        return [*names, SEEN] if self.clicks else names

    def keys(self, schema: Schema) -> list[str]:
        """Return the columns that a row needs for the others to be looked up."""
        names = [side.key for side in self.sides] + [*schema.history[:1]] * bool(self.clicks)
        return [name for name in dict.fromkeys(names) if name not in self.added]

    def apply(
        self, files: Sequence[TabularFile], schema: Schema, is_new: bool
    ) -> list[TabularFile]:
        """Return the files with the added columns. If rows are `is_new`, they may lack a time."""
        if not self.added:
            return list(files)
        return [
            replace(file, complete=partial(self._complete_file, schema, is_new)) for file in files
        ]

    def _complete_file(self, schema: Schema, is_new: bool, block: Block) -> Block:
        for name in self.keys(schema) if block.rows and not block.sparse else ():
            if name not in block.columns:
                cure = "add it, since --join or --history looks other columns up by it."
                raise lacking(block.where(0), name, block.columns, cure)
        return self.complete(block, schema, is_new)

    def complete(self, block: Block, schema: Schema, is_new: bool = True) -> Block:
        """Return the block with the columns that can be looked up by those which it has."""
        for side in self.sides:
            block = side.joined(block) if side.key in block.columns else block
        if self.clicks is None or schema.history[0] not in block.columns:
            return block
        columns = block.columns | {SEEN: self._histories(block, schema, is_new)}
        return replace(block, columns=columns, joined=block.joined | {SEEN})

    def _histories(self, block: Block, schema: Schema, is_new: bool) -> pa.Array:
        """Return the ids that each row's user had clicked before its time, unless it has its own.

        A new row without a time comes after all of them. A row of a log might come before any.
        """
        assert self.clicks is not None
        user, _, time = _history_columns(schema)
        users, has_user = single_ids(block, user)
        places = np.where(has_user, places_in(self.clicks.users, users), -1)
        starts, stops = np.zeros((2, block.rows), np.int64)
        starts[places >= 0], stops[places >= 0] = self.clicks.bounds[places[places >= 0]].T
        moments = np.nan_to_num(time.times(block), nan=np.inf if is_new else -np.inf)
        stops = _first_not_before(self.clicks.times, starts, stops, moments)
        lengths = np.minimum(stops - starts, self.length)
        found = _lists(self.clicks.items[spans(stops - lengths, lengths)], lengths)
        if (own := block.columns.get(SEEN)) is None or own.null_count == len(own):
            return found
        chosen = np.arange(block.rows) + block.rows * own.is_valid().to_numpy(zero_copy_only=False)
        return pa.concat_arrays([found, _lists(*schema.column(SEEN).ids(block))]).take(chosen)


def _lists(ids: Array, lengths: Array) -> pa.Array:
    return pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum(dtype=np.int64)), ids)
