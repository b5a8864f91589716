"""Guesses how to read each column from the first rows, and says what it guessed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from shoal.data.tabular import Block, TabularFile, column_name, lacking
from shoal.errors import ShoalError, _suggest
from shoal.recipes.ctr._cells import MISSING, Cells, flags
from shoal.recipes.ctr._schema import Column, Schema
from shoal.recipes.ctr._spellings import (
    DATES,
    ROUNDED,
    SERIAL_DAY,
    THOUSANDS_POINTS,
    Spelling,
    readings,
)

_ROWS_SEEN = 30_000
_DIGITS = r"[$€£¥]?([0-9]{1,3}([,. '][0-9]{3})+|[0-9]*)([.,][0-9]*)?(e[-+]?[0-9]+)?( ?[%$€£¥])?"
_NUMBER_LIKE = rf"^([-+]?{_DIGITS}|\({_DIGITS}\)|[0-9.,]+-)$"
_PRINTED = r"^(0|-?[1-9][0-9]*)(\.0+)?$"
_OF_DAYS = re.compile(r"(.*_)?(date|day|dt)(_.*)?")
_WHOLE = r"^[-+]?[0-9]+([.,]0*)?$"
_MEASURE = re.compile(r"i[0-9]+|(.*_)?(dense|count|cnt|price|amount|total)[0-9]*(_.*)?")
_DATE_CHOICES: dict[str, Spelling] = {"date": "date", "date:dmy": "dmy", "date:mdy": "mdy"}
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
    printed: int = 0
    """Whole numbers as a program prints them."""
    serial: int = 0
    pointed: int = 0
    rounded: int = 0
    orders: list[Spelling] = field(default_factory=lambda: ["dmy", "mdy"])
    """Those in which every value with a digit is a date."""
    with_digits: int = 0

    def add(self, cells: Cells) -> None:
        text = pc.utf8_lower(pc.utf8_trim_whitespace(cells.usual_text(cells.text()))).drop_null()
        found = pc.value_counts(text.filter(pc.invert(pc.is_in(text, MISSING))))
        words, counts = found.field("values"), found.field("counts").to_numpy()

        def count(pattern: str) -> int:
            return int(counts[flags(pc.match_substring_regex(words, pattern))].sum())

        self.values += int(counts.sum())
        self.numbers += count(_NUMBER_LIKE)
        self.whole += count(_WHOLE)
        self.piped += count(r"\|")
        self.with_digits += count("[0-9]")
        self.printed += count(_PRINTED)
        self.serial += count(SERIAL_DAY)
        if cells.block.decimal_comma:
            self.pointed += count(THOUSANDS_POINTS) - count(r"^[^.]*\.000$")
        if not cells.numeric:
            self.rounded += count(ROUNDED)
        self.distinct += len(words)
        if cells.bounds is not None:
            self.sizes += [size for size in np.unique(np.diff(cells.bounds)).tolist() if size]
        for word in words.filter(pc.match_substring_regex(words, "[0-9]")) if self.orders else ():
            self.orders = [order for order in self.orders if readings(word.as_py(), order)]
            if not self.orders:
                break

    def _is_dates(self, name: str) -> bool:
        """A spreadsheet's serial numbers are dates only under a name that says so."""
        named = not self.serial or _OF_DAYS.fullmatch(name)
        return bool(self.with_digits >= 0.9 * self.values and self.orders and named)

    def _require_unspoilt(self, name: str, path: Path) -> None:
        fractions, problem = self.numbers - self.whole, None
        if self.pointed == fractions > 0:
            problem = "numbers like 1.234, whose point may mark thousands"
        elif self.rounded == fractions > 0 and not _MEASURE.fullmatch(name):
            problem = "numbers like 1.23457E+12, which may be ids that a spreadsheet has rounded"
        if problem and self.numbers >= 0.9 * self.values:
            raise ShoalError(
                f"{path}: {name} has {problem}; save them as plain digits, or if they are meant as "
                f"they stand, give --columns {name}=number."
            )

    def column(self, name: str, choice: str | None, path: Path) -> Column:
        guessed = choice is None
        if choice is None:
            measured = self.numbers > self.whole or _MEASURE.fullmatch(name)
            if _INDEX.fullmatch(name) or not self.values:
                return Column(name, "skip", note="no name" if self.values else "empty")
            self._require_unspoilt(name, path)
            if measured and self.numbers >= 0.9 * self.values:
                choice = "number"
            elif self._is_dates(name):
                choice = "date" if len(self.orders) > 1 else f"date:{self.orders[0]}"
            else:
                choice = "ids:|" if self.piped else "id"
        spelling: Spelling = "whole" if guessed and self.printed == self.values else "text"
        if choice == "number":
            return Column(
                name, "number", width=self.sizes[0] if self.sizes else 1, spelling=spelling
            )
        if choice == "skip":
            return Column(name, "skip")
        note = "never repeats" if self.distinct == self.values >= 1000 else ""
        if choice in _DATE_CHOICES:
            return Column(name, "id", note=note, spelling=_DATE_CHOICES[choice])
        return Column(name, "id", choice[4:] or None, note=note, spelling=spelling)


def _choices(corrections: Sequence[str]) -> list[tuple[str, str]]:
    found = []
    for correction in corrections:
        match = re.fullmatch(r"(.+?)=(id|number|skip|date(:dmy|:mdy)?|ids:[\x01-\x7f])", correction)
        if match is None:
            raise ShoalError(
                f"--columns {correction} is not understood; write NAME=id, NAME=number, NAME=skip, "
                "NAME=date:dmy or mdy, or NAME=ids:| with the character between a cell's ids."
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
    columns = tuple(surveys[name].column(name, choice(name), path) for name in names)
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
        elif column.spelling in DATES:
            kind = "date" if column.spelling == "date" else f"date:{column.spelling}"
        elif column.width > 1:
            kind = f"{column.width} numbers"
        return f"{kind} ({column.note})" if column.note else kind

    rows = [("label", schema.label)]
    for kind, columns in groupby(sorted(schema.columns, key=reading), key=reading):
        rows.append((kind, ", ".join(column.name for column in columns)))
    return [f"  {kind}: {names}" for kind, names in rows]
