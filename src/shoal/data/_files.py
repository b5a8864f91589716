"""Opens users' text files, whether compressed or not and whichever system saved them."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from shoal.errors import ShoalError

_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def files_under(folder: Path) -> list[Path]:
    """Every file in the folder and below it that is not hidden, in an order that is portable."""
    found = []
    for path in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if not path.name.startswith("."):
            found += files_under(path) if path.is_dir() else [path]
    return found


def existing_files(files: list[Path]) -> list[Path]:
    for file in files:
        if not file.exists():
            raise ShoalError(f"{file} does not exist; check the path.")
        if not file.is_file():
            raise ShoalError(f"{file} is a pipe or a device; save its text to a file first.")
    return files


def files_in(paths: Sequence[str]) -> list[Path]:
    """The files that are named, and those in the folders that are."""
    found = []
    for path in map(Path, paths):
        if not (inside := files_under(path) if path.is_dir() else [path]):
            raise ShoalError(f"{path} is an empty folder; check the path.")
        found += inside
    return existing_files(found)


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """A buffered stream of the file's contents, unpacked if it is gzipped."""
    try:
        with ExitStack() as stack:
            stream: Any = stack.enter_context(path.open("rb"))
            if stream.peek(2).startswith(b"\x1f\x8b"):
                stream = stack.enter_context(gzip.open(stream))
            yield stream
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise ShoalError(f"{path} is a damaged or cut-off gzip file; copy it again.") from None
    except OSError as error:
        raise ShoalError(f"{path} cannot be read: {error.strerror}; check the path.") from None


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, or what a byte-order mark says, with every line ending read as "\\n".

    Bytes that are not UTF-8 come through as lone surrogates, for `require_text` to report.
    """
    with open_bytes(path) as stream:
        start = stream.peek(4)
        encoding = next((name for marks, name in _MARKS if start.startswith(marks)), "utf-8-sig")
        errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
        try:
            yield io.TextIOWrapper(stream, encoding, errors)
        except UnicodeDecodeError:
            raise ShoalError(f"{path} is not valid {encoding}; save it again as UTF-8.") from None


def require_text(text: str, path: Path, first_line: int) -> None:
    """Refuse binary data or another encoding, naming the line."""
    try:
        if b"\0" not in text.encode():
            return
    except UnicodeEncodeError:
        pass
    match = _NOT_TEXT.search(text)
    assert match is not None
    line = first_line + text.count("\n", 0, match.start())
    raise ShoalError(
        f"{path}, line {line}: this is not UTF-8 text; convert the file, for example with "
        "iconv -f WINDOWS-1252 -t UTF-8."
    )


def plain_suffix(path: Path) -> str:
    """The suffix that says what a file holds: ".txt" for both a.TXT and a.txt.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix
