"""Deduplicates ids, and pools rows into bags. `F.embedding_bag` is the specification.

Shapes: N ids, U distinct ones, B bags, D columns. Sums run in the order of the ids.
Leave `threads` off before a request to a server: woken threads spin on, and take its cores.
"""

import numpy as np

from shoal.ops.numba import Array, kernel, lean_kernel, mix, prefetch, run_parts, scaled, split
from shoal.sparse.storage.rows import add_row, copy_row, row_of

# What moving a short row costs, in multiply-adds.
_ROW_WORK = 256


@kernel
def distinct(ids: Array) -> tuple[Array, Array, Array]:
    """Return the (U,) ids in order of first sight, each id's (N,) place there, and (U,) counts."""
    bits = 1
    while 1 << bits < 2 * len(ids):
        bits += 1
    numbers, mask = np.zeros(1 << bits, np.int32), np.uint64((1 << bits) - 1)
    found, counts = np.empty(len(ids), np.int64), np.zeros(len(ids), np.int32)
    places, total = np.empty(len(ids), np.int32), 0
    for index in range(len(ids)):  # On its own, the hashing is done in vectors.
        places[index] = np.uint64(mix(~ids[index])) & mask
    base = np.intp(numbers.ctypes.data)
    for index in range(len(ids)):
        prefetch(base + 4 * places[min(index + 24, len(ids) - 1)])
        # Written ahead, so that an empty slot matches too: whether an id is new is unpredictable,
        # and this way no branch depends on it.
        key = found[np.uint64(total)] = ids[index]
        slot = np.uint64(places[index])
        while True:
            place = np.uint32(numbers[slot] - 1 + (numbers[slot] == 0) * (total + 1))
            if found[place] == key:
                break
            slot = (slot + np.uint64(1)) & mask
        total += place == total
        numbers[slot], places[index] = place + 1, place
    for index in range(len(ids)):
        counts[np.uint32(places[index])] += 1
    return found[:total], places, counts[:total]


@kernel
def shards_of(ids: Array, shards: int) -> Array:
    """Return which of `shards` holds each id."""
    out = np.empty(len(ids), np.int32)
    for index in range(len(ids)):
        out[index] = scaled(mix(ids[index]), shards)
    return out


@kernel
def _pool(rows: Array, places: Array, bounds: Array, weights: Array, out: Array) -> None:
    dim, zeros = rows.shape[1], np.zeros((1, rows.shape[1]), rows.dtype)
    for bag in range(len(out)):
        copy_row(row_of(out, bag), row_of(zeros, 0), dim)
        for index in range(bounds[bag], bounds[bag + 1]):
            _look_ahead(rows, places, index)
            add_row(row_of(out, bag), row_of(rows, places[index]), weights[index], dim)


def pool(rows: Array, places: Array, bounds: Array, weights: Array, threads: bool) -> Array:
    """Return (B, D) sums of weights (N,) times rows[places], for bags between bounds (B + 1,)."""
    rows, bags = np.ascontiguousarray(rows), len(bounds) - 1
    out = np.empty((bags, rows.shape[1]), rows.dtype)
    run_parts(
        split(bags, threads * _ROW_WORK * len(places) // max(1, bags)),
        lambda _, a, b: _pool(rows, places, bounds[a : b + 1], weights, out[a:b]),
    )
    return out


@lean_kernel
def _spread(rows: Array, places: Array, out: Array) -> None:
    for index in range(len(places)):
        _look_ahead(rows, places, index)
        copy_row(row_of(out, index), row_of(rows, places[index]), rows.shape[1])


def spread(rows: Array, places: Array, threads: bool) -> Array:
    """Return (N, D) rows[places]."""
    rows, out = np.ascontiguousarray(rows), np.empty((len(places), rows.shape[1]), rows.dtype)
    run_parts(
        split(len(places), threads * _ROW_WORK),
        lambda _, a, b: _spread(rows, places[a:b], out[a:b]),
    )
    return out


@kernel
def unpool(grad: Array, places: Array, bounds: Array, weights: Array, count: int) -> Array:
    """Return the (count, D) gradient of `pool`'s rows."""
    grad, out = np.ascontiguousarray(grad), np.zeros((count, grad.shape[1]), grad.dtype)
    for bag in range(len(grad)):
        for index in range(bounds[bag], bounds[bag + 1]):
            _look_ahead(out, places, index)
            add_row(row_of(out, places[index]), row_of(grad, bag), weights[index], out.shape[1])
    return out


@kernel
def sum_by_place(values: Array, places: Array, count: int) -> Array:
    """Return (count, D) sums of the values (N, D) that have each place."""
    values, out = np.ascontiguousarray(values), np.zeros((count, values.shape[1]), values.dtype)
    for index in range(len(values)):
        _look_ahead(out, places, index)
        add_row(row_of(out, places[index]), row_of(values, index), 1, out.shape[1])
    return out


@lean_kernel
def _look_ahead(rows: Array, places: Array, index: int) -> None:
    place = places[min(index + 16, len(places) - 1)]
    prefetch(np.intp(rows.ctypes.data) + place * rows.strides[0])
