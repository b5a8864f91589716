"""Settles how each column is read, from the first rows and the user's corrections, and says so."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import groupby, islice
from pathlib import Path

from shoal.data.tabular import Block, TabularFile, column_name, lacking
from shoal.errors import ShoalError, _suggest
from shoal.recipes.ctr.cells import Cells
from shoal.recipes.ctr.schema import Column, Schema
from shoal.recipes.ctr.spellings import DATES
from shoal.recipes.ctr.survey import Survey

_ROWS_SEEN = 30_000
_CORRECTION = re.compile(r"(.+?)=(id|number|skip|time|date(:dmy|:mdy)?|ids:[\x01-\x7f]|history:.+)")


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


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _surveys(files: Sequence[TabularFile], corrections: Corrections) -> dict[str, Survey]:
    """Of the first rows, and of the start of each later file that has a new column."""
    surveys, rows = dict[str, Survey](), 0

    def blocks() -> Iterator[Block]:
        for file in files:
            if rows < _ROWS_SEEN:
                for block in file.blocks():
                    yield block
                    if rows >= _ROWS_SEEN:
                        break
            elif not surveys.keys() >= {*file.header(), *file.keys}:
                yield from islice(file.blocks(), 1)

    for block in blocks():
        rows += block.rows
        for name in block.columns:
            survey = surveys.setdefault(name, Survey())
            if corrections.of(name) != "skip":
                survey.add(Cells(block, name, uniform=True))
    if not surveys:
        raise ShoalError(f"{files[0].path} has no rows; give a file that has some.")
    return surveys


def require_targets(schema: Schema, lacked: Collection[str], file: TabularFile) -> None:
    """`lacked` are the columns that no training file has."""
    for option, name in (("--weight", schema.weight), ("--group-by", schema.group_by)):
        if name in lacked:
            cure = f"correct {option}, or give {option} None."
            raise lacking(str(file.path), str(name), next(file.blocks()).columns, cure)


def infer_schema(files: Sequence[TabularFile], goals: Schema, given: Sequence[str]) -> Schema:
    """`goals` names the labels, and the columns of weights and groups."""
    corrections, path = Corrections(given), files[0].path
    surveys, usual = _surveys(files, corrections), files[0].usual_label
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
    """With the columns that `given` adds or skips. `before` was given to the earlier run."""
    corrections, path = Corrections(given), files[0].path
    if not given:
        return earlier
    surveys, kept = _surveys(files, corrections), {c.name: c for c in earlier.columns}
    for pattern in Corrections([each for each in given if each not in before]).patterns:
        if not any(_matches(name, pattern) for name in (*surveys, *kept)):
            raise ShoalError(f"{path} has no column {pattern}; {_suggest(pattern, surveys)}")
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
    return replace(schema, columns=tuple(columns[name] for name in sorted(columns, key=_natural)))


def _natural(name: str) -> list[tuple[int, str]]:
    """Puts c2 before c10. Sorted, the model does not depend on the order of a file's columns."""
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


def describe(schema: Schema) -> list[str]:
    def reading(column: Column) -> str:
        return f"{_reading(column)} ({column.note})" if column.note else _reading(column)

    rows = [("label", ", ".join(schema.label_columns))]
    rows += [("weight", schema.weight)] if schema.weight else []
    rows += [("the order of the rows", ", ".join(schema.order))] if schema.order else []
    for kind, columns in groupby(sorted(schema.columns, key=reading), key=reading):
        rows.append((kind, ", ".join(column.name for column in columns)))
    return [f"  {kind}: {names}" for kind, names in rows]
