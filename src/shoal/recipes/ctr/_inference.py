"""Guesses how to read each column from the first rows, and says what it guessed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import groupby

import numpy as np
import pyarrow.compute as pc

from shoal.data.tabular import Block, TabularFile, column_name, lacking
from shoal.errors import ShoalError, _suggest
from shoal.recipes.ctr._cells import MISSING, Cells, flags
from shoal.recipes.ctr._schema import Column, Schema

_ROWS_SEEN = 30_000
_NUMBER_LIKE = r"^[-+−]?[$€£]?([0-9]{1,3}([,. ][0-9]{3})+|[0-9]*)([.,][0-9]*)?(e[-+]?[0-9]+)?%?$"
_WHOLE = r"^[-+]?[0-9]+([.,]0*)?$"
_MEASURE = re.compile(r"i[0-9]+|(.*_)?(dense|count|cnt|price|amount|total)[0-9]*(_.*)?")
_INDEX = re.compile(r"unnamed:_[0-9]+|_index_level_[0-9]+_")


@dataclass
class _Survey:
    """What one column has held so far."""

    values: int = 0
    numbers: int = 0
    whole: int = 0
    piped: int = 0
    distinct: int = 0
    rows: int = 0
    sizes: list[int] = field(default_factory=list)

    def add(self, cells: Cells) -> None:
        text = pc.utf8_lower(pc.utf8_trim_whitespace(cells.text())).drop_null()
        found = pc.value_counts(text.filter(pc.invert(pc.is_in(text, MISSING))))
        words, counts = found.field("values"), found.field("counts").to_numpy()
        self.values += int(counts.sum())
        self.numbers += int(counts[flags(pc.match_substring_regex(words, _NUMBER_LIKE))].sum())
        self.whole += int(counts[flags(pc.match_substring_regex(words, _WHOLE))].sum())
        self.piped += int(counts[flags(pc.match_substring(words, "|"))].sum())
        self.distinct += len(words)
        if cells.bounds is not None:
            self.sizes += [size for size in np.unique(np.diff(cells.bounds)).tolist() if size]

    def column(self, name: str, choice: str | None) -> Column:
        if choice is None:
            measured = self.numbers > self.whole or _MEASURE.fullmatch(name)
            if _INDEX.fullmatch(name) or not self.values:
                return Column(name, "skip", note="no name" if self.values else "empty")
            if measured and self.numbers >= 0.9 * self.values:
                choice = "number"
            else:
                choice = "ids:|" if self.piped else "id"
        if choice == "number":
            return Column(name, "number", width=self.sizes[0] if self.sizes else 1)
        if choice == "skip":
            return Column(name, "skip")
        unique = self.distinct == self.values >= 1000
        return Column(name, "id", choice[4:] or None, note="never repeats" if unique else "")


def _choices(corrections: Sequence[str]) -> list[tuple[str, str]]:
    found = []
    for correction in corrections:
        match = re.fullmatch(r"(.+?)=(id|number|skip|ids:[\x01-\x7f])", correction)
        if match is None:
            raise ShoalError(
                f"--columns {correction} is not understood; write NAME=id, NAME=number, NAME=skip, "
                "or NAME=ids:| with the one character that separates a cell's ids."
            )
        found.append((column_name(match[1]), match[2]))
    return found


def _first_blocks(files: Sequence[TabularFile]) -> Iterator[Block]:
    rows = 0
    for file in files:
        for block in file.blocks():
            yield block
            if (rows := rows + block.rows) >= _ROWS_SEEN:
                return


def infer_schema(files: Sequence[TabularFile], label: str, corrections: Sequence[str]) -> Schema:
    choices, surveys = _choices(corrections), dict[str, _Survey]()

    def choice(name: str) -> str | None:
        matching = (c for p, c in reversed(choices) if name == p or fnmatchcase(name, p))
        return next(matching, None)

    for block in _first_blocks(files):
        for name in block.columns:
            survey = surveys.setdefault(name, _Survey())
            if choice(name) != "skip":
                survey.add(Cells(block, name))
    path = files[0].path
    if not surveys:
        raise ShoalError(f"{path} has no rows; give a file that has some.")
    if label == "label" and label not in surveys and files[0].usual_label in surveys:
        label = str(files[0].usual_label)
    if label not in surveys:
        raise lacking(str(path), label, surveys)
    for pattern, _ in choices:
        if not any(name == pattern or fnmatchcase(name, pattern) for name in surveys):
            if files[0].usual_label is None or "*" in pattern:
                raise ShoalError(f"{path} has no column {pattern}; {_suggest(pattern, surveys)}")
            surveys[pattern] = _Survey()  # A slot that the first rows happen to lack.
    names = sorted(surveys.keys() - {label}, key=_natural)
    columns = tuple(surveys[name].column(name, choice(name)) for name in names)
    if all(column.kind == "skip" for column in columns):
        raise ShoalError(f"{path} has no column to learn from besides {label}; check --format.")
    return Schema(label, columns)


def _natural(name: str) -> list[tuple[int, str]]:
    """Puts c2 before c10. Sorted, the model does not depend on the order of a file's columns."""
    return [(len(part) * part.isdigit(), part) for part in re.split(r"([0-9]+)", name)]


def describe(schema: Schema) -> list[str]:
    def reading(column: Column) -> str:
        kind: str = column.kind
        if column.separator:
            kind = f"ids split at {column.separator!r}"
        elif column.width > 1:
            kind = f"{column.width} numbers"
        return f"{kind} ({column.note})" if column.note else kind

    rows = [("label", schema.label)]
    for kind, columns in groupby(sorted(schema.columns, key=reading), key=reading):
        rows.append((kind, ", ".join(column.name for column in columns)))
    return [f"  {kind}: {names}" for kind, names in rows]
