"""A float32 matmul that compiled loops can call on one thread.

torch's BLAS cannot be called portably from compiled code, and on AMD processors it leaves half
of each AVX-512 register unused. Blocks of the right operand are packed into panels that stay in
the level-2 cache, and tiles of the left operand stream past them. The right operand may be stored
in bfloat16, with elements of `size` 2, as packing upcasts it at no cost. Or it may be quantized:
packing then decodes it a strip at a time, within the cache.

A matmul that `rounds` has both operands rounded to bfloat16 as they are packed. So it needs no
cast of its own, and its sums and its result are still float32.
"""

import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.ops.frozen import FrozenWeight, Weight
from shoal.ops.numba.bfloat import PER_WORD, multiply_words
from shoal.ops.numba.dot import multiply_by_dots, suits_dots
from shoal.ops.numba.packing import (
    COLUMN,
    LINE,
    Matrix,
    at,
    copy_block,
    moved,
    pack_left,
    pack_right,
    round_left,
    round_right,
    round_rows,
)
from shoal.ops.numba.quantized import NO_CODES, Codes, codes_of, decode_strip
from shoal.ops.numba.runtime import Array, kernel, run_parts, split
from shoal.ops.numba.vectors import SQUARE, TILE_COLUMNS, TILE_ROWS, multiply_tile
from shoal.ops.numba.words import prefetch
from shoal.ops.work import count_matmul

_DEPTH = 320
_WIDTH = 256
_PANELS = _DEPTH * _WIDTH
# Rows of the left operand that are packed at once, so that whole cache lines are read.
_BAND = 8 * TILE_ROWS
_TILES = _DEPTH * _BAND
_STRIP = 64
# Where a thread's space has the decoded strip.
_DECODED = _PANELS + _TILES + TILE_ROWS * TILE_COLUMNS + 16

# The address of a thread's packing space, and whether its matmuls round.
Space = tuple[int, bool]
# A stack of right operands: its first matrix, the step to the next, the size of an element, and
# its codes if it is quantized. Then the matrix and the step count elements, and no bytes.
Stack = tuple[Matrix, int, int, Codes]

_per_thread = threading.local()


def packing_space() -> Array:
    """Return the calling thread's room for packing, aligned to a cache line."""
    if not hasattr(_per_thread, "space"):
        size = _DECODED + _STRIP * _DEPTH * PER_WORD
        _per_thread.space = torch.zeros(size, dtype=torch.float32, device="cpu").numpy()
    return _per_thread.space


def operand_dtype(rounds: bool) -> torch.dtype:
    return torch.bfloat16 if rounds else torch.float32


def workspace(rounds: bool = False) -> Space:
    """Return what `multiply` needs on the calling thread."""
    return packing_space().ctypes.data, rounds


@kernel
def _multiply_block(
    left: Matrix, out: Matrix, height: int, depth: int, width: int, add: bool, space: int
) -> None:
    """out (+)= left (height, depth) @ the (depth, width) block that is packed in `space`."""
    tiles, edge = space + 4 * _PANELS, (space + 4 * (_PANELS + _TILES), LINE, 4)
    band = 1 if left[2] == 4 else _BAND
    for row in range(0, height, TILE_ROWS):
        rows, tile = min(TILE_ROWS, height - row), at(left, row, 0)
        in_place = rows == TILE_ROWS and left[2] == 4
        packed = tiles + 4 * (row % band) * depth
        if not in_place and packed == tiles:
            pack_left(tile, min(_BAND, height - row), depth, tiles)
        for column in range(0, width, TILE_COLUMNS):
            columns = min(TILE_COLUMNS, width - column)
            corner, panel = at(out, row, column), space + 4 * column * depth
            whole = rows == TILE_ROWS and columns == TILE_COLUMNS
            if add and not whole:
                copy_block(corner, edge, rows, columns, 4)
            target = corner if whole else edge
            if in_place:
                for ahead in range(TILE_ROWS, 2 * TILE_ROWS):  # The next tile, a piece at a time.
                    prefetch(at(tile, ahead, column)[0])
                multiply_tile(tile[0], tile[1], 4, panel, depth, target[0], target[1], add)
            else:
                multiply_tile(packed, 4, COLUMN, panel, depth, target[0], target[1], add)
            if not whole:
                copy_block(edge, corner, rows, columns, 4)


@kernel
def _multiply_rounded(
    left: Matrix, out: Matrix, height: int, depth: int, width: int, add: bool, space: int
) -> None:
    """Multiply by a block that `round_right` has packed."""
    tiles, edge = space + 4 * _PANELS, (space + 4 * (_PANELS + _TILES), LINE, 4)
    words, by_rows = -(-depth // PER_WORD), left[2] == 4
    lines_each = -(-depth // (16 * -(-width // TILE_COLUMNS)))
    for row in range(0, height, TILE_ROWS):
        rows, tile = min(TILE_ROWS, height - row), at(left, row, 0)
        packed = tiles + 4 * (row % _BAND) * words
        if by_rows:
            round_rows(tile, rows, depth, (tiles, 4 * _DEPTH, 4))
        elif packed == tiles:
            round_left(tile, min(_BAND, height - row), depth, tiles)
        for column in range(0, width, TILE_COLUMNS):
            columns = min(TILE_COLUMNS, width - column)
            corner, panel = at(out, row, column), space + 4 * column * words
            whole = rows == TILE_ROWS and columns == TILE_COLUMNS
            if add and not whole:
                copy_block(corner, edge, rows, columns, 4)
            target = corner if whole else edge
            if by_rows:
                first = column // TILE_COLUMNS * lines_each
                for ahead in range(TILE_ROWS, 2 * TILE_ROWS):
                    for line in range(first, first + lines_each):
                        prefetch(at(tile, ahead, 16 * line)[0])
                multiply_words(tiles, 4 * _DEPTH, 4, panel, words, target[0], target[1], add)
            else:
                multiply_words(packed, 4, COLUMN, panel, words, target[0], target[1], add)
            if not whole:
                copy_block(edge, corner, rows, columns, 4)


@kernel
def _pack(right: Matrix, depth: int, width: int, size: int, codes: Codes, workspace: Space) -> None:
    """Lay a (depth, width) block of the right operand out as panels."""
    space, rounds = workspace
    words, decoded = -(-depth // PER_WORD) if rounds else depth, space + 4 * _DECODED
    step = width if not codes[0] else TILE_COLUMNS if right[1] == 1 else _STRIP
    for first in range(0, width, step):
        strip, columns = at(right, 0, first), min(step, width - first)
        if codes[0] and right[1] == 1:
            decode_strip(codes, strip[0], columns, depth, decoded, 4 * depth)
            strip = decoded, 4, 4 * depth
        elif codes[0]:
            decode_strip(codes, strip[0], depth, columns, decoded, 4 * _STRIP)
            strip = decoded, 4 * _STRIP, 4
        if rounds:
            round_right(strip, depth, columns, space + 4 * first * words, size)
        else:
            pack_right(strip, depth, columns, space + 4 * first * words, size)


@kernel
def _multiply(
    left: Matrix, right: Matrix, out: Matrix, shape: tuple[int, int, int], add: Any, size: Any,
    codes: Codes, workspace: Space,
) -> None:  # fmt: skip
    (height, depth, width), (space, rounds) = shape, workspace
    if not (rounds or codes[0]) and suits_dots(left, right, shape, size):
        multiply_by_dots(left, right, out, shape, add, size)
        return
    square, deepest = (SQUARE * PER_WORD, _DEPTH * PER_WORD) if rounds else (SQUARE, _DEPTH)
    # Blocks are about equally deep, as a thin one costs a whole pass over `out`.
    step = square * -(-depth // (square * -(-depth // deepest)))
    for column in range(0, width, _WIDTH):
        columns = min(_WIDTH, width - column)
        for inner in range(0, depth, step):
            deep, adding = min(step, depth - inner), add or inner > 0
            rows, block, into = at(left, 0, inner), at(right, inner, column), at(out, 0, column)
            _pack(block, deep, columns, size, codes, workspace)
            if rounds:
                _multiply_rounded(rows, into, height, deep, columns, adding, space)
            else:
                _multiply_block(rows, into, height, deep, columns, adding, space)


@kernel
def multiply(left: Array, right: Array, out: Array, add: bool, space: Space) -> None:
    """out (m, n) (+)= left (m, k) @ right (k, n), for k > 0. Rows of `out` are contiguous."""
    _multiply(
        (np.intp(left.ctypes.data), left.strides[0], left.strides[1]),
        (np.intp(right.ctypes.data), right.strides[0], right.strides[1]),
        (np.intp(out.ctypes.data), out.strides[0], 4),
        (left.shape[0], left.shape[1], right.shape[1]),
        np.bool_(add),
        np.intp(right.itemsize),
        NO_CODES,
        space,
    )


@kernel
def multiply_stacked(
    left: Array, stack: Stack, expert: int, transposed: bool, out: Array, add: bool, space: Space
) -> None:
    """Multiply by one matrix of a stack, or by its transpose."""
    (start, rows, columns), step, size, codes = stack
    start += expert * step
    _multiply(
        (np.intp(left.ctypes.data), left.strides[0], left.strides[1]),
        (start, columns, rows) if transposed else (start, rows, columns),
        (np.intp(out.ctypes.data), out.strides[0], 4),
        (left.shape[0], left.shape[1], out.shape[1]),
        np.bool_(add),
        size,
        codes,
        space,
    )


def stack_of(weight: Weight) -> Stack:
    """Describe a matrix or a stack of them, as it lies in memory."""
    if isinstance(weight, FrozenWeight):
        inputs = weight.shape[-2 if weight.is_transposed else -1]
        matrix = (0, 1, inputs) if weight.is_transposed else (0, inputs, 1)
        return matrix, weight.shape[-2:].numel(), 4, codes_of(weight)
    size, strides = weight.itemsize, weight.stride()
    matrix = weight.data_ptr(), size * strides[-2], size * strides[-1]
    return matrix, size * strides[0], size, NO_CODES


def _matrix(tensor: Tensor) -> Matrix:
    return tensor.data_ptr(), tensor.itemsize * tensor.stride(0), tensor.itemsize * tensor.stride(1)


def matmul(
    left: Tensor, right: Weight, out: Tensor | None = None, add: bool = False, rounds: bool = False
) -> Tensor:
    """Multiply non-empty float32 CPU matrices on every thread, with no gradient."""
    (height, depth), width = left.shape, right.shape[1]
    if right.shape[0] != depth:
        raise RuntimeError(f"cannot multiply {tuple(left.shape)} by {tuple(right.shape)}")
    result = left.new_empty(height, width) if out is None else out
    count_matmul(height * depth * width, operand_dtype(rounds))
    first, (second, _, size, codes), target = _matrix(left), stack_of(right), _matrix(result)

    def part_of(left: Matrix, other: Matrix, out: Matrix, shape: Any, add: bool) -> None:
        _multiply(left, other, out, shape, add, size, codes, workspace(rounds))

    def rows(_: int, start: int, stop: int) -> None:
        own, into = moved(first, start, 0), moved(target, start, 0)
        part_of(own, second, into, (stop - start, depth, width), add)

    def columns(_: int, start: int, stop: int) -> None:
        own, into = moved(second, 0, start), moved(target, 0, start)
        part_of(first, own, into, (height, depth, stop - start), add)

    def layers(part: int, start: int, stop: int) -> None:
        some, others = moved(first, 0, start), moved(second, start, 0)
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
        # A few rows take as long as the weight takes to read.
        run_parts(split(width, max(height, 8) * depth, TILE_COLUMNS), columns)
    else:
        run_parts(split(height, depth * width, TILE_ROWS), rows)
    return result
