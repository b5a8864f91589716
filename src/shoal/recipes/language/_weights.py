"""Where a language model's weights come from: a published model, another run, or the seed."""

import math
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from shoal.checkpoint import SavedWeights
from shoal.data import Index, Stored
from shoal.errors import ShoalError
from shoal.nn import Adapter, keep_only_adapters
from shoal.random import normal
from shoal.recipes.language._adapters import attach_adapters, keep_base_narrow
from shoal.recipes.language._config import LanguageConfig
from shoal.recipes.language._deltas import deltas_of
from shoal.recipes.language._origin import Origin, digest_of_checkpoint
from shoal.recipes.language._patterns import named_by
from shoal.recipes.language._peft import Published
from shoal.recipes.language._tokens import ROWS_GAIN, attach_rows, grown, rows_of
from shoal.training import Recipe, RunFolder, built_model, saved_config, weight_dtype

Config = TypeVar("Config", bound=LanguageConfig)


class StartsFromWeights(Recipe[Config]):
    _is_reference = False
    """Whether this builds the frozen model that preferences are measured against."""

    @property
    @abstractmethod
    def _vocab_size(self) -> int:
        """Rows of the embedding; before `prepare`, the size for a tokenizer that is trained."""

    @abstractmethod
    def _weights_of(self, published: Published) -> dict[str, Stored]:
        """Under the names of this recipe's model."""

    @abstractmethod
    def _fresh_value(
        self, name: str, shape: torch.Size, index: Index, dtype: torch.dtype
    ) -> Tensor | float:
        """As `initial_value`, for a tensor that the run is not given."""

    @property
    def _is_new(self) -> bool:
        return self.assets is None or self._source is not None

    @cached_property
    def _published(self) -> Published | None:
        """For a new run that starts from a published model."""
        source = self.config.init_from
        return Published(source) if source and self.assets is None else None

    @cached_property
    def origin(self) -> Origin:
        kept = (self.assets and Origin.read(self.assets)) or Origin()
        if self._source is not None:
            base, digest = str(self._source), digest_of_checkpoint(self._source)
            return replace(kept, date=Origin().date, base=base, is_checkpoint=True, digest=digest)
        if (published := self._published) is None:
            return kept
        return Origin(
            base=published.named.source,
            model=published.model.source,
            config=published.model.settings,
            generation=published.generation(),
            digest=None if self._is_planned else published.digest(),
        )

    @cached_property
    def _start(self) -> dict[str, Stored]:
        """The weights that the run began with, but for those that the seed gives."""
        origin = self.origin
        if self._published:
            return {} if self._is_planned else self._weights_of(self._published)
        if origin.base is None:
            if self.config.init_from:
                raise self._lost(self.config.init_from, "this run is too old to have noted")
            return {}
        if not origin.is_checkpoint:
            published = Published(origin.base, f"{self.assets} needs its first weights, and")
            if published.digest() != origin.digest:
                raise self._lost(origin.base, "have changed")
            return self._weights_of(published)
        if not (folder := Path(origin.base)).is_dir():
            raise self._lost(origin.base, "are gone")
        if digest_of_checkpoint(folder) != origin.digest:
            raise self._lost(origin.base, "have changed")
        return self._recipe_of(folder)._trained(SavedWeights(folder))

    def _lost(self, base: str, how: str) -> ShoalError:
        return ShoalError(
            f"{self.assets} needs the weights that it began with, in {base}, which {how}; restore "
            f"them, or if they moved, correct base in {Path(self.assets or '', 'origin.json')}."
        )

    def _recipe_of(self, checkpoint: Path) -> "StartsFromWeights[Config]":
        run = RunFolder.named(checkpoint)
        return type(self)(saved_config(type(self), run), run.path)  # type: ignore[arg-type]

    def _converts(self, checkpoint: Path) -> bool:
        source = self._recipe_of(checkpoint)
        grows = self.origin.vocab_size > source.origin.vocab_size
        return self.config._is_partial or source.config._is_partial or grows

    def _first(self, name: str, shape: torch.Size) -> Stored:
        """Return a weight as the run began with it, with rows for any new tokens."""
        if given := self._start.get(name):
            return grown(given, shape[0]) if self.origin.vocab_size and shape else given
        return Stored(shape, weight_dtype(self.config), partial(self._made, name, shape))

    def initial_value(
        self, name: str, shape: torch.Size, index: Index, dtype: torch.dtype
    ) -> Tensor | float:
        if ".lora." not in name:
            if name in self._start:
                return self._first(name, shape).read(index)
            return self._fresh_value(name, shape, index, dtype)
        if name.endswith(".lora.rows"):
            whole = torch.Size([self._vocab_size, shape[1]])
            weight = self._first(name.replace(".lora.rows", ".weight"), whole)
            return rows_of(weight, self.origin.token_rows)[index].to(dtype) / ROWS_GAIN
        if name.endswith("b"):
            return 0.0
        std = 1 / math.sqrt(3 * shape[-1])  # That of a linear layer's usual uniform values.
        return normal(self.config.seed, name, shape, index, std=std, dtype=dtype)

    def _adapt(self, model: nn.Module) -> None:
        if self.config.lora.rank:
            attach_adapters(model, self.config.lora, self.plan(), self.origin.adapts_shared)
        if self.origin.token_rows:
            attach_rows(model, self.origin.token_rows)
        if self.config._is_partial or self._is_reference:
            learned = set() if self._is_reference else named_by(self.config.train, model)
            keep_only_adapters(model, learned)
            keep_base_narrow(model, self._came_narrow(model) - learned)

    def _came_narrow(self, model: nn.Module) -> set[str]:
        if not (self._is_planned and self._published):
            return {name for name, stored in self._start.items() if stored.dtype == torch.bfloat16}
        settings = self._published.model.settings
        is_narrow = "bfloat16" in (settings.get("dtype"), settings.get("torch_dtype"))
        return {name for name, _ in model.named_parameters() if is_narrow and ".lora." not in name}

    def _trained(self, saved: SavedWeights) -> dict[str, Stored]:
        """All the weights at a checkpoint of this run, with any adapters merged into them."""
        own = {name: Stored(*saved.entry(name), partial(saved.part, name)) for name in saved}
        if not self.config._is_partial:
            return own
        model = built_model(self, outline=True)
        adapters = {p for m in model.modules() if isinstance(m, Adapter) for p in m.parameters()}
        tensors = [*model.named_parameters(), *model.named_buffers()]
        weights = {
            name: own.get(name) or self._first(name, x.shape)
            for name, x in tensors
            if x not in adapters and x.is_meta
        }
        return weights | {
            name: delta.added_to(weights[name]) for name, delta in deltas_of(model, saved).items()
        }

    def _made(self, name: str, shape: torch.Size, index: Index) -> Tensor:
        part = torch.empty([s.stop - s.start for s in index], dtype=weight_dtype(self.config))
        part[...] = self._fresh_value(name, shape, index, part.dtype)
        return part
