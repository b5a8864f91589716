"""CSV, TSV and Criteo's raw format. Every cell is read as text, whatever it looks like."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from shoal.data.tabular.blocks import (
    Block,
    TextFile,
    column_name,
    column_names,
    count_lines,
    lacking,
    merged_blocks,
    one_array,
    sources_of,
    where_among,
    whole_records,
)
from shoal.data.tabular.scanning import record_ends
from shoal.errors import ShoalError
from shoal.ops.numba import Array

_CRITEO = ["label", *(f"i{n}" for n in range(1, 14)), *(f"c{n}" for n in range(1, 27))]


@dataclass(frozen=True)
class Header:
    names: list[str]
    delimiter: str
    lines: int
    """How many lines come before the first row."""
    breaks: int = 0
    """How many line breaks its own names have."""


def _records(lines: Sequence[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter)
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error:
        return


def _may_mention(lines: Sequence[str], names: Collection[str]) -> bool:
    """Return False only if no cell of these lines has one of the names, however they are cut."""
    text = "".join(lines).replace('"', "").casefold()
    return any(max(re.split('[_"]', name), key=len) in text for name in names)


def find_header(
    path: Path, lines: Sequence[str], wanted: Collection[str], delimiters: str, cure: str | None
) -> Header:
    """Return the first opening record that has the most `wanted` names, and then cells."""
    known = set(wanted)

    def merit(header: Header) -> tuple[int, int]:
        return sum(column_name(name) in known for name in header.names), len(header.names)

    def best_of(records: int | None) -> Header:
        headers = (
            Header(cells, delimiter, end)
            for delimiter in delimiters
            for end, cells in islice(_records(lines, delimiter), records)
        )
        return max(headers, key=merit, default=Header([], ",", 0))

    if not merit(best := best_of(None if _may_mention(lines[1:], known) else 1))[0]:
        best = best_of(None)
        names = [column_name(name)[:40] for name in best.names]
        raise lacking(f"{path}, line {best.lines}", next(iter(wanted)), names, cure)
    names = column_names(best.names, f"{path}, line {best.lines}")
    return Header(names, best.delimiter, best.lines, "".join(best.names).count("\n"))


def criteo_header(line: str) -> Header | None:
    """Return the header for a line of Criteo's: a label or none, 13 counts and 26 hashes."""
    cells = line.rstrip("\n").split("\t")
    counts = all(cell.removeprefix("-").isdigit() for cell in cells[:-26] if cell)
    return Header(_CRITEO[-len(cells) :], "\t", 0) if len(cells) in (39, 40) and counts else None


def _last_end(data: bytes, delimiter: str) -> int:
    if b'"' not in data:
        return data.rfind(b"\n") + 1
    return record_ends(np.frombuffer(data, np.uint8), ord(delimiter))[1]


def _count(data: bytes, delimiter: str) -> int:
    values = np.frombuffer(data, np.uint8)
    return record_ends(values, ord(delimiter))[0] if b'"' in data else count_lines(data)


def _line_by_record(data: bytes, line: int, delimiter: str) -> Iterator[tuple[int, bytes]]:
    """Yield each record that is not blank, with its first line. It is slow, and only for errors."""
    parts: list[bytes] = []
    for text in io.BytesIO(data):
        resumed = b'"' * bool(parts) + text  # A line that goes on with a record starts in a quote.
        parts.append(text)
        if _last_end(resumed, delimiter) == len(resumed):
            if (record := b"".join(parts)).strip(b" \n"):
                yield line, record
            line, parts = line + len(parts), []


def _parse(data: bytes, header: Header) -> pa.Table:
    return arrow_csv.read_csv(
        pa.py_buffer(data),
        arrow_csv.ReadOptions(column_names=header.names, block_size=len(data), use_threads=False),
        arrow_csv.ParseOptions(
            delimiter=header.delimiter,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip(" ") else "skip",
        ),
        arrow_csv.ConvertOptions(
            column_types=dict.fromkeys(header.names, pa.string()),
            strings_can_be_null=True,
            null_values=[""],
            check_utf8=False,
        ),
    )


@dataclass(frozen=True)
class Records:
    """Some whole records that have yet to be parsed, which any thread may do."""

    path: Path
    header: Header
    line: int
    data: bytes
    sources: tuple["Records", ...] = ()
    """Those that it was merged from, if any."""

    @property
    def title_lines(self) -> int:
        """Those above the header, which the file's first records account for."""
        if self.sources:
            return sum(each.title_lines for each in self.sources)
        first = self.line == self.header.lines + 1
        return first * max(0, self.header.lines - 1 - self.header.breaks)

    def _where(self, row: int) -> str:
        if (sources := self.row_sources()) is not None:
            return where_among([each._where for each in self.sources], sources, row)
        records = _line_by_record(self.data, self.line, self.header.delimiter)
        return f"{self.path}, line {next(islice(records, row, None))[0]}"

    def block(self) -> Block:
        header = self.header
        try:
            table = _parse(self.data, header)
        except pa.ArrowInvalid as error:
            raise _ragged(self.path, self.data, self.line, header, error) from None
        if (blank := _count(self.data, header.delimiter) - len(table)) and self.sources:
            return merged_blocks([each.block() for each in self.sources])
        return Block(
            len(table),
            dict(zip(header.names, map(one_array, table.columns), strict=True)),
            self._where,
            decimal_comma=header.delimiter == ";",
            passed_over=self.title_lines + blank,
            sources=self.row_sources(),
        )

    def row_sources(self) -> Array | None:
        """Return `Block.sources`, provided that no line is blank."""
        sizes = [_count(each.data, self.header.delimiter) for each in self.sources]
        return sources_of(sizes) if sizes else None


def read_delimited(file: TextFile, header: Header) -> Iterator[Records]:
    last_end = partial(_last_end, delimiter=header.delimiter)
    runs = whole_records(file, last_end, header.lines, len(header.names))
    return (Records(file.path, header, line, data) for line, data in runs)


def _ragged(path: Path, data: bytes, line: int, header: Header, error: Exception) -> ShoalError:
    for number, record in _line_by_record(data, line, header.delimiter):
        for _, cells in _records([record.decode()], header.delimiter):
            if len(cells) != len(header.names):
                return ShoalError(
                    f"{path}, line {number} has {len(cells)} cell(s) and the header has "
                    f"{len(header.names)}; mend it, and quote any cell with {header.delimiter!r}."
                )
    return ShoalError(f"{path} cannot be parsed after line {line} ({error!s:.100}); mend it.")
