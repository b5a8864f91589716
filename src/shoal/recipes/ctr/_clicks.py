"""Labelled rows, parsed once into the cache and memory-mapped from there."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.data._blocks import Block, lacking
from shoal.data._cache import cached
from shoal.data._checksum import checksum
from shoal.data._order import Indices
from shoal.data._tabular import TabularFile
from shoal.errors import ShoalError
from shoal.kernels._runtime import Array
from shoal.recipes.ctr._cells import Cells, flags
from shoal.recipes.ctr._schema import Rows, Schema

_DTYPES = {"ids": "<i8", "bounds": "<i8", "counts": "<u2", "numbers": "<f4", "labels": "<f4"}


@dataclass(frozen=True)
class Clicks:
    schema: Schema
    folder: Path

    @classmethod
    def of(cls, files: Sequence[TabularFile], schema: Schema, key: object) -> "Clicks":
        """`key` stands for the files' contents and format."""
        reading = replace(schema, means=(), deviations=()).to_json()
        return cls(schema, cached("clicks", [key, reading], lambda out: _write(files, schema, out)))

    @cached_property
    def summary(self) -> dict[str, Any]:
        return json.loads((self.folder / "summary.json").read_text())

    def _mapped(self, name: str, *shape: int) -> Array:
        if 0 in shape:
            return np.empty(shape, _DTYPES[name])
        return np.asarray(np.memmap(self.folder / name, _DTYPES[name], "r", shape=shape))

    @cached_property
    def rows(self) -> Rows:
        bounds = self._mapped("bounds", len(self) + 1)
        return Rows(
            self._mapped("ids", int(bounds[-1])),
            bounds,
            self._mapped("counts", len(self), len(self.schema.id_columns)),
            self._mapped("numbers", len(self), self.schema.numbers),
        )

    @cached_property
    def _labels(self) -> Array:
        return self._mapped("labels", len(self))

    def __len__(self) -> int:
        return self.summary["rows"]

    def batch(
        self, indices: Indices, epochs: Indices | None = None
    ) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor]:
        return self.schema.inputs(self.rows, indices), torch.from_numpy(self._labels[indices])

    def fingerprint(self) -> str:
        return f"{len(self)}:{self.summary['checksum']}"

    def report(self) -> str:
        summary = self.summary
        parts = [f"{len(self):,} rows, {summary['clicks'] / len(self):.1%} of them clicks"]
        if summary["blank"]:
            parts.append(f"passed over {summary['blank']:,} with every cell empty")
        if summary["lines"]:
            parts.append(f"passed over {summary['lines']:,} line(s) that are blank or a title")
        if unknown := summary["unknown"]:
            counted = ", ".join(f"{name} ({count:,} values)" for name, count in unknown.items())
            parts.append(f"left out columns that the model does not have: {counted}")
        return "; ".join(parts)


def _labelled(block: Block, label: str) -> tuple[Block, Array]:
    """The block less any rows that are wholly empty, as spreadsheets leave them, and its labels."""
    if label not in block.columns and not block.sparse:
        raise lacking(block.where(0), label, block.columns)
    labels = Cells(block, label).labels()
    if not (absent := np.isnan(labels)).any():
        return block, labels
    filled = np.any([flags(column.is_valid()) for column in block.columns.values()], axis=0)
    if (absent & filled).any():
        raise ShoalError(
            f"{block.where(int((absent & filled).argmax()))} has no {label}; fill it in, or "
            "delete the row."
        )
    kept = np.flatnonzero(filled)
    columns = {name: column.take(kept) for name, column in block.columns.items()}
    rest = replace(block, rows=len(kept), columns=columns, where=lambda row: block.where(kept[row]))
    return rest, labels[kept]


def _blocks(files: Sequence[TabularFile]) -> Iterator[Block]:
    """Each block is parsed on another thread, while the one before it is encoded."""
    blocks = (block for file in files for block in file.blocks())
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, blocks, None)
        while (block := coming.result()) is not None:
            coming = pool.submit(next, blocks, None)
            yield block


def _write(files: Sequence[TabularFile], schema: Schema, folder: Path) -> None:
    totals, unknown = Counter(rows=0, clicks=0, blank=0, lines=0, ids=0), Counter[str]()
    checksums = [0] * 4
    known = {schema.label, *(column.name for column in schema.columns)}
    with ExitStack() as stack:
        out = {name: stack.enter_context((folder / name).open("wb")) for name in _DTYPES}
        out["bounds"].write(bytes(8))
        for whole in _blocks(files):
            block, labels = _labelled(whole, schema.label)
            totals.update(rows=block.rows, clicks=int(labels.sum()), blank=whole.rows - block.rows)
            totals["lines"] += whole.passed_over
            if not block.rows:
                continue
            raw = schema.raw_rows(block)
            # Before the logarithm, whose last bits differ between machines.
            for place, values in enumerate((raw.ids, raw.counts, raw.numbers, labels)):
                checksums[place] = checksum([values], checksums[place])
            rows = raw.compressed()
            parts = {**rows._asdict(), "bounds": rows.bounds[1:] + totals["ids"], "labels": labels}
            for name, values in parts.items():
                out[name].write(values.astype(_DTYPES[name], copy=False).reshape(-1).data)
            totals["ids"] += len(rows.ids)
            for name in sorted(block.columns.keys() - known):
                unknown[name] += len(Cells(block, name).values.drop_null())
    if not totals["rows"]:
        raise ShoalError(f"{files[0].path} has no rows; give a file that has some.")
    summary = {**totals, "unknown": unknown, "checksum": "".join(f"{c:08x}" for c in checksums)}
    (folder / "summary.json").write_text(json.dumps(summary))
