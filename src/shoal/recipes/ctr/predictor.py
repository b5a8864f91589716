"""Scores rows inside another program."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shoal.checkpoint import SavedWeights
from shoal.data.tabular import DATES, Rows, Schema, block_of, require_keys
from shoal.errors import ShoalError
from shoal.ops.numba import Array
from shoal.recipes.ctr.config import CTRConfig
from shoal.recipes.ctr.model import ClickModel
from shoal.recipes.ctr.recipe import CTRRecipe
from shoal.recipes.ctr.scoring import score_rows
from shoal.recipes.recsys.deltas import DELTA, Delta
from shoal.recipes.recsys.export import SETTINGS, Identity, Trained, reading
from shoal.sparse import SGD, Table
from shoal.sparse.storage import watch_forks
from shoal.training import RunFolder, saved_config

# Is shown the rows that were scored, and their scores.
Observer = Callable[[Schema, Table, Rows, Array], None]


@dataclass
class _Version:
    model: ClickModel
    schema: Schema
    identity: str
    requests: int = 0
    """Those that are being scored by it."""


def _trained_in(path: Path) -> Trained:
    if (path / SETTINGS).is_file():
        return Trained.in_export(path)
    if (path / DELTA).is_file():
        raise ShoalError(f"{path} is a delta; load the export that it follows, and apply it.")
    config = saved_config(CTRRecipe, run := RunFolder.named(path))
    assert isinstance(config, CTRConfig)
    weights = SavedWeights(run.model_checkpoint())
    return Trained.in_checkpoint(weights, config, Schema.load(run.path))


class ClickPredictor:
    """A trained ctr model, from a run folder or an export. It is safe across threads and forks.

    Rows past `memory_mb` live on disk. By default that is the run's --table.memory-mb.
    """

    def __init__(self, folder: str | os.PathLike[str], *, memory_mb: float | None = None) -> None:
        trained = _trained_in(path := Path(folder).expanduser())
        with reading(path):
            memory_mb = trained.memory_mb if memory_mb is None else memory_mb
            dtype, identity = getattr(torch, trained.dtype), Identity(trained.dense)
            table = Table(trained.row_width, optimizer=SGD(), dtype=dtype, memory_mb=memory_mb)
            for page in trained.pages():
                identity.add(page)
                table._restore({**page, "last_step": np.zeros(len(page["id"]), np.int32)})
            trained.require_identity(identity)
            self._version = _Version(trained.model(table), trained.schema, str(identity))
        self._turns, self._applying = threading.Condition(), threading.Lock()
        watch_forks(self)

    @contextmanager
    def _forking(self) -> Iterator[None]:
        """No delta is half applied in the child, and it waits for none of the parent's threads."""
        with self._applying:
            parent = os.getpid()
            yield
            if os.getpid() != parent:
                self._turns, self._version.requests = threading.Condition(), 0
                torch.set_num_threads(1)  # OpenMP would wait forever for its old team.

    @property
    def columns(self) -> list[str]:
        """The columns that the model reads."""
        return [column.name for column in self._version.schema.features]

    @property
    def labels(self) -> list[str]:
        """What it predicts, in the order of the scores."""
        return [*self._version.schema.labels] or [self._version.schema.label]

    @property
    def identity(self) -> str:
        """A digest of the weights, by which a delta knows its base."""
        return self._version.identity

    def score(self, rows: Any) -> NDArray[np.float64]:
        """Each row's probability of a click; with several labels, (rows, labels).

        `rows` is a list of dicts, a dict of columns, a pandas DataFrame or an Arrow table. None
        and NaN are missing values, and a list is several ids. A row's dict may leave a column out,
        but one that the model needs must be in some row.
        """
        return self._score(rows, [rows])

    def _score(self, rows: Any, requests: Sequence[Any], observe: Observer | None = None) -> Array:
        """`rows` are those of all the `requests`, each of which must have the needed columns."""
        with self._turns:
            version = self._version
            version.requests += 1
        try:
            schema = version.schema
            block = block_of(rows, [column.name for column in schema.features])
            if not block.rows:
                return np.empty((0, len(schema.labels)) if schema.labels else 0)
            schema.absent_from(block, allowed=False)
            for request in requests if block.sparse else ():
                require_keys(request, [c.name for c in schema.features if not c.optional])
            scores = score_rows(version.model, schema, read := schema.raw_rows(block))
            if observe:
                observe(schema, version.model.ids.table, read, scores)
            return scores
        finally:
            with self._turns:
                version.requests -= 1
                self._turns.notify_all()

    def _warm_up(self) -> None:
        """Compile now what the first requests would."""
        schema = self._version.schema
        row: dict[str, Any] = dict.fromkeys(self.columns) | {
            c.name: "2000-01-01" if c.spelling in DATES else "1" for c in schema.id_columns
        }
        for count in (1, 300):
            self.score([row | {c.name: [0.5] * c.width for c in schema.number_columns}] * count)

    def apply(self, delta: str | os.PathLike[str]) -> None:
        """Take up what `shoal export --since` wrote. Scoring goes on, by the old or the new model.

        A delta that is damaged, or is for another model, is refused and changes nothing.
        """
        changes = Delta.read(Path(delta).expanduser())
        with self._applying:
            old, table = self._version, self._version.model.ids.table
            if changes.base != old.identity:
                problem = "has been applied" if changes.identity == old.identity else "is not next"
                raise ShoalError(
                    f"the delta {changes.folder} {problem}: its base is the model {changes.base}, "
                    f"and this is {old.identity}; apply each delta once and in order, or load a "
                    "full export."
                )
            table._flush()  # In case the disk was full for the last one.
            trained = changes.trained
            none = {"id": np.empty(0, np.int64), "weight": np.empty((0, table.dim), trained.dtype)}
            with reading(changes.folder):
                pages = [none, *trained.pages()]
                ids, rows = (np.concatenate([page[name] for page in pages]) for name in none)
                model = trained.model(patched := table._patched(ids, rows, changes.removed()))
            with self._turns:
                self._version = _Version(model, trained.schema, changes.identity)
                self._turns.wait_for(lambda: not old.requests)
            patched._flush()
