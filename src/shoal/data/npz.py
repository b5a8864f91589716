"""Memory-maps the arrays of NumPy's .npy and .npz files, and columns of arrays."""

import math
import shutil
import struct
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.data.cache import cached, stamps
from shoal.data.parquet import parquet_batches

# What reading a damaged file, or one of another kind, can raise.
UNREADABLE = (
    *(ValueError, EOFError, SyntaxError, TokenError, struct.error),
    *(zipfile.BadZipFile, zlib.error, NotImplementedError, RuntimeError),
)


def map_array(path: Path, offset: int = 0) -> NDArray[Any]:
    """Return the array of numbers whose .npy header is at `offset`."""
    with path.open("rb") as file:
        file.seek(offset)
        old = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, by_column, dtype = read(file)
        if dtype.kind not in "biufc":
            raise ValueError(f"it holds values of type {dtype}")
        if not math.prod(shape):
            return np.empty(shape, dtype)
        return np.memmap(path, dtype, "r", file.tell(), shape, "F" if by_column else "C")


def map_column(path: Path, name: str) -> NDArray[Any]:
    """Return a Parquet column whose rows are arrays of one shape, from a copy in the cache."""
    from pyarrow import parquet

    def choose(names: list[str]) -> list[str]:
        if name not in names:
            raise ValueError(f"it has no column {name}, only {', '.join(names)}")
        return [name]

    def unpack(folder: Path) -> None:
        out = None
        for done, batch in parquet_batches(path, choose):
            rows = np.array(batch.column(0).to_pylist())
            if rows.dtype.kind not in "biuf":
                raise ValueError(f"its column {name} has values that are not numbers")
            if out is None:
                shape = parquet.read_metadata(path).num_rows, *rows.shape[1:]
                out = np.lib.format.open_memmap(folder / "array.npy", "w+", float, shape)
            if rows.shape[1:] != out.shape[1:]:
                raise ValueError(f"its rows of {name} differ in shape")
            out[done : done + len(rows)] = rows
        if out is None:
            raise ValueError("it has no rows")
        out.flush()

    return map_array(cached("array", [stamps([path]), name], unpack) / "array.npy")


def map_member(path: Path, name: str) -> NDArray[Any]:
    """Return an array inside an .npz: mapped where it lies, or from the cache if it is
    compressed.
    """
    with zipfile.ZipFile(path) as archive:
        names = [member.removesuffix(".npy") for member in archive.namelist()]
        if f"{name}.npy" not in archive.namelist():
            raise ValueError(f"it has no array {name}, only {', '.join(names) or 'an empty index'}")
        member = archive.getinfo(f"{name}.npy")
        if member.header_offset < 0:
            raise ValueError("its start is missing")
        if member.compress_type == zipfile.ZIP_STORED:
            with path.open("rb") as file:
                # The local header ends in the lengths of the two fields that follow it.
                file.seek(member.header_offset + 26)
                skipped = sum(struct.unpack("<HH", file.read(4)))
                return map_array(path, file.tell() + skipped)

        def unpack(folder: Path) -> None:
            with archive.open(member) as source, (folder / "array.npy").open("wb") as out:
                shutil.copyfileobj(source, out)

        return map_array(cached("array", [stamps([path]), name], unpack) / "array.npy")
