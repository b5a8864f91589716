"""What every reader of tabular files gives: blocks of rows, as Arrow columns of any type."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shoal.data.decoding import open_text, require_text
from shoal.data.parquet import batch_bytes
from shoal.errors import ShoalError

LONGEST_RECORD = 1 << 26


class TextFile(NamedTuple):
    path: Path
    encoding: str | None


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
    keys: frozenset[str] = frozenset()
    """The columns that come from the names of the file's folders."""
    joined: frozenset[str] = frozenset()
    """The columns that have been looked up elsewhere."""


def column_name(name: object) -> str:
    """Return the form in which names are compared: "User ID " is user_id."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def column_names(names: Iterable[object], where: str) -> list[str]:
    """Apply `column_name`. A column without a name is called unnamed:_N, as pandas has it."""
    found = [column_name(name) or f"unnamed:_{place}" for place, name in enumerate(names)]
    if len(set(found)) < len(found):
        twice = Counter(found).most_common(1)[0][0]
        raise ShoalError(f"{where} has two columns called {twice}; rename one.")
    return found


def lacking(where: str, name: str, present: Iterable[str], cure: str | None = None) -> ShoalError:
    names = list(present)
    shown = ", ".join(names[:12]) + ", ..." * (len(names) > 12)
    cure = cure or "add it or a header line, or if the label has another name, give --label."
    return ShoalError(f"{where} has no column {name} (it has {shown}); {cure}")


def whole_records(
    file: TextFile,
    last_end: Callable[[bytes], int] = lambda data: data.rfind(b"\n") + 1,
    skip: int = 0,
    columns: int = 1,
) -> Iterator[tuple[int, bytes]]:
    """Yield a text file after `skip` lines, as UTF-8 runs of records, with their first lines."""
    path, line, rest = file.path, skip + 1, b""
    with open_text(*file) as stream:
        for _ in range(skip):
            stream.readline(LONGEST_RECORD)
        while text := stream.read(batch_bytes(columns)):
            rest += text.encode()
            require_text(rest, path, line)
            if end := last_end(rest):
                records, rest = rest[:end], rest[end:]
                yield line, records
                line += count_lines(records)
            if len(rest) > LONGEST_RECORD:
                raise ShoalError(
                    f"{path}, line {line} is over {LONGEST_RECORD:,} bytes long; look for a quote "
                    "that is never closed, or for missing line breaks."
                )
    if rest.strip():
        if last_end(rest + b"\n") <= len(rest):
            raise ShoalError(f"{path}, line {line} opens a quote that is never closed; close it.")
        yield line, rest + b"\n"


def count_lines(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == 10))  # Faster than bytes.count.
