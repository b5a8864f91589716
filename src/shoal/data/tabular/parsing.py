"""Turns files into labelled rows, on all cores, and writes them to be memory-mapped.

A row's targets are its labels, its weight and its group. One label alone is a vector (B,). Anything
more is a matrix (B, K + 4) of K labels, NaN where one is missing; the weight; and the group's id in
three parts that float32 holds exactly, NaN for none.
"""

import json
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise
from operator import eq, ge, gt, le, lt, ne
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from shoal.data.digests import checksum
from shoal.data.tabular.blocks import Block, column_name, count_lines, lacking
from shoal.data.tabular.cells import PLAIN_NUMBER, Cells, flags
from shoal.data.tabular.delimited import Records
from shoal.data.tabular.events import key_column, single_ids
from shoal.data.tabular.formats import TabularFile
from shoal.data.tabular.merging import alike_runs, at_once
from shoal.data.tabular.scanning import (
    DATE_ID,
    ID,
    LABEL,
    NUMBER,
    SKIPPED,
    WHOLE_ID,
    close_gaps,
    plain_rows,
)
from shoal.data.tabular.schema import Rows, Schema
from shoal.data.tabular.spellings import DATES, one_text
from shoal.data.tabular.times import seconds_of
from shoal.data.tabular.totals import Totals
from shoal.errors import ShoalError
from shoal.ops.numba import Array

_PART_BITS, _PARTS = 22, 3
DTYPES = {
    "ids": "<i8",
    "bounds": "<i8",
    "counts": "<u2",
    "numbers": "<f4",
    "labels": "<f4",
    "times": "<f8",
}
_MOST_THREADS = 8
_OPERATORS = {">=": ge, "<=": le, "==": eq, "!=": ne, ">": gt, "<": lt, "=": eq}
_COMPARISON = re.compile(rf"([^<>=!]+?)\s*({'|'.join(_OPERATORS)})\s*([^<>=\s].*)")
_ROLES: dict[str, int] = {"whole": WHOLE_ID, **dict.fromkeys(DATES, DATE_ID)}


class Targets(NamedTuple):
    labels: Tensor  # (B, K), with 0 for missing ones
    weights: Tensor  # (B, K), with 0 for missing ones
    groups: Tensor  # (B, 3)

    @classmethod
    def of(cls, targets: Tensor) -> "Targets":
        if targets.dim() == 1 or targets.shape[1] == 1:
            labels = targets.reshape(-1, 1)
            return cls(labels, torch.ones_like(labels), labels[:, :0])
        labels, weights, groups = targets.split([targets.shape[1] - 1 - _PARTS, 1, _PARTS], 1)
        return cls(labels.nan_to_num(), weights * ~labels.isnan(), groups)


def shape_of_targets(schema: Schema) -> tuple[int, ...]:
    """Return the shape of one row's targets."""
    is_plain = not (schema.labels or schema.weight or schema.group_by)
    return () if is_plain else (len(schema.suffixes) + 1 + _PARTS,)


def _weights(block: Block, name: str | None) -> Array:
    if name is None or name not in block.columns:
        return np.ones((block.rows, 1))
    weights = (cells := Cells(block, name, uniform=True)).numbers(1)
    if (bad := ~((weights >= 0) & (weights < 1e30))).any():
        if cells.bounds is not None:
            raise ShoalError(f"{block.where(int(bad.argmax()))} needs one {name} of 0 or more.")
        raise cells.refusal(int(bad.argmax()), "not a weight; use a number that is 0 or more.")
    return weights


def _groups(block: Block, name: str | None) -> Array:
    parts = np.full((block.rows, _PARTS), np.nan)
    if name is not None:
        ids, counts = Cells(block, name, uniform=True).ids(None, "text")
        if (counts > 1).any():
            where = block.where(int(counts.argmax()))
            raise ShoalError(f"{where} has several {name}; --group-by a column with one in a row.")
        parts[counts > 0] = ids[:, None] >> _PART_BITS * np.arange(_PARTS) & (1 << _PART_BITS) - 1
    return parts


def parse_comparison(label: str) -> tuple[str, ...]:
    """Return the column of a --label, and then the operator and the value, if it has them."""
    if (match := _COMPARISON.fullmatch(label.strip())) is None:
        return (column_name(label),)
    return column_name(match[1]), match[2], match[3].strip("\"'")


def _compared(block: Block, name: str, sign: str, value: str) -> Array:
    """Return (rows,) whether the column compares so with the value, or NaN where it is empty."""
    cells = Cells(block, name, uniform=True)
    if re.fullmatch(PLAIN_NUMBER, value):
        limit = np.float32(value) if cells.values.type == pa.float32() else float(value)
        numbers = cells.numbers(1, "whole")[:, 0]
        return np.where(np.isnan(numbers), np.nan, _OPERATORS[sign](numbers, limit))
    if sign not in ("=", "==", "!="):
        raise ShoalError(f"--label {name}{sign}{value} has no number to compare with; give one.")
    ids, given = single_ids(block, column := key_column(name))
    (wanted,), _ = single_ids(Block(1, {name: pa.array([value])}, lambda _: "--label"), column)
    return np.where(given, _OPERATORS[sign](ids, wanted), np.nan)


def labels_of(block: Block, schema: Schema) -> Array:
    """Return (rows, labels) zeros and ones, with NaN where a row has no label."""
    each = schema.comparisons or [(name,) for name in schema.label_columns]
    found = (_compared(block, *x) if x[1:] else Cells(block, x[0]).labels() for x in each)
    return np.stack(list(found), 1)


def labelled(block: Block, schema: Schema) -> tuple[Block, Array]:
    """Return the block less its wholly empty rows, as spreadsheets leave them, and its targets."""
    names = schema.label_columns
    if block.columns.keys().isdisjoint(names) and not block.sparse:
        raise lacking(block.where(0), names[0], block.columns)
    labels = labels_of(block, schema)
    if (absent := np.isnan(labels).all(1)).any():
        own = (
            column
            for name, column in block.columns.items()
            if name not in block.keys | block.joined
        )
        filled = np.any([np.zeros_like(absent), *(flags(c.is_valid()) for c in own)], axis=0)
        if (absent & filled).any() and len(names) == 1:
            raise ShoalError(
                f"{block.where(int((absent & filled).argmax()))} has no {names[0]}; fill it in, "
                "or delete the row."
            )
        kept, where = np.flatnonzero(filled | ~absent), block.where
        columns = {name: column.take(kept) for name, column in block.columns.items()}
        block = replace(block, rows=len(kept), columns=columns, where=lambda row: where(kept[row]))
        block = block if block.sources is None else replace(block, sources=block.sources[kept])
        labels = labels[kept]
    if not shape_of_targets(schema):
        return block, labels[:, 0].astype(np.float32)
    parts = labels, _weights(block, schema.weight), _groups(block, schema.group_by)
    return block, np.concatenate(parts, 1, dtype=np.float32)


class _Part(NamedTuple):
    rows: Rows | None
    labels: Array
    counts: Counter[str]
    """Of what was passed over."""
    unknown: Counter[str]
    absent: Counter[str]
    """For each column that it lacks, its rows."""
    sources: Array | None
    totals: Totals


def _plain_part(records: Records, schema: Schema) -> _Part | None:
    """Parse in one pass, if each cell is a 0 or 1, one id, or a plain number or epoch."""
    roles = {column.name: (SKIPPED, 0) for column in schema.columns}
    roles |= {
        c.name: (_ROLES.get(c.spelling, ID), place) for place, c in enumerate(schema.id_columns)
    }
    numeric = [*schema.number_columns, *schema.time_columns]
    roles |= {c.name: (NUMBER, place) for place, c in enumerate(numeric)}
    roles[schema.label] = LABEL, 0
    lists = any(column.separator or column.width > 1 for column in schema.columns)
    if (
        lists
        or schema.comparisons
        or shape_of_targets(schema)
        or roles.keys() != set(records.header.names)
    ):
        return None
    marks = [b'"', *[b"|"] * (records.header.delimiter != "|"), *[b" day"] * (b" " in records.data)]
    if any(mark in records.data for mark in marks):
        return None
    if records.header.delimiter == ";" and b"." in records.data:  # They may mark thousands.
        return None
    if not records.data.isascii() and one_text(text := records.data.decode()) != text:
        return None
    size, keys = count_lines(records.data), np.array([c.key for c in schema.id_columns], np.int64)
    ids, counts = np.empty((size, len(keys)), np.int64), np.empty((size, len(keys)), np.uint16)
    numbers, labels = np.empty((size, len(numeric))), np.empty(size, np.float32)
    data, delimiter = np.frombuffer(records.data, np.uint8), ord(records.header.delimiter)
    order = np.array([roles[name] for name in records.header.names])
    if not plain_rows(data, delimiter, order, keys, ids, counts, numbers, labels):
        return None
    close_gaps(flat := ids.reshape(-1), counts, bounds := np.empty(size + 1, np.int64))
    numbers, times = map(np.ascontiguousarray, np.split(numbers, [schema.numbers], 1))
    sources = records.row_sources()
    for place, column in enumerate(schema.time_columns):
        times[:, place] = seconds_of(times[:, place], column.spelling in DATES, sources)
    rows = Rows(flat[: bounds[-1]], bounds, counts, numbers, times)
    passed_over = Counter(lines=records.title_lines)
    return _Part(rows, labels, passed_over, Counter(), Counter(), sources, Totals())


def _part(source: Block | Records, schema: Schema) -> _Part:
    if isinstance(source, Records) and (plain := _plain_part(source, schema)):
        return plain
    whole = source.block() if isinstance(source, Records) else source
    block, labels = labelled(whole, schema) if whole.rows else (whole, np.empty(0))
    targets = [*schema.label_columns, *filter(None, (schema.weight, schema.group_by))]
    others = block.columns.keys() - {*targets, *(column.name for column in schema.columns)}
    absent = schema.absent_from(block, allowed=True) if block.rows else []
    absent += [name for name in targets if name not in block.columns and block.rows]
    rows = schema.raw_rows(block, every_time=True) if block.rows else None
    return _Part(
        rows,
        labels,
        Counter(blank=whole.rows - block.rows, lines=whole.passed_over),
        Counter({name: len(Cells(block, name).values.drop_null()) for name in sorted(others)}),
        Counter(dict.fromkeys(absent, block.rows)),
        block.sources,
        Totals() if rows is None else Totals.in_block(block, schema, rows.counts),
    )


def _parts(files: Sequence[TabularFile], schema: Schema) -> Iterator[_Part]:
    threads = min(torch.get_num_threads(), _MOST_THREADS)
    pending: deque[Future[list[_Part]]] = deque()
    unread: ShoalError | None = None

    def runs() -> Iterator[list[Block | Records]]:
        nonlocal unread
        try:
            yield from alike_runs(source for file in files for source in file.parts())
        except ShoalError as error:  # A mistake in the rows before it is named first.
            unread = error

    with ThreadPoolExecutor(threads) as pool:
        for run in runs():
            pending.append(pool.submit(at_once, partial(_part, schema=schema), run))
            if len(pending) > threads:
                yield from pending.popleft().result()
        yield from (part for future in pending for part in future.result())
    if unread:
        raise unread


def _checksum_by_block(rows: Rows, sources: Array | None, running: int) -> int:
    """Go on with the checksum that earlier runs have stored: each block's ids, then its times."""
    cuts = [] if sources is None else (np.flatnonzero(np.diff(sources)) + 1).tolist()
    for start, stop in pairwise([0, *cuts, len(rows.times)]):
        ids = rows.ids[rows.bounds[start] : rows.bounds[stop]]
        running = checksum([ids, rows.times[start:stop]], running)
    return running


def write_rows(files: Sequence[TabularFile], schema: Schema, folder: Path) -> None:
    totals = Counter(rows=0, blank=0, lines=0, ids=0)
    unknown, absent, checksums = Counter[str](), Counter[str](), [0] * 5
    goals, by_block, sums = len(schema.suffixes), 0, Totals()
    clicks, known = np.zeros((2, goals), np.int64)
    weights, filled = np.zeros((goals, 2)), np.zeros(len(schema.id_columns) + schema.numbers, int)
    with ExitStack() as stack:
        out = {name: stack.enter_context((folder / name).open("wb")) for name in DTYPES}
        out["bounds"].write(bytes(8))
        for raw, labels, counts, others, lacked, sources, own_sums in _parts(files, schema):
            totals.update(counts, rows=len(labels))
            unknown.update(others)
            absent.update(lacked)
            sums.add(own_sums)
            if raw is None:
                continue
            targets = labels.reshape(len(labels), -1)
            clicks += (targets[:, :goals] == 1).sum(0)
            known += (targets[:, :goals] >= 0).sum(0)
            marks, each, _ = (x.numpy() for x in Targets.of(torch.from_numpy(labels)))
            weights += np.stack([(each * x).sum(0, float) for x in (1 - marks, marks)], 1)
            filled += np.append(
                np.count_nonzero(raw.counts, 0), (raw.numbers == raw.numbers).sum(0)
            )
            learned = np.ascontiguousarray(targets[:, : goals + bool(schema.weight)])
            # Before the logarithm, whose last bits differ between machines.
            for place, values in enumerate((raw.ids, raw.counts, raw.numbers, learned)):
                checksums[place] = checksum([values], checksums[place])
            if schema.time_columns:
                checksums[4] = checksum([raw.times], checksums[4])
                by_block = _checksum_by_block(raw, sources, by_block)
            rows = raw.compressed()
            parts = {**rows._asdict(), "bounds": rows.bounds[1:] + totals["ids"], "labels": labels}
            for name, values in parts.items():
                out[name].write(values.astype(DTYPES[name], copy=False).reshape(-1).data)
            totals["ids"] += len(rows.ids)
    if not totals["rows"]:
        raise ShoalError(f"{files[0].path} has no rows; give a file that has some.")
    summary: dict[str, object] = {
        **totals,
        "clicks": int(clicks[0]),
        "rates": (clicks / known.clip(1)).tolist(),
    }
    summary |= {"unknown": unknown, "absent": absent, "row_of_totals": sums.first()}
    summary |= {"weights": weights.tolist(), "filled": filled.tolist()}
    digits = [f"{each:08x}" for each in checksums[: 4 + bool(schema.time_columns)]]
    summary["checksum"] = "".join(digits)
    summary["checksum_by_block"] = "".join([f"{by_block:08x}", *digits[1:4]])
    (folder / "summary.json").write_text(json.dumps(summary))
