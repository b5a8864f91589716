"""Loops that turn parsed rows of a click log into batches. NumPy's indexing is the specification.

Shapes: B chosen rows, L the most ids in one, F id columns, N numbers.
"""

import numpy as np
import torch
from torch import Tensor

from shoal.ops.numba import MISS_WORK, Array, kernel, lean_kernel, prefetch, run_parts, split

_AHEAD = 6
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


@lean_kernel
def _fill(
    ids: Array, counts: Array, numbers: Array, scales: Array, limit: np.float32, chosen: Array,
    starts: Array, stops: Array, padded: Array, sizes: Array, flagged: Array,
) -> None:  # fmt: skip
    width = numbers.shape[1]
    for place in range(len(chosen)):
        coming = place + _AHEAD
        if coming < len(chosen):
            _ask_for(ids, starts[coming], stops[coming] - starts[coming])
            _ask_for(counts, chosen[coming], 1)
            _ask_for(numbers, chosen[coming], 1)
        row, own = chosen[place], ids[starts[place] : stops[place]]
        for index in range(len(own)):
            padded[place, index] = own[index]
        padded[place, len(own) :] = 0
        for column in range(counts.shape[1]):
            sizes[place, column] = counts[row, column]
        for column in range(width):
            value = (numbers[row, column] - scales[0, column]) / scales[1, column]
            missing = np.isnan(value)
            flagged[place, column] = np.float32(0) if missing else min(max(value, -limit), limit)
            flagged[place, width + column] = missing


def batch_of(
    rows: tuple[Array, Array, Array, Array], chosen: Array, scales: Array, limit: float
) -> tuple[Array, Array, Array]:
    """(B, L) ids padded with zeros, (B, F) counts, and (B, 2N) numbers and missing flags.

    `rows` is (ids, bounds, counts, numbers). Numbers are standardised by `scales`, which is (means,
    deviations), and kept within `limit`.
    """
    ids, bounds, counts, numbers = rows
    starts, stops = bounds[chosen], bounds[1:][chosen]
    padded = np.empty((len(chosen), (stops - starts).max(initial=0)), np.int64)
    sizes = np.empty((len(chosen), counts.shape[1]), np.int64)
    flagged = np.empty((len(chosen), 2 * numbers.shape[1]), np.float32)
    shared = ids, counts, numbers, scales, np.float32(limit)
    by_row = chosen, starts, stops, padded, sizes, flagged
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
    """The first lengths (B,) ids of each row of (B, L), one row after another."""
    if padded.is_cpu and not torch.compiler.is_compiling():
        return torch.from_numpy(_unpadded(padded.contiguous().numpy(), lengths.numpy()))
    return padded[torch.arange(padded.shape[1], device=padded.device) < lengths[:, None]]
