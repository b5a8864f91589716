"""Reads what labelling tools and the Hugging Face hub keep in their own ways."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from shoal.data import plain_suffix
from shoal.data.tabular import Row, column_name
from shoal.errors import ShoalError

_INFO = "dataset_info.json"


def flattened(row: Row, label: str, tags: bool) -> Row:
    """Give a row of Label Studio its text and its `label` as plain cells. Others stay as they are.

    With `tags` the label is the list of spans, and otherwise that of the classes.
    """
    match row.cells:
        case {"data": dict(data), "annotations": list(annotations)}:
            cells = {**row.cells, **{column_name(name): value for name, value in data.items()}}
        case {"annotation_id": done} if tags and done:  # A text without entities has no field.
            return row._replace(cells={label: [], **row.cells})
        case _:
            return row
    kept = (
        each for each in annotations if isinstance(each, dict) and not each.get("was_cancelled")
    )
    answers = [_answer(annotation, tags) for annotation in kept]
    if any(answer != answers[0] for answer in answers):
        raise ShoalError(f"{row.where()} has annotations that disagree; keep one of them.")
    cells.pop(label, None)
    return row._replace(cells=cells | {label: answers[0]} if answers else cells)


def _answer(annotation: dict[str, Any], tags: bool) -> list[Any]:
    found: list[Any] = []
    for result in annotation.get("result") or ():
        match result:
            case {"value": {"labels": _} as span} if tags:
                found.append(span)
            case {"value": {"choices": list(choices)}} if not tags:
                found += choices
    return sorted(found, key=lambda each: json.dumps(each, sort_keys=True, default=str))


def tag_names(path: Path) -> dict[str, list[str]]:
    """Return the names of each column's numbered tags, where the `datasets` library notes them."""
    features: dict[str, Any] = {}
    with suppress(OSError, ValueError, KeyError, TypeError):
        features |= json.loads(path.with_name(_INFO).read_bytes())["features"]
    with suppress(pa.ArrowException, OSError, ValueError, KeyError, TypeError):
        if plain_suffix(path) == ".parquet":
            features |= json.loads(parquet.read_schema(path).metadata[b"huggingface"])["info"][
                "features"
            ]
    found = {}
    for name, feature in features.items():
        match feature:
            case {"feature": {"names": list(names)}} | [{"names": list(names)}]:
                found[column_name(name)] = names
    return found
