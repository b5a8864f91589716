"""A shuffled order of samples that is computed, not stored, so any step is reached at once."""

import numpy as np
import torch
from numpy.typing import NDArray

from shoal.random._draws import key_of, random_words

_ROUNDS = 8

Indices = NDArray[np.int64]


def _permute(indices: Indices, size: int, key: int) -> Indices:
    """Where a keyed permutation of range(size) sends `indices`.

    A Feistel network permutes the next power of four, and is applied again to whatever lands
    beyond `size`, which keeps it one to one.
    """
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    values = torch.from_numpy(indices).clone()
    pending = torch.ones_like(values, dtype=torch.bool)
    keys = [key_of(key, number) for number in range(_ROUNDS)]
    while pending.any():
        left, right = values[pending] >> half, values[pending] & mask
        for round_key in keys:
            left, right = right, left ^ (random_words(round_key, right) & mask)
        values[pending] = (left << half) | right
        pending = values >= size
    return values.numpy()


def shuffled(start: int, stop: int, size: int, seed: int) -> Indices:
    """Places `start` to `stop` of an endless order with each of `size` samples once an epoch."""
    epochs, places = np.divmod(np.arange(start, stop, dtype=np.int64), size)
    for epoch in np.unique(epochs).tolist():
        within = epochs == epoch
        places[within] = _permute(places[within], size, key_of(seed, "order", epoch))
    return places
