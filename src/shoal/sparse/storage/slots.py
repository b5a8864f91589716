"""A hash map from int64 ids, by linear probing. A dict is its specification.

A slot whose `row` is 0 is empty, so every bit pattern is a valid id, and fresh pages of memory
are an empty map. There must always be an empty slot.
"""

import numpy as np

from shoal.ops.numba import AHEAD, Array, lean_kernel, mix, prefetch, scaled

SLOT = np.dtype([("id", "i8"), ("row", "i4"), ("stamp", "u4")], align=True)


@lean_kernel
def _home(slots: Array, salt: int, key: int) -> int:
    return scaled(mix(key ^ salt), len(slots))


@lean_kernel
def _place(slots: Array, salt: int, key: int) -> int:
    """Return the slot that holds `key`, or else the empty one where it belongs."""
    return _probe(slots, _home(slots, salt, key), key)


@lean_kernel
def _probe(slots: Array, place: int, key: int) -> int:
    while slots[place]["id"] != key and slots[place]["row"] != 0:
        place = place + 1 if place + 1 < len(slots) else 0
    return place


@lean_kernel
def _look_ahead(slots: Array, salt: int, ids: Array, index: int) -> None:
    if index + AHEAD < len(ids):
        address = np.intp(slots.ctypes.data) + 16 * _home(slots, salt, ids[index + AHEAD])
        prefetch(address)
        prefetch(address + 32)


@lean_kernel
def homes(slots: Array, salt: int, ids: Array, places: Array) -> None:
    for index in range(len(ids)):
        places[index] = _home(slots, salt, ids[index])


@lean_kernel
def find(slots: Array, ids: Array, places: Array, restamp: int, rows: Array, stamps: Array) -> None:
    """Fill in each id's row and stamp, and then give it `restamp` unless that is negative.

    Each search goes on from its place, and leaves there where it ended.
    """
    for index in range(len(ids)):
        address = np.intp(slots.ctypes.data) + 16 * places[min(index + AHEAD, len(ids) - 1)]
        prefetch(address)
        prefetch(address + 32)
        places[index] = place = _probe(slots, places[index], ids[index])
        slot = slots[place]
        rows[index], stamps[index] = slot["row"], slot["stamp"]
        if restamp >= 0 and slot["row"] != 0:
            slot["stamp"] = restamp


@lean_kernel
def put(slots: Array, salt: int, ids: Array, rows: Array, stamps: Array) -> int:
    """Set each id's row and stamp, and return how many ids are new."""
    added = 0
    for index in range(len(ids)):
        _look_ahead(slots, salt, ids, index)
        slot = slots[_place(slots, salt, ids[index])]
        added += slot["row"] == 0
        slot["id"], slot["row"], slot["stamp"] = ids[index], rows[index], stamps[index]
    return added


@lean_kernel
def move(source: Array, slots: Array, salt: int) -> None:
    for index in range(len(source)):
        if source[index]["row"] != 0:
            slots[_place(slots, salt, source[index]["id"])] = source[index]


@lean_kernel
def remove(slots: Array, salt: int, ids: Array) -> None:
    """Remove ids that are present. Later slots move up, so no search stops short at the gap."""
    size = len(slots)
    for index in range(len(ids)):
        _look_ahead(slots, salt, ids, index)
        gap = _place(slots, salt, ids[index])
        place = (gap + 1) % size
        while slots[place]["row"] != 0:
            if (place - _home(slots, salt, slots[place]["id"])) % size >= (place - gap) % size:
                slots[gap] = slots[place]
                gap = place
            place = (place + 1) % size
        slots[gap]["id"], slots[gap]["row"], slots[gap]["stamp"] = 0, 0, 0
