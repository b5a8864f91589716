"""Click-through prediction on tabular files."""

import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.checkpoint import SavedWeights
from shoal.data import Indices, Samples, cached, stamps
from shoal.data.tabular import (
    Corrections,
    Schema,
    TabularFile,
    Targets,
    column_name,
    describe,
    infer_schema,
    open_tabular,
    partition_keys,
    require_targets,
    revised_schema,
    tabular_files,
)
from shoal.ops.numba import Array
from shoal.random import normal
from shoal.recipes.ctr.builtin import generated_clicks
from shoal.recipes.ctr.config import CTRConfig
from shoal.recipes.ctr.data import Clicks, fitted, without_unrepeated
from shoal.recipes.ctr.metrics import area_under_curve, curves, measures
from shoal.recipes.ctr.mistakes import (
    require_both_classes,
    require_columns,
    require_known_histories,
    require_no_leak,
)
from shoal.recipes.ctr.model import (
    ClickModel,
    carried_over,
    output_of,
    row_width,
    with_earlier_scales,
)
from shoal.recipes.ctr.scoring import Unseen, left_out_of, write_scores
from shoal.recipes.recsys.deltas import export_delta
from shoal.recipes.recsys.export import Trained, export
from shoal.recipes.recsys.recipe import UsesServers
from shoal.report import Facts
from shoal.sparse import Table
from shoal.sparse.storage import SGD, compile_kernels
from shoal.training import Exporting, RunFolder, full_path, saved_config, weight_dtype

log = logging.getLogger("shoal")

_ROWS_FOR_UNSEEN = 10_000


class CTRRecipe(UsesServers):
    recipe_name = "ctr"
    config_type = CTRConfig
    prepares_only_to_train = True
    exports_deltas = True
    _class_weights: Array | None = None
    """Of a new run's training rows."""

    def _open(
        self, paths: Sequence[str], wanted: Sequence[str]
    ) -> tuple[list[TabularFile], object]:
        """The files, and what stands for them in the cache."""
        config, files = self.config, tabular_files(paths or [generated_clicks()])
        named = {Path(full_path(path)) for path in paths}
        keys = [partition_keys(file, named) if paths else {} for file in files]
        opened = [
            replace(open_tabular(f, config.format, wanted, config.slots, config.encoding), keys=k)
            for f, k in zip(files, keys, strict=True)
        ]
        return opened, [stamps(files), keys, config.format, config.slots, config.encoding]

    @cached_property
    def _earlier(self) -> Schema:
        """That of the run which this one resumes or starts from; or else only the labels."""
        config, labels = self.config, self.config.label
        goals = Schema(column_name(labels[0]), (), labels=labels if labels[1:] else ())
        weight, group_by = (name and column_name(name) for name in (config.weight, config.group_by))
        schema = goals if self.assets is None else Schema.load(self.assets)
        return replace(schema, weight=weight or None, group_by=group_by or None)

    @property
    def _is_new(self) -> bool:
        """Whether the run has yet to settle its columns."""
        return self.assets is None or self.init_checkpoint is not None

    def _guessed(self, files: list[TabularFile], key: object) -> Schema:
        """Return how to read the columns, as the first rows suggest."""
        earlier, given = self._earlier, _corrections(self.config)
        source = self.assets and saved_config(type(self), RunFolder(self.assets))
        before = _corrections(source) if isinstance(source, CTRConfig) else ()

        def infer(folder: Path) -> None:
            if self.assets is None:
                found = infer_schema(files, earlier, given)
            else:
                found = revised_schema(files, earlier, given, before)
            (folder / "guess.json").write_text(json.dumps(found.to_json()))

        guess = cached("columns", [key, earlier.to_json(), given, before], infer)
        return Schema.from_json(json.loads((guess / "guess.json").read_text()))

    @cached_property
    def schema(self) -> Schema:
        config, earlier = self.config, self._earlier
        if not self._is_new:
            return earlier
        files, key = self._open(config.data, _names_in(earlier))
        clicks, path = Clicks.of(files, self._guessed(files, key), key), files[0].path
        kept = {column.name for column in earlier.columns if column.kind != "skip"}
        if self.assets is None:
            clicks = Clicks.of(files, without_unrepeated(clicks), key)
        require_both_classes(clicks, path, of_each_label=self.assets is None)
        require_columns(clicks, path, kept, lenient=False)
        require_known_histories(clicks, path, kept)
        require_no_leak(clicks, path, [*map(column_name, config.allow_leak)])
        self._class_weights, held_out = clicks.class_weights, 0.0
        if config.val_split == "auto" and not config.val_data:
            held_out = min(config.val_share, config.val_limit / len(clicks))
        schema = with_earlier_scales(fitted(clicks, kept, _time_of(config), held_out), earlier)
        optional = {*clicks.summary["absent"], *(name for file in files for name in file.keys)}
        optional.update(left_out_of(files, schema, clicks.rows))
        columns = (replace(c, optional=c.optional or c.name in optional) for c in schema.columns)
        return replace(schema, columns=tuple(columns))

    def prepare(self) -> None:
        config = self.config
        if not config.data:
            log.info("The built-in data is a generated click log, and not a record of real clicks")
        advice = "as in the earlier run" if self.assets else "correct any with --columns NAME=KIND"
        advice = (
            "with --columns"
            if self.init_checkpoint and self.converts_checkpoint(self.init_checkpoint)
            else advice
        )
        log.info("\n".join([f"Columns ({advice}):", *describe(self.schema)]))
        # Servers find them compiled, and so meet their first deadline.
        dtype = str(weight_dtype(config)).removeprefix("torch.")
        compile_kernels(dtype, spills=config.table.memory_mb is not None)

    def save_assets(self, folder: Path) -> None:
        self.schema.save(folder)

    def samples(self, paths: Sequence[str]) -> Clicks:
        files, key = self._open(paths, _names_in(self.schema))
        clicks = Clicks.of(files, self.schema, key)
        if tuple(paths) == self.config.data:
            lacked = {
                name for name, rows in clicks.summary["absent"].items() if rows == len(clicks)
            }
            require_targets(self.schema, lacked, files[0])
        elif self._is_new or tuple(paths) not in (self.config.val_data, self.config.test_data):
            require_columns(clicks, files[0].path, _names_in(self.schema), lenient=True)
        others = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
        log.info(f"{files[0].path.name}{others} ({files[0].format}): {clicks.report()}")
        return replace(clicks, dropout=self.config.id_dropout, seed=self.config.seed)

    def latest_samples(self, samples: Samples, count: int) -> Indices | None:
        assert isinstance(samples, Clicks)
        return samples.latest(count)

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
            memory_mb=config.table.memory_mb,
            # A model that only scores leaves the optimizer's state on disk.
            **(config.table.rules(config.batch) if self._trains else {"optimizer": SGD()}),
        )
        return ClickModel(config.model, self.schema, table)

    def converts_checkpoint(self, checkpoint: Path) -> bool:
        old, new = ([c.name for c in each.features] for each in (self._earlier, self.schema))
        return old != new

    @cached_property
    def _start(self) -> Mapping[str, Tensor]:
        return (
            SavedWeights(self.init_checkpoint)
            if self.init_checkpoint and self.converts_checkpoint(self.init_checkpoint)
            else {}
        )

    def initial_value(
        self, name: str, shape: torch.Size, index: tuple[slice, ...], dtype: torch.dtype
    ) -> Tensor | float:
        if name in list(self._start):
            return carried_over(name, self._start[name], self.config, self._earlier, self.schema)[
                index
            ]
        if (
            self._class_weights is not None
            and (label := output_of(name, self.config.model)) is not None
        ):
            others, clicks = self._class_weights[label]
            return math.log(clicks / others) if clicks else 0.0
        if name == "shares":  # The linear term begins as the first label's.
            return torch.eye(shape[0], dtype=dtype, device="cpu")[0][index]
        if len(shape) < 2:
            return 0.0
        std = 0.01 if name == "number_vectors" else shape[1] ** -0.5
        return normal(self.config.seed, name, shape, index, std=std, dtype=dtype)

    def begin_step(self, model: nn.Module, step: int, steps: int) -> None:
        """At a constant rate, the last batches' noise would stay in common ids' vectors."""
        assert isinstance(model, ClickModel)
        if (table := self.config.table).optimizer == "wide_adagrad":
            model.ids.table.lr = replace(self.config.optim, lr=table.lr).learning_rate(step, steps)

    def loss(self, output: Tensor, targets: Tensor) -> dict[str, Tensor]:
        if targets.dim() == 1:
            labels = targets.to(output.dtype)
            return {"loss": F.binary_cross_entropy_with_logits(output, labels, reduction="sum")}
        labels, weights, _ = Targets.of(targets.to(output.dtype))
        logits = output.view_as(labels)
        each = F.binary_cross_entropy_with_logits(logits, labels, weights, reduction="none")
        return dict(zip(self._terms, each.sum(0), strict=True))

    def counts(self, targets: Tensor) -> dict[str, float]:
        if targets.dim() == 1:
            return {"loss": len(targets)}
        sums = Targets.of(targets.cpu().double()).weights.sum(0)
        return dict(zip(self._terms, sums.tolist(), strict=True))

    @property
    def _terms(self) -> list[str]:
        return [f"loss{suffix}" for suffix in self.schema.suffixes]

    def observe(self, output: Tensor, targets: Tensor) -> Tensor:
        return torch.column_stack([output, targets.to(output.dtype)])

    def _by_label(self, observations: Tensor) -> Iterator[tuple[str, Array, Array, Array, Array]]:
        """The suffix, and the logits, labels, weights and groups of the rows that count."""
        suffixes, logits = self.schema.suffixes, observations.numpy()
        labels, weights, groups = (x.numpy() for x in Targets.of(observations[:, len(suffixes) :]))
        for place, suffix in enumerate(suffixes):
            kept = weights[:, place] > 0
            yield (
                suffix,
                logits[kept, place],
                labels[kept, place],
                weights[kept, place],
                groups[kept],
            )

    def scores(self, observations: Tensor) -> dict[str, float | None]:
        scores: dict[str, float | None] = {}
        for suffix, logits, labels, weights, groups in self._by_label(observations):
            found = measures(logits, labels, weights)
            if self.schema.group_by:
                kept = ~np.isnan(groups[:, 0])
                numbers = np.unique(groups[kept], axis=0, return_inverse=True)[1].ravel()
                found["gauc"] = area_under_curve(logits[kept], labels[kept], weights[kept], numbers)
            scores |= {name + suffix: value for name, value in found.items()}
        return scores

    def report_figures(
        self, model: nn.Module, samples: Samples, observations: Any
    ) -> dict[str, Any]:
        unseen = self._unseen(model).add_samples(samples, _ROWS_FOR_UNSEEN)
        figures: dict[str, Any] = {"unseen": unseen.shares()}
        for suffix, logits, labels, weights, _ in self._by_label(observations):
            figures |= {name + suffix: c for name, c in curves(logits, labels, weights).items()}
        return figures

    def _unseen(self, model: nn.Module) -> Unseen:
        assert isinstance(model, ClickModel)
        return Unseen(self.schema, model.ids.table)

    def _report(self, unseen: Unseen) -> None:
        unseen.report(Facts.read(self.assets).figures.get("unseen", {}) if self.assets else {})

    def review_data(self, model: nn.Module, samples: Samples) -> None:
        self._report(self._unseen(model).add_samples(samples))

    def step_metrics(self, model: nn.Module, step: int) -> dict[str, Any]:
        assert isinstance(model, ClickModel)
        size = model.ids.table._mode.size
        return {"table_rows": size.rows, "table_bytes": size.bytes}

    def progress_lines(self, metrics: Mapping[str, Any]) -> list[str]:
        return [f"table: {metrics['table_rows']:,} rows, {metrics['table_bytes'] / 2**20:,.1f} MiB"]

    def predict_rows(
        self, model: nn.Module, paths: Sequence[str], out: Path, keep: Sequence[str]
    ) -> None:
        assert isinstance(model, ClickModel)
        files = self._open(paths, [column.name for column in self.schema.columns])[0]
        unseen = self._unseen(model)
        write_scores(model, self.schema, files, out, keep, unseen, {*map(Path, paths)})
        self._report(unseen)

    def export_model(self, weights: SavedWeights, folder: Path, how: Exporting) -> str:
        if how.since is None or how != Exporting(since=how.since):
            return super().export_model(weights, folder, how)
        export_delta(Trained.in_checkpoint(weights, self.config, self.schema), how.since, folder)
        return f"take it up with ClickPredictor.apply({str(folder)!r}), or shoal score --deltas"

    def write_export(self, weights: Mapping[str, Tensor], folder: Path) -> str:
        assert isinstance(weights, SavedWeights)
        export(Trained.in_checkpoint(weights, self.config, self.schema), folder)
        return f"load it with shoal.ClickPredictor({str(folder)!r})"


def _names_in(schema: Schema) -> list[str]:
    return [*schema.label_columns, *(column.name for column in schema.columns)]


def _time_of(config: CTRConfig) -> str | None:
    """Return the column that --time names, which is empty for none, or None to guess."""
    name = config.time and column_name(config.time)
    return "" if name == "none" else name


def _corrections(config: CTRConfig) -> tuple[str, ...]:
    """--time makes its column a time, unless --columns says how its dates are written."""
    time = _time_of(config)
    is_dated = time and (Corrections(config.columns).of(time) or "").startswith("date")
    return (*config.columns, f"{time}=time") if time and not is_dated else config.columns
