"""A run's tokenizer, and its samples of text or of chats."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from shoal.data import Samples, cached, read_text, stamps
from shoal.data.chat import (
    PLAIN_TEMPLATE,
    USUAL_TEMPLATE,
    ChatFiles,
    ChatSamples,
    ChatTemplate,
    Reading,
    chat_files,
    tokenized,
)
from shoal.data.text import (
    Corpus,
    Store,
    Tokenizer,
    Windows,
    load_tokenizer,
    python_text,
    train_tokenizer,
)
from shoal.errors import ShoalError
from shoal.random import key_of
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


class Data:
    """Opens each list of paths once."""

    def __init__(self, config: LanguageConfig) -> None:
        prompt, completion = config.prompt_field, config.completion_field
        if (prompt is None) != (completion is None):
            raise ShoalError("--prompt-field and --completion-field go together; give both.")
        fields = None if prompt is None or completion is None else (prompt, completion)
        self._reading = Reading(config.text_field, config._prefers_text, fields, config.encoding)
        self._config, self._opened = config, dict[tuple[str, ...], Corpus | ChatFiles]()
        self._chats: dict[tuple[str, ...], ChatSamples] = {}

    def open(self, paths: Sequence[str]) -> Corpus | ChatFiles:
        if (key := tuple(paths)) not in self._opened:
            config, chats = self._config, chat_files(paths, self._reading)
            self._opened[key] = chats or Corpus(
                paths or [python_text()], config.text_field, config.encoding
            )
        return self._opened[key]

    def kind(self) -> str:
        """Of the training samples."""
        found = self.open(self._config.data)
        return "text" if isinstance(found, Corpus) else "pairs" if found.pairs else "chats"

    def has_stores(self) -> bool:
        return isinstance(found := self.open(self._config.data), Corpus) and found.has_stores

    def stores(self) -> list[Store]:
        """Of a run without a tokenizer."""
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
        """For a new run. The tokenizer keeps it, for the run's later uses and for its export."""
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
