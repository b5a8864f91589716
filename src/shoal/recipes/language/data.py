"""A run's tokenizer, and its samples of text or of chats."""

import json
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shoal.data import Samples, cached, json_digest, read_text, stamps
from shoal.data.chat import (
    PLAIN_TEMPLATE,
    USUAL_TEMPLATE,
    ChatFiles,
    ChatSamples,
    ChatTemplate,
    Prompt,
    Reading,
    chat_files,
    has_only_prompts,
    read_prompts,
    tokenized,
)
from shoal.data.text import (
    Corpus,
    Store,
    Tokenizer,
    Windows,
    load_tokenizer,
    python_text,
    text_files,
    train_tokenizer,
)
from shoal.errors import ShoalError
from shoal.random import key_of
from shoal.recipes.language.answering import Prompting
from shoal.recipes.language.config import LanguageConfig

log = logging.getLogger("shoal")

_LONGEST_TEMPLATE = 1 << 20


class NextTokens(Windows):
    """The model takes the targets too, so that it never has to hold all the logits."""

    def __init__(self, stores: Sequence[Store], seq_len: int) -> None:
        super().__init__([store.tokens for store in stores], seq_len)
        self._sources = stores

    def fingerprint(self) -> str:
        return f"{self.tokens}:{key_of(*(store.checksum() for store in self._sources)) % 2**64:x}"

    def batch(self, indices: Any, epochs: Any = None) -> tuple[Any, Tensor]:
        tokens, targets = super().batch(indices)
        return {"tokens": tokens, "targets": targets}, targets


class PromptFiles:
    """Records that have only a prompt."""

    def __init__(self, paths: Sequence[str], field: str | None, encoding: str | None) -> None:
        self.prompts = read_prompts(paths, field, encoding)
        self.files, self.reading = text_files(map(Path, paths)), (field, encoding)
        self.pairs_of_text = all(isinstance(prompt.given, str) for prompt in self.prompts)
        """Whether, as for such pairs, a model without a template takes them as they are."""

    def texts(self) -> Iterator[str]:
        return (turn["content"] for prompt in self.prompts for turn in prompt.chat.messages)


@dataclass(frozen=True)
class Question:
    """A prompt's tokens, and its `number` among all the `prompts` that it was read with."""

    prompts: Sequence[Prompt]
    number: int
    tokens: list[int]


class Questions:
    """Prompts as samples. A batch's targets are a list of `Question`s, yet to be answered.

    Its inputs have the size of the longest answers, by which a micro-batch is chosen.
    """

    def __init__(
        self, prompts: Sequence[Prompt], prompting: Prompting, config: LanguageConfig
    ) -> None:
        tokens = map(replace(prompting, longest=math.inf).tokens_of, prompts)
        every = [Question(prompts, number, each) for number, each in enumerate(tokens)]
        self._all = [question for question in every if len(question.tokens) < config.seq_len]
        self.dropped, self._config = len(every) - len(self._all), config
        if self.dropped and not (config.drop_long and self._all):
            long = next(question for question in every if len(question.tokens) >= config.seq_len)
            raise ShoalError(
                f"{prompts[long.number].where} has {len(long.tokens):,} tokens, which leaves no "
                f"room for an answer in --seq-len {config.seq_len}; raise that, or add --drop-long."
            )

    def __len__(self) -> int:
        return len(self._all)

    def fingerprint(self) -> str:
        records = [question.prompts[question.number].record for question in self._all]
        return json_digest([json.dumps(records, default=str), [q.tokens for q in self._all]])

    def batch(self, indices: Any, epochs: Any = None) -> tuple[Any, list[Question]]:
        questions, grpo = [self._all[index] for index in indices], self._config.grpo
        sizes = [
            min(len(each.tokens) + grpo.max_tokens, self._config.seq_len) for each in questions
        ]
        lengths = torch.tensor(sizes, dtype=torch.int64)[:, None].expand(-1, grpo.group)
        tokens = lengths.new_zeros(()).expand(*lengths.shape, max(sizes, default=0))
        return {"tokens": tokens, "lengths": lengths}, questions


Opened = Corpus | ChatFiles | PromptFiles


class Data:
    """Opens each list of paths once."""

    def __init__(self, config: LanguageConfig) -> None:
        prompt, completion = config.prompt_field, config.completion_field
        if (prompt is None) != (completion is None) and not (prompt and config.reward):
            raise ShoalError("--prompt-field and --completion-field go together; give both.")
        fields = None if prompt is None or completion is None else (prompt, completion)
        self._reading = Reading(config.text_field, config._prefers_text, fields, config.encoding)
        self._config, self._opened = config, dict[tuple[str, ...], Opened]()
        self._chats: dict[tuple[str, ...], ChatSamples] = {}

    def open(self, paths: Sequence[str]) -> Opened:
        if (key := tuple(paths)) not in self._opened and self._has_only_prompts(paths):
            self._opened[key] = PromptFiles(paths, self._config.prompt_field, self._config.encoding)
        if key not in self._opened:
            config, chats = self._config, chat_files(paths, self._reading)
            self._opened[key] = chats or Corpus(
                paths or [python_text()], config.text_field, config.encoding
            )
        return self._opened[key]

    def _has_only_prompts(self, paths: Sequence[str]) -> bool:
        config = self._config
        if not (config.reward and paths) or config.completion_field:
            return False
        return bool(config.prompt_field) or has_only_prompts(paths, config.encoding)

    def kind(self) -> str:
        """Of the training samples."""
        found = self.open(self._config.data)
        if isinstance(found, PromptFiles):
            return "prompts"
        return "text" if isinstance(found, Corpus) else "pairs" if found.pairs else "chats"

    def has_stores(self) -> bool:
        return isinstance(found := self.open(self._config.data), Corpus) and found.has_stores

    def stores(self) -> list[Store]:
        """Return the token stores of a run without a tokenizer."""
        paths = {self._config.data, self._config.val_data or self._config.data}
        opened = [self.open(each) for each in paths]
        return [store for each in opened if isinstance(each, Corpus) for store in each.stores(None)]

    def own_tokenizer(self, vocab_size: int) -> Tokenizer | None:
        if isinstance(found := self.open(self._config.data), Corpus):
            return found.own_tokenizer(vocab_size)
        key = [stamps(found.files), repr(found.reading), vocab_size]
        texts = found.texts
        return load_tokenizer(
            cached("tokenizer", key, lambda out: train_tokenizer(texts(), vocab_size).save(out))
        )

    def settle_template(self, tokenizer: Tokenizer) -> None:
        """Choose a new run's chat template, which the tokenizer keeps for later and for export."""
        named, found = self._config.chat_template, self.open(self._config.data)
        if named is None and (isinstance(found, Corpus) or tokenizer.kept.get("chat_template")):
            return
        opening = tokenizer.decode(tokenizer.opening)
        if named == "none" or (named is None and getattr(found, "pairs_of_text", False)):
            template: Any = opening + PLAIN_TEMPLATE
        elif named is None:
            log.info("The tokenizer has no chat template, so it gets a simple one")
            template = opening + USUAL_TEMPLATE
        elif named.endswith(".jinja"):
            template = read_text(Path(named), _LONGEST_TEMPLATE)
        elif not (template := load_tokenizer(named).kept.get("chat_template")):
            raise ShoalError(
                f"--chat-template {named} has none; name a .jinja file or a chat model."
            )
        tokenizer.kept["chat_template"] = template

    def chats(self, paths: Sequence[str], template: ChatTemplate, vocab_size: int) -> Samples:
        files = self.open(paths)
        assert isinstance(files, ChatFiles)
        config = self._config
        chats = tokenized(files, template, config.seq_len, config.drop_long)
        self._chats[tuple(paths)] = chats
        if (token := chats.ids[-1]) >= vocab_size:
            raise ShoalError(
                f"{paths[0]} has the token {template.tokenizer.decode([token])!r}, number {token}, "
                f"and the model only {vocab_size:,}; use the model's own tokenizer."
            )
        return chats.by_chat()

    def special_tokens(self, tokenizer: Tokenizer) -> set[int]:
        """Return the added tokens that the chats read so far have, or for text its end."""
        used = {token for chats in self._chats.values() for token in chats.ids}
        return (used or {tokenizer.end_id}) & tokenizer.added_tokens().keys()

    def windows(
        self, paths: Sequence[str], tokenizer: Tokenizer | None, vocab_size: int
    ) -> NextTokens:
        corpus = self.open(paths)
        assert isinstance(corpus, Corpus)
        stores = corpus.stores(tokenizer)
        size = min(vocab_size, tokenizer.size) if tokenizer else vocab_size
        option = "--tokenizer that it was made with" if tokenizer else "right --vocab-size"
        for store in stores:
            store.require_within(size, f"train with the {option}.")
        windows = NextTokens(stores, self._config.seq_len)
        if not len(windows):
            raise ShoalError(f"{paths[0]} has a single token and nothing to predict; give more.")
        return windows

    def tokens_per_sample(self) -> int:
        own = [
            chats for paths, chats in self._chats.items() if set(paths) <= set(self._config.data)
        ]
        if not own:
            return self._config.seq_len
        return round(sum(chats.tokens for chats in own) / sum(map(len, own)))

    def describe(self, tokenizer: Tokenizer) -> Iterator[str]:
        for number, (paths, chats) in enumerate(self._chats.items()):
            counts, *notes = chats.describe_counts()
            yield f"{Path(paths[0]).name}{' and others' * bool(paths[1:])}: {counts}"
            yield from notes
            yield from () if number else chats.describe_first(tokenizer)
