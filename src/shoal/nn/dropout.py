"""Dropout of a language model's tokens, by draws that follow the sample and the position."""

import torch
from torch import Tensor

from shoal.nn.packed_batch import PackedBatch
from shoal.ops import dropout
from shoal.random import DrawsByName, random_words


class TokenDropout(DrawsByName):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor, packed: PackedBatch | None) -> Tensor:
        """Drop elements of (B, S, H), or of the tokens of `packed`."""
        if not (self.training and self.rate):
            return x
        if packed is None:
            samples = self.sample_keys(len(x), x.device)[:, None]
            positions = torch.arange(x.shape[1], device=x.device)
        else:
            samples = self.sample_keys(len(packed.real), x.device)[packed.samples()]
            positions = packed.positions
        keys = random_words(samples, positions).flatten()
        return dropout(x.flatten(0, 1), keys, self.rate).view(x.shape)
