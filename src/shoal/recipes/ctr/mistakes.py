"""Logs that would train without a hitch, and give a model that is of no use."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from shoal.errors import ShoalError
from shoal.ops.numba import Array
from shoal.recipes.ctr.data import Clicks

# A column gives a label away if it tells so many of each class, and there are enough to be sure.
_TOLD, _FEWEST_ROWS, _FEWEST_OF_A_CLASS = 0.99, 500, 20
# With more values than this, a column of ids is a strong feature and no copy of the label.
_MOST_TELLING_VALUES = 3
_FEWEST_IDS_OF_HISTORIES, _FEWEST_EMPTY = 50, 20
_ROWS_OF_A_CLASS = 2000
# What a request is about cannot be filled in afterwards.
_ASKED_FOR = re.compile(r"(user|item|ad|product)_?(id)?")


def require_both_classes(clicks: Clicks, path: Path, of_each_label: bool) -> None:
    totals = clicks.class_weights
    lacks = (totals == 0).any(1) & ((totals > 0).any(1) | ~totals.any())
    if lacks.any() and (of_each_label or (totals == 0).any(1).all()):
        labels = clicks.schema.comparisons or clicks.schema.label_columns
        name, (others, _) = "".join(labels[lacks.argmax()]), totals[lacks.argmax()]
        cure = "check --label" if others else "add the impressions that were not clicked"
        raise ShoalError(
            f"{path}: {name} is {int(not others)} in every row that counts, so there is nothing to "
            f"tell apart; {cure}."
        )


def require_no_totals(clicks: Clicks) -> None:
    if where := clicks.summary["row_of_totals"]:
        raise ShoalError(f"{where} is a row of totals, which would count as data; delete it.")


def require_columns(clicks: Clicks, path: Path, needed: Collection[str], lenient: bool) -> None:
    """Refuse files that lack a `needed` column; if `lenient`, only when all of them do."""
    absent, schema = clicks.summary["absent"], clicks.schema
    filled = clicks.filled_columns()
    for column in (c for c in schema.features if c.name in needed):
        rows = absent.get(column.name, 0)
        is_gone = rows == len(clicks) if lenient else rows > 0
        is_empty = column.is_complete and column.name not in filled and len(clicks) >= _FEWEST_EMPTY
        if (is_gone or is_empty) and not column.optional:
            others = ", ".join(clicks.summary["unknown"])
            raise ShoalError(
                f"{path}: {rows or len(clicks):,} rows lack {column.name}, which the model needs"
                f"{f' (the unknown columns are {others:.200})' * bool(others)}; restore it, or "
                f"drop it by training with --columns {column.name}=skip."
            )


def require_known_histories(clicks: Clicks, path: Path, kept: Collection[str]) -> None:
    """Refuse a history whose cells are each one id, which is not an item's."""
    for column in (c for c in clicks.schema.id_columns if c.shares and c.name not in kept):
        cells = clicks.cells(clicks.sample(), [column.name, str(column.shares)])
        (past, counts), (items, _) = cells[column.name], cells[str(column.shares)]
        is_single = len(past) >= _FEWEST_IDS_OF_HISTORIES and counts.max() == 1
        if is_single and np.isin(np.unique(past), items).mean() < 0.5:
            raise ShoalError(
                f"{path}: each cell of {column.name} reads as one id, which {column.shares} mostly "
                "does not have; put | between a history's ids."
            )


def _is_told_by_values(values: Array, labels: Array) -> bool:
    for own in (labels, ~labels):
        found, counts = np.unique(values[own], return_counts=True)
        order = counts.argsort()[::-1][:_MOST_TELLING_VALUES]
        needed = 1 + counts[order].cumsum().searchsorted(_TOLD * own.sum())
        if (
            needed <= len(order)
            and np.isin(values[~own], found[order[:needed]]).mean() <= 1 - _TOLD
        ):
            return True
    return False


def _is_told_by_size(values: Array, labels: Array) -> bool:
    ranges = [np.quantile(values[own], [1 - _TOLD, _TOLD]) for own in (labels, ~labels)]
    return bool(ranges[0][1] < ranges[1][0] or ranges[1][1] < ranges[0][0])


def _single_values(clicks: Clicks, rows: Array) -> Iterator[tuple[str, Array]]:
    """Yield each feature's value in these rows: floats if it has a size, and else its ids' sum."""
    schema = clicks.schema
    columns = [c for c in schema.id_columns if not _ASKED_FOR.fullmatch(c.name)]
    cells = clicks.cells(rows, [c.name for c in columns])
    for column, (ids, counts) in zip(columns, cells.values(), strict=True):
        sums = np.diff(np.append(0, ids.cumsum())[np.append(0, counts.cumsum())])
        is_amount = column.spelling == "whole" and counts.max() == 1
        yield column.name, np.where(counts, sums ^ column.key, np.nan) if is_amount else sums
    names = (c.name for c in schema.number_columns for _ in range(c.width))
    yield from zip(names, clicks.rows.numbers[rows].T, strict=True)


def require_no_leak(clicks: Clicks, path: Path, allowed: Collection[str]) -> None:
    if len(rows := clicks.sample()) < _FEWEST_ROWS:
        return
    classes = (rows[own == value] for own in clicks.labels(rows).T for value in (0, 1))
    rows = np.unique(np.concatenate([x[:: 1 + len(x) // _ROWS_OF_A_CLASS] for x in classes]))
    targets = clicks.labels(rows)
    for name, values in _single_values(clicks, rows):
        if name in allowed:
            continue
        if is_number := values.dtype.kind == "f":  # A missing one counts as the lowest.
            values = np.nan_to_num(values.astype(float), nan=-1e300)
        for label, own in zip(clicks.schema.label_columns, targets.T, strict=True):
            seen, labels = values[known := ~np.isnan(own)], own[known] == 1
            if min(labels.sum(), (~labels).sum()) < _FEWEST_OF_A_CLASS:
                continue
            if _is_told_by_values(seen, labels) or (is_number and _is_told_by_size(seen, labels)):
                raise ShoalError(
                    f"{path}: {name} alone gives {label} away, so it is likely filled in after the "
                    f"click; give --columns {name}=skip, or if requests really have it, "
                    f"--allow-leak {name}."
                )
