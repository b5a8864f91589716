"""Writes a checkpoint so that it appears whole or not at all."""

import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.checkpoint.manifest import NAME, Entry, Manifest, Piece
from shoal.checkpoint.state import Placed, model_tensors, optimizer_state
from shoal.checkpoint.tables import Base, Inspection, joined_tables, snapshots_of, write_tables
from shoal.data import file_digest
from shoal.distributed import (
    Group,
    Placement,
    everyone,
    failing_together,
    keeping_in_touch,
    results_of,
    taking_time,
)
from shoal.distributed.transport import dense
from shoal.errors import PeerError, ShoalError
from shoal.random import key_of
from shoal.row_parameters import tables
from shoal.writing import flush, usual_mode, write_text, writing

# Replicas divide a tensor into no more pieces than it has of these, for a short manifest.
_PIECE_BYTES = 1 << 20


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
    Draft(Path(folder), model, optimizer, extra or {}, copy=False).write(everyone())


class Draft:
    """This rank's share of a checkpoint, as it is now. With `copy`, training may go on at once."""

    def __init__(
        self,
        folder: Path,
        model: nn.Module,
        optimizer: Optimizer | None,
        extra: Mapping[str, Any],
        copy: bool,
        base: Base | None = None,
    ) -> None:
        self._target, group = folder.absolute(), everyone()
        self._base = None if folder.exists() else base
        for table in tables(model).values():
            table._flush()
        with failing_together(group):
            tensors, settings = model_tensors(model), None
            if optimizer is not None:
                state, settings = optimizer_state(model, optimizer)
                tensors |= state
            self._settings = _as_json(settings, "the optimizer's state")
            self._extra = _as_json(dict(extra), "extra")
            buffers = {f"model/{name}" for name, _ in model.named_buffers(remove_duplicate=False)}
            self._values, self._pieces = _own_pieces(tensors, buffers, copy)
        self._tables = snapshots_of(model, group, self._base)

    def write(self, group: Group, inspect: Inspection = lambda key, values: None) -> None:
        """Write the checkpoint.

        `inspect` sees all that is written, and may refuse it with a ShoalError.
        """
        target = self._target
        with taking_time(group), _writing(target):
            previous = Manifest.read(target) if (target / NAME).exists() else None
            # A new folder is filled under another name. An old one changes when its manifest does.
            staging = target if target.exists() else target.with_name(f".{target.name}.partial")
            if group.rank == 0 and staging != target:
                shutil.rmtree(staging, ignore_errors=True)
                staging.mkdir(parents=True)
        generation, paths = previous.generation + 1 if previous else 0, list[Path]()

        sealer, digests = ThreadPoolExecutor(2), dict[str, Future[str]]()

        def path_of(part: str) -> Path:
            """Return a file's path, and send the one before it to disk meanwhile."""
            digests.update({path.name: sealer.submit(_seal, path) for path in paths[-1:]})
            ending = f"{f'.{generation}' if generation else ''}.safetensors"
            paths.append(staging / f"rank-{group.rank:05}{part}{ending}")
            return paths[-1]

        def write_own_files() -> dict[str, Any]:
            with keeping_in_touch(group), _writing(target), sealer:
                report = self._write_files(path_of, inspect)
                digests.update({path.name: sealer.submit(_seal, path) for path in paths[-1:]})
                files = {name: each.result() for name, each in digests.items()}
                lower = [f for table in self._tables.values() for some in table.lower for f in some]
                for name in lower[group.rank :: group.size]:
                    assert self._base is not None
                    paths.append(staging / name)
                    files[name] = self._base.link(name, staging)
                return {**report, "files": files}

        try:
            reports = results_of(write_own_files, group)
            with taking_time(group), _writing(target):
                if group.rank == 0:
                    write_text(staging / NAME, self._manifest(generation, reports).to_json())
        except PeerError:
            raise  # The manifest may be there all the same.
        except ShoalError:
            with suppress(ShoalError):
                if Manifest.read(staging).generation == generation:
                    paths.clear()  # Only the last flush has failed.
            for path in paths:  # On a full disk, they would leave no room for the next attempt.
                path.unlink(missing_ok=True)
            with suppress(OSError):
                if staging != target:
                    staging.rmdir()
            raise
        with taking_time(group), _writing(target):
            if group.rank == 0:
                if staging != target:
                    staging.rename(target)
                    flush(target.parent)
                for stale in previous.files if previous else ():
                    (target / stale).unlink(missing_ok=True)

    def _write_files(self, path_of: Callable[[str], Path], inspect: Inspection) -> dict[str, Any]:
        pieces = {}
        if self._values:
            for key, values in self._values.items():
                inspect(key, values)
            with usual_mode(path_of("")) as path:
                save_file(self._values, path)
            pieces = {key: (path.name, *piece) for key, piece in self._pieces.items()}
        return {
            "pieces": pieces,
            "state": self._settings["state"] if self._settings else {},
            "tables": write_tables(self._tables, path_of, inspect),
        }

    def _manifest(self, generation: int, reports: list[dict[str, Any]]) -> Manifest:
        files = {name: digest for report in reports for name, digest in report["files"].items()}
        # Each stage knows only its own parameters' state.
        state = {name: fields for report in reports for name, fields in report["state"].items()}
        settings = self._settings and {**self._settings, "state": state}
        rows = joined_tables([report["tables"] for report in reports], self._tables)
        return Manifest(generation, files, _entries(reports), settings, rows, self._extra)


def _seal(path: Path) -> str:
    flush(path)
    return file_digest(path)


def _writing(folder: Path) -> AbstractContextManager[None]:
    return writing(f"the checkpoint {folder}", folder.parent, otherwise="")


def is_checkpoint_file(name: str) -> bool:
    return name == NAME or bool(
        re.fullmatch(r"rank-\d+(-table-\d+-\d+)?(\.\d+)?\.safetensors", name)
    )


def _as_json(value: Any, what: str) -> Any:
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise ShoalError(
            f"{what} cannot be saved: {error}; use numbers, strings, lists and dicts."
        ) from None


def _own_rows(key: str, tensor: Tensor, placement: Placement, is_shared: bool) -> range | None:
    """Return the rows of its part that this rank writes, if any. A scalar counts as one row."""
    rows = len(tensor) if tensor.dim() else 1
    if not (is_shared and placement.mesh and placement.here):
        return range(rows) if placement.is_first_replica() else None
    place, replicas = placement.replica()
    pieces = max(1, min(replicas, rows, -(-tensor.nbytes // _PIECE_BYTES)))
    own = (place + key_of(key)) % replicas
    return range(rows * own // pieces, rows * (own + 1) // pieces) if own < pieces else None


def _own_pieces(
    tensors: dict[str, Placed], buffers: Collection[str], copy: bool
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the values that this rank writes, on the CPU, and their places.

    Replicas share out all but the `buffers`, in which they may differ.
    """
    stored: dict[str, Tensor] = {}
    pieces, storages = {}, set()
    for key, (tensor, placement) in tensors.items():
        if (rows := _own_rows(key, tensor, placement, key not in buffers)) is None:
            continue
        offsets = [part.start for part in placement.index()]
        if offsets:
            tensor, offsets[0] = tensor.detach()[rows.start : rows.stop], offsets[0] + rows.start
        values = dense(tensor).to("cpu", copy=copy)
        if values.untyped_storage().data_ptr() in storages:  # safetensors refuses aliases.
            values = values.clone()
        storages.add(values.untyped_storage().data_ptr())
        stored[key] = torch.view_as_real(values) if values.is_complex() else values
        dtype = str(tensor.dtype).removeprefix("torch.")
        pieces[key] = dtype, list(placement.shape), offsets, list(tensor.shape)
    return stored, pieces


def _entries(reports: list[dict[str, Any]]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for report in reports:
        for key, (file, dtype, whole, offsets, shape) in report["pieces"].items():
            entry = entries.setdefault(key, Entry(dtype, whole, []))
            entry.pieces.append(Piece(file, offsets, shape))
    for key in (key for key, entry in entries.items() if not entry.is_filled()):
        raise ShoalError(f"only some of the replicas have {key}; step the optimizer on all ranks.")
    return entries
