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
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numba.core import cgutils, types
from numba.extending import intrinsic
from torch import Tensor

from shoal.ops.frozen import FrozenWeight, Weight
from shoal.ops.numba.bfloat import PER_WORD, multiply_words
from shoal.ops.numba.dot import DOT_FLOATS, columns_for_dots, multiply_by_dots
from shoal.ops.numba.native import CHEAPER_WAKING, Native, job_of, native, run_native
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
from shoal.ops.numba.runtime import Array, helper, inlined, split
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

# The addresses of a thread's packing space, and of the matmul that it uses.
Space = tuple[int, int]
# A stack of right operands: its first matrix, the step to the next, the size of an element, and
# its codes if it is quantized. Then the matrix and the step count elements, and no bytes.
Stack = tuple[Matrix, int, int, Codes]

# A product is left, right, out, the shape, (add, size, packing space) and the codes.
_product_at, _multiply_at = job_of(3, 3, 3, 3, 3, len(NO_CODES))


class _Spaces(threading.local):
    def __init__(self) -> None:
        self.by_part: dict[int, tuple[Array, int]] = {}


_spaces = _Spaces()


def packing_space(part: int = 0) -> tuple[Array, int]:
    """Return packing room and its address: the calling thread's, or a part's that it hands out."""
    if part not in _spaces.by_part:
        size = max(_DECODED + _STRIP * _DEPTH * PER_WORD, DOT_FLOATS)
        space = np.zeros(size + 16, np.float32)
        # It starts at a cache line.
        _spaces.by_part[part] = space, space.ctypes.data + -space.ctypes.data % 64
    return _spaces.by_part[part]


def operand_dtype(rounds: bool) -> torch.dtype:
    return torch.bfloat16 if rounds else torch.float32


def product_kernel(rounds: bool) -> Native:
    return _in_bf16 if rounds else _in_fp32


def workspace(rounds: bool = False) -> Space:
    """Return what `multiply` needs on the calling thread."""
    return packing_space()[1], product_kernel(rounds)().address


@helper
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


@helper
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


@inlined
def _by_blocks(product: Any, pack: Any, multiply_block: Any, per_word: int) -> None:
    """Lay each block of the right operand out as panels with `pack`, and multiply by it."""
    left, right, out, (height, depth, width), (add, size, space), codes = product
    out = out[0], out[1], 4  # With a single column, any stride may be given.
    square, deepest, decoded = SQUARE * per_word, _DEPTH * per_word, space + 4 * _DECODED
    # Blocks are about equally deep, as a thin one costs a whole pass over `out`.
    step = square * -(-depth // (square * -(-depth // deepest)))
    is_turned = right[1] == 1  # Of a quantized operand, whose strides count elements.
    widest = _WIDTH if not codes[0] else TILE_COLUMNS if is_turned else _STRIP
    for column in range(0, width, _WIDTH):
        columns = min(_WIDTH, width - column)
        for inner in range(0, depth, step):
            deep = min(step, depth - inner)
            for first in range(0, columns, widest):
                strip, wide = at(right, inner, column + first), min(widest, columns - first)
                if codes[0]:
                    lines, length = (wide, deep) if is_turned else (deep, wide)
                    pitch = 4 * (deep if is_turned else _STRIP)
                    decode_strip(codes, strip[0], lines, length, decoded, pitch)
                    strip = (decoded, 4, pitch) if is_turned else (decoded, pitch, 4)
                pack(strip, deep, wide, space + 4 * first * -(-deep // per_word), size)
            rows, into = at(left, 0, inner), at(out, 0, column)
            multiply_block(rows, into, height, deep, columns, add != 0 or inner > 0, space)


@native
def _in_fp32(address: int) -> None:
    left, right, out, (height, depth, width), (add, size, space), codes = _product_at(address)
    done = 0 if codes[0] else columns_for_dots(left, right, (height, depth, width), size)
    if done:
        multiply_by_dots(left, right, out, (height, depth, done), add != 0, size, space)
    right, out, shape = at(right, 0, done), at(out, 0, done), (height, depth, width - done)
    _by_blocks((left, right, out, shape, (add, size, space), codes), pack_right, _multiply_block, 1)


@native
def _in_bf16(address: int) -> None:
    _by_blocks(_product_at(address), round_right, _multiply_rounded, PER_WORD)


@intrinsic
def _lying(_: Any, matrix: Any) -> Any:
    """Return an array of two dimensions as a `Matrix`."""
    kind = types.UniTuple(types.intp, 3)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        parts = context.make_array(matrix)(context, builder, arguments[0])
        address = builder.ptrtoint(parts.data, cgutils.intp_t)
        return cgutils.pack_array(builder, [address, *cgutils.unpack_tuple(builder, parts.strides)])

    return kind(matrix), generate


@helper
def multiply(left: Array, right: Array, out: Array, add: bool, space: Space) -> None:
    """out (m, n) (+)= left (m, k) @ right (k, n), for k > 0. Rows of `out` are contiguous."""
    shape, more = (left.shape[0], left.shape[1], out.shape[1]), (int(add), right.itemsize, space[0])
    _multiply_at(space[1], (_lying(left), _lying(right), _lying(out), shape, more, NO_CODES))


@helper
def multiply_stacked(
    left: Array, stack: Stack, expert: int, transposed: bool, out: Array, add: bool, space: Space
) -> None:
    """Multiply by one matrix of a stack, or by its transpose."""
    (start, rows, columns), step, size, codes = stack
    start += expert * step
    right = (start, columns, rows) if transposed else (start, rows, columns)
    shape, more = (left.shape[0], left.shape[1], out.shape[1]), (int(add), size, space[0])
    _multiply_at(space[1], (_lying(left), right, _lying(out), shape, more, codes))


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
    size, (rows, columns) = tensor.itemsize, tensor.stride()
    return tensor.data_ptr(), size * rows, size * columns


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

    # Threads split the longest side, as each must read all of what the other two span. A few rows
    # take as long as the weight takes to read.
    threads, tall, sums = torch.get_num_threads(), CHEAPER_WAKING * max(height, 8), list[Tensor]()
    if depth >= 2 * threads * max(height, width):
        bounds = split(depth, tall * width, SQUARE)
        sums = [result.new_empty(height, width) for _ in bounds[2:]]
        parts = [
            (*moved(first, 0, a), *moved(second, a, 0), *into, height, b - a, width, add and not a)
            for (a, b), into in zip(pairwise(bounds), [target, *map(_matrix, sums)], strict=True)
        ]
    elif width > height and width >= 2 * TILE_COLUMNS * threads:
        parts = [
            (*first, *moved(second, 0, a), *moved(target, 0, a), height, depth, b - a, add)
            for a, b in pairwise(split(width, tall * depth, TILE_COLUMNS))
        ]
    else:
        parts = [
            (*moved(first, a, 0), *second, *moved(target, a, 0), b - a, depth, width, add)
            for a, b in pairwise(split(height, CHEAPER_WAKING * depth * width, TILE_ROWS))
        ]
    jobs = [(*part, size, packing_space(n)[1], *codes) for n, part in enumerate(parts)]
    run_native(product_kernel(rounds), jobs)
    for part in sums:
        result += part
    return result
