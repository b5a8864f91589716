"""Blocks from what a program holds: dicts, NumPy, pandas and Arrow; and so from JSON files."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from functools import lru_cache
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from shoal.data.records import records
from shoal.data.tabular.blocks import Block, TextFile, column_names, lacking, one_array
from shoal.errors import ShoalError

Where = Callable[[int], str]

_LISTS = (list, tuple, set, frozenset, np.ndarray)
_RECORDS_AT_ONCE, _FEW_ROWS = 4096, 32


def arrow_block(table: pa.Table | pa.RecordBatch, where: Where, source: str) -> Block:
    columns = map(one_array, table.columns)
    names = column_names(table.schema.names, source)
    return Block(len(table), dict(zip(names, columns, strict=True)), where)


def _place(row: int) -> str:
    return f"row {row}"


def block_of(rows: Any, wanted: Collection[str]) -> Block:
    """Return a block with those of the `wanted` columns that `rows` has."""
    if isinstance(rows, pa.Table | pa.RecordBatch):
        return arrow_block(rows, _place, "the table")
    if isinstance(rows, np.ndarray) and rows.dtype.names:
        rows = {name: rows[name] for name in rows.dtype.names}
    if hasattr(rows, "items"):
        named = dict(zip(column_names(rows, "the rows"), (v for _, v in rows.items()), strict=True))
        lengths = set(map(_length, named.values()))
        if len(lengths) != 1 or -1 in lengths:
            raise ShoalError("the columns are not equally long lists; put a single row in a list.")
        columns = {name: _column(named[name], name, _place) for name in wanted if name in named}
        return Block(lengths.pop(), columns, _place)
    if not isinstance(rows, Sequence) or isinstance(rows, str | bytes):
        raise ShoalError("the rows are not dicts; give a list of dicts, or a dict of columns.")
    if {*map(type, rows)} == {dict} and len({*map(tuple, rows)}) == 1:  # As below, but sooner.
        values = zip(*map(dict.values, rows), strict=True)
        named = dict(zip(_named(rows[0], _place(0)), values, strict=True))
        if not named.keys().isdisjoint(wanted):
            none = [None] * len(rows)
            columns = _as_texts({name: named.get(name, none) for name in wanted}, _place)
            return Block(len(rows), columns, _place, sparse=True)
    named_rows = [_named(row, _place(number)) for number, row in enumerate(rows)]
    for number, row in enumerate(named_rows):
        if row and row.keys().isdisjoint(wanted):
            raise ShoalError(f"row {number} has none of the model's columns; see its `columns`.")
    return _of_records(named_rows, wanted, _place)


def names_in(rows: Any) -> set[str]:
    """Return the columns that occur in rows which `block_of` has taken."""
    if isinstance(rows, Sequence):
        return {name for keys in set(map(tuple, rows)) for name in _names(keys)}
    if isinstance(rows, pa.Table | pa.RecordBatch):
        rows = rows.schema.names
    names = rows.dtype.names or () if isinstance(rows, np.ndarray) else rows
    return set(column_names(names, "the rows"))


def require_keys(rows: Sequence[Mapping[Any, Any]], needed: Sequence[str]) -> None:
    """Refuse rows that `block_of` has taken, if none of them has one of these columns."""
    present, absent = dict[str, None](), {*needed}
    for row in rows:
        absent.difference_update(names := _names(tuple(row)))
        if not absent:
            return
        present |= dict.fromkeys(f"{name:.50}" for name in names)
    for name in (name for name in needed if name in absent and rows):
        cure = "add it to the rows, as null if it has no value."
        raise lacking("the request", name, present or ["none"], cure)


def read_json(file: TextFile) -> Iterator[Block]:
    every = (
        (row, where) for row, where in records(file.path, [""], file.encoding) if "" not in row
    )
    while some := list(islice(every, _RECORDS_AT_ONCE)):
        rows = [_named(*each) for each in some]
        names = dict.fromkeys(name for row in rows for name in row)
        yield _of_records(rows, names, [where for _, where in some].__getitem__)


def _length(values: Any) -> int:
    is_one = isinstance(values, str | bytes | Mapping) or getattr(values, "ndim", 1) == 0
    return -1 if is_one or not hasattr(values, "__len__") else len(values)


@lru_cache(256)
def _names(keys: tuple[Any, ...]) -> list[str]:
    return column_names(keys, "it")


def forget_names() -> None:
    """Free the keys of the latest rows, which a client may have made as long as it liked."""
    _names.cache_clear()


def _named(row: Any, where: str) -> dict[str, Any]:
    if not isinstance(row, Mapping):
        raise ShoalError(f"{where} is not a dict; give each row as its columns' names and values.")
    try:
        return dict(zip(_names(tuple(row)), row.values(), strict=True))
    except ShoalError as error:
        raise ShoalError(f"{where}: {error}") from None


def _of_records(rows: list[dict[str, Any]], names: Collection[str], where: Where) -> Block:
    columns = _as_texts({name: [row.get(name) for row in rows] for name in names}, where)
    return Block(len(rows), columns, where, sparse=True)


def _as_texts(columns: Mapping[str, Sequence[Any]], where: Where) -> dict[str, pa.Array]:
    """Apply `as_text` to equally long columns; if they are short and hold no list, all at once."""
    if 0 < (rows := len(next(iter(columns.values()), ()))) <= _FEW_ROWS:
        cells = [*chain.from_iterable(columns.values())]
        if {*map(type, cells)} <= {str, int, float, bool, type(None)}:
            with suppress(ShoalError):
                every = as_text(cells, "", str)
                return {name: every.slice(n * rows, rows) for n, name in enumerate(columns)}
    return {name: as_text(values, name, where) for name, values in columns.items()}


def _column(values: Any, name: str, where: Where) -> pa.Array:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return one_array(values)
    if getattr(values, "dtype", object) != np.dtype(object) and getattr(values, "ndim", 1) == 1:
        try:
            return _column(pa.array(values, from_pandas=True), name, where)
        except (pa.ArrowException, TypeError, ValueError):
            pass  # Such as NumPy's dates in hours, or a tensor.
    return as_text(values, name, where)


def as_text(values: Any, name: str, where: Where) -> pa.Array:
    """Convert values to text, in which any mix of types means what it would in a file."""
    cells: list[Any] = []
    if isinstance(values, list | tuple) and {*map(type, values)} <= {int, type(None)}:
        with suppress(OverflowError):
            return pa.array(values, pa.int64()).cast(pa.string())
    try:
        for value in values:
            cells.append(value if type(value) is str and value.isascii() else _cell(value))
    except (TypeError, UnicodeError):
        raise ShoalError(
            f"{where(len(cells))}: {name} is {value!a:.50}; give text, a number, a time, or a flat "
            "list of those."
        ) from None
    if list not in map(type, cells):
        return pa.array(cells, pa.string())
    lists = ([cell] if isinstance(cell, str) else cell for cell in cells)
    return pa.array(lists, pa.list_(pa.string()))


def _plain(value: Any) -> Any:
    if isinstance(value, pa.Scalar):
        return value.as_py()
    if hasattr(value, "__array__") and not isinstance(value, np.generic | np.ndarray):
        value = np.asarray(value)
    return value[()] if isinstance(value, np.ndarray) and not value.ndim else value


def _cell(value: Any) -> str | list[str | None] | None:
    if value is None or type(value) in (int, float):  # As below, and many times as fast.
        return None if value is None or value != value else str(value)
    value = _plain(value)
    return [_text(_plain(each)) for each in value] if isinstance(value, _LISTS) else _text(value)


def _text(value: Any) -> str | None:
    if isinstance(value, str | bytes):
        return (value.encode() if isinstance(value, str) else value).decode()
    if isinstance(value, (*_LISTS, dict, complex)):
        raise TypeError
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = value.astype(f"{value.dtype.kind}8[us]").item()
    if isinstance(value, timedelta):
        value = value.total_seconds()
    text = f"{value:f}" if isinstance(value, Decimal) else str(value)
    return None if text in ("None", "nan", "NaN", "<NA>", "NaT") or value is np.ma.masked else text
