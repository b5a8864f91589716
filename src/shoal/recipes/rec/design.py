"""All of a next-item model but its weights, as a run and an export keep it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from shoal.data.tabular import Column, Schema
from shoal.recipes.rec.catalogue import Catalogue
from shoal.recipes.rec.config import ModelConfig
from shoal.recipes.rec.model import RecModel
from shoal.sparse import Table


@dataclass(frozen=True)
class RecDesign:
    config: ModelConfig
    schema: Schema
    """Its label is the column of items. It also has the time's, and those of the side tables."""
    catalogue: Catalogue
    repeats: bool

    RECIPE: ClassVar = "rec"

    @classmethod
    def at(cls, folder: Path, config: ModelConfig, repeats: bool) -> Self:
        """Open that of a run or an export."""
        return cls(config, Schema.load(folder), Catalogue.load(folder), repeats)

    @classmethod
    def load(cls, folder: Path, settings: Mapping[str, Any]) -> Self:
        return cls.at(folder, ModelConfig(**settings["model"]), settings["repeats"])

    def save(self, folder: Path) -> dict[str, Any]:
        self.schema.save(folder)
        self.catalogue.save(folder)
        return {"model": asdict(self.config), "repeats": self.repeats}

    @property
    def item(self) -> Column:
        return self.schema.column(self.schema.label)

    def build(self, table: Table) -> RecModel:
        return RecModel(self.config, self.catalogue, table, self.repeats)
