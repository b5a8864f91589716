"""What is known of a row besides its features: its labels, its weight and its group.

One label alone is a vector (B,). Anything more is a matrix (B, K + 4) of K labels, NaN where one is
missing; the weight; and the group's id in three parts that float32 holds exactly, NaN for none.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoal.data.tabular import Block, lacking
from shoal.errors import ShoalError
from shoal.ops.numba import Array
from shoal.recipes.ctr.cells import Cells, flags
from shoal.recipes.ctr.schema import Schema

_PART_BITS, _PARTS = 22, 3


class Targets(NamedTuple):
    labels: Tensor  # (B, K), with 0 for missing ones
    weights: Tensor  # (B, K), with 0 for missing ones
    groups: Tensor  # (B, 3)

    @classmethod
    def of(cls, targets: Tensor) -> "Targets":
        if targets.dim() == 1 or targets.shape[1] == 1:
            labels = targets.reshape(-1, 1)
            return cls(labels, torch.ones_like(labels), labels[:, :0])
        labels, weights, groups = targets.split([targets.shape[1] - 1 - _PARTS, 1, _PARTS], 1)
        return cls(labels.nan_to_num(), weights * ~labels.isnan(), groups)


def shape_of_targets(schema: Schema) -> tuple[int, ...]:
    """For one row."""
    is_plain = not (schema.labels or schema.weight or schema.group_by)
    return () if is_plain else (len(schema.suffixes) + 1 + _PARTS,)


def _weights(block: Block, name: str | None) -> Array:
    if name is None or name not in block.columns:
        return np.ones((block.rows, 1))
    weights = (cells := Cells(block, name, uniform=True)).numbers(1)
    if (bad := ~((weights >= 0) & (weights < 1e30))).any():
        if cells.bounds is not None:
            raise ShoalError(f"{block.where(int(bad.argmax()))} needs one {name} of 0 or more.")
        raise cells.refusal(int(bad.argmax()), "not a weight; use a number that is 0 or more.")
    return weights


def _groups(block: Block, name: str | None) -> Array:
    parts = np.full((block.rows, _PARTS), np.nan)
    if name is not None:
        ids, counts = Cells(block, name, uniform=True).ids(None, "text")
        if (counts > 1).any():
            where = block.where(int(counts.argmax()))
            raise ShoalError(f"{where} has several {name}; --group-by a column with one in a row.")
        parts[counts > 0] = ids[:, None] >> _PART_BITS * np.arange(_PARTS) & (1 << _PART_BITS) - 1
    return parts


def labelled(block: Block, schema: Schema) -> tuple[Block, Array]:
    """The block less its wholly empty rows, as spreadsheets leave them, and its targets."""
    names = schema.label_columns
    if block.columns.keys().isdisjoint(names) and not block.sparse:
        raise lacking(block.where(0), names[0], block.columns)
    labels = np.stack([Cells(block, name).labels() for name in names], 1)
    if (absent := np.isnan(labels).all(1)).any():
        own = (column for name, column in block.columns.items() if name not in block.keys)
        filled = np.any([np.zeros_like(absent), *(flags(c.is_valid()) for c in own)], axis=0)
        if (absent & filled).any() and len(names) == 1:
            raise ShoalError(
                f"{block.where(int((absent & filled).argmax()))} has no {names[0]}; fill it in, "
                "or delete the row."
            )
        kept, where = np.flatnonzero(filled | ~absent), block.where
        columns = {name: column.take(kept) for name, column in block.columns.items()}
        block = replace(block, rows=len(kept), columns=columns, where=lambda row: where(kept[row]))
        labels = labels[kept]
    if not shape_of_targets(schema):
        return block, labels[:, 0].astype(np.float32)
    parts = labels, _weights(block, schema.weight), _groups(block, schema.group_by)
    return block, np.concatenate(parts, 1, dtype=np.float32)
