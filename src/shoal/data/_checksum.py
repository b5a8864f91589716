"""Checksums of whole data sets, by which a resumed run notices any change to them."""

import hashlib
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.data._cache import cached, stamps

_CHUNK_BYTES = 1 << 24


def checksum(arrays: Iterable[NDArray[Any]], running: int = 0) -> int:
    """The CRC-32 of the arrays' bytes, read a bounded part at a time."""
    for array in arrays:
        step = max(1, _CHUNK_BYTES // max(1, array[:1].nbytes))
        for start in range(0, len(array), step):
            part = np.ascontiguousarray(array[start : start + step])
            running = zlib.crc32(part.reshape(-1).view(np.uint8).data, running)
    return running


def checksum_in(files: Sequence[Path], arrays: Sequence[NDArray[Any]]) -> str:
    """Of arrays that are mapped from `files`. Large ones are read once, until a file changes."""

    def text() -> str:
        return f"{checksum(arrays):08x}"

    def keep(folder: Path) -> None:
        (folder / "crc32").write_text(text())

    if sum(array.nbytes for array in arrays) <= _CHUNK_BYTES:
        return text()
    return (cached("checksum", stamps(files), keep) / "crc32").read_text()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
