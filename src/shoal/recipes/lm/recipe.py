"""Any causal language model of transformers, run by transformers' own code."""

import logging
import math
import sys
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shoal.data import Index, PretrainedModel, Stored
from shoal.data.text import Tokenizer, tokenizer_of_transformers
from shoal.distributed import Layout, gather_json
from shoal.errors import ShoalError
from shoal.generation import Decoder
from shoal.nn import EARLIER, SCALES, replay_routing
from shoal.nn.transformers import (
    CausalLMLoss,
    balance_coefficient,
    blocks_of,
    can_pack,
    causal_lm_loss_of,
    foreign_experts,
)
from shoal.ops import PACKINGS, Format
from shoal.parallel import SplitPlan, mesh_of
from shoal.recipes.language import (
    Delta,
    Deltas,
    LanguageRecipe,
    Origin,
    Published,
    Quantization,
    Rounding,
    Slot,
    named_by,
)
from shoal.recipes.lm.config import LMConfig
from shoal.recipes.lm.decoding import decoder_of, require_stages_to_generate, router_of
from shoal.recipes.lm.export import write_model
from shoal.recipes.lm.initial import initial_part, whole_value
from shoal.recipes.lm.keys import Keys, specs_of, usual_specs
from shoal.recipes.lm.model import (
    length_dependent_from,
    meta_model_of,
    noise_of,
    positions_of,
    with_vocabulary,
)
from shoal.recipes.lm.parallelize import obstacle_to_stages, require_whole_heads, split_plan
from shoal.recipes.lm.quantized import (
    declared_formats,
    decoded_files,
    formats_of,
    keep_quantized,
    packed,
    published_format,
    quantizable,
    stored_part,
)

log = logging.getLogger("shoal")


class LMRecipe(LanguageRecipe[LMConfig]):
    recipe_name = "lm"
    config_type = LMConfig
    prepares_only_to_train = True
    _TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")
    _trains = False
    supports_half_weights = True

    def __init__(self, config: LMConfig, assets: Path | None) -> None:
        super().__init__(config, assets)
        if bool(config.init_from) == bool(config.architecture):
            raise ShoalError(
                "lm takes one model; give --init-from for its weights, or --architecture to train "
                "it from the start."
            )

    @classmethod
    def pretrained_config(cls, source: str) -> LMConfig:
        return LMConfig().within(Published(source).model)

    @cached_property
    def _tokenizer_source(self) -> Published | None:
        named = self.config.architecture
        return Published(named, "--architecture") if named and self._is_new else self._published

    def _refusal(self, problem: str) -> ShoalError:
        source = self._tokenizer_source
        return source.model.refusal(problem) if source else ShoalError(f"{self.assets} {problem}")

    @cached_property
    def _settings(self) -> dict[str, Any]:
        source = self._tokenizer_source
        return source.model.settings if source else self.origin.config

    @cached_property
    def _meta_model(self) -> Any:
        """The model as transformers builds it, to be looked at and never run."""
        return meta_model_of(self._settings, self._refusal)

    @cached_property
    def origin(self) -> Origin:
        if (source := self._tokenizer_source) is None:
            if self.assets and not Origin.read(self.assets):
                raise ShoalError(f"{self.assets} lacks its origin.json; restore it from a copy.")
            return super().origin
        meta = self._meta_model
        if self._published:
            stored = {} if self.is_only_traced else specs_of(_files_of(source))
            return replace(super().origin, stored=stored)
        config = {**meta.config.to_diff_dict(), "architectures": [type(meta).__name__]}
        return Origin(config=config, generation=source.generation(), stored=usual_specs(meta))

    @cached_property
    def _keys(self) -> Keys:
        return Keys(self._meta_model, self.origin.stored, self._refusal)

    def _adapter_of(self, published: Published) -> Deltas:
        """Return what its adapter adds to the model's weights, and to the files' other ones."""
        if not published.is_adapter:
            return {}

        def slot(name: str, weight: Tensor) -> Slot:
            layer = self._meta_model.get_submodule(name.rpartition(".")[0])
            is_conv = type(layer).__name__ == "Conv1D"
            is_linear = is_conv or isinstance(layer, nn.Linear)
            return Slot(weight.shape, getattr(layer, "is_transposed", is_conv), is_linear)

        slots = {name: slot(name, x) for name, x in self._meta_model.named_parameters()}
        for key in self._keys.others:
            slots[key] = Slot(torch.Size(self.origin.stored[key][1]), False, True)
        deltas = published.deltas(slots, self._keys.renamed)
        # Text never reaches a vision tower, so an adapter there often adds nothing.
        idle = {
            k for k in self._keys.others if isinstance(d := deltas.get(k), Delta) and not d.b.any()
        }
        return {name: delta for name, delta in deltas.items() if name not in idle}

    def deltas_in(self, published: Published) -> Deltas | None:
        deltas = self._adapter_of(published)
        return deltas if deltas.keys().isdisjoint(self._keys.others) else None

    def weights_of(self, published: Published) -> dict[str, Stored]:
        """Return the published weights, and those of no use to the model under their keys."""
        files = _files_of(published)
        if specs_of(files) != {key: tuple(x) for key, x in self.origin.stored.items()}:
            raise published.model.refusal("no longer has the weights that it had; restore them.")
        weights = self._keys.weights(files) | {key: files[key] for key in self._keys.others}
        weights, deltas = self._packed(weights, published.quantize), self._adapter_of(published)
        return weights | {name: delta.added_to(weights[name]) for name, delta in deltas.items()}

    def _to_pack(
        self, quantize: str | None, formats: Mapping[str, Format], spared: Collection[str]
    ) -> dict[str, Format]:
        """Return the weights that `quantize` packs: not those whose `formats` are as small."""
        if quantize is None:
            return {}
        form = PACKINGS[quantize]
        small = {name for name, own in formats.items() if own.per_byte >= form.per_byte}
        return {
            name: form for name in self._quantizable if name not in small and name not in spared
        }

    def _packed(
        self, weights: dict[str, Stored], quantize: str | None, spared: Collection[str] = ()
    ) -> dict[str, Stored]:
        return weights | {
            name: packed(name, weights[name], form, self._quantizable[name])
            for name, form in self._to_pack(quantize, formats_of(weights), spared).items()
            if name in weights
        }

    @cached_property
    def _quantizable(self) -> dict[str, bool]:
        return quantizable(self._meta_model)

    @property
    def _learned(self) -> set[str]:
        return named_by(self.config.train, self._meta_model)

    @cached_property
    def _start(self) -> dict[str, Stored]:
        weights, quantize = super()._start, self.config.quantize
        if quantize and (earlier := self._earlier_quantization().quantize) not in (None, quantize):
            raise ShoalError(
                f"--quantize {quantize} would pack weights again that an earlier stage has packed "
                f"into {earlier}; leave it out."
            )
        return self._packed(weights, quantize, self._learned)

    def _untuned(self) -> dict[str, Stored]:
        return self._packed(super()._untuned(), self._base_quantization().quantize, self._learned)

    def _earlier_quantization(self) -> Quantization:
        if self.origin.is_checkpoint:
            return self._parent[0]._base_quantization()
        form, source = published_format(self._settings, self._refusal), self._published
        source = source or (self._sources.published() if self.origin.adapter else None)
        return Quantization(form and form.name, source.quantize if source else None)

    def _base_quantization(self) -> Quantization:
        if not self.config._is_partial:
            return Quantization()
        earlier = self._earlier_quantization()
        return earlier._replace(quantize=self.config.quantize or earlier.quantize)

    def _formats(self) -> dict[str, Format]:
        """Return those of the quantized weights that layers may hold."""
        formats = formats_of(self._start)
        if self.is_only_traced and self._published:
            form = published_format(self._settings, self._refusal)
            formats = declared_formats(self._meta_model, self._settings, form) if form else {}
            formats |= self._to_pack(self._published.quantize, formats, ())
        # A plan may try --quantize on a recipe that has found its weights without it.
        formats |= self._to_pack(self.config.quantize, formats, self._learned)
        return {name: form for name, form in formats.items() if name in self._quantizable}

    def initial_value(
        self, name: str, shape: torch.Size, index: Index, dtype: torch.dtype
    ) -> Tensor | float:
        is_packed = dtype == torch.uint8 and name.removesuffix(SCALES) in self._quantizable
        if is_packed or f".{EARLIER}." in name:
            return stored_part(self._start, name, shape, index)
        return super().initial_value(name, shape, index, dtype)

    @property
    def _copies_weights(self) -> bool:
        return bool(self._keys.others)

    def fresh_value(self, name: str, shape: torch.Size, index: Index, dtype: torch.dtype) -> Tensor:
        return initial_part(self._sized_meta_model, name, index, self.config.seed, dtype)

    def published_tokenizer(self, source: PretrainedModel) -> Tokenizer:
        return tokenizer_of_transformers(source, self.origin.stops())

    @property
    def vocab_size(self) -> int:
        return self.origin.vocab_size or len(self._meta_model.get_input_embeddings().weight)

    @cached_property
    def _sized_meta_model(self) -> Any:
        """As `_meta_model`, with rows for the run's new tokens."""
        return self.build_model() if self.origin.vocab_size else self._meta_model

    def _slow_kernels(self) -> list[str]:
        has_experts = any("expert" in name and value for name, value in self._settings.items())
        return ["attention", "experts"] if has_experts else ["attention"]

    def prepare(self) -> None:
        config = self.config
        if config.quantize and (config.architecture or not config._is_partial):
            raise ShoalError(
                f"--quantize {config.quantize} is for the frozen weights of --init-from; give that "
                "and a --lora.rank, such as 8, or leave --quantize out."
            )
        super().prepare()
        self._trains = True
        tokenizer, source = self.tokenizer, self._tokenizer_source
        is_foreign = (
            source and not self._published and not source.with_tokenizer(*self._TOKENIZER_FILES)
        )
        if tokenizer and is_foreign:  # The config's numbers are those of another tokenizer.
            ids = {"bos_token_id": [*tokenizer.opening, None][0], "eos_token_id": tokenizer.end_id}
            self.origin = replace(self.origin, config=self.origin.config | ids, generation={})
        if self._published and not self.is_only_traced and (others := self._keys.others):
            log.info(
                f"The model has no use for {len(others):,} of the weights, such as {others[0]}"
            )
        if self.origin.samples != "text" and self.config.packing and not can_pack(self._meta_model):
            log.info(f"{self._family} mixes tokens outside its attention, so chats are padded")

    @property
    def _family(self) -> str:
        return self._settings["model_type"]

    @cached_property
    def _plan(self) -> SplitPlan:
        return split_plan(self._meta_model)

    def plan(self) -> SplitPlan:
        return self._plan

    @cached_property
    def _obstacle_to_stages(self) -> str | None:
        return obstacle_to_stages(self._meta_model)

    @property
    def _compares(self) -> bool:
        return self.origin.samples in ("pairs", "prompts")

    @property
    def _noise(self) -> list[str]:
        """The noise that training keeps. It is off where log-probabilities are compared."""
        kept = not self._compares if self.config.noise is None else self.config.noise
        return noise_of(self._meta_model) if kept else []

    def check_options(self, layout: Layout) -> None:
        super().check_options(layout)
        if self.config.reward:
            require_stages_to_generate(self._meta_model, self.config.packing, layout.pp)
        config, model = self.config, self._meta_model
        if config.seq_len > (limit := positions_of(self._settings) or math.inf):
            raise ShoalError(
                f"--seq-len {config.seq_len} is more than the model's {limit} positions; lower it."
            )
        limit = length_dependent_from(model) or math.inf
        if self.origin.samples != "text" and config.seq_len > limit:
            raise ShoalError(
                f"past {limit} tokens the positions of {self._family} depend on the other chats "
                f"in a batch; use a --seq-len of at most {limit}."
            )
        if layout.cp > 1 and not (can_pack(model) and config.seq_len <= limit):
            raise ShoalError(
                f"cp cannot split {self._family}, whose tokens depend on each other outside its "
                "attention; use --recompute or --offload activations for long samples."
            )
        if layout.cp > 1 and not config.packing:
            raise ShoalError("cp needs Shoal's attention; leave --no-packing out.")
        require_whole_heads(model, self._plan, layout)
        if layout.ep > 1 and not foreign_experts(model):
            raise ShoalError(
                f"--layout {layout} shares out experts, and {self._family} has none that use "
                "transformers' interface for experts; use fsdp."
            )
        if layout.pp > 1 and self._obstacle_to_stages:
            raise ShoalError(f"pp cannot split {self._family}, as {self._obstacle_to_stages}.")
        if layout.size() > 1 and config.noise is None and self._noise and self._trains:
            raise ShoalError(
                f"{self._family} has {self._noise[0]}, whose draws depend on the layout; add "
                "--noise False to train without them, or --noise True to accept that."
            )

    def build_model(self) -> Any:
        return meta_model_of(with_vocabulary(self._settings, self.origin.vocab_size), self._refusal)

    def _balance_coefficient(self) -> float:
        """Return the balance loss's weight as transformers has it, or else as TRL does."""
        model, given = self._meta_model, self.config.balance_loss
        if (own := balance_coefficient(model)) is None and given:
            raise ShoalError(f"{self._family} has no balance loss; leave --balance-loss out.")
        is_on = getattr(model.config.get_text_config(), "output_router_logits", False)
        return (own or 0.0) * (is_on or self._compares) if given is None else given

    def adapt_model(self, model: Any) -> None:
        for name, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
            home, _, slot = name.rpartition(".")
            if buffer.is_meta:
                value = whole_value(self._meta_model, name, self.config.seed).to(buffer.dtype)
                setattr(model.get_submodule(home), slot, value)
        if hasattr(config := model.config.get_text_config(), "output_router_logits"):
            config.output_router_logits = False
        if noise_of(model) and not self._noise:
            for child in model.children():
                child.eval()
        packs = self.config.packing and can_pack(model)
        CausalLMLoss(model, packs, shares=not self._noise, balance=self._balance_coefficient())
        causal_lm_loss_of(model).criterion = self._criterion
        if self.origin.samples == "prompts" and any(
            map(router_of, blocks := blocks_of(model).values())
        ):
            replay_routing(blocks, router_of)
        super().adapt_model(model)
        if self.config._is_partial or self._is_reference:
            keep_quantized(model, self.plan(), self._formats(), self._start)

    def complete_batch(self, model: nn.Module, batch: tuple[Any, Any]) -> tuple[Any, Any]:
        config, mesh = self.config, mesh_of(model)
        is_chats = "lengths" in (inputs := batch[0]) and isinstance(batch[1], Tensor)
        if causal_lm_loss_of(model).keeps_padding and is_chats and mesh:
            own = max(inputs["lengths"].flatten().tolist(), default=1)
            longest = max(gather_json(own, mesh._data))
            cut = {name: inputs[name][..., :longest] for name in ("tokens", "targets")}
            batch = inputs | cut, batch[1]
        batch = super().complete_batch(model, batch)
        if (balance := causal_lm_loss_of(model).balance) and model.training and mesh:
            most = -(-config.batch // mesh.data_size)
            several = mesh._layout.pp > 1 or most > (config.micro_batch or most)
            balance.begin_step(
                partial(self.micro_batch_outputs, model, batch[0]) if several else None,
                config.batch,
            )
        return batch

    def expert_metrics(self, model: nn.Module) -> dict[str, Any]:
        layers = causal_lm_loss_of(model).take_load()
        return {"tokens_per_expert": layers, "dropped_tokens": [0] * len(layers)} if layers else {}

    def decoder(self, model: nn.Module, device: torch.device) -> Decoder:
        return decoder_of(model, self.config.packing, device)

    @property
    def context(self) -> int:
        return positions_of(self._settings) or sys.maxsize

    def write_merged_model(
        self, weights: Mapping[str, Stored], dtype: torch.dtype | None, staging: Path, folder: Path,
        rounding: Rounding | None = None,
    ) -> str:  # fmt: skip
        if self._copies_weights:
            published = self.weights_of(self._sources.published())
            weights = {**weights, **{key: published[key] for key in self._keys.others}}
        write_model(self._keys, weights, self.origin, dtype, rounding or Rounding(), staging)
        return f"load it with transformers.AutoModelForCausalLM.from_pretrained({str(folder)!r})"


def _files_of(published: Published) -> dict[str, Stored]:
    model = published.model
    return decoded_files(model.weights, model.settings, model.refusal)
