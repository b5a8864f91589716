"""A trained model as plain files: its table in Parquet, and its dense part in safetensors."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from pyarrow import parquet
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from shoal._writing import own_json, replacing_files, usual_mode
from shoal.checkpoint import load_in
from shoal.distributed import Group
from shoal.errors import ShoalError, _require_version
from shoal.recipes.ctr._config import CTRConfig, ModelConfig
from shoal.recipes.ctr._model import ClickModel, row_width
from shoal.recipes.ctr._schema import NAME as COLUMNS
from shoal.recipes.ctr._schema import Schema
from shoal.sparse import Table
from shoal.sparse.service import from_batch, owned, to_batch
from shoal.sparse.table import SGD
from shoal.training import RunFolder, weight_dtype

SETTINGS, _DENSE, _TABLE = "model.json", "dense.safetensors", "table.parquet"
_FORMAT, _VERSION = "shoal-ctr", 1


def export(model: ClickModel, config: ModelConfig, schema: Schema, folder: Path) -> None:
    names = (
        [SETTINGS, _DENSE, _TABLE] if own_json(folder / SETTINGS).get("format") == _FORMAT else []
    )
    if names and not RunFolder(folder).config.exists():
        names.append(COLUMNS)
    with replacing_files(folder, [folder / name for name in names], last=SETTINGS) as staging:
        _write(model, config, schema, staging)


def _write(model: ClickModel, config: ModelConfig, schema: Schema, folder: Path) -> None:
    table = model.ids.table
    vector = pa.list_(pa.from_numpy_dtype(np.dtype(table._spec.dtype)), table.dim)
    columns = pa.schema([("id", pa.int64()), ("weight", vector)])
    with parquet.ParquetWriter(folder / _TABLE, columns, use_dictionary=False) as writer:
        for ids, rows in table.items():
            writer.write_batch(to_batch({"id": ids.numpy(), "weight": rows.numpy()}))
    with usual_mode(folder / _DENSE) as path:
        save_file({name: p.detach().cpu() for name, p in model.named_parameters()}, path)
    schema.save(folder)
    settings = {
        "format": _FORMAT,
        "version": _VERSION,
        "model": asdict(config),
        "row_width": table.dim,
        "dtype": table._spec.dtype,
        "column_keys": {column.name: column.key for column in schema.id_columns},
    }
    (folder / SETTINGS).write_text(json.dumps(settings, indent=1))


def empty_model(
    config: ModelConfig, schema: Schema, row_width: int, dtype: torch.dtype
) -> ClickModel:
    """A CPU model to load weights into, whose table keeps no optimizer state."""
    with torch.device("meta"):
        model = ClickModel(config, schema, Table(row_width, optimizer=SGD(), dtype=dtype))
    return model.to(dtype).to_empty(device="cpu").eval()


def trained_model(run: Path, config: CTRConfig, schema: Schema) -> ClickModel:
    width = row_width(config.model, config.table.dim)
    model = empty_model(config.model, schema, width, weight_dtype(config))
    load_in(Group((0,), 0), RunFolder.named(run).latest_checkpoint(), model)
    return model


def read_export(folder: Path) -> tuple[ClickModel, Schema]:
    schema = Schema.load(folder)
    try:
        settings = json.loads((folder / SETTINGS).read_bytes())
        _require_version(folder / SETTINGS, settings["version"], _VERSION)
        dtype = getattr(torch, settings["dtype"])
        model = empty_model(ModelConfig(**settings["model"]), schema, settings["row_width"], dtype)
        model.load_state_dict(load_file(folder / _DENSE))
        with parquet.ParquetFile(folder / _TABLE) as file:
            for batch in file.iter_batches(columns=["id", "weight"]):
                page = {name: owned(values) for name, values in from_batch(batch).items()}
                if page["weight"].shape[1:] != (settings["row_width"],):
                    raise ValueError(f"{_TABLE} has rows of another width")
                model.ids.table._restore({**page, "last_step": np.zeros(len(batch), np.int32)})
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise ShoalError(f"{folder} is damaged ({error!s:.200}); export it again.") from None
    return model, schema
