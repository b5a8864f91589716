"""What a new run learns about its columns from the parsed rows, before its first step."""

from dataclasses import replace

import numpy as np

from shoal.data.tabular import (
    NEVER_REPEATS,
    SHARE_OF_NEW,
    Column,
    Schema,
    covered,
    joined,
    ordering,
)
from shoal.ops.numba import Array
from shoal.recipes.ctr.data import Clicks
from shoal.sparse.storage import shards_of

_BUCKETS, _ROWS_IN_A_BUCKET, _WIDEST_WITH_BUCKETS = 32, 64, 16
_ROWS_AT_ONCE, _MOST_IDS_COMPARED = 1 << 16, 1 << 21


def unrepeated(clicks: Clicks, names: list[str]) -> list[str]:
    """Return those of the columns whose ids do not repeat in the whole log.

    A long log is judged by the ids that have some hashes, with all their occurrences.
    """
    found = {name: [np.empty(0, np.int64)] for name in names}
    one_in = 1 + len(clicks) // _MOST_IDS_COMPARED
    for start in range(0, len(clicks) * bool(names), _ROWS_AT_ONCE):
        cells = clicks.cells(np.arange(start, min(start + _ROWS_AT_ONCE, len(clicks))), names)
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


def _edges(values: Array) -> tuple[float, ...]:
    """Return where each bucket but the first begins.

    A value that fills several, as 0 often does, has one, and the others share out the rest.
    """
    known = values[~np.isnan(values)]
    buckets = min(_BUCKETS, len(known) // _ROWS_IN_A_BUCKET)
    distinct, counts = np.unique(known, return_counts=True)
    if buckets < 2:
        return ()
    is_common = counts * buckets >= len(known)
    shares = np.where(is_common, 0, counts).cumsum() / max(1, counts[~is_common].sum())
    numbers = np.floor(np.append(0, shares[:-1]) * (buckets - is_common.sum()))
    begins = (np.diff(numbers) > 0) | is_common[1:] | is_common[:-1]
    return tuple(((distinct[1:] + distinct[:-1].astype(float)) / 2)[begins].tolist())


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
    learned: dict[str, Column] = {}
    for column, own in zip(schema.id_columns, counts.T, strict=True):
        learned[column.name] = replace(column, filled=float((own > 0).mean()))
    ends = np.cumsum([column.width for column in schema.number_columns], dtype=int)
    for column, own in zip(schema.number_columns, np.split(numbers.T, ends), strict=False):
        edges = tuple(map(_edges, own)) if column.width <= _WIDEST_WITH_BUCKETS else ()
        learned[column.name] = replace(column, filled=float(1 - np.isnan(own).mean()), edges=edges)
    for column in schema.time_columns:
        periods = covered(by_name[column.name][trained]) if (column.name,) == order else ()
        learned[column.name] = replace(column, periods=periods, optional=True)
    columns = (c if c.name in kept else learned.get(c.name, c) for c in schema.columns)
    return replace(schema, columns=tuple(columns), order=order)
