"""A trained model inside another program, which takes up deltas while it answers."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from shoal.checkpoint import SavedWeights
from shoal.errors import ShoalError
from shoal.recipes.recsys.deltas import DELTA, Delta
from shoal.recipes.recsys.export import (
    SETTINGS,
    Design,
    Trained,
    read_settings,
    reading,
    recipe_in,
)
from shoal.recipes.recsys.recipe import TableRecipe
from shoal.sparse import Table
from shoal.sparse.storage import watch_forks
from shoal.training import RunFolder, read_options, saved_config


class Tally(dict[tuple[str, tuple[str, ...]], Any]):
    """Sums for the service's metrics, by their name and their labels or columns.

    A value is an array with a number for each of those, or one number that holds for each.
    """

    def add(self, other: "Tally") -> None:
        self.update({key: self[key] + sums if key in self else sums for key, sums in other.items()})


class TooLarge(ShoalError):
    """A request asks for more than the service allows."""


@dataclass
class Version:
    model: Any
    design: Any
    table: Table
    identity: str
    requests: int = 0
    """Those that it is answering."""


def recipe_at(folder: str) -> str:
    """Return the name of the recipe of a run, an export or a delta."""
    for name in (SETTINGS, DELTA):
        if (path := Path(folder).expanduser() / name).is_file():
            return recipe_in(read_settings(path))
    (run := RunFolder.named(Path(folder).expanduser())).latest_checkpoint()
    return str(read_options(run.config)[0])


class Predictor(ABC):
    """It is safe across threads and forks."""

    _RECIPE: ClassVar[type[TableRecipe[Any]]]
    _DESIGN: ClassVar[type[Design]]
    _ROUTE: ClassVar[str]
    _USAGE: ClassVar[str]
    """What a request looks like."""

    def __init__(self, folder: str | os.PathLike[str], *, memory_mb: float | None = None) -> None:
        trained = self._trained_in(path := Path(folder).expanduser())
        self._memory_mb = trained.memory_mb if memory_mb is None else memory_mb
        with reading(path):
            table, identity = trained.load_table(self._memory_mb)
            self._version = Version(
                self._ready(trained, table), trained.design, table, str(identity)
            )
        self._turns, self._applying = threading.Condition(), threading.Lock()
        watch_forks(self)

    def _trained_in(self, path: Path) -> Trained:
        if (path / SETTINGS).is_file():
            return Trained.in_export(path, self._DESIGN)
        if (path / DELTA).is_file():
            raise ShoalError(f"{path} is a delta; load the export that it follows, and apply it.")
        config = saved_config(self._RECIPE, run := RunFolder.named(path))
        return self._RECIPE(config, run.path).trained(SavedWeights(run.model_checkpoint()))

    def _ready(self, trained: Trained, table: Table) -> Any:
        """Return the model, ready to answer."""
        return trained.model(table)

    @contextmanager
    def _forking(self) -> Iterator[None]:
        """Leave the child with no delta half applied, and none of the parent's threads to await."""
        with self._applying:
            parent = os.getpid()
            yield
            if os.getpid() != parent:
                self._turns, self._version.requests = threading.Condition(), 0
                torch.set_num_threads(1)  # OpenMP would wait forever for its old team.

    @contextmanager
    def _current(self) -> Iterator[Version]:
        """Yield the present model, whose rows no delta changes meanwhile."""
        with self._turns:
            version = self._version
            version.requests += 1
        try:
            yield version
        finally:
            with self._turns:
                version.requests -= 1
                self._turns.notify_all()

    @property
    def identity(self) -> str:
        """A digest of the weights, by which a delta knows its base."""
        return self._version.identity

    def _details(self) -> dict[str, Any]:
        """Return what the service's /health says of the model."""
        return {"identity": self.identity}

    @abstractmethod
    def _answers(self, requests: list[dict[str, Any]], most: int) -> tuple[list[Any], Tally]:
        """Answer requests, each of at most `most` rows or items, as one batch."""

    @abstractmethod
    def _warm_up(self) -> None:
        """Compile now what the first requests would."""

    def apply(self, delta: str | os.PathLike[str]) -> None:
        """Take up what `shoal export --since` wrote. Calls go on, on the old or the new model.

        A delta that is damaged, or is for another model, is refused and changes nothing.
        """
        changes = Delta.read(Path(delta).expanduser())
        with self._applying:
            old, table = self._version, self._version.table
            if changes.base != old.identity:
                problem = "has been applied" if changes.identity == old.identity else "is not next"
                raise ShoalError(
                    f"the delta {changes.folder} {problem}: its base is the model {changes.base}, "
                    f"and this is {old.identity}; apply each delta once and in order, or load a "
                    "full export."
                )
            table._flush()  # In case the disk was full for the last one.
            trained = changes.open(self._DESIGN)
            none = {"id": np.empty(0, np.int64), "weight": np.empty((0, table.dim), trained.dtype)}
            with reading(changes.folder):
                pages = [none, *trained.pages()]
                ids, rows = (np.concatenate([page[name] for page in pages]) for name in none)
                patched = table._patched(ids, rows, changes.removed())
                model = self._ready(trained, patched)
            with self._turns:
                self._version = Version(model, trained.design, patched, changes.identity)
                self._turns.wait_for(lambda: not old.requests)
            patched._flush()


def require_top(top: Any, most: float = float("inf")) -> int:
    """Return how many of the best a caller wants, or refuse that."""
    if isinstance(top, bool) or not isinstance(top, int | np.integer) or top < 1:
        raise ShoalError(f"top is {top!r:.50}; give a whole number that is 1 or more.")
    if top > most:
        raise TooLarge(f"top is over {most:,}; ask for fewer, or raise --max-rows.")
    return int(top)
