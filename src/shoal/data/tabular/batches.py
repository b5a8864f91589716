"""Loops that turn parsed rows of a click log into batches. NumPy's indexing is the specification.

Shapes: B chosen rows, L the most ids in one, F id columns, N numbers.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoal.ops.numba import MISS_WORK, Array, kernel, lean_kernel, mix, prefetch, run_parts, split

_AHEAD, _DRAWS = 6, 1 << 24
# Most numbers in a click log are small counts.
_LOGARITHMS = np.log1p(np.arange(4096)).astype(np.float32)


@kernel
def signed_logarithms(values: Array) -> Array:
    """sign(x) log(1 + |x|) in float32."""
    out = np.empty(values.shape, np.float32)
    for row in range(len(values)):
        for column in range(values.shape[1]):
            value = values[row, column]
            if 0 < value < len(_LOGARITHMS) and value == int(value):
                out[row, column] = _LOGARITHMS[int(value)]
            elif abs(value) > 0:
                out[row, column] = np.copysign(np.log1p(abs(value)), value)
            else:
                out[row, column] = value
    return out


@lean_kernel
def _ask_for(values: Array, start: int, count: int) -> None:
    first = np.intp(values.ctypes.data) + start * values.strides[0]
    for line in range(first & -64, first + min(count * values.strides[0], 512), 64):
        prefetch(line)


class Coding(NamedTuple):
    """How a parsed row becomes the model's inputs.

    Its E embedded columns are the F of ids, then each number's bucket, then the time's P periods.
    """

    scales: Array  # (2, N) means and deviations
    edges: Array  # (N, most edges), filled up with infinity
    keys: Array  # (E,)
    empty: Array  # (E,) the id of an empty cell, or 0 if that has none


@lean_kernel
def _is_dropped(key: int, column: int, threshold: int) -> bool:
    return bool(threshold and (mix(key + column) & _DRAWS - 1) < threshold)


@lean_kernel
def _fill(
    ids: Array, counts: Array, numbers: Array, coding: Coding, limit: np.float32, threshold: int,
    chosen: Array, starts: Array, stops: Array, draws: Array, periods: Array, padded: Array,
    sizes: Array, flagged: Array,
) -> None:  # fmt: skip
    (scales, edges, keys, empty), width = coding, numbers.shape[1]
    for place in range(len(chosen)):
        coming = place + _AHEAD
        if coming < len(chosen):
            _ask_for(ids, starts[coming], stops[coming] - starts[coming])
            _ask_for(counts, chosen[coming], 1)
            _ask_for(numbers, chosen[coming], 1)
        row, read, key, filled = chosen[place], starts[place], mix(draws[place]), 0
        for column in range(counts.shape[1]):
            count = size = int(counts[row, column])
            if _is_dropped(key, column, threshold):
                size = 0
            elif empty[column] and not count:
                padded[place, filled], size = empty[column], 1
            else:
                for index in range(count):
                    padded[place, filled + index] = ids[read + index]
            sizes[place, column], read, filled = size, read + count, filled + size
        column = counts.shape[1]
        for slot in range(width):
            number, has_buckets = numbers[row, slot], edges[slot, 0] < np.inf
            # A number that is often missing teaches by itself what that means.
            may_drop = not (has_buckets and empty[column])
            missing = np.isnan(number) or (may_drop and _is_dropped(key, ~slot, threshold))
            value = (number - scales[0, slot]) / scales[1, slot]
            flagged[place, slot] = np.float32(0) if missing else min(max(value, -limit), limit)
            flagged[place, width + slot] = missing
            if has_buckets:
                bucket, size = 0, 0 if missing and may_drop else 1
                for index in range(edges.shape[1]):
                    bucket += edges[slot, index] <= number
                padded[place, filled] = empty[column] if missing else keys[column] ^ bucket
                sizes[place, column], column, filled = size, column + 1, filled + size
        is_timeless = _is_dropped(key, column, threshold)
        for period in periods[place]:
            size = 0 if is_timeless or np.isnan(period) else 1
            padded[place, filled] = keys[column] ^ (int(period) if size else 0)
            sizes[place, column], column, filled = size, column + 1, filled + size
        padded[place, filled:] = 0


def batch_of(
    rows: tuple[Array, ...], chosen: Array, coding: Coding, periods: Array, limit: float,
    dropout: tuple[float, Array] | None = None,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """Return (B, L) ids padded with zeros, (B, E) counts, and (B, 2N) numbers and missing flags.

    `rows` begins with ids, bounds, counts and numbers. Standardised numbers are kept within
    `limit`. `dropout` is the share of the cells to hide, and a key for each row.
    """
    (ids, bounds, counts, numbers, *_), columns = rows, len(coding.keys)
    rate, draws = dropout or (0, chosen)
    starts, stops = bounds[chosen], bounds[1:][chosen]
    lengths = stops - starts + (columns - counts.shape[1])
    if (may_fill := coding.empty[: counts.shape[1]] != 0).any():
        lengths += ((counts[chosen] == 0) & may_fill).sum(1)
    padded = np.empty((len(chosen), lengths.max(initial=0)), np.int64)
    sizes = np.empty((len(chosen), columns), np.int64)
    flagged = np.empty((len(chosen), 2 * numbers.shape[1]), np.float32)
    shared = ids, counts, numbers, coding, np.float32(limit), round(rate * _DRAWS)
    by_row = chosen, starts, stops, draws, periods, padded, sizes, flagged
    run_parts(
        split(len(chosen), 8 * MISS_WORK),
        lambda _, a, b: _fill(*shared, *(each[a:b] for each in by_row)),
    )
    return padded, sizes, flagged


@kernel
def _unpadded(padded: Array, lengths: Array) -> Array:
    out, filled = np.empty(padded.size, padded.dtype), np.uint64(0)
    for row in range(len(padded)):
        for index in range(min(lengths[row], padded.shape[1])):
            out[filled] = padded[row, index]
            filled += np.uint64(1)
    return out[:filled]


def unpadded(padded: Tensor, lengths: Tensor) -> Tensor:
    """Return the first lengths (B,) ids of each row of (B, L), one row after another."""
    if padded.is_cpu and not torch.compiler.is_compiling():
        return torch.from_numpy(_unpadded(padded.contiguous().numpy(), lengths.numpy()))
    return padded[torch.arange(padded.shape[1], device=padded.device) < lengths[:, None]]
