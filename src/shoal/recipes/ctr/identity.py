"""A model is known by a digest of its weights, whatever holds them and in whatever order."""

import hashlib
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from shoal.ops.numba import Array, kernel, mix
from shoal.parallel import Page


@kernel
def _hashes(ids: Array, words: Array) -> Array:
    out = np.empty(len(ids), np.int64)
    for row in range(len(ids)):
        state = mix(ids[row])
        for word in words[row]:
            state = mix(state ^ np.int64(word))
        out[row] = state
    return out


class Identity:
    def __init__(self, dense: Mapping[str, Tensor]) -> None:
        self._dense, self._sum = hashlib.sha256(), 0
        for name in sorted(dense):
            self._dense.update(name.encode() + dense[name].numpy().tobytes())

    def add(self, page: Page) -> Array:
        """Returns a hash of each row with its id."""
        hashes = _hashes(page["id"], np.ascontiguousarray(page["weight"]).view(np.uint32))
        self._sum = (self._sum + int(hashes.sum())) % 2**64
        return hashes

    def __str__(self) -> str:
        return self._dense.hexdigest()[:16] + f"{self._sum:016x}"
