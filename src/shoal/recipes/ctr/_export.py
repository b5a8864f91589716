"""A trained model as plain files: its table in Parquet, and its dense part in safetensors.

The table is read and written a page at a time, and is never held whole.
"""

import json
from collections.abc import Callable, Iterable, Iterator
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

from shoal._writing import own_json, replacing_files, usual_mode
from shoal.checkpoint import Manifest, SavedWeights, saved_pages
from shoal.errors import ShoalError, _require_version
from shoal.parallel import Page
from shoal.recipes.ctr._config import CTRConfig, ModelConfig
from shoal.recipes.ctr._identity import Identity
from shoal.recipes.ctr._model import ClickModel
from shoal.recipes.ctr._schema import NAME as COLUMNS
from shoal.recipes.ctr._schema import Schema
from shoal.sparse import Table
from shoal.sparse.service import from_batch, owned, to_batch
from shoal.training import RunFolder

SETTINGS, DENSE, TABLE = "model.json", "dense.safetensors", "table.parquet"
_FORMAT, _VERSION = "shoal-ctr", 2
_BYTES_AT_ONCE = 4 << 20


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    mistakes = OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError
    try:
        yield
    except (*mistakes, SafetensorError, pa.ArrowException) as error:
        raise ShoalError(f"{folder} is damaged ({error!s:.200}); export it again.") from None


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
            settings = json.loads((folder / SETTINGS).read_bytes())
            _require_version(folder / SETTINGS, settings["version"], _VERSION)
            return cls.in_files(folder, settings)

    @classmethod
    def in_files(cls, folder: Path, settings: dict[str, Any]) -> "Trained":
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
        return cls(*parts, width, dtype, settings.get("memory_mb"), pages)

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
            "column_keys": {column.name: column.key for column in self.schema.id_columns},
        }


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
        (staging / SETTINGS).write_text(json.dumps(settings, indent=1))
