"""Scores rows that have no labels, and writes the scores."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shoal.data.tabular import Block, TabularFile, column_name, lacking, write_table
from shoal.errors import ShoalError
from shoal.ops.numba import Array
from shoal.parallel import inputs_for
from shoal.recipes.ctr._cells import Cells
from shoal.recipes.ctr._data import describe_absent
from shoal.recipes.ctr._model import ClickModel
from shoal.recipes.ctr._schema import Schema
from shoal.recipes.ctr._unseen import Unseen

log = logging.getLogger("shoal")

_ROWS_AT_ONCE = 4096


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


def _kept(block: Block, name: str) -> list[str | None]:
    if name not in block.columns and not block.sparse:
        raise lacking(block.where(0), name, block.columns, "correct --keep.")
    cells = Cells(block, name)
    texts = cells.text().to_pylist()
    if cells.bounds is not None:
        spans = zip(cells.bounds[:-1], cells.bounds[1:], strict=True)
        texts = ["|".join(filter(None, texts[start:stop])) for start, stop in spans]
    return texts


def write_scores(
    model: ClickModel, schema: Schema, files: Sequence[TabularFile], out: Path, keep: Sequence[str],
    unseen: Unseen, named: Collection[Path],
) -> None:  # fmt: skip
    """A file that was `named` by itself, and is in no partition, needs all the usual columns."""
    titles, absent = [f"score{suffix}" for suffix in schema.suffixes], Counter[str]()
    if clash := {*map(column_name, keep)} & {*map(column_name, titles)}:
        raise ShoalError(f"--keep {min(clash)} would clash with the scores; rename it first.")

    def parts() -> Iterator[list[list[Any]]]:
        for each in files:
            for block in each.blocks():
                lacked = schema.absent_from(block, bool(each.keys) or each.path not in named)
                absent.update(dict.fromkeys(lacked, block.rows))
                scores = score_block(model, schema, block, unseen).reshape(block.rows, -1)
                yield [*(_kept(block, column_name(name)) for name in keep), *scores.T.tolist()]

    write_table(out, [(n, "string") for n in keep] + [(n, "f8") for n in titles], parts())
    if absent:
        log.warning(f"Warning: {describe_absent(absent)}")
