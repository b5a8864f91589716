"""Examples as the model's samples. A long text to tag is several windows, which overlap."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeAlias

import numpy as np
import tokenizers
import torch
from torch import Tensor

from shoal.data.text import SHORT_TEXT, leading_tokens, pieces_of
from shoal.ops import IGNORED
from shoal.ops.numba import Array
from shoal.recipes.ernie.examples import Example
from shoal.recipes.ernie.wordpiece import WordPieces

# A window has a row for each token. Its target is IGNORED unless the head reads it: a class; or 0
# for O, 2k + 1 for B and 2k + 2 for I of the kth type. A word's first piece has the word's place.
TOKEN, TYPE, TARGET, START, END = range(5)
_TEXTS_AT_ONCE, _CHARACTERS_AT_ONCE = 1024, 1 << 20

Answer = tuple[int, int, int]
"""The start, the end and the number of a label."""


class Window(NamedTuple):
    rows: Array
    entities: list[Answer]
    """Those that start in the part which it answers for."""
    flaws: int
    """Whether its text was cut; or how many of the entities start or end inside a word."""

    @property
    def read(self) -> int:
        return int((self.rows[:, TARGET] != IGNORED).sum())


class _Long(NamedTuple):
    """What is used of an encoding, in a tenth of its memory."""

    ids: list[int]
    offsets: Array
    word_ids: Array


Pieces: TypeAlias = tokenizers.Encoding | _Long
Tokenized = list[tuple[Example, list[Pieces]]]


def _of_long_text(text: str, tokenizer: WordPieces, needed: int | None) -> Pieces:
    """Encode only the start of a text if `needed` tokens will do, and else a part at a time."""
    if needed:
        return leading_tokens(tokenizer.backend, text, needed)
    ids, offsets, words, chars = [], [np.empty((0, 2), np.int32)], [np.empty(0, np.int32)], 0
    for part, _ in pieces_of([text]):
        encoded = tokenizer.backend.encode(part, add_special_tokens=False)
        offsets.append(np.array(encoded.offsets, np.int32).reshape(-1, 2) + chars)
        words.append(np.array(encoded.word_ids, np.int32) + chars)
        ids += encoded.ids
        chars += len(part)
    return _Long(ids, np.concatenate(offsets), np.concatenate(words))


def tokenized(
    examples: Iterable[Example], tokenizer: WordPieces, needed: int | None
) -> Iterator[Tokenized]:
    """Yield a few examples at a time, with their texts' pieces, or at least the first `needed`."""
    rest = iter(examples)
    while True:
        some, size = [], 0
        for example in islice(rest, _TEXTS_AT_ONCE):
            some.append(example)
            if (size := size + sum(map(len, example.texts))) > _CHARACTERS_AT_ONCE:
                break
        if not some:
            return
        texts = [text for example in some for text in example.texts]
        short = [text for text in texts if len(text) <= SHORT_TEXT]
        batch = iter(tokenizer.backend.encode_batch(short, add_special_tokens=False))
        pieces = (
            next(batch) if len(text) <= SHORT_TEXT else _of_long_text(text, tokenizer, needed)
            for text in texts
        )
        yield [(example, [next(pieces) for _ in example.texts]) for example in some]


def _rows(tokenizer: WordPieces, *parts: Sequence[int]) -> Array:
    tokens = [tokenizer.start_id, *(token for ids in parts for token in (*ids, tokenizer.end_id))]
    rows = np.tile(np.array([0, 0, IGNORED, -1, -1], np.int32), (len(tokens), 1))
    rows[:, TOKEN], rows[len(parts[0]) + 2 :, TYPE] = tokens, 1
    return rows


def to_classify(texts: Sequence[Pieces], label: int, tokenizer: WordPieces, seq_len: int) -> Window:
    """Make one window of a text or a pair.

    Of a pair that is too long, the longer text is cut first, as transformers does.
    """
    parts, room = [text.ids for text in texts], seq_len - 1 - len(texts)
    is_cut = sum(map(len, parts)) > room
    for rank, part in enumerate(sorted(parts, key=len) if is_cut else ()):
        del part[room // (len(parts) - rank) :]
        room -= len(part)
    rows = _rows(tokenizer, *parts)
    rows[0, TARGET] = label
    return Window(rows, [], is_cut)


def _words(text: Pieces, given: list[tuple[int, int]] | None) -> Array:
    """Return each piece's word's start and end, if the piece is the word's first.

    No `given` word is split.
    """
    (starts, ends), opens = np.array(text.offsets).T, np.diff(text.word_ids, prepend=-1) != 0
    if given is not None:
        lefts, rights = np.array(given).T
        first, last = (lefts.searchsorted(places, "right") - 1 for places in (starts, ends - 1))
        opens[1:] &= first[1:] > last[:-1]
        starts, ends = lefts[first], rights[last]
    places = np.full((len(opens), 2), -1)
    places[opens] = np.stack([starts[opens], ends[np.roll(opens, -1)]], 1)
    return places


def to_tag(
    text: Pieces, words: list[tuple[int, int]] | None, entities: Sequence[Answer],
    tokenizer: WordPieces, seq_len: int,
) -> list[Window]:  # fmt: skip
    """Cut windows, so that each piece has an eighth of a window or more on either side."""
    if not (ids := text.ids):
        return []
    places, tags, size = _words(text, words), np.zeros(len(ids), int), seq_len - 2
    margin = 0 if len(ids) <= size else max(1, size // 8)
    step, (starts, ends) = size - 2 * margin, np.array(text.offsets).T.copy()
    owned: list[list[Answer]] = [[] for _ in range(0, len(ids), step)]
    for start, end, kind in entities:
        first, stop = ends.searchsorted(start, "right"), starts.searchsorted(end)
        tags[first:stop], tags[first : min(first + 1, stop)] = 2 * kind + 2, 2 * kind + 1
        owned[min(first, len(ids) - 1) // step].append((start, end, kind))
    windows, (lefts, rights) = [], map(set, places.T.tolist())
    for first, own in zip(range(0, len(ids), step), owned, strict=True):
        left, stop = max(0, min(first - margin, len(ids) - size)), min(first + step, len(ids))
        rows = _rows(tokenizer, ids[left : left + size])
        read = rows[1 + first - left : 1 + stop - left]
        read[:, TARGET], read[:, START:] = tags[first:stop], places[first:stop]
        windows.append(Window(rows, own, sum(s not in lefts or e not in rights for s, e, _ in own)))
    return windows


def padded(windows: Sequence[Array], seq_len: int) -> tuple[tuple[Tensor, ...], Tensor]:
    """Return the model's inputs, and all the columns (B, S, 5)."""
    whole = np.tile([0, 0, IGNORED, -1, -1], (len(windows), seq_len, 1))
    for place, rows in enumerate(windows):
        whole[place, : len(rows)] = rows
    columns, lengths = torch.from_numpy(whole), torch.tensor([*map(len, windows)], dtype=torch.long)
    tokens, types = (columns[..., column].contiguous() for column in (TOKEN, TYPE))
    return (tokens, types, lengths, columns[..., TARGET] != IGNORED), columns
