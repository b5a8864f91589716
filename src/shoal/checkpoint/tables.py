"""A model's tables in a checkpoint: pages of rows in no order, one to a file.

A large table is in layers. The lower ones are links to an earlier checkpoint's files, and the top
one has the ids that have changed or gone since.
"""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from shoal.checkpoint.manifest import Manifest
from shoal.distributed import Group, results_of, taking_time
from shoal.errors import ShoalError
from shoal.row_parameters import Contents, Page, RowParameters, tables
from shoal.writing import flush, usual_mode

Inspection = Callable[[str, torch.Tensor], None]

_FILE_BYTES = 16 << 20
# A smaller table is written whole, so that damage to a file costs only one checkpoint.
_LAYERED_BYTES = 8 << 20
_MOST_LAYERS = 64


class Base(NamedTuple):
    """A checkpoint that the model's tables were loaded from, or saved to."""

    folder: Path
    manifest: Manifest

    @classmethod
    def at(cls, folder: Path) -> "Base":
        return cls(folder, Manifest.read(folder))

    def is_there(self) -> bool:
        with suppress(ShoalError):
            return Manifest.read(self.folder).files == self.manifest.files and all(
                (self.folder / name).is_file() for name in self.manifest.files
            )
        return False

    def to_build_on(self, name: str, description: dict[str, Any]) -> dict[str, Any] | None:
        """Return the saved table, unless it is time to write the table whole."""
        saved = self.manifest.tables.get(name, {})
        if any(saved.get(field) != value for field, value in description.items()):
            return None
        sizes = [sum((self.folder / f).stat().st_size for f in each) for each in _layers(saved)]
        is_compact = sum(sizes[1:]) <= sizes[0] / 2 and len(sizes) < _MOST_LAYERS
        return saved if sizes[0] >= _LAYERED_BYTES and is_compact else None

    def link(self, name: str, folder: Path) -> str:
        """Give `folder` one of the files, and return its checksum."""
        try:
            os.link(self.folder / name, folder / name)
        except OSError:  # Another file system, or one that has no links.
            flush(shutil.copyfile(self.folder / name, folder / name))
        return self.manifest.files[name]


class Snapshot(NamedTuple):
    description: dict[str, Any]
    contents: Contents
    lower: list[list[str]]
    """The base's files that it lies on."""


def _layers(saved: Mapping[str, Any]) -> list[list[str]]:
    return saved.get("layers", [saved["files"]])


def _filled(pages: Iterator[Page]) -> Iterator[Page]:
    """Return the pages, with small ones of a kind joined."""
    held: dict[frozenset[str], list[Page]] = {}

    def joined(some: list[Page]) -> Page:
        return {name: np.concatenate([page[name] for page in some]) for name in some[0]}

    for page in pages:
        some = held.setdefault(frozenset(page), [])
        some.append(page)
        if sum(values.nbytes for each in some for values in each.values()) >= _FILE_BYTES:
            yield joined(held.pop(frozenset(page)))
    yield from map(joined, held.values())


def snapshots_of(model: torch.nn.Module, group: Group, base: Base | None) -> dict[str, Snapshot]:
    """Return this rank's pages of each table, which later steps do not change.

    Every rank calls it.
    """
    return {name: _snapshot(name, table, group, base) for name, table in tables(model).items()}


def _snapshot(name: str, table: RowParameters, group: Group, base: Base | None) -> Snapshot:
    description, taken = table._description(), list[Snapshot]()

    def take(base: Base | None) -> bool:
        saved = base.to_build_on(name, description) if base and base.is_there() else None
        contents = table._snapshot(group, saved["clock"] if saved else None)
        is_partial = contents.rows is not None
        taken.append(
            Snapshot(description, contents, _layers(saved) if saved and is_partial else [])
        )
        return bool(taken[-1].lower)

    # These are barriers too: no rank takes another step until every server has begun.
    if len(set(results_of(lambda: take(base), group))) > 1:
        results_of(lambda: take(None), group)
    return taken[-1]


def write_tables(
    snapshots: Mapping[str, Snapshot], path_of: Callable[[str], Path], inspect: Inspection
) -> dict[str, dict[str, Any]]:
    """Write this rank's pages, and describe each table with the files that hold them."""
    written = {}
    for place, (name, (description, contents, lower)) in enumerate(snapshots.items()):
        files, rows = [], 0
        for number, page in enumerate(_filled(contents.pages), sum(map(len, lower))):
            if "weight" in page:
                inspect(f"table/{name}", torch.from_numpy(page["weight"]))
                rows += len(page["weight"])
            with usual_mode(path_of(f"-table-{place}-{number:05}")) as path:
                save_file(page, path)
            files.append(path.name)
        rows = contents.rows or 0 if lower else rows
        written[name] = {**description, "clock": contents.clock, "rows": rows, "files": files}
    return written


def joined_tables(
    reports: list[dict[str, dict[str, Any]]], snapshots: Mapping[str, Snapshot]
) -> dict[str, dict[str, Any]]:
    """Return one description of each table, from every rank's."""
    joined = {}
    for name, first in reports[0].items():
        top = [file for report in reports for file in report[name]["files"]]
        layers = [*snapshots[name].lower, top]
        joined[name] = {
            **first,
            "clock": max(report[name]["clock"] for report in reports),
            "rows": sum(report[name]["rows"] for report in reports),
            "files": [file for layer in layers for file in layer],
            **({"layers": layers} if layers[1:] else {}),
        }
    return joined


def misfit(manifest: Manifest, tables: Mapping[str, RowParameters]) -> str | None:
    """Return why the saved tables do not suit these. One that keeps no state takes any rows."""
    for name in manifest.tables.keys() ^ tables.keys():
        return f"{'lacks' if name in tables else 'has'} the table {name}, unlike the model"
    for name, table in tables.items():
        saved, wanted = manifest.tables[name], table._description()
        for field in ("dim",) if wanted["optimizer"] == "sgd" else ("dim", "optimizer"):
            if saved[field] != wanted[field]:
                return f"has {name} with {field} {saved[field]}, and the model {wanted[field]}"
    return None


def saved_pages(
    folder: Path, saved: Mapping[str, Any], share: slice = slice(None)
) -> Iterator[Page]:
    """Return each id of a saved table once, as it last was, from a share of each layer's files."""
    later, layers = np.empty(0, np.int64), _layers(saved)
    for layer in reversed(layers):
        for file in layer[share]:
            page = load_file(folder / file)
            if len(later):
                ids = page["id"]
                is_latest = later[later.searchsorted(ids).clip(max=len(later) - 1)] != ids
                page = {name: values[is_latest] for name, values in page.items()}
            if "removed" not in page and len(page["id"]):
                yield page
        if layer is not layers[0]:
            ids_of_files = (safe_open(folder / file, "np").get_tensor("id") for file in layer)
            later = np.unique(np.concatenate([later, *ids_of_files]))


def read_tables(
    folder: Path, manifest: Manifest, tables: Mapping[str, RowParameters], group: Group
) -> None:
    for name, table in tables.items():
        shared = table._reset(manifest.tables[name]["clock"], group)
        with taking_time(group):
            share = slice(group.rank, None, group.size) if shared else slice(None)
            for page in saved_pages(folder, manifest.tables[name], share):
                table._restore(page)
