"""What describes a packed batch, and the attention over it, for every back end."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.devices import device_of

# An attention weight's draw is column head * HEAD_COLUMNS + key of its query's row.
HEAD_COLUMNS = 1 << 16


class Sequences(NamedTuple):
    """Sequences that lie end to end. The host knows their lengths, and so never waits for them."""

    cu_seqlens: Tensor
    """(sequences + 1,) int32: where each begins, and where the last one ends."""
    lengths: Sequence[int]
    longest: int

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Sequences":
        bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
        return cls(device_of(device).upload(bounds, device), lengths, max(lengths, default=0))

    @classmethod
    def even(cls, count: int, length: int, device: torch.device) -> "Sequences":
        bounds = torch.arange(count + 1, dtype=torch.int32, device=device) * length
        return cls(bounds, [length] * count, length)

    def owners(self, tokens: int) -> Tensor:
        """Return the sequence of each of the `tokens` tokens."""
        places = torch.arange(tokens, dtype=torch.int32, device=self.cu_seqlens.device)
        return torch.searchsorted(self.cu_seqlens[1:], places, right=True)


class Drop(NamedTuple):
    rate: float
    keys: Tensor | None = None
    """An int64 for each query, which decides its draws. Without them torch's generator does."""
    first_head: int = 0


class Attending(NamedTuple):
    """All that `attention` is told beside its tensors."""

    queries: Sequences
    keys: Sequences
    is_packed: bool
    """Otherwise the sequences are the rows of a batch, whose shape recurs."""
    causal: bool
    window: int | None
    scale: float
    softcap: float | None
    dropout: Drop | None

    def with_keyed_dropout(self, query: Tensor) -> "Attending":
        if self.dropout is None or self.dropout.keys is not None:
            return self
        keys = torch.randint(-(2**63), 2**63 - 1, (len(query),), device=query.device)
        return self._replace(dropout=self.dropout._replace(keys=keys))


def pairs_seen(queries: int, keys: int, causal: bool, window: int | None) -> int:
    """Return how many pairs of a query and a key one sequence has."""
    if not causal:
        return queries * keys

    def up_to(count: int) -> int:
        return count * count - max(0, count - (window or count)) ** 2

    return (up_to(keys) - up_to(keys - queries)) // 2
