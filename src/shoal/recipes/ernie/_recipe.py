"""Masked tokens, sentence order and the dialogue task, on Chinese and English text."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.data import PretrainedModel, cached, stamps
from shoal.data.text import find_stores, python_text
from shoal.distributed import Layout
from shoal.errors import ShoalError
from shoal.nn.attention import require_whole_heads
from shoal.ops import IGNORED
from shoal.parallel import SplitPlan
from shoal.random import normal
from shoal.recipes.ernie import _transformers as transformers
from shoal.recipes.ernie._config import ErnieConfig
from shoal.recipes.ernie._data import MaskedSamples
from shoal.recipes.ernie._documents import Documents
from shoal.recipes.ernie._model import Ernie, Output
from shoal.recipes.ernie._parallelize import PLAN
from shoal.recipes.ernie._wordpiece import DEFAULT_VOCABULARY, WordPieces, train_wordpieces
from shoal.training import Recipe, Sampling

log = logging.getLogger("shoal")

# A trained model forgets what it knows at the rate that suits a fresh one.
_CONTINUING_LR = 5e-5


class ErnieRecipe(Recipe[ErnieConfig]):
    _name = "ernie"
    config_type = ErnieConfig

    def __init__(self, config: ErnieConfig, assets: Path | None) -> None:
        super().__init__(replace(config, model=config.model.settled()), assets)
        self._imports = config.init_from if assets is None else None
        self._tasks = ["masked", "order"]

    @classmethod
    def _pretrained_config(cls, source: str) -> ErnieConfig:
        (model, vocab_size), usual = (
            transformers.read_config(PretrainedModel(source)),
            ErnieConfig(),
        )
        optim, seq_len = (
            replace(usual.optim, lr=_CONTINUING_LR),
            min(usual.seq_len, model.positions),
        )
        return replace(usual, model=model, vocab_size=vocab_size, optim=optim, seq_len=seq_len)

    def _data_weights(self) -> Sequence[float]:
        return self.config.data_weights

    def _lengths(self, inputs: Any) -> Tensor:
        return inputs[2]

    def _check(self, layout: Layout) -> None:
        require_whole_heads(self.config.model.heads, layout)
        if self.config.seq_len > (positions := self.config.model.positions):
            raise ShoalError(
                f"--seq-len {self.config.seq_len} is more than the model's {positions} positions; "
                "lower it."
            )

    def plan(self) -> SplitPlan:
        return PLAN

    def _documents(self, paths: Sequence[str]) -> Documents:
        for path in paths:
            if find_stores(Path(path)):
                raise ShoalError(f"{path} is a token store, with no words marked; give its text.")
        return Documents(paths or [python_text()], self.config.text_field, self.config.encoding)

    @cached_property
    def tokenizer(self) -> WordPieces:
        config = self.config
        if source := self.assets or self._imports or config.tokenizer:
            return WordPieces.load(source)
        documents, size = self._documents(config.data), config.vocab_size or DEFAULT_VOCABULARY

        def train(folder: Path) -> None:
            train_wordpieces((passage.text for passage in documents), size).save(folder)

        key = [stamps(documents.files), documents.field, documents.encoding, size]
        return WordPieces.load(cached("wordpiece", key, train))

    @cached_property
    def _pretrained(self) -> dict[str, Callable[[tuple[slice, ...]], Tensor]]:
        if not self._imports:
            return {}
        with torch.device("meta"):
            model = self.build_model()
        return transformers.weight_readers(PretrainedModel(self._imports), model)

    def prepare(self) -> None:
        config = self.config
        self._documents(config.val_data or config.data)  # A wrong path is found before any work.
        size = config.vocab_size or self.tokenizer.size
        if size < self.tokenizer.size:
            raise ShoalError(
                f"--vocab-size {size} leaves some of the tokenizer's {self.tokenizer.size} tokens "
                "outside the vocabulary; leave --vocab-size out."
            )
        self.config = replace(config, vocab_size=size)
        if self._imports and not self._is_planned:
            self.samples(config.data)
            known = {name.split(".")[0] for name in self._pretrained}
            unused = set() if "dialogue" in self._tasks else {"dialogue"}
            fresh = (v for k, v in transformers.HEADS.items() if k not in known | unused)
            for head in dict.fromkeys(fresh):
                log.info(f"{self._imports} has no {head}, so that starts afresh")

    def save_assets(self, folder: Path) -> None:
        self.tokenizer.save(folder)

    def samples(self, paths: Sequence[str]) -> MaskedSamples:
        samples = MaskedSamples(self._documents(paths), self.tokenizer, self.config)
        if len(samples.store.turns):
            self._tasks = ["masked", "order", "dialogue"]
        return samples

    def build_model(self) -> Ernie:
        assert self.config.vocab_size is not None
        return Ernie(self.config.model, self.config.vocab_size)

    def initial_value(
        self, name: str, shape: torch.Size, index: tuple[slice, ...], dtype: torch.dtype
    ) -> Tensor | float:
        if name in self._pretrained:
            return self._pretrained[name](index)
        if len(shape) == 1:
            return float(name.endswith("norm.weight"))
        return normal(
            self.config.seed, name, shape, index, std=self.config.model.init_std, dtype=dtype
        )

    def loss(self, output: Output, targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
        sums = {"masked": output.masked}
        for task in self._tasks[1:]:
            logits = getattr(output, task).to(output.masked.dtype)
            sums[task] = F.cross_entropy(logits, targets[task], reduction="sum")
        return sums

    def counts(self, targets: Mapping[str, Tensor]) -> dict[str, float]:
        return {task: int((targets[task] != IGNORED).sum()) for task in self._tasks}

    def observe(self, output: Output, targets: Mapping[str, Tensor]) -> Tensor:
        """One row, of each task's right answers and questions."""
        assert output.guesses is not None
        order, dialogue = output.order.argmax(1), output.dialogue.argmax(1)
        guesses = {"order": order, "dialogue": dialogue, "masked": output.guesses}
        truths = {**targets, "masked": targets["masked"][targets["masked"] != IGNORED]}
        right = [int((guesses[task] == truths[task]).sum()) for task in self._tasks]
        return torch.tensor([[*right, *self.counts(targets).values()]])

    def scores(self, observations: Tensor) -> dict[str, float | None]:
        right, asked = observations.sum(0).view(2, -1).tolist()
        named = zip(self._tasks, right, asked, strict=True)
        return {f"{task}_accuracy": hits / count if count else None for task, hits, count in named}

    def _summary(self, metrics: Mapping[str, Any]) -> list[str]:
        return ["  ".join(f"{t} {metrics[t]:.4f}" for t in self._tasks if metrics[t] is not None)]

    @torch.no_grad()
    def _generate(self, model: nn.Module, prompt: str, sampling: Sampling) -> str:
        """The prompt with its likeliest token for each [MASK], filled in from the left."""
        assert isinstance(model, Ernie)
        if sampling.chat:
            raise ShoalError("--chat is for runs of gpt and lm; leave it out.")
        tokenizer, (text, *rest) = self.tokenizer, prompt.split("[MASK]")
        if not rest:
            raise ShoalError(
                "--prompt has no [MASK] for ernie to fill in; write one for each token."
            )
        ids, holes = [tokenizer.start_id, *tokenizer.encode(text)], []
        for part in rest:
            holes.append(len(ids))
            ids += [tokenizer.mask_id, *tokenizer.encode(part)]
        if len(ids) >= model.config.positions:
            raise ShoalError(
                f"--prompt is over the model's {model.config.positions} tokens; cut it."
            )
        tokens = torch.tensor([[*ids, tokenizer.end_id]], device=model.embedding.weight.device)
        for hole, part in zip(holes, rest, strict=True):
            labels = torch.full_like(tokens, IGNORED)
            labels[0, hole] = 0
            inputs = tokens, torch.zeros_like(tokens), tokens.new_tensor([len(ids) + 1]), labels
            best = int(model(*inputs, among=tokens.new_tensor(tokenizer.ordinary)).guesses)
            tokens[0, hole], piece = best, tokenizer.backend.id_to_token(best)
            text = (
                text.rstrip(" ") + piece[2:] + part
                if piece.startswith("##")
                else text + piece + part
            )
        return text

    def _export(self, weights: Mapping[str, Tensor], folder: Path) -> str:
        transformers.export(self.config, weights, self.tokenizer, folder)
        return f"load it with transformers.ErnieForPreTraining.from_pretrained({str(folder)!r})"
