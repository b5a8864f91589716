"""Settles how each column is read, from the first rows and the user's corrections, and says so."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from shoal.data.tabular.blocks import Block, column_name, lacking
from shoal.data.tabular.cells import MISSING, Cells, flags
from shoal.data.tabular.formats import TabularFile
from shoal.data.tabular.merging import alike_runs, at_once
from shoal.data.tabular.schema import Column, Schema
from shoal.data.tabular.spellings import (
    DATES,
    ROUNDED,
    SERIAL_DAY,
    THOUSANDS_POINTS,
    Spelling,
    readings,
)
from shoal.data.tabular.times import CALENDAR, NAMED_AS_TIME
from shoal.errors import ShoalError, _suggest
from shoal.ops.numba import Array

NEVER_REPEATS, SHARE_OF_NEW = "never repeats", 0.99
_FEWEST_UNREPEATED = 1000
# From 2001 to 2039, in seconds or in a finer unit.
_EPOCH = r"^(1[0-9]{9}|2[01][0-9]{8})([0-9]{3}){0,3}([.,][0-9]*)?$"
_SERIAL_TIME = r"^[3-5][0-9]{4}([.,][0-9]*)?$"
_LONG_NUMBER = r"^[1-9][0-9]{7,18}([.,][0-9]*)?$"
_MARKS, _USUAL_MARKS = "|,; ^#:/&+~_-\t\x01\x02\x03", "|,; ^"
_DIGITS = r"[$€£¥]?([0-9]{1,3}([,. '][0-9]{3})+|[0-9]*)([.,][0-9]*)?(e[-+]?[0-9]+)?( ?[%$€£¥])?"
_NUMBER_LIKE = rf"^([-+]?{_DIGITS}|\({_DIGITS}\)|[0-9.,]+-)$"
_PRINTED = r"^(0|-?[1-9][0-9]*)(\.0+)?$"
OF_DAYS = re.compile(r"(.*_)?(date|day|dt)(_.*)?")
_WHOLE = r"^[-+]?[0-9]+([.,]0*)?$"
_MEASURE = re.compile(r"i[0-9]+|(.*_)?(dense|count|cnt|price|amount|total)[0-9]*(_.*)?")
_DATE_CHOICES: dict[str, Spelling] = {"date": "date", "date:dmy": "dmy", "date:mdy": "mdy"}
_INDEX = re.compile(r"unnamed:_[0-9]+|_index_level_[0-9]+_")
_ROWS_SEEN = 30_000
_BUCKETS, _ROWS_IN_A_BUCKET, _WIDEST_WITH_BUCKETS = 32, 64, 16
_CORRECTION = re.compile(r"(.+?)=(id|number|skip|time|date(:dmy|:mdy)?|ids:[\x01-\x7f]|history:.+)")


@dataclass
class Survey:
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
    listed: bool = False
    """Whether its type is a list, or some of its texts are in brackets."""
    marks: set[str] = field(default_factory=set)
    joiners: set[str] = field(default_factory=set)
    """Those of its marks that stand between two words."""
    epochs: int = 0
    serial_times: int = 0
    long: int = 0
    """Numbers of eight digits or more, as epochs and dates like 20240131 have."""
    falls: bool = False
    """Whether some value is below the one before it."""
    is_folder: bool = False

    def add(self, whole: Cells) -> None:
        """Take in a column. One that was merged counts as its blocks would, one after another."""
        cells, texts = whole.split("|"), whole.text()
        self.piped += int(flags(pc.match_substring(texts, "|")).sum())
        every = "\n".join(pc.unique(pc.ascii_trim_whitespace(texts)).drop_null().to_pylist())
        self.marks |= (marks := {mark for mark in _MARKS if mark in every})
        self.joiners |= {mark for mark in marks if re.search(rf"\w{re.escape(mark)}\w", every)}
        self.is_folder |= whole.name in whole.block.keys
        self.listed |= whole.bounds is not None or bool(flags(pc.starts_with(texts, "[")).any())
        lowered = pc.utf8_lower(pc.utf8_trim_whitespace(cells.usual_text(cells.text())))
        text, is_given = lowered.drop_null(), ~flags(pc.is_in(lowered.fill_null(""), MISSING))
        sources = np.zeros(len(lowered), int) if cells.sources is None else cells.sources
        coded = lowered.filter(is_given).dictionary_encode()
        words, codes = coded.dictionary, coded.indices.to_numpy()
        counts = np.bincount(codes)

        def count(pattern: str) -> int:
            return int(counts[flags(pc.match_substring_regex(words, pattern))].sum())

        self.values += int(counts.sum())
        self.numbers += count(_NUMBER_LIKE)
        self.whole += count(_WHOLE)
        self.with_digits += count("[0-9]")
        self.printed += count(_PRINTED)
        self.serial += count(SERIAL_DAY)
        self.serial_times += count(_SERIAL_TIME)
        self.epochs, self.long = self.epochs + count(_EPOCH), self.long + count(_LONG_NUMBER)
        if len(text):
            follows = np.diff(sources[flags(lowered.is_valid())]) == 0
            self.falls |= bool((flags(pc.less(text[1:], text[:-1])) & follows).any())
        if cells.block.decimal_comma:
            self.pointed += count(THOUSANDS_POINTS) - count(r"^[^.]*\.000$")
        if not cells.numeric:
            self.rounded += count(ROUNDED)
        self.distinct += len(pc.unique(sources[is_given] * len(words) + codes))
        if cells.bounds is not None:
            some = np.diff(np.append(0, is_given.cumsum())[cells.bounds]) > 0
            if whole.bounds is None and (of_rows := whole.sources) is not None:
                is_split = flags(pc.match_substring_regex(texts, r"[|\[[:^ascii:]]"))
                some &= np.isin(of_rows, of_rows[is_split])
            sizes, own = np.diff(cells.bounds)[some], sources[cells.bounds[:-1][some]]
            self.sizes += dict.fromkeys(sizes[np.lexsort([sizes, own])].tolist())
        for word in words.filter(pc.match_substring_regex(words, "[0-9]")) if self.orders else ():
            self.orders = [order for order in self.orders if readings(word.as_py(), order)]
            if not self.orders:
                break

    def _is_dates(self, name: str) -> bool:
        """Tell whether it has dates. A spreadsheet's serial numbers need a name that says so."""
        named = not self.serial or OF_DAYS.fullmatch(name)
        return bool(self.with_digits >= 0.9 * self.values and self.orders and named)

    def _is_numbered_time(self, name: str) -> bool:
        """Tell epochs from ids that look like them, by a name or by a clock's steady rise."""
        if self.numbers < self.values or name.endswith("id"):
            return False
        if name == "timestamp" or (self.is_folder and name in (*CALENDAR, "date", "dt", "ds")):
            return True
        rises = not self.falls and 2 * self.distinct > self.values >= _FEWEST_UNREPEATED
        is_named = NAMED_AS_TIME.fullmatch(name) and self.long >= 0.9 * self.values
        return bool(is_named or (rises and self.epochs == self.values))

    def _require_unspoilt(self, name: str, path: Path, cure: str | None = None) -> None:
        fractions, problem = self.numbers - self.whole, None
        if self.pointed == fractions > 0:
            problem = "numbers like 1.234, whose point may mark thousands"
        elif self.rounded == fractions > 0 and not _MEASURE.fullmatch(name):
            problem = "numbers like 1.23457E+12, which may be ids that a spreadsheet has rounded"
        if problem and self.numbers >= 0.9 * self.values:
            cure = cure or (
                "save them as plain digits, or if they are meant as they stand, give "
                f"--columns {name}=number"
            )
            raise ShoalError(f"{path}: {name} has {problem}; {cure}.")

    def column(self, name: str, choice: str | None, path: Path) -> Column:
        guessed = choice is None
        if choice is None:
            measured = self.numbers > self.whole or _MEASURE.fullmatch(name)
            if _INDEX.fullmatch(name) or not self.values:
                return Column(name, "skip", note="no name" if self.values else "empty")
            if self._is_numbered_time(name):
                return Column(name, "time", spelling="whole", uniform=True)
            is_named = NAMED_AS_TIME.fullmatch(name) and not name.endswith("id")
            if is_named and self.serial_times == self.values:
                return Column(name, "time", spelling="date", uniform=True)
            self._require_unspoilt(name, path)
            is_ragged = self.piped and len(set(self.sizes)) > 1
            if measured and self.numbers >= 0.9 * self.values and not is_ragged:
                choice = "number"
            elif self._is_dates(name) and max(self.sizes, default=1) == 1:
                choice = "time"
            else:
                choice = "ids:|" if self.piped else "id"
        spelling: Spelling = "whole" if guessed and self.printed == self.values else "text"
        if choice == "number":
            width = self.sizes[0] if self.sizes else 1
            return Column(name, "number", width=width, spelling=spelling, uniform=True)
        if choice == "skip":
            return Column(name, "skip")
        if choice == "time":
            spelling = self.orders[0] if len(self.orders) == 1 else "date"
            is_counted = self.numbers == self.values > self.serial_times
            return Column(name, "time", spelling="whole" if is_counted else spelling, uniform=True)
        if choice in _DATE_CHOICES:
            return Column(name, "time", spelling=_DATE_CHOICES[choice], uniform=True)
        is_new = self.distinct >= SHARE_OF_NEW * self.values and self.values >= _FEWEST_UNREPEATED
        note = NEVER_REPEATS if guessed and is_new else ""
        separator = choice[4:] or (None if guessed or self.listed else "")
        return Column(name, "id", separator, note=note, spelling=spelling, uniform=True)

    def single_id(self, name: str, path: Path) -> Column:
        """Return it as a column with one id in a cell, whatever the ids look like."""
        self._require_unspoilt(name, path, cure="save the ids with all their digits")
        spelling: Spelling = "whole" if self.printed == self.values > 0 else "text"
        return Column(name, "id", "", spelling=spelling, uniform=True)

    def history(self, name: str, of: Column, own: "Survey") -> Column:
        """Return a history of this column's ids, split at usual or `own` marks that they lack."""
        taken = self.marks | set(",; " if self.marks & set(",; ") else "")
        wanted = {*_USUAL_MARKS, *own.joiners} - taken
        separator = "|" + "".join(mark for mark in _MARKS[1:] if mark in wanted)
        return Column(name, "id", separator, spelling=of.spelling, uniform=True, shares=of.name)


class Corrections:
    """What --columns says. The last that matches a column counts."""

    def __init__(self, given: Sequence[str]) -> None:
        self._choices = []
        for correction in given:
            if (match := _CORRECTION.fullmatch(correction)) is None:
                raise ShoalError(
                    f"--columns {correction} is not understood; write NAME=id, NAME=number, "
                    "NAME=skip, NAME=time, NAME=date:dmy or mdy, NAME=history:ITEM, or "
                    "NAME=ids:| with the character between a cell's ids."
                )
            self._choices.append((column_name(match[1]), match[2]))
        self.patterns = [pattern for pattern, _ in self._choices]

    def of(self, name: str) -> str | None:
        return next((c for p, c in reversed(self._choices) if _matches(name, p)), None)

    def require_known(self, names: Collection[str], path: Path) -> None:
        for pattern in self.patterns:
            if not any(_matches(name, pattern) for name in names):
                raise ShoalError(f"{path} has no column {pattern}; {_suggest(pattern, names)}")


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def survey_files(
    files: Sequence[TabularFile], corrections: Corrections, only: Collection[str] | None = None
) -> dict[str, Survey]:
    """Survey the first rows, and the start of each later file that has a new column."""
    surveys = dict[str, Survey]()

    def blocks() -> Iterator[Block]:
        names, rows = set[str](), 0
        for file in files:
            if rows < _ROWS_SEEN or not names >= {*file.header(), *file.keys}:
                for block in file.blocks():
                    yield block
                    names.update(block.columns)
                    if (rows := rows + block.rows) >= _ROWS_SEEN:
                        break

    def add(block: Block) -> None:
        for name in block.columns:
            survey = surveys.setdefault(name, Survey())
            if corrections.of(name) != "skip" and (only is None or name in only):
                survey.add(Cells(block, name, uniform=True))

    for run in alike_runs(blocks()):
        at_once(add, run)
    if not surveys:
        raise ShoalError(f"{files[0].path} has no rows; give a file that has some.")
    return surveys


def require_targets(schema: Schema, lacked: Collection[str], file: TabularFile) -> None:
    """Refuse a weight or a group among the `lacked` columns, which no training file has."""
    for option, name in (("--weight", schema.weight), ("--group-by", schema.group_by)):
        if name in lacked:
            cure = f"correct {option}, or give {option} None."
            raise lacking(str(file.path), str(name), next(file.blocks()).columns, cure)


def infer_schema(files: Sequence[TabularFile], goals: Schema, given: Sequence[str]) -> Schema:
    """Guess a schema. `goals` names the labels, and the columns of weights and groups."""
    corrections, path = Corrections(given), files[0].path
    surveys, usual = survey_files(files, corrections), files[0].usual_label
    if goals.label == "label" and "label" not in surveys and usual in surveys:
        goals = replace(goals, label=str(usual))
    for label in goals.label_columns:
        if label not in surveys:
            raise lacking(str(path), label, surveys)
    for pattern in corrections.patterns:
        if not any(_matches(name, pattern) for name in surveys):
            if not (usual or files[0].format == "json") or "*" in pattern:
                raise ShoalError(f"{path} has no column {pattern}; {_suggest(pattern, surveys)}")
            surveys[pattern] = Survey()  # A slot that the first rows happen to lack.
    names = surveys.keys() - {*goals.label_columns, goals.weight}
    return _with_columns(goals, {}, {name: surveys[name] for name in names}, corrections, path)


def revised_schema(
    files: Sequence[TabularFile], earlier: Schema, given: Sequence[str], before: Sequence[str]
) -> Schema:
    """Add or skip the columns that `given` names. `before` was given to the earlier run."""
    corrections, path = Corrections(given), files[0].path
    if not given:
        return earlier
    surveys, kept = survey_files(files, corrections), {c.name: c for c in earlier.columns}
    Corrections([each for each in given if each not in before]).require_known(surveys | kept, path)
    new = {}
    for name in {*surveys, *kept} - {*earlier.label_columns, earlier.weight}:
        choice, column = corrections.of(name), kept.get(name, Column(name, "skip"))
        if choice is None or (name in kept and choice == Corrections(before).of(name)):
            continue
        if choice == "skip" or column.kind == "skip":
            new[name] = surveys.get(name, Survey())
        elif not _is_read_as(column, choice):
            raise ShoalError(
                f"--columns {name}={choice} changes a column that the model reads as "
                f"{_reading(column)}; leave that out, or give the column a new name."
            )
    return _with_columns(earlier, kept, new, corrections, path, surveys)


def _is_read_as(column: Column, choice: str) -> bool:
    kind, _, detail = choice.partition(":")
    if kind == "history" or column.shares:
        return column.shares == column_name(detail)
    if kind == "date":
        return column.spelling == (detail or column.spelling) and column.spelling in DATES
    if kind == "ids":
        return column.kind == "id" and (column.separator or "|") == detail
    return column.kind == kind


def _with_columns(
    schema: Schema, kept: dict[str, Column], new: dict[str, Survey], corrections: Corrections,
    path: Path, others: dict[str, Survey] | None = None,
) -> Schema:  # fmt: skip
    choices = {name: corrections.of(name) or "" for name in new}
    histories = {n: column_name(c[8:]) for n, c in choices.items() if c.startswith("history:")}
    plain = sorted(new.keys() - histories.keys(), key=_natural)
    columns = kept | {name: new[name].column(name, choices[name] or None, path) for name in plain}
    shared = {c.name: c.shares for c in columns.values() if c.shares} | histories
    candidates = [c.name for c in columns.values() if c.kind == "id" and c.name not in shared]
    for name, item in shared.items():
        if item not in candidates:
            cure = _suggest(item, candidates) if candidates else "name one."
            raise ShoalError(f"the history {name} needs {item} to be a column of ids; {cure}")
    for name, item in histories.items():
        columns[name] = (others or new).get(item, Survey()).history(name, columns[item], new[name])
    if all(column.kind in ("skip", "time") for column in columns.values()):
        raise ShoalError(f"{path} has no column to learn from but {schema.label}; check --format.")
    return with_sorted(schema, columns)


def _edges(values: Array) -> tuple[float, ...]:
    """Return where each bucket but the first begins.

    A value that fills several, as 0 often does, has one, and the others share out the rest.
    """
    known = values[~np.isnan(values)]
    buckets = min(_BUCKETS, len(known) // _ROWS_IN_A_BUCKET)
    distinct, counts = np.unique(known, return_counts=True)
    if buckets < 2:
        return ()
    is_common = counts * buckets >= len(known)
    shares = np.where(is_common, 0, counts).cumsum() / max(1, counts[~is_common].sum())
    numbers = np.floor(np.append(0, shares[:-1]) * (buckets - is_common.sum()))
    begins = (np.diff(numbers) > 0) | is_common[1:] | is_common[:-1]
    return tuple(((distinct[1:] + distinct[:-1].astype(float)) / 2)[begins].tolist())


def measured_columns(schema: Schema, counts: Array, numbers: Array) -> dict[str, Column]:
    """Return the columns of ids and numbers, with how often some `Rows` fill them, and buckets."""
    learned: dict[str, Column] = {}
    for column, own in zip(schema.id_columns, counts.T, strict=True):
        learned[column.name] = replace(column, filled=float((own > 0).mean()))
    ends = np.cumsum([column.width for column in schema.number_columns], dtype=int)
    for column, own in zip(schema.number_columns, np.split(numbers.T, ends), strict=False):
        edges = tuple(map(_edges, own)) if column.width <= _WIDEST_WITH_BUCKETS else ()
        learned[column.name] = replace(column, filled=float(1 - np.isnan(own).mean()), edges=edges)
    return learned


def with_sorted(schema: Schema, columns: dict[str, Column]) -> Schema:
    """Return the schema with these columns, sorted, so that a file's order does not count."""
    return replace(schema, columns=tuple(columns[name] for name in sorted(columns, key=_natural)))


def _natural(name: str) -> list[tuple[int, str]]:
    """Return a key that puts c2 before c10."""
    return [(len(part) * part.isdigit(), part) for part in re.split(r"([0-9]+)", name)]


def _reading(column: Column) -> str:
    if column.shares:
        return f"history of {column.shares}"
    if column.separator:
        return f"ids split at {column.separator!r}"
    if column.kind == "time":
        return f"time, for its {' and '.join(column.periods)}" if column.periods else "time"
    if column.spelling in DATES:
        return "date" if column.spelling == "date" else f"date:{column.spelling}"
    return f"{column.width} numbers" if column.width > 1 else column.kind


def describe(schema: Schema, target: str = "label") -> list[str]:
    """Return a line for each way in which columns are read."""

    def reading(column: Column) -> str:
        return f"{_reading(column)} ({column.note})" if column.note else _reading(column)

    rows = [(target, ", ".join(map("".join, schema.comparisons or schema.label_columns)))]
    rows += [("weight", schema.weight)] if schema.weight else []
    rows += [("the order of the rows", ", ".join(schema.order))] if schema.order else []
    for kind, columns in groupby(sorted(schema.columns, key=reading), key=reading):
        rows.append((kind, ", ".join(column.name for column in columns)))
    return [f"  {kind}: {names}" for kind, names in rows]
