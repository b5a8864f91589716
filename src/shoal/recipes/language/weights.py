"""Where a language model's weights come from: a published model, another run, or the seed."""

import math
import os
import shutil
from abc import abstractmethod
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from shoal.checkpoint import Manifest, SavedWeights
from shoal.data import Index, Stored, known_digest
from shoal.errors import ShoalError
from shoal.nn import SCALES, Adapter, keep_only_adapters
from shoal.random import normal
from shoal.recipes.language.adapters import attach_adapters, keep_in_bf16, named_by
from shoal.recipes.language.config import LanguageConfig
from shoal.recipes.language.deltas import Deltas, deltas_of, one_after_another
from shoal.recipes.language.origin import Origin
from shoal.recipes.language.peft import Published, Quantization
from shoal.recipes.language.sources import Sources, digest_of_checkpoint, hold, identified
from shoal.recipes.language.tokens import ROWS_GAIN, attach_rows, grown, rows_of
from shoal.training import Recipe, RunFolder, built_model, saved_config, weight_dtype

Config = TypeVar("Config", bound=LanguageConfig)


class StartsFromWeights(Recipe[Config]):
    _is_reference = False
    """Whether this builds a frozen model: a reference, a teacher, or one that is only run."""

    @property
    @abstractmethod
    def vocab_size(self) -> int:
        """Rows of the embedding; before `prepare`, the size for a tokenizer that is trained."""

    @abstractmethod
    def weights_of(self, published: Published) -> dict[str, Stored]:
        """Return the published weights, under the names of this recipe's model."""

    @abstractmethod
    def deltas_in(self, published: Published) -> Deltas | None:
        """Return what its adapter adds, or None if this run's model is not that one plus those."""

    def deltas_for_transformers(self, deltas: Deltas) -> Deltas:
        """Return the deltas for the model as transformers has it."""
        return deltas

    @abstractmethod
    def fresh_value(
        self, name: str, shape: torch.Size, index: Index, dtype: torch.dtype
    ) -> Tensor | float:
        """Return the initial value of a tensor that the run is not given."""

    @property
    def _is_new(self) -> bool:
        return self.assets is None or self.init_checkpoint is not None

    @cached_property
    def _published(self) -> Published | None:
        """For a new run that starts from a published model."""
        source = self.config.init_from
        return Published(source) if source and self.assets is None else None

    @cached_property
    def origin(self) -> Origin:
        kept = (self.assets and Origin.read(self.assets)) or Origin()
        if self.init_checkpoint is not None:
            base, digest = (
                os.path.abspath(self.init_checkpoint),
                digest_of_checkpoint(self.init_checkpoint),
            )
            kept = replace(Sources(kept, self.assets).upgraded(), first_rows=None)
            return replace(kept, date=Origin().date, base=base, is_checkpoint=True, digest=digest)
        if (published := self._published) is None:
            return kept
        origin = Origin(config=published.model.settings, generation=published.generation())
        return origin if self.is_only_traced else identified(origin, published)

    @property
    def _sources(self) -> Sources:
        return Sources(self.origin, self.assets)

    @property
    def _needs_start(self) -> bool:
        """Whether the run needs its first weights even once it has a checkpoint."""
        return self.config._is_partial or self._has_reference

    @property
    def _has_reference(self) -> bool:
        kind = self.origin.samples
        return kind == "pairs" or (kind == "prompts" and self.config.grpo.kl > 0)

    @property
    def _copies_weights(self) -> bool:
        """Whether an export takes weights from the published model that no run has a use for."""
        return False

    @cached_property
    def _start(self) -> dict[str, Stored]:
        """The weights that the run began with, but for those that the seed gives."""
        if self._published:
            return {} if self.is_only_traced else self.weights_of(self._published)
        if self.origin.is_checkpoint:
            parent, saved = self._parent
            return parent._trained(saved)
        if self.origin.base is not None:
            return self.weights_of(self._sources.published())
        if self.config.init_from:
            raise ShoalError(
                f"{self.assets} needs the weights that it began with, and is too old to have noted "
                f"them; start a new run with --init-from {self.assets}."
            )
        return {}

    @cached_property
    def _parent(self) -> tuple["StartsFromWeights[Config]", SavedWeights]:
        """The run with whose checkpoint this one began, and that checkpoint."""
        folder = self.init_checkpoint or self._sources.checkpoint()
        return self._recipe_of(folder), SavedWeights(folder, known_digest)

    def _untuned(self) -> dict[str, Stored]:
        """Return the published model's weights, or else the run's first; none if they are gone."""
        with suppress(ShoalError):
            if self.origin.model_digest or self.origin.first_rows:
                return self.weights_of(Published(self._sources.model().address))
            return self._start
        return {}

    def keep_base(self, run: RunFolder) -> None:
        resumes, has_folder = self.assets == run.path and not self._is_new, run.origin.exists()
        # A new run also clears what an attempt that never saved has left.
        if (resumes and has_folder) or not (self.origin.base or has_folder):
            return
        self.origin = self._sources.upgraded()
        with run.replacing_origin() as folder:
            self._keep_origin(folder, run.path, self._copies_weights)
        self.origin.write(run.path)

    def _keep_origin(self, folder: Path, run: Path, copies_weights: bool = False) -> None:
        """Fill `folder`, which is an origin/ in the `run` that is now training."""
        config, origin = self.config, self.origin
        if origin.model:
            is_needed = copies_weights or (self._needs_start and not origin.is_checkpoint)
            data = (*config.data, *config.val_data, *config.test_data)
            self._sources.keep_published(folder, run, is_needed, data)
        if not (origin.is_checkpoint and self._needs_start):
            return
        (parent, saved), own = self._parent, RunFolder(folder / "run")
        files = [saved.folder / n for n in ("manifest.json", *Manifest.read(saved.folder).files)]
        if not hold(files, own.path / "checkpoints" / saved.folder.name, run, is_at_risk=True):
            shutil.rmtree(own.path)
            return
        shutil.copyfile(RunFolder.named(saved.folder).config, own.config)
        parent.origin = parent._sources.upgraded()
        parent.origin.write(own.path)
        if parent.config._is_partial:
            parent._keep_origin(own.origin, run)

    def _recipe_of(self, checkpoint: Path) -> "StartsFromWeights[Config]":
        run = RunFolder.named(checkpoint)
        return type(self)(saved_config(type(self), run), run.path)  # type: ignore[arg-type]

    def converts_checkpoint(self, checkpoint: Path) -> bool:
        source = self._recipe_of(checkpoint)
        grows = self.origin.vocab_size > source.origin.vocab_size
        return self.config._is_partial or source.config._is_partial or grows

    def first_weight(self, name: str, shape: torch.Size) -> Stored:
        """Return a weight as the run began with it, with rows for any new tokens."""
        if given := self._start.get(name):
            return grown(given, shape[0]) if self.origin.vocab_size and shape else given
        return Stored(shape, weight_dtype(self.config), partial(self._made, name, shape))

    def initial_value(
        self, name: str, shape: torch.Size, index: Index, dtype: torch.dtype
    ) -> Tensor | float:
        if ".lora." not in name:
            if name in self._start:
                return self.first_weight(name, shape).read(index)
            return self.fresh_value(name, shape, index, dtype)
        if name.endswith(".lora.rows"):
            whole = torch.Size([self.vocab_size, shape[1]])
            weight = self.first_weight(name.replace(".lora.rows", ".weight"), whole)
            return rows_of(weight, self.origin.token_rows)[index].to(dtype) / ROWS_GAIN
        if name.endswith("b"):
            return 0.0
        std = 1 / math.sqrt(3 * shape[-1])  # That of a linear layer's usual uniform values.
        return normal(self.config.seed, name, shape, index, std=std, dtype=dtype)

    def adapt_model(self, model: nn.Module) -> None:
        if self.config.lora.rank:
            attach_adapters(model, self.config.lora, self.plan(), self.origin.adapts_shared)
        if self.origin.token_rows:
            attach_rows(model, self.origin.token_rows)
        if self.config._is_partial or self._is_reference:
            learned = set() if self._is_reference else named_by(self.config.train, model)
            keep_only_adapters(model, learned)
            keep_in_bf16(model, self._came_in_bf16(model) - learned)

    def _came_in_bf16(self, model: nn.Module) -> set[str]:
        if not (self.is_only_traced and self._published):
            return {name for name, stored in self._start.items() if stored.dtype == torch.bfloat16}
        settings = self._published.model.settings
        named = settings.get("dtype") or settings.get("torch_dtype")
        # gpt-oss names no dtype, and has in bf16 what it has not quantized.
        in_bf16 = named == "bfloat16" or (not named and "quantization_config" in settings)
        return {name for name, _ in model.named_parameters() if in_bf16 and ".lora." not in name}

    def _frozen(self, model: nn.Module) -> dict[str, Stored]:
        """Return the weights that the run began with, for its `model` on the meta device."""
        adapters = {p for m in model.modules() if isinstance(m, Adapter) for p in m.parameters()}
        tensors = [*model.named_parameters(), *model.named_buffers()]
        scales = {f"{name}{SCALES}" for name, x in tensors if x.dtype == torch.uint8}
        own = ((n, x) for n, x in tensors if x not in adapters and x.is_meta and n not in scales)
        return {name: self.first_weight(name, tensor.shape) for name, tensor in own}

    def _trained(self, saved: SavedWeights) -> dict[str, Stored]:
        """Return all the weights at a checkpoint of this run, with any adapters merged."""
        own = {name: Stored(*saved.entry(name), partial(saved.part, name)) for name in saved}
        if not self.config._is_partial:
            return own
        model = built_model(self, on_meta=True)
        weights = {name: own.get(name, first) for name, first in self._frozen(model).items()}
        return weights | {
            name: delta.added_to(weights[name]) for name, delta in deltas_of(model, saved).items()
        }

    def _own_deltas(self, saved: SavedWeights) -> Deltas:
        return self.deltas_for_transformers(deltas_of(built_model(self, on_meta=True), saved))

    def _deltas_since_published(self, saved: SavedWeights) -> Deltas | None:
        """Return what all stages have added to the published model, if only adapters have."""
        if self.config.train or not self.config.lora.rank or self.origin.model is None:
            return None
        if self.origin.is_checkpoint:
            parent, its = self._parent
            is_alike = parent._design == self._design
            earlier = parent._deltas_since_published(its) if is_alike else None
        else:
            earlier = self.deltas_in(self._sources.published())
        return None if earlier is None else one_after_another(earlier, self._own_deltas(saved))

    def _base_quantization(self) -> Quantization:
        """Return how the published model was quantized under this run's adapters."""
        return Quantization()

    @property
    def _design(self) -> object:
        """What decides the model's outputs besides its weights, where options may change that."""
        return None

    def _made(self, name: str, shape: torch.Size, index: Index) -> Tensor:
        part = torch.empty([s.stop - s.start for s in index], dtype=weight_dtype(self.config))
        part[...] = self.fresh_value(name, shape, index, part.dtype)
        return part
