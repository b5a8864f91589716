"""All of a click model but its weights, as a run and an export keep it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from shoal.data.tabular import COLUMNS, EVENT, Schema, SideTable, in_order, stored_events
from shoal.recipes.ctr.config import ModelConfig
from shoal.recipes.ctr.lookups import SEEN, Lookups
from shoal.recipes.ctr.model import ClickModel
from shoal.recipes.recsys.recipe import LATEST_EVENTS
from shoal.sparse import Table


def stored_sides(folder: Path, schema: Schema) -> tuple[SideTable, ...]:
    return tuple(SideTable.load(_side_file(folder, n), key) for n, key in enumerate(schema.joins))


def _side_file(folder: Path, number: int) -> Path:
    return folder / f"join-{number}.parquet"


@dataclass(frozen=True)
class ClickDesign:
    config: ModelConfig
    schema: Schema
    lookups: Lookups

    RECIPE: ClassVar = "ctr"

    @classmethod
    def at(cls, folder: Path, config: ModelConfig) -> Self:
        """Open that of a run or an export."""
        schema, clicks = Schema.load(folder), None
        if schema.history:
            events = [np.empty(0, EVENT), *stored_events(folder / LATEST_EVENTS)]
            clicks = in_order(np.concatenate(events), 1)
        lookups = Lookups(stored_sides(folder, schema), clicks, config.history_length)
        return cls(config, schema, lookups)

    @classmethod
    def load(cls, folder: Path, settings: Mapping[str, Any]) -> Self:
        design = cls.at(folder, ModelConfig(**settings["model"]))
        if design._column_keys() != settings["column_keys"]:  # An older export's only check.
            raise ValueError(f"{COLUMNS} has other columns than were exported")
        return design

    def save(self, folder: Path) -> dict[str, Any]:
        self.schema.save(folder)
        for number, side in enumerate(self.lookups.sides):
            side.save(_side_file(folder, number))
        if self.lookups.clicks:
            self.lookups.clicks.save_latest(folder / LATEST_EVENTS, self.lookups.length)
        return {"model": asdict(self.config), "column_keys": self._column_keys()}

    def _column_keys(self) -> dict[str, int]:
        return {column.name: column.key for column in self.schema.id_columns}

    @cached_property
    def inputs(self) -> dict[str, bool]:
        """The columns that come from a request, and whether it must have each."""
        own = [column for column in self.schema.features if column.name not in self.lookups.added]
        needed = {column.name: not column.optional for column in own}
        return needed | dict.fromkeys(self.lookups.keys(self.schema), True)

    @cached_property
    def readable(self) -> list[str]:
        """Those, and what a request may say of a history that would be looked up."""
        more = (self.schema.history[2], SEEN) if self.schema.history else ()
        return [*dict.fromkeys([*self.inputs, *more])]

    def build(self, table: Table) -> ClickModel:
        return ClickModel(self.config, self.schema, table)
