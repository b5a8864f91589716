"""Chats as memory-mapped tokens, by way of the cache, and the batches that are made of them."""

import json
import logging
import time
from collections.abc import Iterator
from dataclasses import astuple
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shoal.data._cache import cached, stamps
from shoal.data._checksum import checksum_in
from shoal.data._order import Indices
from shoal.data.chat._files import ChatFiles
from shoal.data.chat._template import ChatTemplate
from shoal.data.text import Tokenizer
from shoal.errors import ShoalError
from shoal.ops import IGNORED

log = logging.getLogger("shoal")

_TOKENS, _ENDS, _COUNTS = "tokens", "ends", "counts.json"
_REPORT_SECONDS = 15
_SHOWN_CHARS = 600


def tokenized(files: ChatFiles, template: ChatTemplate, seq_len: int) -> "ChatSamples":
    key = [stamps(files.files), astuple(files.reading), template.key(), seq_len]
    folder = cached("chats", key, lambda out: _write(files, template, seq_len, out))
    return ChatSamples(folder, files.pairs, seq_len)


def _has_target(tokens: list[int]) -> bool:
    return min(tokens[1:], default=0) < 0


def _write(files: ChatFiles, template: ChatTemplate, seq_len: int, folder: Path) -> None:
    counts, total, reported = (
        dict.fromkeys(("cut", "too_long", "silent", "highest"), 0),
        0,
        time.monotonic(),
    )
    with (folder / _TOKENS).open("wb") as tokens, (folder / _ENDS).open("wb") as ends:
        for chat in files:
            whole = template.sequences(chat)
            kept = [sequence[:seq_len] for sequence in whole]
            if not all(map(_has_target, kept)):
                counts["too_long" if all(map(_has_target, whole)) else "silent"] += 1
                continue
            counts["cut"] += kept != whole
            for sequence in kept:
                total += len(sequence)
                counts["highest"] = max(counts["highest"], max(sequence), ~min(sequence))
                tokens.write(np.array(sequence, "<i4").tobytes())
                ends.write(np.array(total, "<i8").tobytes())
            if time.monotonic() > reported + _REPORT_SECONDS:
                reported = time.monotonic()
                log.info(f"{total:,} tokens so far")
    if not total:
        raise ShoalError(
            f"{files.files[0]} has no answer within the first {seq_len} tokens; raise --seq-len."
            if counts["too_long"]
            else f"{files.files[0]} has no assistant's turn to learn from; add the answers."
        )
    (folder / _COUNTS).write_text(json.dumps({**counts, "empty": files.empty}))


class ChatSamples:
    """A sample is a chat, or a pair of them. A target `t` is stored as `~t`."""

    def __init__(self, folder: Path, pairs: bool, seq_len: int) -> None:
        self._folder, self.pairs, self._seq_len = folder, pairs, seq_len
        self.counts: dict[str, int] = json.loads((folder / _COUNTS).read_text())
        self._tokens = np.memmap(folder / _TOKENS, "<i4", "r")
        self._ends = np.memmap(folder / _ENDS, "<i8", "r")

    def __len__(self) -> int:
        return len(self._ends) // (1 + self.pairs)

    @property
    def tokens(self) -> int:
        return len(self._tokens)

    def fingerprint(self) -> str:
        files = [self._folder / _TOKENS, self._folder / _ENDS]
        return f"{self.tokens}:{checksum_in(files, [self._tokens, self._ends])}"

    def _sequence(self, number: int) -> Any:
        return self._tokens[self._ends[number - 1] if number else 0 : self._ends[number]]

    def batch(self, indices: Indices, epochs: Indices | None = None) -> tuple[Any, Any]:
        """Tokens and targets (samples, seq_len) and their lengths; or (samples, 2, ...) for pairs.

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

    def describe(self, tokenizer: Tokenizer) -> Iterator[str]:
        counts, kind = self.counts, "pair" if self.pairs else "chat"
        limit = f"--seq-len {self._seq_len}"
        reasons = {
            "too_long": f"no answer within {limit}",
            "silent": "no answer",
            "empty": "nothing",
        }
        lost = [f"{counts[name]:,} with {why}" for name, why in reasons.items() if counts[name]]
        yield (
            f"{len(self):,} {kind}(s) of {self.tokens:,} tokens; cut {counts['cut']:,} to {limit}, "
            f"and left out {', '.join(lost) or '0'}"
        )
        yield f"The first {kind}, with its targets in «»:"
        for number in range(1 + self.pairs):
            parts = []
            for is_target, run in groupby(self._sequence(number).tolist(), lambda token: token < 0):
                text = _shortened(tokenizer.decode([max(token, ~token) for token in run]))
                parts.append(f"«{text}»" if is_target else text)
            yield "  " + "".join(parts[:12]) + "…" * (len(parts) > 12)


def _shortened(text: str) -> str:
    """On one line, and with nothing that a terminal would obey."""
    if len(text) > _SHOWN_CHARS:
        text = f"{text[: _SHOWN_CHARS // 2]}…{text[-_SHOWN_CHARS // 2 :]}"
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
