"""Side tables, such as the items' features, whose columns are looked up by a row's id."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from shoal.data.tabular.blocks import Block, column_name, lacking
from shoal.data.tabular.events import key_column, places_in, single_ids
from shoal.data.tabular.formats import open_tabular, tabular_files
from shoal.data.tabular.inference import Corrections, survey_files
from shoal.data.tabular.objects import as_text
from shoal.data.tabular.schema import Column
from shoal.errors import ShoalError


def parse_join(option: str) -> tuple[str, str]:
    """Return the file and the column in --join FILE:COLUMN."""
    path, _, key = option.rpartition(":")
    if not path or not key.strip() or "/" in key:
        raise ShoalError(f"--join {option} lacks its column; write it like items.csv:item.")
    return path, column_name(key)


@dataclass(frozen=True)
class SideTable:
    """It has one row for each id of `key`, in the ids' order."""

    key: str
    table: pa.Table
    source: str
    guesses: tuple[Column, ...] = ()
    """How its own rows suggest that the other columns are read."""

    @classmethod
    def read(cls, option: str, corrections: Corrections, encoding: str | None) -> "SideTable":
        """Read the file of --join FILE:COLUMN, and refuse any value that could not be used."""
        path, key = parse_join(option)
        cure = "give --join the name that both files have for it."
        files = [open_tabular(f, "auto", [key], (), encoding, cure) for f in tabular_files([path])]
        if key not in (surveys := survey_files(files, corrections)):
            raise lacking(path, key, surveys, cure)
        surveys.pop(key).single_id(key, Path(path))
        guesses = [surveys[n].column(n, corrections.of(n), Path(path)) for n in sorted(surveys)]
        blocks = [block for file in files for block in file.blocks()]
        for block in blocks:  # Later, a mistake would be blamed on a line of the log.
            for column in guesses:
                {"id": column.ids, "number": column.numbers}.get(column.kind, id)(block)
        numbers = {column.name for column in guesses if column.kind == "number"}
        table = pa.table({n: _whole_column(blocks, n, n in numbers) for n in (key, *surveys)})
        return cls(key, table.take(_order(blocks, key)), path, tuple(guesses))

    @classmethod
    def load(cls, path: Path, key: str) -> "SideTable":
        try:
            with parquet.ParquetFile(path) as file:
                return cls(key, file.read(use_threads=False), str(path))
        except (OSError, pa.ArrowException):
            raise ShoalError(f"{path} is missing or damaged; restore it.") from None

    def save(self, path: Path) -> None:
        parquet.write_table(self.table, path)

    @property
    def names(self) -> list[str]:
        """The columns that it adds."""
        return [name for name in self.table.column_names if name != self.key]

    def only(self, names: Collection[str]) -> "SideTable":
        kept = [self.key, *(name for name in self.names if name in names)]
        return replace(self, table=self.table.select(kept))

    @cached_property
    def block(self) -> Block:
        columns = {name: self.table[name].combine_chunks() for name in self.table.column_names}
        return Block(len(self.table), columns, lambda _: self.source)

    @cached_property
    def ids(self) -> np.ndarray:
        return single_ids(self.block, key_column(self.key))[0]

    def joined(self, block: Block) -> Block:
        """Return the block with this table's columns, which are empty for an id that it lacks."""
        ids, given = single_ids(block, key_column(self.key))
        places = places_in(self.ids, ids)
        rows = pa.array(places, mask=(places < 0) | ~given)
        added = {name: self.block.columns[name].take(rows) for name in self.names}
        return replace(block, columns=block.columns | added, joined=block.joined | added.keys())


def read_sides(
    options: Sequence[str], corrections: Corrections, encoding: str | None, taken: Collection[str]
) -> list[SideTable]:
    """Read the tables of --join. Their columns must differ, and be none of the log's, `taken`."""
    sides, owners = [], dict.fromkeys(taken, "the log")
    for option in options:
        sides.append(side := SideTable.read(option, corrections, encoding))
        for name in side.names:
            if name in owners:
                raise ShoalError(f"{side.source} and {owners[name]} both have {name}; rename one.")
            owners[name] = side.source
    return sides


def _order(blocks: Sequence[Block], key: str) -> np.ndarray:
    """Return the numbers of the rows that have an id, in the order of their ids."""
    found = [single_ids(block, key_column(key)) for block in blocks]
    ids, given = (np.concatenate(column) for column in zip(*found, strict=True))
    rows = np.flatnonzero(given)[ids[given].argsort(kind="stable")]
    for row in rows[1:][ids[rows[1:]] == ids[rows[:-1]]][:1]:
        ends = np.cumsum([block.rows for block in blocks])
        block = blocks[place := ends.searchsorted(row, "right")]
        where = block.where(int(row - ends[place] + block.rows))
        raise ShoalError(f"{where} repeats an earlier row's {key}; keep one row for each.")
    return rows


def _whole_column(blocks: Sequence[Block], name: str, is_number: bool) -> pa.Array:
    """Join the blocks' parts of a column, which may differ in type or be absent."""
    parts = [block.columns.get(name, pa.nulls(block.rows)) for block in blocks]
    parts = [
        pc.replace_substring(part, ",", ".")
        if is_number and block.decimal_comma and pa.types.is_string(part.type)
        else part
        for part, block in zip(parts, blocks, strict=True)
    ]
    kinds = {part.type for part in parts if part.null_count < len(part)} or {pa.string()}
    if len(kinds) == 1:
        (kind,) = kinds
        return pa.concat_arrays([p if p.type == kind else pa.nulls(len(p), kind) for p in parts])
    return as_text([value for part in parts for value in part.to_pylist()], name, str)
