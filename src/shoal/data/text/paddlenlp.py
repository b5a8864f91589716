"""PaddleNLP's token stores: PREFIX_ids.npy with PREFIX_idx.npz, or one .npz with ids and lens."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from shoal.data.npz import UNREADABLE, map_array, map_member
from shoal.data.text.megatron import Tokens
from shoal.errors import ShoalError


def store_files(prefix: Path) -> tuple[Path, Path]:
    return Path(f"{prefix}_ids.npy"), Path(f"{prefix}_idx.npz")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UNREADABLE as error:
        raise ShoalError(
            f"{path} is not a PaddleNLP token store ({error}); it needs the integer arrays ids and "
            "lens."
        ) from None


def _integers(path: Path, member: str | None = None) -> Tokens:
    with _reading(path):
        array = map_member(path, member) if member else map_array(path)
        if array.ndim != 1 or array.dtype.kind not in "iu":
            raise ValueError(f"it holds {array.dtype} of shape {array.shape}")
        return array


def _checked(tokens: Tokens, index: Path) -> Tokens:
    if (total := int(_integers(index, "lens").sum(dtype=np.int64))) != len(tokens):
        raise ShoalError(
            f"{index} describes {total:,} tokens, but there are {len(tokens):,}; copy the store "
            "again, or rebuild it."
        )
    return tokens


def read_store(prefix: Path) -> Tokens:
    data, index = store_files(prefix)
    return _checked(_integers(data), index)


def read_archive(path: Path) -> Tokens:
    return _checked(_integers(path, "ids"), path)
