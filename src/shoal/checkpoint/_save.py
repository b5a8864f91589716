"""Writes a checkpoint so that it appears whole or not at all."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.checkpoint._manifest import NAME, Entry, Manifest, Piece, file_digest
from shoal.checkpoint._state import Placed, model_tensors, optimizer_state
from shoal.checkpoint._tables import joined_tables, write_tables
from shoal.errors import ShoalError
from shoal.parallel._agreement import failing_together, results_of
from shoal.parallel._group import everyone
from shoal.parallel._tables import tables
from shoal.parallel._transport import dense


def save(
    folder: str | os.PathLike[str],
    *,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Write a checkpoint, with the model's tables, that `shoal.load` reads on any layout.

    Every rank calls it, with a folder that all of them can see. `extra` is any JSON data, and
    rank 0's is kept. A checkpoint already in the folder stays valid until the new one is whole.
    """
    target, group = Path(folder).absolute(), everyone()
    with failing_together(group), _writing(target):
        tensors, settings = model_tensors(model), None
        if optimizer is not None:
            state, settings = optimizer_state(model, optimizer)
            tensors |= state
        settings = _as_json(settings, "the optimizer's state")
        kept = _as_json(dict(extra or {}), "extra")
        previous = Manifest.read(target) if (target / NAME).exists() else None
        # A new folder is filled under another name. An old one changes when its manifest does.
        staging = target if target.exists() else target.with_name(f".{target.name}.partial")
        if group.rank == 0 and staging != target:
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(parents=True)

    generation = previous.generation + 1 if previous else 0
    for table in tables(model).values():
        table._flush()

    def write_own_files() -> dict[str, Any]:
        paths: list[Path] = []

        def path_of(part: str) -> Path:
            ending = f"{f'.{generation}' if generation else ''}.safetensors"
            paths.append(staging / f"rank-{group.rank:05}{part}{ending}")
            return paths[-1]

        with _writing(target):
            report: dict[str, Any] = {"pieces": _write_pieces(tensors, path_of)}
            report["state"] = settings["state"] if settings else {}
            report["tables"] = write_tables(tables(model), group, path_of)
            for path in paths:
                _flush(path)
            return {**report, "files": {path.name: file_digest(path) for path in paths}}

    reports = results_of(write_own_files, group)
    with failing_together(group), _writing(target):
        if group.rank == 0:
            files = {name: digest for report in reports for name, digest in report["files"].items()}
            if settings:  # Each stage knows only its own parameters' state.
                settings["state"] = {k: v for report in reports for k, v in report["state"].items()}
            rows = joined_tables([report["tables"] for report in reports])
            manifest = Manifest(generation, files, _entries(reports), settings, rows, kept)
            write_atomically(staging / NAME, manifest.to_json())
            if staging != target:
                staging.rename(target)
                _flush(target.parent)
            for stale in previous.files if previous else ():
                (target / stale).unlink(missing_ok=True)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise ShoalError(
            f"cannot write the checkpoint {folder}: {getattr(error, 'strerror', error)}; check "
            "that the disk has room, and that every process may write there."
        ) from None


def _as_json(value: Any, what: str) -> Any:
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise ShoalError(
            f"{what} cannot be saved: {error}; use numbers, strings, lists and dicts."
        ) from None


def _write_pieces(tensors: dict[str, Placed], path_of: Callable[[str], Path]) -> dict[str, Any]:
    """Write the pieces of which this rank holds the first copy, and describe them."""
    stored: dict[str, Tensor] = {}
    pieces, storages = {}, set()
    for key, (tensor, placement) in tensors.items():
        if placement.is_first_replica():
            values = dense(tensor).cpu()
            if values.untyped_storage().data_ptr() in storages:  # safetensors refuses aliases.
                values = values.clone()
            storages.add(values.untyped_storage().data_ptr())
            stored[key] = torch.view_as_real(values) if values.is_complex() else values
            offsets = [part.start for part in placement.index()]
            dtype = str(tensor.dtype).removeprefix("torch.")
            pieces[key] = dtype, list(placement.shape), offsets, list(tensor.shape)
    if not stored:
        return {}
    save_file(stored, path := path_of(""))
    return {key: (path.name, *piece) for key, piece in pieces.items()}


def _entries(reports: list[dict[str, Any]]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for report in reports:
        for key, (file, dtype, whole, offsets, shape) in report["pieces"].items():
            entry = entries.setdefault(key, Entry(dtype, whole, []))
            entry.pieces.append(Piece(file, offsets, shape))
    return entries


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    """Replace the file's text in one step that survives a power cut."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    _flush(partial)
    partial.replace(path)
    _flush(path.parent)
