"""Reads records: the lines of a JSON Lines file, or the rows of a Parquet file."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from shoal.data._decoding import open_text, require_text
from shoal.data._files import plain_suffix
from shoal.data._parquet import parquet_batches
from shoal.errors import ShoalError, _suggest

RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
_LONGEST_LINE = 1 << 28


def has_records(path: Path) -> bool:
    return plain_suffix(path) in RECORD_SUFFIXES


def records(
    path: Path, fields: Sequence[str], encoding: str | None
) -> Iterator[tuple[dict[str, Any], str]]:
    """Each record, with at least those of `fields` that it has, and where it is.

    A blank line is a record whose first field is empty, so that it is counted.
    """
    if plain_suffix(path) == ".parquet":
        for done, batch in parquet_batches(
            path, lambda has: [f for f in has if f in fields] or has
        ):
            for number, row in enumerate(batch.to_pylist(), done + 1):
                yield row, f"{path}, row {number}"
        return
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
            require_text(line, path, number)
            where = f"{path}, line {number}"
            yield {fields[0]: None} if line.isspace() else _json_record(line, where), where


def _json_record(line: str, where: str) -> dict[str, Any]:
    example = 'write one object on each line, like {"text": "..."}.'
    if len(line) == _LONGEST_LINE:
        raise ShoalError(f"{where} is over {_LONGEST_LINE:,} characters long; {example}")
    try:
        # Files that were joined keep their byte-order marks.
        record = json.loads(line.removeprefix("\ufeff"), strict=False)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "too large").removesuffix(" at")
        raise ShoalError(f"{where} is not valid JSON ({reason}); {example}") from None
    if not isinstance(record, dict):
        raise ShoalError(f"{where} is not a JSON object; {example}")
    return record


def record_text(record: dict[str, Any], field: str, where: str) -> str:
    example = f'write it like {{"{field}": "..."}}.'
    if field not in record:
        strings = [f"--text-field {name}" for name, v in record.items() if isinstance(v, str)]
        cure = _suggest(f"--text-field {field}", strings) if strings else example
        raise ShoalError(f'{where} has no field "{field}"; {cure}')
    text = "" if record[field] is None else record[field]
    if not isinstance(text, str):
        raise ShoalError(f'{where}: "{field}" is not a string; {example}')
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ShoalError(f"{where} has half of a surrogate pair; mend its \\u escape.") from None
    return text
