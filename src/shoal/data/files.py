"""Finds users' files, and opens them whether they are compressed or not."""

import bz2
import gzip
import io
import logging
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from shoal.data.datasets import beside_the_data, is_dataset, parquet_copy
from shoal.errors import ShoalError

log = logging.getLogger("shoal")


def _open_zstd(stream: Any) -> Any:
    import pyarrow as pa  # Only here: it would add 50 MB to the reading of any text file.

    return io.BufferedReader(pa.CompressedInputStream(stream, "zstd"), 1 << 16)


class _Packing(NamedTuple):
    name: str
    start: bytes
    open: Callable[[Any], Any]


_PACKINGS = (
    _Packing("gzip", rb"\x1f\x8b", gzip.open),
    _Packing("zstd", rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _open_zstd),
    _Packing("bzip2", rb"BZh[1-9](1AY&SY|\x17rE8P)", bz2.open),
    _Packing("xz", rb"\xfd7zXZ\x00", lzma.open),
)


def _identity(path: Path) -> tuple[int, int]:
    return (status := path.stat()).st_dev, status.st_ino


def files_under(folder: Path) -> list[Path]:
    """Return every file in the folder and below it that is not hidden, in an order that is
    portable. A data set that `save_to_disk` wrote counts as one file.
    """
    found, entered, waiting = [], set(), [folder]
    while waiting:
        if not (path := waiting.pop()).is_dir() or is_dataset(path):
            found.append(path)
        elif _identity(path) not in entered:  # Links may lead to a folder again, or in a circle.
            entered.add(_identity(path))
            try:
                names = sorted(os.listdir(path), reverse=True)
            except OSError as error:
                raise ShoalError(f"{path} cannot be read: {error.strerror}.") from None
            spare = beside_the_data(names)
            waiting += [path / n for n in names if not n.startswith(".") and n not in spare]
    return found


def existing_files(files: list[Path]) -> list[Path]:
    """Return the files to read, with its Parquet copy in place of what `datasets` holds.

    Links to an earlier file are left out. A path that is given twice stays twice.
    """
    first_names, kept = dict[tuple[int, int], Path](), []
    for given in files:
        file = parquet_copy(given) if is_dataset(given) else given
        if not file.exists():
            raise ShoalError(f"{file} does not exist; check the path.")
        if not file.is_file():
            raise ShoalError(f"{file} is a pipe or a device; save its text to a file first.")
        if first_names.setdefault(_identity(given if given.exists() else file), given) == given:
            kept.append(file)
    if again := len(files) - len(kept):
        log.info(f"Passed over {again:,} link(s) to files that are read under another name")
    return kept


def files_in(paths: Sequence[str]) -> list[Path]:
    """Return the files that are named, and those in the folders that are."""
    found = []
    for path in map(Path, paths):
        if not (inside := files_under(path) if path.is_dir() else [path]):
            raise ShoalError(f"{path} is an empty folder; check the path.")
        found += inside
    return existing_files(found)


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Return a buffered stream of the file's contents, unpacked if it is compressed."""
    packing = None
    try:
        with ExitStack() as stack:
            stream: Any = stack.enter_context(path.open("rb"))
            start = stream.peek(10)
            packing = next((kind for kind in _PACKINGS if re.match(kind.start, start)), None)
            yield stream if packing is None else stack.enter_context(packing.open(stream))
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if packing is None or getattr(error, "errno", None):
            reason = getattr(error, "strerror", error)
            raise ShoalError(f"{path} cannot be read: {reason}; check the path.") from None
        if "too much memory" in str(error):
            raise ShoalError(
                f"{path} was packed with a window over 128 MiB; unpack it with zstd -d --long=31."
            ) from None
        raise ShoalError(
            f"{path} is a damaged or cut-off {packing.name} file; copy it again."
        ) from None


def plain_suffix(path: Path) -> str:
    """Return the suffix that says what a file holds: ".txt" for both a.TXT and a.txt.gz."""
    return Path(re.sub(r"\.(gz|zstd?|bz2|xz)$", "", path.name.lower())).suffix
