"""A trained model as plain files: its table in Parquet, and its dense part in safetensors.

The table is read and written a page at a time, and is never held whole.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import pyarrow as pa
import torch
from pyarrow import parquet
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from shoal.checkpoint import Manifest, SavedWeights, saved_pages
from shoal.data import file_digest, json_digest
from shoal.data.tabular import COLUMNS
from shoal.errors import ShoalError, _require_version
from shoal.ops.numba import Array, kernel, mix
from shoal.row_parameters import Page
from shoal.sparse import SGD, Table
from shoal.sparse.service import from_batch, owned, to_batch
from shoal.training import RunFolder
from shoal.writing import own_json, replacing_files, usual_mode

SETTINGS, DENSE, TABLE = "model.json", "dense.safetensors", "table.parquet"
# For each format: its newest version, and the first whose settings have a digest.
VERSIONS = {
    "shoal-ctr": (3, 3),
    "shoal-ctr-delta": (2, 2),
    "shoal-rec": (1, 1),
    "shoal-rec-delta": (1, 1),
}
_BYTES_AT_ONCE = 4 << 20


@kernel
def _hashes(ids: Array, words: Array) -> Array:
    out = np.empty(len(ids), np.int64)
    for row in range(len(ids)):
        state = mix(ids[row])
        for word in words[row]:
            state = mix(state ^ np.int64(word))
        out[row] = state
    return out


class Identity:
    """A digest of a model's weights, whatever holds them and in whatever order."""

    def __init__(self, dense: Mapping[str, Tensor]) -> None:
        self._dense, self._sum = hashlib.sha256(), 0
        for name in sorted(dense):
            self._dense.update(name.encode() + dense[name].numpy().tobytes())

    def add(self, page: Page) -> Array:
        """Take in some rows, and return a hash of each with its id."""
        hashes = _hashes(page["id"], np.ascontiguousarray(page["weight"]).view(np.uint32))
        self._sum = (self._sum + int(hashes.sum())) % 2**64
        return hashes

    def __str__(self) -> str:
        return self._dense.hexdigest()[:16] + f"{self._sum:016x}"


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Report whatever goes wrong inside as damage to the folder."""
    mistakes = OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError
    try:
        yield
    except (*mistakes, SafetensorError, pa.ArrowException) as error:
        raise ShoalError(f"{folder} is damaged ({error!s:.200}); export it again.") from None


def write_settings(path: Path, format: str, settings: dict[str, Any]) -> None:
    """Write them with the digests of the files beside them, and a digest of their own."""
    files = {file.name: file_digest(file) for file in sorted(path.parent.iterdir())}
    fields = {"format": format, "version": VERSIONS[format][0], **settings, "files": files}
    path.write_text(json.dumps({**fields, "sha256": json_digest(fields)}, indent=1))


def read_settings(path: Path) -> dict[str, Any]:
    with reading(path.parent):
        settings = json.loads(path.read_bytes())
        newest, first_with_digest = VERSIONS[settings["format"]]
        _require_version(path, settings["version"], newest)
        stated = settings.pop("sha256", None)
        if (stated or settings["version"] >= first_with_digest) and stated != json_digest(settings):
            raise ValueError(f"{path.name} fails its checksum")
        return settings


def recipe_in(settings: Mapping[str, Any]) -> str:
    """Return the recipe whose export or delta has these settings."""
    return str(settings["format"]).split("-")[1]


class Design(Protocol):
    """All of a trained model but its weights."""

    RECIPE: ClassVar[str]

    @classmethod
    def load(cls, folder: Path, settings: Mapping[str, Any]) -> Self: ...

    def save(self, folder: Path) -> dict[str, Any]:
        """Write its files, and return the settings that `load` needs beside them."""

    def build(self, table: Table) -> nn.Module: ...


@dataclass(frozen=True)
class Trained:
    """A model in a checkpoint or an export."""

    design: Design
    dense: dict[str, Tensor]
    row_width: int
    dtype: str
    memory_mb: float | None
    pages: Callable[[], Iterator[Page]]
    """Each with "id" and "weight"."""
    identity: str | None = None
    """What its export says that it is."""

    @classmethod
    def in_checkpoint(cls, weights: SavedWeights, design: Design, memory_mb: float | None) -> Self:
        (table,) = Manifest.read(weights.folder).tables.values()

        def pages() -> Iterator[Page]:
            every = saved_pages(weights.folder, table)
            return ({"id": p["id"], "weight": p["weight"]} for p in every if "weight" in p)

        return cls(design, dict(weights), table["dim"], table["dtype"], memory_mb, pages)

    @classmethod
    def in_export(cls, folder: Path, kind: type[Design]) -> Self:
        with reading(folder):
            return cls.in_files(folder, read_settings(folder / SETTINGS), kind)

    @classmethod
    def in_files(cls, folder: Path, settings: dict[str, Any], kind: type[Design]) -> Self:
        """Open an export or a delta, whose files must match their digests. Call it in `reading`."""
        if (recipe := recipe_in(settings)) != kind.RECIPE:
            raise ShoalError(f"{folder} is of a {recipe} model; name one of {kind.RECIPE}.")
        for name, digest in settings.get("files", {}).items():
            if file_digest(folder / Path(name).name) != digest:
                raise ValueError(f"{name} fails its checksum")
        width, dtype = int(settings["row_width"]), settings["dtype"]

        def pages() -> Iterator[Page]:
            opened = {"pre_buffer": False, "buffer_size": 1 << 20}
            with reading(folder), parquet.ParquetFile(folder / TABLE, **opened) as file:
                at_once = 1 + _BYTES_AT_ONCE // (8 * width)
                for batch in file.iter_batches(at_once, None, ["id", "weight"], use_threads=False):
                    page = {name: owned(values) for name, values in from_batch(batch).items()}
                    if (page["weight"].shape[1:], page["weight"].dtype) != ((width,), dtype):
                        raise ValueError(f"{TABLE} has rows of another width or type")
                    yield page

        parts = kind.load(folder, settings), load_file(folder / DENSE)
        return cls(*parts, width, dtype, settings.get("memory_mb"), pages, settings.get("identity"))

    def require_identity(self, found: Identity) -> None:
        """Refuse other weights than were exported. Call it in `reading`, after the last page."""
        if self.identity not in (None, str(found)):
            raise ValueError(f"its weights are not those of the model {self.identity}")

    def load_table(self, memory_mb: float | None) -> tuple[Table, Identity]:
        """Return the rows in a table of this process, and the model's digest."""
        dtype, identity = getattr(torch, self.dtype), Identity(self.dense)
        table = Table(self.row_width, optimizer=SGD(), dtype=dtype, memory_mb=memory_mb)
        for page in self.pages():
            identity.add(page)
            table._restore({**page, "last_step": np.zeros(len(page["id"]), np.int32)})
        self.require_identity(identity)
        return table, identity

    def model(self, table: Table) -> nn.Module:
        """Build the model on the CPU, in eval mode."""
        with torch.device("meta"):
            model = self.design.build(table)
        model.load_state_dict(self.dense, assign=True)
        return model.eval()

    def write(self, folder: Path, pages: Iterable[Page]) -> dict[str, Any]:
        """Write the dense part, the design and these rows, and return their settings."""
        vector = pa.list_(pa.from_numpy_dtype(np.dtype(self.dtype)), self.row_width)
        columns = pa.schema([("id", pa.int64()), ("weight", vector)])
        with parquet.ParquetWriter(folder / TABLE, columns, use_dictionary=False) as writer:
            for page in pages:
                writer.write_batch(to_batch(page))
        with usual_mode(folder / DENSE) as path:
            save_file(self.dense, path)
        shape = {"row_width": self.row_width, "dtype": self.dtype, "memory_mb": self.memory_mb}
        return self.design.save(folder) | shape


def earlier_files(settings: Path) -> list[Path]:
    """Return the files of the export or delta with these settings, which a new one may replace."""
    if (fields := own_json(settings)).get("format") not in VERSIONS:
        return []
    listed = fields["files"] if isinstance(fields.get("files"), dict) else [COLUMNS]
    # A run's folder may hold an export too, and the design's files are then the run's.
    listed = [] if RunFolder(settings.parent).config.exists() else listed
    names = {settings.name, DENSE, TABLE, *(Path(name).name for name in listed)} - {"", ".."}
    return [settings.with_name(name) for name in sorted(names)]


def export(trained: Trained, folder: Path) -> None:
    identity = Identity(trained.dense)

    def pages() -> Iterator[Page]:
        for page in trained.pages():
            identity.add(page)
            yield page

    with replacing_files(folder, earlier_files(folder / SETTINGS), last=SETTINGS) as staging:
        shape, format = trained.write(staging, pages()), f"shoal-{trained.design.RECIPE}"
        write_settings(staging / SETTINGS, format, {"identity": str(identity), **shape})
