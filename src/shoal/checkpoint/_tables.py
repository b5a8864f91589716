"""A model's tables in a checkpoint: pages of rows in no order, one to a file."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

from shoal._writing import usual_mode
from shoal.checkpoint._manifest import Manifest
from shoal.distributed import Group, failing_together
from shoal.parallel import Page, RowParameters

Snapshots = dict[str, tuple[dict[str, Any], Iterator[Page]]]
Inspection = Callable[[str, torch.Tensor], None]

_FILE_BYTES = 16 << 20


def _filled(pages: Iterator[Page]) -> Iterator[Page]:
    """The pages, with small ones of a kind joined."""
    held: dict[frozenset[str], list[Page]] = {}

    def joined(some: list[Page]) -> Page:
        return {name: np.concatenate([page[name] for page in some]) for name in some[0]}

    for page in pages:
        some = held.setdefault(frozenset(page), [])
        some.append(page)
        if sum(values.nbytes for each in some for values in each.values()) >= _FILE_BYTES:
            yield joined(held.pop(frozenset(page)))
    yield from map(joined, held.values())


def snapshots_of(tables: Mapping[str, RowParameters], group: Group) -> Snapshots:
    """Each table's description and this rank's pages, which later steps do not change."""
    started = {name: table._snapshot(group) for name, table in tables.items()}
    return {
        name: ({**tables[name]._description(), "clock": clock}, pages)
        for name, (clock, pages) in started.items()
    }


def write_tables(
    snapshots: Snapshots, path_of: Callable[[str], Path], inspect: Inspection
) -> dict[str, dict[str, Any]]:
    """Write this rank's pages, and describe each table with the files that hold them."""
    written = {}
    for place, (name, (description, pages)) in enumerate(snapshots.items()):
        files, rows = [], 0
        for number, page in enumerate(_filled(pages)):
            if "weight" in page:
                inspect(f"table/{name}", torch.from_numpy(page["weight"]))
                rows += len(page["weight"])
            with usual_mode(path_of(f"-table-{place}-{number:05}")) as path:
                save_file(page, path)
            files.append(path.name)
        written[name] = {**description, "rows": rows, "files": files}
    return written


def joined_tables(reports: list[dict[str, dict[str, Any]]]) -> dict[str, dict[str, Any]]:
    """One description of each table, from every rank's."""
    return {
        name: {
            **first,
            "clock": max(report[name]["clock"] for report in reports),
            "rows": sum(report[name]["rows"] for report in reports),
            "files": [file for report in reports for file in report[name]["files"]],
        }
        for name, first in reports[0].items()
    }


def misfit(manifest: Manifest, tables: Mapping[str, RowParameters]) -> str | None:
    """Why the saved tables do not suit these. One that keeps no state takes any rows."""
    for name in manifest.tables.keys() ^ tables.keys():
        return f"{'lacks' if name in tables else 'has'} the table {name}, unlike the model"
    for name, table in tables.items():
        saved, wanted = manifest.tables[name], table._description()
        for field in ("dim",) if wanted["optimizer"] == "sgd" else ("dim", "optimizer"):
            if saved[field] != wanted[field]:
                return f"has {name} with {field} {saved[field]}, and the model {wanted[field]}"
    return None


def read_tables(
    folder: Path, manifest: Manifest, tables: Mapping[str, RowParameters], group: Group
) -> None:
    for name, table in tables.items():
        files = manifest.tables[name]["files"]
        shared = table._reset(manifest.tables[name]["clock"], group)
        with failing_together(group):
            for file in files[group.rank :: group.size] if shared else files:
                table._restore(load_file(folder / file))
