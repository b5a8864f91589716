"""Reads records: the lines of JSON Lines, a JSON list's objects, or a Parquet file's rows."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from shoal.data.decoding import open_text, require_text
from shoal.data.files import plain_suffix
from shoal.data.parquet import parquet_batches
from shoal.errors import ShoalError, _suggest

RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
_LONGEST_LINE = 1 << 28
_DEEPEST = 100
NESTING_CURE = f"nests lists and objects over {_DEEPEST} deep; flatten it, or remove it."
_BETWEEN = re.compile(r"[\s,]*")


def has_records(path: Path) -> bool:
    return plain_suffix(path) in RECORD_SUFFIXES


def is_too_deep(value: Any) -> bool:
    """Return whether its nesting is past the limit that keeps any walk of it within the stack."""
    level = [value]
    for _ in range(_DEEPEST + 1):
        nested = (each for each in level if isinstance(each, dict | list))
        if not (inner := [each.values() if isinstance(each, dict) else each for each in nested]):
            return False
        level = [item for items in inner for item in items]
    return True


def records(
    path: Path, fields: Sequence[str], encoding: str | None
) -> Iterator[tuple[dict[str, Any], str]]:
    """Return each record, with at least those of `fields` that it has, and where it is.

    A blank line is a record whose first field is empty, so that it is counted.
    """
    if plain_suffix(path) == ".parquet":
        for done, batch in parquet_batches(
            path, lambda has: [f for f in has if f in fields] or has
        ):
            for number, row in enumerate(batch.to_pylist(), done + 1):
                yield row, f"{path}, row {number}"
        return
    started = False
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
            if not started and re.match(r"\s*\[\s*(\{|$)", line):
                yield from _listed(line + file.read(_LONGEST_LINE), path, number)
                return
            require_text(line, path, number)
            started = started or not line.isspace()
            where = f"{path}, line {number}"
            yield {fields[0]: None} if line.isspace() else _json_record(line, where), where


def _listed(text: str, path: Path, line: int) -> Iterator[tuple[dict[str, Any], str]]:
    """Return the objects of a file that is one list, whose `text` starts on `line`."""
    cure = "mend it, or write one object on each line."
    if len(text) >= _LONGEST_LINE:
        raise ShoalError(
            f"{path} is one list of over {_LONGEST_LINE:,} characters; write one object a line."
        )
    require_text(text, path, line)
    decoder, start, end = json.JSONDecoder(strict=False), 0, text.index("[") + 1
    while True:
        counted, start = start, _BETWEEN.match(text, end).end()  # type: ignore[union-attr]
        line += text.count("\n", counted, start)
        if text.startswith("]", start) and not text[start + 1 :].strip():
            return
        try:
            record, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise ShoalError(f"{path}, line {line} {NESTING_CURE}") from None
        except ValueError as error:
            line += text.count("\n", start, getattr(error, "pos", start))
            reason = getattr(error, "msg", "too large").removesuffix(" at")
            raise ShoalError(f"{path}, line {line} is not valid JSON ({reason}); {cure}") from None
        if not isinstance(record, dict):
            raise ShoalError(f"{path}, line {line} is not a JSON object; {cure}")
        if is_too_deep(record):
            raise ShoalError(f"{path}, line {line} {NESTING_CURE}")
        yield record, f"{path}, line {line}"


def _json_record(line: str, where: str) -> dict[str, Any]:
    example = 'write one object on each line, like {"text": "..."}.'
    if len(line) == _LONGEST_LINE:
        raise ShoalError(f"{where} is over {_LONGEST_LINE:,} characters long; {example}")
    try:
        # Files that were joined keep their byte-order marks.
        record = json.loads(line.removeprefix("\ufeff"), strict=False)
    except RecursionError:
        raise ShoalError(f"{where} {NESTING_CURE}") from None
    except ValueError as error:
        reason = getattr(error, "msg", "too large").removesuffix(" at")
        raise ShoalError(f"{where} is not valid JSON ({reason}); {example}") from None
    if not isinstance(record, dict):
        raise ShoalError(f"{where} is not a JSON object; {example}")
    if line.count("[") + line.count("{") > _DEEPEST and is_too_deep(record):
        raise ShoalError(f"{where} {NESTING_CURE}")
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
