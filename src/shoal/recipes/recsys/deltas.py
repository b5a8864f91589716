"""A delta: the rows that have changed or gone since another export, and the whole dense part."""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pyarrow import parquet

from shoal.data.tabular import places_in
from shoal.errors import ShoalError
from shoal.ops.numba import Array
from shoal.recipes.recsys.export import (
    SETTINGS,
    Design,
    Identity,
    Trained,
    earlier_files,
    read_settings,
    reading,
    write_settings,
)
from shoal.row_parameters import Page
from shoal.sparse.service import to_batch
from shoal.writing import own_json, replacing_files

log = logging.getLogger("shoal")

DELTA, _REMOVED = "delta.json", "removed.parquet"


class Link(NamedTuple):
    """A delta's place in history. It is the same wherever the delta is moved or copied to."""

    written: float
    """In Unix time, or 0 for a delta of version 1."""
    base: str
    identity: str
    since: str
    """Where its base was, which tells apart those of version 1 between the same two models."""


class History:
    """What a set of deltas says of a model's past, in which a rollback makes a loop."""

    def __init__(self, links: Iterable[Link]) -> None:
        self._from, self._to = (
            defaultdict[str, list[Link]](list),
            defaultdict[str, list[Link]](list),
        )
        self._links = [*links]
        for link in self._links:
            self._from[link.base].append(link)
            self._to[link.identity].append(link)

    def _reached(self, identity: str, forwards: bool) -> set[Link]:
        """Return the links that come after a model, or else before it."""
        found, models = set[Link](), [identity]
        while models:
            new = {*(self._from if forwards else self._to)[models.pop()]} - found
            models += [link.identity if forwards else link.base for link in new]
            found |= new
        return found

    def is_undone(self, link: Link) -> bool:
        """Return whether a later delta is a rollback to this one's base."""
        later = {each for each in self._to[link.base] if each.written > link.written}
        return bool(later and later & self._reached(link.base, True))

    def leads_until(self, link: Link) -> float:
        """Return the time of the latest delta that this one is or leads to."""
        return max(each.written for each in (link, *self._reached(link.identity, True)))

    def last_to(self, identity: str) -> Link | None:
        return max(self._to[identity], default=None)

    def past_of(self, identity: str) -> set[Link]:
        """Return the links that a service with this model has no more use for."""
        if (last := self.last_to(identity)) is None:
            return set()
        older = {e for e in self._links if e.written < last.written}
        return older | {e for e in self._reached(identity, False) if e.written <= last.written}

    def ends(self) -> list[Link]:
        """Return a link to each model that no delta goes on from."""
        live = {e for e in self._links if not self.is_undone(e)}
        ends = (e for e in sorted(live) if not live.intersection(self._from[e.identity]) - {e})
        return [*{link.identity: link for link in ends}.values()]


@dataclass(frozen=True)
class Delta:
    folder: Path
    base: str
    """The identity of the model that it applies to."""
    identity: str
    link: Link
    settings: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "Delta":
        if not (path := folder / DELTA).is_file():
            raise ShoalError(f"{folder} is not a delta; write one with shoal export --since.")
        with reading(folder):
            settings = read_settings(path)
            ends = str(settings["base"]), str(settings["identity"])
            link = Link(float(settings.get("written", 0)), *ends, str(settings["base_paths"]))
            return cls(folder, *ends, link, settings)

    def open(self, kind: type[Design]) -> Trained:
        """Return its model, whose pages are the changed rows."""
        with reading(self.folder):
            if "files" not in self.settings:
                raise ValueError(f"{DELTA} has no checksums")
            return Trained.in_files(self.folder, self.settings, kind)

    def removed(self) -> Array:
        with reading(self.folder), parquet.ParquetFile(self.folder / _REMOVED) as file:
            return np.array(file.read(use_threads=False)["id"].to_numpy(), np.int64)

    def base_folder(self) -> Path:
        """Find the base where it was, or beside this delta.

        An old export is checked by its rows.
        """
        with reading(self.folder):
            named = [self.folder / path for path in self.settings["base_paths"]]
            others = [*named, *sorted(self.folder.resolve().parent.iterdir())]
        for folder in others:
            settings = own_json(folder / SETTINGS) or own_json(folder / DELTA)
            is_old = settings and "identity" not in settings and folder in named
            is_other = settings.get("base") != self.base  # A delta that changes nothing is no base.
            # Nor is the rollback that came after this one, though it leads to the same model.
            is_earlier = folder in named or settings.get("written", 0) <= self.link.written
            if is_old or (settings.get("identity") == self.base and is_other and is_earlier):
                return folder
        raise ShoalError(
            f"--since needs the export that {self.folder} follows, which was in {named[-1]}; put "
            "it beside that delta, or name a full export of the same model."
        )


def _end_of(folder: Path) -> Path:
    """Return the last of the deltas in a folder of them, and any other folder as it is."""
    if not folder.is_dir() or (folder / SETTINGS).is_file() or (folder / DELTA).is_file():
        return folder
    deltas = (Delta.read(path.parent) for path in sorted(folder.glob(f"[!.]*/{DELTA}")))
    folders = {delta.link: delta.folder for delta in deltas}
    ends = [folders[link] for link in History(folders).ends()]
    if ends[1:] or (folders and not ends):
        names = ", ".join(path.name for path in ends or folders.values())
        raise ShoalError(
            f"the deltas in --since {folder} have no one end ({names}); name the one that is "
            "served, or remove those that are not."
        )
    return ends[0] if ends else folder


def _chain(folder: Path) -> tuple[list[Delta], Path]:
    """Return the deltas from `folder` back to a full export, and that."""
    deltas, seen = list[Delta](), set[Path]()
    while not (folder / SETTINGS).is_file():
        if not (folder / DELTA).is_file() or folder.resolve() in seen:
            raise ShoalError(f"--since {folder} leads to no full export; name one, or its delta.")
        seen.add(folder.resolve())
        deltas.append(Delta.read(folder))
        folder = deltas[-1].base_folder()
    return deltas, folder


def _rows_after(
    deltas: list[Delta], export: Path, kind: type[Design]
) -> tuple[Trained, str, Array, Array]:
    """Return a chain's model, its identity, and its ids and its rows' hashes, each sorted."""
    full = Trained.in_export(export, kind)
    latest = deltas[0].open(kind) if deltas else full
    identity, later = Identity(latest.dense), np.empty(0, np.int64)
    ids, hashes = [later], [later]
    for delta in (*deltas, None):
        own = len(ids)
        for page in (delta.open(kind) if delta else full).pages():
            is_current = places_in(later, page["id"]) < 0
            ids.append(page["id"][is_current])
            hashes.append(identity.add({name: x[is_current] for name, x in page.items()}))
        if delta:
            later = np.unique(np.concatenate([later, delta.removed(), *ids[own:]]))
    if deltas and str(identity) != deltas[0].identity:
        raise ShoalError(
            f"the export that {deltas[0].folder} follows has been replaced; name a full export."
        )
    with reading(export):
        latest.require_identity(identity)
    return latest, str(identity), _sorted(ids), _sorted(hashes)


def _sorted(parts: list[Array]) -> Array:
    whole = np.concatenate(parts)
    parts.clear()
    whole.sort()
    return whole


def export_delta(trained: Trained, since: Path, folder: Path) -> None:
    given, since = since, _end_of(since)
    deltas, full = _chain(since)
    if folder.resolve() in {path.resolve() for path in (given, full, *(d.folder for d in deltas))}:
        raise ShoalError(f"--out {folder} is the export that the delta needs; name a new folder.")
    base, base_identity, ids, hashes = _rows_after(deltas, full, type(trained.design))
    if (base.row_width, base.dtype) != (trained.row_width, trained.dtype):
        raise ShoalError(f"{since} has rows of another width or precision; leave --since out.")
    identity, remains, changed = Identity(trained.dense), np.zeros(len(ids), bool), list[int]()

    def pages() -> Iterator[Page]:
        for page in trained.pages():
            places = places_in(ids, page["id"])
            remains[places[places >= 0]] = True
            is_changed = places_in(hashes, identity.add(page)) < 0
            changed.append(int(is_changed.sum()))
            if changed[-1]:
                yield {name: values[is_changed] for name, values in page.items()}

    with replacing_files(folder, earlier_files(folder / DELTA), last=DELTA) as staging:
        shape, removed = trained.write(staging, pages()), to_batch({"id": ids[~remains]})
        with parquet.ParquetWriter(staging / _REMOVED, removed.schema) as writer:
            writer.write_batch(removed)
        settings = {
            "identity": str(identity),
            "base": base_identity,
            "base_paths": [
                os.path.relpath(since.resolve(), folder.resolve()),
                str(since.resolve()),
            ],
            # After those that it follows, even if this machine's clock is behind.
            "written": round(max([time.time(), *(d.link.written + 1e-3 for d in deltas)]), 3),
            **shape,
        }
        write_settings(staging / DELTA, f"shoal-{trained.design.RECIPE}-delta", settings)
    log.info(f"Since {since}: {sum(changed):,} rows are new or changed, and {len(removed):,} gone")
