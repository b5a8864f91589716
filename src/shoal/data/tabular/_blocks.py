"""What every reader of tabular files gives: blocks of rows, as Arrow columns of any type."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from shoal.data._decoding import checked, utf8_blocks
from shoal.errors import ShoalError

_BLOCK_BYTES = 1 << 22
LONGEST_RECORD = 1 << 26


@dataclass(frozen=True)
class Block:
    rows: int
    columns: dict[str, pa.Array]
    """By `column_name`."""
    where: Callable[[int], str]
    """Such as "a.csv, line 7", for a row of this block."""
    sparse: bool = False
    """Whether a column that is absent just has no values here."""
    decimal_comma: bool = False
    passed_over: int = 0
    """Lines here that are blank, or above the header."""


def column_name(name: object) -> str:
    """The form in which names are compared: "User ID " is user_id."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def column_names(names: Iterable[object], where: str) -> list[str]:
    """As `column_name`; a column without a name is called unnamed:_N, as pandas has it."""
    found = [column_name(name) or f"unnamed:_{place}" for place, name in enumerate(names)]
    if len(set(found)) < len(found):
        twice = next(name for place, name in enumerate(found) if name in found[:place])
        raise ShoalError(f"{where} has two columns called {twice}; rename one.")
    return found


def lacking(where: str, name: str, present: Iterable[str], cure: str | None = None) -> ShoalError:
    names = list(present)
    shown = ", ".join(names[:12]) + ", ..." * (len(names) > 12)
    cure = cure or "add it or a header line, or if the label has another name, give --label."
    return ShoalError(f"{where} has no column {name} (it has {shown}); {cure}")


def whole_records(
    path: Path, last_end: Callable[[bytes], int] = lambda data: data.rfind(b"\n") + 1, skip: int = 0
) -> Iterator[tuple[int, bytes]]:
    """A text file after `skip` lines, as UTF-8 runs of whole records, each with its first line."""
    line, rest = skip + 1, b""
    for data in utf8_blocks(path, _BLOCK_BYTES):
        while skip and data:
            _, ended, data = data.partition(b"\n")
            skip -= len(ended)
        rest += data
        if end := last_end(rest):
            records, rest = rest[:end], rest[end:]
            yield line, checked(records, path, line)
            line += count_lines(records)
        if len(rest) > LONGEST_RECORD:
            raise ShoalError(
                f"{path}, line {line} is over {LONGEST_RECORD:,} bytes long; look for a quote "
                "that is never closed, or for missing line breaks."
            )
    if checked(rest, path, line).strip():
        if last_end(rest + b"\n") <= len(rest):
            raise ShoalError(f"{path}, line {line} opens a quote that is never closed; close it.")
        yield line, rest + b"\n"


def count_lines(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == 10))  # Faster than bytes.count.
