"""Lays blocks of a matmul's operands out in the order in which its tiles read them.

A source has elements of `size` bytes: float32, or bfloat16. Those named `round` write the words of
`bfloat.py`, and the others float32.
"""

from typing import Any

from shoal.ops.numba.bfloat import (
    PER_WORD,
    RUN,
    round_run,
    round_short_row,
    round_square,
    round_tile_column,
    round_tile_row,
    round_word,
)
from shoal.ops.numba.runtime import helper
from shoal.ops.numba.vectors import (
    SQUARE,
    TILE_COLUMNS,
    TILE_ROWS,
    copy_element,
    copy_run,
    copy_tile_column,
    copy_tile_row,
    transpose_square,
)
from shoal.ops.numba.words import prefetch

LINE = 4 * TILE_COLUMNS
COLUMN = 4 * TILE_ROWS

# (address, bytes between rows, bytes between columns). Arrays of every layout reduce to this,
# so the matmul is compiled once.
Matrix = tuple[Any, int, int]


def moved(matrix: Matrix, row: int, column: int) -> Matrix:
    return matrix[0] + row * matrix[1] + column * matrix[2], matrix[1], matrix[2]


at = helper(moved)


@helper
def copy_block(source: Matrix, out: Matrix, rows: int, columns: int, size: int) -> None:
    runs = columns - columns % SQUARE if source[2] == size and out[2] == 4 else 0
    for row in range(rows):
        for column in range(0, runs, SQUARE):
            copy_run(at(source, row, column)[0], at(out, row, column)[0], size)
        for column in range(runs, columns):
            copy_element(at(source, row, column)[0], at(out, row, column)[0], size)


@helper
def pack_right(right: Matrix, depth: int, width: int, panels: int, size: int) -> None:
    """Lay (depth, width) out as (depth, TILE_COLUMNS) panels, one after another.

    Lanes past the width keep older values, whose matmuls are never stored.
    """
    whole = width - width % TILE_COLUMNS if right[2] == size else 0
    for row in range(depth if whole else 0):  # In memory's order, and asking for rows ahead.
        for column in range(0, width, 16):
            prefetch(at(right, row + 8, column)[0])
        for first in range(0, whole, TILE_COLUMNS):
            line = panels + 4 * first * depth + row * LINE
            copy_tile_row(at(right, row, first)[0], line, size)
    for first in range(whole, width, TILE_COLUMNS):
        columns = min(TILE_COLUMNS, width - first)
        source, panel = at(right, 0, first), (panels + 4 * first * depth, LINE, 4)
        done = 0
        if source[1] == size and columns % SQUARE == 0:
            done = depth - depth % SQUARE
            for column in range(0, columns, SQUARE):
                for row in range(0, done, SQUARE):
                    for ahead in range(column + 16, column + 16 + SQUARE):
                        prefetch(at(source, row, ahead)[0])
                    corner = at(source, row, column)[0]
                    transpose_square(corner, source[2], at(panel, row, column)[0], LINE, size)
        copy_block(at(source, done, 0), at(panel, done, 0), depth - done, columns, size)


@helper
def pack_left(left: Matrix, rows: int, depth: int, tiles: int) -> None:
    """Lay (rows, depth) out as (TILE_ROWS, depth) tiles, each column after column."""
    whole = rows - rows % TILE_ROWS if left[1] == 4 else 0
    for column in range(depth if whole else 0):  # In memory's order, as in `pack_right`.
        for row in range(0, whole + 15, 16):
            prefetch(at(left, row, column + 8)[0])
        for first in range(0, whole, TILE_ROWS):
            place = tiles + 4 * first * depth + column * COLUMN
            copy_tile_column(at(left, first, column)[0], place, 4)
    for first in range(whole, rows, TILE_ROWS):
        tile = (tiles + 4 * first * depth, 4, COLUMN)
        copy_block(at(left, first, 0), tile, min(TILE_ROWS, rows - first), depth, 4)


@helper
def _round_block(source: Matrix, out: Matrix, depth: int, columns: int, size: int) -> None:
    runs = columns - columns % SQUARE if source[2] == size and out[2] == 4 else 0
    for row in range(0, depth, PER_WORD):
        word, ends = row // PER_WORD, row + 1 == depth
        for column in range(0, runs, SQUARE):
            place = at(out, word, column)[0]
            round_short_row(at(source, row, column)[0], source[1], ends, place, size)
        for column in range(runs, columns):
            round_word(at(source, row, column)[0], source[1], ends, at(out, word, column)[0], size)


@helper
def round_right(right: Matrix, depth: int, width: int, panels: int, size: int) -> None:
    """Pack as `pack_right` does, rounded to bf16."""
    words = -(-depth // PER_WORD)
    whole = width - width % TILE_COLUMNS if right[2] == size else 0
    for row in range(0, depth if whole else 0, PER_WORD):
        for ahead in range(row + 8, row + 8 + PER_WORD):
            for column in range(0, width, 16):
                prefetch(at(right, ahead, column)[0])
        for first in range(0, whole, TILE_COLUMNS):
            line = panels + 4 * first * words + row // PER_WORD * LINE
            round_tile_row(at(right, row, first)[0], right[1], row + 1 == depth, line, size)
    for first in range(whole, width, TILE_COLUMNS):
        columns = min(TILE_COLUMNS, width - first)
        source, panel = at(right, 0, first), (panels + 4 * first * words, LINE, 4)
        done = 0
        if source[1] == size and columns % SQUARE == 0:
            done = depth - depth % (SQUARE * PER_WORD)
            for column in range(0, columns, SQUARE):
                for row in range(0, done, SQUARE * PER_WORD):
                    for ahead in range(column + 16, column + 16 + SQUARE):
                        prefetch(at(source, row, ahead)[0])
                    corner, place = at(source, row, column)[0], at(panel, row // PER_WORD, column)
                    round_square(corner, source[2], place[0], LINE, size)
        rest = at(panel, done // PER_WORD, 0)
        _round_block(at(source, done, 0), rest, depth - done, columns, size)


@helper
def round_left(left: Matrix, rows: int, depth: int, tiles: int) -> None:
    """Pack as `pack_left` does, rounded to bf16."""
    words = -(-depth // PER_WORD)
    whole = rows - rows % TILE_ROWS if left[1] == 4 else 0
    for column in range(0, depth if whole else 0, PER_WORD):
        for ahead in range(column + 8, column + 8 + PER_WORD):
            for row in range(0, whole + 15, 16):
                prefetch(at(left, row, ahead)[0])
        for first in range(0, whole, TILE_ROWS):
            place = tiles + 4 * first * words + column // PER_WORD * COLUMN
            round_tile_column(at(left, first, column)[0], left[2], column + 1 == depth, place, 4)
    for first in range(whole, rows, TILE_ROWS):
        flipped, tile = (at(left, first, 0)[0], left[2], left[1]), tiles + 4 * first * words
        _round_block(flipped, (tile, COLUMN, 4), depth, min(TILE_ROWS, rows - first), 4)


@helper
def round_rows(left: Matrix, rows: int, depth: int, out: Matrix) -> None:
    """Contiguous rows of float32 to contiguous rows of words."""
    runs = depth - depth % RUN
    for row in range(rows):
        for column in range(0, runs, RUN):
            round_run(left[0] + row * left[1] + 4 * column, at(out, row, column // PER_WORD)[0], 4)
        for column in range(runs, depth, PER_WORD):
            place = at(out, row, column // PER_WORD)[0]
            round_word(at(left, row, column)[0], 4, column + 1 == depth, place, 4)
