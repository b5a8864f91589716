"""Click-through prediction on tabular files."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.checkpoint import SavedWeights
from shoal.data import Samples, cached, stamps
from shoal.data.tabular import TabularFile, column_name, open_tabular, tabular_files
from shoal.distributed import Layout, Mesh, Place, failing_together, keeping_in_touch, results_of
from shoal.errors import PeerError, ShoalError
from shoal.random import normal
from shoal.recipes.ctr._auc import area_under_curve, curves
from shoal.recipes.ctr._builtin import generated_clicks
from shoal.recipes.ctr._config import CTRConfig
from shoal.recipes.ctr._data import Clicks
from shoal.recipes.ctr._export import export, trained_model
from shoal.recipes.ctr._inference import describe, infer_schema
from shoal.recipes.ctr._model import ClickModel, row_width
from shoal.recipes.ctr._namespace import Namespace
from shoal.recipes.ctr._schema import Schema
from shoal.recipes.ctr._scoring import write_scores
from shoal.sparse import Table
from shoal.sparse.service import Servers
from shoal.sparse.table import SGD, compile_kernels
from shoal.training import Recipe, full_path, weight_dtype

log = logging.getLogger("shoal")

# A trainer must give up on a server before its peers give up on the trainer.
_SERVER_TIMEOUT_SHARE = 0.8


class CTRRecipe(Recipe[CTRConfig]):
    _name = "ctr"
    config_type = CTRConfig

    _servers: Servers | None = None
    _trains = False

    def _check(self, layout: Layout) -> None:
        place = Place.from_environment()
        if place and place.local_size < place.size and self.config.local_servers():
            raise ShoalError(
                "servers that Shoal starts listen on loopback, and this run spans machines; start "
                "them with shoal serve, and give --servers HOST:PORT,..."
            )

    def _open(
        self, paths: Sequence[str], wanted: Sequence[str]
    ) -> tuple[list[TabularFile], object]:
        """The files, and what stands for them in the cache."""
        config, files = self.config, tabular_files(paths or [generated_clicks()])
        opened = [
            open_tabular(f, config.format, wanted, config.slots, config.encoding) for f in files
        ]
        return opened, [stamps(files), config.format, config.slots, config.encoding]

    @cached_property
    def schema(self) -> Schema:
        if self.assets is not None:
            return Schema.load(self.assets)
        config, label = self.config, column_name(self.config.label)
        files, key = self._open(config.data, [label])

        def infer(folder: Path) -> None:
            guessed = infer_schema(files, label, config.columns)
            (folder / "guess.json").write_text(json.dumps(guessed.to_json()))

        guess = cached("columns", [key, label, config.columns], infer) / "guess.json"
        schema = Schema.from_json(json.loads(guess.read_text()))
        return schema.scaled_to(Clicks.of(files, schema, key).rows)

    def prepare(self) -> None:
        if not self.config.data:
            log.info("The built-in data is a generated click log, and not a record of real clicks")
        advice = "as in the earlier run" if self.assets else "correct any with --columns NAME=KIND"
        log.info("\n".join([f"Columns ({advice}):", *describe(self.schema)]))
        # Servers find them compiled, and so meet their first deadline.
        compile_kernels(str(weight_dtype(self.config)).removeprefix("torch."))

    def save_assets(self, folder: Path) -> None:
        self.schema.save(folder)

    def _wanted(self) -> list[str]:
        return [self.schema.label, *(column.name for column in self.schema.columns)]

    def samples(self, paths: Sequence[str]) -> Clicks:
        files, key = self._open(paths, self._wanted())
        clicks = Clicks.of(files, self.schema, key)
        others = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
        log.info(f"{files[0].path.name}{others} ({files[0].format}): {clicks.report()}")
        return clicks

    @contextmanager
    def _connect(self, mesh: Mesh) -> Iterator[None]:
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
                        self._disconnect()
                raise
            with failing_together(mesh.group()):
                if mesh.rank == 0:
                    self._disconnect()

    def _reach(self, addresses: Any, token: str | None = None, namespace: str = "") -> Servers:
        timeout = _SERVER_TIMEOUT_SHARE * self.config.timeout
        return Servers(addresses, token=token, timeout=timeout, namespace=namespace)

    def _disconnect(self) -> None:
        namespace = Namespace(full_path(self.config.out or ""))
        if self.config.local_servers() is None and namespace.earlier():
            namespace.free(self._reach(self.config.servers))

    def build_model(self) -> ClickModel:
        config = self.config
        table = Table(
            row_width(config.model, config.table.dim),
            config.table.init,
            seed=config.seed,
            name="ids",
            dtype=weight_dtype(config),
            servers=self._servers,
            mode=config.mode if self._servers else "sync",
            geo_steps=config.geo_steps,
            # A model that only scores leaves the optimizer's state on disk.
            **(config.table.rules() if self._trains else {"optimizer": SGD()}),
        )
        return ClickModel(config.model, self.schema, table)

    def initial_value(
        self, name: str, shape: torch.Size, index: tuple[slice, ...], dtype: torch.dtype
    ) -> Tensor | float:
        if len(shape) < 2:
            return 0.0
        std = 0.01 if name == "number_vectors" else shape[1] ** -0.5
        return normal(self.config.seed, name, shape, index, std=std, dtype=dtype)

    def loss(self, output: Tensor, targets: Tensor) -> dict[str, Tensor]:
        labels = targets.to(output.dtype)
        return {"loss": F.binary_cross_entropy_with_logits(output, labels, reduction="sum")}

    def counts(self, targets: Tensor) -> dict[str, float]:
        return {"loss": len(targets)}

    def observe(self, output: Tensor, targets: Tensor) -> Tensor:
        return torch.stack([output, targets.to(output.dtype)], dim=1)

    def scores(self, observations: Tensor) -> dict[str, float | None]:
        return {"auc": area_under_curve(*observations.numpy().T)}

    def _figures(self, model: nn.Module, samples: Samples, observations: Any) -> dict[str, Any]:
        return curves(*observations.numpy().T)

    def step_metrics(self, model: nn.Module, step: int) -> dict[str, Any]:
        assert isinstance(model, ClickModel)
        size = model.ids.table._mode.size
        return {"table_rows": size.rows, "table_bytes": size.bytes}

    def _summary(self, metrics: Mapping[str, Any]) -> list[str]:
        return [f"table: {metrics['table_rows']:,} rows, {metrics['table_bytes'] / 2**20:,.1f} MiB"]

    def _predict(
        self, model: nn.Module, paths: Sequence[str], out: Path, keep: Sequence[str]
    ) -> None:
        assert isinstance(model, ClickModel)
        write_scores(model, self.schema, self._open(paths, self._wanted()[1:])[0], out, keep)

    def _export(self, weights: Mapping[str, Tensor], folder: Path) -> str:
        assert isinstance(weights, SavedWeights)
        model = trained_model(weights.folder, self.config, self.schema)
        export(model, self.config.model, self.schema, folder)
        return f"load it with shoal.ClickPredictor({str(folder)!r})"
