"""The matmul of a few rows, as in generation, by dot products with a weight's rows as they lie.

Packing a weight costs as much as multiplying a dozen rows by it, so only the rows are packed. A
word of bfloat16 widens to its two elements by one shift and one mask. So for such a weight, each
run of the left operand is packed as its even elements and then its odd ones.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from shoal.ops.numba.packing import Matrix, at
from shoal.ops.numba.runtime import inlined
from shoal.ops.numba.vectors import (
    LANES,
    TILE_COLUMNS,
    TILE_ROWS,
    emit_load,
    emit_shuffle,
    emit_store,
    multiply_add,
)
from shoal.ops.numba.words import emit_prefetch

_MOST_ROWS = 64
_COLUMNS = TILE_COLUMNS // LANES
_RUN = 2 * LANES
_DEPTH = 1536
# Packed rows lie an odd number of cache lines apart, so they share no set of the cache.
_PITCH = 4 * _DEPTH + 64
DOT_FLOATS = _MOST_ROWS * _PITCH // 4
"""The packing space that they need."""
_BYTES_AHEAD = 4096

_FLOAT = ir.FloatType()
_VECTOR, _WORDS = ir.VectorType(_FLOAT, LANES), ir.VectorType(ir.IntType(32), LANES)


def _offset(builder: Any, address: Any, stride: Any, count: int) -> Any:
    return builder.add(address, builder.mul(stride, stride.type(count)))


def _emit_unzip(builder: Any, first: Any, second: Any) -> list[Any]:
    """Return the even elements of two vectors, and their odd ones."""
    return [emit_shuffle(builder, first, second, [*range(odd, _RUN, 2)]) for odd in (0, 1)]


def _emit_half(builder: Any, run: Any, size: int, half: int) -> Any:
    """Load one half of a run of the weight, in the order of the packed rows."""
    if size == 4:
        return emit_load(builder, _VECTOR, builder.add(run, run.type(4 * LANES * half)))
    words = emit_load(builder, _WORDS, run)
    widen, by = (builder.and_, -1 << 16) if half else (builder.shl, 16)
    return builder.bitcast(widen(words, _WORDS([by] * LANES)), _VECTOR)


def _emit_totals(builder: Any, vectors: list[Any]) -> list[Any]:
    """Sum each vector's lanes, and return the sums `_COLUMNS` at a time.

    Halving two vectors at once takes a third of the work.
    """
    places = [divmod(first, LANES) for first in range(0, len(vectors), _COLUMNS)]
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [builder.fadd(*_emit_unzip(builder, *pair)) for pair in pairs]
    return [
        emit_shuffle(builder, vectors[n], vectors[n], [*range(lane, lane + _COLUMNS)])
        for n, lane in places
    ]


def _emit_tile(builder: Any, rows: int, size: int, arguments: Any) -> None:
    """Emit out (rows, _COLUMNS) (+)= left (rows, depth) @ weight (_COLUMNS, depth).T."""
    left, weight, weight_stride, depth, out, out_stride, ahead, pace, add = arguments
    cells = [(row, column) for row in range(rows) for column in range(_COLUMNS)]
    sums = {cell: cgutils.alloca_once_value(builder, _VECTOR(None)) for cell in cells}
    weights = [_offset(builder, weight, weight_stride, column) for column in range(_COLUMNS)]
    number = depth.type
    with cgutils.for_range_slice(builder, number(0), depth, number(_RUN)) as (first, turn):
        runs = [_offset(builder, start, first, size) for start in weights]
        later = builder.add(ahead, builder.mul(turn, pace))
        for start in weights:
            for line in range(0, _RUN * size, 64):
                emit_prefetch(builder, builder.add(builder.add(start, later), number(line)))
        for half in (0, 1):
            loaded = [_emit_half(builder, run, size, half) for run in runs]
            for row in range(rows):
                start = builder.add(left, number(row * _PITCH + 4 * LANES * half))
                values = emit_load(builder, _VECTOR, _offset(builder, start, first, 4))
                for column, theirs in enumerate(loaded):
                    total = multiply_add(builder, values, theirs, builder.load(sums[row, column]))
                    builder.store(total, sums[row, column])
    for row, total in enumerate(_emit_totals(builder, [*map(builder.load, sums.values())])):
        target = _offset(builder, out, out_stride, row)
        before = builder.select(add, emit_load(builder, total.type, target), total.type(None))
        emit_store(builder, builder.fadd(before, total), target)


@intrinsic
def _tile(
    _: Any, rows: Any, size: Any, left: Any, weight: Any, weight_stride: Any, depth: Any, out: Any,
    out_stride: Any, ahead: Any, pace: Any, add: Any,
) -> Any:  # fmt: skip
    """Jump to the loop for that many rows, and for elements of that size.

    It prefetches from `ahead` bytes past the weight's rows, and `pace` bytes further in each turn.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows, size, *rest = arguments
        done = builder.append_basic_block()
        switch = builder.switch(_offset(builder, size, rows, 8), done)
        for count, width in ((n + 1, width) for n in range(TILE_ROWS) for width in (2, 4)):
            switch.add_case(rows.type(8 * count + width), block := builder.append_basic_block())
            builder.position_at_end(block)
            _emit_tile(builder, count, width, rest)
            builder.branch(done)
        builder.position_at_end(done)

    return types.void(*[types.intp] * 10, types.boolean), generate


@intrinsic
def _pack_run(_: Any, source: Any, out: Any, unzips: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (source, out, unzips), half = arguments, cgutils.intp_t(4 * LANES)
        halves = [emit_load(builder, _VECTOR, _offset(builder, source, half, n)) for n in (0, 1)]
        for n, unzipped in enumerate(_emit_unzip(builder, *halves)):
            values = builder.select(unzips, unzipped, halves[n])
            emit_store(builder, values, _offset(builder, out, half, n))

    return types.void(types.intp, types.intp, types.boolean), generate


@inlined
def columns_for_dots(left: Matrix, right: Matrix, shape: tuple[int, int, int], size: int) -> int:
    """Return how many columns suit: none unless few rows and the weight lie along their depth."""
    height, depth, width = shape
    suits = 0 < height <= _MOST_ROWS and depth % _RUN == 0 and left[2] == 4 and right[1] == size
    return width - width % _COLUMNS if suits else 0


@inlined
def multiply_by_dots(
    left: Matrix, right: Matrix, out: Matrix, shape: tuple[int, int, int], add: Any, size: int,
    space: int,
) -> None:  # fmt: skip
    """out (height, width) (+)= left (height, depth) @ right (depth, width), where that suits."""
    height, depth, width = shape
    tiles = -(-height // TILE_ROWS)
    each, step = -(-height // tiles), _RUN * -(-depth // (_RUN * -(-depth // _DEPTH)))
    ahead = _COLUMNS * right[2] * -(-_BYTES_AHEAD // (_COLUMNS * step * size))
    for inner in range(0, depth, step):
        deep, adds = min(step, depth - inner), add or inner > 0
        for row in range(height):
            for run in range(0, deep, _RUN):
                _pack_run(at(left, row, inner + run)[0], space + row * _PITCH + 4 * run, size == 2)
        # The tiles of some columns share the prefetching of later ones, so memory never idles.
        share, pace = deep * size // tiles, -(-_RUN * size // tiles)
        for column in range(0, width, _COLUMNS):
            for tile in range(tiles):
                row, weight = tile * each, at(right, inner, column)[0]
                _tile(
                    min(each, height - row), size, space + row * _PITCH, weight, right[2], deep,
                    at(out, row, column)[0], out[1], ahead + tile * share, pace, adds,
                )  # fmt: skip
