"""Cuts a stream of tokens into the samples of a language model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.data.order import Indices
from shoal.data.text.megatron import Tokens
from shoal.ops import IGNORED


class Windows:
    """Sample i reads `seq_len` tokens from position i * seq_len, and predicts each one's successor.

    The stores are read as one stream. The last window is padded, and its padding is not scored.
    """

    def __init__(self, stores: Sequence[Tokens], seq_len: int) -> None:
        self._stores, self._seq_len = stores, seq_len
        self._starts = np.cumsum([0, *map(len, stores)])
        self.tokens = int(self._starts[-1])

    def __len__(self) -> int:
        return -(-(self.tokens - 1) // self._seq_len)

    def _fill(self, row: Indices, position: int) -> None:
        store = int(np.searchsorted(self._starts, position, side="right")) - 1
        position -= int(self._starts[store])
        while len(row) and store < len(self._stores):
            part = self._stores[store][position : position + len(row)]
            row[: len(part)] = part
            row, store, position = row[len(part) :], store + 1, 0

    def batch(self, indices: Indices, epochs: Indices | None = None) -> tuple[Any, Tensor]:
        """Return inputs and targets, each (len(indices), seq_len)."""
        rows = np.full((len(indices), self._seq_len + 1), IGNORED, np.int64)
        for row, index in zip(rows, indices.tolist(), strict=True):
            self._fill(row, index * self._seq_len)
        tokens = torch.from_numpy(rows)
        return tokens[:, :-1].clamp(min=0), tokens[:, 1:].contiguous()
