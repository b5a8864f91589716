"""Reads documents from text and JSON Lines files, in pieces of bounded size."""

import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shoal.data._files import existing_files, files_under, open_text, plain_suffix, require_text
from shoal.errors import ShoalError, _suggest

log = logging.getLogger("shoal")

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_FOLDER_SUFFIXES = (".txt", ".text", ".md", ".rst", *_JSON_SUFFIXES)
_PIECE_CHARS = 1 << 14
_LONGEST_PIECE = 1 << 18
_LONGEST_LINE = 1 << 28
# Tokenizers split before a lone space, and after a lone line break before a letter, so pieces
# that are cut there give the tokens of the whole document.
_SAFE_CUT = re.compile(r"(?<=\S)(?= \S)|(?<=\S\n)(?=\w)")


class Piece(NamedTuple):
    text: str
    ends_document: bool


def text_files(paths: Iterable[Path]) -> list[Path]:
    """The named files, and the text and JSON Lines files in the named folders."""
    files = []
    for path in paths:
        if path.is_dir():
            inside = files_under(path)
            readable = [file for file in inside if plain_suffix(file) in _FOLDER_SUFFIXES]
            if not readable:
                raise ShoalError(
                    f"{path} has no files that end in {', '.join(_FOLDER_SUFFIXES)}; name the "
                    "files themselves, or another folder."
                )
            if others := sorted(set(inside) - set(readable)):
                log.info(f"{path}: left out {len(others):,} non-text file(s), such as {others[0]}")
            files += readable
        else:
            files.append(path)
    return existing_files(files)


def is_json(path: Path) -> bool:
    return plain_suffix(path) in _JSON_SUFFIXES


class TextReader:
    """A text file is one document, and so is each line of a JSON Lines file."""

    def __init__(self, paths: Sequence[Path], field: str = "text") -> None:
        self.paths, self.files, self.field = paths, text_files(paths), field
        self.empty_documents = 0
        """How many were passed over in the latest reading."""

    def __iter__(self) -> Iterator[Piece]:
        self.empty_documents = 0
        with_text = set()
        for file in self.files:
            for blocks in (
                _json_documents(file, self.field) if is_json(file) else [text_blocks(file)]
            ):
                empty = True
                for piece in pieces_of(blocks):
                    empty = False
                    yield piece
                self.empty_documents += empty
                if not empty:
                    with_text.add(file)
            if file in self.paths and file not in with_text:
                raise ShoalError(f"{file} is empty; give a file that has text in it.")
        if not with_text:
            raise ShoalError(f"the files in {self.paths[0]} are all empty; give some with text.")


def text_blocks(path: Path) -> Iterator[str]:
    line = 1
    with open_text(path) as file:
        while block := file.read(_LONGEST_PIECE):
            require_text(block, path, line)
            line += block.count("\n")
            yield block


def _json_documents(path: Path, field: str) -> Iterator[list[str]]:
    return ([record_text(record, field, where)] for record, where in json_records(path))


def json_records(path: Path) -> Iterator[tuple[dict[str, Any], str]]:
    """Each line's object, and where it is."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
            if not line.isspace():
                require_text(line, path, number)
                yield _json_record(line, where := f"{path}, line {number}"), where


def _json_record(line: str, where: str) -> dict[str, Any]:
    example = 'write one object on each line, like {"text": "..."}.'
    if len(line) == _LONGEST_LINE:
        raise ShoalError(f"{where} is over {_LONGEST_LINE:,} characters long; {example}")
    try:
        record = json.loads(line, strict=False)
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


def pieces_of(blocks: Iterable[str]) -> Iterator[Piece]:
    """One document in pieces; none at all if it is blank."""
    rest, started = "", False
    for block in blocks:
        rest, start = rest + block, 0
        while len(rest) - start > _PIECE_CHARS:
            match = _SAFE_CUT.search(rest, start + _PIECE_CHARS, start + _LONGEST_PIECE)
            cut = match.start() if match else start + _LONGEST_PIECE
            if cut >= len(rest):
                break
            yield Piece(rest[start:cut], False)
            start, started = cut, True
        rest = rest[start:]
    if started or rest.strip():
        yield Piece(rest, True)
