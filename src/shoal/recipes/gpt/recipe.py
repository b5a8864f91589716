"""Shoal's own language model, from scratch or from a published one of the same design."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shoal.checkpoint import Manifest, SavedWeights
from shoal.data import Index, Stored
from shoal.data.text import DEFAULT_VOCABULARY
from shoal.distributed import Layout
from shoal.errors import ShoalError
from shoal.generation import CachedDecoder, Decoder
from shoal.nn import replay_routing
from shoal.nn.attention import require_whole_heads
from shoal.nn.moe import MoE, Router, expert_load
from shoal.parallel import SplitPlan, mesh_of
from shoal.random import normal
from shoal.recipes.gpt.architectures import read_config, settings_of
from shoal.recipes.gpt.config import GPTConfig, ModelConfig
from shoal.recipes.gpt.export import their_deltas, write_model
from shoal.recipes.gpt.importing import published_deltas, published_weights, upcycled
from shoal.recipes.gpt.model import GPT
from shoal.recipes.gpt.parallelize import split_plan
from shoal.recipes.language import (
    CHAT_TOKENS,
    CONTINUING_LR,
    Deltas,
    LanguageRecipe,
    Published,
    Rounding,
)
from shoal.training import Exporting

log = logging.getLogger("shoal")


def _design_of(model: ModelConfig) -> dict[str, Any]:
    return settings_of(replace(model, positions=1, mtp_depth=0)) | {"router_aux_loss_coef": None}


def _router_of(block: Any) -> tuple[nn.Module, int] | None:
    return (block.mlp.router, block.mlp.router.experts) if isinstance(block.mlp, MoE) else None


class GPTRecipe(LanguageRecipe[GPTConfig]):
    recipe_name = "gpt"
    config_type = GPTConfig
    prepares_only_to_train = True
    supports_half_weights = True
    slides = True

    def __init__(self, config: GPTConfig, assets: Path | None) -> None:
        super().__init__(replace(config, model=config.model.settled()), assets)

    @classmethod
    def pretrained_config(cls, source: str) -> GPTConfig:
        published, usual = Published(source), GPTConfig()
        model, vocab_size = read_config(published.model)
        optim = replace(usual.optim, lr=CONTINUING_LR)
        seq_len = CHAT_TOKENS if published.has_chat_template() else usual.seq_len
        seq_len = min(seq_len, model.context or seq_len)
        return replace(usual, model=model, vocab_size=vocab_size, optim=optim, seq_len=seq_len)

    @property
    def vocab_size(self) -> int:
        return max(self.origin.vocab_size, self.config.vocab_size or DEFAULT_VOCABULARY)

    @property
    def _last_mlp(self) -> str:
        """The name of a weight that only a dense model has."""
        return f"blocks.{self.config.model.layers - 1}.mlp.up.weight"

    def converts_checkpoint(self, checkpoint: Path) -> bool:
        model, saved = self.config.model, Manifest.read(checkpoint).tensors
        upcycles = f"model/{self._last_mlp}" in saved and model.experts > 0
        uses_mtp = model.mtp_depth > 0 or any(name.startswith("model/ahead.") for name in saved)
        return super().converts_checkpoint(checkpoint) or upcycles or uses_mtp

    def weights_of(self, published: Published) -> dict[str, Stored]:
        return published_weights(published)

    def deltas_in(self, published: Published) -> Deltas | None:
        is_alike = _design_of(read_config(published.model)[0]) == self._design
        return published_deltas(published) if is_alike else None

    @property
    def _design(self) -> object:
        return _design_of(self.config.model)

    def check_options(self, layout: Layout) -> None:
        super().check_options(layout)
        require_whole_heads(self.config.model.kv_heads or self.config.model.heads, layout)
        if self.config.seq_len > (positions := self.config.model.context or math.inf):
            style = self.config.model.style
            raise ShoalError(
                f"--seq-len {self.config.seq_len} is more than the model's {positions} positions; "
                f"lower it{', or stretch them with --model.yarn' * (style == 'llama')}."
            )

    def plan(self) -> SplitPlan:
        return split_plan(self.config.model)

    def prepare(self) -> None:
        super().prepare()
        config = self.config
        is_special = config.teacher or self.origin.samples in ("pairs", "prompts")
        if config.model.mtp_depth and (config._is_partial or is_special):
            raise ShoalError(
                "--model.mtp-depth trains blocks of its own on text or chats; leave it out with "
                "--lora.rank, --train, --teacher, preferences or prompts."
            )
        if self.tokenizer is None:
            log.info("The token store has no tokenizer beside it; to generate, give --tokenizer")
            stores = self._data.stores()
            size = config.vocab_size or max(1, *(store.extremes[1] + 1 for store in stores))
        else:
            size = config.vocab_size or self.tokenizer.size
            if max(size, self.origin.vocab_size) < self.tokenizer.size:
                cure = "use the model's own." if config.init_from else "leave --vocab-size out."
                raise ShoalError(
                    f"--vocab-size {size} leaves some of the tokenizer's {self.tokenizer.size} "
                    f"tokens outside the vocabulary; {cure}"
                )
        self.config = replace(config, vocab_size=size)
        if self._published and self._last_mlp in self._start and (experts := config.model.experts):
            log.info(f"Upcycling: each of a layer's {experts} experts starts as its dense MLP")

    def build_model(self) -> GPT:
        config = self.config.model
        if self.origin.samples == "prompts":  # It learns as the network that has answered.
            config = replace(config, dropout=0.0)
        model = GPT(config, self.vocab_size, self.config.seq_len, self._real_router)
        model.criterion = self._criterion
        return model

    def adapt_model(self, model: Any) -> None:
        if self.origin.samples == "prompts":
            for router in (
                block.mlp.router for block in model.blocks if isinstance(block.mlp, MoE)
            ):
                gate = replace(router.routing.gate, jitter=0.0, skips_at_random=False)
                router.routing = replace(router.routing, gate=gate, capacity_factor=0.0)
            replay_routing(model.blocks, _router_of)
        super().adapt_model(model)

    def build_router(self) -> Router | None:
        """Return a new one for each layer. By default none, and --model.gate routes."""
        return None

    def _real_router(self) -> Router | None:
        with torch.device("cpu"):  # So that its parameters start as its constructor leaves them.
            return self.build_router()

    def export_model(self, weights: SavedWeights, folder: Path, how: Exporting) -> str:
        """Write a folder for transformers, or plain weights if a subclass has changed a layer."""
        with torch.device("meta"):
            stock = GPT(self.config.model, self.vocab_size, self.config.seq_len)
        if [*map(type, self._outline().modules())] == [*map(type, stock.modules())]:
            return super().export_model(weights, folder, how)
        if how != Exporting():
            raise ShoalError("a model with layers of your own takes no --adapter or --dtype.")
        return self.write_export(weights, folder)

    def fresh_value(
        self, name: str, shape: torch.Size, index: Index, dtype: torch.dtype
    ) -> Tensor | float:
        if self._start and (value := upcycled(self._start, name, index)) is not None:
            return value
        if name.endswith("bias"):
            return 0.0
        if name.endswith("norm.weight"):
            return 1.0
        model = self.config.model
        std = model.init_std
        if name in ("embedding.weight", "positions.weight"):
            usual = std if model.tie_embeddings else 1.0
            std = usual if model.embedding_std is None else model.embedding_std
        # Each layer adds two terms to the residual stream, whose size should not grow with depth.
        if name.endswith(("out.weight", "down.weight", "down")):
            std /= math.sqrt(2 * model.layers)
        return normal(self.config.seed, name, shape, index, std=std, dtype=dtype)

    def expert_metrics(self, model: nn.Module) -> dict[str, Any]:
        layers = expert_load(model).values()
        return (
            {
                "tokens_per_expert": [layer.tokens_per_expert for layer in layers],
                "dropped_tokens": [layer.dropped for layer in layers],
            }
            if layers
            else {}
        )

    def _slow_kernels(self) -> list[str]:
        return ["attention", "experts"] if self.config.model.experts else ["attention"]

    def decoder(self, model: nn.Module, device: torch.device) -> Decoder:
        return CachedDecoder(
            lambda step, routing: model(step.tokens, step=step, routing=routing),
            device,
            mesh_of(model),
        )

    @property
    def context(self) -> int:
        return self.config.model.context or self.config.seq_len

    def _outline(self) -> GPT:
        with torch.device("meta"):
            return self.build_model()

    def deltas_for_transformers(self, deltas: Deltas) -> Deltas:
        return their_deltas(deltas, self.config.model)

    def write_merged_model(
        self, weights: Mapping[str, Stored], dtype: torch.dtype | None, staging: Path, folder: Path,
        rounding: Rounding | None = None,
    ) -> str:  # fmt: skip
        tokenizer = self.tokenizer
        end = tokenizer.end_id if tokenizer else None
        opening = tokenizer.opening[0] if tokenizer and tokenizer.opening else end
        ids = {"bos_token_id": opening, "eos_token_id": end, **self.origin.token_ids()}
        return write_model(
            self._outline(), weights, ids, dtype or torch.float32, staging, folder, rounding
        )
