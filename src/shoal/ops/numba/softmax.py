"""The softmax of one row, for the loss and attention kernels."""

import numpy as np

from shoal.ops.numba.runtime import Array, kernel
from shoal.ops.numba.vectors import exp, larger


@kernel
def softmax_row(row: Array, scale: np.float32) -> np.float32:
    """Replace a contiguous row by softmax(scale * row); return logsumexp(scale * row)."""
    top = row[0]
    for index in range(len(row)):
        top = larger(top, row[index])
    total = np.float32(0)
    for index in range(len(row)):
        value = exp((row[index] - top) * scale)
        row[index] = value
        total += value
    inverse = np.float32(1) / total
    for index in range(len(row)):
        row[index] *= inverse
    return top * scale + np.log(total)
