"""Deduplicates ids, and pools rows into bags. `F.embedding_bag` is the specification.

Shapes: N ids, U distinct ones, B bags, D columns. Sums run in the order of the ids.
The loops stay on one thread: woken threads spin on, and take the cores that a request needs.
"""

import numpy as np

from shoal.kernels._runtime import Array, kernel
from shoal.kernels._words import mix, scaled


@kernel
def distinct(ids: Array) -> tuple[Array, Array, Array]:
    """The (U,) ids in order of first sight, each id's (N,) place among them, and (U,) counts."""
    size = 2 * len(ids) + 1
    numbers = np.zeros(size, np.int32)
    found, counts = np.empty(len(ids), np.int64), np.zeros(len(ids), np.int32)
    places, total = np.empty(len(ids), np.int32), 0
    for index in range(len(ids)):
        # Written ahead, so that an empty slot matches too: whether an id is new is unpredictable,
        # and this way no branch depends on it.
        key = found[total] = ids[index]
        slot = np.uint64(scaled(mix(~key), size))
        while True:
            place = np.uint32(numbers[slot] - 1 + (numbers[slot] == 0) * (total + 1))
            if found[place] == key:
                break
            slot = np.uint64((np.int64(slot) + 1) % size)
        total += place == total
        numbers[slot], places[index] = place + 1, place
        counts[place] += 1
    return found[:total], places, counts[:total]


@kernel
def shards_of(ids: Array, shards: int) -> Array:
    """Which of `shards` holds each id."""
    out = np.empty(len(ids), np.int32)
    for index in range(len(ids)):
        out[index] = scaled(mix(ids[index]), shards)
    return out


@kernel
def pool(rows: Array, places: Array, bounds: Array, weights: Array) -> Array:
    """(B, D) sums of weights (N,) times rows[places], bag b from bounds[b] to bounds[b + 1]."""
    out = np.zeros((len(bounds) - 1, rows.shape[1]), rows.dtype)
    for bag in range(len(out)):
        for index in range(bounds[bag], bounds[bag + 1]):
            place, weight = places[index], weights[index]
            for column in range(out.shape[1]):
                out[bag, column] += weight * rows[place, column]
    return out


@kernel
def unpool(grad: Array, places: Array, bounds: Array, weights: Array, count: int) -> Array:
    """The (count, D) gradient of `pool`'s rows."""
    out = np.zeros((count, grad.shape[1]), grad.dtype)
    for bag in range(len(grad)):
        for index in range(bounds[bag], bounds[bag + 1]):
            place, weight = places[index], weights[index]
            for column in range(out.shape[1]):
                out[place, column] += weight * grad[bag, column]
    return out


@kernel
def sum_by_place(values: Array, places: Array, count: int) -> Array:
    """(count, D) sums of the values (N, D) that have each place."""
    out = np.zeros((count, values.shape[1]), values.dtype)
    for index in range(len(values)):
        place = places[index]
        for column in range(out.shape[1]):
            out[place, column] += values[index, column]
    return out
