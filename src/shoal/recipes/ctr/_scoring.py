"""Scores rows that have no labels, and writes the scores."""

import csv
import io
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import torch
from pyarrow import parquet

from shoal._writing import opened_for_user
from shoal.data import output_format, packed
from shoal.data.tabular import Block, TabularFile, column_name, lacking
from shoal.errors import ShoalError
from shoal.ops.numba import Array
from shoal.parallel import inputs_for
from shoal.recipes.ctr._cells import Cells
from shoal.recipes.ctr._data import describe_absent
from shoal.recipes.ctr._model import ClickModel
from shoal.recipes.ctr._schema import Schema
from shoal.recipes.ctr._unseen import Unseen

log = logging.getLogger("shoal")

Parts = Iterator[tuple[list[list[str | None]], list[list[float]]]]
"""For each block, the kept columns and those of scores."""
Names = tuple[Sequence[str], Sequence[str]]

_ROWS_AT_ONCE = 4096
_FORMULA = re.compile(r"(?![-+]?[0-9.]+([eE][-+]?[0-9]+)?$)\s*[-+=@]|[\t\r]")


@torch.no_grad()
def score_block(
    model: ClickModel, schema: Schema, block: Block, unseen: Unseen | None = None
) -> Array:
    """(rows,) probabilities of a click, or (rows, labels), as float64."""
    device = next(model.parameters()).device
    rows, scores = schema.raw_rows(block).compressed(), []
    for start in range(0, block.rows, _ROWS_AT_ONCE):
        inputs = schema.inputs(rows, np.arange(start, min(start + _ROWS_AT_ONCE, block.rows)))
        scores.append(model(*inputs_for(model, inputs, device)).cpu())
        if unseen is not None:
            unseen.add(*inputs[:2])
    return torch.cat(scores).double().sigmoid().numpy()


def _as_text(cell: str | None) -> str:
    """A spreadsheet would run a cell that starts like a formula, unless an apostrophe leads it."""
    return f"'{cell}" if cell and _FORMULA.match(cell) else cell or ""


def _kept(block: Block, name: str) -> list[str | None]:
    if name not in block.columns and not block.sparse:
        raise lacking(block.where(0), name, block.columns, "correct --keep.")
    cells = Cells(block, name)
    texts = cells.text().to_pylist()
    if cells.bounds is not None:
        spans = zip(cells.bounds[:-1], cells.bounds[1:], strict=True)
        texts = ["|".join(filter(None, texts[start:stop])) for start, stop in spans]
    return texts


def _write_delimited(file: BinaryIO, names: Names, parts: Parts, delimiter: str) -> None:
    with io.TextIOWrapper(file, "utf-8", newline="") as text:
        writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
        writer.writerow(map(_as_text, chain(*names)))
        for kept, scores in parts:
            writer.writerows(zip(*(map(_as_text, each) for each in kept), *scores, strict=True))


def _objects(names: Names, parts: Parts) -> Iterator[bytes]:
    for row in (row for columns in parts for row in zip(*chain(*columns), strict=True)):
        yield json.dumps(dict(zip(chain(*names), row, strict=True))).encode()


def _write_lines(file: BinaryIO, names: Names, parts: Parts) -> None:
    file.writelines(each + b"\n" for each in _objects(names, parts))


def _write_array(file: BinaryIO, names: Names, parts: Parts) -> None:
    file.write(b"[")
    for number, each in enumerate(_objects(names, parts)):
        file.write((b",\n" if number else b"") + each)
    file.write(b"]\n")


def _write_parquet(file: BinaryIO, names: Names, parts: Parts) -> None:
    types = pa.schema(
        [(n, kind) for some, kind in zip(names, ("string", "f8"), strict=True) for n in some]
    )
    with parquet.ParquetWriter(file, types) as writer:
        for columns in parts:
            writer.write_batch(pa.record_batch([*chain(*columns)], schema=types))


_WRITERS: dict[str, Callable[[BinaryIO, Names, Parts], None]] = {
    ".csv": partial(_write_delimited, delimiter=","),
    ".tsv": partial(_write_delimited, delimiter="\t"),
    ".jsonl": _write_lines,
    ".ndjson": _write_lines,
    ".json": _write_array,
    ".parquet": _write_parquet,
}


def write_scores(
    model: ClickModel, schema: Schema, files: Sequence[TabularFile], out: Path, keep: Sequence[str],
    unseen: Unseen, named: Collection[Path],
) -> None:  # fmt: skip
    """A file that was `named` by itself, and is in no partition, needs all the usual columns."""
    titles, absent = [f"score{suffix}" for suffix in schema.suffixes], Counter[str]()
    if clash := {*map(column_name, keep)} & {*map(column_name, titles)}:
        raise ShoalError(f"--keep {min(clash)} would clash with the scores; rename it first.")
    write = _WRITERS[output_format(out, list(_WRITERS))]

    def parts() -> Parts:
        for each in files:
            for block in each.blocks():
                lacked = schema.absent_from(block, bool(each.keys) or each.path not in named)
                absent.update(dict.fromkeys(lacked, block.rows))
                scores = score_block(model, schema, block, unseen).reshape(block.rows, -1)
                yield [_kept(block, column_name(name)) for name in keep], scores.T.tolist()

    with opened_for_user(out) as raw, packed(raw, out) as file:
        write(file, (keep, titles), parts())
    if absent:
        log.warning(f"Warning: {describe_absent(absent)}")
