"""Memory-maps the arrays of NumPy's .npy and .npz files."""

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
