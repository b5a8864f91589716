"""Next-token prediction on text or chats, and learning from preferences, rewards or a teacher."""

import copy
import json
import logging
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import cached_property, partial
from pathlib import Path
from textwrap import shorten
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from shoal.checkpoint import SavedWeights
from shoal.data import GENERATION, PretrainedModel, Samples, Stored, replacing_model
from shoal.data.chat import ChatFiles, ChatTemplate, read_prompts
from shoal.data.text import Tokenizer, load_tokenizer, tokenizer_of_transformers
from shoal.devices import device_of
from shoal.distributed import Layout, Mesh, gather_json
from shoal.errors import ShoalError
from shoal.generation import Decoder, Generator, RewardError, Rewards, mean_of
from shoal.nn import Criterion, cross_entropies, without_adapters
from shoal.nn.moe import describe_load, routing_metrics
from shoal.parallel import forward_only, mesh_of, round_weights
from shoal.recipes.language.answering import Prompting
from shoal.recipes.language.config import DistillConfig, GRPOConfig
from shoal.recipes.language.data import Data, PromptFiles, Questions
from shoal.recipes.language.distillation import Distillation, Teacher
from shoal.recipes.language.grpo import GRPO
from shoal.recipes.language.objectives import Objective, Preference
from shoal.recipes.language.peft import Published, Quantization, write_adapter
from shoal.recipes.language.rounding import Rounding
from shoal.recipes.language.tokens import token_layers, untrained
from shoal.recipes.language.weights import Config, StartsFromWeights
from shoal.recipes.registry import find_rewards
from shoal.training import (
    Exporting,
    RunFolder,
    Sampling,
    built_model,
    in_eval_mode,
    inherited_config,
    path_or_hub_name,
    placed_model,
    weight_dtype,
)

log = logging.getLogger("shoal")

_SHOWN_CHARS = 200
_SHOWN_ANSWERS = 5
_BASE = "base"


class LanguageRecipe(StartsFromWeights[Config]):
    """Its model takes `tokens`, `targets` and for chats `lengths`, and returns their loss."""

    _TOKENIZER_FILES: tuple[str, ...] = ("tokenizer.json", "vocab.json")
    _trains_with_teacher = False
    slides = False
    """Whether an answer that fills the context goes on from its later half."""

    def __init__(self, config: Config, assets: Path | None) -> None:
        super().__init__(config, assets)
        self._objective, self._step_tokens = Objective(), 0
        """That of the latest batch."""
        self._objectives: dict[str, Any] = {
            "targets": self._objective,
            "pairs": Preference(config.dpo.beta, config.batch, weight_dtype(config)),
            "prompts": GRPO(config.grpo),
            "teacher": Distillation(),
        }
        self._shown_answers: list[list[str]] = []
        self._references: dict[nn.Module, nn.Module] = {}

    @classmethod
    def frozen(cls, source: str, **changes: Any) -> Self:
        run, inherited = RunFolder.named(source), inherited_config(cls, source)._suited_to({})
        config: Any = replace(inherited, init_from=path_or_hub_name(source), **changes)
        recipe = cls(config, run.path if run.config.exists() else None)
        recipe.init_checkpoint = run.model_checkpoint() if recipe.assets else None
        recipe._is_reference = True
        return recipe

    @abstractmethod
    def decoder(self, model: nn.Module, device: torch.device) -> Decoder:
        """Return the model with an empty cache, for the generator."""

    @property
    @abstractmethod
    def context(self) -> int:
        """The most positions that the model can generate in."""

    @abstractmethod
    def expert_metrics(self, model: nn.Module) -> dict[str, Any]:
        """Return the step's metrics on the use of the experts."""

    @abstractmethod
    def write_merged_model(
        self, weights: Mapping[str, Stored], dtype: torch.dtype | None, staging: Path, folder: Path,
        rounding: Rounding | None = None,
    ) -> str:  # fmt: skip
        """Write the weights and config.json, and say how to load them from `folder`."""

    def published_tokenizer(self, source: PretrainedModel) -> Tokenizer:
        """Text needs no transformers, which chats do for their template anyway."""
        if self._data.kind() == "text":
            return load_tokenizer(source.address, self.origin.stops())
        return tokenizer_of_transformers(source, self.origin.stops())

    @property
    def _tokenizer_source(self) -> Published | None:
        return self._published

    @cached_property
    def _data(self) -> Data:
        return Data(self.config)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """None for a run on token stores that came without one."""
        config, published = self.config, self._tokenizer_source
        if self.assets is not None:
            path = self.assets / "tokenizer.json"
            return load_tokenizer(path) if path.exists() else None
        if published and (source := published.with_tokenizer(*self._TOKENIZER_FILES)):
            if config.tokenizer:
                raise source.refusal("has a tokenizer of its own; drop --tokenizer.")
            return self.published_tokenizer(source)
        if config.tokenizer:
            return load_tokenizer(config.tokenizer)
        if self._published and not (self._data.has_stores() or self.is_only_traced):
            raise self._published.named.refusal("has no tokenizer.json; name one with --tokenizer.")
        return self._data.own_tokenizer(self.vocab_size)

    @cached_property
    def _template(self) -> ChatTemplate:
        return self._template_of(self.tokenizer)

    def _template_of(self, tokenizer: Tokenizer | None) -> ChatTemplate:
        if tokenizer is None or not tokenizer.kept.get("chat_template"):
            raise ShoalError(
                f"the tokenizer of {self.assets or self.config.out} has no chat template; train on "
                "chats, or with --chat-template."
            )
        return ChatTemplate(tokenizer, self.origin.stops(), date.fromisoformat(self.origin.date))

    def prepare(self) -> None:
        config = self.config
        narrows = not {"attention", "experts"} <= set(config.lora.targets)
        if not config.lora.rank and (config.lora.alpha is not None or narrows):
            raise ShoalError(
                "--lora.alpha and --lora.targets need a --lora.rank; add one, such as 8."
            )
        if self._published and not (config.data or self.is_only_traced):
            raise self._published.named.refusal("has nothing to learn from; give it --data.")
        # Opened first, so that a wrong path is found before a tokenizer is trained.
        for paths in (config.data, config.val_data or config.data):
            self._data.open(paths)
        if self._is_new:
            kind = self._data.kind()
            self.origin = replace(
                self.origin, samples=kind, token_rows=[], adapts_shared=True, teacher_digest=None
            )
            if self.tokenizer is not None:
                self._data.settle_template(self.tokenizer)
                self._settle_tokens(self.tokenizer)
            elif config.add_tokens:
                raise ShoalError("--add-tokens needs a tokenizer; name one with --tokenizer.")
        elif (kind := self._data.kind()) != self.origin.samples:
            raise ShoalError(
                f"--data has {kind}, and {self.assets} trained on {self.origin.samples}; another "
                f"kind of sample takes a new run, with --init-from {self.assets}."
            )
        self._settle_objective()
        if self._published or self._needs_start:
            _ = self._start  # So that it is refused now, if it has to be.
        if self._published and not self.is_only_traced:
            self._sources.files()  # So that a dry run leaves them in the hub's cache.

    def _settle_objective(self) -> None:
        """Check the options of rewards and teachers against the data."""
        config, kind = self.config, self.origin.samples
        _ = self.rewards  # So that a wrong name is refused now.
        if kind == "prompts":
            self.best_metric, self.higher_is_better = "val_reward", True
            self.updates_per_step = config.grpo.updates
            for option in ("compile", "data_weights", "teacher"):
                if getattr(config, option):
                    raise ShoalError(f"GRPO takes no --{option.replace('_', '-')}; leave it out.")
        elif replace(config.grpo, max_tokens=1, batch=1) != GRPOConfig(max_tokens=1, batch=1):
            raise ShoalError(
                f"--data has {kind}, and GRPO needs a --reward and records that have only a "
                "prompt; name its field with --prompt-field, or leave the --grpo options out."
            )
        elif config.reward and (kind == "text" or not config.val_data):
            raise ShoalError(
                f"--data has {kind}, so --reward only scores evaluations; give it chats, and the "
                "records to answer as --val-data."
            )
        elif config.reward:  # So that a bad prompt is refused before any training.
            for paths in filter(None, (config.val_data, config.test_data)):
                for prompt in read_prompts(paths, config.prompt_field, config.encoding):
                    self.prompting(True).tokens_of(prompt)
        if self.origin.teacher_digest and not config.teacher:
            raise ShoalError(f"{self.assets} learns from a teacher; give its --teacher again.")
        if not config.teacher:
            if config.distill != DistillConfig():
                raise ShoalError("the --distill options need a --teacher; add one.")
            return
        if kind == "pairs":
            raise ShoalError("--teacher is for text and chats; leave it out for preferences.")
        self._teacher.require_vocabulary_of(self)
        if self._is_new and not self.is_only_traced:
            self.origin = replace(self.origin, teacher_digest=self._teacher.digest)
        elif not self.is_only_traced and self.origin.teacher_digest != self._teacher.digest:
            raise self._teacher.refusal(
                f"is not the teacher that {self.assets} began with; name that one's checkpoint, "
                f"or start a new run with --init-from {self.assets}."
            )
        self._trains_with_teacher = True

    @cached_property
    def rewards(self) -> Rewards:
        return find_rewards(self.config.reward)

    @cached_property
    def _teacher(self) -> Teacher:
        return Teacher(self)

    @property
    def is_traced(self) -> bool:
        """Whether its steps will run on tensors without values."""
        return self.is_only_traced or self.config.dry_run

    def check_options(self, layout: Layout) -> None:
        if self._trains_with_teacher:
            self._teacher.require_fit(layout)

    def _settle_tokens(self, tokenizer: Tokenizer) -> None:
        """Add a new run's tokens, give each a row, and choose the rows that are to learn."""
        texts = list(self.config.add_tokens)
        marker = self.origin.samples != "text" and self._template_of(tokenizer).end_marker
        if marker and marker not in (*tokenizer.added_tokens().values(), *texts):
            log.info(f"The chat template ends an answer with {marker}, which becomes a token")
            texts.append(marker)
        if texts:
            self.tokenizer = tokenizer = tokenizer.with_tokens(texts)
        new = {tokenizer.backend.token_to_id(text) for text in texts}
        size = max([self._published.rows_needed() if self._published else 0, *(n + 1 for n in new)])
        if size > self.vocab_size:
            self.origin = replace(self.origin, vocab_size=size)
        if self.config._is_partial and (rows := sorted(new | self._untrained_tokens(tokenizer))):
            self.origin = replace(self.origin, token_rows=rows)
            names = shorten(", ".join(map(tokenizer.backend.id_to_token, rows)), _SHOWN_CHARS)
            log.info(f"The rows of {len(rows):,} new or untrained token(s) learn too: {names}")

    def _untrained_tokens(self, tokenizer: Tokenizer) -> set[int]:
        """Find the data's special tokens that the first weights cannot tell from unused ones."""
        if not self._start:
            return set()
        data = self.config.data
        if self.origin.samples != "text":
            for paths in [(path,) for path in data] if self.config.data_weights else [data]:
                self.samples(paths)
        with torch.device("meta"):
            names = [f"{name}.weight" for name in token_layers(self.build_model())]
        used = self._data.special_tokens(tokenizer)
        spares = [*tokenizer.added_tokens(), *range(tokenizer.size, self.vocab_size)]
        weights = (self._start[name] for name in names if name in self._start)
        return {token for weight in weights for token in untrained(weight, used, spares)}

    def save_assets(self, folder: Path) -> None:
        self.origin.write(folder)
        if self.tokenizer is None:
            (folder / "tokenizer.json").unlink(missing_ok=True)  # From a run that never saved.
        else:
            self.tokenizer.save(folder)

    def samples(self, paths: Sequence[str]) -> Any:
        if isinstance(found := self._data.open(paths), PromptFiles):
            questions = Questions(
                found.prompts, self.prompting(self.has_chat_template), self.config
            )
            if questions.dropped:
                log.info(f"{paths[0]}: left out {questions.dropped:,} prompt(s) over --seq-len")
            return questions
        if isinstance(found, ChatFiles):
            return self._data.chats(paths, self._template, self.vocab_size)
        return self._data.windows(paths, self.tokenizer, self.vocab_size)

    def mixture_weights(self) -> Sequence[float]:
        return self.config.data_weights

    def sample_lengths(self, inputs: Any) -> Tensor | None:
        return inputs.get("lengths")

    def describe_data(self) -> Iterator[str]:
        yield from self._data.describe(self.tokenizer) if self.tokenizer else ()

    def throughput_unit(self) -> tuple[str, int]:
        if self.origin.samples == "prompts":
            return "answers", self.config.grpo.group
        return "tokens", self._data.tokens_per_sample()

    @staticmethod
    def mesh_of(model: nn.Module) -> Mesh:
        mesh = mesh_of(model)
        assert mesh is not None
        return mesh

    def micro_batch_outputs(self, model: nn.Module, inputs: Any) -> list[Any]:
        """Run a model on this rank's inputs without gradients. Every rank calls it."""
        autocast = partial(self.config.autocast, device_of(self.mesh_of(model).device))
        return forward_only(model, inputs, self.config.micro_batch, autocast)

    def outputs(self, model: nn.Module, inputs: Any) -> Tensor:
        """Return those outputs joined, for a model that gives each sample its own."""
        return torch.cat(self.micro_batch_outputs(model, inputs))

    @property
    def _is_its_own_reference(self) -> bool:
        return bool(self.config.lora.rank) and not self.config.train

    def frozen_models(self, model: nn.Module) -> list[nn.Module]:
        if self._trains_with_teacher:
            return [self._teacher.meta_model]
        return [model] if self._has_reference and not self._is_its_own_reference else []

    def reference_outputs(self, model: nn.Module, inputs: Any) -> Tensor:
        """Return the outputs of the model that the run began with."""
        if not self._is_its_own_reference and model not in self._references:
            frozen = copy.copy(self)
            frozen._is_reference = True
            self._references[model] = placed_model(frozen, self.mesh_of(model), initialise=True)
        reference = self._references.get(model, model)
        with in_eval_mode(reference), without_adapters(reference):
            return self.outputs(reference, inputs)

    def begin_step(self, model: nn.Module, step: int, steps: int) -> None:
        self._objectives["prompts"].step = step

    def complete_batch(self, model: nn.Module, batch: tuple[Any, Any]) -> tuple[Any, Any]:
        """Choose the batch's objective, which an evaluation's data may change, and prepare it."""
        if not isinstance(batch[1], Tensor):
            kind = "prompts"
        elif batch[0]["tokens"].dim() == 3:
            kind = "pairs"
        else:
            kind = "teacher" if self._trains_with_teacher and model.training else "targets"
        self._objective = self._objectives[kind]
        inputs, targets = self._objective.complete(self, model, batch)
        if "lengths" in inputs:
            self._step_tokens = int(inputs["lengths"].sum())
        return inputs, targets

    def token_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return (T,) losses for logits (T, vocabulary). By default a fused kernel does this."""
        return cross_entropies(logits, targets)

    @property
    def _criterion(self) -> Criterion | None:
        return None if type(self).token_losses is LanguageRecipe.token_losses else self.token_losses

    def loss(self, output: Tensor, targets: Any) -> dict[str, Tensor]:
        return {"loss": self._objective.loss(output, targets)}

    def counts(self, targets: Any) -> dict[str, float]:
        return {"loss": self._objective.count(targets)}

    def observe(self, output: Tensor, targets: Any) -> Tensor | None:
        return self._objective.observe(output, targets)

    def scores(self, observations: Tensor) -> dict[str, float | None]:
        return self._objective.scores(observations)

    def has_loss_on(self, samples: Samples) -> bool:
        return isinstance(samples.batch(np.arange(1))[1], Tensor)

    def task_scores(
        self, model: nn.Module, samples: Samples, paths: Sequence[str]
    ) -> dict[str, Any]:
        """Answer each prompt greedily, and return the means of the rewards."""
        config, chat = self.config, self.has_chat_template
        if not config.reward:
            return {}
        if not self.has_loss_on(samples):
            prompts = [q.prompts[q.number] for q in samples.batch(np.arange(len(samples)))[1]]
        elif paths:
            prompts = read_prompts(paths, config.prompt_field, config.encoding)
        else:
            return {}
        prompting, generator = self.prompting(chat), self.generator(model, chat, config.grpo.batch)
        tokens, greedy = [*map(prompting.tokens_of, prompts)], Sampling(config.grpo.max_tokens, 0)
        with in_eval_mode(model):
            answers = [answer for (answer,) in generator.answers(tokens, 1, greedy)]
        texts, ids = [*map(prompting.text_of, answers)], [answer.tokens for answer in answers]
        scores = self.rewards(prompts, texts, ids, generator.mesh.group())
        if mean_of(scores["reward"]) is None:
            raise RewardError(f"{config.reward[0]} gave every answer None; make it score some.")
        shown = zip(prompts[:_SHOWN_ANSWERS], texts, scores["reward"], strict=False)
        self._shown_answers = [[p.chat.messages[-1]["content"], t, str(r)] for p, t, r in shown]
        means = {f"val_{name}": mean_of(each) for name, each in scores.items()}
        return means | {"val_answer_tokens": sum(map(len, ids)) / len(ids)}

    def report_figures(
        self, model: nn.Module, samples: Samples, observations: Tensor | None
    ) -> dict[str, Any]:
        return {"answers": self._shown_answers} if self._shown_answers else {}

    def step_metrics(self, model: nn.Module, step: int) -> dict[str, Any]:
        config, mesh = self.config, self.mesh_of(model)
        if self.origin.samples == "text":
            metrics: dict[str, Any] = {"tokens": step * config.batch * config.seq_len}
        else:
            metrics = {"step_tokens": sum(gather_json(self._step_tokens, mesh._data))}
        metrics |= self._objective.take_metrics(mesh) | self.expert_metrics(model)
        return metrics | routing_metrics(metrics.get("tokens_per_expert", ()))

    def progress_lines(self, metrics: Mapping[str, Any]) -> list[str]:
        lines = []
        if metrics.get("reward") is not None:
            lines.append(
                f"reward {metrics['reward']:.4f}, {metrics['answer_tokens']:.0f} tokens an answer, "
                f"{metrics['cut_off']:.0%} cut off"
            )
        if "reward_margin" in metrics:
            margin, accuracy = metrics["reward_margin"], metrics["reward_accuracy"]
            chosen, rejected = metrics["reward_chosen"], metrics["reward_rejected"]
            lines.append(
                f"reward margin {margin:.4f}, accuracy {accuracy:.0%}; chosen {chosen:.4f}, "
                f"rejected {rejected:.4f}"
            )
        if "tokens_per_expert" in metrics:
            lines += describe_load(metrics["tokens_per_expert"], metrics["dropped_tokens"])
        return lines

    @property
    def has_chat_template(self) -> bool:
        """A model that has learned only text from scratch has none, whatever its tokenizer has."""
        is_raw = self.origin.base is None and self.origin.samples == "text"
        return bool(self.tokenizer and self.tokenizer.kept.get("chat_template")) and not is_raw

    @property
    def generation_defaults(self) -> dict[str, Any] | None:
        """The generation config of the published model that the run began with, if any did."""
        return self.origin.generation if self.origin.model else None

    def prompting(self, chat: bool) -> Prompting:
        if (tokenizer := self.tokenizer) is None:
            raise ShoalError(
                f"{self.assets} was trained on a token store with no tokenizer; copy the store's "
                "tokenizer.json into that folder."
            )
        longest = math.inf if self.slides else self.context - 1
        return Prompting(tokenizer, self._template if chat else None, self.vocab_size, longest)

    def generator(self, model: nn.Module, chat: bool, batch: int) -> Generator:
        mesh, tokenizer = self.mesh_of(model), self.prompting(chat).tokenizer
        stops = {
            tokenizer.end_id,
            *self.origin.stops(),
            *([self._template.end_of_turn] if chat else []),
        }
        round_weights(model)
        return Generator(
            partial(self.decoder, model, mesh.device),
            mesh,
            partial(self.config.autocast, device_of(mesh.device)),
            stops,
            tokenizer.size,
            self.context,
            self.slides,
            batch,
        )

    def generate_text(self, model: nn.Module, prompt: str, sampling: Sampling) -> Iterator[str]:
        prompting = self.prompting(sampling.chat)
        tokens = prompting.typed(prompt)
        yield "" if sampling.chat else prompt
        yield from prompting.streamed(self.generator(model, sampling.chat, 1), tokens, sampling)

    def _generation_config(self) -> dict[str, Any]:
        """Return the source's, made to stop also where the run has taught the model to."""
        settings, tokenizer = self.origin.generation or self.origin.token_ids(), self.tokenizer
        own = settings.get("eos_token_id")
        stops = own if isinstance(own, list) else [] if own is None else [own]
        wanted = self.origin.stops() or ([tokenizer.end_id] if tokenizer else [])
        if self.origin.samples != "text":
            wanted.append(self._template.end_of_turn)
        every = list(dict.fromkeys([*stops, *wanted]))
        return (
            settings
            if every == stops
            else {**settings, "eos_token_id": every if every[1:] else every[0]}
        )

    def _write_generation_config(self, folder: Path) -> None:
        if generation := self._generation_config():
            (folder / GENERATION).write_text(json.dumps(generation, indent=1))

    def export_model(self, weights: SavedWeights, folder: Path, how: Exporting) -> str:
        if how.adapter and not self.config.lora.rank:
            raise ShoalError(f"{self.assets} was trained without --lora.rank; leave --adapter out.")
        if how.adapter and self.config.train:
            raise ShoalError(
                f"{self.assets} also trained the weights that --train names, which are no "
                "adapters; leave --adapter out."
            )
        bases = filter(None, (self.origin.base, self.origin.model))
        if self.config._is_partial and folder.resolve() in {Path(base).resolve() for base in bases}:
            raise ShoalError(
                f"--out {folder} holds the weights that {self.assets} adapts; choose another."
            )
        files = self._sources.files()
        with replacing_model(folder, how.adapter, files) as staging:
            if how.adapter:
                advice = self._write_adapter(weights, how.dtype or torch.float32, staging, folder)
            else:
                advice = self._write_merged(weights, how.dtype, staging, folder)
            if self.tokenizer is not None:
                self.tokenizer.save_beside(files, staging)
            self._write_generation_config(staging)
        return advice

    def _write_merged(
        self, weights: SavedWeights, dtype: torch.dtype | None, staging: Path, folder: Path
    ) -> str:
        config = self.config
        is_tuned = config.init_from or config._is_partial
        rounding = Rounding(config.seed, self._untuned if is_tuned else None)
        advice = self.write_merged_model(self._trained(weights), dtype, staging, folder, rounding)
        has_adapter = config.lora.rank and not config.train
        if verdict := rounding.verdict("--dtype fp32" + ", or --adapter" * bool(has_adapter)):
            log.info(verdict)
        return advice

    def _write_adapter(
        self, weights: SavedWeights, dtype: torch.dtype, staging: Path, folder: Path
    ) -> str:
        if (deltas := self._deltas_since_published(weights)) is not None:
            base, quantization = (
                self._sources.model(prefers_original=True),
                self._base_quantization(),
            )
        else:
            deltas, base = (
                self._own_deltas(weights),
                PretrainedModel(str(folder.absolute() / _BASE)),
            )
            log.info(
                f"No published model has the run's first weights, so they go to {folder / _BASE}"
            )
            quantization = Quantization()
            (staging / _BASE).mkdir()
            first = self._frozen(built_model(self, on_meta=True))
            wide = torch.promote_types(dtype, torch.float32)
            self.write_merged_model(first, wide, staging / _BASE, folder / _BASE)
            self._write_generation_config(staging / _BASE)
        write_adapter(deltas, base, quantization, dtype, staging)
        return f"load it with peft.AutoPeftModelForCausalLM.from_pretrained({str(folder)!r})"
