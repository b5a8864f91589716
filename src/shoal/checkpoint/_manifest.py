"""The checkpoint's table of contents: which piece of which tensor is in which file."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from shoal.errors import ShoalError, _require_version

FORMAT = "shoal-checkpoint"
VERSION = 1
NAME = "manifest.json"


@dataclass(frozen=True)
class Piece:
    """A box of a tensor, stored in `file` under the tensor's key."""

    file: str
    offsets: list[int]
    shape: list[int]


@dataclass(frozen=True)
class Entry:
    """A whole tensor. A complex one is stored with a last dimension of (real, imaginary)."""

    dtype: str
    shape: list[int]
    pieces: list[Piece]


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
        header = {"format": FORMAT, "version": VERSION, "sha256": _digest(body)}
        return json.dumps({**header, **body}, indent=1)

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / NAME
        damaged = ShoalError(f"{path} is damaged; use an earlier checkpoint, or restore this one.")
        try:
            body = json.loads(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise ShoalError(f"{folder} is not a checkpoint: it has no {NAME}.") from None
        except OSError as error:
            raise ShoalError(f"{path} cannot be read: {error.strerror}.") from None
        except (ValueError, RecursionError):
            raise damaged from None
        if not isinstance(body, dict) or body.pop("format", None) != FORMAT:
            raise ShoalError(f"{path} is not a Shoal checkpoint's manifest; name another folder.")
        _require_version(path, body.pop("version", None), VERSION)
        if body.pop("sha256", None) != _digest(body):
            raise damaged
        try:
            tensors = {
                key: Entry(entry["dtype"], entry["shape"], [Piece(**p) for p in entry["pieces"]])
                for key, entry in body.pop("tensors").items()
            }
            manifest = cls(tensors=tensors, **body)
        except (KeyError, TypeError, AttributeError):
            raise damaged from None
        if any(Path(name).name != name for name in manifest.files):
            raise damaged
        return manifest


def _digest(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
