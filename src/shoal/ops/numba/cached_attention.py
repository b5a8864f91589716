"""Attention from one new token of each sequence to its cached ones, which reads no padding.

Shapes: B sequences, N key-value heads, G query heads for each of those, D head size.
"""

from typing import Any

import numpy as np
from torch import Tensor

from shoal.ops.numba.runtime import ELEMENT_WORK, Array, Fused, array, lean_kernel, run_parts, split
from shoal.ops.numba.softmax import softmax_row
from shoal.ops.numba.words import prefetch

_AHEAD = 16


@lean_kernel
def _attend(
    query: Array, key: Array, value: Array, keys: Array, values: Array, lengths: Array, window: int,
    scale: np.float32, scores: Array, out: Array, first: int, every: int,
) -> None:  # fmt: skip
    """Take every so many of the sequences' heads, so that threads share long and short ones."""
    count, heads, groups, size = query.shape
    for number in range(first, count * heads, every):
        row, head = divmod(number, heads)
        last, own_keys, own_values = lengths[row], keys[row, head], values[row, head]
        start = max(0, last + 1 - window)
        for index in range(size):
            own_keys[last, index] = key[row, head, index]
        for index in range(out.shape[3]):
            own_values[last, index] = value[row, head, index]
        for place in range(start, last + 1):
            for line in range(0, 4 * size, 64):
                prefetch(own_keys.ctypes.data + (place + _AHEAD) * own_keys.strides[0] + line)
                prefetch(own_values.ctypes.data + place * own_values.strides[0] + line)
            theirs = own_keys[place]
            for group in range(groups):
                total, asking = np.float32(0), query[row, head, group]
                for index in range(size):
                    total += asking[index] * theirs[index]
                scores[group, place] = total
        for group in range(groups):
            shares, sums = scores[group], out[row, head, group]
            softmax_row(shares[start : last + 1], scale)
            for index in range(len(sums)):
                sums[index] = 0
            for place in range(start, last + 1):
                share, theirs = shares[place], own_values[place]
                for index in range(len(sums)):
                    sums[index] += share * theirs[index]


class FusedCachedAttention(Fused):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor,
        lengths: Tensor, window: int, scale: float,
    ) -> Tensor:  # fmt: skip
        """Attend from (B, N, G, D). It has no gradient, and `keys` and `values` are contiguous."""
        (count, heads, groups, size), positions = query.shape, keys.shape[2]
        result = query.new_empty(count, heads, groups, value.shape[2])
        bounds = split(count * heads, 4 * ELEMENT_WORK * positions * size)
        given = array(query), array(key), array(value), array(keys), array(values), array(lengths)
        how = window, np.float32(scale)
        scores, out = np.empty((len(bounds) - 1, groups, positions), np.float32), array(result)
        run_parts(bounds, lambda n, *_: _attend(*given, *how, scores[n], out, n, len(scores)))
        return result
