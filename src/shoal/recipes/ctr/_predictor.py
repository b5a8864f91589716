"""Scores rows inside another program."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.data.tabular import Block, arrow_block, column_names
from shoal.errors import ShoalError
from shoal.recipes.ctr._config import CTRConfig
from shoal.recipes.ctr._export import SETTINGS, read_export, trained_model
from shoal.recipes.ctr._recipe import CTRRecipe
from shoal.recipes.ctr._schema import Schema
from shoal.recipes.ctr._scoring import score_block
from shoal.training import RunFolder, saved_config


class ClickPredictor:
    """A trained ctr model, from a run folder or an export. It is safe across threads."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        path = Path(folder).expanduser()
        if (path / SETTINGS).is_file():
            self._model, self._schema = read_export(path)
            return
        config = saved_config(CTRRecipe, run := RunFolder.named(path))
        assert isinstance(config, CTRConfig)
        self._schema = Schema.load(run.path)
        self._model = trained_model(path, config, self._schema)

    @property
    def columns(self) -> list[str]:
        """The columns that the model reads."""
        return [column.name for column in self._schema.columns if column.kind != "skip"]

    def score(self, rows: Any) -> NDArray[np.float64]:
        """Each row's probability of a click.

        `rows` is a list of dicts, a dict of columns, a pandas DataFrame or an Arrow table. None
        and NaN are missing values, and a list is several ids. A dict may leave a column out.
        """
        block = _as_block(rows, self.columns)
        return score_block(self._model, self._schema, block) if block.rows else np.empty(0)


def _where(row: int) -> str:
    return f"row {row}"


def _as_block(rows: Any, wanted: Sequence[str]) -> Block:
    if isinstance(rows, pa.Table | pa.RecordBatch):
        return arrow_block(rows, _where, "the table")
    if hasattr(rows, "items"):
        named = dict(zip(column_names(rows, "the rows"), (v for _, v in rows.items()), strict=True))
        lengths = {-1 if isinstance(v, str) or np.isscalar(v) else len(v) for v in named.values()}
        if len(lengths) != 1 or -1 in lengths:
            raise ShoalError("the columns are not equally long lists; put a single row in a list.")
        return Block(lengths.pop(), {n: _column(named[n]) for n in wanted if n in named}, _where)
    if not isinstance(rows, Sequence) or not all(isinstance(row, Mapping) for row in rows):
        raise ShoalError("the rows are not dicts; give a list of dicts, or a dict of columns.")
    records = [dict(zip(column_names(row, "a row"), row.values(), strict=True)) for row in rows]
    for number, record in enumerate(records):
        if record and record.keys().isdisjoint(wanted):
            raise ShoalError(f"row {number} has none of the model's columns; see its `columns`.")
    return Block(len(records), {n: _column([r.get(n) for r in records]) for n in wanted}, _where)


def _column(values: Any) -> pa.Array:
    if getattr(values, "dtype", object) != np.dtype(object):
        column = pa.array(values, from_pandas=True)
        return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    # As text, values of mixed types and integers of any size mean what they would in a file.
    cells = [list(v) if isinstance(v, list | tuple | set | np.ndarray) else v for v in values]
    if not any(isinstance(cell, list) for cell in cells):
        return pa.array(map(_text, cells), pa.string())
    lists = (
        cell if isinstance(cell, list) else [cell] * (_text(cell) is not None) for cell in cells
    )
    return pa.array(([*map(_text, cell)] for cell in lists), pa.list_(pa.string()))


def _text(value: Any) -> str | None:
    if isinstance(value, str | bytes):
        return value if isinstance(value, str) else value.decode(errors="replace")
    return None if (text := str(value)) in ("None", "nan", "<NA>", "NaT") else text
