"""Tensors in files, of which only the part that is asked for is read."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Index = tuple[slice, ...]

# The pages that were read from a file count as this process's memory until it is closed.
_BYTES_WHILE_OPEN = 1 << 26


@dataclass(frozen=True)
class Stored:
    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[Index], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> Stored:
        return cls(tensor.shape, tensor.dtype, tensor.__getitem__)

    def whole(self) -> Tensor:
        return self.read(tuple(slice(0, size) for size in self.shape))


class WeightFiles:
    """Reads from one safetensors file at a time."""

    def __init__(self) -> None:
        self._open: tuple[Path, Any] | None = None
        self._taken = 0

    def tensors(self, path: Path) -> dict[str, Stored]:
        import torch

        file, found, dtypes = safe_open(path, "pt"), {}, {}
        for name in list(file.keys()):
            part = file.get_slice(name)
            if (kind := part.get_dtype()) not in dtypes:
                dtypes[kind] = part[(slice(0, 1),) * len(part.get_shape())].dtype
            shape = torch.Size(part.get_shape())
            found[name] = Stored(shape, dtypes[kind], partial(self._read, path, name))
        return found

    def _read(self, path: Path, name: str, index: Index) -> Tensor:
        if self._open is None or self._open[0] != path:
            self._open, self._taken = (path, safe_open(path, "pt")), 0
        stored = self._open[1].get_slice(name)
        part = stored[index] if index else self._open[1].get_tensor(name)
        self._taken += math.prod(stored.get_shape()) * part.itemsize
        if self._taken > _BYTES_WHILE_OPEN:
            self._open = None
        return part
