"""The gpt recipe's samples."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from shoal.data.text import Store, Windows
from shoal.random import key_of


class NextTokens(Windows):
    """The model takes the targets too, so that it never has to hold all the logits."""

    def __init__(self, stores: Sequence[Store], seq_len: int) -> None:
        super().__init__([store.tokens for store in stores], seq_len)
        self._sources = stores

    def fingerprint(self) -> str:
        return f"{self.tokens}:{key_of(*(store.checksum() for store in self._sources)) % 2**64:x}"

    def batch(self, indices: Any, epochs: Any = None) -> tuple[Any, Tensor]:
        tokens, targets = super().batch(indices)
        return (tokens, targets), targets
