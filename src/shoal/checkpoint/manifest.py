"""The checkpoint's table of contents: which piece of which tensor is in which file."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from shoal.data import file_digest, json_digest
from shoal.distributed import Group
from shoal.errors import ShoalError, _require_version

FORMAT = "shoal-checkpoint"
VERSION = 3
NAME = "manifest.json"


class Damaged(ShoalError):
    """The files are wrong in themselves, and not just out of reach or too new."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}; use an earlier checkpoint, or restore this one.")
        self.problem = problem


@dataclass(frozen=True)
class Piece:
    """A region of a tensor, stored in `file` under the tensor's key."""

    file: str
    offsets: list[int]
    shape: list[int]


@dataclass(frozen=True)
class Entry:
    """A whole tensor. A complex one is stored with a last dimension of (real, imaginary)."""

    dtype: str
    shape: list[int]
    pieces: list[Piece]

    def is_filled(self) -> bool:
        inside = all(
            {type(offset), type(size), type(whole)} == {int}
            and 0 <= offset <= offset + size <= whole
            for piece in self.pieces
            for offset, size, whole in zip(piece.offsets, piece.shape, self.shape, strict=True)
        )
        return (
            inside
            and isinstance(self.shape, list)
            and isinstance(vars(torch).get(self.dtype), torch.dtype)
            and sum(math.prod(piece.shape) for piece in self.pieces) == math.prod(self.shape)
        )


@dataclass(frozen=True)
class Manifest:
    generation: int
    """How many times the folder has been overwritten; it keeps the files' names apart."""
    files: dict[str, str]
    """Each file's SHA-256."""
    tensors: dict[str, Entry]
    optimizer: dict[str, Any] | None
    """The parameter groups, and whatever per-parameter state is not a tensor."""
    tables: dict[str, dict[str, Any]]
    extra: dict[str, Any]

    def to_json(self) -> str:
        body = asdict(self)
        # The oldest version that can hold it, so that earlier releases open what they can.
        version = 2 if any(map(is_of_a_region, self.tensors)) else 1
        version = 3 if any("layers" in table for table in self.tables.values()) else version
        header = {"format": FORMAT, "version": version, "sha256": json_digest(body)}
        return json.dumps({**header, **body}, indent=1)

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / NAME
        damaged = Damaged(f"{path} is damaged")
        try:
            body = json.loads(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise Damaged(f"{folder} is not a checkpoint: it has no {NAME}") from None
        except OSError as error:
            raise ShoalError(f"{path} cannot be read: {error.strerror}.") from None
        except (ValueError, RecursionError):
            raise damaged from None
        if not isinstance(body, dict) or body.pop("format", None) != FORMAT:
            raise Damaged(f"{path} is not a Shoal checkpoint's manifest")
        if type(version := body.pop("version", None)) is not int or version < 1:
            raise damaged
        _require_version(path, version, VERSION)
        if body.pop("sha256", None) != json_digest(body):
            raise damaged
        try:
            tensors = {
                key: Entry(entry["dtype"], entry["shape"], [Piece(**p) for p in entry["pieces"]])
                for key, entry in body.pop("tensors").items()
            }
            manifest = cls(tensors=tensors, **body)
            if manifest._is_consistent():
                return manifest
        except (KeyError, TypeError, AttributeError, ValueError):
            pass
        raise damaged

    def _is_consistent(self) -> bool:
        """Say whether all its files are there with checksums, and its pieces fill their tensors."""
        named = {piece.file for entry in self.tensors.values() for piece in entry.pieces}
        named |= {file for table in self.tables.values() for file in table["files"]}
        return (
            named <= self.files.keys()
            and all(Path(name).name == name and name.isprintable() for name in self.files)
            and all(entry.is_filled() for entry in self.tensors.values())
            and type(self.generation) is int
            and isinstance(self.extra, dict)
            and all(map(_describes_a_table, self.tables.values()))
            and (self.optimizer is None or self._has_sound_optimizer(self.optimizer))
        )

    def _has_sound_optimizer(self, optimizer: dict[str, Any]) -> bool:
        names = {name for group in optimizer["groups"] for name in group["params"]}
        fields = (key.partition("/") for key in self.tensors)
        owners = {rest.rpartition("/")[0] for kind, _, rest in fields if kind == "optimizer"}
        plain = {name for name, state in optimizer["state"].items() if isinstance(state, dict)}
        return (
            "kind" in optimizer and plain == optimizer["state"].keys() and names >= owners | plain
        )

    def verify(
        self, folder: Path, group: Group, digest: Callable[[Path], str] = file_digest
    ) -> None:
        """Check this rank's share of the files."""
        for name in list(self.files)[group.rank :: group.size]:
            try:
                if digest(folder / name) != self.files[name]:
                    raise Damaged(f"{folder / name} fails its checksum")
            except FileNotFoundError:
                raise Damaged(f"{folder / name} is missing") from None
            except OSError as error:
                raise ShoalError(f"{folder / name} cannot be read: {error.strerror}.") from None


def is_of_a_region(key: str) -> bool:
    return key.startswith("optimizer/") and "@" in key.rpartition("/")[2]


def _describes_a_table(table: dict[str, Any]) -> bool:
    return (
        {"dim", "optimizer"} <= table.keys()
        and type(table["clock"]) is int
        and 0 <= table["clock"] < 2**31
        and [file for layer in table.get("layers", [table["files"]]) for file in layer]
        == table["files"]
        and table.get("layers") != []
    )
