"""What every reader of tabular files gives: blocks of rows, as Arrow columns of any type."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shoal.data.decoding import open_text, require_text
from shoal.data.parquet import batch_bytes
from shoal.errors import ShoalError
from shoal.ops.numba import Array

LONGEST_RECORD = 1 << 26
_BETWEEN_WORDS = re.compile(r"[\s_-]+")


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
    sources: Array | None = None
    """If it was merged from several blocks, the number of each row's."""


def sources_of(sizes: Sequence[int]) -> Array:
    """Return `Block.sources` for blocks with these numbers of rows."""
    return np.arange(len(sizes)).repeat(sizes)


def where_among(wheres: Sequence[Callable[[int], str]], sources: Array, row: int) -> str:
    """Say where a row of a merged block is, given the `where` of each source."""
    return wheres[sources[row]](row - int(sources.searchsorted(sources[row])))


def merged_blocks(blocks: Sequence[Block]) -> Block:
    """Return the rows of blocks that have the same columns, of the same types, as one block."""
    first, sources = blocks[0], sources_of([block.rows for block in blocks])
    where = partial(where_among, [block.where for block in blocks], sources)
    columns = {name: pa.concat_arrays([b.columns[name] for b in blocks]) for name in first.columns}
    passed_over = sum(block.passed_over for block in blocks)
    return replace(
        first, rows=len(sources), columns=columns, where=where, passed_over=passed_over,
        sources=sources,
    )  # fmt: skip


def one_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def column_name(name: object) -> str:
    """Return the form in which names are compared: "User ID " is user_id."""
    text = str(name).strip().casefold()
    return text if text.isalnum() else _BETWEEN_WORDS.sub("_", text)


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
