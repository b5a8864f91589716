"""Chats as memory-mapped tokens, by way of the cache, and the batches that are made of them."""

import json
import logging
import struct
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import astuple
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shoal.data.cache import cached, stamps
from shoal.data.chat.files import ChatFiles
from shoal.data.chat.shapes import Chat
from shoal.data.chat.template import ChatTemplate
from shoal.data.digests import checksum_in
from shoal.data.order import Indices
from shoal.data.samples import Grouped, Samples
from shoal.data.text import Tokenizer
from shoal.errors import ShoalError
from shoal.ops import IGNORED

log = logging.getLogger("shoal")

_TOKENS, _ENDS, _SIZES, _SUMMARY = "tokens", "ends", "sizes", "summary.json"
_REPORT_SECONDS = 15
_SHOWN_CHARS, _SHOWN_SAMPLES, _SHOWN_FIELDS = 600, 6, 40
# Why a record is left out, and what is said of a file that has only such records.
_LEFT_OUT = {
    "unanswered": (
        "no answer within --seq-len {}",
        "has no answer within the first {} tokens; raise --seq-len.",
    ),
    "long": (
        "more than {} tokens",
        "has nothing that fits in {} tokens; raise --seq-len, or leave --drop-long out.",
    ),
    "equal": (
        "equal answers within --seq-len {}",
        "has no pair whose answers differ within the first {} tokens; raise --seq-len.",
    ),
    "bad": ("an answer that is labelled bad", "has only answers labelled bad; add good ones."),
    "silent": ("no answer", "has no assistant's turn to learn from; add the answers."),
    "empty": ("nothing", "has no records; add some."),
}


def tokenized(
    files: ChatFiles, template: ChatTemplate, seq_len: int, drops_long: bool = False
) -> "ChatSamples":
    """Tokenize the chats, or open their cached tokens.

    With `drops_long`, a chat that is over `seq_len` is left out, and otherwise it is cut.
    """
    key = [stamps(files.files), astuple(files.reading), template.key(), seq_len, drops_long]
    folder = cached("chats", key, partial(_write, files, template, seq_len, drops_long))
    return ChatSamples(folder, files.pairs, seq_len)


def _has_target(tokens: list[int]) -> bool:
    return min(tokens[1:], default=0) < 0


def _kept(
    chat: Chat, whole: list[list[int]], seq_len: int, drops_long: bool
) -> tuple[list[list[int]], str]:
    """Return the sequences to train on, and under what to count the chat."""
    if chat.is_bad:
        return [], "bad"
    kept = [sequence[:seq_len] for sequence in whole if _has_target(sequence[:seq_len])]
    is_long = any(len(sequence) > seq_len for sequence in whole)
    if len(kept) < (2 if chat.answers else 1):
        return [], "unanswered" if is_long else "silent"
    if is_long and drops_long:
        return [], "long"
    if chat.answers and kept[0] == kept[1]:
        return [], "equal"
    return kept, "cut" if is_long else "whole"


def _write(
    files: ChatFiles, template: ChatTemplate, seq_len: int, drops_long: bool, folder: Path
) -> None:
    counts, unread, used = Counter[str](), Counter[str](), set[int]()
    total, reported = 0, time.monotonic()
    with ExitStack() as stack:
        tokens, ends, sizes = (
            stack.enter_context((folder / name).open("wb")) for name in (_TOKENS, _ENDS, _SIZES)
        )
        for chat, whole in template.sequences_of(files, seq_len):
            kept, outcome = _kept(chat, whole, seq_len, drops_long)
            counts[outcome] += 1
            for name in dict.fromkeys(template.unread(chat)):
                unread[name] += 1
            if kept:
                sizes.write(struct.pack("<q", 1 if files.pairs else len(kept)))
            for sequence in kept:
                total += len(sequence)
                used.update(sequence)
                tokens.write(struct.pack(f"<{len(sequence)}i", *sequence))
                ends.write(struct.pack("<q", total))
            if time.monotonic() > reported + _REPORT_SECONDS:
                reported = time.monotonic()
                log.info(f"{total:,} tokens so far")
    if not total:
        reason = max(_LEFT_OUT, key=counts.__getitem__)
        raise ShoalError(f"{files.files[0]} {_LEFT_OUT[reason][1].format(seq_len)}")
    counts["empty"], ids = files.empty, sorted({max(token, ~token) for token in used})
    (folder / _SUMMARY).write_text(json.dumps({"counts": counts, "unread": unread, "ids": ids}))


class ChatSamples:
    """A sample is a chat, some of its turns, or a pair. A target `t` is stored as `~t`."""

    def __init__(self, folder: Path, pairs: bool, seq_len: int) -> None:
        self._folder, self.pairs, self._seq_len = folder, pairs, seq_len
        self._kind, summary = (
            "pair" if pairs else "chat",
            json.loads((folder / _SUMMARY).read_text()),
        )
        self._counts, self._unread = (Counter[str](summary[name]) for name in ("counts", "unread"))
        self.ids: list[int] = summary["ids"]
        """The tokens that occur, in order."""
        self._sizes = np.memmap(folder / _SIZES, "<i8", "r")
        self._tokens = np.memmap(folder / _TOKENS, "<i4", "r")
        self._ends = np.memmap(folder / _ENDS, "<i8", "r")

    def __len__(self) -> int:
        return len(self._ends) // (1 + self.pairs)

    def by_chat(self) -> Samples:
        """Return these samples, with those of one chat kept together."""
        if len(self) == len(self._sizes):
            return self
        return Grouped(self, self._sizes.cumsum() - self._sizes, np.asarray(self._sizes))

    @property
    def tokens(self) -> int:
        return len(self._tokens)

    def fingerprint(self) -> str:
        files = [self._folder / _TOKENS, self._folder / _ENDS]
        return f"{self.tokens}:{checksum_in(files, [self._tokens, self._ends])}"

    def _sequence(self, number: int) -> Any:
        return self._tokens[self._ends[number - 1] if number else 0 : self._ends[number]]

    def batch(self, indices: Indices, epochs: Indices | None = None) -> tuple[Any, Any]:
        """Return tokens and targets (samples, seq_len), or (samples, 2, ...), and lengths.

        The padding is only for the way to the model, which puts the samples end to end.
        """
        numbers = 2 * indices[:, None] + np.arange(2) if self.pairs else indices
        rows, lengths = np.zeros((numbers.size, self._seq_len + 1), np.int64), []
        for row, number in zip(rows, numbers.flatten().tolist(), strict=True):
            lengths.append(len(sequence := self._sequence(number)))
            row[: len(sequence)] = sequence
        marked = torch.from_numpy(rows).view(*numbers.shape, self._seq_len + 1)
        targets = torch.where(marked < 0, ~marked, IGNORED)[..., 1:].contiguous()
        inputs = {
            "tokens": torch.maximum(marked, ~marked)[..., :-1],
            "targets": targets,
            "lengths": torch.tensor(lengths, dtype=torch.int64).view(numbers.shape),
        }
        return inputs, targets

    def describe_counts(self) -> Iterator[str]:
        """Say how many records became samples, and what of the files does not reach the model."""
        counts, limit = self._counts, f"--seq-len {self._seq_len}"
        lost = [
            f"{counts[reason]:,} with {why.format(self._seq_len)}"
            for reason, (why, _) in _LEFT_OUT.items()
            if counts[reason]
        ]
        split = f" in {len(self):,} samples" if len(self) > len(self._sizes) else ""
        yield (
            f"{len(self._sizes):,} {self._kind}(s) of {self.tokens:,} tokens{split}; cut "
            f"{counts['cut']:,} to {limit}, and left out {', '.join(lost) or '0'}"
        )
        if counts["cut"]:
            yield f"A cut {self._kind} may lack its end; raise --seq-len, or add --drop-long"
        if unread := self._unread.most_common():
            named = (
                f'"{_shortened(name[:40])}" ({count:,})' for name, count in unread[:_SHOWN_FIELDS]
            )
            more = f", and {len(unread) - _SHOWN_FIELDS:,} more" * (len(unread) > _SHOWN_FIELDS)
            yield f"Fields that are not read, with their records: {', '.join(named)}{more}"

    def describe_first(self, tokenizer: Tokenizer) -> Iterator[str]:
        yield f"The first {self._kind}, with its targets in «»:"
        for number in range(2 if self.pairs else min(self._sizes[0], _SHOWN_SAMPLES)):
            parts = []
            for is_target, run in groupby(self._sequence(number).tolist(), lambda token: token < 0):
                text = _shortened(tokenizer.decode([max(token, ~token) for token in run]))
                parts.append(f"«{text}»" if is_target else text)
            yield "  " + "".join(parts[:12]) + "…" * (len(parts) > 12)


def _shortened(text: str) -> str:
    """Shorten a text to one line, with nothing that a terminal would obey."""
    if len(text) > _SHOWN_CHARS:
        text = f"{text[: _SHOWN_CHARS // 2]}…{text[-_SHOWN_CHARS // 2 :]}"
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
