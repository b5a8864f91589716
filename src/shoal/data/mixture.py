"""Several corpora as one data set, which training draws from by weight."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from shoal.data.order import Indices
from shoal.data.samples import Samples, order_of
from shoal.distributed import map_tensors
from shoal.errors import ShoalError
from shoal.random import key_of

# Corpora take turns in a pattern of about this length, so any step is reached at once.
_PERIOD = 100_000


def shares_of(weights: Sequence[float]) -> list[float]:
    if not all(0 < weight < math.inf and weight * _PERIOD >= sum(weights) for weight in weights):
        raise ShoalError(
            f"--data-weights is {' '.join(f'{weight:g}' for weight in weights)}; give each corpus "
            f"at least 1 part in {_PERIOD:,}, or leave it out of --data."
        )
    return [weight / sum(weights) for weight in weights]


def _joined(batches: Sequence[Any]) -> Any:
    if isinstance(first := batches[0], Mapping):
        return {name: _joined([batch[name] for batch in batches]) for name in first}
    if isinstance(first, tuple):
        return tuple(map(_joined, zip(*batches, strict=True)))
    return torch.cat(list(batches))


class Mixture:
    """Several data sets, one after another. Their batches must agree in shape."""

    def __init__(self, parts: Sequence[Samples], shares: Sequence[float]) -> None:
        self.parts, self.shares = parts, shares
        self._starts = np.cumsum([0, *map(len, parts)])
        counts = [round(share * _PERIOD) for share in shares]
        times = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
        pattern = np.repeat(np.arange(len(parts)), counts)[times.argsort(kind="stable")]
        self._turns = [np.flatnonzero(pattern == part) for part in range(len(parts))]
        self._pattern = pattern

    def __len__(self) -> int:
        return int(self._starts[-1])

    def order(self, start: int, stop: int, seed: int) -> tuple[Indices, Indices]:
        """Return the samples at these places of the run, and each one's epoch in its own part."""
        owners = self._pattern[np.arange(start, stop) % len(self._pattern)]
        indices, epochs = np.empty((2, stop - start), np.int64)
        periods, within = divmod(start, len(self._pattern))
        for part in np.unique(owners).tolist():
            turns, own, size = self._turns[part], owners == part, len(self.parts[part])
            first = periods * len(turns) + int(turns.searchsorted(within))
            last = first + int(own.sum())
            order = order_of(self.parts[part], first, last, key_of(seed, part))
            indices[own] = self._starts[part] + order
            epochs[own] = np.arange(first, last) // size
        return indices, epochs

    def batch(self, indices: Indices, epochs: Indices | None = None) -> tuple[Any, Any]:
        owners, batches = self._starts.searchsorted(indices, "right") - 1, []
        for part in np.unique(owners).tolist() or [0]:
            own = owners == part
            its_epochs = None if epochs is None else epochs[own]
            batches.append(self.parts[part].batch(indices[own] - self._starts[part], its_epochs))
        places = torch.from_numpy(owners.argsort(kind="stable").argsort())
        return map_tensors(_joined(batches), lambda tensor: tensor[places])

    def fingerprint(self) -> str:
        return " ".join(part.fingerprint() for part in self.parts)


def training_order(samples: Samples, start: int, stop: int, seed: int) -> tuple[Indices, Indices]:
    """Return the samples at these places of a run, and their epochs."""
    if isinstance(samples, Mixture):
        return samples.order(start, stop, seed)
    return order_of(samples, start, stop, seed), np.arange(start, stop) // len(samples)
