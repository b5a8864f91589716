"""A table's rows one at a time, for files whose cells are prose."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from shoal.data.files import plain_suffix
from shoal.data.records import records
from shoal.data.tabular.blocks import TextFile, column_name, column_names, whole_records
from shoal.data.tabular.formats import Format, open_tabular

_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')


class Row(NamedTuple):
    cells: dict[str, Any]
    """By `column_name`."""
    where: Callable[[], str]


def rows_in(path: Path, wanted: Sequence[str], encoding: str | None) -> Iterator[Row]:
    """Yield a file's rows. `wanted` are column names by which a header is known."""
    format: Format = "csv" if plain_suffix(path) in (".csv", ".tsv") else "auto"
    file = open_tabular(path, format, wanted, (), encoding)
    if file.format == "json":
        for record, where in records(path, [""], encoding):
            if record != {"": None}:
                cells = dict(zip(column_names(record, where), record.values(), strict=True))
                yield Row(cells, partial(str, where))
        return
    names = file.header()
    lines = partial(_under_header, TextFile(path, encoding), names)
    # Sets such as GLUE's quote nothing, so a quote there may open a cell and never close.
    if file.format == "tsv" and {len(cells) for _, cells in lines()} == {len(names)}:
        for number, texts in lines():
            cells = dict(zip(names, texts, strict=True))
            yield Row(cells, partial("{}, line {}".format, path, number))
        return
    for block in file.blocks():
        for row, values in enumerate(
            zip(*(c.to_pylist() for c in block.columns.values()), strict=True)
        ):
            yield Row(dict(zip(block.columns, values, strict=True)), partial(block.where, row))


def _under_header(file: TextFile, names: Collection[str]) -> Iterator[tuple[int, list[str]]]:
    """Yield each line that is not blank, cut at every tab."""
    has_begun = False
    for first, data in whole_records(file):
        for number, line in enumerate(data.decode().split("\n"), first):
            cells = [_unquoted(cell) for cell in line.split("\t")]
            if has_begun and line.strip(" "):
                yield number, cells
            has_begun = has_begun or [*map(column_name, cells)] == [*names]


def _unquoted(cell: str) -> str:
    return match[1].replace('""', '"') if (match := _QUOTED.fullmatch(cell)) else cell
