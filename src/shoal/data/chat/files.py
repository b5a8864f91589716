"""Tells files of chats from files of text, and reads their records."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal.data.chat.messages import field_name, tidied, without_nulls
from shoal.data.chat.shapes import FIELDS, Chat, chat_of, is_chat, is_pair
from shoal.data.files import files_under, plain_suffix
from shoal.data.text import find_stores, has_records, pieces_of, record_text, records, text_files
from shoal.errors import ShoalError, _suggest

_TABLES = (".csv", ".tsv")
_AFTER_SEPARATOR = re.compile(r"\A (?! )")  # More spaces are the text's own indentation.


@dataclass(frozen=True)
class Reading:
    """The options that say how to read a record."""

    text_field: str
    prefers_text: bool
    """Whether a record with that field is text, whatever else it has; and a table always is."""
    fields: tuple[str, str] | None
    encoding: str | None


class ChatFiles:
    def __init__(self, files: list[Path], reading: Reading, first: dict[str, Any]) -> None:
        self.files, self.reading = files, reading
        self.pairs = reading.fields is None and is_pair(first)
        sides = first.get("prompt", ""), first.get("chosen"), first.get("rejected")
        texts = (isinstance(side, str) for side in sides)
        self.pairs_of_text = self.pairs and all(texts)
        self.empty = 0
        """How many records were blank in the latest reading."""

    def __iter__(self) -> Iterator[Chat]:
        self.empty = 0
        for file in self.files:
            for given, where in _records(file, self.reading):
                if not (record := _filled(given)):
                    self.empty += 1
                    continue
                chat = chat_of(record, _named(self.reading), where)
                if bool(chat.answers) != self.pairs:
                    kinds = ["a chat", "a preference pair"]
                    raise ShoalError(
                        f"{where} is {kinds[not self.pairs]}, and the first record "
                        f"{kinds[self.pairs]}; train on one kind at a time."
                    )
                yield chat

    def texts(self) -> Iterator[str]:
        for chat in self:
            for messages in (chat.messages, *chat.answers):
                for message in messages:
                    yield from (piece.text for piece in pieces_of([message["content"]]))


def _named(reading: Reading) -> tuple[str, str] | None:
    return reading.fields and (field_name(reading.fields[0]), field_name(reading.fields[1]))


def _filled(record: dict[str, Any]) -> dict[str, Any]:
    record = tidied(record)
    is_filled = any(not isinstance(value, str) or value.strip() for value in record.values())
    return record if is_filled else {}


def _records(file: Path, reading: Reading) -> Iterator[tuple[dict[str, Any], str]]:
    if has_records(file):
        # Parquet gives each object every field, with null in those that it lacks.
        is_padded = plain_suffix(file) == ".parquet"
        for record, where in records(file, [""], reading.encoding):
            yield without_nulls(record) if is_padded else record, where
        return
    from shoal.data.tabular import open_tabular  # It imports Arrow.

    wanted = _named(reading) or (*FIELDS[::-1], field_name(reading.text_field))
    cure = (
        "name the columns of a question and its answer with --prompt-field and --completion-field."
    )
    for block in open_tabular(file, "csv", wanted, encoding=reading.encoding, cure=cure).blocks():
        columns = {
            name: [_AFTER_SEPARATOR.sub("", cell or "") for cell in cells.to_pylist()]
            for name, cells in block.columns.items()
        }
        for row, cells in enumerate(zip(*columns.values(), strict=True)):
            yield dict(zip(columns, cells, strict=True)), _Place(block.where, row)  # type: ignore[misc]


@dataclass(frozen=True)
class _Place:
    """Finding a row's line is slow, so that waits until a message shows it."""

    where: Any
    row: int

    def __str__(self) -> str:
        return self.where(self.row)


def _first_chat(file: Path, reading: Reading) -> dict[str, Any] | None:
    """Return the file's first record, unless the file is text."""
    is_table = plain_suffix(file) in _TABLES and (reading.fields or not reading.prefers_text)
    if not (has_records(file) or is_table):
        return None
    with closing(_records(file, reading)) as found:  # type: ignore[type-var]
        given, where = next(((r, where) for r, where in found if _filled(r)), ({}, file))
    record = tidied(given)
    for option, name in zip(
        ("--prompt-field", "--completion-field"), _named(reading) or (), strict=False
    ):
        if name not in record:
            cure = _suggest(
                f"{option} {name}", [f"{option} {other}" for other in record or ["NAME"]]
            )
            raise ShoalError(f'{where} has no field "{name}"; {cure}')
    is_text = reading.text_field in given
    if reading.fields or (is_chat(record) and not (is_text and reading.prefers_text)):
        return record
    if sum(isinstance(value, str) for value in record.values()) > 1:
        try:
            record_text(given, reading.text_field, str(where))
        except ShoalError as error:
            if not is_text:
                raise ShoalError(
                    f"{error} For chats, name two fields with --prompt-field and "
                    "--completion-field."
                ) from None
    return None


def chat_files(paths: Sequence[str], reading: Reading) -> ChatFiles | None:
    """Open the paths as chats, or return None if they hold text or tokens."""
    named = [Path(path) for path in paths]
    stores = [path for path in named if find_stores(path)]
    files: list[Path] = []
    for path in (path for path in named if path not in stores):
        inside = files_under(path) if path.is_dir() and reading.fields else []
        files += [file for file in inside if plain_suffix(file) in _TABLES] or text_files([path])
    firsts = {file: _first_chat(file, reading) for file in files}
    chats = [file for file in files if firsts[file]]
    # A folder of chats may have notes beside them, and files that are empty.
    texts = [
        f for f in files if not firsts[f] and (f in named or has_records(f)) and f.stat().st_size
    ]
    if chats and (stores or texts):
        raise ShoalError(
            f"{chats[0]} holds chats, and {[*stores, *texts][0]} does not; train on one kind "
            "at a time."
        )
    if reading.fields and not chats:
        raise ShoalError(
            "--prompt-field is for records; give --data as JSON, Parquet or CSV files."
        )
    return ChatFiles(chats, reading, firsts[chats[0]] or {}) if chats else None
