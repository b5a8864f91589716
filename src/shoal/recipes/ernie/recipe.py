"""The encoder, its tokenizer and its first weights, for whichever task the options name."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shoal.checkpoint import SavedWeights
from shoal.data import PretrainedModel, Samples, cached, copy_files, kept_files, stamps
from shoal.data.tabular import tabular_files
from shoal.data.text import pieces_of
from shoal.distributed import Layout
from shoal.errors import ShoalError
from shoal.nn.attention import require_whole_heads
from shoal.parallel import SplitPlan
from shoal.random import normal
from shoal.recipes.ernie import transformers
from shoal.recipes.ernie.classifying import Classifying
from shoal.recipes.ernie.config import CONTINUING_LR, ErnieConfig
from shoal.recipes.ernie.examples import examples_in
from shoal.recipes.ernie.labelling import Labelling, saved_labels
from shoal.recipes.ernie.parallelize import ENCODER, PRETRAINING
from shoal.recipes.ernie.pretraining import Pretraining, documents_in
from shoal.recipes.ernie.tagging import Tagging
from shoal.recipes.ernie.task import Task
from shoal.recipes.ernie.wordpiece import DEFAULT_VOCABULARY, WordPieces, train_wordpieces
from shoal.training import Recipe, RunFolder, Sampling, read_options

log = logging.getLogger("shoal")

Readers = dict[str, Callable[[tuple[slice, ...]], Tensor]]


class ErnieRecipe(Recipe[ErnieConfig]):
    recipe_name = "ernie"
    config_type = ErnieConfig
    prepares_only_to_train = True
    supports_half_weights = True

    def __init__(self, config: ErnieConfig, assets: Path | None) -> None:
        super().__init__(replace(config, model=config.model.settled()), assets)
        self._imports = config.init_from if assets is None else None

    @classmethod
    def pretrained_config(cls, source: str) -> ErnieConfig:
        usual, (model, vocab_size) = (
            ErnieConfig(),
            transformers.read_config(PretrainedModel(source)),
        )
        optim, seq_len = replace(usual.optim, lr=CONTINUING_LR), min(usual.seq_len, model.positions)
        return replace(usual, model=model, vocab_size=vocab_size, optim=optim, seq_len=seq_len)

    def mixture_weights(self) -> Sequence[float]:
        return self.config.data_weights

    def sample_lengths(self, inputs: Any) -> Tensor:
        return inputs[2]

    def check_options(self, layout: Layout) -> None:
        config = self.config
        require_whole_heads(config.model.heads, layout)
        if config.seq_len > (positions := config.model.positions):
            raise ShoalError(
                f"--seq-len {config.seq_len} is more than the model's {positions} positions; "
                "lower it."
            )
        if config.task and not config.data:
            raise ShoalError(f"--task {config.task} has no built-in data; give --data some.")
        if config.task and config.data_weights:
            raise ShoalError("--data-weights is for pretraining; leave it out.")
        if config.pair_field and config.task != "classify":
            raise ShoalError("--pair-field is for --task classify; give that, or leave it out.")
        if config.label != "label" and not config.task:
            raise ShoalError("--label is for --task classify or tag; give one, or leave it out.")

    def plan(self) -> SplitPlan:
        return ENCODER if self.config.task else PRETRAINING

    @cached_property
    def tokenizer(self) -> WordPieces:
        config = self.config
        if source := self.assets or self._imports or config.tokenizer:
            return WordPieces.load(source)
        size, fields = config.vocab_size or DEFAULT_VOCABULARY, [config.text_field]
        if config.task:
            files, fields = tabular_files(config.data), [*fields, config.pair_field or config.task]
            whole = (text for example in examples_in(files, config) for text in example.texts)
            texts = (piece.text for text in whole for piece in pieces_of([text]))
        else:
            documents = documents_in(config.data, config)
            files, texts = documents.files, (passage.text for passage in documents)

        def train(folder: Path) -> None:
            train_wordpieces(texts, size).save(folder)

        key = [stamps(files), *fields, config.encoding, size]
        return WordPieces.load(cached("wordpiece", key, train))

    @cached_property
    def _earlier(self) -> tuple[str | None, list[str]]:
        """The task and the labels of the run that this one resumes or starts from."""
        if self.assets is None:
            return None, []
        task = read_options(RunFolder(self.assets).config)[1].get("task")
        return task, saved_labels(self.assets) if task else []

    @cached_property
    def _task(self) -> Task:
        config, (task, labels) = self.config, self._earlier
        if config.task is None:
            return Pretraining(config, self.tokenizer)
        is_new = self.assets is None or self.init_checkpoint is not None
        kind = Classifying if config.task == "classify" else Tagging
        return kind(config, self.tokenizer, labels if task == config.task else [], is_new)

    def converts_checkpoint(self, checkpoint: Path) -> bool:
        labels = self._task.labels if isinstance(self._task, Labelling) else []
        return self._earlier != (self.config.task, labels)

    def _outline(self) -> nn.Module:
        with torch.device("meta"):
            return self.build_model()

    @cached_property
    def _pretrained(self) -> Readers:
        if self._imports:
            return transformers.weight_readers(PretrainedModel(self._imports), self._outline())
        if self.init_checkpoint is None or not self.converts_checkpoint(self.init_checkpoint):
            return {}
        weights = SavedWeights(self.init_checkpoint)
        kept = (name for name in weights if not name.startswith("classifier"))
        return {name: partial(lambda name, index: weights[name][index], name) for name in kept}

    def _slow_kernels(self) -> list[str]:
        return ["matmul", "attention"]

    def prepare(self) -> None:
        config, paths = self.config, self.config.val_data or self.config.data
        if self._imports and not (config.data or self.is_only_traced):
            raise PretrainedModel(self._imports).refusal(
                "has nothing to learn from; give it --data."
            )
        # A wrong path is found before any work.
        tabular_files(paths) if config.task else documents_in(paths, config)
        size = config.vocab_size or self.tokenizer.size
        if size < self.tokenizer.size:
            raise ShoalError(
                f"--vocab-size {size} leaves some of the tokenizer's {self.tokenizer.size} tokens "
                "outside the vocabulary; leave --vocab-size out."
            )
        self.config = replace(config, vocab_size=size)
        if config.task:
            self.samples(config.data)
        if (self._imports or self.init_checkpoint) and not self.is_only_traced:
            settled = self._task.unused() | {name.split(".")[0] for name in self._pretrained}
            fresh = {name for name, _ in self._outline().named_children()} - settled
            heads = (head for name, head in transformers.HEADS.items() if name in fresh)
            for head in dict.fromkeys(heads if self._pretrained else ()):
                log.info(f"{config.init_from} has no {head}, so that starts afresh")

    def _published_files(self) -> dict[str, Path]:
        """Return the published model's files that are not weights, even by way of other runs."""
        if self.assets is not None:
            return kept_files(RunFolder(self.assets).origin / "model", self.assets)
        return PretrainedModel(self._imports).other_files() if self._imports else {}

    def keep_base(self, run: RunFolder) -> None:
        if self.assets != run.path and ((files := self._published_files()) or run.origin.exists()):
            with run.replacing_origin() as folder:
                copy_files(files, folder / "model")

    def save_assets(self, folder: Path) -> None:
        self._task.save_assets(folder)

    def samples(self, paths: Sequence[str]) -> Samples:
        return self._task.samples(paths)

    def build_model(self) -> nn.Module:
        assert self.config.vocab_size is not None
        return self._task.build_model(self.config.vocab_size)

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

    def loss(self, output: Any, targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self._task.loss(output, targets)

    def counts(self, targets: Mapping[str, Tensor]) -> dict[str, float]:
        return self._task.counts(targets)

    def observe(self, output: Any, targets: Mapping[str, Tensor]) -> Tensor:
        return self._task.observe(output, targets)

    def scores(self, observations: Tensor) -> dict[str, float | None]:
        return self._task.scores(observations)

    def describe_data(self) -> Iterable[str]:
        return self._task.describe_data()

    def report_figures(
        self, model: nn.Module, samples: Samples, observations: Any
    ) -> dict[str, Any]:
        return self._task.figures(samples, observations)

    def progress_lines(self, metrics: Mapping[str, Any]) -> list[str]:
        return self._task.summary(metrics)

    def generate_text(self, model: nn.Module, prompt: str, sampling: Sampling) -> str:
        return self._task.generate(model, prompt, sampling)

    def predict_rows(
        self, model: nn.Module, paths: Sequence[str], out: Path, keep: Sequence[str]
    ) -> None:
        self._task.predict(model, paths, out, keep)

    def write_export(self, weights: Mapping[str, Tensor], folder: Path) -> str:
        transformers.export(self.config, self._task, weights, folder, self._published_files())
        return (
            f"load it with transformers.{self._task.architecture}.from_pretrained({str(folder)!r})"
        )
