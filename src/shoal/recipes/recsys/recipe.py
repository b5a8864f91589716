"""What the recipes with a table share: its servers, their files, and their exports."""

import json
import logging
import shutil
import socket
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from torch import Tensor, nn

from shoal.checkpoint import SavedWeights
from shoal.data import stamps
from shoal.data.tabular import (
    TabularFile,
    open_tabular,
    partition_keys,
    tabular_files,
    write_table,
)
from shoal.distributed import Layout, Mesh, Place, failing_together, keeping_in_touch, results_of
from shoal.errors import PeerError, ShoalError, _require_version
from shoal.ops.numba import Array
from shoal.recipes.recsys.config import TableRunConfig
from shoal.recipes.recsys.deltas import export_delta
from shoal.recipes.recsys.export import Design, Trained, export
from shoal.row_parameters import tables
from shoal.sparse import SGD, Table
from shoal.sparse.service import Servers
from shoal.sparse.storage import compile_kernels
from shoal.training import Exporting, Recipe, RunFolder, full_path, weight_dtype
from shoal.writing import write_text

log = logging.getLogger("shoal")

Config = TypeVar("Config", bound=TableRunConfig)

LATEST_EVENTS, _EARLIER_EVENTS = "histories.parquet", "earlier-histories.parquet"
_VERSION = 1
_VECTORS_AT_ONCE = 1 << 13
# A trainer must give up on a server before its peers give up on the trainer.
_SERVER_TIMEOUT_SHARE = 0.8


class Namespace:
    """The host and the folder. The folder records it, so that another host can free the table."""

    def __init__(self, folder: str) -> None:
        self.name = f"{socket.gethostname()}:{folder}"
        self._run = RunFolder(folder)
        self._record = self._run.namespace

    def earlier(self) -> str | None:
        """Return the name that an attempt has left without freeing its table."""
        try:
            fields = json.loads(self._record.read_bytes())
            _require_version(self._record, fields["version"], _VERSION)
            folder = Path(fields["namespace"].partition(":")[2])
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None
        # This folder may be a copy of one that is still training.
        is_copy = (folder / self._record.name).exists() and not folder.samefile(self._run.path)
        return None if is_copy else fields["namespace"]

    def claim(self, servers: Servers) -> None:
        self.free(servers)
        with self._run.writing():
            self._run.path.mkdir(parents=True, exist_ok=True)
            write_text(self._record, json.dumps({"version": _VERSION, "namespace": self.name}))

    def free(self, servers: Servers) -> None:
        for name in {self.name, self.earlier() or self.name}:
            servers._drop(name)
        with self._run.writing():
            self._record.unlink(missing_ok=True)


def in_runs(count: int, vectors: Callable[[Array], Tensor]) -> Iterator[tuple[int, Tensor]]:
    """Yield where each run of `count` places starts, and their vectors."""
    for start in range(0, count, _VECTORS_AT_ONCE):
        yield start, vectors(np.arange(start, min(start + _VECTORS_AT_ONCE, count)))


class TableRecipe(Recipe[Config]):
    """A recipe that reads tabular files into a model with one table."""

    exports_deltas = True
    predictor_name: str
    """The class that loads its exports."""
    _servers: Servers | None = None
    _trains = False

    @property
    @abstractmethod
    def design(self) -> Design: ...

    @abstractmethod
    def _built_in_data(self) -> Path: ...

    @property
    def _is_new(self) -> bool:
        """Whether the run has yet to settle its columns."""
        return self.assets is None or self.init_checkpoint is not None

    def _open(
        self, paths: Sequence[str], wanted: Sequence[str], cure: str | None = None
    ) -> tuple[list[TabularFile], object]:
        """Return the files, and what stands for them in the cache."""
        config, names = self.config, {*wanted}

        def opened(path: Path, keys: Mapping[str, str | None]) -> TabularFile:
            file = open_tabular(path, config.format, wanted, config.slots, config.encoding, cure)
            return replace(file, keys=keys)

        if earlier := self._opened.get(tuple(paths)):
            files, key = earlier
            return [f if f.suits(names) else opened(f.path, f.keys) for f in files], key
        found = tabular_files(paths or [self._built_in_data()])
        named = {Path(full_path(path)) for path in paths}
        keys_in = cache(partial(partition_keys, named=named))
        keys = [keys_in(file.parent) if paths else {} for file in found]
        files = [*map(opened, found, keys)]
        key = [stamps(found), keys, config.format, config.slots, config.encoding]
        self._opened[tuple(paths)] = files, key
        return list(files), key

    @cached_property
    def _opened(self) -> dict[tuple[str, ...], tuple[list[TabularFile], object]]:
        """What `_open` has found, by the paths. A run asks for the same ones several times."""
        return {}

    def _slow_kernels(self) -> list[str]:
        return ["matmul"]

    def prepare(self) -> None:
        # Servers find them compiled, and so meet their first deadline.
        dtype = str(weight_dtype(self.config)).removeprefix("torch.")
        compile_kernels(dtype, spills=self.config.table.memory_mb is not None)

    @property
    def _earlier_events(self) -> Path | None:
        """The users' latest events that this run began with, if it began from another."""
        if self.assets is None:
            return None
        path = self.assets / (LATEST_EVENTS if self._is_new else _EARLIER_EVENTS)
        return path if path.exists() else None

    def _keep_earlier_events(self, folder: Path) -> None:
        """Copy them into the run, which then resumes without the one that it began from."""
        if earlier := self._earlier_events:
            shutil.copyfile(earlier, folder / _EARLIER_EVENTS)

    def _write_vectors(
        self, out: Path, column: str, names: pa.Array, runs: Iterable[tuple[int, Tensor]]
    ) -> None:
        """Write the vectors that are not zeros. Each run of them starts at a place in `names`."""

        def parts() -> Iterator[list[list[Any]]]:
            for start, vectors in runs:
                kept = vectors.any(1).nonzero()[:, 0]
                yield [names.take(start + kept.cpu().numpy()).to_pylist(), vectors[kept].tolist()]

        number = pa.float64() if self.config.precision == "fp64" else pa.float32()
        write_table(out, [(column, names.type), ("embedding", pa.list_(number))], parts())

    def _new_table(self, name: str, width: int) -> Table:
        config = self.config
        return Table(
            width,
            config.table.init,
            seed=config.seed,
            name=name,
            dtype=weight_dtype(config),
            servers=self._servers,
            mode=config.mode if self._servers else "sync",
            geo_steps=config.geo_steps,
            memory_mb=config.table.memory_mb,
            # A model that only scores leaves the optimizer's state on disk.
            **(config.table.rules(config.batch) if self._trains else {"optimizer": SGD()}),
        )

    def _table_rate(self, step: int, steps: int) -> float:
        """Return the rows' learning rate, on the dense part's schedule."""
        return replace(self.config.optim, lr=self.config.table.lr).learning_rate(step, steps)

    def step_metrics(self, model: nn.Module, step: int) -> dict[str, Any]:
        (table,) = tables(model).values()
        assert isinstance(table, Table)
        return {"table_rows": table._mode.size.rows, "table_bytes": table._mode.size.bytes}

    def progress_lines(self, metrics: Mapping[str, Any]) -> list[str]:
        return [f"table: {metrics['table_rows']:,} rows, {metrics['table_bytes'] / 2**20:,.1f} MiB"]

    def trained(self, weights: SavedWeights) -> Trained:
        return Trained.in_checkpoint(weights, self.design, self.config.table.memory_mb)

    def export_model(self, weights: SavedWeights, folder: Path, how: Exporting) -> str:
        if how.since is None or how != Exporting(since=how.since):
            return super().export_model(weights, folder, how)
        export_delta(self.trained(weights), how.since, folder)
        call = f"{self.predictor_name}.apply({str(folder)!r})"
        return f"take it up with {call}, or shoal score --deltas"

    def write_export(self, weights: Mapping[str, Tensor], folder: Path) -> str:
        assert isinstance(weights, SavedWeights)
        export(self.trained(weights), folder)
        return f"load it with shoal.{self.predictor_name}({str(folder)!r})"

    def check_options(self, layout: Layout) -> None:
        place = Place.from_environment()
        if place and place.local_size < place.size and self.config.local_servers():
            raise ShoalError(
                "servers that Shoal starts listen on loopback, and this run spans machines; start "
                "them with shoal serve, and give --servers HOST:PORT,..."
            )

    @contextmanager
    def connect_servers(self, mesh: Mesh) -> Iterator[None]:
        count, self._trains = self.config.local_servers(), True
        namespace = Namespace(full_path(self.config.out or ""))
        with ExitStack() as stack:

            def arrange() -> Any:
                with keeping_in_touch(mesh.group()):
                    return start() if mesh.rank == 0 else None

            def start() -> Any:
                if not count:
                    namespace.claim(self._reach(self.config.servers))
                    return self.config.servers, None, namespace.name
                local = stack.enter_context(Servers.local(count))
                log.info(f"Started {count} server(s): {', '.join(local.addresses)}")
                return local.addresses, local.token, namespace.name

            if count != 0:
                self._servers = self._reach(*results_of(arrange, mesh.group())[0])
            try:
                yield
            except ShoalError as error:
                # After a lost peer the run is expected back, and the servers may be out of reach.
                if mesh.rank == 0 and not isinstance(error, PeerError):
                    with suppress(ShoalError):
                        self.release_servers()
                raise
            with failing_together(mesh.group()):
                if mesh.rank == 0:
                    self.release_servers()

    def _reach(self, addresses: Any, token: str | None = None, namespace: str = "") -> Servers:
        timeout = _SERVER_TIMEOUT_SHARE * self.config.timeout
        return Servers(
            addresses,
            token=token,
            timeout=timeout,
            namespace=namespace,
            insecure=self.config.insecure,
        )

    def release_servers(self) -> None:
        namespace = Namespace(full_path(self.config.out or ""))
        if self.config.local_servers() is None and namespace.earlier():
            namespace.free(self._reach(self.config.servers))
