"""PaddleNLP's token stores: PREFIX_ids.npy with PREFIX_idx.npz, or one .npz with ids and lens."""

import shutil
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from shoal.data._cache import cached, stamps
from shoal.data._megatron import Tokens
from shoal.errors import ShoalError


def store_files(prefix: Path) -> tuple[Path, Path]:
    return Path(f"{prefix}_ids.npy"), Path(f"{prefix}_idx.npz")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ShoalError(
            f"{path} is not a PaddleNLP token store ({error}); it needs the integer arrays ids and "
            "lens."
        ) from None


def _map_array(path: Path, offset: int = 0) -> Tokens:
    """Memory-map the flat integer array whose .npy header is at `offset`."""
    with path.open("rb") as file:
        file.seek(offset)
        old = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, _, dtype = read(file)
        if len(shape) != 1 or dtype.kind not in "iu":
            raise ValueError(f"it holds {dtype} of shape {shape}")
        return np.memmap(path, dtype, "r", file.tell(), shape) if shape[0] else np.empty(0, dtype)


def _map_member(path: Path, name: str) -> Tokens:
    """An array inside an .npz: mapped where it lies, or from the cache if it is compressed."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        member = archive.getinfo(f"{name}.npy")
        if member.compress_type == zipfile.ZIP_STORED:
            with path.open("rb") as file:
                # The local header ends in the lengths of the two fields that follow it.
                file.seek(member.header_offset + 26)
                skipped = sum(struct.unpack("<HH", file.read(4)))
                return _map_array(path, file.tell() + skipped)

        def unpack(folder: Path) -> None:
            with archive.open(member) as source, (folder / "array.npy").open("wb") as out:
                shutil.copyfileobj(source, out)

        return _map_array(cached("array", [stamps([path]), name], unpack) / "array.npy")


def _checked(tokens: Tokens, index: Path) -> Tokens:
    if (total := int(_map_member(index, "lens").sum(dtype=np.int64))) != len(tokens):
        raise ShoalError(
            f"{index} describes {total:,} tokens, but there are {len(tokens):,}; copy the store "
            "again, or rebuild it."
        )
    return tokens


def read_store(prefix: Path) -> Tokens:
    data, index = store_files(prefix)
    with _reading(data):
        tokens = _map_array(data)
    return _checked(tokens, index)


def read_archive(path: Path) -> Tokens:
    return _checked(_map_member(path, "ids"), path)
