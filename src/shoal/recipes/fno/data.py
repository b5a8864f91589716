"""Samples that are fields on a grid, in .npz files or in the columns of a data set."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shoal.data import UNREADABLE, Indices, checksum_in, map_column, map_member
from shoal.errors import ShoalError, _require_version
from shoal.writing import write_text

_VERSION = 1
_SHAPE = "(samples, channels, points) or (samples, channels, rows, columns)"


def _mapped(path: Path, name: str) -> NDArray[Any]:
    try:
        array = (map_column if path.suffix == ".parquet" else map_member)(path, name)
    except UNREADABLE as error:
        raise ShoalError(
            f"cannot read {path} ({error}); write it with numpy.savez(path, x=inputs, y=outputs)."
        ) from None
    if array.dtype.kind == "c":
        raise ShoalError(f"{path}: {name} is complex; make its two parts two channels.")
    if array.ndim not in (2, 3, 4) or not array.size:
        raise ShoalError(f"{path}: {name} has shape {array.shape}; make it {_SHAPE}.")
    array = array[:, None] if array.ndim == 2 else array
    if min(array.shape[2:]) < 2:
        raise ShoalError(f"{path}: {name} has a grid of {array.shape[2:]}; make it {_SHAPE}.")
    return array


class Fields:
    """The array `name` of several files, as one."""

    def __init__(self, files: Sequence[Path], name: str) -> None:
        self.files, self.name = files, name
        self.arrays = [_mapped(path, name) for path in files]
        self.shape = self.arrays[0].shape[1:]
        for path, array in zip(files, self.arrays, strict=True):
            if array.shape[1:] != self.shape:
                raise ShoalError(
                    f"{path}: a sample of {name} has shape {array.shape[1:]}, and in {files[0]} "
                    f"{self.shape}; give files of one shape at a time."
                )
        self._starts = np.cumsum([0, *map(len, self.arrays)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def take(self, indices: Indices, dtype: torch.dtype = torch.float64) -> Tensor:
        out = torch.empty(len(indices), *self.shape, dtype=dtype)
        for sample, index in zip(out.numpy(), indices, strict=True):
            file = int(np.searchsorted(self._starts, index, "right")) - 1
            sample[...] = self.arrays[file][place := index - self._starts[file]]
            if not np.isfinite(sample).all():
                raise ShoalError(
                    f"{self.files[file]}: {self.name}[{place}] has a value that is not finite; "
                    "mend or remove that sample."
                )
        return out


class FieldPairs:
    def __init__(self, files: Sequence[Path], dtype: torch.dtype, name: str = "") -> None:
        """Return a `name` stands for solved data, whose last digits differ between machines."""
        self._name = name
        self.x, self.y, self._dtype = Fields(files, "x"), Fields(files, "y"), dtype
        for path, x, y in zip(files, self.x.arrays, self.y.arrays, strict=True):
            if len(x) != len(y) or x.shape[2:] != y.shape[2:]:
                raise ShoalError(
                    f"{path}: x has shape {x.shape} and y {y.shape}, which may differ only in "
                    f"their channels; make each {_SHAPE}."
                )

    def __len__(self) -> int:
        return len(self.x)

    def batch(self, indices: Indices, epochs: Indices | None = None) -> tuple[Tensor, Tensor]:
        return self.x.take(indices, self._dtype), self.y.take(indices, self._dtype)

    def fingerprint(self) -> str:
        checksum = self._name or checksum_in(self.x.files, [*self.x.arrays, *self.y.arrays])
        return f"{len(self)}:{checksum}"


@dataclass(frozen=True)
class Scales:
    """What the model needs to know of its data: each channel's mean and standard deviation."""

    dims: int
    x: list[list[float]]
    y: list[list[float]]

    @classmethod
    def of(cls, pairs: FieldPairs) -> "Scales":
        def moments(fields: Fields) -> list[list[float]]:
            first = np.arange(min(len(fields) // 2 + 1, 128))
            std, mean = torch.std_mean(fields.take(first).transpose(0, 1).flatten(1), 1)
            # Rounded, so that the order in which threads add does not show.
            return torch.stack([mean, std.where(std > 0, 1)], 1).float().tolist()

        return cls(len(pairs.x.shape) - 1, moments(pairs.x), moments(pairs.y))

    @classmethod
    def read(cls, folder: Path) -> "Scales":
        path = folder / "scales.json"
        try:
            saved = json.loads(path.read_bytes())
            _require_version(path, saved.pop("version"), _VERSION)
            return cls(**saved)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise ShoalError(f"{path} is missing or damaged; restore it from a copy.") from None

    def write(self, folder: Path) -> None:
        write_text(folder / "scales.json", json.dumps({"version": _VERSION, **asdict(self)}))

    def require(self, fields: Fields) -> None:
        channels = len(getattr(self, fields.name))
        if (fields.shape[0], len(fields.shape) - 1) != (channels, self.dims):
            wanted = ("points", "rows, columns")[self.dims - 1]
            raise ShoalError(
                f"{fields.files[0]}: {fields.name} has shape {fields.arrays[0].shape}, which does "
                f"not suit this model; make it (samples, {channels}, {wanted})."
            )
