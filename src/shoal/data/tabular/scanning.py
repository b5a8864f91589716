"""Loops over the bytes of tabular files: where records end, and which id a piece of text is."""

from typing import Any

import numpy as np

from shoal.ops.numba import Array, kernel, lean_kernel, lowest_bit, mix, word_at

_QUOTE, _NEWLINE, _SPACE, _MINUS, _POINT, _ZERO = b'"\n -.0'
_BRACKET, _COLON, _E = b"[:e"
_EACH_BYTE = np.uint64(0x0101010101010101)
_TRUE, _FALSE = (int.from_bytes(word, "little") for word in (b"true", b"false"))


@kernel
def record_ends(data: Array, delimiter: int) -> tuple[int, int]:
    """Return how many line breaks are outside quotes, and the place just past the last, or 0.

    Only a field's start opens a quote.
    """
    count, end, quoted, may_open = 0, 0, False, True
    for index in range(len(data)):
        byte = data[index]
        if byte == _QUOTE and (quoted or may_open):
            quoted, may_open = not quoted, True  # A doubled quote closes and opens again.
        elif not quoted:
            may_open = byte in (delimiter, _NEWLINE)
            if byte == _NEWLINE:
                count, end = count + 1, index + 1
    return count, end


@lean_kernel
def _whole_number(data: Array, start: int, stop: int) -> tuple[bool, Any]:
    """Return whether the text is a 64-bit integer as a program would print it, and its bits."""
    negative = data[start] == _MINUS
    first = index = start + negative
    value, most = np.uint64(0), np.uint64(2**63 if negative else 2**64 - 1)
    while index < stop and 0 <= data[index] - _ZERO <= 9:
        digit = np.uint64(data[index] - _ZERO)
        if index - first >= 18 and value > (most - digit) // np.uint64(10):
            return False, 0
        value = value * np.uint64(10) + digit
        index += 1
    if index == first or (data[first] == _ZERO and index > first + 1):
        return False, 0
    # A column of integers with gaps is often saved as floats: 7.0 is 7.
    if index + 1 < stop and data[index] == _POINT:
        index += 1
        while index < stop and data[index] == _ZERO:
            index += 1
    return index == stop, -np.int64(value) if negative else np.int64(value)


@lean_kernel
def _word(data: Array, start: int, stop: int) -> Any:
    """Return the first 8 bytes from `start`, or those before `stop`, with the first lowest."""
    if start + 8 <= len(data):
        unwanted = np.uint64(8 * max(0, start + 8 - stop))
        return np.int64(word_at(data, start) << unwanted >> unwanted)
    word = np.int64(0)
    for index in range(start, stop):
        word |= np.int64(data[index]) << 8 * (index - start)
    return word


_LETTERS = 0x4040404040404040  # Every letter has that bit.


@lean_kernel
def _id_of(data: Array, start: Any, stop: Any) -> int:
    word = _word(data, start, stop)
    if not word & _LETTERS:
        is_number, value = _whole_number(data, start, stop)
        if is_number:
            return value
    state = mix(mix(stop - start) ^ word)
    for first in range(start + 8, stop, 8):
        state = mix(state ^ _word(data, first, stop))
    if stop - start == 4 and word | 0x20202020 == _TRUE:
        return 1
    return 0 if stop - start == 5 and word | 0x2020202020 == _FALSE else state


@kernel
def ids_of_cells(offsets: Array, data: Array, separator: int) -> tuple[Array, Array]:
    """Return the ids in cells of text, split at a `separator` byte (or -1), and their counts."""
    cells, found = len(offsets) - 1, 0
    ids = np.empty(cells if separator < 0 else cells + (offsets[-1] - offsets[0]) // 2, np.int64)
    counts = np.zeros(cells, np.int32)
    for cell in range(cells):
        start, end = np.int64(offsets[cell]), np.int64(offsets[cell + 1])
        while start < end:
            cut = end if separator < 0 else start
            while cut < end and data[cut] != separator:
                cut += 1
            stop = cut
            while start < stop and data[start] <= _SPACE:
                start += 1
            while start < stop and data[stop - 1] <= _SPACE:
                stop -= 1
            if start < stop:
                ids[found] = _id_of(data, start, stop)
                found += 1
                counts[cell] += 1
            start = cut + 1
    return ids[:found], counts


@kernel
def deal(ids: Array, counts: Array, places: Array, keys: Array, ends: Array, out: Array) -> None:
    """Put the ids of the columns at `places`, each XOR its column's key, in their cells of `out`.

    They come column after column. `counts` is (places, rows), or (places, 1) for ids that all rows
    share. `ends` (rows, all columns) is where each cell ends.
    """
    taken, is_shared = 0, counts.shape[1] == 1
    for number in range(len(places)):
        place, first = places[number], taken
        for row in range(len(ends)):
            count, taken = (counts[number, 0], first) if is_shared else (counts[number, row], taken)
            for index in range(ends[row, place] - count, ends[row, place]):
                out[index] = ids[taken] ^ keys[place]
                taken += 1


SKIPPED, LABEL, NUMBER, ID, WHOLE_ID, DATE_ID = range(6)
_MIDNIGHT = int.from_bytes(b"00:00:00", "little")


@lean_kernel
def _is_iso_date(data: Array, start: int, stop: int) -> bool:
    """Tell whether it is like 2024-01-31, or 2024-01-31 09:30:00 at any time but midnight."""
    if stop - start == 19:
        if data[start + 10] != _SPACE or _word(data, start + 11, stop) == _MIDNIGHT:
            return False
    elif stop - start != 10:
        return False
    return bool(data[start + 4] == _MINUS and data[start + 7] == _MINUS)


@lean_kernel
def _has_other_spellings(data: Array, start: int, stop: int) -> bool:
    """Return whether it may be a list, a time, or a long, padded or exponent fraction."""
    if data[start] > _ZERO + 9:
        return bool(data[start] == _BRACKET)
    if stop - start >= 16 and data[start + 4] == _MINUS and data[start + 13] == _COLON:
        return not _is_iso_date(data, start, stop) or data[start + 16] != _COLON
    for index in range(max(start + 2, stop - 4), stop - 1):
        if data[index] < _POINT and data[index - 1] | 0x20 == _E:
            return True
    if _word(data, start, stop) & _LETTERS or (data[stop - 1] != _ZERO and stop - start < 7):
        return False
    points = 0
    for index in range(start, stop):
        if data[index] > _COLON:
            return False
        points += data[index] == _POINT
    return points == 1 and not _whole_number(data, start, stop)[0]


@lean_kernel
def _plain_number(data: Array, start: int, stop: int) -> float:
    """Return a decimal of up to 15 digits, whose quotient rounds correctly; or else infinity."""
    if start == stop:
        return np.nan
    negative, digits, point = data[start] == _MINUS, 0, False
    value, divisor = 0.0, 1.0
    for index in range(start + negative, stop):
        if data[index] == _POINT and not point:
            point = True
        elif 0 <= data[index] - _ZERO <= 9:
            value, digits = 10 * value + (data[index] - _ZERO), digits + 1
            divisor *= 10 if point else 1
        else:
            return np.inf
    if not 0 < digits <= 15 or (negative and value == 0):
        return np.inf
    return (-value if negative else value) / divisor


@lean_kernel
def _first_of(word: Any, byte: int) -> Any:
    """Return a word whose lowest set bit is in the first byte that equals `byte`, or else 0."""
    zeroed = word ^ (_EACH_BYTE * np.uint64(byte))
    return (zeroed - _EACH_BYTE) & ~zeroed & (_EACH_BYTE << np.uint64(7))


@lean_kernel
def _end_of_cell(data: Array, place: int, delimiter: int) -> int:
    while place + 8 <= len(data):
        word = word_at(data, place)
        found = _first_of(word, delimiter) | _first_of(word, _NEWLINE)
        if found:
            return place + (lowest_bit(found) >> 3)
        place += 8
    while data[place] != delimiter and data[place] != _NEWLINE:
        place += 1
    return place


@lean_kernel
def close_gaps(ids: Array, counts: Array, bounds: Array) -> None:
    """Move the flat `ids` whose counts (rows, columns) are 1 together, and fill in the bounds."""
    filled = bounds[0] = 0
    for row in range(len(counts)):
        for column in range(counts.shape[1]):
            ids[np.uint64(filled)] = ids[np.uint64(row * counts.shape[1] + column)]
            filled += counts[row, column]
        bounds[row + 1] = filled


@lean_kernel
def plain_rows(
    data: Array, delimiter: int, roles: Array, keys: Array, ids: Array, counts: Array,
    numbers: Array, labels: Array,
) -> bool:  # fmt: skip
    """Read lines without quotes, given each column's (role, place); False if any is not plain.

    The general reader is its specification. `ids` gets a cell for every row and id column.
    """
    stop = -1
    for row in range(len(labels)):
        for column in range(len(roles)):
            start = stop + 1
            stop = _end_of_cell(data, start, delimiter)
            role, place = roles[column, 0], roles[column, 1]
            if (data[stop] == _NEWLINE) != (column == len(roles) - 1):
                return False
            if role >= ID:
                counts[row, place] = start < stop
                if start < stop:
                    if data[start] <= _SPACE or data[stop - 1] <= _SPACE:
                        return False
                    if role == DATE_ID and not _is_iso_date(data, start, stop):
                        return False
                    if role == WHOLE_ID and data[start] <= _ZERO + 9:
                        is_number, value = _whole_number(data, start, stop)
                        if not is_number:
                            return False
                    elif (role == WHOLE_ID and stop - start <= 4) or _has_other_spellings(
                        data, start, stop
                    ):  # Perhaps a word for none.
                        return False
                    else:
                        value = _id_of(data, start, stop)
                    ids[row, place] = value ^ keys[place]
            elif role == NUMBER:
                numbers[row, place] = _plain_number(data, start, stop)
                if numbers[row, place] == np.inf:
                    return False
            elif role == LABEL:
                if stop - start != 1 or not 0 <= data[start] - _ZERO <= 1:
                    return False
                labels[row] = data[start] - _ZERO
    return True
