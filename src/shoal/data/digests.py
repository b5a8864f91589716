"""Checksums of whole data sets and models, by which a run notices any change to them."""

import hashlib
import json
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.data.cache import cached, stamps
from shoal.errors import ShoalError

_CHUNK_BYTES = 1 << 24


def checksum(arrays: Iterable[NDArray[Any]], running: int = 0) -> int:
    """Return the CRC-32 of the arrays' bytes, read a bounded part at a time."""
    for array in arrays:
        step = max(1, _CHUNK_BYTES // max(1, array[:1].nbytes))
        for start in range(0, len(array), step):
            part = np.ascontiguousarray(array[start : start + step])
            running = zlib.crc32(part.reshape(-1).view(np.uint8).data, running)
    return running


def checksum_in(files: Sequence[Path], arrays: Sequence[NDArray[Any]]) -> str:
    """Checksum arrays that are mapped from `files`.

    Large ones are read once, until a file changes.
    """

    def text() -> str:
        return f"{checksum(arrays):08x}"

    def keep(folder: Path) -> None:
        (folder / "crc32").write_text(text())

    if sum(array.nbytes for array in arrays) <= _CHUNK_BYTES:
        return text()
    return (cached("checksum", stamps(files), keep) / "crc32").read_text()


def json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _remembered(path: Path, digest: Callable[[], str]) -> str:
    """Ask `digest` only once for a large file, under any of its names, until it changes."""
    if (stat := path.stat()).st_size <= _CHUNK_BYTES:
        return digest()

    def keep(folder: Path) -> None:
        (folder / "sha256").write_text(digest())

    stamp = stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    try:
        return (cached("digest", stamp, keep) / "sha256").read_text()
    except ShoalError:  # A cache that cannot be written costs only time.
        return digest()


def known_digest(path: Path) -> str:
    """Return `file_digest`, from the cache if the file has not changed since it was read."""
    return _remembered(path, lambda: file_digest(path))


def link_files(paths: Iterable[Path], folder: Path) -> bool:
    """Hard-link all the files into `folder`, or none of them. Return whether it could be done."""
    links = {folder / path.name: (path.resolve(), known_digest(path)) for path in paths}
    try:
        for link, (path, digest) in links.items():
            os.link(path, link)
            _remembered(link, partial(str, digest))  # A new link changes the file's stamp.
    except OSError:  # Another file system, one that has no links, or another user's file.
        for link in links:
            link.unlink(missing_ok=True)
        return False
    return True
