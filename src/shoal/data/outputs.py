"""The format and the packing that the name of a file to write asks for."""

import bz2
import gzip
import lzma
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from shoal.data.files import plain_suffix
from shoal.errors import ShoalError, _one_of

_TEXTS = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")
# Any other ending, such as that of scores.out or scores.monday, promises nothing.
_OTHERS = (
    *(".parquet", ".pq", ".npz", ".npy", ".xlsx", ".xls", ".ods", ".arrow", ".feather", ".orc"),
    *(".avro", ".h5", ".hdf5", ".nc", ".mat", ".pkl", ".pickle", ".pt", ".pth", ".safetensors"),
    *(".db", ".sqlite", ".html", ".xml", ".toml", ".yaml", ".png", ".pdf"),
    *(".zip", ".tar", ".tgz", ".7z", ".lz4", ".br"),
)


def _zstd(file: BinaryIO) -> Any:
    import pyarrow as pa

    return pa.CompressedOutputStream(file, "zstd")


_PACKERS: dict[str, Any] = {
    ".gz": lambda file: gzip.GzipFile("", "wb", 6, file),
    ".bz2": partial(bz2.open, mode="wb"),
    ".xz": partial(lzma.open, mode="wb"),
    ".zst": _zstd,
    ".zstd": _zstd,
}


def output_format(path: Path, offered: Sequence[str]) -> str:
    """Return the suffix among `offered` that the name asks for; the first, if it asks for none."""
    suffix = plain_suffix(path)
    chosen = suffix if suffix in (*_TEXTS, *_OTHERS) else offered[0]
    if chosen not in offered or (path.suffix.lower() in _PACKERS and chosen not in _TEXTS):
        raise ShoalError(
            f"--out {path} names a format that this run does not write; end it in "
            f"{_one_of(offered)}."
        )
    return chosen


def packed(file: BinaryIO, name: Path) -> AbstractContextManager[Any]:
    """Return the file, behind the compressor that its name asks for."""
    return _PACKERS.get(name.suffix.lower(), nullcontext)(file)
