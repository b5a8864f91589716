"""Scores rows that have no labels, and writes the scores."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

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
from shoal.recipes.ctr._model import ClickModel
from shoal.recipes.ctr._schema import Schema

Parts = Iterator[list[list[Any]]]
"""For each block, the kept columns and then the scores."""

_ROWS_AT_ONCE = 4096
_FORMULA = re.compile(r"(?![-+]?[0-9.]+([eE][-+]?[0-9]+)?$)\s*[-+=@]|[\t\r]")


@torch.no_grad()
def score_block(model: ClickModel, schema: Schema, block: Block) -> Array:
    """(rows,) probabilities of a click, as float64."""
    rows, scores = schema.raw_rows(block).compressed(), []
    for start in range(0, block.rows, _ROWS_AT_ONCE):
        inputs = schema.inputs(rows, np.arange(start, min(start + _ROWS_AT_ONCE, block.rows)))
        scores.append(model(*inputs_for(model, inputs, model.out.weight.device)).cpu())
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


def _write_delimited(file: BinaryIO, names: list[str], parts: Parts, delimiter: str) -> None:
    with io.TextIOWrapper(file, "utf-8", newline="") as text:
        writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
        writer.writerow(map(_as_text, names))
        for *kept, scores in parts:
            writer.writerows(zip(*(map(_as_text, each) for each in kept), scores, strict=True))


def _objects(names: list[str], parts: Parts) -> Iterator[bytes]:
    for row in (row for columns in parts for row in zip(*columns, strict=True)):
        yield json.dumps(dict(zip(names, row, strict=True))).encode()


def _write_lines(file: BinaryIO, names: list[str], parts: Parts) -> None:
    file.writelines(each + b"\n" for each in _objects(names, parts))


def _write_array(file: BinaryIO, names: list[str], parts: Parts) -> None:
    file.write(b"[")
    for number, each in enumerate(_objects(names, parts)):
        file.write((b",\n" if number else b"") + each)
    file.write(b"]\n")


def _write_parquet(file: BinaryIO, names: list[str], parts: Parts) -> None:
    types = pa.schema([*((name, pa.string()) for name in names[:-1]), (names[-1], pa.float64())])
    with parquet.ParquetWriter(file, types) as writer:
        for columns in parts:
            writer.write_batch(pa.record_batch(columns, schema=types))


_WRITERS: dict[str, Callable[[BinaryIO, list[str], Parts], None]] = {
    ".csv": partial(_write_delimited, delimiter=","),
    ".tsv": partial(_write_delimited, delimiter="\t"),
    ".jsonl": _write_lines,
    ".ndjson": _write_lines,
    ".json": _write_array,
    ".parquet": _write_parquet,
}


def write_scores(
    model: ClickModel, schema: Schema, files: Sequence[TabularFile], out: Path, keep: Sequence[str]
) -> None:
    if "score" in map(column_name, keep):
        raise ShoalError("--keep score would clash with the column of scores; rename it first.")
    write = _WRITERS[output_format(out, list(_WRITERS))]
    parts = (
        [*(_kept(b, column_name(name)) for name in keep), score_block(model, schema, b).tolist()]
        for each in files
        for b in each.blocks()
    )
    with opened_for_user(out) as raw, packed(raw, out) as file:
        write(file, [*keep, "score"], parts)
