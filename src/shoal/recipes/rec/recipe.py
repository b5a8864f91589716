"""Next-item recommendation from a log of events."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from shoal.data import Samples
from shoal.data.tabular import (
    Corrections,
    Schema,
    as_typed,
    column_name,
    describe,
    places_in,
    read_sides,
    write_table,
)
from shoal.errors import ShoalError
from shoal.ops import IGNORED
from shoal.ops.numba import Array, uniforms
from shoal.random import key_of, normal
from shoal.recipes.rec import logs
from shoal.recipes.rec.catalogue import Catalogue, feature_schema
from shoal.recipes.rec.config import RecConfig
from shoal.recipes.rec.data import HeldOut, Histories, Stream
from shoal.recipes.rec.design import RecDesign
from shoal.recipes.rec.logs import EARLIER, END, TEST, TRAINING, VALIDATION, Log, Source
from shoal.recipes.rec.model import Draw, RecModel
from shoal.recipes.rec.ranking import best_items, hit_rate_and_ndcg, user_vectors
from shoal.recipes.recsys.recipe import LATEST_EVENTS, TableRecipe, in_runs

log = logging.getLogger("shoal")

_FEWEST_STEPS_BETWEEN_EVALUATIONS = 200
_USERS_AT_ONCE = 1024
_MANY_REPEATS = 0.05


class RecRecipe(TableRecipe[RecConfig]):
    recipe_name = "rec"
    config_type = RecConfig
    prepares_only_to_train = True
    predictor_name = "Recommender"
    higher_is_better = True

    def __init__(self, config: RecConfig, assets: Path | None) -> None:
        super().__init__(config, assets)
        self.best_metric = f"val_ndcg_{config.top}"

    def _built_in_data(self) -> Path:
        return logs.generated_events()

    @cached_property
    def _earlier(self) -> RecDesign | None:
        """That of the run which this one resumes or starts from."""
        if self.assets is None:
            return None
        return RecDesign.at(self.assets, self.config.model, self.config.repeats)

    def _source(self, part: int, paths: Sequence[str]) -> Source:
        config, earlier = self.config, self._earlier
        names = [*map(column_name, (config.user, config.item, config.time))]
        names = names[:2] if names[2] == "none" else names
        files, key = self._open(paths, names, logs.CURE)
        usual = next(iter(earlier.schema.time_columns), None) if earlier else None
        if part != TRAINING and self._is_new:
            usual = self._sources[0].columns.time
        columns = logs.EventColumns.guess(files, names, Corrections(config.columns), usual)
        return Source(part, files, key, columns)

    @cached_property
    def _sources(self) -> list[Source]:
        return [self._source(TRAINING, self.config.data)]

    @cached_property
    def _log(self) -> Log:
        config = self.config
        others = ((VALIDATION, config.val_data), (TEST, config.test_data))
        sources = [*self._sources, *(self._source(part, paths) for part, paths in others if paths)]
        return Log.of(sources, self._earlier_events)

    @cached_property
    def _bounds(self) -> Array:
        """(users, 5): where each part of each history starts, and the last one ends."""
        config = self.config
        if config.val_data or config.val_split == "before":
            return self._log.events.bounds
        if config.split == "time":
            for_test = 0 if config.test_data else config.test_share or config.val_share
            return logs.holding_out_latest(self._log, config.val_share, for_test)
        for_test = 0 if config.test_data else config.test_limit
        return logs.holding_out_last(self._log.events, config.val_limit, for_test)

    @cached_property
    def design(self) -> RecDesign:
        config, earlier = self.config, self._earlier
        if earlier and not self._is_new:
            return earlier
        _, item, time = columns = self._sources[0].columns
        corrections = Corrections(config.columns)
        sides = read_sides(
            config.join, corrections, config.encoding, [c.name for c in columns if c]
        )
        corrections.require_known(
            [c.name for c in columns if c] + [n for s in sides for n in s.names], self._log.path
        )
        features = feature_schema(sides, earlier.schema if earlier else Schema("", ()))
        ids, names = self._log.names("items")
        events = self._log.count_items(self._bounds[:, TRAINING], self._bounds[:, VALIDATION], ids)
        known = np.flatnonzero(events)
        for side in sides:
            if not (share := (places_in(side.ids, ids[known]) >= 0).mean()):
                raise ShoalError(
                    f"{side.source} has no {side.key} that {self._log.path} has; check that both "
                    "files spell it alike."
                )
            log.info(f"{Path(side.source).name} has {share:.1%} of the items to train on")
        own = ids[known], names.take(known), events[known]
        catalogue = Catalogue.of(*own, earlier.catalogue if earlier else None, sides, features)
        schema = Schema(item.name, (item, *filter(None, [time]), *features.columns))
        return RecDesign(config.model, schema, catalogue, config.repeats)

    @cached_property
    def _stream(self) -> Stream:
        """The users who have new events are trained on with what the earlier run kept of them."""
        bounds, config = self._bounds, self.config
        stops = np.array(bounds[:, VALIDATION])
        starts = np.where(bounds[:, TRAINING] < stops, bounds[:, EARLIER], stops)
        parts = self._log, self.design.catalogue, starts, stops
        return Stream(*parts, config.model.history_length, config.seed)

    def _held_out(self, of: Log, bounds: Array, part: int, limit: int) -> HeldOut | None:
        """Return some users' last events in a part, if any comes after another of the user's."""
        events, starts = bounds[:, part + 1] - 1, bounds[:, EARLIER]
        users = logs.some_users(of.events, (events >= bounds[:, part]) & (events > starts), limit)
        parts = of, self.design.catalogue, starts[users], events[users]
        length, repeats = self.config.model.history_length, self.config.repeats
        return HeldOut(*parts, length, repeats) if len(users) else None

    @cached_property
    def _splits(self) -> tuple[Stream, HeldOut, HeldOut | None]:
        config, path, bounds = self.config, self._log.path, self._bounds
        if (bounds[:, END] - bounds[:, EARLIER]).max() < 2:
            raise ShoalError(
                f"{path}: no {config.user} has more than one event, so there is no next item to "
                "learn; check --user, or give a longer log."
            )
        if np.count_nonzero(self.design.catalogue.popularity) < 2:
            raise ShoalError(
                f"{path}: the events to train on have only one {config.item}, so there is nothing "
                "to rank; check --item."
            )
        part = TRAINING if config.val_split == "before" else VALIDATION
        validation = self._held_out(self._log, bounds, part, config.val_limit)
        if validation and part == TRAINING and self._earlier:
            # The new day's own counts would tell popularity what is about to be asked.
            catalogue, earlier = self.design.catalogue, self._earlier.catalogue
            popularity = np.zeros(len(catalogue))
            popularity[catalogue.places(earlier.ids)] = earlier.popularity
            validation = replace(validation, catalogue=replace(catalogue, popularity=popularity))
        if validation is None and config.val_data:
            raise ShoalError(
                f"--val-data {config.val_data[0]} has no new event of a user who has an earlier "
                "one; give the events that follow those of --data."
            )
        if validation is None or not self._stream.targets:
            other = "time" if config.split == "last" else "last"
            raise ShoalError(
                f"{path}: users have too few events to hold some out by --split {config.split} "
                f"and train on the rest; give a longer log, or try --split {other}."
            )
        return self._stream, validation, self._held_out(self._log, bounds, TEST, config.test_limit)

    def own_splits(self) -> tuple[Samples, Samples, Samples | None]:
        return self._splits

    def samples(self, paths: Sequence[str]) -> Samples:
        """Return each user's last event in the files, to be told from the user's earlier ones."""
        if tuple(paths) == self.config.val_data:
            return self._splits[1]
        found = Log.of([self._source(TRAINING, paths)])
        log.info(found.report())
        if held := self._held_out(found, found.events.bounds, TRAINING, self.config.test_limit):
            return held
        raise ShoalError(
            f"{found.path}: no {self.config.user} has more than one event, so no item follows "
            "another; add the files with the users' earlier events."
        )

    def _slow_kernels(self) -> list[str]:
        return ["matmul"] if self.config.model.style == "two-tower" else ["matmul", "attention"]

    def prepare(self) -> None:
        config = self.config
        if not config.data:
            log.info("The built-in data is a generated log, and not a record of real events")
        log.info(self._log.report())
        stream, validation, test = self._splits
        schema = self.design.schema
        others = replace(schema, columns=schema.columns[1:])
        log.info("\n".join(["Columns (correct any with --columns):", *describe(others, "item")]))
        log.info(
            f"{len(self.design.catalogue):,} items; {len(validation.events):,} users for validation"
            + (f", and {len(test.events):,} for the test" if test else "")
        )
        if not config.repeats and (share := validation.share_of_repeats()) > _MANY_REPEATS:
            log.warning(
                f"Warning: {share:.0%} of the held-out items are ones that their user has seen, "
                "which are never recommended; if they may be, give --repeats"
            )
        epoch = -(-len(stream) // config.batch)
        self.usual_eval_every = max(epoch, _FEWEST_STEPS_BETWEEN_EVALUATIONS)
        super().prepare()

    def save_assets(self, folder: Path) -> None:
        self.design.save(folder)
        self._keep_earlier_events(folder)
        # An item that only held-out events have has no name here, so the next run cannot learn it.
        kept = self.config.model.history_length, self.design.catalogue.ids
        self._log.events.save_latest(folder / LATEST_EVENTS, *kept)

    def throughput_unit(self) -> tuple[str, int]:
        return "events", self.config.model.history_length

    def build_model(self) -> RecModel:
        return self.design.build(self._new_table("items", self.config.table.dim))

    def initial_value(
        self, name: str, shape: torch.Size, index: tuple[slice, ...], dtype: torch.dtype
    ) -> Tensor | float:
        if len(shape) < 2:
            return float(name.endswith("norm.weight"))
        return normal(self.config.seed, name, shape, index, std=0.05, dtype=dtype)

    @cached_property
    def _sampler(self) -> tuple[Array, Array]:
        """The items that training meets, and the running sum of their chances to be drawn."""
        stream = self._stream
        counts = self._log.count_items(stream.starts, stream.stops, stream.catalogue.ids)
        chances = counts[met := np.flatnonzero(counts)] ** 0.5
        return met, np.append(0, (chances / chances.sum()).cumsum())

    def _draw(self, step: int) -> Draw:
        """Draw one negative from each of as many equal strata, by the seed and the step alone."""
        (met, sums), config = self._sampler, self.config
        chosen, weights = np.arange(len(met)), np.ones(len(met))
        if (count := config.negatives) < len(met):
            strata = np.arange(count)
            points = strata + uniforms(strata, key_of(config.seed, "negatives", step), 1)[:, 0]
            drawn = sums[1:-1].searchsorted(points / count, "right")
            chosen, times = np.unique(drawn, return_counts=True)
            weights = times / (count * (sums[chosen + 1] - sums[chosen]))
        hidden = config.id_dropout if len(self.design.catalogue.feature_ids) else 0
        return Draw(met[chosen], np.log(weights), hidden, key_of(config.seed, "hidden", step))

    def begin_step(self, model: nn.Module, step: int, steps: int) -> None:
        assert isinstance(model, RecModel)
        model.draw, model.items.table.lr = self._draw(step), self._table_rate(step, steps)

    def loss(self, output: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"loss": output[:, 0].sum() if output.dim() else output}

    def observe(self, output: Tensor, targets: Tensor) -> Tensor:
        """Return each user's rank by the model and by popularity, and if that stood in for it."""
        ranks, popular = output[:, 1], targets[targets != IGNORED].to(output.dtype)
        return torch.stack([ranks.where(ranks >= 0, popular), popular, ranks < 0], 1)

    def scores(self, observations: Tensor) -> dict[str, float | None]:
        top, found = self.config.top, dict[str, float | None]()
        *rankings, is_unknown = observations.numpy().T
        if is_unknown.all():  # As at step 0, when no item has a row. The sum of no losses is 0.
            found["loss"] = None
        for by, ranks in zip(("", "popular_"), rankings, strict=True):
            # Sorted, the sums do not depend on which rank had which user.
            found[f"{by}hr_{top}"], found[f"{by}ndcg_{top}"] = hit_rate_and_ndcg(
                np.sort(ranks), top
            )
        return found

    def _users_in(self, paths: Sequence[str]) -> tuple[pa.Array, Iterator[tuple[int, Histories]]]:
        """Return the files' users, and where each run of them starts, with their histories."""
        found = Log.of([self._source(TRAINING, paths)], names_users=True)
        log.info(found.report())
        bounds, catalogue = found.events.bounds, self.design.catalogue
        runs = (
            (
                start,
                Histories.between(found, catalogue, *bounds[start:][:_USERS_AT_ONCE, [0, -1]].T),
            )
            for start in range(0, len(bounds), _USERS_AT_ONCE)
        )
        return as_typed(found.names("users")[1]), runs

    def predict_rows(
        self, model: nn.Module, paths: Sequence[str], out: Path, keep: Sequence[str]
    ) -> None:
        assert isinstance(model, RecModel)
        if keep:
            raise ShoalError("rec writes rows for each user, not for each event; leave --keep out.")
        (users, runs), items, impersonal = self._users_in(paths), model.catalogue.own_ids, []
        if self.config.table.memory_mb is None:
            model.keep_vectors()

        def parts() -> Iterator[list[list[Any]]]:
            for start, past in runs:
                best = best_items(model, past, self.config.top)
                impersonal.append(np.count_nonzero(~best.is_personal))
                rows, ranks = where = np.nonzero(best.scores > -np.inf)
                names = users.take(start + rows), items.take(best.items[where])
                columns = names[0], ranks + 1, names[1], best.scores[where]
                yield [column.tolist() for column in columns]

        kinds = [("user", users.type), ("rank", "i8"), ("item", items.type), ("score", "f8")]
        write_table(out, kinds, parts())
        if count := sum(impersonal):
            log.warning(
                f"{count:,} of {len(users):,} users have no item that the model knows, and get the "
                "popular ones"
            )

    def export_embeddings(self, model: nn.Module, column: str, out: Path) -> str:
        assert isinstance(model, RecModel)
        config, (catalogue, name) = self.config, (model.catalogue, column_name(column))
        if name == column_name(config.item):
            names, runs = catalogue.own_ids, in_runs(len(catalogue), model.vectors)
        elif name == column_name(config.user):
            names, histories = self._users_in(config.data)
            runs = ((start, user_vectors(model, past)) for start, past in histories)
        else:
            raise ShoalError(
                f"--embeddings {column} has no vectors; name {config.item} or {config.user}."
            )
        self._write_vectors(out, column, names, runs)
        return "an item's score is the inner product of its vector and the user's"
