"""A shuffled order of samples that is computed, not stored, so any step is reached at once."""

import numpy as np
from numpy.typing import NDArray

from shoal.ops.numba import permute
from shoal.random import key_of

_ROUNDS = 8

Indices = NDArray[np.int64]


def shuffled(start: int, stop: int, size: int, seed: int) -> Indices:
    """Return places `start` to `stop` of an endless order that has each sample once an epoch."""
    epochs, places = np.divmod(np.arange(start, stop, dtype=np.int64), size)
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    for epoch in range(start // size, (stop - 1) // size + 1):
        key, within = key_of(seed, "order", epoch), epochs == epoch
        keys = np.array([key_of(key, number) for number in range(_ROUNDS)], np.int64)
        places[within] = permute(places[within], size, half, keys)
    return places
