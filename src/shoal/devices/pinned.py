"""Pinned host memory in close sizes. Torch's own allocator rounds each up to a power of two."""

import mmap
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor


def pinned_size(size: int) -> int:
    """Return the bytes that hold `size`: whole pages, and at most a sixteenth more."""
    step = max(mmap.PAGESIZE, 1 << max(0, size.bit_length() - 5))
    return max(1, -(-size // step)) * step


class PinnedPool:
    """Keeps each buffer for the next tensor of its size, since pinning takes long.

    All copies to and from the buffers must be on one stream, which then orders their reuse.
    """

    def __init__(self, pin: Callable[[int, int], None]) -> None:
        """Make an empty pool. `pin(address, size)` locks some memory for the device."""
        self._pin, self._free = pin, defaultdict[int, list[Any]](list)

    def empty_like(self, like: Tensor) -> Tensor:
        free = self._free[size := pinned_size(like.nbytes)]
        if not free:
            free.append(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
            self._pin(np.frombuffer(free[0], np.uint8).ctypes.data, size)
        array = np.frombuffer(pages := free.pop(), np.uint8, like.nbytes)
        weakref.finalize(array, free.append, pages)
        form = torch.empty_like(like, device="meta")
        return torch.from_numpy(array).view(like.dtype).as_strided(form.shape, form.stride())
