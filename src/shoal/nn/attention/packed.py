"""Dropout and bidirectional attention for sequences that lie end to end, without their padding.

Shapes: B sequences, T tokens in all, H hidden.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from shoal.distributed import Mesh, chunk
from shoal.nn.basic import Linear
from shoal.ops import Drop, Sequences, attention, dropout, places_of
from shoal.parallel import MeshAware
from shoal.random import DrawsByName, random_words


class Packing(NamedTuple):
    """Where each of some packed tokens came from."""

    sequences: Sequences
    samples: Tensor  # (T,)
    positions: Tensor  # (T,)

    @classmethod
    def of(cls, *masks: Tensor) -> list["Packing"]:
        """Pack the tokens that each mask (B, seq) chooses. The host waits once, for all."""
        packings = []
        for mask, lengths in zip(masks, torch.stack(masks).sum(2).tolist(), strict=True):
            places, seq = places_of(mask.flatten(), sum(lengths)), mask.shape[1]
            packings.append(cls(Sequences.of(lengths, mask.device), places // seq, places % seq))
        return packings

    def take(self, padded: Tensor) -> Tensor:
        """Return the (T,) chosen elements of (B, seq)."""
        return padded[self.samples, self.positions]

    def keys(self, site: DrawsByName) -> Tensor:
        """Return (T,) keys for the draws that `site` makes, the same however the batch is split."""
        each = site.sample_keys(len(self.sequences.cu_seqlens) - 1, self.samples.device)
        return random_words(each[self.samples], self.positions)


class Dropout(DrawsByName):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        return dropout(x, packing.keys(self), self.rate) if self.training and self.rate else x


class PackedAttention(MeshAware, DrawsByName):
    sums_side_inputs = True

    def __init__(self, hidden: int, heads: int, rate: float) -> None:
        super().__init__()
        self.heads, self.head_size, self.rate, self.first_head = heads, hidden // heads, rate, 0
        self.query, self.key = Linear(hidden, hidden), Linear(hidden, hidden)
        self.value, self.out = Linear(hidden, hidden), Linear(hidden, hidden)

    def _join(self, mesh: Mesh) -> None:
        self.first_head = chunk(self.heads, mesh.group("tp")).start

    def forward(self, asking: Tensor, askers: Packing, x: Tensor, packing: Packing) -> Tensor:
        """Return what the tokens `asking`, which are some or all of x (T, H), gather from x."""
        query, key, value = (
            rows.unflatten(1, (rows.shape[1] // self.head_size, self.head_size))
            for rows in (self.query(asking), self.key(x), self.value(x))
        )
        drops = self.training and self.rate
        drop = Drop(self.rate, askers.keys(self), self.first_head) if drops else None
        keys, queries = packing.sequences, askers.sequences
        out = attention(query, key, value, keys, queries=queries, causal=False, dropout=drop)
        return self.out(out.flatten(1))
