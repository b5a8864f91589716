"""A float32 matrix product that compiled loops can call on one thread.

torch's BLAS cannot be called portably from compiled code, and on AMD processors it leaves half
of each AVX-512 register unused. Blocks of the right operand are packed into panels that stay in
the level-2 cache, and tiles of the left operand stream past them. The right operand may be stored
in bfloat16, with elements of `size` 2, as packing widens it at no cost.
"""

import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.ops._work import count_products
from shoal.ops.numba._runtime import Array, kernel, run_parts, split
from shoal.ops.numba._vectors import (
    SQUARE,
    TILE_COLUMNS,
    TILE_ROWS,
    copy_element,
    copy_run,
    copy_tile_column,
    copy_tile_row,
    multiply_tile,
    transpose_square,
)
from shoal.ops.numba._words import prefetch

_DEPTH = 320
_WIDTH = 256
_PANELS = _DEPTH * _WIDTH
# Rows of the left operand that are packed at once, so that whole cache lines are read.
_BAND = 8 * TILE_ROWS
_TILES = _DEPTH * _BAND
_LINE = 4 * TILE_COLUMNS
_COLUMN = 4 * TILE_ROWS

# (address, bytes between rows, bytes between columns). Arrays of every layout reduce to this,
# so the product is compiled once.
Matrix = tuple[Any, int, int]

_per_thread = threading.local()


def workspace() -> Array:
    """The calling thread's packing space for `multiply`, aligned to a cache line."""
    if not hasattr(_per_thread, "space"):
        size = _PANELS + _TILES + TILE_ROWS * TILE_COLUMNS + 16
        _per_thread.space = torch.zeros(size, dtype=torch.float32, device="cpu").numpy()
    return _per_thread.space


def _moved(matrix: Matrix, row: int, column: int) -> Matrix:
    return matrix[0] + row * matrix[1] + column * matrix[2], matrix[1], matrix[2]


_at = kernel(_moved)


@kernel
def _copy(source: Matrix, out: Matrix, rows: int, columns: int, size: int) -> None:
    runs = columns - columns % SQUARE if source[2] == size and out[2] == 4 else 0
    for row in range(rows):
        for column in range(0, runs, SQUARE):
            copy_run(_at(source, row, column)[0], _at(out, row, column)[0], size)
        for column in range(runs, columns):
            copy_element(_at(source, row, column)[0], _at(out, row, column)[0], size)


@kernel
def _pack_right(right: Matrix, depth: int, width: int, panels: int, size: int) -> None:
    """Lay (depth, width) out as (depth, TILE_COLUMNS) panels, one after another.

    Lanes past the width keep older values, whose products are never stored.
    """
    whole = width - width % TILE_COLUMNS if right[2] == size else 0
    for row in range(depth if whole else 0):  # In memory's order, and asking for rows ahead.
        for column in range(0, width, 16):
            prefetch(_at(right, row + 8, column)[0])
        for first in range(0, whole, TILE_COLUMNS):
            line = panels + 4 * first * depth + row * _LINE
            copy_tile_row(_at(right, row, first)[0], line, size)
    for first in range(whole, width, TILE_COLUMNS):
        columns = min(TILE_COLUMNS, width - first)
        source, panel = _at(right, 0, first), (panels + 4 * first * depth, _LINE, 4)
        done = 0
        if source[1] == size and columns % SQUARE == 0:
            done = depth - depth % SQUARE
            for column in range(0, columns, SQUARE):
                for row in range(0, done, SQUARE):
                    for ahead in range(column + 16, column + 16 + SQUARE):
                        prefetch(_at(source, row, ahead)[0])
                    corner = _at(source, row, column)[0]
                    transpose_square(corner, source[2], _at(panel, row, column)[0], _LINE, size)
        _copy(_at(source, done, 0), _at(panel, done, 0), depth - done, columns, size)


@kernel
def _pack_left(left: Matrix, rows: int, depth: int, tiles: int) -> None:
    """Lay (rows, depth) out as (TILE_ROWS, depth) tiles, each column after column."""
    whole = rows - rows % TILE_ROWS if left[1] == 4 else 0
    for column in range(depth if whole else 0):  # In memory's order, as in `_pack_right`.
        for row in range(0, whole + 15, 16):
            prefetch(_at(left, row, column + 8)[0])
        for first in range(0, whole, TILE_ROWS):
            place = tiles + 4 * first * depth + column * _COLUMN
            copy_tile_column(_at(left, first, column)[0], place, 4)
    for first in range(whole, rows, TILE_ROWS):
        tile = (tiles + 4 * first * depth, 4, _COLUMN)
        _copy(_at(left, first, 0), tile, min(TILE_ROWS, rows - first), depth, 4)


@kernel
def _multiply_block(
    left: Matrix, out: Matrix, height: int, depth: int, width: int, add: bool, space: int
) -> None:
    """out (+)= left (height, depth) @ the (depth, width) block that is packed in `space`."""
    tiles, edge = space + 4 * _PANELS, (space + 4 * (_PANELS + _TILES), _LINE, 4)
    band = 1 if left[2] == 4 else _BAND
    for row in range(0, height, TILE_ROWS):
        rows, tile = min(TILE_ROWS, height - row), _at(left, row, 0)
        in_place = rows == TILE_ROWS and left[2] == 4
        packed = tiles + 4 * (row % band) * depth
        if not in_place and packed == tiles:
            _pack_left(tile, min(_BAND, height - row), depth, tiles)
        for column in range(0, width, TILE_COLUMNS):
            columns = min(TILE_COLUMNS, width - column)
            corner, panel = _at(out, row, column), space + 4 * column * depth
            whole = rows == TILE_ROWS and columns == TILE_COLUMNS
            if add and not whole:
                _copy(corner, edge, rows, columns, 4)
            target = corner if whole else edge
            if in_place:
                for ahead in range(TILE_ROWS, 2 * TILE_ROWS):  # The next tile, a piece at a time.
                    prefetch(_at(tile, ahead, column)[0])
                multiply_tile(tile[0], tile[1], 4, panel, depth, target[0], target[1], add)
            else:
                multiply_tile(packed, 4, _COLUMN, panel, depth, target[0], target[1], add)
            if not whole:
                _copy(edge, corner, rows, columns, 4)


@kernel
def _multiply(
    left: Matrix, right: Matrix, out: Matrix, shape: tuple[int, int, int], add: Any, size: Any,
    space: Any,
) -> None:  # fmt: skip
    height, depth, width = shape
    # Blocks are about equally deep, as a thin one costs a whole pass over `out`.
    step = SQUARE * -(-depth // (SQUARE * -(-depth // _DEPTH)))
    for column in range(0, width, _WIDTH):
        columns = min(_WIDTH, width - column)
        for inner in range(0, depth, step):
            deep = min(step, depth - inner)
            _pack_right(_at(right, inner, column), deep, columns, space, size)
            block = _at(out, 0, column)
            adding = add or inner > 0
            _multiply_block(_at(left, 0, inner), block, height, deep, columns, adding, space)


@kernel
def multiply(left: Array, right: Array, out: Array, add: bool, space: Array) -> None:
    """out (m, n) (+)= left (m, k) @ right (k, n), for k > 0. Rows of `out` are contiguous."""
    _multiply(
        (np.intp(left.ctypes.data), left.strides[0], left.strides[1]),
        (np.intp(right.ctypes.data), right.strides[0], right.strides[1]),
        (np.intp(out.ctypes.data), out.strides[0], 4),
        (left.shape[0], left.shape[1], right.shape[1]),
        np.bool_(add),
        np.intp(right.itemsize),
        np.intp(space.ctypes.data),
    )


def _matrix(tensor: Tensor) -> Matrix:
    return tensor.data_ptr(), tensor.itemsize * tensor.stride(0), tensor.itemsize * tensor.stride(1)


def matmul(left: Tensor, right: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
    """`torch.mm` on every thread, for non-empty float32 CPU matrices; no gradient."""
    (height, depth), width = left.shape, right.shape[1]
    if right.shape[0] != depth:
        raise RuntimeError(f"cannot multiply {tuple(left.shape)} by {tuple(right.shape)}")
    result = left.new_empty(height, width) if out is None else out
    count_products(height * depth * width)
    first, second, target = _matrix(left), _matrix(right), _matrix(result)

    def part_of(left: Matrix, other: Matrix, out: Matrix, shape: Any, add: bool) -> None:
        _multiply(left, other, out, shape, add, right.itemsize, workspace().ctypes.data)

    def rows(_: int, start: int, stop: int) -> None:
        own, into = _moved(first, start, 0), _moved(target, start, 0)
        part_of(own, second, into, (stop - start, depth, width), add)

    def columns(_: int, start: int, stop: int) -> None:
        own, into = _moved(second, 0, start), _moved(target, 0, start)
        part_of(first, own, into, (height, depth, stop - start), add)

    def layers(part: int, start: int, stop: int) -> None:
        some, others = _moved(first, 0, start), _moved(second, start, 0)
        into, shape = _matrix(sums[part]), (height, stop - start, width)
        part_of(some, others, into, shape, add and not part)

    # Threads split the longest side, as each must read all of what the other two span.
    threads = torch.get_num_threads()
    if depth >= 2 * threads * max(height, width):
        bounds = split(depth, height * width, SQUARE)
        sums = [result, *(result.new_empty(height, width) for _ in bounds[2:])]
        run_parts(bounds, layers)
        for part in sums[1:]:
            result += part
    elif width > height and width >= 2 * TILE_COLUMNS * threads:
        run_parts(split(width, height * depth, TILE_COLUMNS), columns)
    else:
        run_parts(split(height, depth * width, TILE_ROWS), rows)
    return result
