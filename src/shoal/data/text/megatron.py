"""Megatron's .bin and .idx token store, which is also Shoal's own."""

import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from shoal.errors import ShoalError

Tokens = NDArray[np.integer]

_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
# Magic, version, dtype code, number of sequences, length of the document index.
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LONGEST_SEQUENCE = 2**31 - 1
_CHUNK = 1 << 20


def store_files(prefix: Path) -> tuple[Path, Path]:
    return Path(f"{prefix}.bin"), Path(f"{prefix}.idx")


def read_store(prefix: Path) -> Tokens:
    """Return all tokens, memory-mapped, once the index is seen to describe them."""
    data, index = store_files(prefix)

    def damaged(problem: str) -> ShoalError:
        return ShoalError(f"{index} {problem}; copy the store again, or rebuild it.")

    with index.open("rb") as file:
        header = file.read(_HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        raise damaged("is not a memory-mapped Megatron index")
    _, version, code, sequences, documents = _HEADER.unpack(header)
    if version != _VERSION:
        raise damaged(f"has version {version}, and only version {_VERSION} is known")
    if code not in _DTYPES:
        raise damaged(f"has dtype code {code}, which is not an integer type")
    if index.stat().st_size < _HEADER.size + 12 * sequences + 8 * documents:
        raise damaged("is cut short")
    dtype, raw = np.dtype(_DTYPES[code]), np.memmap(index, np.uint8, "r")[_HEADER.size :]
    sizes = raw[: 4 * sequences].view("<i4")
    offsets = raw[4 * sequences : 12 * sequences].view("<i8")
    end = 0
    for start in range(0, sequences, _CHUNK):
        lengths = sizes[start : start + _CHUNK].astype(np.int64) * dtype.itemsize
        ends = end + lengths.cumsum()
        if lengths.min() < 0 or (offsets[start : start + _CHUNK] != ends - lengths).any():
            raise damaged("has sequences that do not follow one another")
        end = int(ends[-1])
    if end != data.stat().st_size:
        raise damaged(f"describes {end:,} bytes, but {data} has {data.stat().st_size:,}")
    return np.memmap(data, dtype, "r") if end else np.empty(0, dtype)


class StoreWriter:
    """Streams documents into a store, whose index comes last."""

    def __init__(self, prefix: Path, vocab_size: int) -> None:
        self._code = 8 if vocab_size <= 2**16 else 4
        self._dtype = np.dtype(_DTYPES[self._code])
        self._files = store_files(prefix)
        self.tokens = self.documents = self._document_start = 0

    def __enter__(self) -> "StoreWriter":
        self._lengths = tempfile.TemporaryFile(dir=self._files[0].parent)
        self._data = self._files[0].open("wb")
        return self

    def add(self, tokens: list[int]) -> None:
        self._data.write(np.array(tokens, self._dtype).data)
        self.tokens += len(tokens)

    def end_document(self) -> None:
        self._lengths.write(struct.pack("<q", self.tokens - self._document_start))
        self._document_start, self.documents = self.tokens, self.documents + 1

    def __exit__(
        self, kind: type | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        with self._lengths, self._data:
            if kind is None:
                with self._files[1].open("wb") as index:
                    write_index(index, self._lengths, self._code)


def _sequences(lengths: BinaryIO) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
    """Yield in chunks the sequences' sizes, and how many make up each document.

    Sizes are stored in 32 bits, so a longer document becomes several sequences.
    """
    lengths.seek(0)
    while chunk := lengths.read(8 * _CHUNK):
        documents = np.frombuffer(chunk, "<i8")
        counts = np.maximum(1, -(-documents // _LONGEST_SEQUENCE))
        sizes = np.full(counts.sum(), _LONGEST_SEQUENCE, np.int64)
        sizes[counts.cumsum() - 1] = documents - (counts - 1) * _LONGEST_SEQUENCE
        yield sizes, counts


def write_index(index: BinaryIO, lengths: BinaryIO, code: int) -> None:
    """Write the index for documents whose int64 token counts are in `lengths`."""
    sequences = sum(len(sizes) for sizes, _ in _sequences(lengths))
    index.write(_HEADER.pack(_MAGIC, _VERSION, code, sequences, lengths.tell() // 8 + 1))
    for sizes, _ in _sequences(lengths):
        index.write(sizes.astype("<i4").data)
    done, width = 0, np.dtype(_DTYPES[code]).itemsize
    for sizes, _ in _sequences(lengths):
        index.write(((done + sizes.cumsum() - sizes) * width).astype("<i8").data)
        done += int(sizes.sum())
    index.write(struct.pack("<q", done := 0))
    for _, counts in _sequences(lengths):
        index.write((done + counts.cumsum()).astype("<i8").data)
        done += int(counts.sum())
