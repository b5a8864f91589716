"""Cuts a store into samples, and makes a sample's pair, fake turn and masks from its key."""

from typing import NamedTuple

import numpy as np

from shoal.ops import IGNORED
from shoal.ops.numba import Array, kernel, next_uniform, uniforms
from shoal.recipes.ernie.segments import DOCUMENT, SENTENCE, TURN, UNIT
from shoal.recipes.ernie.store import DIALOGUE, LEVEL, REPLY, Store

_SHORT_SHARE = 0.1
_SPECIAL = 255  # The mark of [CLS] and [SEP].


class Rules(NamedTuple):
    start_id: int
    end_id: int
    mask_id: int
    ordinary: Array
    rate: float
    span_shares: Array  # Cumulative, ending in 1.


class Batch(NamedTuple):
    tokens: Array  # (B, S)
    types: Array
    labels: Array
    lengths: Array  # (B,)
    swapped: Array  # 1, 0, or IGNORED for a sample that is not a pair.
    faked: Array


@kernel
def _cut(marks: Array, start: int, room: int, aim: int) -> int:
    """Return the end of a run of whole sentences or turns, of at most `room` tokens with
    separators.

    It stops at `aim` once it has two. One that is too long alone is cut between units.
    """
    talk = marks[start] & DIALOGUE != 0
    whole = TURN if talk else SENTENCE
    best, best_level, parts = start + room, 0, 0
    for place in range(start + 1, start + room + 1):
        level = DOCUMENT if place == len(marks) else marks[place] & LEVEL
        size = place - start + (max(0, parts - 1) if talk else 0)
        if size > room or (size > aim and parts >= 2):
            break
        if level == DOCUMENT:
            return place
        parts += level >= whole
        if min(level, whole) >= best_level:
            best, best_level = place, min(level, whole)
    return best


@kernel
def sample_ends(marks: Array, start: int, seq_len: int, most: int) -> Array:
    """Return the ends of up to `most` samples from `start` on. A tenth of them aim shorter."""
    ends, room = np.empty(most, np.int64), seq_len - 3
    for number in range(most):
        short, share = uniforms(np.array([start]), 0, 2)[0]
        aim = 2 + int(share * (room - 1)) if short < _SHORT_SHARE else room
        start = ends[number] = _cut(marks, start, room, aim)
        if start == len(marks):
            return ends[: number + 1]
    return ends


@kernel
def _below(state: Array, count: int) -> int:
    return int(next_uniform(state) * count)


@kernel
def _segments(store: Store, start: int, stop: int, room: int, state: Array) -> tuple[Array, int]:
    """Return the sample's (start, stop, type) parts as shown, and whether they are swapped or
    faked.
    """
    talk = store.marks[start] & DIALOGUE != 0
    least, count, cuts = TURN if talk else SENTENCE, 1, np.empty(stop - start + 1, np.int64)
    cuts[0] = start
    for place in range(start + 1, stop):
        cuts[count] = place
        count += store.marks[place] & LEVEL >= least
    cuts[count] = stop
    false = int(next_uniform(state) < 0.5) if count > 1 else IGNORED
    if is_pair := count > 1 and not talk:
        cuts[1], cuts[2], count = cuts[1 + _below(state, count - 1)], stop, 2
    parts = np.empty((count, 3), np.int64)
    for number in range(count):  # Assigning arrays to slices would take seconds to compile.
        own = 1 - number if is_pair and false else number
        parts[number, 0], parts[number, 1] = cuts[own], cuts[own + 1]
        parts[number, 2] = number if is_pair else store.marks[cuts[own]] & REPLY != 0
    if talk and store.turns[0, 1] == store.turns[-1, 1]:
        return parts, IGNORED  # There is no other dialogue to take a turn from.
    if talk and false == 1:
        part = parts[_below(state, len(parts))]
        spare = room - len(parts) - (stop - start) + part[1] - part[0]
        part[0], part[1] = _foreign_turn(store, start, spare, state)
    return parts, false


@kernel
def _foreign_turn(store: Store, place: int, room: int, state: Array) -> tuple[int, int]:
    """Return a turn, as much of it as fits, from a dialogue other than the one at `place`."""
    starts, documents = store.turns[:, 0], store.turns[:, 1]
    own = documents[np.searchsorted(starts, place, side="right") - 1]
    first, last = np.searchsorted(documents, own), np.searchsorted(documents, own + 1)
    chosen = _below(state, len(starts) - (last - first))
    start = starts[chosen if chosen < first else chosen + last - first]
    stop = start + room
    for end in range(start + 1, start + room + 1):
        if end == len(store.marks) or store.marks[end] & LEVEL >= TURN:
            return start, end
        if store.marks[end] & LEVEL >= UNIT:
            stop = end
    return start, stop


@kernel
def _choose(levels: Array, rules: Rules, state: Array) -> Array:
    """Choose the tokens to predict: spans of whole units, which never touch, up to the rate."""
    starts = np.flatnonzero(levels >= UNIT)
    budget = int(rules.rate * (levels != _SPECIAL).sum() + next_uniform(state))
    chosen, order = np.zeros(len(levels), np.bool_), np.arange(len(starts) - 1)
    for done in range(len(order)):
        other = done + _below(state, len(order) - done)
        first, order[other] = order[other], order[done]
        wanted = 1 + np.searchsorted(rules.span_shares, next_uniform(state))
        start = stop = starts[first]
        for unit in range(first, first + wanted):
            if levels[stop] == _SPECIAL or starts[unit + 1] - start > budget:
                break
            stop = starts[unit + 1]
        if stop > start and not chosen[start - 1 : stop + 1].any():
            chosen[start:stop] = True
            budget -= stop - start
        if budget == 0:
            break
    return chosen


@kernel
def fill(store: Store, spans: Array, keys: Array, rules: Rules, out: Batch) -> None:
    """Write the samples at `spans` (B, 2) into `out`, which holds padding and IGNORED."""
    for row in range(len(spans)):
        state, tokens = keys[row : row + 1].copy(), out.tokens[row]
        parts, false = _segments(store, spans[row, 0], spans[row, 1], len(tokens) - 1, state)
        (out.faked if store.marks[spans[row, 0]] & DIALOGUE else out.swapped)[row] = false
        levels, size = np.full(len(tokens), _SPECIAL, np.uint8), 1
        tokens[0] = rules.start_id
        for part in parts:
            for place in range(part[0], part[1]):
                tokens[size] = store.tokens[place]
                levels[size] = UNIT if place == part[0] else store.marks[place] & LEVEL
                size += 1
            tokens[size] = rules.end_id
            size += 1
            out.types[row, size - 1 - (part[1] - part[0]) : size] = part[2]
        out.lengths[row] = size
        for at in np.flatnonzero(_choose(levels[:size], rules, state)):
            out.labels[row, at], draw = tokens[at], next_uniform(state)
            if draw < 0.8:
                tokens[at] = rules.mask_id
            elif draw < 0.9:
                tokens[at] = rules.ordinary[_below(state, len(rules.ordinary))]
