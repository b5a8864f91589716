"""The softmax of one row, for the loss and attention kernels."""

import numpy as np

from shoal.ops.numba.runtime import ELEMENT_WORK, Array, kernel, lean_kernel, run_parts, split
from shoal.ops.numba.vectors import exp, larger


@lean_kernel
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


@kernel
def _softmax_rows(rows: Array, totals: Array) -> None:
    for row in range(len(rows)):
        totals[row] = softmax_row(rows[row], np.float32(1))


def softmax_rows(rows: Array) -> Array:
    """Replace each contiguous row by its softmax, and return the rows' logsumexps."""
    totals = np.empty(len(rows), rows.dtype)
    run_parts(
        split(len(rows), ELEMENT_WORK * rows.shape[1]),
        lambda _, a, b: _softmax_rows(rows[a:b], totals[a:b]),
    )
    return totals
