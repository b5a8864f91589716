"""Reads users' files as text."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from shoal.data.files import open_bytes
from shoal.errors import ShoalError

_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8-sig"),
)

codecs.register_error("shoal-nul", lambda error: ("\0", getattr(error, "end", 0)))


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Open a text file, with "\\n" at every line's end.

    Its encoding is what a byte-order mark says, or else `encoding` or UTF-8.

    Bytes that do not decode come through as NUL, so that `require_text` can name their line.
    """
    with open_bytes(path) as stream:
        marked = (name for marks, name in _MARKS if stream.peek(4).startswith(marks))
        try:
            "".encode(encoding := encoding or "utf-8")
        except (LookupError, ValueError):
            raise ShoalError(
                f"--encoding {encoding} is unknown; use a name such as cp1252, gbk or utf-16-le."
            ) from None
        try:
            yield io.TextIOWrapper(stream, next(marked, encoding), "shoal-nul")
        except UnicodeError:  # Such as from utf-16, which needs a mark.
            raise _not_text(path, 1) from None


def _not_text(path: Path, line: int) -> ShoalError:
    return ShoalError(
        f"{path}, line {line} has bytes that do not decode as text; save the file as UTF-8, or for "
        "data give its --encoding, such as cp1252, gbk or utf-16-le."
    )


def require_text(text: str | bytes, path: Path, first_line: int) -> None:
    """Refuse binary data or another encoding, in what `open_text` gave or in its UTF-8."""
    if isinstance(text, bytes):
        text = text.decode() if b"\0" in text else ""
    if (place := text.find("\0")) >= 0:
        raise _not_text(path, first_line + text.count("\n", 0, place))


def read_text(path: Path, limit: int, encoding: str | None = None) -> str:
    """Return the whole of a file that may have up to `limit` characters."""
    with open_text(path, encoding) as file:
        text = file.read(limit + 1)
    require_text(text, path, 1)
    if len(text) > limit:
        raise ShoalError(f"{path} is over {limit:,} characters long; check that it is the one.")
    return text
