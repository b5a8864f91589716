"""Dropout and bidirectional attention for sequences that lie end to end, without their padding.

Shapes: B sequences, T tokens in all, H hidden.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from shoal.devices import device_of
from shoal.distributed import Mesh, chunk
from shoal.nn._basic import Linear
from shoal.ops import Drop, Lengths, dropout, packed_attention, places_of
from shoal.parallel import MeshAware
from shoal.random import DrawsByName, random_words


class Packing(NamedTuple):
    """Where each of some packed tokens came from."""

    lengths: Lengths
    samples: Tensor  # (T,)
    positions: Tensor  # (T,)

    @classmethod
    def of(cls, *masks: Tensor) -> list["Packing"]:
        """For the tokens that each mask (B, seq) chooses. The host waits once, for all."""
        counts = torch.stack(masks).sum(2)
        packings = []
        for mask, own, known in zip(masks, counts, counts.tolist(), strict=True):
            places, seq = places_of(mask.flatten(), sum(known)), mask.shape[1]
            packings.append(cls(Lengths(own, max(known, default=0)), places // seq, places % seq))
        return packings

    def take(self, padded: Tensor) -> Tensor:
        """(T,) of (B, seq)."""
        return padded[self.samples, self.positions]

    def keys(self, site: DrawsByName) -> Tensor:
        """(T,) keys for the draws that `site` makes, the same however the batch is split."""
        each = site.sample_keys(len(self.lengths.counts), self.samples.device)
        return random_words(each[self.samples], self.positions)


class Dropout(DrawsByName):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        return dropout(x, packing.keys(self), self.rate) if self.training and self.rate else x


class PackedAttention(MeshAware, DrawsByName):
    def __init__(self, hidden: int, heads: int, rate: float) -> None:
        super().__init__()
        self.heads, self.head_size, self.rate, self.first_head = heads, hidden // heads, rate, 0
        self.query, self.key = Linear(hidden, hidden), Linear(hidden, hidden)
        self.value, self.out = Linear(hidden, hidden), Linear(hidden, hidden)

    def _join(self, mesh: Mesh) -> None:
        self.first_head = chunk(self.heads, mesh.group("tp")).start

    def forward(self, asking: Tensor, askers: Packing, x: Tensor, packing: Packing) -> Tensor:
        """What the tokens `asking`, which are some or all of x (T, H), gather from x."""
        query, key, value = (
            rows.unflatten(1, (rows.shape[1] // self.head_size, self.head_size))
            for rows in (self.query(asking), self.key(x), self.value(x))
        )
        drops = self.training and self.rate
        drop = Drop(self.rate, askers.keys(self), self.first_head) if drops else None
        fused = device_of(x.device).fused_attention and x.dtype != torch.float64
        out = packed_attention(query, key, value, askers.lengths, packing.lengths, drop, fused)
        return self.out(out.flatten(1))
