"""Histories as batches. A sample has several of them end to end, so nothing is padded.

Shapes: B samples, L the length of the longest history that counts, N histories.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoal.data import Indices, checksum
from shoal.data.tabular import spans
from shoal.ops import IGNORED
from shoal.ops.numba import Array
from shoal.random import key_of
from shoal.recipes.rec.catalogue import Catalogue
from shoal.recipes.rec.logs import Log

Batch = tuple[tuple[Tensor, Tensor, Tensor], Tensor]

MISSED = 2**30
"""The rank of an item that would never be recommended."""
_USERS_LOOKED_AT = 1000


class Histories(NamedTuple):
    """Each from its oldest item."""

    items: Array  # places in the catalogue, or -1
    lengths: Array  # (N,)

    @classmethod
    def between(cls, log: Log, catalogue: Catalogue, starts: Array, stops: Array) -> "Histories":
        lengths = stops - starts
        return cls(catalogue.places(log.events.items[spans(starts, lengths)]), lengths)

    def owners(self) -> Array:
        return np.arange(len(self.lengths)).repeat(self.lengths)

    def seen(self) -> tuple[Array, Array]:
        """Return each distinct pair of a history and a known item in it, sorted by the item."""
        pairs = np.unique((self.items * len(self.lengths) + self.owners())[self.items >= 0])
        return pairs % max(1, len(self.lengths)), pairs // max(1, len(self.lengths))


@dataclass(frozen=True)
class Stream:
    """Every step from one training event to the user's next, cut into samples of L steps.

    So a step of training has as many targets for short histories as for long ones. Each epoch
    cuts at other places.
    """

    log: Log
    catalogue: Catalogue
    starts: Array  # (users,) where the events to train on begin
    stops: Array
    length: int
    seed: int

    @cached_property
    def _ends(self) -> Array:
        return (self.stops - self.starts - 1).clip(0).cumsum()

    @property
    def targets(self) -> int:
        return int(self._ends[-1])

    def __len__(self) -> int:
        return -(-self.targets // self.length)

    def batch(self, indices: Indices, epochs: Indices | None = None) -> Batch:
        """Return (B, L) items, the lengths of each sample's histories, and the next items."""
        each = [0] * len(indices) if epochs is None else epochs.tolist()
        shifts = {epoch: key_of(self.seed, "cut", epoch) % self.length for epoch in set(each)}
        firsts = indices * self.length + np.array([shifts[epoch] for epoch in each], np.int64)
        steps = (firsts[:, None] + np.arange(self.length)) % self.targets
        users = self._ends.searchsorted(steps, "right")
        events = self.stops[users] - 1 - (self._ends[users] - steps)
        begins = events == self.starts[users]
        begins[:, 0] = True
        lengths = np.zeros(begins.shape, np.int64)
        np.add.at(lengths, (np.arange(len(indices))[:, None], begins.cumsum(1) - 1), 1)
        items, following = map(
            torch.from_numpy, self.catalogue.places(self.log.events.items[[events, events + 1],])
        )
        return (items, torch.from_numpy(lengths), following), following

    def fingerprint(self) -> str:
        return f"{self.log.summary['checksum']:08x}{checksum([self.starts, self.stops]):08x}"


@dataclass(frozen=True)
class HeldOut:
    """Events to predict, each from all of its user's earlier ones. A sample has L of them."""

    log: Log
    catalogue: Catalogue
    starts: Array  # (users,) where their histories begin
    events: Array
    length: int
    repeats: bool

    def __len__(self) -> int:
        return -(-len(self.events) // self.length)

    def batch(self, indices: Indices, epochs: Indices | None = None) -> Batch:
        """Return the histories (B, any), their lengths and the next items (B, L); and as the
        targets, the ranks (B, L) that popularity gives those, or IGNORED where there is no user.
        """
        users = indices[:, None] * self.length + np.arange(self.length)
        is_real = users < len(self.events)
        starts, events = self.starts[users[is_real]], self.events[users[is_real]]
        past = Histories.between(self.log, self.catalogue, starts, events)
        lengths, following, ranks = np.zeros((3, *users.shape), np.int64)
        lengths[is_real] = past.lengths
        following[is_real] = wanted = self.catalogue.places(self.log.events.items[events])
        ranks[is_real], ranks[~is_real] = self._ranks_by_popularity(past, wanted), IGNORED
        items = np.full((len(indices), lengths.sum(1).max(initial=0)), -1)
        items[np.arange(items.shape[1]) < lengths.sum(1)[:, None]] = past.items
        tensors = [*map(torch.from_numpy, (items, lengths, following, ranks))]
        return (tensors[0], tensors[1], tensors[2]), tensors[3]

    def _ranks_by_popularity(self, past: Histories, wanted: Array) -> Array:
        """Return how many items come before the wanted ones, or MISSED."""
        of_items = self.catalogue.popularity_ranks
        ranks = of_items[wanted]
        is_missed = ranks == len(self.catalogue)
        if not self.repeats:
            owners, seen = past.seen()
            is_missed[owners[seen == wanted[owners]]] = True
            ranks = ranks - np.bincount(owners[of_items[seen] < ranks[owners]], None, len(ranks))
        return np.where(is_missed, MISSED, ranks)

    def share_of_repeats(self) -> float:
        """Return the share of the first users' events whose item the user had seen before."""
        starts, events = self.starts[:_USERS_LOOKED_AT], self.events[:_USERS_LOOKED_AT]
        items = self.log.events.items
        return float(np.mean([items[b] in items[a:b] for a, b in zip(starts, events, strict=True)]))

    def fingerprint(self) -> str:
        return f"{self.log.summary['checksum']:08x}{checksum([self.events]):08x}"
