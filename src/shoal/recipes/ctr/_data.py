"""Labelled rows, parsed once into the cache and memory-mapped from there."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.data import Indices, cached
from shoal.data.tabular import TabularFile
from shoal.ops.numba import Array
from shoal.recipes.ctr._parsing import DTYPES, write_rows
from shoal.recipes.ctr._schema import Rows, Schema
from shoal.recipes.ctr._targets import shape_of_targets


def describe_absent(absent: Mapping[str, int]) -> str:
    counted = ", ".join(f"{name} ({count:,} rows)" for name, count in absent.items())
    return f"some files lack columns, which count as empty there: {counted}"


@dataclass(frozen=True)
class Clicks:
    schema: Schema
    folder: Path

    @classmethod
    def of(cls, files: Sequence[TabularFile], schema: Schema, key: object) -> "Clicks":
        """`key` stands for the files' contents and format."""
        columns = tuple(replace(column, optional=False) for column in schema.columns)
        reading = replace(schema, columns=columns, means=(), deviations=()).to_json()
        return cls(
            schema, cached("clicks", [key, reading], lambda out: write_rows(files, schema, out))
        )

    @cached_property
    def summary(self) -> dict[str, Any]:
        return json.loads((self.folder / "summary.json").read_text())

    def _mapped(self, name: str, *shape: int) -> Array:
        if 0 in shape:
            return np.empty(shape, DTYPES[name])
        return np.asarray(np.memmap(self.folder / name, DTYPES[name], "r", shape=shape))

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
        return self._mapped("labels", len(self), *shape_of_targets(self.schema))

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
        names = self.schema.labels or ["clicks"]
        rates = (f"{rate:.1%} of them {n}" for rate, n in zip(summary["rates"], names, strict=True))
        parts = [f"{len(self):,} rows, {', '.join(rates)}"]
        if summary["blank"]:
            parts.append(f"passed over {summary['blank']:,} with every cell empty")
        if summary["lines"]:
            parts.append(f"passed over {summary['lines']:,} line(s) that are blank or a title")
        if unknown := summary["unknown"]:
            counted = ", ".join(f"{name} ({count:,} values)" for name, count in unknown.items())
            parts.append(f"left out columns that --columns has not added: {counted}")
        if absent := summary["absent"]:
            parts.append(describe_absent(absent))
        return "; ".join(parts)
