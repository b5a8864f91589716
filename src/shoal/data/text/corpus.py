"""From the paths that a user names to memory-mapped tokens, by way of the cache."""

from collections.abc import Sequence
from pathlib import Path

from shoal.data.cache import cached, stamps
from shoal.data.text.documents import TextReader
from shoal.data.text.prepare import write_store
from shoal.data.text.stores import Store, find_stores
from shoal.data.text.tokenizer import Tokenizer, load_tokenizer, train_tokenizer
from shoal.errors import ShoalError


class Corpus:
    """Token stores and raw text, in any mixture."""

    def __init__(self, paths: Sequence[str | Path], text_field: str, encoding: str | None) -> None:
        found = [(Path(path), find_stores(Path(path))) for path in paths]
        self._stores = [store for _, stores in found for store in stores]
        raw = [path for path, stores in found if not stores]
        self.has_stores = bool(self._stores)
        self._text = TextReader(raw, text_field, encoding) if raw else None

    def own_tokenizer(self, vocab_size: int) -> Tokenizer | None:
        """Return the stores' tokenizer, if they name one; for raw text alone, one trained on it."""
        if self._stores:
            sources = [source for store in self._stores if (source := store.tokenizer_source())]
            return load_tokenizer(sources[0]) if sources else None
        text = self._text
        assert text is not None

        def train(folder: Path) -> None:
            train_tokenizer((piece.text for piece in text), vocab_size).save(folder)

        return load_tokenizer(cached("tokenizer", [self._text_key(), vocab_size], train))

    def _text_key(self) -> object:
        return self._text and [stamps(self._text.files), self._text.field, self._text.encoding]

    def stores(self, tokenizer: Tokenizer | None) -> list[Store]:
        """Return the given stores, and then the raw text as one more."""
        if tokenizer is not None:
            self._require_tokenizer(tokenizer)
        text = self._text
        if text is None:
            return self._stores
        if tokenizer is None:
            raise ShoalError(
                f"{text.paths[0]} is text, and the token store has no tokenizer beside it to read "
                "that with; name the store's tokenizer with --tokenizer."
            )
        key = [self._text_key(), tokenizer.digest]
        folder = cached("tokens", key, lambda out: write_store(text, tokenizer, out / "tokens"))
        return [*self._stores, *find_stores(folder / "tokens")]

    def _require_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Refuse a store that `shoal prepare` wrote with another tokenizer."""
        for store in self._stores:
            source = store.tokenizer_source()
            if source is None or source == store.prefix.parent:
                continue
            if load_tokenizer(source).backend.get_vocab() != tokenizer.backend.get_vocab():
                raise ShoalError(
                    f"{store.prefix} was prepared with the tokenizer in {source}, which is not the "
                    "run's; prepare all stores with one --tokenizer, and train with that one."
                )
