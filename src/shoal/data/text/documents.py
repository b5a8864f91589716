"""Reads documents from text, JSON Lines and Parquet files, in pieces of bounded size."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from shoal.data.datasets import is_dataset
from shoal.data.decoding import open_text, require_text
from shoal.data.files import existing_files, files_under, plain_suffix
from shoal.data.records import RECORD_SUFFIXES, has_records, record_text, records
from shoal.errors import ShoalError

log = logging.getLogger("shoal")

_FOLDER_SUFFIXES = (".txt", ".text", ".md", ".rst", *RECORD_SUFFIXES)
_PIECE_CHARS = 1 << 14
_LONGEST_PIECE = 1 << 18
# Tokenizers split before a lone space, and after a lone line break before a letter, so pieces
# that are cut there give the tokens of the whole document.
_SAFE_CUT = re.compile(r"(?<=\S)(?= \S)|(?<=\S\n)(?=\w)")


class Piece(NamedTuple):
    text: str
    ends_document: bool


def text_files(paths: Iterable[Path]) -> list[Path]:
    """Return the named files, and those with text or records in the named folders."""
    files = []
    for path in paths:
        if path.is_dir():
            inside = files_under(path)
            readable = [f for f in inside if plain_suffix(f) in _FOLDER_SUFFIXES or is_dataset(f)]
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


class TextReader:
    """A text file is one document, and so is each record."""

    def __init__(
        self, paths: Sequence[Path], field: str = "text", encoding: str | None = None
    ) -> None:
        self.paths, self.files = paths, text_files(paths)
        self.field, self.encoding = field, encoding
        self.empty_documents = 0
        """How many were passed over in the latest reading."""

    def __iter__(self) -> Iterator[Piece]:
        self.empty_documents = 0
        with_text = set()
        for file in self.files:
            for blocks in self._documents(file):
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

    def _documents(self, file: Path) -> Iterable[Iterable[str]]:
        if not has_records(file):
            return [text_blocks(file, self.encoding)]
        found = records(file, [self.field], self.encoding)
        return ([record_text(record, self.field, where)] for record, where in found)


def text_blocks(path: Path, encoding: str | None) -> Iterator[str]:
    line = 1
    with open_text(path, encoding) as file:
        while block := file.read(_LONGEST_PIECE):
            require_text(block, path, line)
            line += block.count("\n")
            yield block


def pieces_of(blocks: Iterable[str]) -> Iterator[Piece]:
    """Return one document in pieces; none at all if it is blank."""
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
