"""Scores rows that have no labels, and writes the scores as CSV."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from shoal.data.tabular import Block, TabularFile, column_name, lacking
from shoal.errors import ShoalError
from shoal.ops.numba import Array
from shoal.parallel import inputs_for
from shoal.recipes.ctr._cells import Cells
from shoal.recipes.ctr._model import ClickModel
from shoal.recipes.ctr._schema import Schema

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


def _kept(block: Block, name: str) -> list[str]:
    if name not in block.columns and not block.sparse:
        raise lacking(block.where(0), name, block.columns, "correct --keep.")
    cells = Cells(block, name)
    texts = cells.text().to_pylist()
    if cells.bounds is not None:
        spans = zip(cells.bounds[:-1], cells.bounds[1:], strict=True)
        texts = ["|".join(filter(None, texts[start:stop])) for start, stop in spans]
    return list(map(_as_text, texts))


def write_scores(
    model: ClickModel, schema: Schema, files: Sequence[TabularFile], out: Path, keep: Sequence[str]
) -> None:
    if "score" in map(column_name, keep):
        raise ShoalError("--keep score would clash with the column of scores; rename it first.")
    with out.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*map(_as_text, keep), "score"])
        for block in (block for each in files for block in each.blocks()):
            columns = [_kept(block, column_name(name)) for name in keep]
            writer.writerows(zip(*columns, score_block(model, schema, block).tolist(), strict=True))
