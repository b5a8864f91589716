"""Picks each sequence's next token, by draws that are keyed by the sequence and the position.

Shapes: B sequences, V vocabulary.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.errors import ShoalError, _require_at_least
from shoal.random import random_words, uniform

_FILTERS = ("top_k", "top_p", "min_p")


@dataclass(frozen=True)
class Sampling:
    """How `generate` picks tokens. The defaults are for a model without a generation config."""

    max_tokens: int = 200
    temperature: float = 0.8
    top_k: int = 50
    seed: int = 0
    chat: bool = False
    """Whether a text is a user's message, to be answered."""
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        values = {"--max-tokens": self.max_tokens, "--temperature": self.temperature}
        _require_at_least(0, {**values, "--top-k": self.top_k})
        if not (0 < self.top_p <= 1 and 0 <= self.min_p <= 1):
            raise ShoalError("--top-p is a share above 0, and --min-p one from 0; use at most 1.")
        if not 0 < self.repetition_penalty < math.inf:
            raise ShoalError(
                f"--repetition-penalty is {self.repetition_penalty}; use a number above 0."
            )

    @classmethod
    def of(cls, config: Mapping[str, Any] | None, several: bool, given: Mapping[str, Any]) -> Self:
        """Return the `given` settings over those of transformers' generation `config`.

        Such a config is greedy unless it says otherwise. Asking for `several` answers to a prompt,
        or for a filter, turns sampling on.
        """
        given = {name: value for name, value in given.items() if value is not None}
        if config is None:
            return cls(**given)
        names = ("temperature", "repetition_penalty", *_FILTERS)
        own = {name: config[name] for name in names if isinstance(config.get(name), int | float)}
        sampling = replace(cls(temperature=1.0), **own)
        if not (config.get("do_sample") or several or given.keys() & _FILTERS):
            sampling = replace(sampling, temperature=0.0)
        return replace(sampling, **given)


def penalized(logits: Tensor, seen: Sequence[Sequence[int]], penalty: float) -> Tensor:
    """Make the tokens that each row of logits (B, V) has `seen` less likely."""
    if penalty == 1:
        return logits
    longest = max(map(len, seen))
    places = torch.tensor([[*row, *[row[0]] * (longest - len(row))] for row in seen])
    theirs = logits.gather(1, places := places.to(logits.device))
    return logits.scatter(1, places, torch.where(theirs < 0, theirs * penalty, theirs / penalty))


def _filtered(scores: Tensor, sampling: Sampling) -> Tensor:
    """Put -inf in place of the scores (B, V) that top-k, top-p and min-p rule out, in turn."""
    count = min(sampling.top_k or scores.shape[1], scores.shape[1])
    floors = []
    if count < scores.shape[1] or sampling.top_p < 1:
        best = scores.topk(count).values
        shares = best.softmax(1)
        kept = (shares.cumsum(1) - shares < sampling.top_p).sum(1, keepdim=True)
        floors.append(best.gather(1, kept - 1) if sampling.top_p < 1 else best[:, -1:])
    if sampling.min_p:
        floors.append(scores.amax(1, keepdim=True) + math.log(sampling.min_p))
    return scores.masked_fill(scores < torch.stack(floors).amax(0), -math.inf) if floors else scores


def draw(logits: Tensor, keys: Tensor, positions: Tensor, sampling: Sampling) -> Tensor:
    """Return (B,) tokens for logits (B, V), drawn by each sequence's key and position (B,).

    The largest score under Gumbel noise seldom changes with rounding, where a place in a running
    sum of probabilities would. Choosing a run of tokens first takes 2 sqrt(V) draws, and not V.
    """
    if not sampling.temperature:
        return logits.argmax(1)
    scores = _filtered((logits - logits.amax(1, keepdim=True)) / sampling.temperature, sampling)
    side = math.isqrt(scores.shape[1] - 1) + 1
    runs = F.pad(scores, (0, side * side - scores.shape[1]), value=-math.inf).view(-1, side, side)
    draws = uniform(random_words(keys, positions), (2, side)).clamp(min=2.0**-25)
    noise = draws.to(scores.dtype).log().neg().log().neg()
    run = (runs.logsumexp(2) + noise[:, 0]).argmax(1)
    within = runs[torch.arange(len(runs), device=runs.device), run]
    return run * side + (within + noise[:, 1]).argmax(1)
