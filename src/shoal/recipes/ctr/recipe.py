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
from shoal.data import Indices, Samples, cached, file_digest, stamps
from shoal.data.tabular import (
    Block,
    Column,
    Corrections,
    Names,
    Schema,
    SideTable,
    TabularFile,
    Targets,
    as_typed,
    column_name,
    describe,
    infer_schema,
    lacking,
    ordering,
    parse_comparison,
    read_sides,
    require_targets,
    revised_schema,
    single_ids,
    tabular_files,
    with_sorted,
)
from shoal.errors import ShoalError, _suggest
from shoal.ops.numba import Array
from shoal.random import normal
from shoal.recipes.ctr.builtin import generated_clicks
from shoal.recipes.ctr.config import CTRConfig
from shoal.recipes.ctr.data import Clicks, fitted, without_unrepeated
from shoal.recipes.ctr.design import ClickDesign, stored_sides
from shoal.recipes.ctr.lookups import SEEN, Lookups, clicks_in
from shoal.recipes.ctr.metrics import area_under_curve, curves, measures
from shoal.recipes.ctr.mistakes import (
    require_both_classes,
    require_columns,
    require_known_histories,
    require_no_leak,
    require_no_totals,
)
from shoal.recipes.ctr.model import (
    ClickModel,
    carried_over,
    output_of,
    row_width,
    with_earlier_scales,
)
from shoal.recipes.ctr.scoring import Unseen, left_out_of, write_scores
from shoal.recipes.recsys.recipe import LATEST_EVENTS, TableRecipe, in_runs
from shoal.report import Facts
from shoal.training import RunFolder, saved_config

log = logging.getLogger("shoal")

_ROWS_FOR_UNSEEN = 10_000


class CTRRecipe(TableRecipe[CTRConfig]):
    recipe_name = "ctr"
    config_type = CTRConfig
    prepares_only_to_train = True
    usual_eval_every = 1000
    predictor_name = "ClickPredictor"
    _class_weights: Array | None = None
    """Of a new run's training rows."""

    def _built_in_data(self) -> Path:
        return generated_clicks()

    @property
    def design(self) -> ClickDesign:
        if self.assets and not self._is_new:
            return ClickDesign.at(self.assets, self.config.model)
        lookups = self._with_lookups(self.config.data, self.schema)[2]
        return ClickDesign(self.config.model, self.schema, lookups)

    @cached_property
    def _earlier(self) -> Schema:
        """That of the run which this one resumes or starts from; or else only the labels."""
        config = self.config
        weight, group_by = (name and column_name(name) for name in (config.weight, config.group_by))
        schema = self._goals() if self.assets is None else Schema.load(self.assets)
        return replace(schema, weight=weight or None, group_by=group_by or None)

    def _goals(self) -> Schema:
        """Return a schema with only the labels. A column may really be named like age>50."""
        labels = self.config.label
        whole, parsed = [*map(column_name, labels)], [*map(parse_comparison, labels)]
        if any(each[1:] for each in parsed):
            names = self._first_columns([each[0] for each in parsed] + whole)
            parsed = [(n,) if n in names else each for n, each in zip(whole, parsed, strict=True)]
        comparisons = tuple(parsed) if any(each[1:] for each in parsed) else ()
        return Schema(
            parsed[0][0], (), labels=labels if labels[1:] else (), comparisons=comparisons
        )

    def _first_columns(self, wanted: Sequence[str]) -> list[str]:
        files = self._open(self.config.data, wanted)[0]
        return next(([*block.columns] for file in files for block in file.blocks()), [])

    @cached_property
    def _joined(self) -> tuple[SideTable, ...]:
        """A new run's side tables, with all of their columns."""
        config, names = self.config, _names_in(self._earlier)
        taken = self._first_columns(names) if config.join else ()
        return tuple(read_sides(config.join, Corrections(config.columns), config.encoding, taken))

    def _sides_for(self, schema: Schema | None) -> tuple[SideTable, ...]:
        """Return the side tables, with only the columns that `schema` has a use for."""
        if self.assets and not self._is_new:
            return stored_sides(self.assets, self._earlier)
        if schema is None:
            return self._joined
        used = {*(column.name for column in schema.features), *schema.joins, *schema.history}
        return tuple(side.only(used) for side in self._joined)

    def _with_lookups(
        self, paths: Sequence[str], schema: Schema | None, is_new: bool = False
    ) -> tuple[list[TabularFile], object, Lookups]:
        """Return the files with their looked-up columns, their key in the cache, and the lookups.

        Without a `schema`, the columns have yet to be settled, and there are no histories.
        """
        config, known = self.config, schema or self._earlier
        files, key = self._open(paths, _names_in(known)[len(known.label_columns) * is_new :])
        lookups = Lookups(sides := self._sides_for(schema), None, config.model.history_length)
        if sides:
            key = [key, [(stamps(tabular_files([s.source])), s.names) for s in sides]]
        if schema and schema.history:
            is_training = tuple(paths) == config.data and not is_new
            earlier = self._earlier_events if is_training else self._latest_clicks
            clicks = clicks_in(lookups.apply(files, schema, is_new), key, schema, earlier)
            lookups = replace(lookups, clicks=clicks)
            key = [key, earlier and file_digest(earlier), lookups.length]
        return lookups.apply(files, known, is_new), key, lookups

    @cached_property
    def _latest_clicks(self) -> Path:
        """Each user's last clicks in training, with which other files' histories begin."""
        if self.assets and not self._is_new:
            return self.assets / LATEST_EVENTS
        _, key, lookups = self._with_lookups(self.config.data, self.schema)

        def write(folder: Path) -> None:
            assert lookups.clicks is not None
            lookups.clicks.save_latest(folder / LATEST_EVENTS, lookups.length)

        return cached("latest", [key, self.schema.to_json()], write) / LATEST_EVENTS

    def _with_raw_columns(self, schema: Schema, file: TabularFile) -> Schema:
        """Return a guessed schema with what --join and --history add to it."""
        config, columns = self.config, {column.name: column for column in schema.columns}
        first = next(file.blocks(), None) if config.join or config.history else None
        for side in self._joined:
            guessed = [columns[name] for name in side.names if name in columns]
            if guessed and all(column.note == "empty" for column in guessed):
                raise ShoalError(
                    f"{side.source} has nothing for the {side.key} of the first rows of "
                    f"{file.path}; check that both files spell it alike."
                )
            # When an item was released says nothing of when a row was logged.
            dated = (column.name for column in guessed if column.kind == "time")
            columns |= {name: Column(name, "skip", note="a side table's time") for name in dated}
        history: tuple[str, ...] = ()
        if config.history and first and Corrections(config.columns).of(SEEN) != "skip":
            history = _history_in(first, columns, config)
            new = Column(SEEN, "id", "|", spelling=columns[history[1]].spelling, uniform=True)
            if not columns.setdefault(SEEN, replace(new, shares=history[1])).shares:
                raise ShoalError(
                    f"--history makes the column {SEEN}, which the model has as another."
                )
        joins = tuple(side.key for side in self._joined)
        return replace(with_sorted(schema, columns), joins=joins, history=history)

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
        files, key, _ = self._with_lookups(config.data, None)
        guessed = self._with_raw_columns(self._guessed(files, key), files[0])
        files, key, _ = self._with_lookups(config.data, guessed)
        clicks, path = Clicks.of(files, guessed, key), files[0].path
        kept = {column.name for column in earlier.columns if column.kind != "skip"}
        if self.assets is None:
            clicks = Clicks.of(files, without_unrepeated(clicks), key)
        require_no_totals(clicks)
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
        super().prepare()

    def save_assets(self, folder: Path) -> None:
        self.design.save(folder)
        if self.schema.history:
            self._keep_earlier_events(folder)

    def samples(self, paths: Sequence[str]) -> Clicks:
        files, key, _ = self._with_lookups(paths, self.schema)
        clicks = Clicks.of(files, self.schema, key)
        if tuple(paths) == self.config.data:
            lacked = {
                name for name, rows in clicks.summary["absent"].items() if rows == len(clicks)
            }
            require_targets(self.schema, lacked, files[0])
        elif self._is_new or tuple(paths) not in (self.config.val_data, self.config.test_data):
            require_columns(clicks, files[0].path, _names_in(self.schema), lenient=True)
            require_no_totals(clicks)
        others = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
        log.info(f"{files[0].path.name}{others} ({files[0].format}): {clicks.report()}")
        config = self.config
        return replace(clicks, dropout=config.id_dropout, seed=config.seed, stored=self._stored())

    def _stored(self) -> tuple[str, ...]:
        """Return the data's fingerprints in the checkpoint, if they may have an earlier form."""
        run = RunFolder(str(self.assets))
        if self._is_new or not self.schema.time_columns or not run.saved_steps():
            return ()
        return tuple(run.latest_manifest().extra["fingerprints"].values())

    def latest_samples(self, samples: Samples, count: int) -> Indices | None:
        assert isinstance(samples, Clicks)
        return samples.latest(count)

    def build_model(self) -> ClickModel:
        width = row_width(self.config.model, self.config.table.dim)
        return ClickModel(self.config.model, self.schema, self._new_table("ids", width))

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
        """Decay the rows' rate, or the last batches' noise would stay in common ids' vectors."""
        assert isinstance(model, ClickModel)
        if self.config.table.optimizer == "wide_adagrad":
            model.ids.table.lr = self._table_rate(step, steps)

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
        """Yield the suffix, and the logits, labels, weights and groups of the rows that count."""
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

    def predict_rows(
        self, model: nn.Module, paths: Sequence[str], out: Path, keep: Sequence[str]
    ) -> None:
        assert isinstance(model, ClickModel)
        files = self._with_lookups(paths, self.schema, is_new=True)[0]
        unseen = self._unseen(model)
        write_scores(model, self.schema, files, out, keep, unseen, {*map(Path, paths)})
        self._report(unseen)

    def export_embeddings(self, model: nn.Module, column: str, out: Path) -> str:
        """Write the vectors of the ids in the training files, since a table keeps no text."""
        assert isinstance(model, ClickModel)
        single = {c.name: c for c in self.schema.id_columns if not c.separator}
        if (chosen := single.get(column_name(column))) is None:
            cure = _suggest(column, single) if single else "this model has none."
            raise ShoalError(f"--embeddings {column} is not a column with one id in a cell; {cure}")
        names = Names()
        for file in self._with_lookups(self.config.data, self.schema)[0]:
            for block in file.blocks():
                names.add_column(block, chosen, *single_ids(block, chosen))
        ids, texts = names.sorted()

        def vectors(places: Array) -> Tensor:
            rows = model.ids.table.pull(torch.from_numpy(ids[places] ^ chosen.key), read_only=True)
            return rows[:, : model.dim]

        self._write_vectors(out, column, as_typed(texts), in_runs(len(ids), vectors))
        return "it has the ids of the run's training files"


def _history_in(first: Block, columns: Mapping[str, Column], config: CTRConfig) -> tuple[str, ...]:
    """Return the user's, the item's and the time's columns, given a log's first rows."""
    user, item = map(column_name, str(config.history).split(":"))
    for name in (name for name in (user, item) if name not in first.columns):
        raise lacking(first.where(0), name, first.columns, "correct --history.")
    if SEEN in first.columns:
        raise ShoalError(
            f"{first.where(0)} has the column {SEEN}, which --history would make; rename it, or "
            f"use it with --columns {SEEN}=history:{item}."
        )
    if item not in columns or columns[item].kind != "id" or columns[item].separator:
        raise ShoalError(
            f"--history needs one id in each cell of {item}; give --columns {item}=id."
        )
    times = {name: c.times(first) for name, c in columns.items() if c.kind == "time"}
    named = _time_of(config)
    if len(order := ordering(times) if named is None else (named,) * (named in times)) != 1:
        raise ShoalError(
            "--history needs one column that says which rows are earlier; give --time."
        )
    return user, item, order[0]


def _names_in(schema: Schema) -> list[str]:
    return [*schema.label_columns, *(column.name for column in schema.columns)]


def _time_of(config: CTRConfig) -> str | None:
    """Return the column that --time names, which is empty for none, or None to guess."""
    name = config.time and column_name(config.time)
    return "" if name == "none" else name


def _corrections(config: CTRConfig) -> tuple[str, ...]:
    """Return --columns, with --time's column as a time unless they give its dates' order."""
    time = _time_of(config)
    is_dated = time and (Corrections(config.columns).of(time) or "").startswith("date")
    return (*config.columns, f"{time}=time") if time and not is_dated else config.columns
