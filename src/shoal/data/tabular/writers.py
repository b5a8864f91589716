"""Writes predictions in the format that a file's name asks for."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow import parquet

from shoal.data.outputs import output_format, packed
from shoal.writing import opened_for_user

Parts = Iterable[Sequence[list[Any]]]
"""For each run of rows, its columns."""

_FORMULA = re.compile(r"(?![-+]?[0-9.]+([eE][-+]?[0-9]+)?$)\s*[-+=@]|[\t\r]")


def _as_text(cell: str | None) -> str:
    """Put an apostrophe before a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if cell and _FORMULA.match(cell) else cell or ""


def _cells(values: list[Any], kind: pa.DataType) -> Iterable[Any]:
    if pa.types.is_list(kind):
        return (json.dumps(value, ensure_ascii=False) for value in values)
    return map(_as_text, values) if pa.types.is_string(kind) else values


def _write_delimited(file: BinaryIO, schema: pa.Schema, parts: Parts, delimiter: str) -> None:
    with io.TextIOWrapper(file, "utf-8", newline="") as text:
        writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
        writer.writerow(map(_as_text, schema.names))
        for columns in parts:
            writer.writerows(zip(*map(_cells, columns, schema.types), strict=True))


def _objects(names: list[str], parts: Parts) -> Iterator[bytes]:
    for row in (row for columns in parts for row in zip(*columns, strict=True)):
        yield json.dumps(dict(zip(names, row, strict=True))).encode()


def _write_lines(file: BinaryIO, schema: pa.Schema, parts: Parts) -> None:
    file.writelines(each + b"\n" for each in _objects(schema.names, parts))


def _write_array(file: BinaryIO, schema: pa.Schema, parts: Parts) -> None:
    file.write(b"[")
    for number, each in enumerate(_objects(schema.names, parts)):
        file.write((b",\n" if number else b"") + each)
    file.write(b"]\n")


def _write_parquet(file: BinaryIO, schema: pa.Schema, parts: Parts) -> None:
    with parquet.ParquetWriter(file, schema) as writer:
        for columns in parts:
            writer.write_batch(pa.record_batch(list(columns), schema=schema))


_WRITERS: dict[str, Callable[[BinaryIO, pa.Schema, Parts], None]] = {
    ".csv": partial(_write_delimited, delimiter=","),
    ".tsv": partial(_write_delimited, delimiter="\t"),
    ".jsonl": _write_lines,
    ".ndjson": _write_lines,
    ".json": _write_array,
    ".parquet": _write_parquet,
}


def write_table(out: Path, columns: Sequence[tuple[str, Any]], parts: Parts) -> None:
    """Write the parts' rows. `columns` are names with their Arrow types."""
    write = _WRITERS[output_format(out, list(_WRITERS))]
    with opened_for_user(out) as raw, packed(raw, out) as file:
        write(file, pa.schema(columns), parts)
