"""Finds a row of totals below a table, which a label like rating>=4 would take for data."""

import re
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.data.tabular.blocks import Block
from shoal.data.tabular.cells import PLAIN_NUMBER, Cells, flags
from shoal.data.tabular.schema import Schema
from shoal.ops.numba import Array

_WORD = (
    r"(?i)^\s*((grand )?totals?|sum|summe|gesamt(ergebnis)?|total g[eé]n[eé]ral|totale|totaal"
    r"|合计|总计|合計|總計|総計)\s*:?\s*$"
)


@dataclass
class Totals:
    """A block's last rows that have a cell like Total, and what tells them from a brand's name."""

    largest: dict[str, float] = field(default_factory=dict)
    """For each column that is compared with a number, the largest size in the other rows."""
    suspects: list[tuple[str, dict[str, float], bool]] = field(default_factory=list)
    """Where each is, its sizes in those columns, and whether its other columns of ids are empty."""

    @classmethod
    def in_block(cls, block: Block, schema: Schema, counts: Array) -> "Totals":
        """`counts` (rows, id columns) are how many ids each cell has."""
        if not schema.comparisons:  # A sum is then refused as a label.
            return cls()
        sources = np.zeros(block.rows) if block.sources is None else block.sources
        last = np.flatnonzero(np.diff(sources, append=-1))
        texts = (c for c in block.columns.values() if c.type in (pa.string(), pa.large_string()))
        cells = pa.chunked_array([c.take(last).cast(pa.string()) for c in texts], pa.string())
        is_word = flags(pc.match_substring_regex(cells.combine_chunks(), _WORD))
        rows = last[is_word.reshape(-1, len(last)).any(0)]
        sizes = {
            each[0]: np.nan_to_num(np.abs(Cells(block, each[0], True).numbers(1, "whole")[:, 0]))
            for each in schema.comparisons
            if each[1:] and re.fullmatch(PLAIN_NUMBER, each[2])
        }
        is_bare = np.count_nonzero(counts[rows], 1) <= min(1, counts.shape[1] - 1)
        return cls(
            {name: np.delete(own, rows).max(initial=0) for name, own in sizes.items()},
            [
                (block.where(row), {name: own[row] for name, own in sizes.items()}, bare)
                for row, bare in zip(rows.tolist(), is_bare.tolist(), strict=True)
            ],
        )

    def add(self, other: "Totals") -> None:
        self.largest |= {n: max(x, self.largest.get(n, 0)) for n, x in other.largest.items()}
        self.suspects += other.suspects

    def first(self) -> str | None:
        """Return where the first one is that has no other id, or outdoes every row of data."""
        for where, sizes, is_bare in self.suspects:
            if is_bare or any(size > self.largest[name] for name, size in sizes.items()):
                return where
        return None
