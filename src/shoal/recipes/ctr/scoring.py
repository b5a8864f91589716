"""Scores rows that have no labels, and counts their unseen ids, by which a broken feed shows."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shoal.batches import inputs_for
from shoal.data import Samples
from shoal.data.tabular import (
    DATES,
    OF_DAYS,
    Block,
    Cells,
    Rows,
    Schema,
    TabularFile,
    column_name,
    lacking,
    unpadded,
    write_table,
)
from shoal.errors import ShoalError
from shoal.ops.numba import Array
from shoal.recipes.ctr.data import describe_absent
from shoal.recipes.ctr.model import ClickModel
from shoal.sparse import Table

_FEWEST_IDS, _LEAST_RISE = 10, 0.1
log = logging.getLogger("shoal")

_ROWS_AT_ONCE = 4096
# Padding may take this many ids, or this many times the real ones.
_FREE_PADDING, _MOST_PADDING = 1 << 20, 4


class Unseen:
    """For each column of ids, how many `ids` it has had, and how many of those were `new`."""

    def __init__(self, schema: Schema, table: Table) -> None:
        self._columns, self._embedded, self._table = schema.id_columns, schema.embedded, table
        self.ids, self.new = np.zeros((2, len(self._columns)))

    def add(self, ids: Array, counts: Array) -> None:
        """Count the ids of one cell after another, given their counts (B, F)."""
        self.ids += counts.sum(0)
        if len(new := np.flatnonzero(~self._table._has(ids))):
            cells = counts.cumsum(dtype=np.int64).searchsorted(new, "right")
            self.new += np.bincount(cells % counts.shape[1], minlength=counts.shape[1])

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
        empty = np.array([each.empty for each in self._embedded], np.int64)
        is_given = (places < len(self._columns)) & (ids != empty[places])
        given = np.bincount(cells[is_given], minlength=counts.size).reshape(counts.shape)
        return ids[is_given], given[:, : len(self._columns)]

    def shares(self) -> dict[str, float]:
        each = zip(self._columns, self.new, self.ids, strict=True)
        return {column.name: float(new / ids) for column, new, ids in each if ids}

    def report(self, usual: Mapping[str, float]) -> None:
        """Log the shares, and warn of those far above the `usual` ones of the held-out rows."""
        if shares := self.shares():
            log.info(f"Unseen ids: {', '.join(f'{n} {share:.1%}' for n, share in shares.items())}")
        for column, ids in zip(self._columns, self.ids, strict=True):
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


def _runs(bounds: Array, start: int, stop: int) -> Iterator[Array]:
    """Cut these rows into runs that a long one among them cannot pad out of all proportion."""
    longest = np.diff(bounds[start : stop + 1]).max() if stop - start > _MOST_PADDING else 0
    if (stop - start) * longest <= _FREE_PADDING + _MOST_PADDING * (bounds[stop] - bounds[start]):
        yield np.arange(start, stop)
    else:
        yield from _runs(bounds, start, middle := (start + stop) // 2)
        yield from _runs(bounds, middle, stop)


@torch.no_grad()
def score_rows(
    model: ClickModel, schema: Schema, raw: Rows, histories: Mapping[int, Array] | None = None
) -> Array:
    """Return (rows,) probabilities of a click, or (rows, labels), as float64.

    `histories` are those that all rows share, by their columns' places.
    """
    shared = {place: torch.from_numpy(ids) for place, ids in (histories or {}).items()}
    device, count = next(model.parameters()).device, len(raw.counts)
    rows, scores = raw.compressed(), []
    for start in range(0, count, _ROWS_AT_ONCE):
        for chosen in _runs(rows.bounds, start, min(start + _ROWS_AT_ONCE, count)):
            inputs = inputs_for(model, schema.inputs(rows, chosen), device)
            scores.append(model(*inputs, shared).cpu())
    return torch.cat(scores).double().sigmoid().numpy()


def left_out_of(files: Sequence[TabularFile], schema: Schema, rows: Rows) -> list[str]:
    """Return the columns that only some of these files' records have, if records may do so."""
    if all(each.format in ("csv", "tsv", "parquet", "criteo") for each in files):
        return []
    numbers = [column for column in schema.number_columns for _ in range(column.width)]
    by_ids = (rows.counts.min(0) == 0) & (rows.counts.max(0) > 0)
    by_numbers = np.isnan(rows.numbers.min(0)) & ~np.isnan(np.fmax.reduce(rows.numbers))
    return [c.name for c in compress(schema.id_columns + numbers, [*by_ids, *by_numbers])]


def _kept(block: Block, name: str) -> list[str | None]:
    if name not in block.columns and not block.sparse:
        raise lacking(block.where(0), name, block.columns, "correct --keep.")
    cells = Cells(block, name)
    texts = cells.text().to_pylist()
    if cells.bounds is not None:
        spans = zip(cells.bounds[:-1], cells.bounds[1:], strict=True)
        texts = ["|".join(filter(None, texts[start:stop])) for start, stop in spans]
    return texts


def write_scores(
    model: ClickModel, schema: Schema, files: Sequence[TabularFile], out: Path, keep: Sequence[str],
    unseen: Unseen, named: Collection[Path],
) -> None:  # fmt: skip
    """Write each row's score. Each `named` file, or some partition, must have a needed column."""
    titles, absent = [f"score{suffix}" for suffix in schema.suffixes], Counter[str]()
    if clash := {*map(column_name, keep)} & {*map(column_name, titles)}:
        raise ShoalError(f"--keep {min(clash)} would clash with the scores; rename it first.")

    def require_needed(present: Collection[str], where: str) -> None:
        for column in schema.features if present else ():
            if not column.optional and column.name not in present:
                raise lacking(where, column.name, present, "add it, even if empty.")

    def parts() -> Iterator[list[list[Any]]]:
        in_any: dict[str, None] = {}
        for each in files:
            is_part, in_this = bool(each.keys) or each.path not in named, dict[str, None]()
            for block in each.blocks():
                absent.update(dict.fromkeys(schema.absent_from(block, is_part), block.rows))
                in_this |= dict.fromkeys(block.columns)
                rows = schema.raw_rows(block)
                unseen.add(rows.ids, rows.counts)
                scores = score_rows(model, schema, rows).reshape(block.rows, -1)
                yield [*(_kept(block, column_name(name)) for name in keep), *scores.T.tolist()]
            require_needed(() if is_part else in_this, str(each.path))
            in_any |= in_this
        require_needed(in_any, f"{files[0].path}, like any other file here,")

    write_table(out, [(n, "string") for n in keep] + [(n, "f8") for n in titles], parts())
    if absent:
        log.warning(f"Warning: {describe_absent(absent)}")
