"""What the trainer asks of a data set, and how a share of one is held out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from shoal.data.order import Indices, shuffled
from shoal.random import key_of, random_words

Pick = Callable[[int, int], Indices]
"""Chooses so many of so many places, in rising order."""


class Samples(Protocol):
    def __len__(self) -> int: ...

    def batch(self, indices: Indices, epochs: Indices | None = None) -> tuple[Any, Any]:
        """Return the (inputs, targets) of these samples, of which there may be none.

        In training each has an epoch, by which to draw its masks or other noise afresh.
        """

    def fingerprint(self) -> str:
        """Return a digest that differs when the data does, so that a resumed run can tell."""


@dataclass(frozen=True)
class Subset:
    whole: Samples
    size: int
    to_whole: Callable[[Indices], Indices]

    def __len__(self) -> int:
        return self.size

    def batch(self, indices: Indices, epochs: Indices | None = None) -> tuple[Any, Any]:
        return self.whole.batch(self.to_whole(indices), epochs)

    def fingerprint(self) -> str:
        return self.whole.fingerprint()


class Grouped:
    """Samples in groups, such as the turns of a chat, which stay together.

    So a held-out sample has no kin in training, and a batch can share what its samples begin with.
    """

    def __init__(self, whole: Samples, firsts: Indices, sizes: Indices) -> None:
        self._whole, self._firsts, self._sizes = whole, firsts, sizes
        self._members = _members(firsts, sizes)
        self._order: tuple[tuple[int, int], Indices] | None = None

    def __len__(self) -> int:
        return len(self._members)

    def batch(self, indices: Indices, epochs: Indices | None = None) -> tuple[Any, Any]:
        return self._whole.batch(self._members[indices], epochs)

    def fingerprint(self) -> str:
        return self._whole.fingerprint()

    def order(self, start: int, stop: int, seed: int) -> Indices:
        """Return places `start` to `stop` of an endless order, in which the groups are shuffled."""
        epochs, places = np.divmod(np.arange(start, stop), len(self))
        for epoch in np.unique(epochs).tolist():
            if self._order is None or self._order[0] != (seed, epoch):
                count, firsts = len(self._sizes), self._sizes.cumsum() - self._sizes
                groups = shuffled(epoch * count, (epoch + 1) * count, count, seed)
                self._order = (seed, epoch), _members(firsts[groups], self._sizes[groups])
            places[epochs == epoch] = self._order[1][places[epochs == epoch]]
        return places

    def _held_out(self, count: int, pick: Pick) -> tuple[Samples, Samples]:
        if (groups := len(self._sizes)) == 1:
            return hold_out(Subset(self, len(self), lambda indices: indices), count, pick)
        is_held = np.zeros(groups, bool)
        is_held[pick(groups, max(1, count * groups // len(self)))] = True
        rest, held = (
            Grouped(self._whole, self._firsts[own], self._sizes[own]) for own in (~is_held, is_held)
        )
        return rest, held


def _members(firsts: Indices, sizes: Indices) -> Indices:
    return np.arange(sizes.sum()) + np.repeat(firsts - (sizes.cumsum() - sizes), sizes)


def evenly(size: int, count: int) -> Indices:
    """Return the last place of each of `count` strides."""
    return size // count * np.arange(1, count + 1) - 1


def order_of(samples: Samples, start: int, stop: int, seed: int) -> Indices:
    """Return places `start` to `stop` of an endless order with each sample once an epoch."""
    if isinstance(samples, Grouped):
        return samples.order(start, stop, seed)
    return shuffled(start, stop, len(samples), seed)


def from_each_stride(size: int, count: int) -> Indices:
    """Return one place, drawn by key, from each of `count` strides. The seed has no part in it.

    Every nth place could miss a label that takes turns with the others.
    """
    edges = np.arange(count + 1) * (size // count) + np.arange(count + 1) * (size % count) // count
    draws = random_words(key_of("held out", int(size)), torch.arange(count, device="cpu")).numpy()
    return edges[:-1] + draws % np.diff(edges)


def only(samples: Samples, places: Indices) -> Samples:
    return Subset(samples, len(places), places.__getitem__)


def without(samples: Samples, places: Indices) -> Samples:
    others_before = np.sort(places) - np.arange(len(places))
    size = len(samples) - len(places)
    return Subset(samples, size, lambda i: i + others_before.searchsorted(i, "right"))


def hold_out(samples: Samples, count: int, pick: Pick) -> tuple[Samples, Samples]:
    """Return the rest, and the `count` samples at the places that `pick` gives."""
    if hasattr(samples, "_held_out"):  # Some of its samples belong together.
        return samples._held_out(count, pick)
    places = pick(len(samples), count)
    return without(samples, places), only(samples, places)
