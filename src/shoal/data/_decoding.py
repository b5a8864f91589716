"""Reads users' files as text, and says which encoding one seems to be in if it cannot."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from shoal.data._files import open_bytes
from shoal.errors import ShoalError

_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_SAMPLE = 4096

codecs.register_error("shoal-mark", lambda error: ("\ud800", getattr(error, "end", 0)))


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, or what a byte-order mark says, with every line ending read as "\\n".

    Bytes that do not decode come through as lone surrogates, for `require_text` to report.
    """
    with open_bytes(path) as stream:
        start = stream.peek(4)
        encoding = next((name for marks, name in _MARKS if start.startswith(marks)), "utf-8-sig")
        errors = "surrogateescape" if encoding == "utf-8-sig" else "shoal-mark"
        yield io.TextIOWrapper(stream, encoding, errors)


def utf8_blocks(path: Path, size: int) -> Iterator[bytes]:
    """The text of `open_text` as UTF-8, for `checked`. A UTF-8 file is not decoded on the way."""
    with open_bytes(path) as stream:
        start = stream.peek(4)
        if not any(start.startswith(marks) for marks, _ in _MARKS):
            stream.read(len(codecs.BOM_UTF8) * start.startswith(codecs.BOM_UTF8))
            while data := stream.read(size):
                if data.endswith(b"\r") and stream.peek(1).startswith(b"\n"):
                    data += stream.read(1)
                yield data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data
            return
    with open_text(path) as file:
        line = 1
        while text := file.read(size):
            require_text(text, path, line)
            line += text.count("\n")
            yield text.encode()


def checked(data: bytes, path: Path, first_line: int) -> bytes:
    """As `require_text`, for whole lines of bytes."""
    if not data.isascii() or b"\0" in data:
        require_text(data.decode(errors="surrogateescape"), path, first_line)
    return data


def read_text(path: Path, limit: int) -> str:
    """The whole of a file that may have up to `limit` characters."""
    with open_text(path) as file:
        text = file.read(limit + 1)
    require_text(text, path, 1)
    if len(text) > limit:
        raise ShoalError(f"{path} is over {limit:,} characters long; check that it is the one.")
    return text


def require_text(text: str, path: Path, first_line: int) -> None:
    """Refuse binary data or another encoding, naming the line."""
    try:
        if b"\0" not in text.encode():
            return
    except UnicodeEncodeError:
        pass
    match = _NOT_TEXT.search(text)
    assert match is not None
    start = text.rfind("\n", 0, match.start()) + 1
    line = first_line + text.count("\n", 0, start)
    where = f"{path}, line {line}"
    if match[0] == "\ud800":
        raise ShoalError(f"{where} is not valid UTF-16 or UTF-32; save the file again as UTF-8.")
    sample = text[max(start, match.start() - _SAMPLE) : match.start() + _SAMPLE]
    if encoding := _likely_encoding(sample.encode(errors="surrogateescape")):
        raise ShoalError(
            f"{where}: this is not UTF-8 text, and looks like {encoding}; convert the file with "
            f"iconv -f {encoding} -t UTF-8."
        )
    raise ShoalError(f"{where}: this is not UTF-8 text; remove its binary data, or name another.")


def _likely_encoding(data: bytes) -> str | None:
    """Only for the message: a wrong guess would silently turn text into other text."""
    if b"\0" in data:
        even, odd = data[::2].count(0), data[1::2].count(0)
        lopsided = max(even, odd) > max(1, 4 * min(even, odd))
        return ("UTF-16BE" if even > odd else "UTF-16LE") if lopsided else None
    high = [len(run) for run in re.findall(rb"[\x80-\xff]+", data)]
    # Chinese comes in runs of high bytes, where accented letters mostly stand alone.
    for encoding in ["GB18030"] * (sum(high) >= 1.8 * len(high)) + ["WINDOWS-1252"]:
        try:
            codecs.getincrementaldecoder(encoding)().decode(data)
        except UnicodeDecodeError:
            continue
        return encoding
    return None
