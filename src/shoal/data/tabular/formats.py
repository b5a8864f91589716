"""Finds the format of a tabular file, and reads it in blocks of bounded size."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal, TextIO

import pyarrow as pa
from pyarrow import parquet

from shoal.data.decoding import open_text, require_text
from shoal.data.files import existing_files, files_under, open_bytes, plain_suffix
from shoal.data.parquet import parquet_batches
from shoal.data.tabular import delimited, slot_lines
from shoal.data.tabular.blocks import LONGEST_RECORD, Block, TextFile, column_names
from shoal.data.tabular.objects import arrow_block, read_json
from shoal.data.tabular.partitions import with_keys
from shoal.errors import ShoalError

Format = Literal["auto", "csv", "tsv", "parquet", "json", "criteo", "slot", "id-slot", "multislot"]

_OPENING_LINES = 50


@dataclass(frozen=True)
class TabularFile:
    path: Path
    format: str
    read: Callable[[], Iterator[Block | delimited.Records]]
    usual_label: str | None = None
    """Where this format keeps its label, if no column is called label."""
    header: Callable[[], Collection[str]] = tuple
    """Its columns, if they are known without reading its rows."""
    keys: Mapping[str, str | None] = field(default_factory=dict)
    """Those that its folders give it."""
    complete: Callable[[Block], Block] | None = None
    """Adds the columns that are looked up elsewhere."""

    def suits(self, wanted: set[str]) -> bool:
        """Tell whether opening it again for these names would find the same header."""
        if self.format not in ("csv", "tsv"):
            return True
        return wanted.issubset(self.header()) or wanted.issuperset(self.header())

    def parts(self) -> Iterator[Block | delimited.Records]:
        if not self.keys and not self.complete:
            return self.read()
        blocks = (with_keys(_parsed(part), self.keys) for part in self.read())
        return map(self.complete, blocks) if self.complete else blocks

    def blocks(self) -> Iterator[Block]:
        """Yield the blocks that have rows."""
        return (block for block in map(_parsed, self.parts()) if block.rows)


def _parsed(part: Block | delimited.Records) -> Block:
    return part if isinstance(part, Block) else part.block()


def tabular_files(paths: Sequence[str | Path]) -> list[Path]:
    """Return the named files, and all in the named folders but for markers such as _SUCCESS."""
    files = []
    for path in map(Path, paths):
        inside = [f for f in files_under(path) if f.name[0] != "_"] if path.is_dir() else [path]
        if not inside:
            raise ShoalError(f"{path} has no files; name another folder.")
        files += inside
    return existing_files(files)


def open_tabular(
    path: Path,
    format: Format,
    wanted: Collection[str],
    slots: Sequence[str] = (),
    encoding: str | None = None,
    cure: str | None = None,
) -> TabularFile:
    """Find a file's format. A header is known by the `wanted` names; `slots` are MultiSlot's.

    `cure` is the advice for a file with none of those columns.
    """
    with open_bytes(path) as stream:
        start = stream.peek(4)[:4]
    if format == "parquet" or (format == "auto" and start == b"PAR1"):
        blocks = partial(read_parquet, path)
        return TabularFile(path, "parquet", blocks, header=partial(_parquet_header, path))
    if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise ShoalError(f"{path} is a spreadsheet or an archive; save its table as CSV.")
    with open_text(*(text := TextFile(path, encoding))) as file:
        lines = list(_opening(file))
    require_text("".join(lines), path, 1)
    filled = [line for line in lines if line.strip()]
    if not filled:
        raise ShoalError(f"{path} is empty; give a file that has rows in it.")
    if format == "auto":  # Whatever stands above JSON's first object is then named as a mistake.
        has_objects = "json" in plain_suffix(path) and any(x.startswith('{"') for x in filled)
        format = "json" if has_objects else _guess(filled)
    if format == "json":
        return TabularFile(path, format, partial(read_json, text))
    if format in ("slot", "id-slot"):
        read = partial(slot_lines.read_pairs, text, slot_first=format == "slot")
        return TabularFile(path, format, read, "click" if format == "slot" else "1")
    if format == "multislot":
        count = slot_lines.multislot_count(filled[0]) or 1
        names = column_names(slots or ["label", *range(1, count)], "--slots")
        return TabularFile(path, format, partial(slot_lines.read_multislot, text, names), names[0])
    if format == "criteo":
        if (criteo := delimited.criteo_header(filled[0])) is None:
            raise ShoalError(f"{path}, line 1 is not 40 cells with tabs between; check --format.")
        return TabularFile(path, format, partial(delimited.read_delimited, text, criteo))
    header = delimited.find_header(path, lines, wanted, "\t" if format == "tsv" else ",\t;|", cure)
    records = partial(delimited.read_delimited, text, header)
    format = "tsv" if header.delimiter == "\t" else "csv"
    return TabularFile(path, format, records, header=lambda: header.names)


def _opening(file: TextIO) -> Iterator[str]:
    room = LONGEST_RECORD >> 2
    for _ in range(_OPENING_LINES):
        if line := file.readline(room):
            room -= len(line)
            yield line


def _guess(lines: Sequence[str]) -> Format:
    if re.match(r'\s*(\[\s*)?\{\s*["}]', "".join(lines[:3])):
        return "json"
    if delimited.criteo_header(lines[0]):
        return "criteo"
    if re.fullmatch(r"\s*(?:[\w.-]+:\S*\s+){2,}", lines[0] + " "):
        # In id:slot the slots, on the right, are the side with fewer different values.
        pairs = [word.split(":") for line in lines for word in line.split() if ":" in word]
        lefts, rights = {pair[0] for pair in pairs}, {pair[-1] for pair in pairs}
        numbered = all(map(str.isdecimal, lefts | rights))
        return "id-slot" if numbered and len(rights) < len(lefts) else "slot"
    return "multislot" if slot_lines.multislot_count(lines[0]) else "csv"


def _parquet_header(path: Path) -> list[str]:
    with suppress(pa.ArrowException, OSError, UnicodeDecodeError):  # Reading it will say why.
        return column_names(parquet.read_schema(path).names, str(path))
    return []


def read_parquet(path: Path) -> Iterator[Block]:
    def where(done: int, row: int) -> str:
        return f"{path}, row {done + row + 1}"

    for done, batch in parquet_batches(path):
        yield arrow_block(batch, partial(where, done), str(path))
