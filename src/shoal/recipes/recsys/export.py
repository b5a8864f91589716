"""A trained model as plain files: its table in Parquet, and its dense part in safetensors.

The table is read and written a page at a time, and is never held whole.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyarrow import parquet
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from shoal.checkpoint import Manifest, SavedWeights, saved_pages
from shoal.data import file_digest, json_digest
from shoal.data.tabular import COLUMNS, Schema
from shoal.errors import ShoalError, _require_version
from shoal.ops.numba import Array, kernel, mix
from shoal.parallel import Page
from shoal.recipes.ctr.config import CTRConfig, ModelConfig
from shoal.recipes.ctr.model import ClickModel
from shoal.sparse import Table
from shoal.sparse.service import from_batch, owned, to_batch
from shoal.training import RunFolder
from shoal.writing import own_json, replacing_files, usual_mode

SETTINGS, DENSE, TABLE = "model.json", "dense.safetensors", "table.parquet"
FILES = DENSE, TABLE, COLUMNS
_FORMAT, _VERSION = "shoal-ctr", 3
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
    def __init__(self, dense: Mapping[str, Tensor]) -> None:
        self._dense, self._sum = hashlib.sha256(), 0
        for name in sorted(dense):
            self._dense.update(name.encode() + dense[name].numpy().tobytes())

    def add(self, page: Page) -> Array:
        """Returns a hash of each row with its id."""
        hashes = _hashes(page["id"], np.ascontiguousarray(page["weight"]).view(np.uint32))
        self._sum = (self._sum + int(hashes.sum())) % 2**64
        return hashes

    def __str__(self) -> str:
        return self._dense.hexdigest()[:16] + f"{self._sum:016x}"


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    mistakes = OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError
    try:
        yield
    except (*mistakes, SafetensorError, pa.ArrowException) as error:
        raise ShoalError(f"{folder} is damaged ({error!s:.200}); export it again.") from None


def write_settings(path: Path, settings: dict[str, Any], files: Iterable[str]) -> None:
    """Write them with the digests of these files beside them, and a digest of their own."""
    fields = {**settings, "files": {name: file_digest(path.with_name(name)) for name in files}}
    path.write_text(json.dumps({**fields, "sha256": json_digest(fields)}, indent=1))


def read_settings(path: Path, newest: int, first_with_digest: int) -> dict[str, Any]:
    with reading(path.parent):
        settings = json.loads(path.read_bytes())
        _require_version(path, settings["version"], newest)
        stated = settings.pop("sha256", None)
        if (stated or settings["version"] >= first_with_digest) and stated != json_digest(settings):
            raise ValueError(f"{path.name} fails its checksum")
        return settings


@dataclass(frozen=True)
class Trained:
    """A model in a checkpoint or an export."""

    config: ModelConfig
    schema: Schema
    dense: dict[str, Tensor]
    row_width: int
    dtype: str
    memory_mb: float | None
    pages: Callable[[], Iterator[Page]]
    """Each with "id" and "weight"."""
    identity: str | None = None
    """What its export says that it is."""

    @classmethod
    def in_checkpoint(cls, weights: SavedWeights, config: CTRConfig, schema: Schema) -> "Trained":
        (table,) = Manifest.read(weights.folder).tables.values()

        def pages() -> Iterator[Page]:
            every = saved_pages(weights.folder, table)
            return ({"id": p["id"], "weight": p["weight"]} for p in every if "weight" in p)

        shape = table["dim"], table["dtype"], config.table.memory_mb
        return cls(config.model, schema, dict(weights), *shape, pages)

    @classmethod
    def in_export(cls, folder: Path) -> "Trained":
        with reading(folder):
            return cls.in_files(folder, read_settings(folder / SETTINGS, _VERSION, 3), FILES)

    @classmethod
    def in_files(cls, folder: Path, settings: dict[str, Any], files: Iterable[str]) -> "Trained":
        for name in files if "files" in settings else ():
            if file_digest(folder / name) != settings["files"][name]:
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

        parts = ModelConfig(**settings["model"]), Schema.load(folder), load_file(folder / DENSE)
        if _column_keys(parts[1]) != settings["column_keys"]:  # An older export's only check.
            raise ValueError(f"{COLUMNS} has other columns than were exported")
        return cls(*parts, width, dtype, settings.get("memory_mb"), pages, settings.get("identity"))

    def require_identity(self, found: Identity) -> None:
        """Call it within `reading`, once all of the pages have been added."""
        if self.identity not in (None, str(found)):
            raise ValueError(f"its weights are not those of the model {self.identity}")

    def model(self, table: Table) -> ClickModel:
        """On the CPU."""
        with torch.device("meta"):
            model = ClickModel(self.config, self.schema, table)
        model.load_state_dict(self.dense, assign=True)
        return model.eval()

    def write(self, folder: Path, pages: Iterable[Page]) -> dict[str, Any]:
        """Write the dense part, the columns and these rows, and return their settings."""
        vector = pa.list_(pa.from_numpy_dtype(np.dtype(self.dtype)), self.row_width)
        columns = pa.schema([("id", pa.int64()), ("weight", vector)])
        with parquet.ParquetWriter(folder / TABLE, columns, use_dictionary=False) as writer:
            for page in pages:
                writer.write_batch(to_batch(page))
        with usual_mode(folder / DENSE) as path:
            save_file(self.dense, path)
        self.schema.save(folder)
        return {
            "model": asdict(self.config),
            "row_width": self.row_width,
            "dtype": self.dtype,
            "memory_mb": self.memory_mb,
            "column_keys": _column_keys(self.schema),
        }


def _column_keys(schema: Schema) -> dict[str, int]:
    return {column.name: column.key for column in schema.id_columns}


def export(trained: Trained, folder: Path) -> None:
    is_ours = own_json(folder / SETTINGS).get("format") == _FORMAT
    names = [SETTINGS, DENSE, TABLE] if is_ours else []
    if names and not RunFolder(folder).config.exists():
        names.append(COLUMNS)
    identity = Identity(trained.dense)

    def pages() -> Iterator[Page]:
        for page in trained.pages():
            identity.add(page)
            yield page

    with replacing_files(folder, [folder / name for name in names], last=SETTINGS) as staging:
        shape = trained.write(staging, pages())
        settings = {"format": _FORMAT, "version": _VERSION, "identity": str(identity), **shape}
        write_settings(staging / SETTINGS, settings, FILES)
