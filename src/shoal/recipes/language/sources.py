"""Keeps what a run began with in its folder origin/, and finds it there or where it came from.

origin/model and origin/adapter are what was published. origin/run is a run folder with the one
checkpoint that this run began with, and so has an origin/ of its own. Weights are hard links.
"""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch

from shoal.checkpoint import Manifest
from shoal.data import (
    PretrainedModel,
    Stored,
    copy_files,
    exported_files,
    is_hub_name,
    kept_files,
    link_files,
)
from shoal.errors import ShoalError
from shoal.recipes.language.origin import Origin
from shoal.recipes.language.peft import Published
from shoal.writing import mark_needed

log = logging.getLogger("shoal")

Found = TypeVar("Found")


def digest_of_checkpoint(folder: Path) -> str:
    return hashlib.sha256(json.dumps(Manifest.read(folder).files).encode()).hexdigest()


def _digest_of_first_rows(weights: Mapping[str, Stored]) -> str:
    digest = hashlib.sha256()
    for name, stored in sorted(weights.items()):
        index = tuple(slice(0, 1) for _ in stored.shape[1:])
        row = stored.read((*index, *(slice(0, size) for size in stored.shape[-1:])))
        digest.update(name.encode() + row.to(torch.float32).numpy().tobytes())
    return digest.hexdigest()


def identified(origin: Origin, published: Published) -> Origin:
    """Return the origin with the addresses and the digests of what was published."""
    return replace(
        origin,
        base=published.named.address,
        model=published.model.address,
        model_digest=published.model.digest(),
        adapter=published.named.address if published.is_adapter else None,
        adapter_digest=published.adapter_digest(),
        first_rows=None,
    )


def hold(files: Collection[Path], folder: Path, run: Path, is_at_risk: bool) -> bool:
    """Link the files into `folder`, and return whether they are there.

    Without links, those that Shoal itself might delete are marked as needed, or else copied.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if (is_linked := link_files(files, folder)) or not is_at_risk:
        return is_linked
    with suppress(OSError):
        mark_needed(home := next(iter(files)).parent, run)
        log.info(f"{home} cannot be linked into the run, so it has to stay where it is")
        return False
    copy_files({file.name: file for file in files}, folder)
    return True


class Sources:
    """The weights and files that `origin` describes, for the run in the folder `run`."""

    def __init__(self, origin: Origin, run: Path | None) -> None:
        self._origin, self._run = origin, run

    def _kept(self, part: str) -> list[str]:
        found = self._run.glob(f"origin/{part}") if self._run else ()
        return [os.path.abspath(path) for path in found]

    def _first(
        self, key: str, places: Iterable[str | None], if_same: Callable[[str], Found | None]
    ) -> Found:
        """Return what the first of the places has that is as origin.json's `key` describes."""
        how = "are gone"
        for place in dict.fromkeys(filter(None, places)):
            try:
                if found := if_same(place):
                    return found
                how = "have changed"
            except ShoalError as error:
                if is_hub_name(place):
                    how = f"cannot be had ({str(error).rstrip('.')})"
        raise ShoalError(
            f"{self._run} needs the weights that it began with, in {vars(self._origin)[key]}, "
            f"which {how}; restore them, or if they moved, correct {key} in "
            f"{Path(self._run or '', 'origin.json')}."
        )

    def checkpoint(self) -> Path:
        def if_same(place: str) -> Path | None:
            return Path(place) if digest_of_checkpoint(Path(place)) == self._origin.digest else None

        return self._first("base", [*self._kept("run/checkpoints/*"), self._origin.base], if_same)

    def model(self, prefers_original: bool = False) -> PretrainedModel:
        """Return the published model, without any adapter."""
        if (origin := self._origin).first_rows:
            return self.published().model

        def if_same(place: str) -> PretrainedModel | None:
            model = PretrainedModel(place, "the model")
            if origin.model_digest:
                return model if model.digest() == origin.model_digest else None
            # Up to version 2, a run that began with another's checkpoint noted no digest of it.
            return model if model.settings == origin.config and model.weight_files else None

        own, named = self._kept("model"), [origin.model]
        named += [] if origin.is_checkpoint or origin.adapter else [origin.base]
        return self._first("model", [*named, *own] if prefers_original else [*own, *named], if_same)

    def published(self) -> Published:
        """Return the published model, under any adapter that came with it."""
        origin = self._origin

        def if_same_rows(place: str) -> Published | None:
            found = Published(place, "the model")
            rows = _digest_of_first_rows({**found.model.weights, **found.factors})
            return found if rows == origin.first_rows else None

        def if_same(place: str) -> Published | None:
            found = Published(place, "the adapter", model)
            return found if found.adapter_digest() == origin.adapter_digest else None

        if origin.first_rows:
            return self._first("base", [origin.base], if_same_rows)
        model = self.model()
        if not origin.adapter:
            return Published(model.address, "the model")
        return self._first("adapter", [*self._kept("adapter"), origin.adapter], if_same)

    def upgraded(self) -> Origin:
        """Return the origin. One of version 1 or 2 gets its digests, if its base is still there."""
        with suppress(ShoalError):
            if self._origin.first_rows:
                return identified(self._origin, self.published())
        return self._origin

    def files(self) -> dict[str, Path]:
        """Return the published files that are not weights. An adapter's go before its model's."""
        model, adapter = (self._files_of(part) for part in ("model", "adapter"))
        return model | {name: path for name, path in adapter.items() if not name.endswith(".md")}

    def _files_of(self, part: str) -> dict[str, Path]:
        for folder in self._kept(part):
            return kept_files(Path(folder), self._run or Path())
        origin = self._origin
        with suppress(ShoalError):
            if part == "adapter":
                return self.published().named.other_files() if origin.adapter else {}
            # The run may be a stranger's, and name any folder as its model.
            if origin.model and (model := PretrainedModel(origin.model)).settings == origin.config:
                return model.other_files()
        return {}

    def keep_published(self, folder: Path, run: Path, is_needed: bool, data: Iterable[str]) -> None:
        """Fill an origin/ with the published files, less the run's `data`, and local weights."""
        paths = [Path(path).resolve() for path in data]
        for part in ("model", "adapter"):
            files = self._files_of(part)
            for path in paths:  # One that holds them all is a folder around the model.
                files = {
                    n: p for n, p in files.items() if not p.resolve().is_relative_to(path)
                } or files
            copy_files(files, folder / part)
        try:
            published = self.published()
        except ShoalError:
            if is_needed:
                raise
            return
        parts = [("model", published.model, published.model.weight_files)]
        parts += [("adapter", published.named, published.adapter_files)] * published.is_adapter
        for part, home, weights in parts:
            if not is_hub_name(home.source):
                is_export = bool(exported_files(Path(home.source)))
                hold(weights, folder / part, run, is_needed and is_export)
