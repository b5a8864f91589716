"""Tokenized text with its boundaries, written once to the cache and memory-mapped from there.

A token's mark is the boundary before it, plus DIALOGUE and REPLY for a token in a turn.
"""

import logging
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shoal.data import cached, existing_files, stamps
from shoal.errors import ShoalError
from shoal.ops.numba import Array
from shoal.recipes.ernie.config import MaskConfig
from shoal.recipes.ernie.documents import Documents, Passage
from shoal.recipes.ernie.segments import DOCUMENT, INSIDE, TURN, Lexicon, boundaries
from shoal.recipes.ernie.wordpiece import WordPieces

log = logging.getLogger("shoal")

LEVEL, DIALOGUE, REPLY = 7, 8, 16
_PASSAGES_AT_ONCE = 64


class Store(NamedTuple):
    tokens: Array
    marks: Array
    turns: Array
    """(turns, 2): where each turn starts, and the number of its document."""


def _marks(passage: Passage, encoding: Any, levels: Array) -> Array:
    starts, words = np.array(encoding.offsets)[:, 0], np.array(encoding.word_ids)
    # A boundary may lie at a space, or at a character that the tokenizer drops.
    ends = np.maximum.accumulate(starts)
    marks = np.maximum.reduceat(levels[: ends[-1] + 1], np.append(0, ends[:-1] + 1).clip(max=ends))
    marks[1:][words[1:] == words[:-1]] = INSIDE
    return marks if passage.role is None else marks | np.uint8(DIALOGUE | REPLY * passage.role)


def _encoded(passages: Iterable[Passage], tokenizer: WordPieces) -> Iterator[tuple[Passage, Any]]:
    remaining = iter(passages)
    while batch := list(islice(remaining, _PASSAGES_AT_ONCE)):
        texts = [passage.text for passage in batch]
        yield from zip(
            batch, tokenizer.backend.encode_batch(texts, add_special_tokens=False), strict=True
        )


def _write(documents: Documents, tokenizer: WordPieces, config: MaskConfig, folder: Path) -> None:
    lexicon = Lexicon(Path(config.lexicon), documents.encoding) if config.lexicon else None
    total = count = opening = 0
    with (
        (folder / "tokens").open("wb") as tokens,
        (folder / "marks").open("wb") as marks,
        (folder / "turns").open("wb") as turns,
    ):
        for passage, encoding in _encoded(documents, tokenizer):
            opening = max(opening, TURN * passage.starts_turn, DOCUMENT * passage.starts_document)
            if not len(encoding):
                continue
            levels = boundaries(passage.text, passage.spans, config.phrases, lexicon)
            levels[0], count = max(levels[0], opening), count + (opening == DOCUMENT)
            if opening and passage.role is not None:
                turns.write(np.array([total, count], "<i8").data)
            tokens.write(np.array(encoding.ids, _token_dtype(tokenizer)).data)
            marks.write(_marks(passage, encoding, levels).data)
            total, opening = total + len(encoding), 0
    if not total:
        raise ShoalError(f"{documents.paths[0]} has no text that the tokenizer reads; check it.")
    empty = f"; passed over {documents.empty:,} empty" if documents.empty else ""
    log.info(f"Tokenized {count:,} document(s) into {total:,} tokens{empty}")


def _token_dtype(tokenizer: WordPieces) -> str:
    return "<u2" if tokenizer.size <= 2**16 else "<i4"


def mapped(path: Path, dtype: str) -> Array:
    values = np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)
    values.flags.writeable = False
    return values


def stored(documents: Documents, tokenizer: WordPieces, config: MaskConfig) -> tuple[Store, Path]:
    """Return the store, and its folder in the cache."""
    lexicon = existing_files([Path(config.lexicon)] if config.lexicon else [])
    reading = [stamps([*documents.files, *lexicon]), documents.field, documents.encoding]
    key = [reading, tokenizer.digest, config.phrases]
    folder = cached("sentences", key, lambda out: _write(documents, tokenizer, config, out))
    tokens, marks = (
        mapped(folder / "tokens", _token_dtype(tokenizer)),
        mapped(folder / "marks", "u1"),
    )
    return Store(tokens, marks, mapped(folder / "turns", "<i8").reshape(-1, 2)), folder
