"""Next-token prediction on text or token stores."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shoal.checkpoint import Manifest, SavedWeights
from shoal.data import PretrainedModel
from shoal.data.text import DEFAULT_VOCABULARY, Corpus, Tokenizer, load_tokenizer, python_text
from shoal.distributed import Layout
from shoal.errors import ShoalError
from shoal.nn.attention import require_whole_heads
from shoal.nn.moe import describe_load, expert_load
from shoal.ops import IGNORED
from shoal.parallel import SplitPlan
from shoal.random import normal
from shoal.recipes.gpt._architectures import read_config
from shoal.recipes.gpt._config import GPTConfig
from shoal.recipes.gpt._data import NextTokens
from shoal.recipes.gpt._export import export
from shoal.recipes.gpt._generate import continuation
from shoal.recipes.gpt._import import Reader, upcycled, weight_readers
from shoal.recipes.gpt._model import GPT
from shoal.recipes.gpt._parallelize import split_plan
from shoal.training import Recipe, Sampling

log = logging.getLogger("shoal")

_CONTINUING_LR = 5e-5


class GPTRecipe(Recipe[GPTConfig]):
    _name = "gpt"
    config_type = GPTConfig

    def __init__(self, config: GPTConfig, assets: Path | None) -> None:
        super().__init__(replace(config, model=config.model.settled()), assets)
        self._corpora: dict[tuple[str, ...], Corpus] = {}
        imports = config.init_from and assets is None
        self._pretrained = PretrainedModel(str(config.init_from)) if imports else None

    @classmethod
    def _pretrained_config(cls, source: str) -> GPTConfig:
        (model, vocab_size), usual = read_config(PretrainedModel(source)), GPTConfig()
        optim = replace(usual.optim, lr=_CONTINUING_LR)
        seq_len = min(usual.seq_len, model.positions or usual.seq_len)
        return replace(usual, model=model, vocab_size=vocab_size, optim=optim, seq_len=seq_len)

    def _converts(self, checkpoint: Path) -> bool:
        dense = "model/blocks.0.mlp.up.weight" in Manifest.read(checkpoint).tensors
        if upcycles := dense and self.config.model.experts > 0:
            saved = SavedWeights(checkpoint)
            self._readers = {name: partial(saved.part, name) for name in saved}
        return upcycles

    @cached_property
    def _readers(self) -> dict[str, Reader]:
        return weight_readers(self._pretrained) if self._pretrained else {}

    def _data_weights(self) -> Sequence[float]:
        return self.config.data_weights

    def _check(self, layout: Layout) -> None:
        require_whole_heads(self.config.model.kv_heads or self.config.model.heads, layout)
        if self.config.seq_len > (positions := self.config.model.positions or math.inf):
            raise ShoalError(
                f"--seq-len {self.config.seq_len} is more than the model's {positions} positions; "
                "lower it."
            )

    def plan(self) -> SplitPlan:
        return split_plan(self.config.model)

    def _corpus(self, paths: Sequence[str]) -> Corpus:
        if (key := tuple(paths)) not in self._corpora:
            self._corpora[key] = Corpus(
                paths or [python_text()], self.config.text_field, self.config.encoding
            )
        return self._corpora[key]

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """None for a run on token stores that came without one."""
        config = self.config
        if self.assets is not None:
            return (
                load_tokenizer(path) if (path := self.assets / "tokenizer.json").exists() else None
            )
        if self._pretrained and self._pretrained.has_any("tokenizer.json", "vocab.json"):
            if config.tokenizer:
                raise self._pretrained.refusal("has a tokenizer of its own; drop --tokenizer.")
            return load_tokenizer(self._pretrained.source)
        if config.tokenizer:
            return load_tokenizer(config.tokenizer)
        if self._pretrained and not self._corpus(config.data).has_stores:
            raise self._pretrained.refusal("has no tokenizer.json; name one with --tokenizer.")
        return self._corpus(config.data).own_tokenizer(config.vocab_size or DEFAULT_VOCABULARY)

    def prepare(self) -> None:
        config = self.config
        # Opened first, so that a wrong path is found before a tokenizer is trained.
        corpora = [self._corpus(paths) for paths in {config.data, config.val_data or config.data}]
        if self.tokenizer is None:
            log.info("The token store has no tokenizer beside it; to generate, give --tokenizer")
            stores = [store for corpus in corpora for store in corpus.stores(None)]
            size = config.vocab_size or max(1, *(store.extremes[1] + 1 for store in stores))
        else:
            size = config.vocab_size or self.tokenizer.size
            if size < self.tokenizer.size:
                cure = "use the model's own." if config.init_from else "leave --vocab-size out."
                raise ShoalError(
                    f"--vocab-size {size} leaves some of the tokenizer's {self.tokenizer.size} "
                    f"tokens outside the vocabulary; {cure}"
                )
        self.config = replace(config, vocab_size=size)
        if "blocks.0.mlp.up.weight" in self._readers and (experts := config.model.experts):
            log.info(f"Upcycling: each of a layer's {experts} experts starts as its dense MLP")

    def save_assets(self, folder: Path) -> None:
        if self.tokenizer is None:
            (folder / "tokenizer.json").unlink(missing_ok=True)  # From a run that never saved.
        else:
            self.tokenizer.save(folder)

    def samples(self, paths: Sequence[str]) -> NextTokens:
        assert self.config.vocab_size is not None
        stores = self._corpus(paths).stores(self.tokenizer)
        size = min(self.config.vocab_size, self.tokenizer.size if self.tokenizer else math.inf)
        option = "--tokenizer that it was made with" if self.tokenizer else "right --vocab-size"
        for store in stores:
            store.require_within(int(size), f"train with the {option}.")
        windows = NextTokens(stores, self.config.seq_len)
        if not len(windows):
            raise ShoalError(f"{paths[0]} has a single token and nothing to predict; give more.")
        return windows

    def build_model(self) -> GPT:
        assert self.config.vocab_size is not None
        return GPT(self.config.model, self.config.vocab_size, self.config.seq_len)

    def initial_value(
        self, name: str, shape: torch.Size, index: tuple[slice, ...], dtype: torch.dtype
    ) -> Tensor | float:
        if name in self._readers:
            return self._readers[name](index)
        if self._readers and (value := upcycled(self._readers, name, index)) is not None:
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

    def loss(self, output: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"loss": output}

    def counts(self, targets: Tensor) -> dict[str, float]:
        return {"loss": int((targets != IGNORED).sum())}

    def _step_metrics(self, model: nn.Module, step: int) -> dict[str, Any]:
        metrics: dict[str, Any] = {"tokens": step * self.config.batch * self.config.seq_len}
        if layers := expert_load(model).values():
            metrics["tokens_per_expert"] = [layer.tokens_per_expert for layer in layers]
            metrics["dropped_tokens"] = [layer.dropped for layer in layers]
        return metrics

    def _throughput(self) -> tuple[str, int]:
        return "tokens", self.config.seq_len

    def _summary(self, metrics: Mapping[str, Any]) -> list[str]:
        if "tokens_per_expert" not in metrics:
            return []
        return describe_load(metrics["tokens_per_expert"], metrics["dropped_tokens"])

    def _generate(self, model: nn.Module, prompt: str, sampling: Sampling) -> str:
        assert isinstance(model, GPT)
        tokenizer = self.tokenizer
        if tokenizer is None:
            raise ShoalError(
                f"{self.assets} was trained on a token store with no tokenizer; copy the store's "
                "tokenizer.json into that folder."
            )
        tokens = [*tokenizer.opening, *tokenizer.encode(prompt)]
        if max(tokens, default=tokenizer.end_id) >= model.embedding.num_embeddings:
            raise ShoalError(
                f"{self.assets} has a tokenizer of {tokenizer.size} tokens, more than the model "
                "knows; use the tokenizer that its data was made with."
            )
        following = continuation(model, tokens or [tokenizer.end_id], sampling, tokenizer.size)
        new = list(takewhile(lambda token: token != tokenizer.end_id, following))
        # Decoded together for the spacing, but the prompt is shown as it was typed.
        return prompt + tokenizer.decode([*tokens, *new])[len(tokenizer.decode(tokens)) :]

    def _export(self, weights: Mapping[str, Tensor], folder: Path) -> str:
        with torch.device("meta"):
            model = self.build_model()
        return export(model, weights, self.tokenizer, folder)
